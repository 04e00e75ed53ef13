"""Index scores over pages: for each token and key, the sum over heads of `w * relu(q . key)`.

A thread block keeps a block of one sequence's keys in registers, as the rows of its products, and
streams that sequence's tokens past them. So the sum over heads stays within a few threads.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import ampere, gpu_rows, targets
from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.ampere import COPY, Matrix
from kvjax.pallas.gpu_ops import MATRIX, Ref
from kvjax.pallas.padding import pad_axis, round_up

MAX_HEADS, MAX_DIM = 256, 256
_HEADS = 16
"""In one product."""
_BLOCK_NUMBERS = 256 * 128
"""Of the keys that registers hold."""
_MOST_TOKENS = 32
_WORD = 16
"""Bytes. The pool is addressed in these, since a page of fp8 keys is no whole number of keys."""
_BLOCKS_PER_MULTIPROCESSOR = 16


@dataclasses.dataclass(frozen=True)
class Keys:
    """Pages of bfloat16 keys, or of all their keys in e4m3 and then a float32 scale for each."""

    page_size: int
    dim: int
    is_fp8: bool

    @property
    def key_bytes(self) -> int:
        return self.dim * (1 if self.is_fp8 else 2)

    @property
    def page_bytes(self) -> int:
        return self.page_size * (self.key_bytes + 4 * self.is_fp8)


class _Inputs(NamedTuple):
    q: Ref
    weights: Ref
    pool: Ref
    table: Ref
    page_offset: Ref
    rows: Ref
    ends: Ref
    run_ends: Ref
    """[T]: the next token that has another row of the table, or sees fewer keys."""


class _Scratch(NamedTuple):
    keys: Ref
    queries: Ref
    weights: Ref


def choose_block(keys: Keys, num_heads: int) -> int | None:
    """The most keys that a thread block can take at once, or None if the card has no room."""
    if keys.dim > MAX_DIM or keys.dim % ampere.DEPTH or keys.page_bytes % _WORD:
        return None
    if num_heads > MAX_HEADS or (keys.is_fp8 and keys.dim > 128):
        return None
    room = targets.card().shared_bytes
    blocks = (block for block in (256, 128, 64) if block * keys.dim <= _BLOCK_NUMBERS)
    fitting = (n for n in blocks if ampere.shared_bytes(_scratch(keys, num_heads, n)) <= room)
    return next(fitting, None)


def index_scores(
    q: Array,
    weights: Array,
    pool: Array,
    keys: Keys,
    table: Array,
    page_offset: Array,
    rows: Array,
    ends: Array,
    *,
    interpret: bool,
) -> Array:
    """float32 `[T, capacity or more]`, of which each token's first `ends [T]` are set.

    `rows [T]` are the tokens' rows of `table`, or -1.
    """
    (num_tokens, num_heads, _), block = q.shape, choose_block(keys, q.shape[1])
    assert block is not None
    num_blocks = -(-table.shape[1] * keys.page_size // block)
    size = min(-(-num_tokens // _MOST_TOKENS), _MOST_TOKENS)
    num_tiles = -(-num_tokens // size)
    splits = _BLOCKS_PER_MULTIPROCESSOR * targets.card().multiprocessors // num_tiles
    splits = min(max(splits, 1), num_blocks)

    after = jnp.arange(1, num_tokens + 1, dtype=jnp.int32)
    is_last = (rows != jnp.roll(rows, -1)) | (ends > jnp.roll(ends, -1))
    run_ends = lax.cummin(jnp.where(is_last, after, num_tokens), reverse=True)
    weights = pad_axis(weights.astype(jnp.float32), 1, round_up(num_heads, _HEADS))
    words = pool.reshape(-1, _WORD // pool.dtype.itemsize)
    where = table, page_offset.reshape(1), rows, ends, run_ends
    (scores,) = ops.launch(
        functools.partial(_kernel, keys, size, splits),
        (_Inputs(q, weights.reshape(-1, _HEADS), words, *where),),
        outputs=[jax.ShapeDtypeStruct((num_tokens, num_blocks * block), jnp.float32)],
        scratch=[ampere.all_shared(_scratch(keys, num_heads, block))],
        name="index_scores",
        grid={"tile": num_tiles, "split": splits},
        interpret=interpret,
    )
    return scores


def _scratch(keys: Keys, num_heads: int, block: int) -> _Scratch:
    dtype = jnp.float8_e4m3fn if keys.is_fp8 else jnp.bfloat16
    return _Scratch(
        ampere.matrices(1, block, keys.dim, dtype),
        ampere.matrices(2 * -(-num_heads // _HEADS), _HEADS, keys.dim, jnp.bfloat16),
        ampere.matrices(2, MAX_HEADS // _HEADS, _HEADS, jnp.float32),
    )


def _kernel(
    keys: Keys, size: int, splits: int, inputs: _Inputs, out: Ref, scratch: _Scratch
) -> None:
    first, block = lax.axis_index("tile") * size, scratch.keys.shape[1]
    last = jnp.minimum(first + size, out.shape[0])

    def run_sequence(token: Array) -> Array:
        end = jnp.minimum(inputs.run_ends[token], last)
        run = _Run(keys, inputs, out, scratch, token, end, inputs.rows[token], inputs.ends[end - 1])
        start = lax.axis_index("split") * block
        lax.while_loop(
            lambda key: key < run.end_key, lambda key: run.score(key) + splits * block, start
        )
        return end

    lax.while_loop(lambda token: token < last, run_sequence, first)


class _Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    keys: Keys
    inputs: _Inputs
    out: Ref
    scratch: _Scratch
    first: Array
    end: Array
    row: Array
    end_key: Array

    def score(self, first_key: Array) -> Array:
        """Fill in a block of keys for all tokens. Returns `first_key`."""
        about, block = self.keys, self.scratch.keys.shape[1]
        shared = Matrix(self.scratch.keys, jnp.int32(0), about.dim)
        pages, offsets = self._locate(first_key, COPY)
        words = jnp.where(pages >= 0, pages + offsets * (about.key_bytes // _WORD), -1)
        ampere.sync()
        ampere.copy_rows(self.inputs.pool, words, (jnp.int32(0), about.dim), shared)
        self._copy_token(self.first)
        scales = None
        if about.is_fp8:
            pages, offsets = self._locate(first_key, MATRIX)
            offsets += about.page_size * about.key_bytes // 4
            scales = ops.gather(self.inputs.pool, pages, MATRIX, start=offsets, dtype=jnp.float32)
        ampere.finish_copies()
        rows = ops.row_numbers(block, MATRIX)
        keys = gpu_rows.get(shared, rows, MATRIX, about.dim)
        keys = keys.astype(jnp.float16).astype(jnp.float32) if about.is_fp8 else keys
        keys = keys.astype(jnp.bfloat16)

        def score_token(token: Array, _: None) -> None:
            self._copy_token(token + 1)
            total = zeros = ops.full((block, _HEADS), 0, MATRIX)
            for group in range(self._num_groups):
                queries = self._queries(token, group)
                products = ampere.add_product(zeros, keys, queries, transposed=True)
                weights = gpu_rows.get(self._weights(token), rows * 0 + group, MATRIX, _HEADS)
                total = total + jnp.maximum(products, 0.0) * weights
            scores = total.sum(axis=1) if scales is None else total.sum(axis=1) * scales
            ops.scatter(self.out, rows * 0 + token, scores, MATRIX, start=first_key + rows)
            ampere.finish_copies()

        lax.fori_loop(self.first, self.end, score_token, None)
        return first_key

    @property
    def _num_groups(self) -> int:
        return self.scratch.queries.shape[0] // 2

    def _locate(self, first_key: Array, layout: ops.Layout) -> tuple[Array, Array]:
        """The word at which each key's page starts, or -1, and the key's place in that page."""
        keys = first_key + ops.row_numbers(self.scratch.keys.shape[1], layout)
        size, rows = jnp.int32(self.keys.page_size), jnp.where(keys < self.end_key, self.row, -1)
        pages = ops.gather(self.inputs.table, rows, layout, start=lax.div(keys, size))
        words = (pages + self.inputs.page_offset[0]) * (self.keys.page_bytes // _WORD)
        return jnp.where(keys < self.end_key, words, -1), lax.rem(keys, size)

    def _queries(self, token: Array, group: int) -> Matrix:
        return Matrix(self.scratch.queries, (token & 1) * self._num_groups + group, self.keys.dim)

    def _weights(self, token: Array) -> Matrix:
        return Matrix(self.scratch.weights, token & 1, _HEADS)

    def _copy_token(self, token: Array) -> None:
        """A token past the run's end costs no memory traffic."""
        rows, num_heads = ops.row_numbers(_HEADS, COPY), self.inputs.q.shape[1]

        def copy(ref: Ref, rows: Array, count: int, target: Matrix) -> None:
            own = jnp.where(rows < jnp.where(token < self.end, count, 0), token * count + rows, -1)
            ampere.copy_rows(ref, own, (jnp.int32(0), target.width), target)

        for group in range(self._num_groups):
            copy(self.inputs.q, rows + group * _HEADS, num_heads, self._queries(token, group))
        copy(self.inputs.weights, rows, self._num_groups, self._weights(token))
