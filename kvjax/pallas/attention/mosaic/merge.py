"""Merging the parts of the tiles that several workers computed, and of shared prefixes."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas import targets
from kvjax.pallas.attention.mosaic.config import Config
from kvjax.pallas.attention.mosaic.schedule import Tile, Worker, read_row
from kvjax.pallas.attention.mosaic.softmax import NO_KEYS, Outputs, State, log_sum_exp

_VECTOR = 4
_LAYOUT = ops.row_layout(1, _VECTOR)
_MAX_IN_FLIGHT = 34
_RESIDENT = 10
"""Thread blocks that a multiprocessor holds. Each further wave takes time, even with no parts."""


def merge(
    config: Config, workers: Array, tiles: Array, written: Outputs, *, interpret: bool
) -> tuple[Array, ...]:
    """Complete `written.out`, and `written.lse` if there is one.

    A token's results are merged in pieces, of which a thread has four columns of one query.
    """
    out = written.out
    results = (out,) if written.lse is None else (out, written.lse)
    if config.invariant:
        return results
    if config.shares_prefix:
        grid = {"token": len(out)}
    else:
        grid = {"worker": config.workers, "token": config.tile_tokens}
    pieces = -(-config.num_heads * out.shape[2] // (_VECTOR * ops.THREADS))
    room = _RESIDENT * targets.card().multiprocessors // math.prod(grid.values())
    each = -(-pieces // max(room, 1))
    grid["columns"] = -(-pieces // each)

    def body(*refs: ops.Ref) -> None:
        _Merger(config, *refs).run(each)

    return ops.launch(
        body,
        (workers, tiles, written.partial, written.log_total),
        updated=results,
        name="merge_attention",
        grid=grid,
        approx_math=True,
        interpret=interpret,
    )


class _Merger(NamedTuple):
    config: Config
    workers: ops.Ref
    tiles: ops.Ref
    partial: ops.Ref
    log_total: ops.Ref
    out: ops.Ref
    lse: ops.Ref | None = None

    def run(self, num_pieces: int) -> None:
        config, token = self.config, lax.axis_index("token")
        if config.shares_prefix:
            share = read_row(Worker, self.workers, 0).share
            size = jnp.int32(config.tile_tokens)
            tile = read_row(Tile, self.tiles, token)
            prefix = read_row(Tile, self.tiles, lax.div(jnp.maximum(tile.prefix, 0), size))
            offset = jnp.where(tile.prefix < 0, size, lax.rem(tile.prefix, size))
            sources = [(tile, token * 0), (prefix, offset)]
            is_needed = tile.slot >= 0
        else:
            # A split tile is merged in the name of the worker that has its first part.
            index = lax.axis_index("worker")
            worker = read_row(Worker, self.workers, index)
            share = worker.share
            tile = read_row(Tile, self.tiles, jnp.maximum(worker.end_tile - 1, 0))
            sources = [(tile, token)]
            is_owner = tile.slot == (config.workers + index) * config.tile_tokens
            is_needed = is_owner & (token < tile.num_tokens)

        def merge_piece(piece: Array, _: None) -> None:
            peak, total = (ops.full((ops.THREADS,), value, _LAYOUT) for value in (NO_KEYS, 0))
            state = State(peak, total, ops.full((ops.THREADS, _VECTOR), 0, _LAYOUT))
            for source, offset in sources:
                state = self._add_parts(state, piece, source, offset, share)
            result = state.weighted * ops.spread(1 / state.total, _VECTOR, _LAYOUT)
            rows, start = self._locate(piece, tile.token + sources[0][1], True)
            ops.scatter(self.out, rows, result.astype(self.out.dtype), _LAYOUT, start=start)
            if self.lse is not None:
                lse = log_sum_exp(state.peak, state.total)
                ops.scatter(self.lse, jnp.where(start == 0, rows, -1), lse, _LAYOUT)

        first = lax.axis_index("columns") * num_pieces
        lax.fori_loop(first, first + jnp.where(is_needed, num_pieces, 0), merge_piece, None)

    def _locate(self, piece: Array, token: Array, exists: Array | bool) -> tuple[Array, Array]:
        """Each thread's row and first column in an array of tokens by heads."""
        width, num_heads = jnp.int32(self.out.shape[2]), self.config.num_heads
        thread = piece * ops.THREADS + ops.row_numbers(ops.THREADS, _LAYOUT)
        head = lax.div(thread * _VECTOR, width)
        rows = jnp.where(head < jnp.where(exists, num_heads, 0), token * num_heads + head, -1)
        return rows, lax.rem(thread * _VECTOR, width)

    def _add_parts(
        self, state: State, piece: Array, tile: Tile, offset: Array, share: Array
    ) -> State:
        """Add what the parts of `tile` hold for its token number `offset`."""
        config = self.config
        first_worker = lax.div(tile.first_unit, share)
        num_parts = lax.div(tile.end_unit - 1, share) - first_worker + 1
        num_parts = jnp.where(offset < tile.num_tokens, num_parts, 0)
        # Loads are issued together, as many as a tile has parts when the tiles are alike.
        fewest_tiles = -(-self.out.shape[0] // config.tile_tokens)
        in_flight = min(config.workers // fewest_tiles + 2, _MAX_IN_FLIGHT)

        def add_some(step: Array, state: State) -> State:
            parts = []
            for number in (step * in_flight + i for i in range(in_flight)):
                slot = jnp.where(
                    number == 0, tile.slot, (first_worker + number) * config.tile_tokens
                )
                rows, start = self._locate(piece, slot + offset, number < num_parts)
                log_total = jnp.where(rows < 0, -jnp.inf, ops.gather(self.log_total, rows, _LAYOUT))
                result = ops.gather(self.partial, rows, _LAYOUT, start=start, width=_VECTOR)
                parts.append((log_total, result))
            peak = state.peak
            for log_total, _ in parts:
                peak = jnp.maximum(peak, log_total)
            decay = jnp.exp2(state.peak - peak)
            total, weighted = (
                state.total * decay,
                state.weighted * ops.spread(decay, _VECTOR, _LAYOUT),
            )
            for log_total, result in parts:
                weight = jnp.exp2(log_total - peak)
                total += weight
                weighted += result * ops.spread(weight, _VECTOR, _LAYOUT)
            return State(peak, total, weighted)

        steps = lax.div(num_parts + in_flight - 1, jnp.int32(in_flight))
        return lax.fori_loop(jnp.int32(0), steps, add_some, state)
