"""The online softmax of a tile of queries: all that lies between and after the two products.

Scores are kept in base 2, so that a weight costs one multiply-add and one `exp2`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.attention.mosaic.config import Config
from kvjax.pallas.attention.mosaic.schedule import Part, Tile, locate_heads
from kvjax.pallas.gpu_ops import MATRIX
from kvjax.pallas.ragged import AttentionOptions

NO_KEYS = -1e30
"""The peak of a query that has seen no key. It is finite so that differences are never NaN."""
SLACK = 8
"""How far a logit may pass a peak that lags. Weights reach 2 to this power, which float16 holds."""
_LOG2_E = math.log2(math.e)


class Inputs(NamedTuple):
    workers: ops.Ref
    tiles: ops.Ref
    table: ops.Ref
    page_offset: ops.Ref
    q: ops.Ref
    """[T, Hq, D]: `Schedule.queries`."""
    pools: list[ops.Ref]
    """Each has a row for every slot."""
    k_scale: ops.Ref | None
    """[1] or [Hq], as is `v_scale`."""
    v_scale: ops.Ref | None
    sinks: ops.Ref | None
    alibi_slopes: ops.Ref | None
    span_ends: ops.Ref | None
    tree: ops.Ref | None
    """[T, words]: bit `i` of a row says whether it sees key `kv_len - 1 - i`."""
    listed: ops.Ref | None
    """For `Lists`, a bit for each entry of the table: whether it is a key."""
    list_ends: ops.Ref | None
    """For `Lists`, where each row's last key ends."""


class Outputs(NamedTuple):
    out: ops.Ref
    """[T, Hq, Dv]"""
    partial: ops.Ref
    """[slots, Hq, Dv]: float32 outputs over some of the keys."""
    log_total: ops.Ref
    """[slots * Hq]: log2 of those keys' total weight."""
    lse: ops.Ref | None = None
    """[T * Hq]"""


class State(NamedTuple):
    peak: Array
    total: Array
    weighted: Array


class Logits(NamedTuple):
    scores: Array
    scale: Any
    """What multiplies them into base 2: a scalar, or a number for each row."""

    def weights(self, peak: Array) -> Array:
        size = self.scores.shape[1]
        return jnp.exp2(self.scores * _by_column(self.scale, size) - _by_column(peak, size))


