"""The TPU attention kernel: an online softmax over blocks of pages, one job per grid step.

The blocks of all jobs form one stream through a pipeline of three stages. While a block is
computed, the next one's pages are in flight, and so are the page ids of the one after. Only 128
ids are in SMEM at a time, so the table can be of any size.

Refs are never reshaped or bitcast, which the interpreter could not follow.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvjax.pallas.attention.xla import MASKED
from kvjax.pallas.padding import LANES, pad_axis, round_up
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import AttentionOptions
from kvjax.pallas.tpu_common import IN_HBM, IN_SMEM, tpu_call

_VMEM_BYTES = 48 << 20
"""v7x, which has the least VMEM since v5, has 64 MiB."""


class Tiling(NamedTuple):
    tile_tokens: int
    """A power of two."""
    block_pages: int
    """A power of two up to 128, so that a block's page ids lie in one piece of the table."""
    group: int
    """Query heads for each KV head."""


class Jobs(NamedTuple):
    """An int32 for each job. The jobs of one tile are consecutive."""

    tile: Any
    first_token: Any
    """With `end_token`, the part of the tile that belongs to the job's sequence."""
    end_token: Any
    position: Any
    """Where in that sequence the tile's token 0 would be."""
    row: Any
    first_key: Any
    """With `end_key`, the keys that any of the job's queries sees."""
    end_key: Any


class _Cursor(NamedTuple):
    """A place in the stream. Blocks are numbered from the start of the job's sequence."""

    job: Any
    block: Any


class _Refs(NamedTuple):
    jobs: Jobs
    counts: Any
    """[2]: the number of jobs, and the page offset."""
    scales: Any
    """[2]: of the scores, and of the output."""
    sinks: Any
    q: Any
    table: Any
    pool: Any
    out: Any
    slot: Any
    """[1]: which half of the double buffers the next job's first block is in."""
    page_ids: Any
    blocks: Any
    id_semaphores: Any
    block_semaphores: Any
    peak: Any
    total: Any
    weighted: Any


def attend_tiles(
    q: Array,
    pages: KVPages,
    table: Array,
    page_offset: Array,
    jobs: Jobs,
    num_jobs: Array,
    options: AttentionOptions,
    tiling: Tiling,
    interpret: bool,
) -> Array:
    """Attend `q [tiles, H, rows, W]`. Rows that belong to no job are left undefined."""
    (pool,) = pages.buffers
    _, heads, rows, width = q.shape
    out_width = round_up(pages.v_head_dim, LANES)
    k_scale, v_scale = (1.0 if x is None else x for x in (options.k_scale, options.v_scale))
    sinks = jnp.full(heads * tiling.group, -jnp.inf) if options.sinks is None else options.sinks
    sinks = pad_axis(jnp.repeat(sinks.reshape(heads, -1, 1), tiling.tile_tokens, axis=1), 1, rows)
    static = dataclasses.replace(options, sinks=None, k_scale=None, v_scale=None)

    def tile_spec(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, heads, rows, columns), lambda i, at, _: (at.tile[i], 0, 0, 0))

    return tpu_call(
        lambda *refs: _Kernel(_Refs(*refs), pages.with_buffers(), static, tiling).run(),
        name="paged_attention",
        like=q,
        out_shape=(*q.shape[:3], out_width),
        interpret=interpret,
        vmem_limit_bytes=_VMEM_BYTES,
        num_scalar_prefetch=2,
        grid=(num_jobs,),
        in_specs=[IN_SMEM, pl.BlockSpec(memory_space=pltpu.VMEM), tile_spec(width), IN_HBM, IN_HBM],
        out_specs=tile_spec(out_width),
        scratch_shapes=[
            pltpu.SMEM((1,), jnp.int32),
            pltpu.SMEM((2, 1, LANES), jnp.int32),
            pltpu.VMEM((2, tiling.block_pages * pool.shape[1], *pool.shape[2:]), pool.dtype),
            pltpu.SemaphoreType.DMA((2,)),
            pltpu.SemaphoreType.DMA((2,)),
            pltpu.VMEM((heads, rows, 1), jnp.float32),
            pltpu.VMEM((heads, rows, 1), jnp.float32),
            pltpu.VMEM((heads, rows, out_width), jnp.float32),
        ],
    )(
        jobs,
        jnp.stack([num_jobs, page_offset]),
        jnp.array([options.scale * k_scale, v_scale], jnp.float32),
        sinks,
        q,
        table,
        pool,
    )


