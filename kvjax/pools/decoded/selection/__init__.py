"""The back ends of `select_tokens`."""
