"""Layer specs, config readers, layouts and the memory plan. Never imports JAX."""
