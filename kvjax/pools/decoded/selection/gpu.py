"""Selection in Mosaic GPU: the scores of a few tokens at a time, and then the best of them."""

import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas import targets
from kvjax.pallas.ragged import AttentionOptions, RaggedBatch
from kvjax.pallas.selection import best, scores
from kvjax.planning.layout import PoolLayout
from kvjax.planning.number_formats.fp8_blocks import FP8IndexKey
from kvjax.pools.decoded import LayerPages, TopK
from kvjax.pools.decoded.queries import Query, find_queries, in_chunks

_MAX_SCORES = 1 << 26
"""That selection keeps at once."""
_FP8_CARDS = (8, 9)
"""The first that convert fp8 in one instruction."""


def unsupported_select_tokens(
    q: Array,
    pages: LayerPages,
    batch: RaggedBatch,
    weights: Array | None,
    top_k: TopK,
    options: AttentionOptions,
) -> str | None:
    layout = pages.layout
    if weights is None or batch.tree_mask is not None or layout.is_tpu:
        return "it needs index keys in a GPU's layout, weights, and no tree of drafts"
    keys = _index_keys(layout)
    is_readable = keys.is_fp8 or layout.fields["index"].number.kernel_dtype == "bfloat16"
    if q.dtype != jnp.bfloat16 or not is_readable:
        return "it needs bfloat16 queries, and keys in that or in fp8"
    if keys.is_fp8 and targets.card().capability < _FP8_CARDS:
        return "it reads fp8 keys only on cards from Ada on"
    if scores.choose_block(keys, q.shape[1]) is None:
        return f"it has no shape for {q.shape[1]} heads of {keys.dim} in pages of {keys.page_size}"
    if layout.num_layers * layout.num_pages * keys.page_bytes >= 1 << 35:
        return "it addresses at most 32 GiB of index keys"
    return ops.unsupported_types(q, pages, batch, weights)


def select_tokens(
    q: Array,
    pages: LayerPages,
    batch: RaggedBatch,
    weights: Array,
    top_k: TopK,
    options: AttentionOptions,
    *,
    interpret: bool,
) -> Array:
    keys, pool = _index_keys(pages.layout), pages.buffers[pages.layout.buffer_index("index")]

    def select(q: Array, weights: Array, query: Query) -> Array:
        rows = jnp.where(query.end_key > 0, query.row, -1)
        where = batch.table, pages.page_offset, rows, query.end_key
        found = scores.index_scores(q, weights, pool, keys, *where, interpret=interpret)
        chosen = best.best_keys(
            found, query.first_key, query.end_key, top_k.count, interpret=interpret
        )
        if not top_k.ordered:
            return chosen
        own = jnp.where(chosen < 0, -jnp.inf, jnp.take_along_axis(found, chosen, axis=1))
        return lax.sort((-own, chosen), dimension=1, num_keys=1)[1]

    size = _MAX_SCORES // (batch.table.shape[1] * keys.page_size)
    return in_chunks(select, (q, weights, find_queries(batch, len(q), options)), size)[:, None]


def _index_keys(layout: PoolLayout) -> scores.Keys:
    field = layout.fields["index"]
    return scores.Keys(layout.page_size, field.shape[0], isinstance(field.number, FP8IndexKey))
