"""The KV-cache memory system of an LLM serving engine, for JAX."""
