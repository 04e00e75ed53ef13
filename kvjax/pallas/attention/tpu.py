"""Ragged paged attention for TPU: cuts a batch into the jobs that `tpu_kernel` runs.

A job is the part of one sequence that lies in one aligned tile of queries. Sequences with a single
query run in a call of their own, with tiles of one token, so they cost no more in a mixed batch.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from kvjax.pallas.attention.tpu_kernel import Jobs, Tiling, attend_tiles
from kvjax.pallas.padding import LANES, SUBLANES, pad_axis, round_up
from kvjax.pallas.pages import KVPages, unsupported_on_tpu
from kvjax.pallas.ragged import AttentionOptions, RaggedBatch, find_segments
from kvjax.pallas.tpu_common import beyond_smem

_BLOCK_BYTES = 2 << 20
"""Of keys and values, in each of the two buffers."""
_MAX_PAGE_BYTES = 4 << 20
_TILE_ELEMENTS = 1 << 19
"""Of queries over all heads, which also sizes the accumulators."""


def unsupported(
    q: Array, pages: KVPages, batch: RaggedBatch, page_offset: Array, options: AttentionOptions
) -> str | None:
    if batch.span_ends is not None:
        return "the kernel cannot attend both ways inside an image"
    if reason := unsupported_on_tpu(pages):
        return reason
    if jnp.float16 in (q.dtype, pages.dtype):
        return "TPUs have no float16 (use bf16)"
    if pages.buffers[0].dtype != pages.dtype:
        return f"the pool keeps {pages.dtype} as {pages.buffers[0].dtype}"
    if batch.tree_mask is not None:
        return "the kernel has no tree masks"
    if pages.is_latent and pages.page_size % pages.pack:
        return f"MLA in {pages.dtype} needs a page size that is a multiple of {pages.pack}"
    if _page_bytes(pages) > _MAX_PAGE_BYTES:
        return f"a page of {_page_bytes(pages)} bytes is too large for VMEM"
    tile_tokens = _tiling(q, pages, batch, options, batch.max_query_len).tile_tokens
    return beyond_smem(len(Jobs._fields) * (len(batch.rows) + len(q) // tile_tokens))


def paged_attention(
    q: Array,
    pages: KVPages,
    batch: RaggedBatch,
    page_offset: Array,
    options: AttentionOptions,
    *,
    interpret: bool,
) -> Array:
    # The kernel fetches the table in pieces of 128. A planned table needs no padding.
    table = pad_axis(batch.table, 1, round_up(batch.table.shape[1], LANES))
    batch = dataclasses.replace(batch, table=pad_axis(table, 0, round_up(len(table), SUBLANES)))

    def attend(queries: Array, starts: Array, lens: Array, longest: int) -> Array:
        tiling = _tiling(queries, pages, batch, options, longest)
        jobs, num_jobs = _list_jobs(len(queries), starts, lens, pages, batch, options, tiling)
        tiles = _to_tiles(queries, pages, tiling.tile_tokens)
        out = attend_tiles(
            tiles, pages, batch.table, page_offset, jobs, num_jobs, options, tiling, interpret
        )
        return _from_tiles(out, queries, pages, tiling.tile_tokens)

    starts, lens = batch.query_start_loc[:-1], batch.query_lens
    sequence, _, real = find_segments(lens, len(q))
    if batch.max_query_len == 1:
        out = attend(q, starts, lens, 1)
    else:
        firsts = q.at[starts].get(mode="clip")
        singles = attend(firsts, jnp.arange(len(lens)), jnp.where(lens == 1, 1, 0), 1)
        others = attend(q, starts, jnp.where(lens > 1, lens, 0), batch.max_query_len)
        out = jnp.where((lens == 1)[sequence, None, None], singles[sequence], others)
    # No job writes the padding tokens.
    return jnp.where(real[:, None, None], out, 0)


def _page_bytes(pages: KVPages) -> int:
    return pages.buffers[0].size // pages.num_pages * pages.dtype.itemsize


def _power_of_two_below(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def _tiling(
    q: Array, pages: KVPages, batch: RaggedBatch, options: AttentionOptions, longest: int
) -> Tiling:
    group, width = q.shape[1] // pages.num_kv_heads, pages.buffers[0].shape[-1]
    fitting = min(_TILE_ELEMENTS // (q.shape[1] * width), 512 // group, 128)
    tile_tokens = _power_of_two_below(min(fitting, 2 * min(longest, len(q)) - 1))
    block_tokens = min(1024 if tile_tokens == 1 else 512, batch.table.shape[1] * pages.page_size)
    if span := options.window or options.chunk:
        block_tokens = min(block_tokens, max(span, LANES))
    block_pages = min(block_tokens // pages.page_size, _BLOCK_BYTES // _page_bytes(pages), LANES)
    return Tiling(tile_tokens, _power_of_two_below(block_pages), group)


def _list_jobs(
    num_tokens: int,
    starts: Array,
    lens: Array,
    pages: KVPages,
    batch: RaggedBatch,
    options: AttentionOptions,
    tiling: Tiling,
) -> tuple[Jobs, Array]:
    size = tiling.tile_tokens
    num_tiles = -(-num_tokens // size)
    counts = jnp.where(lens > 0, (starts + lens - 1) // size - starts // size + 1, 0)
    most = len(lens) + num_tiles - 1
    sequence, number, real = find_segments(counts, most)
    start, length = starts[sequence], lens[sequence]
    kv_len = jnp.minimum(batch.kv_lens[sequence], batch.table.shape[1] * pages.page_size)
    tile = start // size + number
    first_token = jnp.maximum(start - tile * size, 0)
    end_token = jnp.minimum(start + length - tile * size, size)
    position = kv_len - length + tile * size - start
    first_key = options.first_visible(position + first_token)
    end_key = position + end_token if options.causal else kv_len
    row = jnp.clip(batch.rows[sequence], 0, len(batch.table) - 1)
    tile = jnp.minimum(tile, num_tiles - 1)
    jobs = Jobs(tile, first_token, end_token, position, row, first_key, end_key)
    # The grid is never empty: with nothing to do, it runs one job of all zeros.
    return jax.tree.map(lambda field: field * real, jobs), jnp.clip(counts.sum(), 1, most)


def _to_tiles(q: Array, pages: KVPages, size: int) -> Array:
    """`[tiles, H, rows, W]`, where row `g * size + t` is query head `g` of the tile's token `t`."""
    width = pages.buffers[0].shape[-1]
    q = pad_axis(pad_axis(q, 2, width), 0, round_up(len(q), size))
    q = q.reshape(len(q) // size, size, pages.num_kv_heads, -1, width).transpose(0, 2, 3, 1, 4)
    q = q.reshape(*q.shape[:2], -1, width)
    return pad_axis(q, 2, round_up(q.shape[2], SUBLANES))


def _from_tiles(tiles: Array, q: Array, pages: KVPages, size: int) -> Array:
    group = q.shape[1] // pages.num_kv_heads
    first = 0 if pages.is_latent else pages.head_width % LANES
    out = tiles[:, :, : group * size, first : first + pages.v_head_dim]
    out = out.reshape(*out.shape[:2], group, size, -1).transpose(0, 3, 1, 2, 4)
    return out.reshape(-1, q.shape[1], pages.v_head_dim)[: len(q)]
