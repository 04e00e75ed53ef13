"""`get_last_loc` for TPU. Only the tiles that hold an answer are read, several at a time."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvjax.pallas.padding import LANES, SUBLANES, pad_axis
from kvjax.pallas.tpu_common import IN_SMEM, TILE, beyond_smem, output_like, tpu_call

_TILES_PER_STEP = 8


def unsupported(table: Array, rows: Array, lens: Array) -> str | None:
    return beyond_smem(3 * len(rows))


def get_last_loc(table: Array, rows: Array, lens: Array, *, interpret: bool) -> Array:
    width = min(_TILES_PER_STEP, len(rows))
    steps = pl.cdiv(len(rows), width)
    size = steps * width
    row_ids = pad_axis(jnp.clip(rows, 0, len(table) - 1), 0, size)
    columns = pad_axis(jnp.clip(lens - 1, 0, table.shape[1] - 1), 0, size)

    def tile_of(lane: int) -> pl.BlockSpec:
        def index(step: Array, rows_ref: Any, columns_ref: Any) -> tuple[Array, Array]:
            sequence = step * width + lane
            return rows_ref[sequence] // SUBLANES, columns_ref[sequence] // LANES

        return pl.BlockSpec(TILE, index, memory_space=pltpu.SMEM)

    entries = tpu_call(
        _kernel,
        name="get_last_loc",
        out_type=output_like(table, (size,)),
        interpret=interpret,
        num_scalar_prefetch=2,
        grid=(steps,),
        in_specs=[tile_of(lane) for lane in range(width)],
        out_specs=IN_SMEM,
    )(row_ids, columns, *[table] * width)
    return jnp.where(lens > 0, entries[: len(rows)], -1)


def _kernel(rows_ref: Any, columns_ref: Any, *refs: Any) -> None:
    *tile_refs, out_ref = refs
    for lane, tile_ref in enumerate(tile_refs):
        sequence = pl.program_id(0) * len(tile_refs) + lane
        out_ref[sequence] = tile_ref[rows_ref[sequence] % SUBLANES, columns_ref[sequence] % LANES]
