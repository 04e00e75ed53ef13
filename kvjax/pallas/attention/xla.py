"""Paged attention in plain XLA: an online softmax over blocks of pages.

Queries are cut into tiles that each lie in one sequence, and each tile walks only the blocks that
it can see. Both loops have traced bounds, so work follows the real lengths and memory is constant.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.backends import target_platform
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import AttentionOptions, RaggedBatch, find_segments

ReadPages = Callable[[Array], tuple[Array, Array]]
"""Gives keys `[n, P, H, D]` and values `[n, P, H, Dv]`, of any float type, for `n` page ids."""

MASKED = -1e30
"""The score of a hidden key. It is finite so that differences of scores are never NaN."""


class _Tiling(NamedTuple):
    tile_tokens: int
    block_pages: int
    lanes: int
    """Tiles that advance together. An accelerator needs many to be busy; a CPU needs one."""


class _Tile(NamedTuple):
    sequence: Array
    tokens: Array
    """[tile_tokens]: indices into the queries; past their end for padding."""
    indices: Array
    """[tile_tokens]: the same tokens' places in the sequence."""
    first_key: Array
    end_key: Array


class _Softmax(NamedTuple):
    """By KV head, token and query head of the group."""

    peak: Array
    total: Array
    weighted: Array


def paged_attention(
    q: Array, pages: KVPages, batch: RaggedBatch, page_offset: Array, options: AttentionOptions
) -> Array:
    return blockwise_attention(q, lambda ids: pages.read_pages(ids + page_offset), batch, options)


def blockwise_attention(
    q: Array, read: ReadPages, batch: RaggedBatch, options: AttentionOptions
) -> Array:
    """`paged_attention` over whatever `read` decodes from the page ids in `batch.table`."""
    batch = jax.tree.map(jnp.asarray, batch)
    k, v = jax.eval_shape(lambda: read(batch.table[0, :1]))
    _, page_size, num_kv_heads, _ = k.shape
    problem = _Problem(q, read, batch, options, page_size, num_kv_heads, v.shape[3])
    out = jnp.zeros_like(q, shape=(*q.shape[:2], v.shape[3]))
    lens = batch.query_lens
    longest = min(batch.max_query_len, len(q))
    # Decoding sequences get tiles of one token, so that they cost no more in a mixed batch.
    out = problem.attend(out, jnp.where(lens == 1, 1, 0), 1)
    if longest > 1:
        out = problem.attend(out, jnp.where(lens > 1, lens, 0), longest)
    return out