class Softmax:
    """What one warpgroup does with its rows of one part of a tile."""

    def __init__(
        self,
        config: Config,
        options: AttentionOptions,
        inputs: Inputs,
        part: Part,
        tile_rows: Callable[[ops.Layout], Array],
    ) -> None:
        """`tile_rows(layout)` gives the tile's row for each row of the warpgroup's matrices.

        Of `options`, only the static fields count: its arrays come through `inputs`.
        """
        self._config, self._options, self._inputs = config, options, inputs
        self._part, self._tile_rows = part, tile_rows
        self._scale = options.scale * self._by_head(inputs.k_scale, 1)
        self._slopes = self._by_head(inputs.alibi_slopes, None)

    def indices(self, first_token: Array, rows: Array, packed: int | None = None) -> Array:
        """`query_indices`, as if the tile started at this token."""
        tile = self._part.tile._replace(token=first_token)
        return query_indices(self._config, tile, rows, packed)

    def start(self, num_rows: int, num_columns: int) -> State:
        peak, total = ops.full((num_rows,), NO_KEYS, MATRIX), ops.full((num_rows,), 0, MATRIX)
        if self._inputs.sinks is not None:
            sinks = self._by_head(self._inputs.sinks, None) * _LOG2_E
            peak = jnp.maximum(peak, sinks + jnp.where(self._part.has_sinks, 0.0, -jnp.inf))
            total = jnp.where(peak > NO_KEYS, total + 1, total)
        return State(peak, total, ops.full((num_rows, num_columns), 0, MATRIX))

    def weigh(
        self, block: Array, scores: Array, state: State, slack: int = 0
    ) -> tuple[Array, Array, Array, Array]:
        """The block's weights, the decay of the earlier ones, and the new peak and total.

        A peak stays, and so its decay is 1, until a weight would pass `2 ** slack`.
        """
        logits = self.logits(block, scores)
        peak = logits.scores.max(axis=1) * logits.scale
        if slack:
            peak = jnp.where(peak > state.peak + slack, peak, state.peak)
        else:
            peak = jnp.maximum(state.peak, peak)
        weights, decay = logits.weights(peak), jnp.exp2(state.peak - peak)
        return weights, decay, peak, state.total * decay + weights.sum(axis=1)

    def logits(self, block: Array, scores: Array) -> Logits:
        """The block's scores, capped, biased and masked."""
        scale, cap, size = self._scale, self._options.soft_cap, self._config.block
        first_key = self._part.first_key + block * size
        if cap is not None:
            scores, scale = _tanh(scores * _by_column(scale / cap, size)), cap
        if self._slopes is not None:
            position = self._part.tile.position + self._locate(self._tile_rows(MATRIX))[0]
            distance = _by_column(position - first_key, size)
            distance -= ops.column_numbers(scores.shape, MATRIX)
            bias = _by_column(self._slopes, size) * distance.astype(jnp.float32)
            scores, scale = scores * _by_column(scale, size) - bias, 1.0
        return Logits(self._mask(first_key, scores), scale * _LOG2_E)

    def store(
        self,
        outputs: Outputs,
        state: State,
        first_column: Any,
        rearrange: Callable[[Array], tuple[Array, ops.Layout]] = lambda out: (out, MATRIX),
    ) -> None:
        """Write the part's result. `rearrange` may give a layout that is faster to store."""
        part, pack, columns = self._part, self._config.pack, state.weighted.shape[1]
        total = jnp.where(state.total == 0, 1, state.total)
        factor = self._by_head(self._inputs.v_scale, 1) / total
        result = state.weighted * _by_column(factor, columns)

        def write(ref: ops.Ref, first_token: Array, values: Array, layout: ops.Layout) -> None:
            width = columns // pack
            for packed in range(pack):
                rows = self.indices(first_token, self._tile_rows(layout), packed)
                own = values[:, packed * width : (packed + 1) * width]
                ops.scatter(ref, rows, own, layout, start=first_column, width=ref.shape[2])

        @pl.when(part.slot < 0)
        def _() -> None:
            write(outputs.out, part.tile.token, *rearrange(result.astype(outputs.out.dtype)))
            if outputs.lse is not None:
                rows = self.indices(part.tile.token, self._tile_rows(MATRIX))
                ops.scatter(outputs.lse, rows, log_sum_exp(state.peak, total), MATRIX)

        @pl.when(part.slot >= 0)
        def _() -> None:
            write(outputs.partial, part.slot, result, MATRIX)
            rows = self.indices(part.slot, self._tile_rows(MATRIX))
            ops.scatter(outputs.log_total, rows, state.peak + jnp.log2(total), MATRIX)

    def _locate(self, rows: Array) -> tuple[Array, Array, Array]:
        return _locate(self._config, self._part.tile, rows)

    def _by_head(self, numbers: ops.Ref | None, default: Any) -> Any:
        """Each row's own number, or a scalar if all heads have the same one."""
        if numbers is None:
            return default
        if numbers.shape[0] == 1:
            return numbers[0]
        return ops.gather(numbers, self._locate(self._tile_rows(MATRIX))[1], MATRIX)

    def _mask(self, first_key: Array, scores: Array) -> Array:
        tile, options, size = self._part.tile, self._options, self._config.block
        tree, span_ends = self._inputs.tree, self._inputs.span_ends
        listed = self._listed(first_key)

        def hide() -> Array:
            token = self._locate(self._tile_rows(MATRIX))[0]
            position = tile.position + token
            column = ops.column_numbers(scores.shape, MATRIX)
            last = position
            if span_ends is not None:
                last = jnp.maximum(last, ops.gather(span_ends, tile.token + token, MATRIX) - 1)
            last = jnp.minimum(last, tile.end_key - 1)
            visible = column <= _by_column(last - first_key, size)
            if options.is_local:
                visible &= column >= _by_column(options.first_visible(position) - first_key, size)
            for word in range(0 if tree is None else tree.shape[1]):
                bits = ops.gather(tree, tile.token + token, MATRIX, start=word)
                bit = tile.kv_len - 1 - 32 * word - first_key - column
                allowed = lax.shift_right_logical(_by_column(bits, size), bit & 31) & 1
                visible &= (allowed == 1) | (bit < 0) | (bit > 31)
            for word, bits in enumerate(listed):
                bit = column - 32 * word
                allowed = lax.shift_right_logical(column * 0 + bits, bit & 31) & 1
                visible &= (allowed == 1) | (bit < 0) | (bit > 31)
            return jnp.where(visible, scores, -jnp.inf)

        # Most blocks are visible to all of the tile, and skip this.
        seen_by_all = jnp.minimum(tile.position + 1, tile.end_key)
        if tree is not None:
            seen_by_all = jnp.minimum(seen_by_all, tile.kv_len - 32 * tree.shape[1])
        is_edge = first_key + size > seen_by_all
        if options.is_local:
            is_edge |= first_key < options.first_visible(tile.position + tile.num_tokens - 1)
        for bits in listed:
            is_edge |= bits != -1
        return lax.cond(is_edge, hide, lambda: scores)

    def _listed(self, first_key: Array) -> list[Array]:
        """The block's own words of `Inputs.listed`, if there is one."""
        listed = self._inputs.listed
        if listed is None:
            return []
        keys = [first_key + offset for offset in range(0, self._config.block, 32)]
        words = [jnp.minimum(key >> 5, listed.shape[1] - 1) for key in keys]
        return [listed[self._part.tile.row, word] >> (first_key & 31) for word in words]


