"""The few shapes that a step can have, so that a jitted step compiles once for each."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

BucketKind = Literal[
    "decode", "shared_decode", "extend", "wide", "tree", "image", "loop", "shared_loop"
]
_DECODING = ("decode", "shared_decode", "loop", "shared_loop")

MIN_SHARED_SEQS = 8
"""Below this many sequences, reading a shared prefix once saves less than merging costs."""
USUAL_STEP_TOKENS = 16_384
"""Larger steps gain no speed, and their activations can exceed the memory that is left."""
MAX_CHECKPOINTS = 4
"""How many states a step can store from the middle of one sequence's tokens."""


def record_size(platform: str) -> int:
    """The int32 entries of a cache's record of its steps. A TPU pads an array to 128."""
    return 128 if platform.startswith("tpu") else 4


@dataclasses.dataclass(frozen=True)
class Bucket:
    """The static shape of a step.

    Kinds:
        decode: one token for each sequence.
        shared_decode: the same, where groups of sequences start with the same long run of pages.
        extend: any mix of prefill, decode and chains of drafts.
        wide: an extend step that also copies pages, or has unusually many table changes.
        tree: a wide step that verifies trees of drafts.
        image: a wide or tree step with an image, in which tokens attend both ways.
        loop, shared_loop: several decode steps in one call. They may copy pages first.
    """

    kind: BucketKind
    num_tokens: int
    num_seqs: int
    num_entries: int
    """Room for changed request-table entries, per table."""
    num_copies: int = 0
    """Room for page copies, per table."""
    num_moves: int = 0
    """Room for slot moves, per table."""
    num_steps: int = dataclasses.field(default=1, repr=False)
    """The most steps of a loop."""
    num_tables: int = dataclasses.field(default=1, repr=False)
    num_states: int = dataclasses.field(default=0, repr=False)
    num_drafts: int = dataclasses.field(default=0, repr=False)
    has_encoder: bool = dataclasses.field(default=False, repr=False)
    owner: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    """The plan's sizes, so that a cache can refuse a step that was prepared for another."""
    num_checkpoints: int = dataclasses.field(default=0, repr=False)
    """Room for states from the middle of each sequence's tokens."""
    state_span: int = dataclasses.field(default=0, repr=False)
    """The most pages of KV that a state spans; 0 if states have arrays of their own."""

    def __hash__(self) -> int:
        # A bucket is hashed for every call of a jitted step, and to find a step's fields.
        return hash((self.kind, self.num_tokens, self.num_entries))

    @property
    def is_decode(self) -> bool:
        return self.kind in _DECODING

    @property
    def shares_prefixes(self) -> bool:
        return self.kind in ("shared_decode", "shared_loop")

    @property
    def has_trees(self) -> bool:
        return self.kind in ("tree", "image") and self.num_drafts > 1

    @property
    def max_query_len(self) -> int:
        return 1 if self.is_decode else self.num_tokens


@dataclasses.dataclass(frozen=True)
class StepLimits:
    """What a plan allows in one step."""

    page_size: int
    max_tokens: int
    max_seqs: int
    num_columns: int
    num_tables: int
    num_states: int
    num_draft_tokens: int
    has_encoder: bool
    shared_prefix: bool
    max_decode_steps: int = 1
    allows_trees: bool = True
    has_images: bool = False
    state_span: int = 0
    checkpoints_in_step: bool = False
    owner: tuple[int, ...] = ()


