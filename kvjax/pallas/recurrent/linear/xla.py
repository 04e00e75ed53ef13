"""The linear recurrences in plain XLA."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.recurrent.linear import Tokens
from kvjax.pallas.recurrent.linear.chunks import run_chunks
from kvjax.pallas.recurrent.linear.phases import run_phases
from kvjax.pallas.recurrent.linear.terms import Terms, advancing
from kvjax.pallas.recurrent.states import StateBatch, States

BYTES_AT_ONCE = 32 << 20
"""The states that advance together. XLA stages them, so this bounds the temporaries."""


def gated_delta(
    tokens: Tokens, skip: Array | None, states: States, batch: StateBatch
) -> tuple[Array, States]:
    # On a GPU the host waits for a loop of unknown length, and a decode step has little padding.
    advance = functools.partial(_advance, skip_padding=not batch.is_decode)
    return run_phases(advancing(advance), run_chunks, tokens, skip, states, batch)


ssd = gated_delta


def _advance(
    tokens: Terms, states: States, sources: Array, targets: Array, *, skip_padding: bool
) -> tuple[Array, States]:
    count = len(targets)
    num_turns = min(count, -(-count * 4 * math.prod(states.shape) // BYTES_AT_ONCE))
    size = -(-count // num_turns)

    def run_some(turn: Array, carry: tuple[Array, States]) -> tuple[Array, States]:
        out, states = carry
        rows = turn * size + jnp.arange(size, dtype=jnp.int32)
        slots = (each.at[rows].get(mode="fill", fill_value=-1) for each in (sources, targets))
        terms = jax.tree.map(lambda x: x.at[rows].get(mode="clip"), tokens)
        some, states = _advance_all(terms, states, *slots)
        return out.at[rows].set(some, mode="drop", unique_indices=True), states

    end = jnp.where(targets >= 0, jnp.arange(1, count + 1), 0).max() if skip_padding else count
    return lax.fori_loop(0, -(-end // size), run_some, (jnp.zeros_like(tokens.v), states))


def _advance_all(
    tokens: Terms, states: States, sources: Array, targets: Array
) -> tuple[Array, States]:
    repeats = tokens.v.shape[1] // tokens.k.shape[1]
    q, k = (jnp.repeat(x, repeats, axis=1)[:, :, None] for x in (tokens.q, tokens.k))
    decayed = states.read(sources) * jnp.exp(tokens.g)[:, :, None]
    u = tokens.v if tokens.beta is None else tokens.beta * (tokens.v - (decayed * k).sum(-1))
    # Taken from the old state, the output shares the pass over it that `u` needs.
    out = (decayed * q).sum(-1) + u * (q * k).sum(-1)
    # XLA would copy the pool if it could put off a read until after the write.
    out, new = lax.optimization_barrier((out, decayed + u[..., None] * k))
    return out, states.write(targets, new)
