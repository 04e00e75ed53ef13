"""Takes up to 64 rows of one head's state through a sequence's chunks, in registers.

All is transposed, with a row for each of the state's. So every left operand is a result that is
still in registers, and warps exchange nothing. A chunk's operands come in two groups, each of which
is copied while the other is in use.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kvjax.pallas import ampere, gpu_rows
from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.ampere import COPY, Matrix
from kvjax.pallas.gpu_ops import MATRIX, Ref
from kvjax.pallas.ragged import find_segments
from kvjax.pallas.recurrent import gpu_states
from kvjax.pallas.recurrent.linear import Tokens
from kvjax.pallas.recurrent.linear.gpu.prepare import (
    DECAY,
    ERASER_FACTORS,
    KEY_FACTORS,
    QUERY_FACTORS,
    C,
    Prepared,
    by_column,
    factor_rows,
    tile,
    token_rows,
    whole,
)
from kvjax.pallas.recurrent.linear.phases import Chunks
from kvjax.pallas.recurrent.states import States

_ROWS = 64
_MOST_SEQS = 32
"""At once. Few of a step's sequences have chunks, and even an idle thread block takes time."""
_FACTOR_ROWS = 16


class _Scratch(NamedTuple):
    queries: Ref
    erasers: Ref
    keys: Ref
    values: Ref
    scores: Ref
    inverse: Ref
    factors: Ref
    out: Ref


class _Inputs(NamedTuple):
    values: Ref
    prepared: Prepared
    chunks: Chunks
    seqs: Ref
    """The sequences that have chunks, then -1."""


def scratch_shapes(tokens: Tokens) -> _Scratch:
    heads, square = tile(jnp.bfloat16, tokens.k.shape[2]), tile(jnp.bfloat16, C)
    erasers, inverse = (heads, square) if tokens.is_delta else (None, None)
    factors = jax.ShapeDtypeStruct((1, _FACTOR_ROWS, C), jnp.float32)
    return _Scratch(heads, erasers, heads, square, square, inverse, factors, square)