def list_buckets(limits: StepLimits) -> tuple[Bucket, ...]:
    """List buckets so that the first that fits a step is the cheapest, and one always fits."""
    max_seqs = min(limits.max_seqs, limits.max_tokens)
    decode_sizes = [1, *_ladder(4, max_seqs, 2)] if max_seqs > 1 else [1]
    buckets = [_bucket(limits, "decode", size, size) for size in decode_sizes]
    sharing = [size for size in decode_sizes if size >= MIN_SHARED_SEQS and limits.shared_prefix]
    buckets += [_bucket(limits, "shared_decode", size, size) for size in sharing]
    shapes = _shapes(limits, _ladder(16, limits.max_tokens, 2))
    buckets += [_bucket(limits, "extend", *shape) for shape in shapes]
    buckets += _wide_buckets(limits, "wide", _ladder(32, limits.max_tokens, 8))
    if limits.num_draft_tokens > 1 and limits.allows_trees:
        verify = min(limits.max_tokens, max_seqs * (limits.num_draft_tokens + 1))
        sizes = sorted({*_ladder(16, verify, 2), *_ladder(verify, limits.max_tokens, 8)})
        buckets += _wide_buckets(limits, "tree", sizes)
    if limits.has_images:
        buckets += _wide_buckets(limits, "image", _ladder(256, limits.max_tokens, 2))
    if limits.max_decode_steps > 1:
        buckets += _wide_buckets(limits, "loop", decode_sizes)
        buckets += _wide_buckets(limits, "shared_loop", sharing)
    return tuple(buckets)


def usual_buckets(buckets: tuple[Bucket, ...]) -> tuple[Bucket, ...]:
    """Those that decode steps, and other steps of up to `USUAL_STEP_TOKENS`, can take."""
    ends: dict[BucketKind, int] = {}
    for bucket in buckets:
        if bucket.num_tokens >= USUAL_STEP_TOKENS and not bucket.is_decode:
            ends.setdefault(bucket.kind, bucket.num_tokens)
    return tuple(b for b in buckets if b.num_tokens <= ends.get(b.kind, b.num_tokens))


def _ladder(first: int, last: int, factor: int) -> list[int]:
    sizes = []
    while first < last:
        sizes.append(first)
        first *= factor
    return [*sizes, last]


def _shapes(limits: StepLimits, sizes: list[int]) -> Iterator[tuple[int, int]]:
    """The tokens and sequences of buckets in which a sequence may have many tokens."""
    for num_tokens in sizes:
        most = min(num_tokens, limits.max_seqs)
        # A padding sequence costs a whole state in each recurrent layer, and otherwise nothing.
        for num_seqs in _ladder(8, most, 8) if limits.num_states else [most]:
            yield num_tokens, num_seqs


def _bucket(limits: StepLimits, kind: BucketKind, num_tokens: int, num_seqs: int) -> Bucket:
    is_decode, num_steps = kind in _DECODING, limits.max_decode_steps if "loop" in kind else 1
    # A sequence's first step also uploads the pages of its cached prefix.
    prefix_entries = 1024 if is_decode else max(limits.num_columns, 8192)
    num_entries = prefix_entries + num_tokens * num_steps // limits.page_size + num_seqs
    bucket = Bucket(
        kind,
        num_tokens,
        num_seqs,
        num_entries=min(num_entries, num_seqs * limits.num_columns),
        num_steps=num_steps,
        num_tables=limits.num_tables,
        num_states=limits.num_states,
        num_drafts=0 if is_decode else limits.num_draft_tokens,
        has_encoder=limits.has_encoder,
        owner=limits.owner,
        num_checkpoints=MAX_CHECKPOINTS if limits.checkpoints_in_step and not is_decode else 0,
        state_span=limits.state_span,
    )
    if kind in ("decode", "shared_decode", "extend"):
        return bucket
    # Only a tree's accepted path moves, and its sources and targets can span several shared pages.
    max_moved = max(limits.num_draft_tokens - 1, 0)
    pages_per_seq = -(-max_moved // limits.page_size) + 1
    return dataclasses.replace(
        bucket, num_copies=num_seqs * pages_per_seq, num_moves=num_seqs * max_moved
    )


def _wide_buckets(limits: StepLimits, kind: BucketKind, sizes: list[int]) -> Iterator[Bucket]:
    for shape in zip(sizes, sizes, strict=True) if kind in _DECODING else _shapes(limits, sizes):
        bucket = _bucket(limits, kind, *shape)
        most = bucket.num_seqs * limits.num_columns
        for num_entries in _ladder(8 * bucket.num_entries, most, 32):
            yield dataclasses.replace(bucket, num_entries=num_entries)
