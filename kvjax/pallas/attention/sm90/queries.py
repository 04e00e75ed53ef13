"""A row group's queries in shared memory, which then serves to rearrange its results."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.attention.mosaic.schedule import Part, Tile
from kvjax.pallas.attention.mosaic.softmax import query_indices
from kvjax.pallas.attention.sm90 import sync
from kvjax.pallas.attention.sm90.config import ROWS, HopperConfig


@dataclasses.dataclass(frozen=True)
class Queries:
    """Consumers copy their own: a loader that waited for a stage could not widen earlier keys."""

    config: HopperConfig
    q: ops.Ref
    queue: sync.Queue
    """It has a block for each part."""
    first_row: Any
    """Of the tile."""
    copies: bool
    """Of two column groups, only the first does."""

    def tile_rows(self, layout: ops.Layout) -> Array:
        # What follows from these would else be computed once, and then take registers throughout.
        return lax.optimization_barrier(self.first_row + ops.row_numbers(ROWS, layout))

    def fetch(self, part: Part) -> None:
        """See that the part's are there. With a stage to spare, start copying the next part's."""

        @pl.when(self.config.query_stages == 1 or part.number == 0)
        def _() -> None:
            self._copy(part.number, part.tile)
            self.queue.get(part.number)

        if self.config.query_stages > 1:
            pl.when(~part.is_last)(lambda: self._copy(part.number + 1, part.next_tile()))

    def await_next(self, part: Part) -> None:
        """Call this before storing the results, since its fence would wait for them too."""

        @pl.when(self.config.query_stages > 1 and ~part.is_last)
        def _() -> None:
            self.queue.get(part.number + 1)

    def of(self, part: Part, offset: Any = 0) -> ops.Ref:
        return self.queue.stage(part.number, offset)

    def release(self, part: Part) -> None:
        self.queue.release(part.number)

    def convert(self, part: Part) -> None:
        """Turn queries of another 16-bit type into the products' own, in place."""
        dtype = self.config.dtype
        if self.q.dtype == dtype:
            return
        limit = float(jnp.finfo(dtype).max)
        for column in range(0, self.config.key_width, 64):
            some = self.of(part).at[:, pl.ds(column, 64)]
            q = lax.bitcast_convert_type(ops.load(some, self._layout), self.q.dtype)
            some[...] = jnp.clip(q.astype(jnp.float32), -limit, limit).astype(dtype)
        sync.fence_stores()
        sync.sync_warpgroup()

    def widen_stores(self, part: Part, first_column: int, out: Array) -> tuple[Array, ops.Layout]:
        """Through the queries' memory, stores become 16 bytes a thread instead of 4."""
        config = self.config
        is_tall = config.tile_tokens * config.tile_heads > ROWS // 2
        if not is_tall or config.value_width > config.key_width:
            return out, ops.MATRIX
        staging = self.of(part).at[:, pl.ds(first_column, out.shape[1])]
        sync.sync_warpgroup()
        staging[...] = lax.bitcast_convert_type(out, staging.dtype)
        sync.sync_warpgroup()
        return lax.bitcast_convert_type(ops.load(staging, self._layout), out.dtype), self._layout

    @property
    def _layout(self) -> ops.Layout:
        return sync.copy_layout(self.config.dtype, self.config.key_width)

    def _copy(self, number: Array, tile: Tile) -> None:
        if self.copies:
            config, rows = self.config, self.tile_rows(self._layout)
            sections = [query_indices(config, tile, rows, each) for each in range(config.pack)]
            self.queue.fetch_rows(number, self.q, sections, jnp.int32(0), self.q.shape[2])