@dataclasses.dataclass(frozen=True)
class _Problem:
    q: Array
    read: ReadPages
    batch: RaggedBatch
    options: AttentionOptions
    page_size: int
    num_kv_heads: int
    v_head_dim: int

    def attend(self, out: Array, lens: Array, longest: int) -> Array:
        """Fill in `out` for the sequences whose entry in `lens` is not zero."""
        tiling = self._tiling(longest)
        tiles, num_tiles = self._tiles(lens, tiling)

        def attend_lanes(step: Array, out: Array) -> Array:
            lanes = jax.tree.map(lambda field: field[step], tiles)
            result = self._attend_tiles(lanes, tiling).astype(out.dtype)
            return out.at[lanes.tokens].set(result, mode="drop", unique_indices=True)

        return lax.fori_loop(0, -(-num_tiles // tiling.lanes), attend_lanes, out)

    def _tiling(self, longest: int) -> _Tiling:
        group = self.q.shape[1] // self.num_kv_heads
        if target_platform() == "cpu":
            tile_tokens, block_tokens, lanes = min(longest, max(256 // group, 8), 64), 128, 1
        elif longest == 1:
            tile_tokens, lanes = 1, min(len(self.batch.rows), 32)
            block_tokens = min(16384 // lanes, 2048)
        else:
            tile_tokens, block_tokens = min(longest, max(4096 // self.q.shape[1], 8), 128), 512
            lanes = min(-(-len(self.q) // tile_tokens) + len(self.batch.rows) - 1, 8)
        if span := self.options.window or self.options.chunk:
            block_tokens = min(block_tokens, span + tile_tokens + 2 * self.page_size)
        block_pages = min(max(block_tokens // self.page_size, 1), self.batch.table.shape[1])
        return _Tiling(tile_tokens, block_pages, lanes)

    def _tiles(self, lens: Array, tiling: _Tiling) -> tuple[_Tile, Array]:
        """All tiles as `[steps, lanes, ...]`, the real ones first, and how many are real."""
        batch, size, num_tokens = self.batch, tiling.tile_tokens, len(self.q)
        most = len(lens) if size == 1 else num_tokens // size + min(len(lens), num_tokens // 2)
        steps = -(-most // tiling.lanes)
        counts = -(-lens // size)
        sequence, number, real = find_segments(counts, steps * tiling.lanes)
        query_len, kv_len = lens[sequence][:, None], batch.kv_lens[sequence]
        offsets = number[:, None] * size + jnp.arange(size)
        used = real[:, None] & (offsets < query_len)
        spare = num_tokens + jnp.arange(used.size).reshape(used.shape)
        tokens = jnp.where(used, batch.query_start_loc[sequence][:, None] + offsets, spare)
        indices = kv_len[:, None] - query_len + jnp.minimum(offsets, query_len - 1)
        first_key = self.options.first_visible(self._positions(tokens, indices)).min(axis=1)
        end_key = self._end_keys(tokens, indices).max(axis=1) if self.options.causal else kv_len
        end_key = jnp.minimum(end_key, kv_len)
        tiles = _Tile(sequence, tokens, indices, first_key * real, end_key * real)
        if tiling.lanes > 1:
            # Lanes wait for the longest among them, so put like with like.
            order = jnp.argsort(tiles.first_key - tiles.end_key)
            tiles = jax.tree.map(lambda field: field[order], tiles)
        shape = (steps, tiling.lanes)
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), tiles), counts.sum()

    def _positions(self, tokens: Array, indices: Array) -> Array:
        if self.batch.q_positions is None:
            return indices
        by_depth = self.batch.q_positions.at[tokens].get(mode="clip")
        return jnp.where((tokens >= 0) & (tokens < len(self.q)), by_depth, indices)

    def _end_keys(self, tokens: Array, indices: Array) -> Array:
        """One past the last key that each query sees in causal attention."""
        if self.batch.span_ends is None:
            return indices + 1
        span_ends = self.batch.span_ends.at[tokens].get(mode="fill", fill_value=0)
        return jnp.maximum(indices + 1, span_ends)

    def _attend_tiles(self, tiles: _Tile, tiling: _Tiling) -> Array:
        """`[lanes, tile_tokens, Hq, Dv]`."""
        q = self.q.at[tiles.tokens].get(mode="clip")
        q = q.reshape(*tiles.tokens.shape, self.num_kv_heads, -1, q.shape[-1]).swapaxes(1, 2)
        first_page = tiles.first_key // self.page_size
        num_pages = -(-tiles.end_key // self.page_size) - first_page

        def add_block(block: Array, state: _Softmax) -> _Softmax:
            columns = first_page[:, None] + block * tiling.block_pages
            columns += jnp.arange(tiling.block_pages)
            return jax.vmap(self._add_block)(state, q, tiles, columns)

        zeros = jnp.zeros_like(q, jnp.float32, shape=q.shape[:-1])
        weighted = jnp.zeros_like(q, jnp.float32, shape=(*zeros.shape, self.v_head_dim))
        state = _Softmax(zeros + MASKED, zeros, weighted)
        if self.options.sinks is not None:
            sinks = self.options.sinks.reshape(self.num_kv_heads, 1, -1)
            peak = jnp.maximum(state.peak, sinks)
            state = _Softmax(peak, jnp.exp(sinks - peak), weighted)
        state = lax.fori_loop(0, -(-num_pages.max() // tiling.block_pages), add_block, state)
        out = state.weighted / jnp.where(state.total == 0, 1, state.total)[..., None]
        if self.options.v_scale is not None:
            out *= self.options.v_scale
        return out.swapaxes(1, 2).reshape(*tiles.tokens.shape, -1, self.v_head_dim)

    def _add_block(self, state: _Softmax, q: Array, tile: _Tile, columns: Array) -> _Softmax:
        options = self.options
        page_ids = self.batch.table.at[self.batch.rows[tile.sequence], columns].get(mode="clip")
        k, v = (part.reshape(-1, *part.shape[2:]) for part in self.read(page_ids))
        keys = columns[0] * self.page_size + jnp.arange(len(k))
        dtype = _product_type(q, k)
        # A zero weight does not hide a NaN value, so values are masked as well as scores.
        stored = (keys >= tile.first_key) & (keys < tile.end_key)
        v = jnp.where(stored[:, None, None], v.astype(dtype), 0)
        scores = _product("htgd,nhd->htgn", q.astype(dtype), k.astype(dtype))
        scores *= options.scale if options.k_scale is None else options.scale * options.k_scale
        if options.soft_cap is not None:
            scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
        visible = (stored & self._visible(tile, keys))[:, None, :]
        scores = jnp.where(visible, scores, MASKED)
        peak = jnp.maximum(state.peak, scores.max(axis=-1))
        weights = jnp.where(visible, jnp.exp(scores - peak[..., None]), 0)
        decay = jnp.exp(state.peak - peak)
        weighted = _product("htgn,nhd->htgd", weights.astype(dtype), v)
        return _Softmax(
            peak,
            state.total * decay + weights.sum(axis=-1),
            state.weighted * decay[..., None] + weighted,
        )

    def _visible(self, tile: _Tile, keys: Array) -> Array:
        """`[tile_tokens, keys]`."""
        batch = self.batch
        if not self.options.causal:
            return jnp.ones((len(tile.tokens), len(keys)), bool)
        visible = keys < self._end_keys(tile.tokens, tile.indices)[:, None]
        key_positions = keys
        if batch.tree_mask is not None:
            from_end = keys - batch.kv_lens[tile.sequence]
            key_tokens = batch.query_start_loc[tile.sequence + 1] + from_end
            is_new = key_tokens >= batch.query_start_loc[tile.sequence]
            key_positions = self._positions(jnp.where(is_new, key_tokens, -1), keys)
            columns = from_end + batch.tree_mask.shape[1]
            allowed = batch.tree_mask.at[tile.tokens[:, None], columns].get(mode="clip")
            visible &= allowed | (columns < 0)
        first = self.options.first_visible(self._positions(tile.tokens, tile.indices))
        return visible & (key_positions >= first[:, None])


def _product_type(q: Array, k: Array) -> jnp.dtype:
    if target_platform() == "cpu":
        return jnp.dtype(jnp.float32)
    return q.dtype if k.dtype.itemsize == 1 else jnp.promote_types(q.dtype, k.dtype)


def _product(subscripts: str, left: Array, right: Array) -> Array:
    # Accelerators round float32 operands to fewer bits unless told otherwise.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts, left, right, precision=precision, preferred_element_type=jnp.float32
    )
