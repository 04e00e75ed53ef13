"""Adapters for other JAX stacks. Each imports its stack only when it is used."""
