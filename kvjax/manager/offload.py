"""Decides when device pages are copied to the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvjax.allocators.ledger import PageLedger
from kvjax.manager.remote import Remote
from kvjax.manager.sequences import ENCODER_ABSENT, SequenceTable
from kvjax.manager.transfers import Agree, Copier, Copy, Run, TierStats, WritePolicy
from kvjax.manager.writes import Page
from kvjax.planning.plans import Plan, arena_page_bytes
from kvjax.prefix.eviction import make_room
from kvjax.prefix.host import HostIndex
from kvjax.prefix.nodes import Node

EARLY_COPY_BYTES = 32 << 20
"""Once this much of a save is planned it is dispatched, and the rest is planned while it runs."""


class _Save(NamedTuple):
    track: int
    device_pages: np.ndarray
    host_pages: np.ndarray
    write: tuple[list[Page], list[Run]] | None
    """What goes on to storage once the copy has succeeded."""


class Offloader:
    """Plans copies, and has them made before anything else can touch their pages.

    The device runs its work in order, so a copy that has been dispatched is as good as finished.
    """

    def __init__(
        self,
        plan: Plan,
        index: HostIndex,
        policy: WritePolicy,
        copier: Copier,
        agree: Agree,
        stats: TierStats,
    ) -> None:
        self.plan, self.index, self.policy = plan, index, policy
        self.copier, self.agree, self.stats = copier, agree, stats
        self.remote: Remote | None = None
        self._saves: list[_Save] = []
        self._num_dispatched, self._has_failed = 0, False
        """How many of the saves are on their way already, and whether any of those failed."""
        self._page_bytes = [arena_page_bytes(plan, group.arena) for group in plan.groups]
        tracks = index.tree.tracks
        due = {track.ledger: np.zeros(track.ledger.capacity + 1, np.bool_) for track in tracks}
        self._due = [due[track.ledger] for track in tracks]
        """By track and device page: whether the policy wants it on the host now."""
        new = {ledger: np.ones_like(flags) for ledger, flags in due.items()}
        self._new = [new[track.ledger] for track in tracks]
        """Likewise: whether it has never been copied there."""
        index.published = self._published
        if policy == "write_through":
            self.mark_all()

    # What is due.

    def _published(self, node: Node, t: int, pages: np.ndarray) -> None:
        self._new[t][pages] = True
        self._due[t][pages] = is_due = self.policy == "write_through"
        if is_due:
            self.index.unsaved[node] = None

    def used_again(self, anchor: Node) -> None:
        if self.policy == "write_through_selective":
            self._mark(list(anchor.ancestry())[::-1])

    def save_again(self, node: Node, t: int, pages: np.ndarray) -> None:
        """Storage has lost these pages. Write-back would copy them on eviction anyway."""
        self._new[t][pages] = True
        if self.policy != "write_back":
            self._due[t][pages] = True
            self.index.unsaved[node] = None

    def count_unsaved(self) -> int:
        """The pages that a flush would be the first to take off the device."""
        is_back = self.policy == "write_back"
        return sum(
            int(np.count_nonzero(flags[_only_on_device(node, t)[1]]))
            for node in (self.index.tree.nodes() if is_back else self.index.unsaved)
            for t, flags in enumerate(self._new if is_back else self._due)
        )

    def mark_all(self) -> None:
        self._mark(list(self.index.tree.nodes()))

    def _mark(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            for due, pages in zip(self._due, node.pages, strict=True):
                due[pages] = True
            self.index.unsaved[node] = None

    # Copying.

    def save_due(self) -> None:
        """Copy what is due. What has to wait for storage to catch up stays due."""
        unsaved, remote = self.index.unsaved, self._writer()
        rooms = {
            ledger: min(ledger.num_available, remote.room_to_write(ledger) if remote else 1 << 62)
            for ledger in (self.index.queues if unsaved else ())
        }
        num_bytes, next_dispatch = 0, EARLY_COPY_BYTES
        for node in list(unsaved):
            if num_bytes >= next_dispatch:
                self._dispatch([])
                next_dispatch = 4 * num_bytes  # Seldom, as each dispatch ends in a padded batch.
            is_done = True
            for t, ledger in enumerate(self.index.ledgers):
                offsets, pages = _only_on_device(node, t)
                is_due = self._due[t][pages]
                offsets, pages = offsets[is_due], pages[is_due]
                count = min(len(pages), rooms[ledger])
                self._save(node, t, offsets[:count], pages[:count])
                rooms[ledger] -= count
                num_bytes += count * self._page_bytes[t]
                if remote is None:
                    self._due[t][pages] = False
                    self.stats.skipped_pages += len(pages) - count
                is_done &= remote is None or count == len(pages)
            if not is_done:
                break
            del unsaved[node]
        self.copy([])

    def make_room(self, ledger: PageLedger, count: int) -> None:
        """Evict from the device. Under write-back, `copy` must follow before a page is written."""
        if self.policy == "write_back":
            self.index.evicting = self._evicting
        make_room(self.index.tree, ledger, count)
        self.index.evicting = None

    def evict_ahead(self, table: SequenceTable) -> None:
        """Write back what the next step would evict: `prepare` itself cannot wait for a copy."""
        if self.policy == "write_back":
            for ledger, count in _next_demand(self.plan, table).items():
                self.make_room(ledger, min(count, ledger.num_available))
            self.copy([])

    def _evicting(self, node: Node, tracks: Sequence[int], start: int) -> None:
        for t in tracks:
            offsets, pages = _only_on_device(node, t)
            first = int(offsets.searchsorted(start - node.start))
            end = min(len(pages), first + self.index.ledgers[t].num_available)
            self._save(node, t, offsets[first:end], pages[first:end])
            self.stats.skipped_pages += len(pages) - end

    def _save(self, node: Node, t: int, offsets: np.ndarray, pages: np.ndarray) -> None:
        if not len(pages):
            return
        self._due[t][pages] = self._new[t][pages] = False
        host_pages, write = self.index.take(t, len(pages)), None
        self.index.place(node, t, offsets, host_pages)
        if (remote := self._writer()) is not None:
            write = remote.describe(node, t, node.start + offsets, host_pages)
        self._saves.append(_Save(t, pages, host_pages, write))

    def copy(self, loads: Sequence[Copy]) -> bool:
        """Carry out the planned saves, then `loads`. If a rank fails, none of it has happened."""
        if not self._saves and not loads:
            return True
        self._dispatch(loads)
        saves, succeeded = self._saves, not self._has_failed
        self._saves, self._num_dispatched, self._has_failed = [], 0, False
        if succeeded := bool(self.agree(np.array([succeeded], np.int32))[0]):
            self.stats.offloaded_pages += sum(len(save.host_pages) for save in saves)
            self.stats.loaded_pages += sum(len(load.host_pages) for load in loads)
        else:
            self.stats.copy_errors += 1
            for t in sorted({save.track for save in saves}):
                self.index.revoke(t, np.concatenate([s.host_pages for s in saves if s.track == t]))
        for t, _, host_pages, write in saves:
            if succeeded and self.remote is not None and write is not None:
                self.remote.write(t, *write)
            self.index.ledgers[t].drop(host_pages)
        return succeeded

    def _dispatch(self, loads: Sequence[Copy]) -> None:
        offloads = [
            Copy(self.plan.groups[save.track].arena, save.device_pages, save.host_pages)
            for save in self._saves[self._num_dispatched :]
        ]
        self._num_dispatched = len(self._saves)
        if offloads or loads:
            self._has_failed |= not self.copier(_by_arena(offloads), _by_arena(loads))

    def _writer(self) -> Remote | None:
        return self.remote if self.remote is not None and self.remote.is_enabled else None


def _only_on_device(node: Node, t: int) -> tuple[np.ndarray, np.ndarray]:
    """The node's device pages that have no copy on the host, and their offsets from its start."""
    pages, host = node.pages[t], node.host.pages[t]
    if node.parent is None:
        host = np.pad(host, (0, max(0, len(pages) - len(host))))[: len(pages)]
    first = len(host) - len(pages)
    lacking = (host[first:] == 0).nonzero()[0]
    return first + lacking, pages[lacking]


