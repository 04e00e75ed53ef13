"""The device half: pools as immutable pytrees, `KVCache`, and attention over it.

Its public names are exported from `kvjax`. None is imported here, so that `kvjax.plan` can run
without JAX.
"""