def query_indices(config: Config, tile: Tile, rows: Array, packed: int | None = None) -> Array:
    """For `rows` of the tile, indices into an array of tokens by heads, or -1 for none.

    With `packed`, only the rows of that one among the packed KV heads have an index.
    """
    token, head, real = _locate(config, tile, rows)
    if packed is not None and config.pack > 1:
        kv_head = lax.div(head, jnp.int32(config.group // config.pack))
        real &= lax.rem(kv_head, jnp.int32(config.pack)) == packed
    return jnp.where(real, (tile.token + token) * config.num_heads + head, -1)


def _locate(config: Config, tile: Tile, rows: Array) -> tuple[Array, Array, Array]:
    """For each of `rows`: its token in the tile, its head, and whether it is a real query."""
    heads, (kv_head, first) = jnp.int32(config.tile_heads), locate_heads(config)
    token, in_group = lax.div(rows, heads), first + lax.rem(rows, heads)
    real = (token < tile.num_tokens) & (in_group < config.group)
    return token, kv_head * config.group + in_group, real


def log_sum_exp(peak: Array, total: Array) -> Array:
    """In base e, from a peak in base 2. It is minus infinity for a query that saw no key."""
    return jnp.where(peak <= NO_KEYS, -jnp.inf, (peak + jnp.log2(total)) * (1 / _LOG2_E))


def _by_column(numbers: Any, width: int) -> Any:
    """Repeat each row's number in `width` columns. A scalar stays as it is."""
    return ops.spread(numbers, width, MATRIX) if getattr(numbers, "ndim", 0) else numbers


def _tanh(x: Array) -> Array:
    """The card's own `tanh` has 11 good bits, too few once a cap of 50 multiplies it."""
    return 1 - 2 / (jnp.exp2(x * (2 * _LOG2_E)) + 1)
