"""Writes a reserved step into the smallest bucket that holds it."""

import bisect
import dataclasses

import numpy as np

from kvjax.manager.forward_mode import ForwardMode
from kvjax.manager.inputs import FieldMap, StepFields, StepInputs, field_map
from kvjax.manager.overlap import NO_SOURCE
from kvjax.manager.reservation import Reservation
from kvjax.manager.sequences import ENCODER_READY, SequenceTable
from kvjax.manager.spans import Spans
from kvjax.manager.work import Work
from kvjax.planning.buckets import Bucket, BucketKind
from kvjax.planning.plans import Plan


@dataclasses.dataclass(slots=True)
class Needs:
    """The room that a step takes up."""

    kind: BucketKind
    """The cheapest kind of bucket that can run it."""
    num_tokens: int
    num_entries: int


_SERVED_BY: dict[BucketKind, tuple[BucketKind, ...]] = {
    "shared_decode": ("shared_decode", "decode", "extend", "wide", "tree"),
    "decode": ("decode", "extend", "wide", "tree"),
    "extend": ("extend", "wide", "tree"),
    "wide": ("wide", "tree"),
    "tree": ("tree",),
    "image": ("image",),
}
_MAX_PADDING = 16
"""A step leaves its kind of bucket rather than pad to more than this many times its tokens."""


class BucketIndex:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        by_kind = {kind: [b for b in plan.buckets if b.kind == kind] for kind in _SERVED_BY}
        self._layouts = {kind: list(map(field_map, buckets)) for kind, buckets in by_kind.items()}
        self._sizes = {kind: [b.num_tokens for b in buckets] for kind, buckets in by_kind.items()}
        self.has_shared_decode = bool(by_kind["shared_decode"])

    def choose(self, needs: Needs) -> FieldMap:
        """The first bucket that fits. Token counts bound the sequences, copies and moves."""
        num_tokens = needs.num_tokens
        for kind in _SERVED_BY[needs.kind]:
            for layout in self._layouts[kind][bisect.bisect_left(self._sizes[kind], num_tokens) :]:
                bucket = layout.bucket
                if bucket.num_entries >= needs.num_entries:
                    if bucket.num_copies or bucket.num_tokens <= _MAX_PADDING * num_tokens + 16:
                        return layout
                    break
        raise AssertionError(f"No bucket holds {needs}")

    def choose_common(self, needs: list[Needs]) -> Bucket:
        kind = max((need.kind for need in needs), key=list(_SERVED_BY).index)
        num_tokens = max(need.num_tokens for need in needs)
        return self.choose(Needs(kind, num_tokens, max(need.num_entries for need in needs))).bucket


def pack(
    reservation: Reservation,
    buckets: BucketIndex,
    shared_len: int,
    was_in_previous: np.ndarray | None,
) -> tuple[StepInputs, Needs]:
    """Build a new array each time, since JAX may still be reading the previous step's."""
    table, work = reservation.table, reservation.work
    rows, size = work.members.rows, len(work.starts)
    changes = _table_changes(reservation)
    moves = _slot_moves(table, rows) if table.moves else {}
    kind: BucketKind = "extend"
    if work.span_ends is not None:
        kind = "image"
    elif work.drafts is not None and work.drafts.is_tree:
        kind = "tree"
    elif moves or reservation.copies:
        kind = "wide"
    elif work.num_tokens == size:
        kind = "shared_decode" if shared_len else "decode"
    num_entries = max([spans.total for _, spans in changes], default=0)
    needs = Needs(kind, work.num_tokens, num_entries)
    bucket, at, _, total_size = buckets.choose(needs)

    packed = np.zeros(total_size, np.int32)
    query_lens = work.ends - work.starts
    packed[:4] = size, work.num_tokens, shared_len, _mode(work, query_lens)
    packed[at.rows : at.rows + size] = rows
    packed[at.seq_lens : at.seq_lens + size] = work.ends
    packed[at.query_lens : at.query_lens + size] = query_lens
    packed[at.token_ids : at.token_ids + work.num_tokens] = _token_ids(table, work, was_in_previous)
    if size:
        packed[at.stamp :] = table.log.stamp()
    for g, (starts, spans) in enumerate(changes):
        if spans.total:
            offset = g * bucket.num_seqs
            packed[at.entry_starts + offset : at.entry_starts + offset + size] = starts
            packed[at.entry_counts + offset : at.entry_counts + offset + size] = spans.counts
            offset = at.entries + g * bucket.num_entries
            packed[offset : offset + spans.total] = table.pages[table.tables[g]][spans.index]
    inputs = StepInputs(packed, bucket)
    if work.span_ends is not None:
        packed[at.span_ends : at.span_ends + work.num_tokens] = work.span_ends
    if kind in ("wide", "image") or work.drafts is not None or reservation.states or table.encoders:
        _pack_extras(inputs.unpack(), reservation, moves)
    packed.setflags(write=False)
    return inputs, needs


