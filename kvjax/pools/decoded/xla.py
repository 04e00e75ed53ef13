"""The decoding ops in XLA. Each works through blocks, so its memory ignores the context length."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.attention.xla import MASKED, blockwise_attention
from kvjax.pallas.padding import pad_axis, round_up
from kvjax.pallas.ragged import Attended, AttentionOptions, RaggedBatch, find_segments
from kvjax.planning.layout import PoolLayout
from kvjax.pools import rows, storage
from kvjax.pools.decoded import LayerPages, TopK

_MAX_GATHERED = 1 << 24
"""Elements that the sparse ops gather at once."""
_MIN_BLOCK_TOKENS = 256


def write_coded(
    pages: LayerPages, slots: Array, kv: tuple[Array, ...], scales: Array | None
) -> storage.Buffers:
    """Store keys and values, or latent rows, in `slots`, which already count through all layers."""
    layout, buffers = pages.layout, pages.buffers
    for name, values in zip(layout.heads.field_names, kv, strict=True):
        buffers = rows.write_field(layout, buffers, name, slots, values, scales)
    return buffers


def coded_attention(
    q: Array, pages: LayerPages, batch: RaggedBatch, options: AttentionOptions
) -> Attended:
    def read(page_ids: Array) -> tuple[Array, Array]:
        ids = page_ids + pages.page_offset
        k, v = rows.decode_kv(pages.layout, pages.buffers, ids, storage.take_pages)
        return k.astype(q.dtype), v.astype(q.dtype)

    return blockwise_attention(q, read, batch, options)


class _Query(NamedTuple):
    """What one query token may see of its sequence."""

    row: Array
    kv_len: Array
    position: Array
    first_key: Array
    end_key: Array
    tree_mask: Array | None
    last_key_positions: Array | None
    """With a tree, the positions by depth of the sequence's last `M` keys."""


def _queries(batch: RaggedBatch, num_tokens: int, options: AttentionOptions) -> _Query:
    sequence, offset, real = find_segments(batch.query_lens, num_tokens)
    kv_len, query_len = batch.kv_lens[sequence], batch.query_lens[sequence]
    index = kv_len - query_len + offset
    end_key = index + 1 if options.causal else kv_len
    if batch.span_ends is not None:
        end_key = jnp.clip(batch.span_ends, end_key, kv_len)
    end_key = jnp.where(real, end_key, 0)
    position, last_positions = index, None
    if batch.tree_mask is not None and batch.q_positions is not None:
        position = batch.q_positions
        back = jnp.arange(-batch.tree_mask.shape[1], 0)[None]
        by_depth = position.at[batch.query_start_loc[sequence + 1][:, None] + back].get(mode="clip")
        last_positions = jnp.where(-back <= query_len[:, None], by_depth, kv_len[:, None] + back)
    first_key = jnp.where(real, options.first_visible(position), 0)
    row = batch.rows[sequence]
    return _Query(row, kv_len, position, first_key, end_key, batch.tree_mask, last_positions)


def _visible(query: _Query, keys: Array) -> tuple[Array, Array]:
    """Whether the query sees each key, and the key's position."""
    visible, positions = (keys >= 0) & (keys < query.end_key), keys
    if query.tree_mask is not None and query.last_key_positions is not None:
        column = keys - query.kv_len + len(query.tree_mask)
        inside = jnp.clip(column, 0, len(query.tree_mask) - 1)
        visible &= (column < 0) | query.tree_mask[inside]
        positions = jnp.where(column < 0, keys, query.last_key_positions[inside])
    return visible & (positions >= query.first_key), positions


def _slots(pages: LayerPages, batch: RaggedBatch, query: _Query, keys: Array) -> Array:
    column, offset = jnp.divmod(jnp.maximum(keys, 0), pages.layout.page_size)
    page = batch.table.at[query.row, column].get(mode="clip") + pages.page_offset
    return page * pages.layout.page_size + offset


