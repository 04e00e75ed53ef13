"""The Hopper kernel's outline, and the warpgroup that feeds it.

A thread block is a pipeline of warpgroups, which all walk the same list of parts:

    a loader has pages copied into shared memory, several blocks ahead, and widens fp8 to 16 bits;
    coded pages it decodes on their way there, perhaps in turn with a second loader;
    up to three consumers, in `consumer.py`, multiply and write the results.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.attention.mosaic import codes
from kvjax.pallas.attention.mosaic.schedule import Part, Tile, for_each_part, has_keys, locate_heads
from kvjax.pallas.attention.mosaic.softmax import Inputs, Outputs
from kvjax.pallas.attention.sm90 import sync
from kvjax.pallas.attention.sm90.config import ROWS, HopperConfig
from kvjax.pallas.attention.sm90.consumer import Consumer
from kvjax.pallas.attention.sm90.queries import Queries
from kvjax.pallas.ragged import AttentionOptions

_MAX_BOX = 256
"""The longest side of what the TMA moves at once."""
_REGISTERS = 512
"""For a thread of each warpgroup together."""


class Scratch(NamedTuple):
    """Shared memory. Lists have keys and then values, or for latent pages, one buffer for both."""

    loaded: list[ops.Ref]
    widened: list[ops.Ref]
    queries: ops.Ref
    weights: ops.Ref | None
    """With `by_row`, what the first of two column groups passes to the second."""
    by_row: ops.Ref | None
    barriers: ops.Ref


def scratch_types(config: HopperConfig, pool_type: Any) -> Scratch:
    widths = [config.key_width] if config.latent else [config.key_width, config.value_width]

    def buffers(stages: int, dtype: Any) -> list[Any]:
        return [sync.tiled_buffer((stages, config.block, width), dtype) for width in widths]

    passes = config.column_groups > 1
    return Scratch(
        loaded=buffers(config.stages, pool_type),
        widened=buffers(1, config.dtype) if config.quantized else [],
        queries=sync.tiled_buffer(
            (config.row_groups * config.query_stages, ROWS, widths[0]), config.dtype
        ),
        weights=sync.tiled_buffer((1, ROWS, config.block), config.dtype) if passes else None,
        by_row=sync.row_buffer(3, ROWS) if passes else None,
        barriers=sync.barrier_buffer(
            len(widths) * (config.stages + 1) + passes + config.row_groups * config.query_stages
        ),
    )


def kernel(
    config: HopperConfig,
    options: AttentionOptions,
    inputs: Inputs,
    outputs: Outputs,
    scratch: Scratch,
) -> None:
    stages = 0

    def queue(buffer: ops.Ref, readers: int, by_row: bool = False) -> sync.Queue:
        nonlocal stages
        made = sync.Queue(buffer, scratch.barriers, stages, readers, by_row)
        made.initialize()
        stages += buffer.shape[0]
        return made

    readers, by_row = 1 if config.quantized else config.consumers, config.by_row and not config.code
    loaded = [queue(buffer, readers, by_row) for buffer in scratch.loaded]
    ready = [queue(buffer, config.consumers) for buffer in scratch.widened] or loaded
    queries = queue(scratch.queries, config.column_groups, by_row=True)
    weights = None if scratch.weights is None else queue(scratch.weights, readers=1)
    sync.sync_block()

    def take_registers(count: int) -> None:
        # With two warpgroups, every thread can have as many registers as it can name.
        if (warpgroups := config.consumers + config.loaders) > 2:
            is_more = count > _REGISTERS // warpgroups // 8 * 8
            plgpu.set_max_registers(count, action="increase" if is_more else "decrease")

    def consume(column_group: int) -> None:
        take_registers(config.registers[column_group])
        row_group = warpgroup if config.row_groups > 1 else 0
        section = queries.section(row_group, config.query_stages)
        own = Queries(config, inputs.q, section, row_group * ROWS, copies=column_group == 0)
        shared = ready[0], ready[-1], own, weights, scratch.by_row
        Consumer(config, options, inputs, outputs, *shared, column_group).run()

    def load() -> None:
        take_registers(config.registers[-1])
        page_offset, warp = inputs.page_offset[0], sync.warp_index()
        _Loader(config, options, inputs, loaded, ready, page_offset, warp).run()

    warpgroup = lax.axis_index("warpgroup")
    role = lax.div(warpgroup, jnp.int32(config.row_groups))
    for column_group in range(config.column_groups):
        pl.when(role == column_group)(functools.partial(consume, column_group))
    pl.when(role >= config.column_groups)(load)


class _Loader(NamedTuple):
    config: HopperConfig
    options: AttentionOptions
    inputs: Inputs
    loaded: list[sync.Queue]
    ready: list[sync.Queue]
    """What the consumers read: the same queues, unless the pool holds fp8."""
    page_offset: Array
    warp: Array

    def run(self) -> None:
        inputs = self.inputs
        count = for_each_part(
            self.config, inputs.workers, inputs.tiles, self._load_part, inputs.list_ends
        )
        if self.config.quantized:
            first = jnp.maximum(count - self.config.stages, 0)
            lax.fori_loop(first, count, lambda count, _: self._widen_block(count), None)

    def _load_part(self, part: Part) -> None:
        config, q = self.config, self.inputs.q
        if q.shape[2] <= _MAX_BOX and config.query_stages == 1:
            # The consumers cannot copy these queries yet, but will then find them in L2.
            kv_head, in_group = locate_heads(config)
            head = kv_head * config.group + in_group
            tokens, heads = (
                pl.ds(part.tile.token, config.tile_tokens),
                pl.ds(head, config.tile_heads),
            )
            plgpu.async_prefetch(q.at[tokens, heads])
        own = lax.axis_index("warpgroup") - config.consumers

        def load_block(block: Array, _: None) -> None:
            is_own = config.loaders == 1 or (part.blocks_before + block) & 1 == own
            pl.when(is_own)(lambda: self._load_block(part, block))

        lax.fori_loop(jnp.int32(0), part.num_blocks, load_block, None)

    def _load_block(self, part: Part, block: Array) -> None:
        config, inputs, count = self.config, self.inputs, part.blocks_before + block
        found = self._find_pages(part, block)
        if config.quantized:
            # This frees the stage that is about to be filled, while the page ids arrive.
            pl.when(count >= config.stages)(lambda: self._widen_block(count - config.stages))
        rows = self._slots(part.tile, found)
        kv_head, _ = locate_heads(config)
        if config.code is not None:
            self._decode_block(config.code, part, block, rows[0], kv_head)
            return
        read_once = (part.tile.num_tokens == 1) & (config.group_slices == 1)
        for queue, source in zip(self.loaded, config.sources, strict=True):
            pool, column = inputs.pools[source.pool], source.offset + kv_head * source.stride
            if queue.by_row:
                queue.fetch_rows(count, pool, rows, column, source.width)
            else:
                queue.fetch(count, pool, rows, column, read_once)

    def _decode_block(
        self, code: codes.Code, part: Part, block: Array, slots: Array, kv_head: Array
    ) -> None:
        """The first loads start before the wait for a free stage, and so do the next block's."""
        config, pools, count = self.config, self.inputs.pools, part.blocks_before + block
        found = self._find_pages(part, block + config.loaders)
        ahead = config.rows_ahead // config.block
        started = [
            code.pieces(pools, each.pool, slots, kv_head * each.stride, each.width, ahead)
            for each in config.sources
        ]
        code.prefetch(pools, self._slots(part.tile, found)[0])
        for queue, pieces in zip(self.loaded, started, strict=True):
            stage = queue.reserve(count)
            for column, values in pieces:
                stage[:, pl.ds(column, codes.COLUMNS)] = values
            queue.publish(count)

    def _find_pages(self, part: Part, block: Array) -> list[tuple[Array, Array]]:
        """(key, page id) for each of this warp's pieces, or one pair of arrays for all keys."""
        config, table, quarter = self.config, self.inputs.table, self.config.block // ops.WARPS
        tile, first_key = part.tile, part.first_key + block * config.block

        def column(key: Array) -> Array:
            return lax.div(jnp.minimum(key, tile.end_key - 1), jnp.int32(config.page_size))

        if config.by_row:
            layout = (
                codes.DECODED
                if config.code
                else sync.copy_layout(self.inputs.pools[0].dtype, config.key_width)
            )
            key = first_key + ops.row_numbers(config.block, layout)
            return [(key, ops.gather(table, key * 0 + tile.row, layout, start=column(key)))]
        keys = [first_key + self.warp * quarter + i for i in range(0, quarter, config.piece)]
        return [(key, table[tile.row, column(key)]) for key in keys]

    def _slots(self, tile: Tile, found: list[tuple[Array, Array]]) -> list[Array]:
        """Keys outside the tile's come from past the pool's end, which reads as zeros."""
        size, past_end = jnp.int32(self.config.page_size), self.inputs.pools[0].shape[0]
        return [
            jnp.where(
                has_keys(self.config, self.options, tile, key),
                (page + self.page_offset) * size + lax.rem(key, size),
                past_end,
            )
            for key, page in found
        ]

    def _widen_block(self, count: Array) -> None:
        for source, target in zip(self.loaded, self.ready, strict=True):
            _widen(source.get(count), target.reserve(count), 8192 * 2 // self.config.consumers)
            source.release(count)
            target.publish(count)


def _widen(source: ops.Ref, target: ops.Ref, step_bytes: int) -> None:
    """Convert about `step_bytes` at a time, which is what the registers hold."""
    rows, width = source.shape
    layout = ops.row_layout(8 if width % 128 else 16, 8)
    step = min(1 << max(step_bytes // width, 16).bit_length() - 1, rows)
    for row in range(0, rows, step):
        narrow = ops.load(source.at[pl.ds(row, step)], layout)
        target[pl.ds(row, step)] = narrow.astype(target.dtype)
