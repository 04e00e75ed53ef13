"""The exact top k of each row of scores, without sorting the row.

A thread block takes one row. It narrows down the k-th best score twelve bits at a time, by counting
the candidates in a histogram, until all that are left are wanted or tie. Then it gathers the keys
that are better, and after them the first of those that are left, each in the order in which they
lie. So the result does not depend on the number of threads. Only the chosen keys are ever sorted.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import ampere, gpu_rows, targets
from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.ampere import Matrix
from kvjax.pallas.gpu_ops import THREADS, WARPS, Ref
from kvjax.pallas.padding import pad_axis, round_up
from kvjax.pallas.selection import collective
from kvjax.pallas.selection.collective import LAYOUT

_RUN = 8
"""Adjacent scores that a thread loads at once."""
_DIGIT_BITS = 12
_MOST_WARPGROUPS = 4
_BEST, _WORST = -(2**31), 2**31 - 1
"""Ranks are the scores' bits, changed so that better scores are lesser integers."""


class _Scratch(NamedTuple):
    histogram: Ref
    chosen: Ref
    """Pairs of a key and its rank, which as 64-bit numbers order the keys."""
    exchange: Ref


class _Limit(NamedTuple):
    """The last key to be chosen is the `wanted`-th of the `size` whose ranks have this start."""

    start: Array
    """Its lowest `shift` bits are 0, and not yet known."""
    shift: Array
    wanted: Array
    size: Array
    """It may be too large, which only costs another pass."""


def can_choose(count: int) -> bool:
    """Whether shared memory has room for that many keys, and their places fit 15 bits."""
    needed = ampere.shared_bytes(_scratch(count, _MOST_WARPGROUPS))
    return (
        needed <= targets.card().shared_bytes
        and count + _MOST_WARPGROUPS * THREADS * _RUN < 1 << 15
    )


