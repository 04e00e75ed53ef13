"""The GPU attention kernel's arithmetic: an online softmax of 64 queries over blocks of keys.

Scores are kept in base 2, so that a weight costs one multiply-add and one `exp2`.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas import gpu_sync as sync
from kvjax.pallas.attention.gpu_config import MAX_COLUMNS, ROWS, Config
from kvjax.pallas.attention.gpu_schedule import Part, for_each_part, locate_heads
from kvjax.pallas.ragged import AttentionOptions

NO_KEYS = -1e30
"""The peak of a query that has seen no key. It is finite so that differences are never NaN."""
_LOG2_E = math.log2(math.e)
_MATRIX = plgpu.Layout.WGMMA
_WIDE_ACCESS = ops.row_layout(8, 8)


class Inputs(NamedTuple):
    workers: ops.Ref
    tiles: ops.Ref
    table: ops.Ref
    page_offset: ops.Ref
    q: ops.Ref
    """[T, Hq, D]"""
    pools: list[ops.Ref]
    """Each [N * P, H * width]."""
    k_scale: ops.Ref | None
    v_scale: ops.Ref | None
    sinks: ops.Ref | None
    tree: ops.Ref | None
    """[T, words]: bit `i` of a row says whether it sees key `kv_len - 1 - i`."""


class Outputs(NamedTuple):
    out: ops.Ref
    """[T, Hq, Dv]"""
    partial: ops.Ref
    """[slots, Hq, Dv]: float32 outputs over some of the keys."""
    log_total: ops.Ref
    """[slots * Hq]: log2 of those keys' total weight."""


class _Softmax(NamedTuple):
    peak: Array
    total: Array
    weighted: Array


