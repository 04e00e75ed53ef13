"""The recurrence over many tokens of a sequence, as matrix products over chunks of them.

Within a chunk that starts from the state `S`, let `before[i]` be the decay from its start through
token `i`, `after[i]` the decay from there to its end, and `QK[i, j]` the product of `q[i]` with
`k[j]` as it has decayed from `j` to `i`; `KK` likewise. Then:

    (I + beta * strictly_lower(KK)) @ U = beta * (V - (before * K) @ S.T)
    O = (before * Q) @ S.T + lower(QK) @ U
    S = S * before[-1] + U.T @ (after * K)

Only the terms with `S` must wait for the previous chunk.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kvjax.pallas.padding import pad_axis, round_up
from kvjax.pallas.recurrent.linear.phases import CHUNK_TOKENS, Chunks, Work
from kvjax.pallas.recurrent.linear.terms import Terms, place, take
from kvjax.pallas.recurrent.states import States

CHUNKS_AT_ONCE = 8
"""How many chunks are prepared together. It bounds the temporaries, and the work on padding."""

Matmul = Callable[[Array, Array], Array]


class _Prepared(NamedTuple):
    """The terms that need no state. Each starts with the axes `[chunks, H, Hv / H]`."""

    queries: Array
    """[C, K]: `before * Q`."""
    keys: Array
    """[C, K]: `after * K`."""
    decay: Array
    """[1, K] or [1, 1]: over the whole chunk."""
    values: Array
    """[C, V]: `U` for a state of zeros."""
    erasers: Array | None
    """[C, K]: `U` is `values - erasers @ S.T`."""
    scores: Array
    """[C, C]: `lower(QK)`."""


def run_chunks(work: Work, chunks: Chunks, out: Array, states: States) -> tuple[Array, States]:
    size = min(CHUNK_TOKENS, 1 << (len(out) - 1).bit_length())
    at_once = min(CHUNKS_AT_ONCE, -(-len(out) // size))
    most = round_up(len(chunks.lens), at_once)
    table = [pad_axis(part, 0, most, -1).reshape(-1, at_once) for part in chunks[:4]]
    # Accelerators round the operands of a float32 product, which only 16-bit models can afford.
    precision = lax.Precision.HIGH if out.dtype.itemsize < 4 else lax.Precision.HIGHEST
    matmul = functools.partial(jnp.matmul, precision=precision)

    def run_some(turn: Array, carry: tuple[Array, States, Array]) -> tuple[Array, States, Array]:
        out, states, state = carry
        starts, lens, sources, targets = (part[turn] for part in table)
        offsets = jnp.arange(size, dtype=jnp.int32)[None]
        indices = jnp.where(offsets < lens[:, None], starts[:, None] + offsets, -1)
        rows, final = _scan(take(work, indices), state, states.read(sources), sources >= 0, matmul)
        return place(work, out, indices, rows), states.write(targets, final), final[-1]

    # A sequence that goes on in the next turn carries its state in float32, whatever the pool's.
    carry = out, states, jnp.zeros(states.shape, jnp.float32)
    return lax.fori_loop(0, -(-chunks.bounds[-1] // at_once), run_some, carry)[:2]


def _scan(
    tokens: Terms, state: Array, initial: Array, is_first: Array, matmul: Matmul
) -> tuple[Array, Array]:
    """The outputs `[chunks, C, Hv, V]` of consecutive chunks, and the state after each."""
    num_chunks, size, num_key_heads, _ = tokens.k.shape

    def by_head(x: Array) -> Array:
        return jnp.moveaxis(x.reshape(num_chunks, size, num_key_heads, -1, x.shape[-1]), 1, 3)

    def run_chunk(state: Array, item: tuple[_Prepared, Array, Array]) -> tuple[Array, tuple]:
        chunk, initial, is_first = item
        s = jnp.where(is_first, initial, state).reshape(num_key_heads, -1, *state.shape[1:])
        u = chunk.values if chunk.erasers is None else chunk.values - matmul(chunk.erasers, s.mT)
        out = matmul(chunk.queries, s.mT) + matmul(chunk.scores, u)
        state = (s * chunk.decay + matmul(u.mT, chunk.keys)).reshape(state.shape)
        return state, (out, state)

    chunks = _prepare(jax.tree.map(by_head, tokens), matmul)
    out, final = lax.scan(run_chunk, state, (chunks, initial, is_first))[1]
    return jnp.moveaxis(out, 3, 1).reshape(tokens.v.shape), final


def _prepare(tokens: Terms, matmul: Matmul) -> _Prepared:
    """Join neighbouring blocks of 1, 2, 4, ... tokens until a block is the chunk.

    A decay from one block into the next is a product of two factors, each at most 1. So nothing
    overflows or cancels, as differences of summed logarithms would under strong decay. The
    triangular system is inverted along the way, by block substitution.
    """
    q, k, beta = tokens.q, tokens.k, tokens.beta
    size = k.shape[-2]
    i, j = (jnp.asarray(index[None, None, None], jnp.int32) for index in np.ogrid[:size, :size])
    # A decay that all of a head's channels share can be applied after the matrix product.
    is_per_head = tokens.g.shape[-1] == 1
    qk, kk = (matmul(x, k.mT) for x in (q, k))

    def join(level: Array, carry: tuple[Array, Array, Array, Array]) -> tuple[Array, ...]:
        before, after, scores, inverse = carry
        block = 1 << level
        is_corner = (i > j) & ((i ^ j) >> level == 1)

        def decayed(x: Array, plain: Array) -> Array:
            return plain * before * after.mT if is_per_head else matmul(x * before, (k * after).mT)

        scores = jnp.where(is_corner, decayed(q, qk), scores)
        if beta is not None:
            corner = jnp.where(is_corner, beta * decayed(k, kk), 0)
            inverse -= matmul(matmul(inverse, corner), inverse)
        over_neighbour = before[..., (i.ravel() ^ block) | (block - 1), :]
        is_second = i & block > 0
        before *= jnp.where(is_second, over_neighbour, 1)
        after *= jnp.where(is_second, 1, over_neighbour)
        return before, after, scores, inverse

    decay, eye = jnp.exp(tokens.g), jnp.broadcast_to(i == j, (*tokens.g.shape[:-1], size))
    diagonal = jnp.where(eye, (q * k).sum(-1, keepdims=True), 0)
    before, after, scores, inverse = lax.fori_loop(
        0, size.bit_length() - 1, join, (decay, jnp.ones_like(decay), diagonal, jnp.float32(eye))
    )
    values, erasers = tokens.v, None
    if beta is not None:
        values, erasers = matmul(inverse, beta * values), matmul(inverse, beta * before * k)
    return _Prepared(before * q, after * k, before[..., -1:, :], values, erasers, scores)
