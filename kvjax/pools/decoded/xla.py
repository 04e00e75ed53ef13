"""The decoding ops in XLA. Each works through blocks, so its memory ignores the context length."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.attention.xla import MASKED, blockwise_attention
from kvjax.pallas.ragged import Attended, AttentionOptions, RaggedBatch
from kvjax.pools import rows, storage
from kvjax.pools.decoded import LayerPages
from kvjax.pools.decoded.queries import Query, find_queries, find_slots, in_chunks, visible_keys

_MAX_GATHERED = 1 << 24
"""Elements that the sparse ops gather at once."""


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


def tokens_at_once(gathered: int, options: AttentionOptions) -> int:
    """XLA's order of summation depends on the shapes."""
    return 1 if options.batch_invariant else _MAX_GATHERED // gathered


def product(subscripts: str, left: Array, right: Array) -> Array:
    left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return jnp.einsum(subscripts, left, right, precision=lax.Precision.HIGHEST)


def selected_attention(
    q: Array, pages: LayerPages, batch: RaggedBatch, selected: Array, options: AttentionOptions
) -> Attended:
    """Attention over the keys `selected [T, S, K]`, with `S` lists shared evenly by the heads."""
    num_kv_heads, head_dim, v_head_dim = pages.layout.heads[:3]
    num_lists = selected.shape[1]
    num_sets = max(num_lists, num_kv_heads)

    def attend(q: Array, query: Query, keys: Array) -> Attended:
        k, v = rows.read_kv(pages.layout, pages.buffers, find_slots(pages, batch, query, keys))
        sets = jnp.arange(num_sets)
        lists, heads = sets * num_lists // num_sets, sets * num_kv_heads // num_sets
        visible, positions = (each[lists] for each in visible_keys(query, keys))
        # Hidden slots may hold NaN, which a weight of zero would not remove.
        k, v = (jnp.where(visible[..., None], part[lists, :, heads], 0) for part in (k, v))
        scores = product("sgd,skd->sgk", q.reshape(num_sets, -1, head_dim), k) * options.scale
        distances = (query.position - positions).astype(jnp.float32)
        weights, lse = _softmax(scores, visible[:, None], distances[:, None], options)
        out = product("sgk,skd->sgd", weights, v).reshape(-1, v_head_dim)
        out = (out if options.v_scale is None else out * options.v_scale).astype(q.dtype)
        return (out, lse.ravel()) if options.return_lse else out

    gathered = num_lists * selected.shape[2] * num_kv_heads * (head_dim + v_head_dim)
    return in_chunks(
        jax.vmap(attend),
        (q, find_queries(batch, len(q), options), selected),
        tokens_at_once(gathered, options),
    )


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
