"""What a step uploads: one packed int32 array, and the map of its fields."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.manager.order import Stamp
from kvjax.planning.buckets import Bucket
from kvjax.planning.limits import check_int


class StepFields(NamedTuple):
    """The fields of a packed step. Unused room is zero.

    `T` tokens, `B` sequences, `G` tables (the groups other than state groups, in plan order),
    `S` state groups, `D` drafts, `C` checkpoints. A field that the bucket does not need is empty.
    """

    counts: Any
    """[3]: sequences, tokens, the `ForwardMode`."""
    rows: Any
    """[B]: each sequence's row of the request tables."""
    seq_lens: Any
    """[B]: lengths with this step's tokens and drafts."""
    query_lens: Any
    """[B]: this step's tokens and drafts."""
    token_ids: Any
    """[T]: an id that has not arrived yet is `-1 - i`, where `i` is the sequence's index in the
    previous step."""
    entry_starts: Any
    """[G, B]: the first table column that changes."""
    entry_counts: Any
    """[G, B]: how many columns change."""
    entries: Any
    """[G, num_entries]: the changed columns' pages, sequence after sequence."""
    copies: Any
    """[G, 2, num_copies]: source pages, then target pages. Done before the moves."""
    moves: Any
    """[G, 2, num_moves]: source slots, then target slots. Reads come before writes, which is
    the same as doing them in order."""
    state_slots: Any
    """[S, 2, B]: the slot to read (0 for a fresh, all-zero state), then the slot to write."""
    slot_pages: Any
    """[S, slots, 1 + state_span] if states span pages: a slot whose pages the device lacks, then
    those pages. There is room for every slot that the step reads or writes."""
    checkpoint_lens: Any
    """[B, C]: after how many of its tokens in this step a sequence's state is also stored."""
    checkpoint_slots: Any
    """[S, B, C]: where those states go."""
    draft_lens: Any
    """[B] if D: how many of each sequence's last tokens are drafts."""
    draft_slots: Any
    """[S, B, D]: where the state after each draft goes."""
    draft_parents: Any
    """[B, D] in a tree bucket: each draft's parent among the drafts, or -1 for the last token
    that is no draft. A parent comes before its children."""
    encoder_lens: Any
    """[B] if the model has an encoder: its output's length."""
    encoder_writes: Any
    """[B] likewise: 1 where this step must store the encoder's keys and values."""
    span_ends: Any
    """[T] in an image bucket: where in its sequence each token's image ends; otherwise 0."""
    shared: Any
    """[2, B] in a bucket that shares prefixes: each sequence's `RaggedBatch.shared_len`, then its
    `shared_group`."""
    num_steps: Any
    """[B] in a loop: the steps that are reserved for each sequence."""
    stamp: Any
    """[5]: the step's `order.Stamp`."""

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """On the host: each token's sequence, and its place in that sequence's pages."""
        return spread(self.seq_lens, self.query_lens)

    def positions(self) -> np.ndarray:
        """On the host: each token's position. A draft in a tree lies one past its parent."""
        (owners, places), parents = self.places(), self.draft_parents
        if not parents.size:
            return places
        depths = np.zeros((len(parents), parents.shape[1] + 1), np.int32)
        for draft, parent in enumerate(parents.T):
            depths[:, draft + 1] = depths[np.arange(len(parents)), parent + 1] + 1
        number = np.maximum(places - (self.seq_lens - self.draft_lens)[owners] + 1, 0)
        return places - number + depths[owners, number]


def spread(ends: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sequence and the index in it of each sequence's `counts` tokens before its end."""
    owners = np.arange(len(counts)).repeat(counts)
    firsts = ends - counts.cumsum(dtype=np.int32)
    return owners, np.arange(len(owners), dtype=np.int32) + firsts[owners]


@dataclasses.dataclass(frozen=True, eq=False)
class StepInputs:
    """A step's changes, for `KVCache.begin`. It is a pytree with one leaf; pass it to `jit`."""

    packed: Any
    bucket: Bucket

    @classmethod
    def empty(cls, bucket: Bucket, *, dp: int = 1) -> "StepInputs":
        """A step without sequences, for `dp` replicas. It changes nothing, so warm up with it."""
        if not isinstance(bucket, Bucket):
            raise InvalidArgumentError(f"Expected one of plan.buckets, not {bucket!r}.")
        replicas = (dp,) if check_int("dp", dp, 1) > 1 else ()
        return cls(np.zeros((*replicas, field_map(bucket).size), np.int32), bucket)

    def field(self, name: str) -> Any:
        """One of the `StepFields`, cut from `packed`, which may be a NumPy array or traced."""
        return _cut(self.packed, field_map(self.bucket), name)

    def unpack(self) -> StepFields:
        layout = field_map(self.bucket)
        return StepFields(*(_cut(self.packed, layout, name) for name in StepFields._fields))


class FieldMap(NamedTuple):
    bucket: Bucket
    starts: StepFields
    shapes: StepFields
    size: int


@functools.lru_cache(maxsize=1024)
def field_map(bucket: Bucket) -> FieldMap:
    seqs, tables, drafts = bucket.num_seqs, bucket.num_tables, bucket.num_drafts
    num_slots = seqs * (2 + drafts + bucket.num_checkpoints) if bucket.state_span else 0
    shapes = StepFields(
        counts=(3,),
        rows=(seqs,),
        seq_lens=(seqs,),
        query_lens=(seqs,),
        token_ids=(bucket.num_tokens,),
        entry_starts=(tables, seqs),
        entry_counts=(tables, seqs),
        entries=(tables, bucket.num_entries),
        copies=(tables, 2, bucket.num_copies),
        moves=(tables, 2, bucket.num_moves),
        state_slots=(bucket.num_states, 2, seqs),
        slot_pages=(bucket.num_states, num_slots, 1 + bucket.state_span),
        checkpoint_lens=(seqs, bucket.num_checkpoints),
        checkpoint_slots=(bucket.num_states, seqs, bucket.num_checkpoints),
        draft_lens=(seqs if drafts else 0,),
        draft_slots=(bucket.num_states, seqs, drafts),
        draft_parents=(seqs, drafts if bucket.has_trees else 0),
        encoder_lens=(seqs if bucket.has_encoder else 0,),
        encoder_writes=(seqs if bucket.has_encoder else 0,),
        span_ends=(bucket.num_tokens if bucket.kind == "image" else 0,),
        shared=(2, seqs if bucket.shares_prefixes else 0),
        num_steps=(seqs if bucket.num_steps > 1 else 0,),
        stamp=(len(Stamp._fields),),
    )
    ends = np.cumsum([math.prod(shape) for shape in shapes]).tolist()
    return FieldMap(bucket, StepFields(0, *ends[:-1]), shapes, ends[-1])


def _cut(packed: Any, layout: FieldMap, name: str) -> Any:
    start, shape = getattr(layout.starts, name), getattr(layout.shapes, name)
    return packed[start : start + math.prod(shape)].reshape(shape)