def _in_chunks(fn: Callable[..., Any], args: tuple[Any, ...], elements_per_token: int) -> Any:
    """Apply `fn` to chunks of the tokens on the first axis of `args`. Padding sees no key."""
    num_tokens = len(jax.tree.leaves(args)[0])
    size = min(max(_MAX_GATHERED // elements_per_token, 1), num_tokens)
    padded = round_up(num_tokens, size)
    chunks = jax.tree.map(lambda x: pad_axis(x, 0, padded).reshape(-1, size, *x.shape[1:]), args)
    out = lax.map(lambda chunk: fn(*chunk), chunks)
    return jax.tree.map(lambda x: x.reshape(padded, *x.shape[2:])[:num_tokens], out)


def _product(subscripts: str, left: Array, right: Array) -> Array:
    left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return jnp.einsum(subscripts, left, right, precision=lax.Precision.HIGHEST)


def selected_attention(
    q: Array, pages: LayerPages, batch: RaggedBatch, selected: Array, options: AttentionOptions
) -> Attended:
    """Attention over the keys `selected [T, S, K]`, with `S` lists shared evenly by the heads."""
    num_kv_heads, head_dim, v_head_dim = pages.layout.heads[:3]
    num_lists = selected.shape[1]
    num_sets = max(num_lists, num_kv_heads)

    def attend(q: Array, query: _Query, keys: Array) -> Attended:
        k, v = rows.read_kv(pages.layout, pages.buffers, _slots(pages, batch, query, keys))
        sets = jnp.arange(num_sets)
        lists, heads = sets * num_lists // num_sets, sets * num_kv_heads // num_sets
        visible, positions = (each[lists] for each in _visible(query, keys))
        # Hidden slots may hold NaN, which a weight of zero would not remove.
        k, v = (jnp.where(visible[..., None], part[lists, :, heads], 0) for part in (k, v))
        scores = _product("sgd,skd->sgk", q.reshape(num_sets, -1, head_dim), k) * options.scale
        distances = (query.position - positions).astype(jnp.float32)
        weights, lse = _softmax(scores, visible[:, None], distances[:, None], options)
        out = _product("sgk,skd->sgd", weights, v).reshape(-1, v_head_dim)
        out = (out if options.v_scale is None else out * options.v_scale).astype(q.dtype)
        return (out, lse.ravel()) if options.return_lse else out

    gathered = num_lists * selected.shape[2] * num_kv_heads * (head_dim + v_head_dim)
    return _in_chunks(jax.vmap(attend), (q, _queries(batch, len(q), options), selected), gathered)


def _softmax(
    scores: Array, visible: Array, distances: Array, options: AttentionOptions
) -> tuple[Array, Array]:
    """The weights, and the log-sum-exp."""
    if options.k_scale is not None:
        scores *= options.k_scale
    if options.soft_cap is not None:
        scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
    if options.alibi_slopes is not None:
        scores -= options.alibi_slopes.reshape(*scores.shape[:2], 1) * distances
    scores = jnp.where(visible, scores, MASKED)
    sinks = -jnp.inf if options.sinks is None else options.sinks.reshape(*scores.shape[:2], 1)
    peak = jnp.maximum(scores.max(axis=-1, keepdims=True), sinks)
    weights = jnp.where(visible, jnp.exp(scores - peak), 0)
    total = weights.sum(axis=-1, keepdims=True) + jnp.exp(sinks - peak)
    return weights / jnp.where(total == 0, 1, total), peak + jnp.log(total)


def select_tokens(
    q: Array,
    pages: LayerPages,
    batch: RaggedBatch,
    weights: Array | None,
    top_k: TopK,
    options: AttentionOptions,
) -> Array:
    """The best-scoring visible keys, or blocks of them, `[T, S, K]`, best first and padded with -1.

    With `weights`, the heads' scores are summed and `S` is 1. Without, each head has a list.
    """
    layout, count = pages.layout, top_k.count
    num_lists = q.shape[1] if weights is None else 1
    size, capacity = top_k.block_size, batch.table.shape[1] * layout.page_size
    block = round_up(min(max(count * size, _MIN_BLOCK_TOKENS), capacity), size)

    def merge_block(
        q: Array, weights: Array | None, query: _Query, best: tuple[Array, Array], number: Array
    ) -> tuple[Array, Array]:
        keys = query.first_key + number * block + jnp.arange(block, dtype=jnp.int32)
        scores = _scores(layout, pages.buffers, _slots(pages, batch, query, keys), q, weights)
        scores = jnp.where(scores == 0, 0, scores)  # Or -0 would lose a tie with 0.
        visible = jnp.broadcast_to(_visible(query, keys)[0], scores.shape)
        scores = jnp.where(visible, scores, -jnp.inf).reshape(num_lists, -1, size).max(axis=2)
        blocks = jnp.where(visible, keys[None] // size, -1)[:, ::size]
        if top_k.local_blocks:
            is_local = (blocks >= 0) & (query.position // size - blocks < top_k.local_blocks)
            scores = jnp.where(is_local, jnp.inf, scores)
        scores = jnp.concatenate([best[0], scores], axis=1)
        keys = jnp.concatenate([best[1], blocks], axis=1)
        scores, order = lax.top_k(scores, count)
        return scores, jnp.take_along_axis(keys, order, axis=1)

    def select(q: Array, weights: Array | None, query: _Query) -> Array:
        shape = (len(q), num_lists, count)
        none = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
        merge = jax.vmap(merge_block, in_axes=(0, 0, 0, 0, None))
        num_blocks = -(-(query.end_key - query.first_key).max() // block)
        return lax.fori_loop(0, num_blocks, lambda n, b: merge(q, weights, query, b, n), none)[1]

    field = layout.fields["index" if "index" in layout.fields else "label"]
    gathered = block * (math.prod(field.shape) + 2 * q.shape[1])
    return _in_chunks(select, (q, weights, _queries(batch, len(q), options)), gathered)


def _scores(
    layout: PoolLayout, buffers: storage.Buffers, slots: Array, q: Array, weights: Array | None
) -> Array:
    if "index" in layout.fields:
        products = _product("hd,kd->hk", q, rows.read_field(layout, buffers, "index", slots))
        if weights is None:
            return products
        return _product("h,hk->k", weights, jax.nn.relu(products))[None]
    labels = rows.read_field(layout, buffers, "label", slots)
    grouped = q.reshape(labels.shape[1], -1, q.shape[1])
    return _product("hgc,khc->hgk", grouped, labels).reshape(len(q), -1)
