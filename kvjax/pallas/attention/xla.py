"""Paged attention in plain XLA: an online softmax over blocks of pages.

Queries are cut into tiles that each lie in one sequence, and each tile walks only the blocks that
it can see. Both loops have traced bounds, so work follows the real lengths and memory is constant.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import Attended, AttentionOptions, RaggedBatch, find_segments
from kvjax.pallas.targets import target_platform

ReadPages = Callable[[Array], tuple[Array, Array]]
"""Gives keys `[n, P, H, D]` and values `[n, P, H, Dv]`, of any float type, for `n` page ids."""

MASKED = -1e30
"""The score of a hidden key. It is finite so that differences of scores are never NaN."""
_MAX_GATHERED = 1 << 27
"""Elements of keys and values in a long block of all lanes."""
_FIXED_ROWS = 32
"""The queries of one KV head in a tile that serves both decode and prefill."""


class _Tiling(NamedTuple):
    tile_tokens: int
    block_pages: tuple[int, ...]
    """Longer blocks are used while they are filled, and the last size for what remains."""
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
) -> Attended:
    return blockwise_attention(q, lambda ids: pages.read_pages(ids + page_offset), batch, options)


def blockwise_attention(
    q: Array, read: ReadPages, batch: RaggedBatch, options: AttentionOptions
) -> Attended:
    """`paged_attention` over whatever `read` decodes from the page ids in `batch.table`."""
    batch = jax.tree.map(jnp.asarray, batch)
    k, v = jax.eval_shape(lambda: read(batch.table[0, :1]))
    _, page_size, num_kv_heads, _ = k.shape
    problem = _Problem(q, read, batch, options, page_size, num_kv_heads, v.shape[3])
    out = [jnp.zeros_like(q, shape=(*q.shape[:2], v.shape[3]))]
    if options.return_lse:
        out.append(jnp.full_like(q, -jnp.inf, jnp.float32, shape=q.shape[:2]))
    lens = batch.query_lens
    longest = min(batch.max_query_len, len(q))
    if options.batch_invariant:
        out = problem.attend(out, lens, problem.fixed_tiling())
    else:
        # Decoding sequences get tiles of one token, so that they cost no more in a mixed batch.
        out = problem.attend(out, jnp.where(lens == 1, 1, 0), problem.tiling(1))
        if longest > 1:
            out = problem.attend(out, jnp.where(lens > 1, lens, 0), problem.tiling(longest))
    return (out[0], out[1]) if options.return_lse else out[0]


@dataclasses.dataclass(frozen=True)
class _Problem:
    q: Array
    read: ReadPages
    batch: RaggedBatch
    options: AttentionOptions
    page_size: int
    num_kv_heads: int
    v_head_dim: int

    def attend(self, out: list[Array], lens: Array, tiling: _Tiling) -> list[Array]:
        """Fill in the output, and any log-sum-exp, of the sequences whose `lens` are not zero."""
        tiles, num_tiles = self._tiles(lens, tiling)

        def attend_lanes(step: Array, out: list[Array]) -> list[Array]:
            lanes = jax.tree.map(lambda field: field[step], tiles)
            return [
                old.at[lanes.tokens].set(new.astype(old.dtype), mode="drop", unique_indices=True)
                for old, new in zip(out, self._attend_tiles(lanes, tiling), strict=False)
            ]

        return lax.fori_loop(0, -(-num_tiles // tiling.lanes), attend_lanes, out)

    def fixed_tiling(self) -> _Tiling:
        """One shape for every batch, so that XLA compiles the same sums."""
        lanes, block_tokens = (1, 128) if target_platform() == "cpu" else (32, 512)
        tile_tokens = max(_FIXED_ROWS * self.num_kv_heads // self.q.shape[1], 2)
        return _Tiling(tile_tokens, (max(block_tokens // self.page_size, 1),), lanes)

    def tiling(self, longest: int) -> _Tiling:
        group, platform = self.q.shape[1] // self.num_kv_heads, target_platform()
        if platform == "cpu":
            tile_tokens, block_tokens, lanes = min(longest, max(256 // group, 8), 64), 128, 1
        elif longest == 1:
            tile_tokens, lanes = 1, min(len(self.batch.rows), 64 if platform == "gpu" else 32)
            block_tokens = min(16384 // lanes, 2048)
        else:
            tile_tokens, block_tokens = min(longest, max(4096 // self.q.shape[1], 8), 128), 512
            lanes = min(-(-len(self.q) // tile_tokens) + len(self.batch.rows) - 1, 8)
        if span := self.options.window or self.options.chunk:
            block_tokens = min(block_tokens, span + tile_tokens + 2 * self.page_size)
        block_pages = min(max(block_tokens // self.page_size, 1), self.batch.table.shape[1])
        # On a GPU every turn of a loop waits for the host, which takes longer than a short block.
        token_elements = self.num_kv_heads * (self.q.shape[2] + self.v_head_dim)
        factor = min(_MAX_GATHERED // (lanes * block_pages * self.page_size * token_elements), 4)
        most_pages = min((span or 2**31) // self.page_size, self.batch.table.shape[1])
        if platform == "gpu" and longest == 1 and 1 < factor <= most_pages // block_pages:
            return _Tiling(tile_tokens, (factor * block_pages, block_pages), lanes)
        return _Tiling(tile_tokens, (block_pages,), lanes)

    def _tiles(self, lens: Array, tiling: _Tiling) -> tuple[_Tile, Array]:
        """All tiles as `[steps, lanes, ...]`, the real ones first, and how many are real."""
        batch, size, num_tokens = self.batch, tiling.tile_tokens, len(self.q)
        num_seqs = len(lens) if self.options.batch_invariant else min(len(lens), num_tokens // 2)
        most = len(lens) if size == 1 else num_tokens // size + num_seqs
        steps = -(-most // tiling.lanes)
        counts = -(-lens // size)
        sequence, number, real = find_segments(counts, steps * tiling.lanes)
        query_len, kv_len = lens[sequence][:, None], batch.kv_lens[sequence]
        offsets = number[:, None] * size + jnp.arange(size)[None]
        used = real[:, None] & (offsets < query_len)
        spare = num_tokens + jnp.arange(used.size).reshape(used.shape)
        tokens = jnp.where(used, batch.query_start_loc[sequence][:, None] + offsets, spare)
        indices = kv_len[:, None] - query_len + jnp.minimum(offsets, query_len - 1)
        first_key = self.options.first_visible(self._positions(tokens, indices)).min(axis=1)
        end_key = kv_len
        if self.options.causal:
            end_key = jnp.minimum(self._ends(tokens, indices).max(axis=1), kv_len)
        first_key, end_key = jnp.where(real, first_key, 0), jnp.where(real, end_key, 0)
        tiles = _Tile(sequence, tokens, indices, first_key, end_key)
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

    def _attend_tiles(self, tiles: _Tile, tiling: _Tiling) -> tuple[Array, Array]:
        """The output `[lanes, tile_tokens, Hq, Dv]`, and the log-sum-exp."""
        q = self.q.at[tiles.tokens].get(mode="clip")
        q = q.reshape(*tiles.tokens.shape, self.num_kv_heads, -1, q.shape[-1]).swapaxes(1, 2)
        first_page = tiles.first_key // self.page_size
        if self.options.batch_invariant:
            first_page -= first_page % tiling.block_pages[0]
        num_pages = -(-tiles.end_key // self.page_size) - first_page

        def add_block(size: int, done: Array, block: Array, state: _Softmax) -> _Softmax:
            columns = first_page[:, None] + done + block * size + jnp.arange(size)[None]
            return jax.vmap(self._add_block)(state, q, tiles, columns)

        zeros = jnp.zeros_like(q, jnp.float32, shape=q.shape[:-1])
        weighted = jnp.zeros_like(q, jnp.float32, shape=(*zeros.shape, self.v_head_dim))
        state = _Softmax(zeros + MASKED, zeros, weighted)
        if self.options.sinks is not None:
            sinks = self.options.sinks.reshape(1, self.num_kv_heads, 1, -1)
            peak = jnp.maximum(state.peak, sinks)
            state = _Softmax(peak, jnp.exp(sinks - peak), weighted)
        done, most = jnp.int32(0), num_pages.max()
        for size in tiling.block_pages:
            rounding = size - 1 if size == tiling.block_pages[-1] else 0
            count = (most - done + rounding) // size
            state = lax.fori_loop(0, count, functools.partial(add_block, size, done), state)
            done += count * size
        out = state.weighted / jnp.where(state.total == 0, 1, state.total)[..., None]
        if self.options.v_scale is not None:
            out *= self.options.v_scale.reshape(1, -1, 1, 1, 1)
        lse = state.peak + jnp.log(state.total)
        shape = (*tiles.tokens.shape, self.q.shape[1])
        return out.swapaxes(1, 2).reshape(*shape, -1), lse.swapaxes(1, 2).reshape(shape)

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
        k_scale = 1 if options.k_scale is None else options.k_scale.reshape(-1, 1, 1, 1)
        scores *= options.scale * k_scale
        if options.soft_cap is not None:
            scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
        if options.alibi_slopes is not None:
            positions = self._positions(tile.tokens, tile.indices)
            distances = (positions[:, None] - self._key_positions(tile, keys)[None]).astype(
                "float32"
            )
            slopes = options.alibi_slopes.reshape(self.num_kv_heads, 1, -1, 1)
            scores -= slopes * distances[None, :, None]
        visible = (stored[None] & self._visible(tile, keys))[None, :, None]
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
        visible = keys[None] < self._ends(tile.tokens, tile.indices)[:, None]
        if batch.tree_mask is not None:
            columns = (keys - batch.kv_lens[tile.sequence] + batch.tree_mask.shape[1])[None]
            allowed = batch.tree_mask.at[tile.tokens[:, None], columns].get(mode="clip")
            visible &= allowed | (columns < 0)
        first = self.options.first_visible(self._positions(tile.tokens, tile.indices))
        return visible & (self._key_positions(tile, keys)[None] >= first[:, None])

    def _ends(self, tokens: Array, indices: Array) -> Array:
        """One past the last key that each causal query sees."""
        if self.batch.span_ends is None:
            return indices + 1
        span_ends = self.batch.span_ends.at[tokens].get(mode="fill", fill_value=0)
        return jnp.maximum(indices + 1, span_ends)

    def _key_positions(self, tile: _Tile, keys: Array) -> Array:
        """In a tree of drafts, a key's position is its depth."""
        starts, kv_len = self.batch.query_start_loc, self.batch.kv_lens[tile.sequence]
        tokens = starts[tile.sequence + 1] + keys - kv_len
        return self._positions(jnp.where(tokens >= starts[tile.sequence], tokens, -1), keys)


def _product_type(q: Array, k: Array) -> jnp.dtype:
    if target_platform() == "cpu":
        return jnp.dtype(jnp.float32)
    return q.dtype if k.dtype.itemsize == 1 or k.dtype == q.dtype else jnp.dtype(jnp.float32)


def _product(subscripts: str, left: Array, right: Array) -> Array:
    # Accelerators round float32 operands to fewer bits unless told otherwise.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts, left, right, precision=precision, preferred_element_type=jnp.float32
    )
