"""The two commonest steps of a model with only full attention: a decode, and one prefill.

Each gives exactly what the general path does, in half the operations. Each declines anything
unusual, errors included, before it has changed anything.
"""

import dataclasses
from typing import Any

import numpy as np

from kvjax.manager.forward_mode import ForwardMode
from kvjax.manager.inputs import StepInputs
from kvjax.manager.packing import BucketIndex, Needs
from kvjax.manager.reservation import Reservation
from kvjax.manager.sequences import ONE, Members, Sequence
from kvjax.manager.sharing import Sharing
from kvjax.manager.steps import Step
from kvjax.manager.work import Work, all_ones
from kvjax.prefix.eviction import make_room

_EXTEND, _DECODE = int(ForwardMode.EXTEND), int(ForwardMode.DECODE)


@dataclasses.dataclass(slots=True)
class _Prefill:
    sharing: Sharing
    seq: Sequence
    row: int
    start: int
    end: int
    old_columns: int

    def as_reservation(self) -> Reservation:
        numbers = [self.row, self.start, self.end, self.old_columns]
        rows, starts, ends, old_columns = np.array(numbers, np.intp)[:, None]
        work = Work(Members([self.seq], rows), starts, ends, ends, self.end - self.start, None)
        return Reservation(self.sharing.table, work, old_columns)

    def settle(self, number: int) -> None:
        table, row, end = self.sharing.table, self.row, self.end
        table.overlap.last_step[row] = number
        table.computed[row], table.last_index[row] = end, 0
        table.synced[row] = -(-end // table.page_size)
        if end >= table.publish_at.item(row):
            self.sharing.after_commit(self.seq, [])


@dataclasses.dataclass(slots=True)
class _Decode:
    sharing: Sharing
    members: Members
    starts: np.ndarray
    ends: np.ndarray
    old_columns: np.ndarray
    columns: np.ndarray

    def as_reservation(self) -> Reservation:
        work = Work(self.members, self.starts, self.ends, self.ends, len(self.ends), None)
        return Reservation(self.sharing.table, work, self.old_columns)

    def settle(self, number: int) -> None:
        table, (seqs, rows) = self.sharing.table, self.members
        table.overlap.last_step[rows] = number
        table.computed[rows], table.synced[rows] = self.ends, self.columns
        table.last_index[rows] = table.indices[: len(rows)]
        for i in (self.ends >= table.publish_at[rows]).nonzero()[0].tolist():
            self.sharing.after_commit(seqs[i], [])


class Shortcuts:
    def __init__(self, sharing: Sharing, buckets: BucketIndex) -> None:
        self.plan, self.sharing, self.buckets = buckets.plan, sharing, buckets
        self.table, self.ledger = sharing.table, sharing.table.ledgers[0]
        self._page_size = np.array(self.plan.page_size, np.intp)
        self._max_seqs = min(self.plan.max_running_requests, self.plan.max_step_tokens)

    def prepare(self, seqs: list[Sequence], num_tokens: Any) -> Step | None:
        """For a step without drafts, while no other is open."""
        if self.table.shared_tails or self.table.moves:
            return None
        if len(seqs) == 1:
            is_listed = type(num_tokens) is list and len(num_tokens) == 1
            count = num_tokens[0] if is_listed else num_tokens
            if type(count) is int and 1 < count <= self.plan.max_step_tokens:
                return self._prefill(seqs[0], count)
        if 0 < len(seqs) <= self._max_seqs and all_ones(num_tokens, len(seqs)):
            return self._decode(self.table.members(seqs))
        return None

    def _prefill(self, seq: Sequence, count: int) -> Step | None:
        """With Python integers: an operation on an array of length one costs a microsecond."""
        plan, table, ledger = self.plan, self.table, self.ledger
        if type(seq) is not Sequence or seq._table is not table or (row := seq._row) < 0:
            return None
        known, start, have, synced = table.scalars[3:7, row].tolist()
        end = start + count
        columns = -(-end // plan.page_size)
        if end > known or end > plan.context_len or columns - have > ledger.num_available:
            return None

        make_room(self.sharing.tree, ledger, columns - have)
        pages = table.pages[0]
        pages[row, have:columns] = ledger.take(columns - have)
        table.reserved[row] = columns

        needs = Needs("extend", count, columns - synced)
        bucket, at, _, size = self.buckets.choose(needs)
        packed = np.zeros(size, np.int32)
        cells = packed.data
        cells[0], cells[1], cells[3] = 1, count, _EXTEND
        cells[at.rows], cells[at.seq_lens], cells[at.query_lens] = row, end, count
        if columns > synced:
            cells[at.entry_starts], cells[at.entry_counts] = synced, columns - synced
            packed[at.entries : at.entries + columns - synced] = pages[row, synced:columns]
        packed[at.token_ids : at.token_ids + count] = table.tokens[row, start:end]
        packed[at.stamp :] = table.log.stamp()
        packed.setflags(write=False)
        booking = _Prefill(self.sharing, seq, row, start, end, have)
        return Step(self.buckets, table, StepInputs(packed, bucket), needs, booking)

    def _decode(self, members: Members) -> Step | None:
        """Where the device has every page so far, the new pages are all that it lacks."""
        table, ledger, rows = self.table, self.ledger, members.rows
        size, starts, have = len(rows), table.computed[rows], table.reserved[rows]
        longest = starts.item(starts.argmax()) + 1
        if longest > self.plan.context_len or not starts.item(starts.argmin()):
            return None
        if have.tobytes() != table.synced[rows].tobytes():
            return None
        ends, columns = starts + ONE, starts // self._page_size + ONE
        counts = columns - have
        num_new = len(growing := counts.nonzero()[0])
        if num_new > ledger.num_available:
            return None
        known = table.known[rows]
        may_be_late = known.tobytes() != ends.tobytes()
        if may_be_late and not table.overlap.can_supply(rows[known < ends], starts - known):
            return None

        table.grow(longest + 1)
        shared_len = self.sharing.shared_len(members) if self.buckets.has_shared_decode else 0
        needs = Needs("shared_decode" if shared_len else "decode", size, num_new)
        bucket, at, _, total_size = self.buckets.choose(needs)
        packed = np.zeros(total_size, np.int32)
        if num_new:
            make_room(self.sharing.tree, ledger, num_new)
            table.pages[0][rows[growing], have[growing]] = pages = ledger.take(num_new)
            table.reserved[rows] = columns
            packed[at.entry_starts : at.entry_starts + size] = have
            packed[at.entry_counts : at.entry_counts + size] = counts
            packed[at.entries : at.entries + num_new] = pages
        ids = table.flat_tokens[table.token_cells(rows, starts)]
        if may_be_late:
            ids = np.where(known < ends, -1 - table.last_index[rows], ids)
        cells = packed.data
        cells[0], cells[1], cells[2], cells[3] = size, size, shared_len, _DECODE
        packed[at.rows : at.rows + size] = rows
        packed[at.seq_lens : at.seq_lens + size] = ends
        packed[at.query_lens : at.query_lens + size] = ONE
        packed[at.token_ids : at.token_ids + size] = ids
        packed[at.stamp :] = table.log.stamp()
        packed.setflags(write=False)
        booking = _Decode(self.sharing, members, starts, ends, have, columns)
        return Step(self.buckets, table, StepInputs(packed, bucket), needs, booking)
