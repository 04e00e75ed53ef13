"""The pages that a prepared step takes: all of them or none, and all returnable."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kvjax.allocators.ledger import PageLedger
from kvjax.errors import InvalidArgumentError, OutOfPagesError
from kvjax.manager.sequences import ENCODER_ABSENT, ENCODER_HELD, SequenceTable
from kvjax.manager.spans import Spans
from kvjax.manager.work import Work
from kvjax.planning.plans import Plan
from kvjax.prefix.eviction import make_room
from kvjax.prefix.radix import RadixTree


class Copies(NamedTuple):
    """Shared pages that sequences replace with their own before they write."""

    seqs: np.ndarray
    """Indices into the step's sequences."""
    columns: np.ndarray
    sources: np.ndarray


class StateSlots(NamedTuple):
    """A step reads each sequence's state from one slot and writes it to another, or the same."""

    sources: np.ndarray  # [B]; 0 for a fresh state
    targets: np.ndarray  # [B]
    drafts: np.ndarray  # [B, D]; 0 where there is no draft


class Reservation:
    """A step's pages.

    New pages go straight into the sequences' rows. The reservation itself holds only the sources
    of its copies and the state slots that it will write, and only for its `live` sequences.
    """

    def __init__(self, table: SequenceTable, work: Work, old_columns: np.ndarray) -> None:
        self.table, self.work, self.old_columns = table, work, old_columns
        self.columns = (work.ends + (table.page_size - 1)) // table.page_size
        if table.moves:
            self.columns = np.maximum(self.columns, old_columns)
        self.live: np.ndarray | None = None
        """Which sequences are still part of the step; None while all are."""
        self.copies: dict[int, Copies] = {}
        self.states: dict[int, StateSlots] = {}
        self.encoder_writes: np.ndarray | None = None

    @classmethod
    def take(cls, plan: Plan, table: SequenceTable, tree: RadixTree, work: Work) -> "Reservation":
        rows = work.members.rows
        self = cls(table, work, table.reserved[rows])
        new = Spans(rows, self.old_columns, self.columns)
        if table.shared_tails:
            self.copies = self._find_copies()
        for t in table.stateful:
            self.states[t] = self._find_states(t)
        if table.encoders:
            self.encoder_writes = table.encoder_status[rows] == ENCODER_ABSENT

        demand: dict[PageLedger, int] = {}
        for t, count in self._demands(new.total):
            demand[table.ledgers[t]] = demand.get(table.ledgers[t], 0) + count
        check_available(demand)
        # By default the limit is the pool's size, and the shortfall above is the better answer.
        if work.num_tokens > plan.max_step_tokens:
            raise InvalidArgumentError(
                f"A step of {work.num_tokens} tokens exceeds "
                f"max_step_tokens={plan.max_step_tokens}. Prefill in smaller chunks."
            )
        for ledger, count in demand.items():
            make_room(tree, ledger, count)
        self._take(new)
        return self

    def _find_copies(self) -> dict[int, Copies]:
        table, copies = self.table, {}
        rows = self.work.members.rows
        seqs = np.flatnonzero([row in table.shared_tails for row in rows.tolist()])
        rows, write_from = rows[seqs], self.work.starts[seqs]
        for i, row in enumerate(rows.tolist()):
            if row in table.moves:
                write_from[i] = table.moves[row].targets[0]
        for t in table.paged:
            starts = np.maximum(write_from // table.page_size, table.first[t][rows])
            spans = Spans(rows, starts, table.reserved[rows])
            sources = table.pages[t][spans.index]
            shared = table.ledgers[t].must_copy(sources)
            if shared.any():
                owners = seqs.repeat(spans.counts)
                copies[t] = Copies(owners[shared], spans.columns()[shared], sources[shared])
        return copies

    def _find_states(self, t: int) -> StateSlots:
        """Mark with -1 the slots that have to be taken."""
        sources, drafts = self.table.state[t][self.work.members.rows], self.work.drafts
        targets = np.where((sources == 0) | self.table.ledgers[t].must_copy(sources), -1, sources)
        if drafts is None:
            return StateSlots(sources, targets, np.zeros((len(sources), 0), np.intp))
        used = np.arange(drafts.ids.shape[1]) < drafts.lens[:, None]
        return StateSlots(sources, targets, -used.astype(np.intp))

    def _encoder_spans(self, writers: np.ndarray) -> Spans:
        rows = self.work.members.rows[writers]
        return Spans(rows, rows * 0, -(-self.table.encoder_len[rows] // self.table.page_size))

    def _demands(self, num_new: int) -> Iterator[tuple[int, int]]:
        for t in self.table.paged:
            yield t, num_new + (len(self.copies[t].seqs) if t in self.copies else 0)
        for t, slots in self.states.items():
            yield t, int(np.count_nonzero(slots.targets < 0) + np.count_nonzero(slots.drafts))
        if self.encoder_writes is not None:
            for t in self.table.encoders:
                yield t, self._encoder_spans(self.encoder_writes).total

    def _take(self, new: Spans) -> None:
        table, rows = self.table, self.work.members.rows
        if new.total:
            for t in table.paged:
                table.pages[t][new.index] = table.ledgers[t].take(new.total)
            table.reserved[rows] = self.columns
        for t, (seqs, columns, _) in self.copies.items():
            table.pages[t][rows[seqs], columns] = table.ledgers[t].take(len(seqs))
            np.minimum.at(table.synced, rows[seqs], columns)
        for t, slots in self.states.items():
            for wanted in (slots.targets, slots.drafts):
                wanted[wanted < 0] = table.ledgers[t].take(int(np.count_nonzero(wanted < 0)))
        if self.encoder_writes is not None:
            spans = self._encoder_spans(self.encoder_writes)
            for t in table.encoders:
                table.pages[t][spans.index] = table.ledgers[t].take(spans.total)
            table.encoder_status[rows[self.encoder_writes]] = ENCODER_HELD

    def live_mask(self) -> np.ndarray:
        return np.ones(len(self.work.starts), np.bool_) if self.live is None else self.live

    def updates_state_in_place(self) -> bool:
        return any(
            ((slots.sources == slots.targets) & self.live_mask()).any()
            for slots in self.states.values()
        )

    def undo(self, chosen: np.ndarray) -> None:
        """Put the sequences of the mask `chosen` back as they were before the step."""
        table, rows = self.table, self.work.members.rows
        chosen = chosen & self.live_mask()
        self.live = self.live_mask() & ~chosen
        table.shrink(rows[chosen], self.old_columns[chosen])
        for t, (seqs, columns, sources) in self.copies.items():
            index = rows[seqs[chosen[seqs]]], columns[chosen[seqs]]
            table.ledgers[t].drop(table.pages[t][index])
            table.pages[t][index] = sources[chosen[seqs]]
        for t, slots in self.states.items():
            table.ledgers[t].drop(_fresh_slots(slots, chosen))
        if self.encoder_writes is not None:
            writers = self.encoder_writes & chosen
            for t in table.encoders:
                table.ledgers[t].drop(table.pages[t][self._encoder_spans(writers).index])
            table.encoder_status[rows[writers]] = ENCODER_ABSENT

    def restore_point(self) -> Callable[[], None]:
        """Return a function that reverses a later `undo`, if nothing else has happened since."""
        table, rows, live = self.table, self.work.members.rows, self.live
        ledgers = [ledger.restore_point() for ledger in dict.fromkeys(table.ledgers)]
        scalars = table.scalars.copy()
        places = {t: (rows[seqs], columns) for t, (seqs, columns, _) in self.copies.items()}
        targets = {t: table.pages[t][index] for t, index in places.items()}

        def restore() -> None:
            self.live, table.scalars[:] = live, scalars
            for t, index in places.items():
                table.pages[t][index] = targets[t]
            for restore_ledger in ledgers:
                restore_ledger()

        return restore

    def holdings(self) -> Iterator[tuple[int, np.ndarray]]:
        """The pages that the reservation holds, by track."""
        live = self.live_mask()
        for t, copies in self.copies.items():
            yield t, copies.sources[live[copies.seqs]]
        for t, slots in self.states.items():
            yield t, _fresh_slots(slots, live)


def _fresh_slots(slots: StateSlots, chosen: np.ndarray) -> np.ndarray:
    drafts = slots.drafts[chosen]
    targets = slots.targets[chosen & (slots.targets != slots.sources)]
    return np.concatenate([targets, drafts[drafts > 0]])


def check_available(demand: dict[PageLedger, int]) -> None:
    for ledger, count in demand.items():
        if count > ledger.num_available:
            shortfall = count - ledger.num_available
            raise OutOfPagesError(
                f"Group {ledger.name!r} needs {count} pages; {len(ledger.free)} are free and "
                f"{ledger.num_evictable} evictable, {shortfall} short. Release or retract a "
                "sequence, run fewer tokens, or plan more memory.",
                shortfall,
                ledger.name,
            )