class _Kernel:
    def __init__(
        self, refs: _Refs, pages: KVPages, options: AttentionOptions, tiling: Tiling
    ) -> None:
        self.refs, self.pages, self.options, self.tiling = refs, pages, options, tiling
        self.block_tokens = tiling.block_pages * pages.page_size
        self.num_jobs, self.page_offset = refs.counts[0], refs.counts[1]

    def run(self) -> None:
        refs, job = self.refs, pl.program_id(0)
        first, end = self._block_range(job)

        @pl.when(job == 0)
        def _() -> None:
            refs.slot[0] = 0
            self._id_copy(_Cursor(job, first), 0).start()
            self._prefetch(_Cursor(job, first), 0)

        def add_block(block: Array, slot: Array) -> Array:
            cursor = _Cursor(job, block)
            self._prefetch(self._after(cursor), 1 - slot)
            self._copy_pages(cursor, slot, wait=True)
            self._add_block(cursor, slot)
            return 1 - slot

        sinks = refs.sinks[...]
        peak = jnp.maximum(sinks, MASKED)
        refs.peak[...], refs.total[...] = peak, jnp.exp(sinks - peak)
        refs.weighted[...] = jnp.zeros(refs.weighted.shape, jnp.float32)
        refs.slot[0] = lax.fori_loop(first, end, add_block, refs.slot[0])
        self._store(job)

    def _block_range(self, job: Array) -> tuple[Array, Array]:
        """Never empty, so that every job has a place in the stream."""
        first = lax.div(self.refs.jobs.first_key[job], self.block_tokens)
        return first, jnp.maximum(
            pl.cdiv(self.refs.jobs.end_key[job], self.block_tokens), first + 1
        )

    def _after(self, cursor: _Cursor) -> _Cursor:
        last = self.num_jobs - 1
        more = cursor.block + 1 < self._block_range(jnp.minimum(cursor.job, last))[1]
        next_first = self._block_range(jnp.minimum(cursor.job + 1, last))[0]
        return _Cursor(
            jnp.where(more, cursor.job, cursor.job + 1),
            jnp.where(more, cursor.block + 1, next_first),
        )

    def _prefetch(self, cursor: _Cursor, slot: Any) -> None:
        """Start fetching the cursor's pages, and the ids of the block after it."""

        @pl.when(cursor.job < self.num_jobs)
        def _() -> None:
            self._id_copy(cursor, slot).wait()
            ahead = self._after(cursor)
            pl.when(ahead.job < self.num_jobs)(lambda: self._id_copy(ahead, 1 - slot).start())
            self._copy_pages(cursor, slot, wait=False)

    def _id_copy(self, cursor: _Cursor, slot: Any) -> Any:
        refs = self.refs
        column = lax.div(cursor.block * self.tiling.block_pages, LANES) * LANES
        piece = refs.table.at[
            pl.ds(refs.jobs.row[cursor.job], 1), pl.ds(pl.multiple_of(column, LANES), LANES)
        ]
        return pltpu.make_async_copy(piece, refs.page_ids.at[slot], refs.id_semaphores.at[slot])

    def _copy_pages(self, cursor: _Cursor, slot: Any, *, wait: bool) -> None:
        """Start or await the copies of those pages of a block that hold a key of the job."""
        refs, page_size = self.refs, self.pages.page_size
        num_pages, page_rows = refs.pool.shape[:2]
        base = cursor.block * self.tiling.block_pages
        first = jnp.maximum(lax.div(refs.jobs.first_key[cursor.job], page_size), base)
        end = pl.cdiv(refs.jobs.end_key[cursor.job], page_size)

        @pl.loop(first, jnp.minimum(end, base + self.tiling.block_pages))
        def _(column: Array) -> None:
            target = refs.blocks.at[slot, pl.ds((column - base) * page_rows, page_rows)]
            copy = functools.partial(pltpu.make_async_copy, sem=refs.block_semaphores.at[slot])
            if wait:
                # A wait goes by size alone, and the ids have been overwritten by now.
                copy(refs.pool.at[0], target).wait()
            else:
                page = refs.page_ids[slot, 0, lax.rem(column, LANES)] + self.page_offset
                copy(refs.pool.at[jnp.clip(page, 0, num_pages - 1)], target).start()

    def _heads(self, cursor: _Cursor, slot: Array, dtype: Any) -> Iterator[tuple[Array, Array]]:
        """Each head's keys `[n, W]` and values, with zeros for values that the job does not see."""
        pages, jobs = self.pages, self.refs.jobs
        block = self.refs.blocks[slot].reshape(self.block_tokens, -1)
        width, v_width = self.refs.q.shape[-1], self.refs.weighted.shape[-1]
        keys = cursor.block * self.block_tokens + _iota((self.block_tokens, v_width), 0)
        stored = (keys >= jobs.first_key[cursor.job]) & (keys < jobs.end_key[cursor.job])
        # Where keys and values share a row, the queries are zero in the values' columns.
        shared = pages.is_latent or pages.head_width < LANES
        for head in range(pages.num_kv_heads):
            k_start = head * width * (1 if shared else 2)
            v_start = k_start if shared else k_start + width
            k = block[:, k_start : k_start + width].astype(dtype)
            yield k, jnp.where(stored, block[:, v_start : v_start + v_width].astype(dtype), 0)

    def _tokens(self, columns: int) -> Array:
        """The token of the tile that each row of queries belongs to."""
        return _iota((self.refs.q.shape[1], columns), 0) & (self.tiling.tile_tokens - 1)

    def _visible(self, cursor: _Cursor) -> Array:
        jobs, job, options = self.refs.jobs, cursor.job, self.options
        shape = (self.refs.q.shape[1], self.block_tokens)
        keys = cursor.block * self.block_tokens + _iota(shape, 1)
        visible = (keys >= jobs.first_key[job]) & (keys < jobs.end_key[job])
        if options.causal and self.tiling.tile_tokens > 1:
            positions = jobs.position[job] + self._tokens(1)
            visible &= keys <= positions
            if options.window or options.chunk:
                visible &= keys >= options.first_visible(positions)
        return visible

    def _add_block(self, cursor: _Cursor, slot: Array) -> None:
        refs, soft_cap = self.refs, self.options.soft_cap
        exact = jnp.float32 in (refs.q.dtype, refs.pool.dtype)
        dtype = jnp.float32 if exact else jnp.bfloat16
        product = functools.partial(
            lax.dot_general,
            precision=lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT,
            preferred_element_type=jnp.float32,
        )
        visible, scale = self._visible(cursor), refs.scales[0]
        for head, (k, v) in enumerate(self._heads(cursor, slot, dtype)):
            scores = product(refs.q[head].astype(dtype), k, (((1,), (1,)), ((), ()))) * scale
            if soft_cap is not None:
                scores = soft_cap * jnp.tanh(scores * (1 / soft_cap))
            # The peak starts at MASKED, so a row that sees nothing here gets weights of zero.
            scores = jnp.where(visible, scores, -jnp.inf)
            before = refs.peak[head]
            peak = jnp.maximum(before, scores.max(axis=1, keepdims=True))
            weights, decay = jnp.exp(scores - peak), jnp.exp(before - peak)
            weighted = product(weights.astype(dtype), v, (((1,), (0,)), ((), ())))
            refs.peak[head] = peak
            refs.total[head] = refs.total[head] * decay + weights.sum(axis=1, keepdims=True)
            refs.weighted[head] = refs.weighted[head] * decay + weighted

    def _store(self, job: Array) -> None:
        """Write the job's rows of the tile, keeping those of earlier jobs."""
        refs = self.refs
        total = refs.total[...]
        out = refs.weighted[...] * (refs.scales[1] / jnp.where(total == 0, 1, total))
        if self.tiling.tile_tokens > 1:
            tokens = self._tokens(out.shape[2])
            own = (tokens >= refs.jobs.first_token[job]) & (tokens < refs.jobs.end_token[job])
            out = jnp.where(own[None], out, refs.out[...].astype(jnp.float32))
        refs.out[...] = out.astype(refs.out.dtype)


def _iota(shape: tuple[int, int], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)
