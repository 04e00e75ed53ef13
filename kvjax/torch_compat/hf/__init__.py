"""A transformers `Cache` whose memory is kvjax's."""
