"""`write_cache_indices` in Mosaic GPU: a few blocks for each sequence."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops

_CHUNK = 8 * ops.THREADS
"""Entries that a block has in flight at once."""
_MAX_BLOCKS = 1024
"""About what a card runs at once."""


def unsupported(
    table: Array, values: Array, rows: Array, starts: Array, counts: Array
) -> str | None:
    return ops.unsupported_types(table, values, rows, starts, counts)


def write_cache_indices(
    table: Array, values: Array, rows: Array, starts: Array, counts: Array, *, interpret: bool
) -> Array:
    """`values` has the sequences' entries end to end, or a padded row for each sequence."""
    longest = min(values.shape[-1], table.shape[1])
    blocks = max(min(-(-longest // _CHUNK), _MAX_BLOCKS // len(rows)), 1)
    (table,) = ops.launch(
        functools.partial(_kernel, blocks),
        (values, rows, starts, counts),
        updated=[table],
        name="write_cache_indices",
        grid={"block": blocks, "sequence": len(rows)},
        interpret=interpret,
    )
    return table


def _kernel(
    blocks: int, values: ops.Ref, rows: ops.Ref, starts: ops.Ref, counts: ops.Ref, table: ops.Ref
) -> None:
    layout = ops.row_layout(1, 1)
    sequence, block = lax.axis_index("sequence"), lax.axis_index("block")
    row, start = rows[sequence], starts[sequence]
    count = jnp.minimum(counts[sequence], min(values.shape[-1], table.shape[1]))
    padded = len(values.shape) == 2
    first_value = 0 if padded else _sum_before(counts, sequence)

    def copy_chunk(step: Array, _: None) -> None:
        offset = (step * blocks + block) * _CHUNK + ops.row_numbers(_CHUNK, layout)
        column = start + offset
        real = (offset < count) & (column >= 0) & (column < table.shape[1])
        if padded:
            entries = ops.gather(values, jnp.where(real, sequence, -1), layout, start=offset)
        else:
            entries = ops.gather(values, jnp.where(real, first_value + offset, -1), layout)
        ops.scatter(table, jnp.where(real, row, -1), entries, layout, start=column)

    steps = lax.div(count + (blocks - block) * _CHUNK - 1, jnp.int32(blocks * _CHUNK))
    lax.fori_loop(jnp.int32(0), steps, copy_chunk, None)


def _sum_before(counts: ops.Ref, sequence: Array) -> Array:
    layout = ops.row_layout(1, 1)
    size = min(-(-counts.shape[0] // ops.THREADS) * ops.THREADS, _CHUNK)

    def add_chunk(step: Array, total: Array) -> Array:
        others = step * size + ops.row_numbers(size, layout)
        earlier = ops.gather(counts, jnp.where(others < sequence, others, -1), layout)
        return total + earlier.sum(dtype=jnp.int32)

    steps = jnp.int32(-(-counts.shape[0] // size))
    return lax.fori_loop(jnp.int32(0), steps, add_chunk, jnp.int32(0))
