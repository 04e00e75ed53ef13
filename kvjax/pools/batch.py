"""A step's metadata on the device: which token belongs to which sequence, and where it goes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.manager.inputs import StepFields, StepInputs
from kvjax.pallas.checks import as_indices
from kvjax.pallas.pytrees import pytree
from kvjax.pallas.ragged import find_segments
from kvjax.planning.buckets import Bucket
from kvjax.planning.limits import check_int
from kvjax.pools.checks import STATIC, check_type
from kvjax.pools.sharding import PER_REPLICA, Placement, run_sharded

pytree(StepInputs, data_fields=["packed"], meta_fields=["bucket"])


@pytree
@dataclasses.dataclass(frozen=True)
class Batch:
    """What `KVCache.begin` knows about a step of `T` tokens and `B` sequences, padding included.

    Tokens are packed sequence after sequence, and padding comes last. With data-parallel
    attention every array is the replicas' arrays one after another.
    """

    token_ids: jax.Array
    """[T]; negative where the id was not known on the host: see `fill_token_ids`."""
    positions: jax.Array
    """[T], for rotary embeddings; a draft in a tree is placed by its depth. 0 for padding."""
    seq_indices: jax.Array
    """[T]: each token's sequence; -1 for padding."""
    seq_lens: jax.Array
    """[B], this step's tokens included; 0 for padding."""
    query_start_loc: jax.Array
    """[B + 1]: where each sequence's tokens start."""
    rows: jax.Array
    """[B]: each sequence's row of the request tables."""
    slots: tuple[jax.Array | None, ...]
    """[T] by group: where each token is stored; -1 for padding. None for states and encoders."""
    state_slots: tuple[jax.Array | None, ...]
    """[B, 2] by group: the state to read and the state to write. None for other groups."""
    checkpoint_lens: jax.Array
    """[B, C]: after how many of its tokens here a sequence's state is also stored; 0 for unused."""
    checkpoint_slots: tuple[jax.Array | None, ...]
    """[B, C] by group: where those states go. None for other groups."""
    draft_slots: tuple[jax.Array | None, ...]
    """[B, D] by group: where the state after each draft goes. None for other groups."""
    draft_lens: jax.Array
    """[B]: how many of each sequence's last tokens are drafts."""
    draft_parents: jax.Array | None
    """[B, D] in a tree bucket: the earlier draft that each follows, or -1 for none."""
    tree_mask: jax.Array | None
    """[T, D] in a tree bucket: which of its sequence's last `D` tokens each token may see."""
    encoder_lens: jax.Array | None
    """[B] if the model has an encoder."""
    encoder_writes: jax.Array | None
    """[B] likewise: whether this step must store the sequence's encoder keys and values."""
    span_ends: jax.Array | None
    """[T] in an image bucket: where in its sequence each token's image ends; otherwise 0."""
    shared: jax.Array | None
    """[B, 2] in a bucket that shares prefixes: the length of each sequence's, and a number for the
    group that has it."""
    steps_left: jax.Array | None
    """[B] in a loop: how many more steps each sequence may run, this one included."""
    sampled: jax.Array | None
    """[B, bucket.num_steps] in a loop: the ids that `advance` has been given so far, then -1."""
    counts: jax.Array
    stamp: jax.Array
    in_step: jax.Array
    """[1]: whether `begin` found the cache in step with its manager."""
    bucket: Bucket = dataclasses.field(metadata=STATIC)
    placement: Placement | None = dataclasses.field(default=None, metadata=STATIC)

    @property
    def num_seqs(self) -> jax.Array:
        """How many sequences are not padding; one number for each replica if there are several."""
        return self.counts[0] if self._num_replicas == 1 else self.counts.reshape(-1, 3)[:, 0]

    @property
    def running(self) -> jax.Array:
        """[B]: which sequences are neither padding nor, in a loop, at their end."""
        return self.seq_lens > 0

    @property
    def query_lens(self) -> jax.Array:
        """[B]: each sequence's tokens in this step."""
        return jnp.diff(self.query_start_loc.reshape(self._num_replicas, -1)).reshape(-1)

    @property
    def last_token_indices(self) -> jax.Array:
        """[B]: the rows of the hidden states from which to sample."""
        ends = self.query_start_loc.reshape(self._num_replicas, -1)[:, 1:]
        first = jnp.arange(self._num_replicas, dtype=jnp.int32)[:, None] * self.bucket.num_tokens
        return (jnp.maximum(ends - 1, 0) + first).reshape(-1)

    @property
    def _num_replicas(self) -> int:
        return self.token_ids.shape[0] // self.bucket.num_tokens