def scan(
    tokens: Tokens,
    prepared: Prepared,
    chunks: Chunks,
    out: Array,
    states: States,
    *,
    interpret: bool,
) -> tuple[Array, States]:
    if not tokens.is_per_channel:
        prepared = prepared._replace(queries=tokens.q, erasers=tokens.k, keys=tokens.k)
    has_chunks, num_factors = jnp.diff(chunks.bounds) > 0, factor_rows(tokens)
    at_once = min(len(has_chunks), _MOST_SEQS)
    seqs, _, is_real = find_segments(has_chunks.astype(jnp.int32), len(has_chunks) + at_once)

    def kernel(inputs: _Inputs, out: Ref, states: States, scratch: _Scratch) -> None:
        def run(place: Array) -> Array:
            _Scan(inputs, out, states, scratch, num_factors).run(inputs.seqs[place])
            return place + at_once

        lax.while_loop(lambda place: inputs.seqs[place] >= 0, run, lax.axis_index("seq"))

    num_heads, value_dim, _ = states.shape
    return gpu_states.launch(
        kernel,
        _Inputs(tokens.v, prepared, chunks, jnp.where(is_real, seqs, -1)),
        out,
        states,
        scratch=[ampere.all_shared(scratch_shapes(tokens))],
        name="scan_chunks",
        grid={"seq": at_once, "head": num_heads, "rows": value_dim // _block_rows(value_dim)},
        interpret=interpret,
    )


def _block_rows(value_dim: int) -> int:
    return max(size for size in range(8, _ROWS + 1, 8) if value_dim % size == 0)


class _Span(NamedTuple):
    """A chunk's tokens."""

    start: Array
    length: Array


class _Scan:
    def __init__(
        self, inputs: _Inputs, out: Ref, states: States, scratch: _Scratch, num_factors: int
    ) -> None:
        self.inputs, self.out, self.states, self.num_factors = inputs, out, states, num_factors
        self.num_heads, self.value_dim, self.key_dim = states.shape
        widths = _Scratch(*[self.key_dim] * 3, *[C] * 5)
        self.shared = _Scratch(*map(whole, scratch, widths))
        self.is_delta = scratch.inverse is not None
        self.head, self.width = lax.axis_index("head"), _block_rows(self.value_dim)
        self.first_row, rows = lax.axis_index("rows") * self.width, ops.row_numbers(_ROWS, MATRIX)
        offsets = (self.head * self.value_dim + self.first_row + rows) * self.key_dim
        self.offsets = jnp.where(rows < self.width, offsets, -1)

    def run(self, seq: Array) -> None:
        chunks = self.inputs.chunks
        first, end = chunks.bounds[seq], chunks.bounds[seq + 1]
        span = _Span(chunks.starts[first], chunks.lens[first])
        self._copy_early(span)
        state = self._locate(chunks.sources[first]).read(self.key_dim)
        ampere.finish_copies()

        def run_chunk(chunk: Array, carry: tuple[Array, _Span]) -> tuple[Array, _Span]:
            (state, span), after = carry, jnp.minimum(chunk + 1, end - 1)
            target, following = (
                chunks.targets[chunk],
                _Span(chunks.starts[after], chunks.lens[after]),
            )
            state = self._advance(state, chunk, span, following)
            pl.when(target >= 0)(lambda: self._locate(target).write(state, self.key_dim))
            return state, following

        lax.fori_loop(first, end, run_chunk, (state, span))

    def _locate(self, slot: Array) -> gpu_states.Place:
        return gpu_states.locate(self.states, slot, self.offsets, MATRIX)

    def _advance(self, state: Array, chunk: Array, span: _Span, following: _Span) -> Array:
        shared, zeros = self.shared, ops.full((_ROWS, C), 0, MATRIX)

        def times(left: Array, right: Matrix, total: Array = zeros) -> Array:
            return ampere.add_product(total, left.astype(jnp.bfloat16), right, transposed=True)

        self._copy_late(chunk, span)
        narrow = state.astype(jnp.bfloat16)
        out = times(narrow, shared.queries)
        erased = times(narrow, shared.erasers) if self.is_delta else None
        ampere.finish_copies()

        self._copy_early(following)
        rows = ops.row_numbers(_ROWS, MATRIX)
        u = gpu_rows.get(shared.values, rows, MATRIX, C, transposed=True)
        if erased is not None:
            erased *= by_column(shared.factors, ERASER_FACTORS, C)
            u = times(u.astype(jnp.float32) - erased, shared.inverse)
        out = times(u, shared.scores, out * by_column(shared.factors, QUERY_FACTORS, C))
        gpu_rows.put(shared.out, out.astype(jnp.bfloat16), MATRIX, transposed=True)
        u = u.astype(jnp.float32) * by_column(shared.factors, KEY_FACTORS, C)
        state *= by_column(shared.factors, DECAY, self.key_dim)
        state = ampere.add_product(state, u.astype(jnp.bfloat16), shared.keys)
        ampere.finish_copies()
        self._store(span)
        return state

    def _store(self, span: _Span) -> None:
        tokens = ops.row_numbers(C, COPY)
        values = gpu_rows.get(self.shared.out, tokens, COPY, _ROWS)
        rows = token_rows(self.out, *span, self.head, tokens)
        ops.scatter(self.out, rows, values, COPY, start=self.first_row, width=self.width)

    def _copy_early(self, span: _Span) -> None:
        prepared = self.inputs.prepared
        self._copy(prepared.queries, span, self.shared.queries)
        if self.is_delta:
            self._copy(prepared.erasers, span, self.shared.erasers)

    def _copy_late(self, chunk: Array, span: _Span) -> None:
        prepared, shared = self.inputs.prepared, self.shared
        self._copy(self.inputs.values, span, shared.values, (self.first_row, self.width))
        self._copy(prepared.scores, span, shared.scores)
        if self.is_delta:
            self._copy(prepared.inverse, span, shared.inverse)
        self._copy(prepared.keys, span, shared.keys)
        rows, first = ops.row_numbers(_FACTOR_ROWS, COPY), chunk * self.num_heads + self.head
        rows = jnp.where(rows < self.num_factors, first * self.num_factors + rows, -1)
        ampere.copy_rows(prepared.factors, rows, (jnp.int32(0), C), shared.factors)

    def _copy(self, ref: Ref, span: _Span, target: Matrix, columns: Any = None) -> None:
        head = lax.div(self.head, jnp.int32(self.num_heads // ref.shape[1]))
        rows = token_rows(ref, *span, head, ops.row_numbers(C, COPY))
        ampere.copy_rows(ref, rows, columns or (jnp.int32(0), target.width), target)
