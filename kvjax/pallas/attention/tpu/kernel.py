"""The TPU attention kernel: an online softmax over blocks of pages, one job per grid step.

The blocks of a core's jobs form one stream through a pipeline of three stages. While a block is
computed, the next one's pages are in flight, and so are the page ids of the one after. Only 128
ids are in SMEM at a time, so the table can be of any size.

Refs are never reshaped or bitcast, which the interpreter could not follow.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvjax.pallas.attention.xla import MASKED
from kvjax.pallas.padding import LANES, round_up
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import AttentionOptions
from kvjax.pallas.tpu_common import IN_HBM, IN_SMEM, output_like, tpu_call


class Tiling(NamedTuple):
    tile_tokens: int
    """A power of two."""
    block_pages: int
    """A power of two up to 128, so that a block's page ids lie in one piece of the table."""
    group: int
    """Query heads for each KV head."""
    vmem_bytes: int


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


class ByRow(NamedTuple):
    """Options that have a number for each row of a tile."""

    sinks: Any
    """[H, rows, 1], as are `slopes`."""
    slopes: Any
    span_ends: Any
    """[tiles, rows, 1]"""


class _Refs(NamedTuple):
    jobs: Jobs
    bounds: Any
    """[cores + 1]: each core's first job, and then the number of jobs."""
    page_offset: Any
    """[1]"""
    scales: Any
    """[2 * H]: of each head's scores, and then of each head's output."""
    by_row: ByRow
    q: Any
    table: Any
    pool: Any
    outputs: Any
    """The result, and with `return_lse` the log-sum-exp."""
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
    bounds: Array,
    by_row: ByRow,
    options: AttentionOptions,
    tiling: Tiling,
    interpret: bool,
) -> list[Array]:
    """Attend `q [tiles, H, rows, W]`. Rows that belong to no job are left undefined.

    Core `c` runs the jobs from `bounds[c]` to `bounds[c + 1]`, and no two cores share a tile.
    """
    (pool,) = pages.buffers
    (num_tiles, heads, rows, width), cores = q.shape, len(bounds) - 1
    out_width = round_up(pages.v_head_dim, LANES)
    k_scale, v_scale = (
        jnp.full(heads, 1.0 if scale is None else scale, jnp.float32)
        for scale in (options.k_scale, options.v_scale)
    )
    static = options.without_arrays()

    def tile_of(core: Array, step: Array, jobs: Jobs, bounds: Any) -> Array:
        """A core that has run its last job stays at that job's tile."""
        return jobs.tile[jnp.minimum(bounds[core] + step, bounds[core + 1] - 1)]

    def output_tile(core: Array, step: Array, jobs: Jobs, bounds: Any) -> Array:
        """A core without jobs still writes a tile back, so it has a spare one."""
        has_jobs = bounds[core] < bounds[core + 1]
        return jnp.where(has_jobs, tile_of(core, step, jobs, bounds), num_tiles - 1 + core)

    def tile_spec(find: Any, *shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda *at: (find(*at), *[0] * len(shape)))

    whole = pl.BlockSpec(memory_space=pltpu.VMEM)
    row_specs = ByRow(
        sinks=whole,
        slopes=None if by_row.slopes is None else whole,
        span_ends=None if by_row.span_ends is None else tile_spec(tile_of, rows, 1),
    )
    outputs = [(out_width, q.dtype), (1, jnp.float32)][: 1 + options.return_lse]
    shape = (num_tiles + cores - 1, heads, rows)
    q_spec = tile_spec(tile_of, heads, rows, width)
    return tpu_call(
        lambda *refs: _Kernel(_Refs(*refs), pages.with_buffers(), static, tiling).run(),
        name="paged_attention",
        # One output that is a list, so that the kernel receives it as one argument.
        out_type=[[output_like(q, (*shape, columns), dtype) for columns, dtype in outputs]],
        interpret=interpret,
        vmem_limit_bytes=tiling.vmem_bytes,
        num_scalar_prefetch=2,
        grid=(cores, jnp.diff(bounds).max()),
        in_specs=[IN_SMEM, IN_SMEM, row_specs, q_spec, IN_HBM, IN_HBM],
        out_specs=[[tile_spec(output_tile, heads, rows, columns) for columns, _ in outputs]],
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
        bounds,
        page_offset.reshape(1),
        jnp.concatenate([options.scale * k_scale, v_scale]),
        by_row,
        q,
        table,
        pool,
    )[0]