def repack(inputs: StepInputs, bucket: Bucket) -> np.ndarray:
    """The same step in another bucket that holds it."""
    wider = StepInputs.empty(bucket)
    fields = wider.unpack()
    fields.draft_parents[:] = np.arange(fields.draft_parents.shape[1]) - 1
    for target, source in zip(fields, inputs.unpack(), strict=True):
        common = tuple(map(slice, map(min, target.shape, source.shape)))
        target[common] = source[common]
    return wider.packed


def _mode(work: Work, query_lens: np.ndarray) -> ForwardMode:
    size = len(query_lens)
    if work.drafts is not None:
        return ForwardMode.TARGET_VERIFY
    single = work.starts if work.num_tokens == size else work.starts[query_lens == 1]
    num_decoding = np.count_nonzero(single)
    if num_decoding == size:
        return ForwardMode.DECODE if size else ForwardMode.IDLE
    return ForwardMode.MIXED if num_decoding else ForwardMode.EXTEND


def _table_changes(reservation: Reservation) -> list[tuple[np.ndarray, Spans]]:
    """For each table, the first column that the device lacks, and all that it lacks."""
    table, rows = reservation.table, reservation.work.members.rows
    synced, changes = table.synced[rows], []
    for t in table.tables:
        starts, ends = synced, reservation.columns
        if t in table.sliding:
            starts = np.maximum(synced, table.first[t][rows])
        elif t in table.encoders:
            starts, ends = rows * 0, -(-table.encoder_len[rows] // table.page_size)
            ends[table.encoder_status[rows] == ENCODER_READY] = 0
        changes.append((starts, Spans(rows, starts, ends)))
    return changes


def _token_ids(table: SequenceTable, work: Work, was_in_previous: np.ndarray | None) -> np.ndarray:
    """`was_in_previous` is None if the step has no drafts, and the host knows all its ids."""
    rows, drafts = work.members.rows, work.drafts
    if work.num_tokens == len(rows):
        ids = table.flat_tokens[table.token_cells(rows, work.starts)]
    else:
        ids = table.tokens[Spans(rows, work.starts, work.ends).index]
    if was_in_previous is None:
        return ids
    ids, late = ids.copy(), work.bases > table.known[rows]
    placeholders = np.where(was_in_previous, -1 - table.last_index[rows], NO_SOURCE)
    ends = (work.ends - work.starts).cumsum()
    first_drafts = ends - (work.ends - work.bases)
    ids[first_drafts[late] - 1] = placeholders[late]
    if drafts is not None:
        order = np.arange(drafts.ids.shape[1])
        used = order < drafts.lens[:, None]
        values = np.where(drafts.ids < 0, placeholders[:, None], drafts.ids)
        ids[(first_drafts[:, None] + order)[used]] = values[used]
    return ids


def _slot_moves(table: SequenceTable, rows: np.ndarray) -> dict[int, np.ndarray]:
    """For each paged track, `[2, n]`: source slots, then target slots."""
    movers = [row for row in rows.tolist() if row in table.moves]
    if not movers:
        return {}
    positions = np.concatenate([np.stack(table.moves[row]) for row in movers], axis=1)
    owners = np.repeat(movers, [len(table.moves[row].targets) for row in movers])
    columns, offsets = np.divmod(positions, table.page_size)
    return {t: table.pages[t][owners, columns] * table.page_size + offsets for t in table.paged}


def _pack_extras(
    fields: StepFields, reservation: Reservation, moves: dict[int, np.ndarray]
) -> None:
    table, drafts = reservation.table, reservation.work.drafts
    rows = reservation.work.members.rows
    size = len(rows)
    for t, (seqs, columns, sources) in reservation.copies.items():
        targets = table.pages[t][rows[seqs], columns]
        fields.copies[table.tables.index(t), :, : len(seqs)] = sources, targets
    for t, slots in moves.items():
        fields.moves[table.tables.index(t), :, : slots.shape[1]] = slots
    for s, state in enumerate(reservation.states.values()):
        fields.state_slots[s, :, :size] = state.sources, state.targets
        if drafts is not None:
            fields.draft_slots[s, :size] = state.drafts
    if drafts is not None:
        fields.draft_lens[:size] = drafts.lens
        if fields.draft_parents.size:
            fields.draft_parents[:size] = drafts.parents
    if table.encoders:
        fields.encoder_lens[:size] = table.encoder_len[rows]
        fields.encoder_writes[:size] = reservation.encoder_writes
