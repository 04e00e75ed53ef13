"""`write_cache_indices` for TPU, where XLA's scatter would copy the table.

Each run is cut into pieces that lie in one tile. A grid step merges one piece into its tile.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvjax.pallas.padding import LANES, SUBLANES, round_up
from kvjax.pallas.ragged import find_segments
from kvjax.pallas.tpu_common import TILE, beyond_smem, output_like, tpu_call


class _Pieces(NamedTuple):
    row: Any
    tile_column: Any
    first_lane: Any
    end_lane: Any
    source: Any
    """Where the value for lane 0 lies in the padded values."""


def unsupported(
    table: Array, values: Array, rows: Array, starts: Array, counts: Array
) -> str | None:
    return beyond_smem(len(_Pieces._fields) * _most_pieces(values, rows))


def write_cache_indices(
    table: Array, values: Array, rows: Array, starts: Array, counts: Array, *, interpret: bool
) -> Array:
    pieces, num_pieces = _cut(table, values, rows, starts, counts)
    # A margin on both sides, since a piece's window of 128 values may overhang.
    size = round_up(values.size + 3 * LANES, SUBLANES * LANES)
    padded = jnp.pad(values.ravel(), (LANES, size - LANES - values.size)).reshape(-1, LANES)
    tile = pl.BlockSpec(TILE, lambda i, at: (at.row[i] // SUBLANES, at.tile_column[i]))
    upper, lower = (
        pl.BlockSpec(TILE, lambda i, at, n=n: ((at.source[i] // LANES + n) // SUBLANES, 0))
        for n in (0, 1)
    )
    num_rows, num_columns = table.shape
    if interpret:
        # A chip stores whole tiles; the interpreter cannot alias an array that ends inside one.
        table = jnp.pad(table, ((0, -num_rows % SUBLANES), (0, -num_columns % LANES)))
    table = tpu_call(
        _kernel,
        name="write_cache_indices",
        out_type=output_like(table, table.shape),
        interpret=interpret,
        aliased_input=len(pieces) + 2,
        num_scalar_prefetch=1,
        grid=(jnp.maximum(num_pieces, 1),),
        in_specs=[upper, lower, tile],
        out_specs=tile,
    )(pieces, padded, padded, table)
    return table[:num_rows, :num_columns]


def _most_pieces(values: Array, rows: Array) -> int:
    return min(values.size, values.size // LANES + 2 * len(rows))


def _cut(
    table: Array, values: Array, rows: Array, starts: Array, counts: Array
) -> tuple[_Pieces, Array]:
    if values.ndim == 1:
        sources = jnp.cumsum(counts) - counts
        available = len(values) - sources
    else:
        sources = jnp.arange(len(values)) * values.shape[1]
        available = jnp.full_like(counts, values.shape[1])
    # As in the XLA back end, what falls outside the table or the values is dropped.
    ends = jnp.minimum(starts + jnp.minimum(counts, available), table.shape[1])
    inside = (starts >= 0) & (ends > starts) & (rows >= 0) & (rows < len(table))
    num_tiles = jnp.where(inside, pl.cdiv(ends, LANES) - starts // LANES, 0)
    sequence, number, real = find_segments(num_tiles, _most_pieces(values, rows))
    tile_column = starts[sequence] // LANES + number
    first_lane = starts[sequence] - tile_column * LANES
    end_lane = ends[sequence] - tile_column * LANES
    source = LANES + sources[sequence] - first_lane
    pieces = _Pieces(rows[sequence], tile_column, first_lane, end_lane, source)
    # The pipeline reads tiles ahead, so all of a tile's pieces must come in one visit.
    tile_row = jnp.where(real, pieces.row // SUBLANES, len(table))
    order = jnp.lexsort((tile_column, tile_row))
    return jax.tree.map(lambda field: jnp.where(real, field, 0)[order], pieces), num_tiles.sum()


def _kernel(at: _Pieces, upper_ref: Any, lower_ref: Any, table_ref: Any, out_ref: Any) -> None:
    step = pl.program_id(0)
    before = jnp.maximum(step - 1, 0)
    row = at.row[step]
    new_row = row // SUBLANES != at.row[before] // SUBLANES

    @pl.when((step == 0) | new_row | (at.tile_column[step] != at.tile_column[before]))
    def _() -> None:
        out_ref[...] = table_ref[...]

    source_row, shift = jnp.divmod(at.source[step], LANES)
    upper = jnp.broadcast_to(upper_ref[pl.ds(source_row % SUBLANES, 1), :], TILE)
    lower = jnp.broadcast_to(lower_ref[pl.ds((source_row + 1) % SUBLANES, 1), :], TILE)
    sublane, lane = (lax.broadcasted_iota(jnp.int32, TILE, axis) for axis in (0, 1))
    window = pltpu.roll(jnp.where(lane >= shift, upper, lower), (LANES - shift) % LANES, 1)
    chosen = (
        (sublane == row % SUBLANES) & (lane >= at.first_lane[step]) & (lane < at.end_lane[step])
    )
    out_ref[...] = jnp.where(chosen, window, out_ref[...])
