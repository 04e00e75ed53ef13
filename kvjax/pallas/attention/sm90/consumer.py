"""The Hopper kernel's products: a warpgroup multiplies 64 queries by each block in turn."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.attention.mosaic.schedule import Part, for_each_part
from kvjax.pallas.attention.mosaic.softmax import Inputs, Outputs, Softmax, State
from kvjax.pallas.attention.sm90 import sync
from kvjax.pallas.attention.sm90.config import MAX_COLUMNS, ROWS, HopperConfig
from kvjax.pallas.gpu_ops import MATRIX
from kvjax.pallas.ragged import AttentionOptions

_WIDE_ACCESS = ops.row_layout(8, 8)


@dataclasses.dataclass(frozen=True)
class Consumer:
    config: HopperConfig
    options: AttentionOptions
    inputs: Inputs
    outputs: Outputs
    keys: sync.Queue
    values: sync.Queue
    queries: ops.Ref
    weights: sync.Queue | None
    """From the first of two column groups to the second."""
    by_row: ops.Ref | None
    """The decay, peak and total that go with those weights."""

    def run(self) -> None:
        def run_part(part: Part) -> None:
            if self.config.row_groups == 1:
                self._attend(part)
            else:
                has_rows = self._row_group * ROWS < part.tile.num_tokens * self.config.tile_heads
                lax.cond(has_rows, lambda: self._attend(part), lambda: self._skip(part))

        for_each_part(self.config, self.inputs.workers, self.inputs.tiles, run_part)

    def _attend(self, part: Part) -> None:
        softmax = Softmax(self.config, self.options, self.inputs, part, self._tile_rows)

        def compute() -> State:
            self._load_queries(part, softmax)
            start = softmax.start(ROWS, self._columns)
            if self.config.overlaps:
                overlap = functools.partial(self._overlap, part, softmax, start)
                return lax.cond(part.num_blocks > 0, overlap, lambda: start)
            add_block = functools.partial(self._add_block, part, softmax)
            return lax.fori_loop(jnp.int32(0), part.num_blocks, add_block, start)

        def follow() -> State:
            start = softmax.start(ROWS, self._columns)
            add_block = functools.partial(self._add_weighed_block, part)
            return lax.fori_loop(jnp.int32(0), part.num_blocks, add_block, start)

        if self.weights is None:
            end = compute()
        else:
            end = lax.cond(lax.axis_index("warpgroup") == 0, compute, follow)
        softmax.store(self.outputs, end, self._first_column, self._widen_stores)

    def _skip(self, part: Part) -> None:
        def skip_block(count: Array, _: None) -> None:
            for queue in (self.values,) if self.config.latent else (self.keys, self.values):
                queue.get(count)
                queue.release(count)

        lax.fori_loop(part.blocks_before, part.blocks_before + part.num_blocks, skip_block, None)

    def _add_block(self, part: Part, softmax: Softmax, block: Array, state: State) -> State:
        weights, decay, peak, total = softmax.weigh(block, self._scores(part, block), state)
        weights = weights.astype(self.config.dtype)
        if self.weights is not None and self.by_row is not None:
            self.weights.reserve(part.blocks_before + block)[...] = weights
            for number, values in enumerate((decay, peak, total)):
                self.by_row[number] = values
            self.weights.publish(part.blocks_before + block)
        weighted = state.weighted * ops.spread(decay, self._columns, MATRIX)
        return State(peak, total, self._add_values(part, block, weighted, weights))

    def _add_weighed_block(self, part: Part, block: Array, state: State) -> State:
        """Add the values' other columns, by the weights that the first column group computed."""
        assert self.weights is not None
        assert self.by_row is not None
        weights = self.weights.get(part.blocks_before + block)
        decay, peak, total = (ops.load(self.by_row.at[i], MATRIX.reduce(1)) for i in range(3))
        weighted = state.weighted * ops.spread(decay, self._columns, MATRIX)
        weighted = self._add_values(part, block, weighted, weights)
        self.weights.release(part.blocks_before + block)
        return State(peak, total, weighted)

    def _overlap(self, part: Part, softmax: Softmax, state: State) -> State:
        """Weigh each block's scores while the tensor cores sum the previous block's values."""
        zero, dtype = jnp.int32(0), self.config.dtype
        weights, _, peak, total = softmax.weigh(zero, self._scores(part, zero), state)

        def add_block(block: Array, carry: tuple[Array, State]) -> tuple[Array, State]:
            earlier, state = carry
            keys, values = (
                self.keys.get(part.blocks_before + block),
                self._get_values(part, block - 1),
            )

            def multiply(scores: ops.Ref, weighted: ops.Ref) -> Any:
                plgpu.wgmma(scores, self.queries.at[self._row_group], keys.transpose((1, 0)))
                weighted[...] = state.weighted
                plgpu.wgmma(weighted, earlier, values)
                ready = plgpu.wgmma_accumulator_load(scores, wait_n=1)
                self.keys.release(part.blocks_before + block)
                return softmax.weigh(block, ready, state), weighted[...]

            (weights, decay, peak, total), weighted = pl.run_scoped(
                multiply, _accumulator(self.config.block), _accumulator(self._columns)
            )
            self.values.release(part.blocks_before + block - 1)
            weighted *= ops.spread(decay, self._columns, MATRIX)
            return weights.astype(dtype), State(peak, total, weighted)

        carry = weights.astype(dtype), State(peak, total, state.weighted)
        weights, state = lax.fori_loop(jnp.int32(1), part.num_blocks, add_block, carry)
        weighted = self._add_values(part, part.num_blocks - 1, state.weighted, weights)
        return state._replace(weighted=weighted)

    def _scores(self, part: Part, block: Array) -> Array:
        keys = self.keys.get(part.blocks_before + block)

        row_group = self._row_group
        if self.config.key_width > MAX_COLUMNS:
            # This adds zero. A compiler that knew so would keep the address of every 16 columns
            # of the queries in registers throughout the loop, and spill others.
            row_group += lax.shift_right_logical(part.blocks_before + block, jnp.int32(31))

        def multiply(scores: ops.Ref) -> Array:
            plgpu.wgmma(scores, self.queries.at[row_group], keys.transpose((1, 0)))
            return scores[...]

        scores = pl.run_scoped(multiply, _accumulator(self.config.block))
        if not self.config.latent:
            self.keys.release(part.blocks_before + block)
        return scores

    def _add_values(self, part: Part, block: Array, weighted: Array, weights: Any) -> Array:
        values = self._get_values(part, block)

        def multiply(total: ops.Ref) -> Array:
            total[...] = weighted
            plgpu.wgmma(total, weights, values)
            return total[...]

        weighted = pl.run_scoped(multiply, _accumulator(self._columns))
        self.values.release(part.blocks_before + block)
        return weighted

    @property
    def _columns(self) -> int:
        return self.config.value_width // self.config.column_groups

    @property
    def _first_column(self) -> Any:
        return lax.axis_index("warpgroup") * self._columns if self.config.column_groups > 1 else 0

    @property
    def _row_group(self) -> Any:
        return lax.axis_index("warpgroup") if self.config.row_groups > 1 else 0

    def _tile_rows(self, layout: ops.Layout) -> Array:
        return self._row_group * ROWS + ops.row_numbers(ROWS, layout)

    def _load_queries(self, part: Part, softmax: Softmax) -> None:
        sync.sync_warpgroup()  # The previous queries have had their last reader.
        head_dim = self.inputs.q.shape[2]
        for start in range(0, head_dim, MAX_COLUMNS):
            width, loaded = min(head_dim - start, MAX_COLUMNS), []
            for packed in range(self.config.pack):
                rows = softmax.indices(part.tile.token, self._tile_rows(_WIDE_ACCESS), packed)
                loaded.append(
                    ops.gather(self.inputs.q, rows, _WIDE_ACCESS, start=start, width=width)
                )
            for packed, q in enumerate(loaded):
                if q.dtype != self.config.dtype:
                    limit = float(jnp.finfo(self.config.dtype).max)
                    q = jnp.clip(q.astype(jnp.float32), -limit, limit).astype(self.config.dtype)
                self.queries[self._row_group, :, pl.ds(packed * head_dim + start, q.shape[1])] = q
        sync.fence_stores()
        sync.sync_warpgroup()

    def _get_values(self, part: Part, block: Array) -> ops.Ref:
        """The block's values, with zeros for those that no query sees: no weight hides a NaN."""
        config, first_key = self.config, part.first_key + block * self.config.block
        values = self.values.get(part.blocks_before + block).at[
            :, pl.ds(self._first_column, self._columns)
        ]
        begin = self.options.first_visible(part.tile.position) - first_key
        end, size = part.tile.end_key - first_key, jnp.int32(max(config.piece, 16))

        def clean(first: Any) -> None:
            # Consumers that share the values all store the same ones, so they need no barrier.
            count = max(config.piece, 16)
            row = ops.spread(first + ops.row_numbers(count, _WIDE_ACCESS), 64, _WIDE_ACCESS)
            for column in range(0, self._columns, 64):
                edge = values.at[pl.ds(first, count), pl.ds(column, 64)]
                stored = ops.load(edge, _WIDE_ACCESS)
                edge[...] = jnp.where((row >= begin) & (row < end), stored, 0)
            sync.fence_stores()
            sync.sync_warpgroup()

        # Only the first and the last piece can have any: those beyond were loaded as zeros.
        if self.options.is_local:
            first = lax.div(begin, size) * size if config.invariant else 0
            pl.when(begin > 0)(lambda: clean(first))
        is_ragged = (end < config.block) & (lax.rem(end, jnp.int32(config.piece)) != 0)
        pl.when(is_ragged)(lambda: clean(lax.div(end, size) * size))
        return values

    def _widen_stores(self, out: Array) -> tuple[Array, ops.Layout]:
        """Through the queries' memory, stores become 16 bytes a thread instead of 4."""
        if self.config.row_groups == 1 or self._columns > self.queries.shape[2]:
            return out, MATRIX
        staging = self.queries.at[self._row_group, :, pl.ds(0, self._columns)]
        sync.sync_warpgroup()
        staging[...] = lax.bitcast_convert_type(out, staging.dtype)
        sync.sync_warpgroup()
        return lax.bitcast_convert_type(ops.load(staging, _WIDE_ACCESS), out.dtype), _WIDE_ACCESS


def _accumulator(width: int) -> Any:
    return plgpu.ACC((ROWS, width), jnp.float32)
