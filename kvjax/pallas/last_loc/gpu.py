"""`get_last_loc` in Mosaic GPU: a thread for each sequence."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops


def unsupported(table: Array, rows: Array, lens: Array) -> str | None:
    return ops.unsupported_types(table, rows, lens)


def get_last_loc(table: Array, rows: Array, lens: Array, *, interpret: bool) -> Array:
    (last,) = ops.launch(
        _kernel,
        (table, rows, lens),
        outputs=[jax.ShapeDtypeStruct(rows.shape, jnp.int32)],
        name="get_last_loc",
        grid={"block": -(-len(rows) // ops.THREADS)},
        interpret=interpret,
    )
    return last


def _kernel(table: ops.Ref, rows: ops.Ref, lens: ops.Ref, last: ops.Ref) -> None:
    layout = ops.row_layout(1, 1)
    sequence = lax.axis_index("block") * ops.THREADS + ops.row_numbers(ops.THREADS, layout)
    row, length = ops.gather(rows, sequence, layout), ops.gather(lens, sequence, layout)
    column = jnp.minimum(length, table.shape[1]) - 1
    entry = ops.gather(table, jnp.where(length > 0, row, -1), layout, start=column)
    ops.scatter(last, sequence, jnp.where(length > 0, entry, -1), layout)
