"""The order in which a step's tokens advance their states. Back ends supply the two ways to."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.ragged import find_segments
from kvjax.pallas.recurrent.linear import Tokens
from kvjax.pallas.recurrent.states import StateBatch, States

CHUNK_TOKENS = 64
"""A power of two."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Work:
    """What all phases read."""

    tokens: Tokens
    skip: Array | None
    taint: Array
    """See `StateBatch.taint`."""


class Moves(NamedTuple):
    """Each of `B` states goes from one slot to another. With a negative target, none does."""

    tokens: Array
    """[B]: the token that advances it on the way, or -1 for none."""
    sources: Array
    targets: Array


class Chunks(NamedTuple):
    """Runs of tokens, sequence after sequence. Each goes on from the one before it."""

    starts: Array
    """[N]: each one's first token."""
    lens: Array
    """[N], at most `CHUNK_TOKENS`; 0 for padding."""
    sources: Array
    """[N]: for a sequence's first chunk, the slot of its state; otherwise negative."""
    targets: Array
    """[N]: a slot for the state after the chunk, or negative."""
    bounds: Array
    """[B + 1]: each sequence's first chunk, then their total."""


class Advance(Protocol):
    """Fills its tokens' rows of `out`. Without `out`, state `i` has row `i`, zeros if no token."""

    def __call__(
        self, work: Work, moves: Moves, out: Array | None, states: States, /
    ) -> tuple[Array, States]: ...


class RunChunks(Protocol):
    def __call__(
        self, work: Work, chunks: Chunks, out: Array, states: States, /
    ) -> tuple[Array, States]: ...


def run_phases(
    advance: Advance,
    run_chunks: RunChunks,
    tokens: Tokens,
    skip: Array | None,
    states: States,
    batch: StateBatch,
) -> tuple[Array, States]:
    work, is_single = Work(tokens, skip, batch.taint), batch.own_lens == 1
    singles = jnp.where(is_single, batch.starts, -1)
    if batch.is_decode:
        return advance(work, Moves(singles, batch.sources, batch.targets), None, states)

    # First every state reaches its target: by the sequence's token if it has only one, and else
    # unchanged. From then on a sequence touches no slot that another needs.
    is_there = ~is_single & (batch.sources == batch.targets)
    first = Moves(singles, batch.sources, jnp.where(is_there, -1, batch.targets))
    out, states = advance(work, first, jnp.zeros_like(tokens.v), states)
    out, states = run_chunks(work, _cut(batch, len(out)), out, states)
    if not batch.draft_targets.size:
        return out, states

    # Each draft needs a state of its own, so the n-th drafts of all sequences run together.
    slots = jnp.column_stack([batch.targets, batch.draft_targets])
    sources = jnp.take_along_axis(slots, batch.draft_parents + 1, axis=1)

    def run_draft(n: Array, carry: tuple[Array, States]) -> tuple[Array, States]:
        moves = batch.draft_starts + n, sources[:, n], batch.draft_targets[:, n]
        return advance(work, Moves(*jnp.where(n < batch.draft_lens, jnp.stack(moves), -1)), *carry)

    return lax.fori_loop(0, batch.draft_lens.max(), run_draft, (out, states))


def _cut(batch: StateBatch, num_tokens: int) -> Chunks:
    """Chunks start anew with each sequence of several tokens, and after each checkpoint."""
    lens = jnp.where(batch.own_lens == 1, 0, batch.own_lens)
    kept = jnp.where(batch.checkpoint_targets < 0, 0, batch.checkpoint_lens)
    edges = lax.cummax(jnp.column_stack([jnp.zeros_like(lens), kept, lens]), axis=1)
    targets = jnp.column_stack([batch.checkpoint_targets, batch.targets]).ravel()
    num_spans, counts = edges.shape[1] - 1, -(-jnp.diff(edges) // CHUNK_TOKENS)

    most = num_tokens // CHUNK_TOKENS + min(len(lens), num_tokens // 2) * num_spans
    span, number, is_chunk = find_segments(counts.ravel(), max(min(most, num_tokens), 1))
    seq = span // num_spans
    offsets = edges[:, :-1].ravel()[span] + number * CHUNK_TOKENS
    left = jnp.where(is_chunk, edges[:, 1:].ravel()[span] - offsets, 0)
    return Chunks(
        starts=batch.starts[seq] + offsets,
        lens=jnp.minimum(left, CHUNK_TOKENS),
        sources=jnp.where(is_chunk & (offsets == 0), batch.targets[seq], -1),
        targets=jnp.where(is_chunk & (left <= CHUNK_TOKENS), targets[span], -1),
        bounds=jnp.pad(jnp.cumsum(counts.sum(axis=1, dtype=jnp.int32)), (1, 0)),
    )
