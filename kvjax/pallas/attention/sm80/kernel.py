"""The portable kernel's body. One warpgroup both starts the copies and multiplies.

Copies finish in the order in which they start: keys 0, values 0, keys 1, and so on. A stage is
filled again as soon as a barrier shows that all warps are done with it.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import ampere, gpu_rows
from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.ampere import COPY, WARP_ROWS, Matrix
from kvjax.pallas.attention.mosaic import codes
from kvjax.pallas.attention.mosaic.schedule import Part, for_each_part, has_keys, locate_heads
from kvjax.pallas.attention.mosaic.softmax import Inputs, Outputs, Softmax, State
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

    def tile_rows(layout: ops.Layout) -> Array:
        row, size = ops.row_numbers(config.matrix_rows, layout), jnp.int32(WARP_ROWS)
        return lax.div(row, size * config.splits) * size + lax.rem(row, size)

    def run_part(part: Part) -> None:
        softmax = Softmax(config, options, inputs, part, tile_rows)
        state = _Pipeline(config, options, inputs, scratch, page_offset, part, softmax).run()
        warp = lax.div(ops.row_numbers(config.matrix_rows, MATRIX), jnp.int32(WARP_ROWS))
        softmax.store(outputs, state, lax.rem(warp, jnp.int32(config.splits)) * config.columns)

    for_each_part(config, inputs.workers, inputs.tiles, run_part)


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
        queries = ops.row_numbers(config.tile_rows, COPY)
        ampere.copy_rows(
            self.inputs.q,
            self.softmax.indices(self.part.tile.token, queries),
            (jnp.int32(0), config.sources[_KEYS].width),
            Matrix(self.scratch.queries, jnp.int32(0), config.widths[_KEYS]),
        )
        for block in range(config.stages):
            if not config.latent:
                self._copy(_KEYS, jnp.int32(block), slots[block])
            if block < config.stages - 1:
                self._copy(_VALUES, jnp.int32(block), slots[block])
        start = self.softmax.start(config.matrix_rows, config.columns), slots[-1]
        state, _ = lax.fori_loop(jnp.int32(0), self.part.num_blocks, self._add_block, start)
        ampere.wait_for_copies(0)
        return state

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
        queries = Matrix(scratch.queries, jnp.int32(0), keys.width)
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
        weights, decay, peak, total = self.softmax.weigh(block, scores, state)
        weighted = state.weighted * ops.spread(decay, config.columns, MATRIX)
        weights = weights.astype(config.dtype)
        weighted = ampere.add_product(weighted, weights, values, config.splits)
        return State(peak, total, weighted), slots

    def _find_slots(self, block: Array) -> functools.partial[Array]:
        """Start reading a block's page ids. Calling the result gives its keys' slots.

        Keys that are not the part's get -1, and so are zeros: no weight would hide a NaN.
        """
        config, part, size = self.config, self.part, jnp.int32(self.config.page_size)
        layout = COPY if config.code is None else codes.DECODED
        keys = part.first_key + block * config.block + ops.row_numbers(config.block, layout)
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

    def _copy(self, which: int, block: Array, slots: Array) -> None:
        source, (kv_head, _) = self.config.sources[which], locate_heads(self.config)
        columns = source.offset + kv_head * source.stride, source.width
        pools, stage, code = self.inputs.pools, self._stage(which, block), self.config.code
        if code is None:
            ampere.copy_rows(pools[source.pool], slots, columns, stage)
        else:
            pieces = code.pieces(pools, source.pool, slots, *columns, _PIECES_IN_FLIGHT)
            for column, values in pieces:
                gpu_rows.put(stage, values, codes.DECODED, corner=(0, column))
        ampere.end_copy_group()

    def _operand(self, which: int, block: Array) -> Matrix:
        """A block's keys or values, which have arrived, as the tensor cores can read them."""
        loaded = self._stage(which, block)
        if not self.config.quantized:
            return loaded
        widened = Matrix(self.scratch.widened, jnp.int32(0), loaded.width)
        ampere.widen(loaded, widened)
        ampere.sync()
        return widened
