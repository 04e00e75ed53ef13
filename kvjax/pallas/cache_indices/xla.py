"""`write_cache_indices` as a scatter."""

import jax.numpy as jnp
from jax import Array

from kvjax.pallas.ragged import find_segments


def write_cache_indices(
    table: Array, values: Array, rows: Array, starts: Array, counts: Array
) -> Array:
    """Put sequence `i`'s `counts[i]` of `values` in row `rows[i]`, from column `starts[i]`.

    `values` holds the sequences' entries end to end, or has a row for each sequence.
    """
    if values.ndim == 1:
        sequence, offset, real = find_segments(counts, len(values))
    else:
        sequence, offset = jnp.indices(values.shape)
        real = offset < counts[:, None]
    # Surplus values each get a row of their own past the end, so that indices stay unique.
    row = jnp.where(real, rows[sequence], len(table) + jnp.arange(real.size).reshape(real.shape))
    return table.at[row, starts[sequence] + offset].set(values, mode="drop", unique_indices=True)
