"""Decides when device pages are copied to the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvjax.allocators.free_list import Pages
from kvjax.manager.sequence import Rows
from kvjax.planning.buckets import MAX_CHECKPOINTS
from kvjax.planning.plans import Plan, arena_page_bytes
from kvjax.prefix.arenas import Arena
from kvjax.prefix.eviction import make_room, num_available
from kvjax.prefix.nodes import Node, TreeListener
from kvjax.prefix.tree import Tree
from kvjax.tiers.placement.host_index import HostIndex
from kvjax.tiers.placement.remote import Remote
from kvjax.tiers.placement.transfers import Agree, Copier, Copy, Run, WritePolicy
from kvjax.tiers.placement.writes import Page

EARLY_COPY_BYTES = 32 << 20
"""Once this much of a save is planned it is dispatched, and the rest is planned while it runs."""


class _Save(NamedTuple):
    group: int
    device_pages: np.ndarray
    host_pages: np.ndarray
    write: tuple[list[Page], list[Run]] | None
    """What goes on to storage once the copy has succeeded."""


class Offloader(TreeListener):
    """Plans copies, and has them made before anything else can touch their pages.

    The device runs its work in order, so a copy that has been dispatched is as good as finished.
    """

    def __init__(
        self, plan: Plan, index: HostIndex, policy: WritePolicy, copier: Copier, agree: Agree
    ) -> None:
        self.plan, self.index, self.tree, self.policy = plan, index, index.tree, policy
        self.copier, self.agree, self.stats = copier, agree, index.stats
        self.remote: Remote | None = None
        self.unsaved: dict[Node, None] = {}
        """Nodes that may have pages to copy to the host, oldest first."""
        self._saves: list[_Save] = []
        self._num_dispatched, self._has_failed = 0, False
        """How many of the saves are on their way already, and whether any of those failed."""
        self._saves_on_eviction = False
        self._page_bytes = [arena_page_bytes(plan, group.arena) for group in plan.groups]
        due = [np.zeros(arena.num_pages, np.bool_) for arena in plan.arenas]
        self._due = [due[group.arena] for group in plan.groups]
        """By group and device page: whether the policy wants it on the host now."""
        new = [np.ones_like(flags) for flags in due]
        self._new = [new[group.arena] for group in plan.groups]
        """Likewise: whether it has never been copied there."""
        if policy == "write_through":
            self.mark_all()

    # What the tree reports.

    def gained(self, node: Node, rule: int, pages: Pages) -> None:
        group, ids = self.tree.rules[rule].groups.start, np.array(pages)
        self._new[group][ids] = True
        self._due[group][ids] = is_due = self.policy == "write_through"
        if is_due:
            self.unsaved[node] = None

    def losing(self, node: Node, rule: int) -> None:
        self._save_evicted(node, self.tree.rules[rule].groups, node.start)

    def cutting(self, node: Node, column: int) -> None:
        self._save_evicted(node, range(len(self.tree.groups)), column)

    def split(self, upper: Node, lower: Node) -> None:
        if lower in self.unsaved:
            self.unsaved[upper] = None

    def removed(self, node: Node) -> None:
        self.unsaved.pop(node, None)

    # What is due.

    def loaded(self, group: int, pages: Pages) -> None:
        """These came from the host, so they need not go back when it drops its copy."""
        ids = np.array(pages)
        self._due[group][ids] = self._new[group][ids] = False

    def used_again(self, anchor: Node) -> None:
        if self.policy == "write_through_selective":
            self._mark(list(anchor.ancestry())[::-1])

    def save_again(self, node: Node, group: int, pages: np.ndarray) -> None:
        """Storage has lost these pages. Write-back would copy them on eviction anyway."""
        self._new[group][pages] = True
        if self.policy != "write_back":
            self._due[group][pages] = True
            self.unsaved[node] = None

    def count_unsaved(self) -> int:
        """The pages that a flush would be the first to take off the device."""
        is_back = self.policy == "write_back"
        return sum(
            int(np.count_nonzero(flags[self._only_on_device(node, group)[1]]))
            for node in (self.tree.nodes() if is_back else self.unsaved)
            for group, flags in enumerate(self._new if is_back else self._due)
        )

    def mark_all(self) -> None:
        self._mark([node for node in self.tree.nodes() if node.on_device])

    def _mark(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            for rule in self.tree.rules:
                self._due[rule.groups.start][np.array(node.pages[rule.index])] = True
            self.unsaved[node] = None

    def _only_on_device(self, node: Node, group: int) -> tuple[np.ndarray, np.ndarray]:
        """The node's pages that have no copy on the host, after their offsets from its start."""
        rule = self.tree.rule_of[group]
        pages, host = rule.of_group(node.pages[rule.index], group), node.host_pages[group]
        if node.parent is None:
            host = np.pad(host, (0, max(0, len(pages) - len(host))))[: len(pages)]
        first = len(host) - len(pages)
        lacking = (host[first:] == 0).nonzero()[0]
        return first + lacking, pages[lacking]

    # Copying.

    def save_due(self, link_bytes: int | None = None) -> None:
        """Copy what is due. What has to wait for storage to catch up stays due.

        So do pages beyond `link_bytes`, if a running sequence keeps them from eviction.
        """
        if link_bytes is not None:
            link_bytes = int(self.agree(np.array([link_bytes >> 10], np.int32))[0]) << 10
        remote = self._writer()
        rooms = {
            ledger: min(ledger.num_available, remote.room_to_write(ledger) if remote else 1 << 62)
            for ledger in (self.index.arenas if self.unsaved else ())
        }
        num_bytes, next_dispatch = 0, EARLY_COPY_BYTES
        for node in list(self.unsaved):
            if num_bytes >= next_dispatch:
                self._dispatch([])
                next_dispatch = 4 * num_bytes  # Seldom, as each dispatch ends in a padded batch.
            is_done, is_put_off = True, False
            for group, ledger in enumerate(self.index.ledgers if node.on_device else ()):
                most = len(self._due[group])
                if link_bytes is not None and node.locks and group in self.index.full:
                    most = max(0, -((num_bytes - link_bytes) // max(1, self._page_bytes[group])))
                if not most:
                    is_put_off = True
                    continue
                offsets, pages = self._only_on_device(node, group)
                is_due = self._due[group][pages]
                is_put_off |= int(np.count_nonzero(is_due)) > most
                offsets, pages = offsets[is_due][:most], pages[is_due][:most]
                count = min(len(pages), rooms[ledger])
                self._save(node, group, offsets[:count], pages[:count])
                rooms[ledger] -= count
                num_bytes += count * self._page_bytes[group]
                if remote is None:
                    self._due[group][pages] = False
                    self.stats.skipped_pages += len(pages) - count
                is_done &= remote is None or count == len(pages)
            if not is_done:
                break
            if not is_put_off:
                self.unsaved.pop(node, None)
        self.copy([])

    def make_room(self, arena: Arena, count: int) -> None:
        """Evict from the device. Under write-back, `copy` must follow before a page is written."""
        self._saves_on_eviction = self.policy == "write_back"
        make_room(self.tree, arena, count)
        self._saves_on_eviction = False

    def evict_ahead(self, rows: Rows) -> None:
        """Write back what the next step would evict: `prepare` itself cannot wait for a copy."""
        if self.policy == "write_back":
            for arena, count in _next_demand(self.tree, rows).items():
                self.make_room(arena, min(count, num_available(self.tree, arena)))
            self.copy([])

    def _save_evicted(self, node: Node, groups: range, column: int) -> None:
        for group in groups if self._saves_on_eviction and any(node.pages) else ():
            offsets, pages = self._only_on_device(node, group)
            first = int(offsets.searchsorted(column - node.start))
            end = min(len(pages), first + self.index.ledgers[group].num_available)
            self._save(node, group, offsets[first:end], pages[first:end])
            self.stats.skipped_pages += len(pages) - end

    def _save(self, node: Node, group: int, offsets: np.ndarray, pages: np.ndarray) -> None:
        if not len(pages):
            return
        self._due[group][pages] = self._new[group][pages] = False
        host_pages, write = self.index.take(group, len(pages)), None
        self.index.place(node, group, offsets, host_pages)
        if (remote := self._writer()) is not None:
            write = remote.describe(node, group, node.start + offsets, host_pages)
        # An evicted state's slot may have other pages by the time that the copy is made.
        located = self.tree.rule_of[group].arena.locate(pages)
        self._saves.append(_Save(group, located, host_pages, write))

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
            for arena, _, host_pages in self._copies(saves):
                self.index.revoke(arena, host_pages)
        for group, _, host_pages, write in saves:
            if succeeded and self.remote is not None and write is not None:
                self.remote.write(group, *write)
            self.index.ledgers[group].drop(host_pages)
        return succeeded

    def _dispatch(self, loads: Sequence[Copy]) -> None:
        offloads = self._copies(self._saves[self._num_dispatched :])
        self._num_dispatched = len(self._saves)
        if offloads or loads:
            self._has_failed |= not self.copier(offloads, _by_arena(loads))

    def _copies(self, saves: Sequence[_Save]) -> list[Copy]:
        groups = self.plan.groups
        return _by_arena([Copy(groups[s.group].arena, s.device_pages, s.host_pages) for s in saves])

    def _writer(self) -> Remote | None:
        return self.remote if self.remote is not None and self.remote.is_enabled else None


def _by_arena(copies: Sequence[Copy]) -> list[Copy]:
    return [
        Copy(
            arena,
            np.concatenate([copy.device_pages for copy in copies if copy.arena == arena]),
            np.concatenate([copy.host_pages for copy in copies if copy.arena == arena]),
        )
        for arena in sorted({copy.arena for copy in copies})
    ]


def _next_demand(tree: Tree, rows: Rows) -> dict[Arena, int]:
    """The most pages that the next step can take, if no sequence is added before it."""
    plan, size, numbers = rows.plan, tree.page_size, rows.vectors
    index = np.array([seq.row for seq in rows.running()], np.intp)
    ends = np.maximum(numbers.known[index], numbers.computed[index] + 1) + plan.num_draft_tokens
    columns = int((-numbers.computed[index] // size - -ends // size).sum())
    columns = min(columns, plan.max_step_tokens // size + len(index))
    unsteady = [rows.states[row] for row in index[numbers.steady_until[index] == 0].tolist()]
    columns += sum(seq.holdings.locked.end - seq.holdings.anchor.end for seq in unsteady)
    demand = dict.fromkeys(tree.arenas, 0)
    for paged in tree.paged:
        demand[paged.arena] += columns * paged.width
    for rule in tree.states:
        count = sum(not rule.is_writable(seq.holdings.by_rule[rule.index]) for seq in unsteady)
        if rows.saves_every_page:  # A steady sequence that starts a page takes a slot too.
            limits = numbers.steady_until[index]
            count += int(np.count_nonzero((limits > 0) & (limits == numbers.computed[index])))
        if plan.checkpoints_in_step:
            count += MAX_CHECKPOINTS * sum(seq.computed < seq.prefill_end for seq in unsteady)
        demand[rule.home] += (count + plan.num_draft_tokens * len(index)) * rule.width * rule.span
    for encoder in tree.encoders:
        lengths = [seq.identity.encoder_len for seq in unsteady if not seq.holdings.has_encoder()]
        demand[encoder.arena] += sum(-(-length // size) for length in lengths) * encoder.width
    return demand