def _by_arena(copies: Sequence[Copy]) -> list[Copy]:
    return [
        Copy(
            arena,
            np.concatenate([copy.device_pages for copy in copies if copy.arena == arena]),
            np.concatenate([copy.host_pages for copy in copies if copy.arena == arena]),
        )
        for arena in sorted({copy.arena for copy in copies})
    ]


def _next_demand(plan: Plan, table: SequenceTable) -> dict[PageLedger, int]:
    """The most pages that the next step can take, if no sequence is added before it."""
    rows = np.array([seq._row for seq in table.running()], np.intp)
    size, drafts = plan.page_size, plan.num_draft_tokens
    ends = np.maximum(table.known[rows], table.computed[rows] + 1) + drafts
    columns = int(np.maximum(-(-ends // size) - table.reserved[rows], 0).sum())
    columns = min(columns, plan.max_step_tokens // size + len(rows)) + len(table.shared_tails)
    demand = dict.fromkeys(table.ledgers, 0)
    for t in table.paged:
        demand[table.ledgers[t]] += columns
    for t in table.stateful:
        slots, ledger = table.state[t][rows], table.ledgers[t]
        demand[ledger] += int(((slots == 0) | ledger.must_copy(slots)).sum()) + drafts * len(rows)
    for t in table.encoders:
        lengths = table.encoder_len[rows[table.encoder_status[rows] == ENCODER_ABSENT]]
        demand[table.ledgers[t]] += int((-(-lengths // size)).sum())
    return demand
