"""Finds the smallest of a plan's buckets that holds a step."""

import bisect

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.manager.inputs import FieldMap, StepInputs, field_map
from kvjax.planning.buckets import Bucket, BucketKind
from kvjax.planning.plans import Plan

Needs = tuple[BucketKind, int, int, int]
"""The room that a step takes up: the cheapest kind of bucket, its tokens, sequences and entries."""

_SERVED_BY: dict[BucketKind, tuple[BucketKind, ...]] = {
    "shared_decode": ("shared_decode", "decode", "extend", "wide", "tree"),
    "decode": ("decode", "extend", "wide", "tree"),
    "extend": ("extend", "wide", "tree"),
    "wide": ("wide", "tree"),
    "tree": ("tree",),
    "image": ("image",),
    "shared_loop": ("shared_loop", "loop"),
    "loop": ("loop",),
}
_MAX_PADDING = 16
"""A step leaves its kind of bucket rather than pad to more than this many times its tokens."""


class BucketIndex:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        by_kind = {kind: [b for b in plan.all_buckets if b.kind == kind] for kind in _SERVED_BY}
        self._layouts = {kind: list(map(field_map, buckets)) for kind, buckets in by_kind.items()}
        self._sizes = {kind: [b.num_tokens for b in buckets] for kind, buckets in by_kind.items()}
        self.has_shared_decode = bool(by_kind["shared_decode"])

    def choose(self, needs: Needs) -> FieldMap:
        """The first bucket that fits. Sequence counts bound the copies and moves."""
        least_kind, num_tokens, num_seqs, num_entries = needs
        for kind in _SERVED_BY[least_kind]:
            for layout in self._layouts[kind][bisect.bisect_left(self._sizes[kind], num_tokens) :]:
                bucket = layout.bucket
                if bucket.num_entries >= num_entries and bucket.num_seqs >= num_seqs:
                    if bucket.num_copies or bucket.num_tokens <= _MAX_PADDING * num_tokens + 16:
                        return layout
                    break
        raise AssertionError(f"No bucket holds {needs}")

    def choose_common(self, needs: list[Needs]) -> Bucket:
        kinds, tokens, seqs, entries = zip(*needs, strict=True)
        if len({kind.endswith("loop") for kind in kinds}) > 1:
            raise InvalidArgumentError(
                "If one replica runs a loop, all must. An idle one takes prepare_loop([], [])."
            )
        kind = max(kinds, key=list(_SERVED_BY).index)
        return self.choose((kind, max(tokens), max(seqs), max(entries))).bucket


def repack(inputs: StepInputs, bucket: Bucket) -> np.ndarray:
    """The same step in another bucket that holds it."""
    wider = StepInputs.empty(bucket)
    fields = wider.unpack()
    fields.draft_parents[:] = np.arange(fields.draft_parents.shape[1]) - 1
    for target, source in zip(fields, inputs.unpack(), strict=True):
        common = tuple(map(slice, map(min, target.shape, source.shape)))
        target[common] = source[common]
    return wider.packed
