"""The portable kernel's body. Every warpgroup both starts copies and multiplies.

Copies finish in the order in which they start: keys 0, values 0, keys 1, and so on. A stage is
filled again as soon as a barrier shows that all warps are done with it.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import ampere, ampere_fp4, gpu_rows
from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.ampere import COPY, WARP_ROWS, Matrix
from kvjax.pallas.ampere_fp4 import SCALE_WORD_BYTES, SCALED, Packed
from kvjax.pallas.attention.mosaic import codes
from kvjax.pallas.attention.mosaic.schedule import Part, for_each_part, has_keys, locate_heads
from kvjax.pallas.attention.mosaic.softmax import SLACK, Inputs, Logits, Outputs, Softmax, State
from kvjax.pallas.attention.sm80.config import PortableConfig, Scratch
from kvjax.pallas.gpu_ops import MATRIX
from kvjax.pallas.ragged import AttentionOptions

_KEYS, _VALUES = 0, -1
_PIECES_IN_FLIGHT = 4


def kernel(
    config: PortableConfig,
    options: AttentionOptions,
    inputs: Inputs,
    outputs: Outputs,
    scratch: Scratch,
) -> None:
    page_offset = inputs.page_offset[0]
    if config.unpacks:
        options = dataclasses.replace(options, scale=options.scale / ampere_fp4.SHRINKS)

    def tile_rows(layout: ops.Layout) -> Array:
        row, size = ops.row_numbers(config.matrix_rows, layout), jnp.int32(WARP_ROWS)
        row = lax.div(row, size * config.splits) * size + lax.rem(row, size)
        return _by_token(config, row, WARP_ROWS) + _warpgroup(config) * config.matrix_rows

    def run_part(part: Part) -> None:
        softmax = Softmax(config, options, inputs, part, tile_rows)
        state = _Pipeline(config, options, inputs, scratch, page_offset, part, softmax).run()
        warp = lax.div(ops.row_numbers(config.matrix_rows, MATRIX), jnp.int32(WARP_ROWS))
        softmax.store(outputs, state, lax.rem(warp, jnp.int32(config.splits)) * config.columns)

    for_each_part(config, inputs.workers, inputs.tiles, run_part, inputs.list_ends)


def _raise_peaks(state: State, logits: Logits) -> State:
    """Move the peaks that a logit has passed by `SLACK`, which after the first block is rare.

    A row's result does not depend on whether its warp takes the branch for another row.
    """
    limits = (state.peak + SLACK) * (1 / logits.scale)

    def raised() -> State:
        best = logits.scores.max(axis=1)
        peak = jnp.where(best > limits, best * logits.scale, state.peak)
        decay = jnp.exp2(state.peak - peak)
        weighted = state.weighted * ops.spread(decay, state.weighted.shape[1], MATRIX)
        return State(peak, state.total * decay, weighted)

    return lax.cond(ampere.any_above(logits.scores, limits), raised, lambda: state)


def _warpgroup(config: PortableConfig) -> Array:
    return lax.axis_index("warpgroup") if config.warpgroups > 1 else jnp.int32(0)


def _by_token(config: PortableConfig, rows: Array, each: int) -> Array:
    """The tile's rows, which go by token, for rows that go by KV head and give `each` to one."""
    if config.kv_heads == 1:
        return rows
    group = jnp.int32(config.group // config.kv_heads)
    kv_head, row = lax.div(rows, jnp.int32(each)), lax.rem(rows, jnp.int32(each))
    return lax.div(row, group) * config.group + kv_head * group + lax.rem(row, group)


@dataclasses.dataclass(frozen=True)
class _Pipeline:
    """Streams one part's blocks through shared memory."""

    config: PortableConfig
    options: AttentionOptions
    inputs: Inputs
    scratch: Scratch
    page_offset: Array
    part: Part
    softmax: Softmax

    def run(self) -> State:
        config = self.config
        slots = [self._find_slots(jnp.int32(block))() for block in range(config.stages)]
        ampere.sync()  # The part before has had its last reader.
        finish_queries = self._copy_queries()
        for block in range(config.stages):
            if not config.latent:
                self._copy(_KEYS, jnp.int32(block), slots[block])
            if block < config.stages - 1:
                self._copy(_VALUES, jnp.int32(block), slots[block])
        finish_queries()
        start = self.softmax.start(config.matrix_rows, config.columns), slots[-1]
        state, _ = lax.fori_loop(jnp.int32(0), self.part.num_blocks, self._add_block, start)
        ampere.wait_for_copies(0)
        if config.unpacks:
            return state._replace(weighted=ampere_fp4.finish(state.weighted))
        return state

    def _copy_queries(self) -> Callable[[], None]:
        """Start reading the queries. Call the result before the first block."""
        config, q, buffer = self.config, self.inputs.q, self.scratch.queries
        rows = ops.row_numbers(config.query_rows, COPY) + _warpgroup(config) * config.query_rows
        rows = _by_token(config, rows, config.query_rows // config.kv_heads)
        rows, width = self.softmax.indices(self.part.tile.token, rows), q.shape[2]
        if config.unpacks:
            queries = ops.gather(q, rows, COPY, width=width)
            return functools.partial(ampere_fp4.put_queries, buffer, queries)
        target = Matrix(buffer, _warpgroup(config), config.widths[_KEYS])
        ampere.copy_rows(q, rows, (jnp.int32(0), width), target)
        return lambda: None

    def _add_block(self, block: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        """The carry has the slots of the next values to copy."""
        config, scratch, (state, slots) = self.config, self.scratch, carry
        # The page ids arrive while the scores are computed.
        next_slots = self._find_slots(block + config.stages)
        later_copies = config.stages - 2 if config.latent else 2 * config.stages - 2

        ampere.wait_for_copies(later_copies)
        ampere.sync()
        self._copy(_VALUES, block + config.stages - 1, slots)
        keys = self._operand(_KEYS, block)
        if isinstance(keys, Packed):
            scores = ampere_fp4.multiply_keys(scratch.queries, keys, config.splits)
        else:
            queries = Matrix(scratch.queries, _warpgroup(config), keys.width)
            scores = ampere.multiply_keys(queries, keys, config.splits)
        if config.splits > 1:
            ampere.put_scores(scratch.scores, scores, config.splits)

        slots, values = next_slots(), keys
        if not config.latent:
            ampere.wait_for_copies(later_copies)
            ampere.sync()
            self._copy(_KEYS, block + config.stages, slots)
            values = self._operand(_VALUES, block)
        elif config.splits > 1:
            ampere.sync()
        if config.splits > 1:
            scores = ampere.get_scores(scratch.scores, config.block, config.splits)
        logits = self.softmax.logits(block, scores)
        peak, total, weighted = _raise_peaks(state, logits)
        weights = logits.weights(peak)
        total += weights.sum(axis=1)
        weights = weights.astype(config.dtype)
        if isinstance(values, Packed):
            weighted = ampere_fp4.add_product(weighted, weights, values, config.splits)
        else:
            weighted = ampere.add_product(weighted, weights, values, config.splits)
        return State(peak, total, weighted), slots

    def _find_slots(self, block: Array) -> functools.partial[Array]:
        """Start reading a block's page ids. Calling the result gives its keys' slots.

        Keys that are not the part's get -1, and so are zeros: no weight would hide a NaN.
        """
        config, part, size = self.config, self.part, jnp.int32(self.config.page_size)
        layout = COPY if config.code is None or config.unpacks else codes.DECODED
        keys = ops.row_numbers(config.block // config.warpgroups, layout)
        keys += part.first_key + block * config.block + self._first_row
        end = jnp.minimum(part.first_key + part.num_blocks * config.block, part.tile.end_key)
        is_inside = keys < end
        if config.invariant:
            is_inside &= has_keys(config, self.options, part.tile, keys)
        row = jnp.where(is_inside, part.tile.row, -1)
        pages = ops.gather(self.inputs.table, row, layout, start=lax.div(keys, size))
        return functools.partial(self._slots, keys, is_inside, pages)

    def _slots(self, keys: Array, is_inside: Array, pages: Array) -> Array:
        size = jnp.int32(self.config.page_size)
        return jnp.where(is_inside, (pages + self.page_offset) * size + lax.rem(keys, size), -1)

    def _stage(self, which: int, block: Array) -> Matrix:
        stage = lax.rem(block, jnp.int32(self.config.stages))
        return Matrix(self.scratch.loaded[which], stage, self.config.widths[which])

    def _packed(self, which: int, block: Array) -> Packed:
        buffer, stage, width = self._stage(which, block)
        scales = Matrix(self.scratch.scales[which], stage, width // SCALED)
        return Packed(Matrix(buffer, stage, width // 2), scales, self.config.kv_heads)

    @property
    def _first_row(self) -> Array:
        """Of those in each block that this warpgroup copies."""
        return _warpgroup(self.config) * (self.config.block // self.config.warpgroups)

    def _copy(self, which: int, block: Array, slots: Array) -> None:
        source, (kv_head, _) = self.config.sources[which], locate_heads(self.config)
        columns = source.offset + kv_head * source.stride, source.width
        pools, stage, code = self.inputs.pools, self._stage(which, block), self.config.code
        if code is None:
            ampere.copy_rows(pools[source.pool], slots, columns, stage, first_row=self._first_row)
        elif self.config.unpacks:
            packed, scales, _ = self._packed(which, block)
            pool, scale_pool = pools[source.pool :: len(pools) // 2]
            ampere.copy_rows(pool, slots, (kv_head * packed.width, packed.width), packed)
            columns = kv_head * scales.width, scales.width
            ampere.copy_rows(scale_pool, slots, columns, scales, word_bytes=SCALE_WORD_BYTES)
        else:
            pieces = code.pieces(pools, source.pool, slots, *columns, _PIECES_IN_FLIGHT)
            for column, values in pieces:
                gpu_rows.put(stage, values, codes.DECODED, corner=(0, column))
        ampere.end_copy_group()

    def _operand(self, which: int, block: Array) -> Matrix | Packed:
        """A block's keys or values, which have arrived, as the products can read them."""
        if self.config.unpacks:
            return self._packed(which, block)
        loaded = self._stage(which, block)
        if not self.config.quantized:
            return loaded
        widened = Matrix(self.scratch.widened, jnp.int32(0), loaded.width)
        ampere.widen(loaded, widened)
        ampere.sync()
        return widened
