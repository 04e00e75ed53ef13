"""The linear recurrences in plain XLA."""

import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.recurrent.linear import Tokens
from kvjax.pallas.recurrent.linear.phases import run_phases
from kvjax.pallas.recurrent.states import StateBatch, States


def gated_delta(tokens: Tokens, states: States, batch: StateBatch) -> tuple[Array, States]:
    return run_phases(_advance, tokens, states, batch)


ssd = gated_delta


def _advance(
    tokens: Tokens, states: States, sources: Array, targets: Array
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
