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
from kvjax.pallas.attention.sm90.queries import Queries
from kvjax.pallas.gpu_ops import MATRIX
from kvjax.pallas.ragged import AttentionOptions


@dataclasses.dataclass(frozen=True)
class Consumer:
    config: HopperConfig
    options: AttentionOptions
    inputs: Inputs
    outputs: Outputs
    keys: sync.Queue
    values: sync.Queue
    queries: Queries
    weights: sync.Queue | None
    """From the first of two column groups to the second."""
    by_row: ops.Ref | None
    """The decay, peak and total that go with those weights."""
    column_group: int

    def run(self) -> None:
        def run_part(part: Part) -> None:
            self.queries.fetch(part)
            if self.config.row_groups == 1:
                self._attend(part)
            else:
                has_rows = self.queries.first_row < part.tile.num_tokens * self.config.tile_heads
                lax.cond(has_rows, lambda: self._attend(part), lambda: self._skip(part))
            self.queries.release(part)

        inputs = self.inputs
        for_each_part(self.config, inputs.workers, inputs.tiles, run_part, inputs.list_ends)

    def _attend(self, part: Part) -> None:
        softmax = Softmax(self.config, self.options, self.inputs, part, self.queries.tile_rows)
        start = softmax.start(ROWS, self._columns)
        if self.column_group > 0:
            add_block = functools.partial(self._add_weighed_block, part)
            end = lax.fori_loop(jnp.int32(0), part.num_blocks, add_block, start)
        elif self.config.overlaps:
            overlap = functools.partial(self._overlap, part, softmax, start)
            end = lax.cond(part.num_blocks > 0, overlap, lambda: start)
        else:
            self.queries.convert(part)
            add_block = functools.partial(self._add_block, part, softmax)
            end = lax.fori_loop(jnp.int32(0), part.num_blocks, add_block, start)
        self.queries.await_next(part)
        widen = functools.partial(self.queries.widen_stores, part, self._first_column)
        softmax.store(self.outputs, end, self._first_column, widen)

    def _skip(self, part: Part) -> None:
        def skip_block(count: Array, _: None) -> None:
            for queue in (self.values,) if self.config.latent else (self.keys, self.values):
                queue.get(count)
                queue.release(count)

        lax.fori_loop(part.blocks_before, part.blocks_before + part.num_blocks, skip_block, None)
        self.queries.await_next(part)

    def _add_block(self, part: Part, softmax: Softmax, block: Array, state: State) -> State:
        scores = self._scores(part, block)
        weights, decay, peak, total = softmax.weigh(block, scores, state, self.config.slack)
        weights = weights.astype(self.config.dtype)
        if self.weights is not None and self.by_row is not None:
            self.weights.reserve(part.blocks_before + block)[...] = weights
            for number, values in enumerate((decay, peak, total)):
                self.by_row[number] = values
            self.weights.publish(part.blocks_before + block)
        weighted = self._decayed(state.weighted, decay)
        return State(peak, total, self._add_values(part, block, weighted, weights))

    def _add_weighed_block(self, part: Part, block: Array, state: State) -> State:
        """Add the values' other columns, by the weights that the first column group computed."""
        assert self.weights is not None
        assert self.by_row is not None
        weights = self.weights.get(part.blocks_before + block)
        decay, peak, total = (ops.load(self.by_row.at[i], MATRIX.reduce(1)) for i in range(3))
        weighted = self._decayed(state.weighted, decay)
        weighted = self._add_values(part, block, weighted, weights)
        self.weights.release(part.blocks_before + block)
        return State(peak, total, weighted)

    def _overlap(self, part: Part, softmax: Softmax, state: State) -> State:
        """Weigh each block's scores while the tensor cores sum the previous block's values."""
        zero, dtype = jnp.int32(0), self.config.dtype
        scores = self._scores(part, zero)
        weights, _, peak, total = softmax.weigh(zero, scores, state, self.config.slack)

        def add_block(block: Array, carry: tuple[Array, State]) -> tuple[Array, State]:
            (earlier, state), count = carry, part.blocks_before + block
            keys = self.keys.get(count)

            def multiply(scores: ops.Ref, weighted: ops.Ref) -> Any:
                plgpu.wgmma(scores, self.queries.of(part), keys.transpose((1, 0)))
                values = self._get_values(part, block - 1)
                weighted[...] = state.weighted
                plgpu.wgmma(weighted, earlier, values)
                ready = plgpu.wgmma_accumulator_load(scores, wait_n=1)
                self.keys.release(count)
                *rest, total = softmax.weigh(block, ready, state, self.config.slack)
                # Left to itself, ptxas waits for the second product before the softmax. It moves
                # nothing across the loop in which a queue waits, and this wait is long over.
                total = lax.optimization_barrier(total)
                self.values.get(count - 1)
                return (*rest, total), weighted[...]

            (weights, decay, peak, total), weighted = pl.run_scoped(
                multiply, _accumulator(self.config.block), _accumulator(self._columns)
            )
            self.values.release(count - 1)
            return weights.astype(dtype), State(peak, total, self._decayed(weighted, decay))

        carry = weights.astype(dtype), State(peak, total, state.weighted)
        weights, state = lax.fori_loop(jnp.int32(1), part.num_blocks, add_block, carry)
        weighted = self._add_values(part, part.num_blocks - 1, state.weighted, weights)
        return state._replace(weighted=weighted)

    def _scores(self, part: Part, block: Array) -> Array:
        keys = self.keys.get(part.blocks_before + block)
        # This adds zero. A compiler that knew so would keep the address of every 16 columns of
        # wide queries in registers throughout the loop, and spill others.
        is_wide = self.config.key_width > MAX_COLUMNS
        zero = lax.shift_right_logical(part.blocks_before + block, jnp.int32(31)) if is_wide else 0
        queries = self.queries.of(part, zero)

        def multiply(scores: ops.Ref) -> Array:
            plgpu.wgmma(scores, queries, keys.transpose((1, 0)))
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

    def _decayed(self, weighted: Array, decay: Array) -> Array:
        def multiply() -> Array:
            return weighted * ops.spread(decay, self._columns, MATRIX)

        if not self.config.slack:
            return multiply()
        return lax.cond(sync.any_in_warp(decay != 1), multiply, lambda: weighted)

    @property
    def _columns(self) -> int:
        return self.config.value_width // self.config.column_groups

    @property
    def _first_column(self) -> int:
        return self.column_group * self._columns

    def _get_values(self, part: Part, block: Array) -> ops.Ref:
        """The block's values, with zeros for those that no query sees: no weight hides a NaN."""
        config, first_key = self.config, part.first_key + block * self.config.block
        has_arrived = config.latent and self.column_group == 0  # As the keys.
        stage = (self.values.stage if has_arrived else self.values.get)(part.blocks_before + block)
        values = stage.at[:, pl.ds(self._first_column, self._columns)]
        layout = sync.copy_layout(config.dtype, config.key_width)
        count, run = layout.to_mgpu().base_tile_shape
        count = max(config.piece, count)
        begin = self.options.first_visible(part.tile.position) - first_key
        end, size = part.tile.end_key - first_key, jnp.int32(count)

        def clean(first: Any) -> None:
            # Consumers that share the values all store the same ones, so they need no barrier.
            row = ops.spread(first + ops.row_numbers(count, layout), run, layout)
            for column in range(0, self._columns, run):
                edge = values.at[pl.ds(first, count), pl.ds(column, run)]
                edge[...] = jnp.where((row >= begin) & (row < end), ops.load(edge, layout), 0)
            sync.fence_stores()
            sync.sync_warpgroup()

        # Only the first and the last piece can have any: those beyond were loaded as zeros.
        if self.options.is_local:
            first = lax.div(begin, size) * size if config.invariant else 0
            pl.when(begin > 0)(lambda: clean(first))
        is_ragged = (end < config.block) & (lax.rem(end, jnp.int32(config.piece)) != 0)
        pl.when(is_ragged)(lambda: clean(lax.div(end, size) * size))
        return values


def _accumulator(width: int) -> Any:
    return plgpu.ACC((ROWS, width), jnp.float32)
