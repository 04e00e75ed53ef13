"""The order in which a step's tokens advance their states. Back ends supply the one-token step."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.recurrent.linear import Tokens
from kvjax.pallas.recurrent.linear.chunks import run_chunks
from kvjax.pallas.recurrent.states import StateBatch, States

Advance = Callable[[Tokens, States, Array, Array], tuple[Array, States]]
"""`(tokens, states, sources, targets)`: token `i` takes a state from one slot to another.

It is skipped if its target is negative, and its output may then be anything.
"""


def run_phases(
    advance: Advance, tokens: Tokens, states: States, batch: StateBatch
) -> tuple[Array, States]:
    if batch.is_decode:
        return advance(tokens, states, batch.sources, batch.targets)

    def place(out: Array, indices: Array, is_real: Array, rows: Array) -> Array:
        return out.at[jnp.where(is_real, indices, len(out))].set(rows, mode="drop")

    # First every state reaches its target: by the sequence's token if it has only one, and else
    # unchanged. From then on a sequence touches no slot that another needs.
    is_single = batch.own_lens == 1
    first = tokens.take(batch.starts, is_single)
    is_there = ~is_single & (batch.sources == batch.targets)
    rows, states = advance(first, states, batch.sources, jnp.where(is_there, -1, batch.targets))
    out = place(jnp.zeros_like(tokens.v), batch.starts, is_single, rows)

    lens = jnp.where(is_single, 0, batch.own_lens)
    out, states = run_chunks(tokens, states, batch.starts, lens, batch.targets, out)
    if not batch.draft_targets.size:
        return out, states

    # Each draft needs a state of its own, so the n-th drafts of all sequences run together.
    slots = jnp.column_stack([batch.targets, batch.draft_targets])
    sources = jnp.take_along_axis(slots, batch.draft_parents + 1, axis=1)

    def run_draft(n: Array, carry: tuple[Array, States]) -> tuple[Array, States]:
        out, states = carry
        indices, is_real = batch.draft_starts + n, n < batch.draft_lens
        targets = jnp.where(is_real, batch.draft_targets[:, n], -1)
        rows, states = advance(tokens.take(indices, is_real), states, sources[:, n], targets)
        return place(out, indices, is_real, rows), states

    return lax.fori_loop(0, batch.draft_lens.max(), run_draft, (out, states))