class _Kernel:
    def __init__(
        self, refs: _Refs, pages: KVPages, options: AttentionOptions, tiling: Tiling
    ) -> None:
        self.refs, self.pages, self.options, self.tiling = refs, pages, options, tiling
        self.block_tokens = tiling.block_pages * pages.page_size
        core = pl.program_id(0)
        self.first_job, self.end_job = refs.bounds[core], refs.bounds[core + 1]
        self.page_offset = refs.page_offset[0]

    def run(self) -> None:
        job = self.first_job + pl.program_id(1)
        pl.when(job < self.end_job)(lambda: self._run_job(job))

    def _run_job(self, job: Array) -> None:
        refs = self.refs
        first, end = self._block_range(job)

        @pl.when(job == self.first_job)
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

        sinks = refs.by_row.sinks[...]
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
        last = self.end_job - 1
        more = cursor.block + 1 < self._block_range(jnp.minimum(cursor.job, last))[1]
        next_first = self._block_range(jnp.minimum(cursor.job + 1, last))[0]
        return _Cursor(
            jnp.where(more, cursor.job, cursor.job + 1),
            jnp.where(more, cursor.block + 1, next_first),
        )

    def _prefetch(self, cursor: _Cursor, slot: Any) -> None:
        """Start fetching the cursor's pages, and the ids of the block after it."""

        @pl.when(cursor.job < self.end_job)
        def _() -> None:
            self._id_copy(cursor, slot).wait()
            ahead = self._after(cursor)
            pl.when(ahead.job < self.end_job)(lambda: self._id_copy(ahead, 1 - slot).start())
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
            positions = last = jobs.position[job] + self._tokens(1)
            if self.refs.by_row.span_ends is not None:
                last = jnp.maximum(last, self.refs.by_row.span_ends[...] - 1)
            visible &= keys <= last
            if options.is_local:
                visible &= keys >= options.first_visible(positions)
        return visible

    def _distances(self, cursor: _Cursor) -> Array:
        """From each key to each query."""
        shape = (self.refs.q.shape[1], self.block_tokens)
        first = self.refs.jobs.position[cursor.job] - cursor.block * self.block_tokens
        return (first + self._tokens(shape[1]) - _iota(shape, 1)).astype(jnp.float32)

    def _add_block(self, cursor: _Cursor, slot: Array) -> None:
        refs, soft_cap = self.refs, self.options.soft_cap
        exact = jnp.float32 in (refs.q.dtype, refs.pool.dtype)
        dtype = jnp.float32 if exact else jnp.bfloat16
        product = functools.partial(
            lax.dot_general,
            precision=lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT,
            preferred_element_type=jnp.float32,
        )
        visible, slopes = self._visible(cursor), refs.by_row.slopes
        for head, (k, v) in enumerate(self._heads(cursor, slot, dtype)):
            scores = product(refs.q[head].astype(dtype), k, (((1,), (1,)), ((), ())))
            scores *= refs.scales[head]
            if soft_cap is not None:
                scores = soft_cap * jnp.tanh(scores * (1 / soft_cap))
            if slopes is not None:
                scores -= slopes[head] * self._distances(cursor)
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
        heads = self.pages.num_kv_heads
        for head in range(heads):
            total = refs.total[head]
            factor = refs.scales[heads + head] / jnp.where(total == 0, 1, total)
            results = [refs.weighted[head] * factor]
            if self.options.return_lse:
                results.append(refs.peak[head] + jnp.log(total))
            for out, result in zip(refs.outputs, results, strict=True):
                if self.tiling.tile_tokens > 1:
                    tokens = self._tokens(result.shape[1])
                    own = tokens >= refs.jobs.first_token[job]
                    own &= tokens < refs.jobs.end_token[job]
                    result = jnp.where(own, result, out[head].astype(jnp.float32))
                out[head] = result.astype(out.dtype)


def _iota(shape: tuple[int, int], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)
