"""For every chunk and head, the terms of `linear.chunks` that need no state.

Decays are differences of running sums of `g`. So that those keep their precision, one token's
decay stops at a factor that float32 cannot tell from 0 beside anything that the token adds.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kvjax.pallas import ampere, gpu_rows
from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.ampere import COPY, Matrix
from kvjax.pallas.gpu_ops import MATRIX, THREADS, Layout, Ref
from kvjax.pallas.gpu_rows import BY_THREAD
from kvjax.pallas.padding import round_up
from kvjax.pallas.recurrent.linear import NORM_EPS, Tokens
from kvjax.pallas.recurrent.linear.phases import CHUNK_TOKENS, Chunks, Work

C = CHUNK_TOKENS
_LEAST_GATE = -40.0
_MOST_HEADS = 8
"""How many value heads in one thread block share the products of their key head."""
QUERY_FACTORS, ERASER_FACTORS, KEY_FACTORS, DECAY = range(4)
"""The rows of `Prepared.factors` for one chunk and head. The decay may take several."""
_GATES, _SUMS, _KEY_NORMS, _BETAS = range(4)


class Prepared(NamedTuple):
    """With a state `S`, a chunk's outputs are `queries @ S.T + scores @ U`, where
    `U = inverse @ (V - erasers @ S.T)`, or just `V`. Then `S = S * decay + U.T @ keys`.

    Each token's row of `queries`, `erasers` and `keys` is yet to be multiplied by its factor.
    """

    factors: Any
    """float32 [chunks * Hv * factor_rows, C]"""
    scores: Any
    """[T, Hv, C], as is `inverse`."""
    inverse: Any = None
    queries: Any = None
    """[T, Hv, K], as are the rest. With one decay for a head, they are `q`, `k` and `k`."""
    erasers: Any = None
    keys: Any = None


class _Scratch(NamedTuple):
    q: Ref
    k: Ref
    vectors: Ref
    """Numbers that pass from a matrix's rows to its columns."""
    square: Ref
    """float32: the running sums of each channel's gates, and then the triangular system."""
    decayed: Ref


