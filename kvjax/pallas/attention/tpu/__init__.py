"""Ragged paged attention for TPU: cuts a batch into the jobs that `kernel` runs.

A job is the part of one sequence that lies in one aligned tile of queries. Sequences with a single
query run in a call of their own, with tiles of one token, so they cost no more in a mixed batch.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from kvjax.pallas import tpu_common
from kvjax.pallas.attention.tpu.kernel import ByRow, Jobs, Tiling, attend_tiles
from kvjax.pallas.padding import LANES, SUBLANES, pad_axis, round_up
from kvjax.pallas.pages import KVPages, unsupported_on_tpu
from kvjax.pallas.ragged import Attended, AttentionOptions, RaggedBatch, find_segments

_MAX_VMEM_BYTES = 48 << 20
"""Longer blocks and taller tiles than fit in this would gain nothing."""


def unsupported(
    q: Array, pages: KVPages, batch: RaggedBatch, page_offset: Array, options: AttentionOptions
) -> str | None:
    if reason := unsupported_on_tpu(pages):
        return reason
    if jnp.float16 in (q.dtype, pages.dtype):
        return "TPUs have no float16 (use bf16)"
    if pages.buffers[0].dtype != pages.dtype:
        return f"the pool keeps {pages.dtype} as {pages.buffers[0].dtype}"
    if batch.tree_mask is not None:
        return "the kernel has no tree masks"
    if options.batch_invariant:
        return "the kernel is not batch-invariant"
    if pages.is_latent and pages.page_size % pages.pack:
        return f"MLA in {pages.dtype} needs a page size that is a multiple of {pages.pack}"
    if _page_bytes(pages) > _vmem_bytes() // 12:
        return f"a page of {_page_bytes(pages)} bytes is too large for VMEM"
    tile_tokens = _tiling(q, pages, batch, options, batch.max_query_len).tile_tokens
    return tpu_common.beyond_smem(len(Jobs._fields) * (len(batch.rows) + len(q) // tile_tokens))


def paged_attention(
    q: Array,
    pages: KVPages,
    batch: RaggedBatch,
    page_offset: Array,
    options: AttentionOptions,
    *,
    interpret: bool,
) -> Attended:
    # The kernel fetches the table in pieces of 128. A planned table needs no padding.
    table = pad_axis(batch.table, 1, round_up(batch.table.shape[1], LANES))
    batch = dataclasses.replace(batch, table=pad_axis(table, 0, round_up(len(table), SUBLANES)))

    def attend(tokens: Array | None, starts: Array, lens: Array, longest: int) -> list[Array]:
        """The results for `q[tokens]`, or for all of `q`."""
        queries = q if tokens is None else q.at[tokens].get(mode="clip")
        span_ends = batch.span_ends if tokens is None and longest > 1 else None
        tiling = _tiling(queries, pages, batch, options, longest)
        size, own = tiling.tile_tokens, dataclasses.replace(batch, span_ends=span_ends)
        jobs, num_jobs = _list_jobs(len(queries), starts, lens, pages, own, options, tiling)
        bounds = _deal_to_cores(jobs, num_jobs, tiling.block_pages * pages.page_size)
        tiles = _to_tiles(queries, pages, size)
        by_row = _by_row(options, span_ends, tiling, *tiles.shape[:3])
        out, *lse = attend_tiles(
            tiles, pages, batch.table, page_offset, jobs, bounds, by_row, options, tiling, interpret
        )
        first = 0 if pages.is_latent else pages.head_width % LANES
        results = [out[..., first : first + pages.v_head_dim], *lse]
        return [_from_tiles(result, tiling)[: len(queries)] for result in results]

    starts, lens = batch.query_start_loc[:-1], batch.query_lens
    sequence, _, real = find_segments(lens, len(q))
    if batch.max_query_len == 1:
        results = attend(None, starts, lens, 1)
    else:
        singles = attend(starts, jnp.arange(len(lens)), jnp.where(lens == 1, 1, 0), 1)
        others = attend(None, starts, jnp.where(lens > 1, lens, 0), batch.max_query_len)
        results = [
            jnp.where((lens == 1)[sequence, None, None], single[sequence], other)
            for single, other in zip(singles, others, strict=True)
        ]
    # No job writes the padding tokens.
    out = jnp.where(real[:, None, None], results[0], 0)
    if options.return_lse:
        return out, jnp.where(real[:, None], results[1][..., 0], -jnp.inf)
    return out


def _vmem_bytes() -> int:
    """What the kernel asks for. The rest is left to the compiler."""
    return min(tpu_common.chip().vmem_bytes * 3 // 4, _MAX_VMEM_BYTES)


def _page_bytes(pages: KVPages) -> int:
    return pages.buffers[0].size // pages.num_pages * pages.dtype.itemsize


def _power_of_two_below(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def _tiling(
    q: Array, pages: KVPages, batch: RaggedBatch, options: AttentionOptions, longest: int
) -> Tiling:
    group, width = q.shape[1] // pages.num_kv_heads, pages.buffers[0].shape[-1]
    # Each of two blocks gets a 24th of VMEM. A query's element brings sums and copies with it.
    vmem_bytes = _vmem_bytes()
    block_bytes, tile_elements = vmem_bytes // 24, vmem_bytes // 96
    rows = 512 * vmem_bytes // _MAX_VMEM_BYTES
    fitting = min(tile_elements // (q.shape[1] * width), rows // group, 128)
    tile_tokens = _power_of_two_below(min(fitting, 2 * min(longest, len(q)) - 1))
    block_tokens = min(1024 if tile_tokens == 1 else 512, batch.table.shape[1] * pages.page_size)
    if span := options.window or options.chunk:
        block_tokens = min(block_tokens, max(span, LANES))
    block_pages = min(block_tokens // pages.page_size, block_bytes // _page_bytes(pages), LANES)
    return Tiling(tile_tokens, _power_of_two_below(block_pages), group, vmem_bytes)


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
    if batch.span_ends is not None:
        own = jnp.clip(jnp.arange(size)[None], first_token[:, None], end_token[:, None] - 1)
        span_ends = batch.span_ends.at[tile[:, None] * size + own].get(mode="clip")
        end_key = jnp.minimum(jnp.maximum(end_key, span_ends.max(axis=1)), kv_len)
    jobs = Jobs(tile, first_token, end_token, position, row, first_key, end_key)
    # The grid is never empty: with nothing to do, it runs one job of all zeros.
    jobs = jax.tree.map(lambda field: jnp.where(real, field, 0), jobs)
    return jobs, jnp.clip(counts.sum(), 1, most)


def _deal_to_cores(jobs: Jobs, num_jobs: Array, block_tokens: int) -> Array:
    """`[cores + 1]` bounds that give each core whole tiles, and about as many blocks."""
    cores, real = tpu_common.chip().cores, jnp.arange(len(jobs.tile)) < num_jobs
    work = jnp.cumsum(jnp.where(real, 1 + (jobs.end_key - jobs.first_key) // block_tokens, 0))
    ends = []
    for core in range(1, cores):
        last_tile = jobs.tile[jnp.argmax(work >= work[-1] // cores * core)]
        ends.append(jnp.count_nonzero(real & (jobs.tile <= last_tile)))
    return jnp.array([0, *ends, num_jobs], jnp.int32)


def _by_row(
    options: AttentionOptions,
    span_ends: Array | None,
    tiling: Tiling,
    num_tiles: int,
    heads: int,
    rows: int,
) -> ByRow:
    def by_head(numbers: Array) -> Array:
        repeated = jnp.repeat(numbers.reshape(heads, -1, 1), tiling.tile_tokens, axis=1)
        return pad_axis(repeated, 1, rows)

    sinks = jnp.full(heads * tiling.group, -jnp.inf) if options.sinks is None else options.sinks
    slopes = None if options.alibi_slopes is None else by_head(options.alibi_slopes)
    if span_ends is not None:
        by_tile = pad_axis(span_ends, 0, num_tiles * tiling.tile_tokens).reshape(num_tiles, -1, 1)
        span_ends = pad_axis(jnp.tile(by_tile, (1, tiling.group, 1)), 1, rows)
    return ByRow(by_head(sinks), slopes, span_ends)


def _to_tiles(q: Array, pages: KVPages, size: int) -> Array:
    """`[tiles, H, rows, W]`, where row `g * size + t` is query head `g` of the tile's token `t`."""
    width = pages.buffers[0].shape[-1]
    q = pad_axis(pad_axis(q, 2, width), 0, round_up(len(q), size))
    q = q.reshape(len(q) // size, size, pages.num_kv_heads, -1, width).transpose(0, 2, 3, 1, 4)
    q = q.reshape(*q.shape[:2], -1, width)
    return pad_axis(q, 2, round_up(q.shape[2], SUBLANES))


def _from_tiles(tiles: Array, tiling: Tiling) -> Array:
    """`[tokens, Hq, columns]`, the reverse of `_to_tiles`."""
    (num_tiles, heads, _, columns), size = tiles.shape, tiling.tile_tokens
    out = tiles[:, :, : tiling.group * size].reshape(num_tiles, heads, -1, size, columns)
    return out.transpose(0, 3, 1, 2, 4).reshape(num_tiles * size, -1, columns)