def compute_position(
    extend_prefix_lens: ArrayLike, extend_seq_lens: ArrayLike, extend_seq_lens_sum: int
) -> tuple[jax.Array, jax.Array]:
    """The positions of an extend step's tokens, and where each sequence's tokens start.

    `extend_seq_lens_sum` is static. It may exceed the true sum; the padding has position 0.
    """
    prefix_lens = as_indices("extend_prefix_lens", extend_prefix_lens, (None,), low=0)
    lens = as_indices("extend_seq_lens", extend_seq_lens, prefix_lens.shape, low=0)
    least = int(lens.sum()) if isinstance(lens, np.ndarray) else 0
    num_tokens = check_int("extend_seq_lens_sum", extend_seq_lens_sum, least)
    if not len(lens):
        return jnp.zeros(num_tokens, jnp.int32), jnp.asarray(lens)
    with jax.named_scope("kvjax.compute_position"):
        seq, offset, real = find_segments(lens, num_tokens)
        return jnp.where(real, jnp.asarray(prefix_lens)[seq] + offset, 0), jnp.cumsum(lens) - lens


def draft_ancestry(
    fields: StepFields, seq: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """For a step with trees of drafts: the positions by depth, and `Batch.tree_mask`."""
    parents = fields.draft_parents
    width = parents.shape[1]
    columns = jnp.arange(width, dtype=jnp.int32)[None]
    sees = (parents[..., None] == columns[None]) | jnp.eye(width, dtype=bool)[None]
    for _ in range((width - 1).bit_length()):  # Each round doubles the generations covered.
        sees = (sees[:, :, :, None] & sees[:, None]).any(axis=2)
    num_drafts = fields.draft_lens[seq]
    first_draft = fields.seq_lens[seq] - num_drafts
    draft = positions - first_draft
    is_draft = (draft >= 0) & (seq >= 0)
    ancestors = sees[seq, jnp.clip(draft, 0, width - 1)]
    depth = ancestors.sum(axis=1, dtype=jnp.int32) - 1
    # The mask ends with the sequence, so with fewer than `width` drafts it starts before them.
    column_draft = columns - (width - num_drafts)[:, None]
    mask = jnp.take_along_axis(ancestors, jnp.maximum(column_draft, 0), axis=1)
    mask |= (column_draft < 0) | ~is_draft[:, None]
    return jnp.where(is_draft, first_draft + depth, positions), mask


def fill_token_ids(batch: Batch, sampled: ArrayLike, drafts: ArrayLike | None = None) -> jax.Array:
    """The step's token ids `[T]`, completed with those that are still on the device.

    Args:
        sampled: `[B_prev]`, the token sampled for each sequence of the previous step.
        drafts: `[B_prev, D]`, the drafts proposed after it, if this step verifies any.

    An id that the arguments cannot supply stays negative.
    """
    check_type("batch", batch, Batch, "cache.begin")
    ids = as_indices("sampled", sampled, (None,))
    if not len(ids):
        raise InvalidArgumentError("sampled is empty; before the first step, pass a zero.")
    drafts = None if drafts is None else as_indices("drafts", drafts, (len(ids), None))
    with jax.named_scope("kvjax.fill_token_ids"):
        return run_sharded(_fill, batch.placement, (batch, ids, drafts), PER_REPLICA, PER_REPLICA)


def _fill(batch: Batch, sampled: jax.Array, drafts: jax.Array | None) -> jax.Array:
    known = jnp.column_stack([sampled] if drafts is None else [sampled, drafts])
    ids, seq = batch.token_ids, batch.seq_indices
    first_draft = batch.query_start_loc[1:] - batch.draft_lens
    column = jnp.maximum(jnp.arange(len(ids), dtype=jnp.int32) - first_draft[seq] + 1, 0)
    found = known.at[jnp.maximum(-1 - ids, 0), column].get(mode="fill", fill_value=-1)
    return jnp.where(ids < 0, found, ids)
