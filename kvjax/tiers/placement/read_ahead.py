"""Decides which host pages are brought near the device while other sequences run.

It only makes a later load short: that load takes from the host whatever has not come ahead. Pages
come in *rounds*, one at a time, each for as many of the waiting sequences as there is room for.
"""

import dataclasses
from collections.abc import Iterator

import numpy as np

from kvjax.manager.sequence import SequenceState
from kvjax.planning.plans import Plan, arena_page_bytes
from kvjax.tiers.placement.host_index import HostIndex
from kvjax.tiers.placement.loading import Load
from kvjax.tiers.placement.transfers import Agree, Stage

MIN_BYTES = 64 << 20
"""A smaller load delays the others by about a millisecond, and waiting would cost it two steps."""


@dataclasses.dataclass(eq=False)
class _Wish:
    held: list[np.ndarray]
    """By group: the host pages of the whole hit."""
    pages: list[np.ndarray]
    """Those of the part that comes next, which ends at the column `end`."""
    end: int
    is_in_round: bool = False


class ReadAhead:
    def __init__(self, plan: Plan, index: HostIndex, stage: Stage, agree: Agree) -> None:
        self._index, self._stage, self._agree = index, stage, agree
        self._arenas = [group.arena for group in plan.groups]
        self._page_bytes = [arena_page_bytes(plan, arena) for arena in range(len(plan.arenas))]
        self._wishes: dict[SequenceState, _Wish] = {}
        self._round: list[np.ndarray] = []
        """By arena: its host pages, which are held so that their staged copies stay true."""
        self._has_arrived = False

    def __contains__(self, seq: SequenceState) -> bool:
        return seq in self._wishes

    def add(self, seq: SequenceState, load: Load) -> bool:
        """Have the sequence wait for the load's first part, if the load is large enough."""
        room, held = self._stage.read_ahead_bytes, load.sources(load.missing)
        if min(room, self._bytes(held)) < MIN_BYTES:
            return False
        end, columns = load.first_part([room // max(1, size) for size in self._page_bytes])
        for ledger, pages in zip(self._index.ledgers, held, strict=True):
            ledger.hold(pages)
        self._wishes[seq] = _Wish(held, load.sources(columns), end)
        return True

    def arrived_until(self, seq: SequenceState) -> int | None:
        """The column up to which a waiting sequence can be loaded quickly; None if not yet."""
        wish = self._wishes[seq]
        return wish.end if wish.is_in_round and self._has_arrived else None

    def discard(self, seq: SequenceState) -> None:
        if (wish := self._wishes.pop(seq, None)) is not None:
            for ledger, pages in zip(self._index.ledgers, wish.held, strict=True):
                ledger.drop(pages)

    def poll(self) -> None:
        if self._round and not self._has_arrived:
            self._has_arrived = bool(self._agree(np.array([self._stage.has_read()], np.int32))[0])

    def issue(self) -> None:
        """End the round once nobody waits for it, and begin the next."""
        if any(wish.is_in_round for wish in self._wishes.values()):
            return
        if self._round:
            self._stage.drop_read()
            for ledger, pages in zip(self._index.arenas, self._round, strict=True):
                ledger.drop(pages)
            self._round, self._has_arrived = [], False
        if not self._wishes:
            return
        room, chosen = self._stage.read_ahead_bytes, list[tuple[int, np.ndarray]]()
        for wish in self._wishes.values():
            if (room := room - self._bytes(wish.pages)) < 0 and chosen:
                break
            wish.is_in_round = True
            chosen += zip(self._arenas, wish.pages, strict=True)
        for arena, ledger in enumerate(self._index.arenas):
            lists = [pages for own, pages in chosen if own == arena]
            self._round.append(np.unique(np.concatenate([np.empty(0, np.intp), *lists])))
            ledger.hold(self._round[-1])
        self._stage.read(self._round)

    def holdings(self) -> Iterator[tuple[int, np.ndarray]]:
        """A group and its host pages, for each hold."""
        for wish in self._wishes.values():
            yield from enumerate(wish.held)
        for arena, pages in enumerate(self._round):
            if len(pages):
                yield self._arenas.index(arena), pages

    def _bytes(self, by_group: list[np.ndarray]) -> int:
        sizes = (self._page_bytes[arena] for arena in self._arenas)
        return sum(len(pages) * size for pages, size in zip(by_group, sizes, strict=True))
