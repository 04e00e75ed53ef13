"""What each query token of a sparse op may see of its sequence, and where those keys lie."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.padding import pad_axis, round_up
from kvjax.pallas.ragged import AttentionOptions, RaggedBatch, find_segments
from kvjax.pools.decoded import LayerPages


class Query(NamedTuple):
    """What one query token may see of its sequence."""

    row: Array
    kv_len: Array
    position: Array
    first_key: Array
    end_key: Array
    tree_mask: Array | None
    last_key_positions: Array | None
    """With a tree, the positions by depth of the sequence's last `M` keys."""


def find_queries(batch: RaggedBatch, num_tokens: int, options: AttentionOptions) -> Query:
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
    return Query(row, kv_len, position, first_key, end_key, batch.tree_mask, last_positions)


def visible_keys(query: Query, keys: Array) -> tuple[Array, Array]:
    """Whether the query sees each key, and the key's position."""
    visible, positions = (keys >= 0) & (keys < query.end_key), keys
    if query.tree_mask is not None and query.last_key_positions is not None:
        column = keys - query.kv_len + len(query.tree_mask)
        inside = jnp.clip(column, 0, len(query.tree_mask) - 1)
        visible &= (column < 0) | query.tree_mask[inside]
        positions = jnp.where(column < 0, keys, query.last_key_positions[inside])
    return visible & (positions >= query.first_key), positions


def find_slots(pages: LayerPages, batch: RaggedBatch, query: Query, keys: Array) -> Array:
    column, offset = jnp.divmod(jnp.maximum(keys, 0), pages.layout.page_size)
    page = batch.table.at[query.row, column].get(mode="clip") + pages.page_offset
    return page * pages.layout.page_size + offset


def in_chunks(fn: Callable[..., Any], args: tuple[Any, ...], most: int) -> Any:
    """Apply `fn` to at most `most` of the tokens of `args` at a time. Padding sees no key."""
    num_tokens = len(jax.tree.leaves(args)[0])
    size = min(max(most, 1), num_tokens)
    if size == num_tokens:
        return fn(*args)
    padded = round_up(num_tokens, size)
    chunks = jax.tree.map(lambda x: pad_axis(x, 0, padded).reshape(-1, size, *x.shape[1:]), args)
    out = lax.map(lambda chunk: fn(*chunk), chunks)
    return jax.tree.map(lambda x: x.reshape(padded, *x.shape[2:])[:num_tokens], out)
