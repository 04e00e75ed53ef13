"""Selection in XLA. It works through blocks, so its memory ignores the context length."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.padding import round_up
from kvjax.pallas.ragged import AttentionOptions, RaggedBatch
from kvjax.planning.fields import Field
from kvjax.planning.layout import PoolLayout
from kvjax.pools import rows
from kvjax.pools.decoded import LayerPages, TopK
from kvjax.pools.decoded.queries import Query, find_queries, find_slots, in_chunks, visible_keys
from kvjax.pools.decoded.xla import product, tokens_at_once

_MIN_BLOCK_TOKENS = 256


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
        q: Array, weights: Array | None, query: Query, best: tuple[Array, Array], number: Array
    ) -> tuple[Array, Array]:
        keys = query.first_key // size * size + number * block + jnp.arange(block, dtype=jnp.int32)
        scores = score_keys(pages, batch, keys, query, q, weights)
        scores = jnp.where(scores == 0, 0, scores)  # Or -0 would lose a tie with 0.
        scores, blocks = score_blocks(top_k, keys, query, scores)
        blocks = jnp.broadcast_to(blocks, scores.shape)
        scores = jnp.concatenate([best[0], scores], axis=1)
        keys = jnp.concatenate([best[1], blocks], axis=1)
        scores, order = lax.top_k(scores, count)
        return scores, jnp.take_along_axis(keys, order, axis=1)

    def select(q: Array, weights: Array | None, query: Query) -> Array:
        shape = (len(q), num_lists, count)
        none = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
        merge = jax.vmap(merge_block, in_axes=(0, 0, 0, 0, None))
        num_blocks = -(-(query.end_key - query.first_key // size * size).max() // block)
        return lax.fori_loop(0, num_blocks, lambda n, b: merge(q, weights, query, b, n), none)[1]

    return in_chunks(
        select,
        (q, weights, find_queries(batch, len(q), options)),
        tokens_to_score(layout, q, block, options),
    )


def scored_field(layout: PoolLayout) -> Field:
    return layout.fields["index" if "index" in layout.fields else "label"]


def tokens_to_score(layout: PoolLayout, q: Array, num_keys: int, options: AttentionOptions) -> int:
    """How many tokens may score that many keys at once."""
    key_size = math.prod(scored_field(layout).shape)
    return tokens_at_once(num_keys * (key_size + 2 * q.shape[1]), options)


def score_keys(
    pages: LayerPages,
    batch: RaggedBatch,
    keys: Array,
    query: Query,
    q: Array,
    weights: Array | None,
) -> Array:
    """One token's scores `[S, len(keys)]`, whether it sees the keys or not."""
    name, slots = scored_field(pages.layout).name, find_slots(pages, batch, query, keys)
    stored = rows.read_field(pages.layout, pages.buffers, name, slots)
    if name == "label":
        grouped = q.reshape(stored.shape[1], -1, q.shape[1])
        return product("hgc,khc->hgk", grouped, stored).reshape(len(q), -1)
    products = product("hd,kd->hk", q, stored)
    return products if weights is None else product("h,hk->k", weights, jax.nn.relu(products))[None]


def score_blocks(top_k: TopK, keys: Array, query: Query, scores: Array) -> tuple[Array, Array]:
    """One token's score for each block that `keys` make up, and its number, or -1 if unseen."""
    size, visible = top_k.block_size, visible_keys(query, keys)[0]
    scores = jnp.where(visible[None], scores, -jnp.inf).reshape(len(scores), -1, size).max(axis=2)
    blocks = jnp.where(visible.reshape(-1, size).any(axis=1), keys[::size] // size, -1)
    if top_k.local_blocks:
        is_local = (blocks >= 0) & (query.position // size - blocks < top_k.local_blocks)
        scores = jnp.where(is_local[None], jnp.inf, scores)
    return scores, blocks
