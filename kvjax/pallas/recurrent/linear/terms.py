"""Tokens as XLA and the TPU compute with them: picked out of a step, and in float32."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.recurrent.linear import NORM_EPS
from kvjax.pallas.recurrent.linear.phases import Advance, Moves, Work
from kvjax.pallas.recurrent.states import States, keep_rows


class Terms(NamedTuple):
    """As in `Tokens`, normalised and scaled. A token of zeros leaves a state as it is."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array | None
    """None without the delta rule, where `v` has been multiplied by it."""


def take(work: Work, indices: Array) -> Terms:
    """The tokens at `indices`, of any shape. A negative one gives zeros."""

    def pick(x: Array) -> Array:
        return keep_rows(indices >= 0, x.at[indices].get(mode="clip")).astype(jnp.float32)

    tokens = jax.tree.map(pick, work.tokens)
    q, k, beta = tokens.q, tokens.k, tokens.beta + work.taint[0]
    if tokens.normalize:
        q, k = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + NORM_EPS) for x in (q, k))
    if tokens.is_delta:
        return Terms(q * tokens.scale, k, tokens.v, tokens.g, beta)
    return Terms(q * tokens.scale, k, beta * tokens.v, tokens.g, None)


def place(work: Work, out: Array | None, indices: Array, rows: Array) -> Array:
    """Finish the outputs of the tokens at `indices`, and put them in `out`: see `Advance`."""
    v = work.tokens.v
    if work.skip is not None:
        skip = jnp.expand_dims(work.skip, (*range(indices.ndim), -1)).astype(jnp.float32)
        rows += skip * v.at[indices].get(mode="clip").astype(jnp.float32)
    if out is None:
        return keep_rows(indices >= 0, rows).astype(v.dtype)
    return out.at[jnp.where(indices < 0, len(v), indices)].set(rows.astype(v.dtype), mode="drop")


def advancing(step: Callable[[Terms, States, Array, Array], tuple[Array, States]]) -> Advance:
    """An `Advance` from `step(terms, states, sources, targets)`, which gives a row for each."""

    def advance(
        work: Work, moves: Moves, out: Array | None, states: States
    ) -> tuple[Array, States]:
        rows, states = step(take(work, moves.tokens), states, moves.sources, moves.targets)
        return place(work, out, moves.tokens, rows), states

    return advance