@dataclasses.dataclass(frozen=True)
class Consumer:
    config: Config
    options: AttentionOptions
    inputs: Inputs
    outputs: Outputs
    keys: sync.Queue
    values: sync.Queue
    queries: ops.Ref

    def run(self) -> None:
        def run_part(part: Part) -> None:
            if self.config.row_groups == 1:
                self._attend(part)
            else:
                has_rows = self._row_group * ROWS < part.tile.num_tokens * self.config.tile_heads
                lax.cond(has_rows, lambda: self._attend(part), lambda: self._skip(part))

        for_each_part(self.config, self.inputs.workers, self.inputs.tiles, run_part)

    def _attend(self, part: Part) -> None:
        self._load_queries(part)
        start = self._initial_state(part)
        if self.config.overlaps:
            end = lax.cond(part.num_blocks > 0, lambda: self._overlap(part, start), lambda: start)
        else:
            add_block = functools.partial(self._add_block, part)
            end = lax.fori_loop(jnp.int32(0), part.num_blocks, add_block, start)
        self._store(part, end)

    def _skip(self, part: Part) -> None:
        def skip_block(count: Array, _: None) -> None:
            for queue in (self.values,) if self.config.latent else (self.keys, self.values):
                queue.get(count)
                queue.release(count)

        lax.fori_loop(part.blocks_before, part.blocks_before + part.num_blocks, skip_block, None)

    def _add_block(self, part: Part, block: Array, state: _Softmax) -> _Softmax:
        weights, decay, peak, total = self._weigh(part, block, self._scores(part, block), state)
        weighted = state.weighted * ops.spread(decay, self._columns, _MATRIX)
        return _Softmax(peak, total, self._add_values(part, block, weighted, weights))

    def _overlap(self, part: Part, state: _Softmax) -> _Softmax:
        """Weigh each block's scores while the tensor cores sum the previous block's values."""
        zero, dtype = jnp.int32(0), self.config.dtype
        weights, _, peak, total = self._weigh(part, zero, self._scores(part, zero), state)

        def add_block(block: Array, carry: tuple[Array, _Softmax]) -> tuple[Array, _Softmax]:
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
                return self._weigh(part, block, ready, state), weighted[...]

            (weights, decay, peak, total), weighted = pl.run_scoped(
                multiply, _accumulator(self.config.block), _accumulator(self._columns)
            )
            self.values.release(part.blocks_before + block - 1)
            weighted *= ops.spread(decay, self._columns, _MATRIX)
            return weights.astype(dtype), _Softmax(peak, total, weighted)

        carry = weights.astype(dtype), _Softmax(peak, total, state.weighted)
        weights, state = lax.fori_loop(jnp.int32(1), part.num_blocks, add_block, carry)
        weighted = self._add_values(part, part.num_blocks - 1, state.weighted, weights)
        return state._replace(weighted=weighted)

    def _scores(self, part: Part, block: Array) -> Array:
        keys = self.keys.get(part.blocks_before + block)

        def multiply(scores: ops.Ref) -> Array:
            plgpu.wgmma(scores, self.queries.at[self._row_group], keys.transpose((1, 0)))
            return scores[...]

        scores = pl.run_scoped(multiply, _accumulator(self.config.block))
        if not self.config.latent:
            self.keys.release(part.blocks_before + block)
        return scores

    def _add_values(self, part: Part, block: Array, weighted: Array, weights: Array) -> Array:
        weights, values = weights.astype(self.config.dtype), self._get_values(part, block)

        def multiply(total: ops.Ref) -> Array:
            total[...] = weighted
            plgpu.wgmma(total, weights, values)
            return total[...]

        weighted = pl.run_scoped(multiply, _accumulator(self._columns))
        self.values.release(part.blocks_before + block)
        return weighted

    @property
    def _is_local(self) -> bool:
        return self.options.window is not None or self.options.chunk is not None

    @property
    def _columns(self) -> int:
        return self.config.value_width // self.config.column_groups

    @property
    def _first_column(self) -> Any:
        return lax.axis_index("warpgroup") * self._columns if self.config.column_groups > 1 else 0

    @property
    def _row_group(self) -> Any:
        return lax.axis_index("warpgroup") if self.config.row_groups > 1 else 0

    def _rows(self, part: Part, layout: ops.Layout) -> tuple[Array, Array, Array]:
        """For each of this warpgroup's rows: its token in the tile, its head, and if it is real."""
        config = self.config
        row = self._row_group * ROWS + ops.row_numbers(ROWS, layout)
        heads, (kv_head, first) = jnp.int32(config.tile_heads), locate_heads(config)
        token, in_group = lax.div(row, heads), first + lax.rem(row, heads)
        real = (token < part.tile.num_tokens) & (in_group < config.group)
        return token, kv_head * config.group + in_group, real

    def _row_indices(
        self, part: Part, first_token: Array, layout: ops.Layout, packed: int | None = None
    ) -> Array:
        """Indices into an array of tokens by heads, or -1: only those of one `packed` KV head."""
        config = self.config
        token, head, real = self._rows(part, layout)
        if packed is not None and config.pack > 1:
            kv_head = lax.div(head, jnp.int32(config.group // config.pack))
            real &= lax.rem(kv_head, jnp.int32(config.pack)) == packed
        return jnp.where(real, (first_token + token) * config.num_heads + head, -1)

    def _load_queries(self, part: Part) -> None:
        # The previous queries must have had their last reader. Column groups share theirs.
        if self.config.column_groups > 1:
            sync.sync_consumers()
        else:
            sync.sync_warpgroup()
        head_dim = self.inputs.q.shape[2]
        for start in range(0, head_dim, MAX_COLUMNS):
            width, loaded = min(head_dim - start, MAX_COLUMNS), []
            for packed in range(self.config.pack):
                rows = self._row_indices(part, part.tile.token, _WIDE_ACCESS, packed)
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

    def _initial_state(self, part: Part) -> _Softmax:
        peak, total = ops.full((ROWS,), NO_KEYS, _MATRIX), ops.full((ROWS,), 0, _MATRIX)
        if self.inputs.sinks is not None:
            sinks = ops.gather(self.inputs.sinks, self._rows(part, _MATRIX)[1], _MATRIX) * _LOG2_E
            peak = jnp.maximum(peak, sinks + jnp.where(part.has_sinks, 0, -jnp.inf))
            total = jnp.where(peak > NO_KEYS, total + 1, total)
        return _Softmax(peak, total, ops.full((ROWS, self._columns), 0, _MATRIX))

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

        # Only the first and the last piece can have any: later ones were loaded as zeros.
        if self._is_local:
            pl.when(begin > 0)(lambda: clean(0))
        is_ragged = (end < config.block) & (lax.rem(end, jnp.int32(config.piece)) != 0)
        pl.when(is_ragged)(lambda: clean(lax.div(end, size) * size))
        return values

    def _weigh(
        self, part: Part, block: Array, scores: Array, state: _Softmax
    ) -> tuple[Array, Array, Array, Array]:
        """The block's weights, the decay of the earlier ones, and the new peak and total."""
        options, k_scale = self.options, self.inputs.k_scale
        scale: Any = options.scale if k_scale is None else options.scale * k_scale[0]
        if options.soft_cap is not None:
            scores, scale = _tanh(scores * (scale / options.soft_cap)), options.soft_cap
        scores = self._mask(part, part.first_key + block * self.config.block, scores)
        scale *= _LOG2_E
        peak = jnp.maximum(state.peak, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - ops.spread(peak, self.config.block, _MATRIX))
        decay = jnp.exp2(state.peak - peak)
        return weights, decay, peak, state.total * decay + weights.sum(axis=1)

    def _mask(self, part: Part, first_key: Array, scores: Array) -> Array:
        tile, options, tree, size = part.tile, self.options, self.inputs.tree, self.config.block

        def hide() -> Array:
            token = self._rows(part, _MATRIX)[0]
            position = tile.position + token
            column = ops.column_numbers(scores.shape, _MATRIX)
            last = jnp.minimum(position, tile.end_key - 1)
            visible = column <= ops.spread(last - first_key, size, _MATRIX)
            if self._is_local:
                first = options.first_visible(position)
                visible &= column >= ops.spread(first - first_key, size, _MATRIX)
            for word in range(0 if tree is None else tree.shape[1]):
                bits = ops.gather(tree, tile.token + token, _MATRIX, start=word)
                bit = tile.kv_len - 1 - 32 * word - first_key - column
                allowed = lax.shift_right_logical(ops.spread(bits, size, _MATRIX), bit & 31) & 1
                visible &= (allowed == 1) | (bit < 0) | (bit > 31)
            return jnp.where(visible, scores, -jnp.inf)

        # Most blocks are visible to all of the tile, and skip this.
        seen_by_all = jnp.minimum(tile.position + 1, tile.end_key)
        if tree is not None:
            seen_by_all = jnp.minimum(seen_by_all, tile.kv_len - 32 * tree.shape[1])
        is_edge = first_key + size > seen_by_all
        if self._is_local:
            is_edge |= first_key < options.first_visible(tile.position + tile.num_tokens - 1)
        return lax.cond(is_edge, hide, lambda: scores)

    def _store(self, part: Part, state: _Softmax) -> None:
        outputs, v_scale, start = self.outputs, self.inputs.v_scale, self._first_column
        total = jnp.where(state.total == 0, 1, state.total)
        factor = (1 if v_scale is None else v_scale[0]) / total
        result = state.weighted * ops.spread(factor, self._columns, _MATRIX)

        def write(ref: ops.Ref, first_token: Array, values: Array, layout: ops.Layout) -> None:
            width = self._columns // self.config.pack
            for packed in range(self.config.pack):
                rows = self._row_indices(part, first_token, layout, packed)
                own = values[:, packed * width : (packed + 1) * width]
                ops.scatter(ref, rows, own, layout, start=start, width=ref.shape[2])

        @pl.when(part.slot < 0)
        def _() -> None:
            out, layout = result.astype(outputs.out.dtype), _MATRIX
            if self.config.row_groups > 1 and self._columns <= self.queries.shape[2]:
                # Through the queries' memory, stores become 16 bytes a thread instead of 4.
                staging = self.queries.at[self._row_group, :, pl.ds(0, self._columns)]
                sync.sync_warpgroup()
                staging[...] = lax.bitcast_convert_type(out, staging.dtype)
                sync.sync_warpgroup()
                layout = _WIDE_ACCESS
                out = lax.bitcast_convert_type(ops.load(staging, layout), out.dtype)
            write(outputs.out, part.tile.token, out, layout)

        @pl.when(part.slot >= 0)
        def _() -> None:
            write(outputs.partial, part.slot, result, _MATRIX)
            rows = self._row_indices(part, part.slot, _MATRIX)
            ops.scatter(outputs.log_total, rows, state.peak + jnp.log2(total), _MATRIX)


def _accumulator(width: int) -> Any:
    return plgpu.ACC((ROWS, width), jnp.float32)


def _tanh(x: Array) -> Array:
    """The card's own `tanh` has 11 good bits, too few once a cap of 50 multiplies it."""
    return 1 - 2 / (jnp.exp2(x * (2 * _LOG2_E)) + 1)
