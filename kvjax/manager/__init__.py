"""Sequences, admission, steps and release. Never imports JAX."""