def factor_rows(tokens: Tokens) -> int:
    return DECAY + -(-tokens.k.shape[2] // C)


def tile(dtype: Any, width: int) -> jax.ShapeDtypeStruct:
    return ampere.matrices(1, C, width, dtype)


def scratch_shapes(tokens: Tokens) -> _Scratch:
    key_dim, is_per_channel = tokens.k.shape[2], tokens.is_per_channel
    heads = tile(jnp.bfloat16, round_up(key_dim, C))
    square = tile(jnp.float32, round_up(key_dim, THREADS) if is_per_channel else C)
    vectors = jax.ShapeDtypeStruct((4, 1, C), jnp.float32)
    return _Scratch(
        heads,
        heads,
        vectors,
        square if tokens.is_delta else None,
        heads if is_per_channel else None,
    )


def prepare(work: Work, chunks: Chunks, *, interpret: bool) -> Prepared:
    tokens = work.tokens
    num_tokens, num_heads, _ = tokens.v.shape
    by_token = jax.ShapeDtypeStruct((num_tokens, num_heads, C), jnp.bfloat16)
    num_factors = len(chunks.lens) * num_heads * factor_rows(tokens)
    outputs = [jax.ShapeDtypeStruct((num_factors, C), jnp.float32), by_token]
    outputs += [by_token] * tokens.is_delta
    heads = math.gcd(num_heads // tokens.k.shape[1], _MOST_HEADS)
    if tokens.is_per_channel:
        outputs += [jax.ShapeDtypeStruct(tokens.g.shape, jnp.bfloat16)] * 3
        heads = 1

    def kernel(work: Work, gates: Ref, chunks: Chunks, *refs: Any) -> None:
        chunk = lax.axis_index("chunk")
        start, length = chunks.starts[chunk], chunks.lens[chunk]
        block = _Chunk(work, gates, start, length, Prepared(*refs[:-1]), refs[-1])
        pl.when(block.length > 0)(lambda: block.run(lax.axis_index("heads") * heads, heads))

    scratch = ampere.all_shared(scratch_shapes(tokens))
    prepared = ops.launch(
        kernel,
        (work, tokens.g.astype(jnp.float32), chunks),
        outputs=outputs,
        scratch=[scratch],
        name="prepare_chunks",
        grid={"chunk": len(chunks.lens), "heads": num_heads // heads},
        approx_math=True,
        interpret=interpret,
    )
    return Prepared(*prepared)


def token_rows(ref: Ref, start: Array, length: Array, head: Array, tokens: Array) -> Array:
    """The rows of `ref [T, heads, ...]` for these tokens of a chunk, or -1 past its end."""
    return jnp.where(tokens < length, (start + tokens) * ref.shape[1] + head, -1)


def whole(buffer: Ref, width: int) -> Matrix:
    return Matrix(buffer, jnp.int32(0), width)


def by_column(
    matrix: Matrix, row: int, width: int, layout: Layout = MATRIX, size: int = C
) -> Array:
    """One row of a matrix in shared memory, as every row of the result."""
    return gpu_rows.get(matrix, ops.row_numbers(size, layout) * 0 + row, layout, width)


def _spread(by_row: Array, width: int = C) -> Array:
    return ops.spread(by_row, width, MATRIX)


def _limit(g: Array) -> Array:
    return jnp.where(g < _LEAST_GATE, _LEAST_GATE, g)


class _Chunk:
    """One thread block's work."""

    def __init__(
        self, work: Work, gates: Ref, start: Array, length: Array, out: Prepared, scratch: _Scratch
    ) -> None:
        self.work, self.gates, self.out, self.scratch = work, gates, out, scratch
        self.start, self.length, self.key_dim = start, length, work.tokens.k.shape[2]
        self.q, self.k = whole(scratch.q, self.key_dim), whole(scratch.k, self.key_dim)
        self.rows = ops.row_numbers(C, MATRIX)

    def run(self, first_head: Array, num_heads: int) -> None:
        tokens = self.work.tokens
        key_head = lax.div(first_head, jnp.int32(tokens.v.shape[1] // tokens.k.shape[1]))
        self._copy(tokens.q, key_head, self.q)
        self._copy(tokens.k, key_head, self.k)
        if tokens.is_per_channel:
            self._copy(self.gates, first_head, whole(self.scratch.square, self.key_dim))
        ampere.finish_copies()
        norms = self._norm(self.q) * tokens.scale, self._norm(self.k)
        gpu_rows.put(self._vector(_KEY_NORMS), norms[1], MATRIX)
        if tokens.is_per_channel:
            self._run_channels(first_head, norms)
            return
        qk = ampere.multiply_keys(self.q, self.k)
        kk = ampere.multiply_keys(self.k, self.k) if tokens.is_delta else None
        run_head = functools.partial(self._run_head, norms, qk, kk)
        lax.fori_loop(first_head, first_head + num_heads, lambda head, _: run_head(head), None)

    def _run_head(
        self, norms: tuple[Array, Array], qk: Array, kk: Array | None, head: Array
    ) -> None:
        """With one decay for all channels, it is applied after the products."""
        gates = _limit(ops.gather(self.gates, self._at(self.gates, head), MATRIX))
        beta = self._betas(head)
        gpu_rows.put(self._vector(_GATES), gates, MATRIX)
        ampere.sync()
        gpu_rows.put(self._vector(_BETAS), beta, MATRIX)
        is_seen = ops.column_numbers((C, C), MATRIX) <= _spread(self.rows)
        all_gates = by_column(self._vector(_GATES), 0, C)
        sums, total = jnp.where(is_seen, all_gates, 0.0).sum(axis=1), all_gates.sum(axis=1)
        gpu_rows.put(self._vector(_SUMS), sums, MATRIX)
        ampere.sync()
        decay = jnp.exp(jnp.minimum(_spread(sums) - by_column(self._vector(_SUMS), 0, C), 0.0))
        num_pieces, before = -(-self.key_dim // C), jnp.exp(sums)
        factors = norms[0] * before, norms[1] * before, norms[1] * jnp.exp(total - sums)
        products = qk * decay, None if kk is None else kk * decay
        self._finish(head, norms, beta, *products, [*factors, *[jnp.exp(total)] * num_pieces])

    def _run_channels(self, head: Array, norms: tuple[Array, Array]) -> None:
        """Join blocks of 1, 2, 4, ... tokens as `linear.chunks` does, with no factor above 1."""
        beta, width = self._betas(head), self.key_dim
        gpu_rows.put(self._vector(_BETAS), beta, MATRIX)
        sums, decayed = whole(self.scratch.square, width), whole(self.scratch.decayed, width)
        self._add_up(sums)
        self._write_decayed(head, sums)
        i, j = _spread(self.rows), ops.column_numbers((C, C), MATRIX)

        def join(level: Array, products: tuple[Array, Array]) -> tuple[Array, Array]:
            block = jnp.int32(1) << level
            middle = (self.rows & (-2 * block)) + block - 1
            own, there = (gpu_rows.get(sums, at, MATRIX, width) for at in (self.rows, middle))
            factor = jnp.exp(-jnp.abs(own - there))
            q, k = ((self._floats(x) * factor).astype(jnp.bfloat16) for x in (self.q, self.k))
            ampere.sync()
            gpu_rows.put(decayed, k, MATRIX)
            ampere.sync()
            is_corner, zeros = (i ^ j) >> level == 1, ops.full((C, C), 0, MATRIX)
            qk, kk = (
                jnp.where(is_corner, ampere.add_product(zeros, x, decayed, transposed=True), old)
                for x, old in zip((q, k), products, strict=True)
            )
            return qk, kk

        diagonal = _spread((self._floats(self.q) * self._floats(self.k)).sum(axis=1))
        levels = jnp.int32(0), jnp.int32(C.bit_length() - 1)
        qk, kk = lax.fori_loop(*levels, join, (diagonal, diagonal))
        pieces = [self.rows + first for first in range(0, width, C)]
        is_last = j == C - 1
        totals = [gpu_rows.get(sums, piece, MATRIX, C, transposed=True) for piece in pieces]
        decays = [jnp.exp(jnp.where(is_last, total, 0.0).sum(axis=1)) for total in totals]
        ampere.sync()
        self._finish(head, norms, beta, qk, kk, [*norms, norms[1], *decays])

    def _add_up(self, gates: Matrix) -> None:
        """Replace each channel's gates with their running sums."""
        for first in range(0, gates.width, THREADS):
            channels = ops.row_numbers(THREADS, BY_THREAD) + first
            own = gpu_rows.get(gates, channels, BY_THREAD, C, transposed=True)
            sums = gpu_rows.running_sum(_limit(own))
            ampere.sync()
            gpu_rows.put(gates, sums, BY_THREAD, transposed=True, corner=(first, 0))
            ampere.sync()

    def _write_decayed(self, head: Array, sums: Matrix) -> None:
        width = round_up(self.key_dim, C)
        for first in range(0, C, C // 4):
            rows = ops.row_numbers(C // 4, COPY) + first
            own, total = (gpu_rows.get(sums, at, COPY, width) for at in (rows, rows * 0 + C - 1))
            q, k = (
                gpu_rows.get(x, rows, COPY, width).astype(jnp.float32) for x in (self.q, self.k)
            )
            before, after = jnp.exp(own), jnp.exp(total - own)
            for ref, values in zip(self.out[-3:], (q * before, k * before, k * after), strict=True):
                at = token_rows(ref, self.start, self.length, head, rows)
                ops.scatter(ref, at, values.astype(ref.dtype), COPY, width=self.key_dim)

    def _finish(
        self,
        head: Array,
        norms: tuple[Array, Array],
        beta: Array,
        qk: Array,
        kk: Array | None,
        factors: list[Array],
    ) -> None:
        """Store one head's terms, given the decayed products of its unnormalised `q` and `k`."""
        i, j, out = _spread(self.rows), ops.column_numbers((C, C), MATRIX), self.out
        key_norms = by_column(self._vector(_KEY_NORMS), 0, C)
        scores = qk * key_norms * _spread(norms[0])
        if kk is None:
            scores *= by_column(self._vector(_BETAS), 0, C)
            factors[KEY_FACTORS] *= beta
        if self.work.skip is not None:
            scores += jnp.where(j == i, self.work.skip[head].astype(jnp.float32), 0.0)
        scores = jnp.where(j <= i, scores, 0.0).astype(out.scores.dtype)
        ops.scatter(out.scores, self._at(out.scores, head), scores, MATRIX)
        first = (lax.axis_index("chunk") * out.scores.shape[1] + head) * len(factors)
        for number, values in enumerate(factors):
            ops.scatter(
                out.factors, self.rows * 0 + first + number, values, MATRIX, start=self.rows
            )
        if kk is None:
            return
        system = whole(self.scratch.square, C)
        gpu_rows.put(system, kk * key_norms * _spread(norms[1] * beta), MATRIX)
        ampere.sync()
        inverse = gpu_rows.invert(system)
        inverse *= by_column(self._vector(_BETAS), 0, C, BY_THREAD, THREADS)
        rows = self._at(out.inverse, head, ops.row_numbers(THREADS, BY_THREAD))
        ops.scatter(out.inverse, rows, inverse.astype(out.inverse.dtype), BY_THREAD)

    def _at(self, ref: Ref, head: Array, tokens: Array | None = None) -> Array:
        tokens = self.rows if tokens is None else tokens
        return token_rows(ref, self.start, self.length, head, tokens)

    def _copy(self, ref: Ref, head: Array, target: Matrix) -> None:
        rows = self._at(ref, head, ops.row_numbers(C, COPY))
        ampere.copy_rows(ref, rows, (jnp.int32(0), target.width), target)

    def _vector(self, which: int) -> Matrix:
        return Matrix(self.scratch.vectors, jnp.int32(which), C)

    def _floats(self, matrix: Matrix) -> Array:
        return gpu_rows.get(matrix, self.rows, MATRIX, matrix.width).astype(jnp.float32)

    def _norm(self, matrix: Matrix) -> Array:
        """What each token's row is multiplied by."""
        if not self.work.tokens.normalize:
            return ops.full((C,), 1, MATRIX)
        x = self._floats(matrix)
        return lax.rsqrt((x * x).sum(axis=1) + NORM_EPS)

    def _betas(self, head: Array) -> Array:
        betas = self.work.tokens.beta
        values = ops.gather(betas, self._at(betas, head), MATRIX)
        return values.astype(jnp.float32) + self.work.taint[0]
