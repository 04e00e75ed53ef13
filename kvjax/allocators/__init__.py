"""Free lists and slot-level allocators. Never imports JAX."""