def best_keys(
    scores: Array, firsts: Array, ends: Array, count: int, *, ordered: bool, interpret: bool
) -> Array:
    """`[rows, count]`: the best columns from `firsts [rows]` up to `ends [rows]`, and then -1."""
    num_rows, length = scores.shape
    needed = max(length // (4 * THREADS * _RUN), 1)
    warpgroups = min(1 << needed.bit_length() - 1, _MOST_WARPGROUPS)
    (keys,) = ops.launch(
        functools.partial(_kernel, ordered),
        (pad_axis(scores, 1, round_up(length, _RUN)), firsts, ends),
        outputs=[jax.ShapeDtypeStruct((num_rows, count), jnp.int32)],
        scratch=[ampere.all_shared(_scratch(count, warpgroups))],
        name="best_keys",
        grid={"row": num_rows},
        warpgroups=warpgroups,
        interpret=interpret,
    )
    return keys


def _scratch(count: int, warpgroups: int) -> _Scratch:
    threads = warpgroups * THREADS
    shapes = (
        (warpgroups, THREADS, (1 << _DIGIT_BITS) // threads),
        (1, round_up(count, 2 * threads) // 2, 4),
        (3, warpgroups * WARPS),
    )
    return _Scratch(*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes))


def _kernel(
    ordered: bool, scores: Ref, firsts: Ref, ends: Ref, out: Ref, scratch: _Scratch
) -> None:
    number = lax.axis_index("row")
    row = _Row(scores, scratch, number, firsts[number], ends[number])
    found = jnp.minimum(jnp.maximum(row.end - row.first, 0), out.shape[1])
    limit = lax.while_loop(
        lambda limit: (limit.shift > 0) & (limit.wanted < limit.size),
        row.narrow,
        _Limit(jnp.int32(_BEST), jnp.int32(32), found, found + 1),
    )
    row.gather(limit, found)
    if ordered:
        row.sort(found)
    row.write(out, found)


def _spread(by_thread: Array, width: int) -> Array:
    return ops.spread(by_thread, width, LAYOUT)


def _total(numbers: Array) -> Array:
    return numbers.astype(jnp.int32).sum(axis=1, dtype=jnp.int32)


class _Row:
    def __init__(
        self, scores: Ref, scratch: _Scratch, row: Array, first: Array, end: Array
    ) -> None:
        self.scores, self.scratch, self.row, self.first, self.end = scores, scratch, row, first, end
        warpgroups, _, width = scratch.histogram.shape
        warpgroup = lax.axis_index("warpgroup") if warpgroups > 1 else jnp.int32(0)
        self.own_bins = Matrix(scratch.histogram, warpgroup, width)
        self.threads = warpgroup * THREADS + ops.row_numbers(THREADS, LAYOUT)
        self.num_threads = warpgroups * THREADS

    def narrow(self, limit: _Limit) -> _Limit:
        """Find the next digit."""
        shift, width = jnp.maximum(limit.shift - _DIGIT_BITS, 0), self.own_bins.width
        gpu_rows.put(self.own_bins, _spread(self.threads * 0, width), LAYOUT)
        ampere.sync()

        def vote(_: Array, ranks: Array, carry: None) -> None:
            digits = (ranks >> shift) - (limit.start >> shift)
            collective.count(self.scratch.histogram, digits)

        self._visit(vote, None)
        ampere.sync()
        bins = gpu_rows.get(self.own_bins, ops.row_numbers(THREADS, LAYOUT), LAYOUT, width)
        ((earlier, _),) = collective.add_up(self.scratch.exchange, [_total(bins)])
        through = _spread(earlier, width) + gpu_rows.running_sum(bins, LAYOUT)
        is_passed, is_reached = through < limit.wanted, through - bins < limit.wanted
        parts = is_passed, jnp.where(is_passed, bins, 0), jnp.where(is_reached, bins, 0)
        sums = collective.add_up(self.scratch.exchange, [_total(part) for part in parts])
        digit, passed, reached = (total for _, total in sums)
        return _Limit(
            limit.start + (digit << shift), shift, limit.wanted - passed, reached - passed
        )

    def gather(self, limit: _Limit, found: Array) -> None:
        """Fill the first `found` places of `chosen`."""
        last = limit.start + ((jnp.int32(1) << limit.shift) - 1)

        def take(keys: Array, ranks: Array, places: Array) -> Array:
            """One number has two next places: for better keys in its low half, and for the rest."""
            is_better, is_candidate = ranks < limit.start, ranks <= last
            marks = is_candidate.astype(jnp.int32) << 16
            marks = jnp.where(is_better, is_better.astype(jnp.int32), marks)
            ((earlier, total),) = collective.add_up(self.scratch.exchange, [_total(marks)])
            own = _spread(places + earlier, _RUN) + gpu_rows.running_sum(marks, LAYOUT) - marks
            own = jnp.where(is_better, own & 0xFFFF, jnp.where(is_candidate, own >> 16, -1))
            collective.put_pairs(self.scratch.chosen, found, own, keys, ranks)
            places += total
            return (places & 0xFFFF) | (jnp.minimum(places >> 16, found) << 16)

        self._visit(take, (found - limit.wanted) << 16)
        ampere.sync()

    def sort(self, found: Array) -> None:
        """A bitonic network whose comparisons all point one way, so that it needs no padding."""
        chosen = self.scratch.chosen

        def compare(distance: Array, flip: Array) -> None:
            for first in range(0, chosen.shape[1], self.num_threads):
                numbers = first + self.threads
                lower = numbers + (numbers & (0 - distance))
                collective.order_pairs(chosen, found, lower, lower ^ flip)
            ampere.sync()

        def halve(distance: Array) -> Array:
            compare(distance, distance)
            return distance >> 1

        def merge(length: Array) -> Array:
            compare(length, 2 * length - 1)
            lax.while_loop(lambda distance: distance > 0, halve, length >> 1)
            return 2 * length

        lax.while_loop(lambda length: length < found, merge, jnp.int32(1))

    def write(self, out: Ref, found: Array) -> None:
        chosen, count = Matrix(self.scratch.chosen, jnp.int32(0), 4), out.shape[1]

        def write(step: Array, _: None) -> None:
            rows = step * self.num_threads + self.threads
            numbers, columns = gpu_rows.get(chosen, rows, LAYOUT, 4), self._columns(4)
            places = _spread(2 * rows, 4) + (columns >> 1)
            is_key = ((columns & 1) == 0) & (places < count)
            keys = jnp.where(places < found, numbers, -1)
            gpu_rows.store_each(out, jnp.where(is_key, self.row * count + places, -1), keys, LAYOUT)

        steps = jnp.int32(chosen.buffer.shape[1] // self.num_threads)
        lax.fori_loop(jnp.int32(0), steps, write, None)

    def _visit(self, visit: Callable[[Array, Array, Any], Any], carry: Any) -> Any:
        """Call `visit(keys, ranks, carry)` for each run, while the next one loads."""
        first, stride = self.first & -_RUN, self.num_threads * _RUN

        def load(starts: Array) -> Array:
            rows = jnp.where(starts < self.end, starts * 0 + self.row, -1)
            return ops.gather(self.scores, rows, LAYOUT, start=starts, width=_RUN)

        def step(number: Array, state: tuple[Array, Any]) -> tuple[Array, Any]:
            start = first + number * stride
            starts = start + self.threads * _RUN
            # The addition turns -0 into 0, with which it must tie.
            bits = lax.bitcast_convert_type(state[0] + 0.0, jnp.int32)
            following, keys = load(starts + stride), _spread(starts, _RUN) + self._columns(_RUN)
            ranks = bits ^ (((bits >> 31) ^ -1) | _BEST)
            own = lax.cond(
                (start >= self.first) & (start + stride <= self.end),
                lambda: ranks,
                lambda: jnp.where((keys >= self.first) & (keys < self.end), ranks, _WORST),
            )
            return following, visit(keys, own, state[1])

        steps = lax.div(self.end - first + stride - 1, jnp.int32(stride))
        start = load(first + self.threads * _RUN), carry
        return lax.fori_loop(jnp.int32(0), steps, step, start)[1]

    def _columns(self, width: int) -> Array:
        return ops.column_numbers((THREADS, width), LAYOUT)
