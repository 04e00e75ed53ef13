"""Selection in Mosaic GPU: the scores of a few tokens at a time, and then the best of them.

XLA finds the scores of types and shapes that the kernel for them does not take.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.padding import pad_axis, round_up
from kvjax.pallas.ragged import AttentionOptions, RaggedBatch
from kvjax.pallas.selection import best, scores
from kvjax.planning.layout import PoolLayout
from kvjax.planning.number_formats.fp8_blocks import FP8IndexKey
from kvjax.pools.decoded import LayerPages, TopK
from kvjax.pools.decoded.queries import Query, find_queries, in_chunks
from kvjax.pools.decoded.selection import xla

_MAX_SCORES = 1 << 26
"""That selection keeps at once."""
_XLA_BLOCK_TOKENS = 2048


def unsupported_select_tokens(
    q: Array,
    pages: LayerPages,
    batch: RaggedBatch,
    weights: Array | None,
    top_k: TopK,
    options: AttentionOptions,
) -> str | None:
    if batch.tree_mask is not None or pages.layout.is_tpu:
        return "it needs a GPU's layout, and no tree of drafts"
    if not best.can_choose(top_k.count):
        return f"the card's shared memory has no room for {top_k.count} chosen keys"
    return ops.unsupported_types(q, pages, batch, weights)


def select_tokens(
    q: Array,
    pages: LayerPages,
    batch: RaggedBatch,
    weights: Array | None,
    top_k: TopK,
    options: AttentionOptions,
    *,
    interpret: bool,
) -> Array:
    layout, keys, size = pages.layout, _kernel_keys(pages.layout, q), top_k.block_size
    num_lists = q.shape[1] if weights is None else 1

    def select(q: Array, weights: Array | None, query: Query) -> Array:
        if keys is None:
            found = _scores_by_xla(q, weights, pages, batch, query)
        else:
            found = _scores_by_kernel(q, weights, pages, batch, query, keys, interpret)
        if size > 1 or top_k.local_blocks:
            found = pad_axis(found, 2, round_up(found.shape[2], size))
            columns = jnp.arange(found.shape[2], dtype=jnp.int32)
            found = jax.vmap(functools.partial(xla.score_blocks, top_k, columns))(query, found)[0]
        firsts, ends = query.first_key // size, (query.end_key + size - 1) // size
        chosen = best.best_keys(
            found.reshape(-1, found.shape[2]),
            jnp.repeat(firsts, num_lists),
            jnp.repeat(ends, num_lists),
            top_k.count,
            ordered=top_k.ordered,
            interpret=interpret,
        )
        return chosen.reshape(len(q), num_lists, -1)

    most = _MAX_SCORES // (num_lists * batch.table.shape[1] * layout.page_size)
    if keys is None:
        most = min(most, xla.tokens_to_score(layout, q, _XLA_BLOCK_TOKENS, options))
    return in_chunks(select, (q, weights, find_queries(batch, len(q), options)), most)


def _kernel_keys(layout: PoolLayout, q: Array) -> scores.Keys | None:
    """The keys, if the kernel can score them. All heads' labels of a token pass for one key."""
    field = xla.scored_field(layout)
    is_fp8 = isinstance(field.number, FP8IndexKey)
    if q.dtype != jnp.bfloat16 or not (is_fp8 or field.number.kernel_dtype == "bfloat16"):
        return None
    keys = scores.Keys(layout.page_size, math.prod(field.shape), is_fp8)
    return (
        keys if scores.can_score(keys, q.shape[1], layout.num_layers * layout.num_pages) else None
    )


def _scores_by_kernel(
    q: Array,
    weights: Array | None,
    pages: LayerPages,
    batch: RaggedBatch,
    query: Query,
    keys: scores.Keys,
    interpret: bool,
) -> Array:
    (num_tokens, num_heads, width), layout = q.shape, pages.layout
    if width < keys.dim:  # A query has zeros for the other heads' labels.
        owners = jnp.arange(num_heads) * (keys.dim // width) // num_heads
        is_own = owners[None, :, None, None] == jnp.arange(keys.dim // width)[None, None, :, None]
        q = jnp.where(is_own, q[:, :, None], 0).reshape(num_tokens, num_heads, keys.dim)
    pool = pages.buffers[layout.buffer_index(xla.scored_field(layout).name)]
    rows = jnp.where(query.end_key > 0, query.row, -1)
    places = scores.Places(batch.table, pages.page_offset, rows, query.end_key)
    return scores.index_scores(
        q, weights, pool, keys, places, batch.max_query_len, interpret=interpret
    )


def _scores_by_xla(
    q: Array, weights: Array | None, pages: LayerPages, batch: RaggedBatch, query: Query
) -> Array:
    capacity = batch.table.shape[1] * pages.layout.page_size
    block = min(_XLA_BLOCK_TOKENS, capacity)

    def add_block(number: Array, found: Array) -> Array:
        keys = number * block + jnp.arange(block, dtype=jnp.int32)
        new = jax.vmap(functools.partial(xla.score_keys, pages, batch, keys))(query, q, weights)
        return lax.dynamic_update_slice_in_dim(found, new, number * block, axis=2)

    shape = len(q), q.shape[1] if weights is None else 1, round_up(capacity, block)
    return lax.fori_loop(
        0, -(-query.end_key.max() // block), add_block, jnp.zeros(shape, "float32")
    )
