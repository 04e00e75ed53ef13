"""The exact top k of each row of scores, without sorting them.

A thread block takes one row. It finds the k-th best score's bits eleven at a time, each time by
counting the candidates in a histogram. Then it writes out the keys that are better, and of those
that tie the first, in the order in which they lie.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import ampere, gpu_rows
from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.ampere import Matrix
from kvjax.pallas.gpu_ops import THREADS, Ref

_LAYOUT = ops.row_layout(1, 4)
_RUN = 32
"""Scores that a thread loads at once: one line of the cache. A row's length is a multiple of it."""
_DIGITS = ((21, 11), (10, 11), (0, 10))
"""(shift, bits), from the most significant."""
_BINS = 2048
_SIGN = -(2**31)


def best_keys(scores: Array, firsts: Array, ends: Array, count: int, *, interpret: bool) -> Array:
    """`[T, count]`: the best columns from `firsts [T]` up to `ends [T]`, ascending, then -1."""
    shapes = [(1, THREADS, _BINS // THREADS), (1, THREADS // _RUN, _RUN)]
    (keys,) = ops.launch(
        lambda *refs: _Row(*refs).run(),
        (scores, firsts, ends),
        outputs=[jax.ShapeDtypeStruct((len(scores), count), jnp.int32)],
        scratch=ampere.all_shared([jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]),
        name="best_keys",
        grid={"token": len(scores)},
        interpret=interpret,
    )
    return keys


def _spread(by_thread: Array, width: int = _RUN) -> Array:
    return ops.spread(by_thread, width, _LAYOUT)


def _total(numbers: Array) -> Array:
    return numbers.astype(jnp.int32).sum(axis=1, dtype=jnp.int32)


class _Row:
    """Each thread has a stretch of the keys. A number that all agree on is kept by each."""

    def __init__(
        self, scores: Ref, firsts: Ref, ends: Ref, out: Ref, histogram: Ref, exchange: Ref
    ) -> None:
        self.scores, self.out, self.token = scores, out, lax.axis_index("token")
        self.histogram = Matrix(histogram, jnp.int32(0), histogram.shape[2])
        self.exchange = Matrix(exchange, jnp.int32(0), _RUN)
        self.first, self.end = firsts[self.token], ends[self.token]
        self.threads, start = ops.row_numbers(THREADS, _LAYOUT), self.first & -_RUN
        self.num_runs = lax.div(self.end - start + THREADS * _RUN - 1, jnp.int32(THREADS * _RUN))
        self.starts = start + self.threads * self.num_runs * _RUN

    def run(self) -> None:
        count, zeros = self.out.shape[1], self.threads * 0
        found = jnp.minimum(jnp.maximum(self.end - self.first, 0), count)
        limit, wanted = zeros, zeros + found
        for shift, bits in _DIGITS:
            digit, num_better = self._find_digit(limit, wanted, shift, bits)
            limit, wanted = limit | (digit << shift), wanted - num_better
        # Ranks are unsigned, and `wanted` is now how many of those at the limit are taken.
        limit = _spread(limit ^ _SIGN)

        def compare(ranks: Array, is_real: Array) -> tuple[Array, Array]:
            return is_real & ((ranks ^ _SIGN) < limit), is_real & ((ranks ^ _SIGN) == limit)

        def tally(_: Array, ranks: Array, is_real: Array, totals: Any) -> Any:
            is_better, is_tied = compare(ranks, is_real)
            return totals[0] + _total(is_better), totals[1] + _total(is_tied)

        def write(keys: Array, ranks: Array, is_real: Array, before: Any) -> Any:
            is_better, is_tied = compare(ranks, is_real)
            better, tied = (
                _spread(earlier) + gpu_rows.running_sum(mask.astype(jnp.int32), _LAYOUT)
                for earlier, mask in zip(before, (is_better, is_tied), strict=True)
            )
            is_taken = is_better | (is_tied & (tied <= _spread(wanted)))
            places = better + jnp.minimum(tied, _spread(wanted)) - 1
            self._write(jnp.where(is_taken, places, -1), keys)
            return tally(keys, ranks, is_real, before)

        totals = self._visit(tally, (zeros, zeros))
        self._visit(write, tuple(self._add_up(total)[0] for total in totals))

        def pad(step: Array, _: None) -> None:
            places = _spread((step * THREADS + self.threads) * 4, 4)
            places += found + ops.column_numbers((THREADS, 4), _LAYOUT)
            self._write(jnp.where(places < count, places, -1), places * 0 - 1)

        steps = lax.div(count - found + 4 * THREADS - 1, jnp.int32(4 * THREADS))
        lax.fori_loop(jnp.int32(0), steps, pad, None)

    def _find_digit(
        self, known: Array, wanted: Array, shift: int, bits: int
    ) -> tuple[Array, Array]:
        """Of ranks that start like `known`: the wanted one's digit, and how many have less."""
        width, high = self.histogram.width, -(1 << shift + bits) if shift + bits < 32 else 0
        gpu_rows.put(self.histogram, _spread(self.threads * 0, width), _LAYOUT)
        ampere.sync()

        def vote(_: Array, ranks: Array, is_real: Array, carry: None) -> None:
            is_candidate = is_real & ((ranks & high) == _spread(known))
            digits = (ranks >> shift) & ((1 << bits) - 1)
            gpu_rows.count(self.histogram, jnp.where(is_candidate, digits, -1), _LAYOUT)

        self._visit(vote, None)
        ampere.sync()
        bins = gpu_rows.get(self.histogram, self.threads, _LAYOUT, width)
        earlier = _spread(self._add_up(_total(bins))[0], width)
        is_passed = earlier + gpu_rows.running_sum(bins, _LAYOUT) < _spread(wanted, width)
        digit = self._add_up(_total(is_passed))[1]
        return digit, self._add_up(_total(jnp.where(is_passed, bins, 0)))[1]

    def _visit(self, visit: Callable[[Array, Array, Array, Any], Any], carry: Any) -> Any:
        """Call `visit(keys, ranks, is_real, carry)` for each run. The best score has rank 0."""

        def load(number: Array, carry: Any) -> Any:
            starts = self.starts + number * _RUN
            rows = jnp.where(starts < self.end, self.token, -1)
            bits = ops.gather(self.scores, rows, _LAYOUT, start=starts, width=_RUN, dtype=jnp.int32)
            bits = jnp.where(bits != _SIGN, bits, 0)  # Or -0 would lose a tie with 0.
            keys = _spread(starts) + ops.column_numbers((THREADS, _RUN), _LAYOUT)
            ranks = jnp.where(bits < 0, bits, bits ^ ~_SIGN)
            return visit(keys, ranks, (keys >= self.first) & (keys < self.end), carry)

        return lax.fori_loop(jnp.int32(0), self.num_runs, load, carry)

    def _add_up(self, by_thread: Array) -> tuple[Array, Array]:
        """The sum over the threads before each, and over all."""
        gpu_rows.put(self.exchange, by_thread, _LAYOUT)
        ampere.sync()

        def add(row: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            some = gpu_rows.get(self.exchange, self.threads * 0 + row, _LAYOUT, _RUN)
            is_before = row * _RUN + ops.column_numbers(some.shape, _LAYOUT) < _spread(self.threads)
            return sums[0] + _total(jnp.where(is_before, some, 0)), sums[1] + _total(some)

        sums = lax.fori_loop(jnp.int32(0), jnp.int32(THREADS // _RUN), add, (by_thread * 0,) * 2)
        ampere.sync()
        return sums

    def _write(self, places: Array, keys: Array) -> None:
        indices = jnp.where(places >= 0, self.token * self.out.shape[1] + places, -1)
        gpu_rows.store_each(self.out, indices, keys, _LAYOUT)
