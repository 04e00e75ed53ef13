"""`get_last_loc` as a gather."""

import jax.numpy as jnp
from jax import Array


def get_last_loc(table: Array, rows: Array, lens: Array) -> Array:
    return jnp.where(lens > 0, table.at[rows, lens - 1].get(mode="clip"), -1)
