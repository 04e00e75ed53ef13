"""The convolution as gathers: every input has a predecessor, in the step or in a state."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.ragged import find_segments
from kvjax.pallas.recurrent.conv import Taps
from kvjax.pallas.recurrent.states import StateBatch, States, keep_rows


def causal_conv(x: Array, taps: Taps, states: States, batch: StateBatch) -> tuple[Array, States]:
    dtype, weight, x = x.dtype, taps.weight.astype(jnp.float32), x.astype(jnp.float32)
    num_kept, num_drafts = weight.shape[1] - 1, batch.draft_targets.shape[1]

    def turn(windows: Array) -> Array:
        return windows.swapaxes(1, 2) if taps.channels_first else windows

    inputs = jnp.concatenate([x, lax.collapse(turn(states.read(batch.sources)), 0, 2)])
    predecessors = _predecessors(batch, len(x), num_kept)
    # For each tap, the row of `inputs` that it multiplies for each token.
    rows = [jnp.arange(len(x), dtype=jnp.int32)]
    for _ in range(num_kept):
        rows.insert(0, predecessors[rows[0]])
    y = x * weight[None, :, -1] + batch.taint[0]
    for tap in range(num_kept):
        y += inputs[rows[tap]] * weight[None, :, tap]
    y = y if taps.bias is None else y + taps.bias[None].astype(jnp.float32)
    y = keep_rows(rows[-1] < batch.query_start_loc[-1], jax.nn.silu(y) if taps.silu else y)

    # A state follows each checkpoint, each sequence's own last token, and each of its drafts.
    ends = batch.draft_starts[:, None] + jnp.arange(num_drafts + 1, dtype=jnp.int32)[None]
    last = jnp.hstack([batch.starts[:, None] + batch.checkpoint_lens, ends]) - 1
    targets = jnp.column_stack([batch.checkpoint_targets, batch.targets, batch.draft_targets])
    windows = turn(inputs[jnp.stack(rows[1:], axis=1)[last.ravel()]])
    # XLA would copy the pool if it could put off a read until after the write.
    y, windows = lax.optimization_barrier((y.astype(dtype), windows))
    return y, states.write(targets.ravel(), windows)


def _predecessors(batch: StateBatch, num_tokens: int, num_kept: int) -> Array:
    """For the tokens and then the rows of each sequence's state, the index of the one before."""
    before = jnp.arange(-1, num_tokens + len(batch.sources) * num_kept - 1, dtype=jnp.int32)
    seq, offset, _ = find_segments(jnp.diff(batch.query_start_loc), num_tokens)
    of_tokens = jnp.where(offset == 0, num_tokens + (seq + 1) * num_kept - 1, before[:num_tokens])
    if batch.draft_parents.size:
        draft = offset - batch.own_lens[seq]
        parent = batch.draft_starts[seq] + batch.draft_parents[seq, jnp.maximum(draft, 0)]
        of_tokens = jnp.where(draft >= 0, parent, of_tokens)
    return jnp.concatenate([of_tokens, before[num_tokens:]])
