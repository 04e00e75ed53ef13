"""The radix tree, eviction policies and prefix identity. Never imports JAX."""
