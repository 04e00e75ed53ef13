"""Fills in the host pages of the tree's nodes, and decides which of them go first."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kvjax.manager.audit import require
from kvjax.manager.stats import TierStats
from kvjax.prefix.nodes import Node, TreeListener
from kvjax.prefix.queue import EvictionQueue
from kvjax.prefix.rules.partial import PartialRule
from kvjax.prefix.tree import Tree
from kvjax.tiers.placement.ledger import HostLedger
from kvjax.tiers.placement.survey import Prefix

# The order of eviction: windows and states that were merely passed on the way; copies that the
# device would make again before evicting; the ends of prefixes that it has lost; copies that it
# would not make again; the middles of prefixes.
_SPARE, _REPEATABLE, _LAST_COPY, _SECOND_COPY, _INNER = range(5)


class HostIndex(TreeListener):
    """Moves no bytes.

    Args:
        capacities: By arena, the pages that the host has.
        writes_back: Whether the device's pages are copied here when it evicts them.
    """

    def __init__(
        self, tree: Tree, capacities: Sequence[int], writes_back: bool, stats: TierStats
    ) -> None:
        self.tree, self.stats = tree, stats
        self._second_copy = _REPEATABLE if writes_back else _SECOND_COPY
        self.arenas = [
            HostLedger(arena.name, count)
            for arena, count in zip(tree.arenas, capacities, strict=True)
        ]
        self.ledgers = [self.arenas[group.arena] for group in tree.groups]
        """By group."""
        self._queues = {ledger: EvictionQueue[Node]() for ledger in self.arenas}
        self._groups = {
            ledger: [group for group, own in enumerate(self.ledgers) if own is ledger]
            for ledger in self.arenas
        }
        self.full = [group for rule in tree.full for group in rule.groups]
        for node in tree.nodes():
            self.came_on_device(node)

    # What the tree reports.

    def came_on_device(self, node: Node) -> None:
        """Give a new node its empty lists. An encoder's grow with their first page."""
        if not node.host_pages:
            node.host_pages = [
                np.zeros(0 if group.retention.is_encoder else node.end - node.start, np.intp)
                for group in self.tree.groups
            ]

    def split(self, upper: Node, lower: Node) -> None:
        self.changed(upper)
        self.changed(lower)

    def changed(self, node: Node) -> None:
        for ledger, queue in self._queues.items():
            if groups := self._groups_with_pages(node, ledger):
                queue.put(node, self._rank(node, groups))
            else:
                queue.discard(node)

    def removed(self, node: Node) -> None:
        for queue in self._queues.values():
            queue.discard(node)

    # Adding pages.

    def take(self, group: int, count: int) -> np.ndarray:
        """Evict until `count` host pages are free, and hold them. That many must be available."""
        ledger = self.ledgers[group]
        queue = self._queues[ledger]
        while (shortfall := count - ledger.free.num_free) > 0:
            node = queue.first()
            assert node is not None
            groups = self._groups_with_pages(node, ledger)
            # The device half uses nodes without saying so, which can change their rank.
            if (rank := self._rank(node, groups)) != queue.rank(node):
                queue.put(node, rank)
            else:
                self._evict(node, groups, rank[0], shortfall)
        return ledger.take(count)

    def place(self, node: Node, group: int, offsets: np.ndarray, pages: np.ndarray) -> None:
        """Cache held host pages at these offsets from the node's start, where it has none."""
        have = node.host_pages[group]
        if offsets.max() >= len(have):
            node.host_pages[group] = have = np.pad(have, (0, int(offsets.max()) + 1 - len(have)))
        if (is_new := have[offsets] == 0).any():
            have[offsets[is_new]] = pages[is_new]
            self.ledgers[group].cache(pages[is_new])
            self.changed(node)
            self._announce(node, group, offsets[is_new], True)

    def path_to(self, prefix: Prefix, end: int) -> list[Node]:
        """The nodes for a prefix's first columns, from the root on. Missing ones are added."""
        root = self.tree.root(prefix.namespace, on_device=False)
        path = [root, *self.tree.insert(root, prefix.key.until(end))]
        for node in path:
            self.came_on_device(node)
        return path

    def insert(self, prefix: Prefix, group: int, columns: np.ndarray, pages: np.ndarray) -> None:
        """Like `place`, for ascending columns of a prefix that the tree need not have."""
        rule, is_encoder = self.tree.rule_of[group], self.tree.groups[group].retention.is_encoder
        path = self.path_to(prefix, 0 if is_encoder else int(columns[-1]) + 1)
        for node in path:
            own = (
                slice(None) if is_encoder else slice(*columns.searchsorted([node.start, node.end]))
            )
            node.last_used = self.tree.clock
            if len(columns[own]):
                if isinstance(rule, PartialRule):
                    rule.mark_kept(node, int(columns[0]), self.tree.clock)
                self.place(node, group, columns[own] - node.start, pages[own])
        for node in path:  # A new child makes the end of a prefix its middle.
            self.changed(node)

    # Removing pages.

    def revoke(self, arena: int, pages: np.ndarray) -> None:
        """Forget host pages wherever they are. This scans the tree: it is for failed copies."""
        for group in self._groups[self.arenas[arena]]:
            for node in list(self.tree.nodes()):
                if node.host_pages and (found := np.isin(node.host_pages[group], pages)).any():
                    self._drop(node, group, np.flatnonzero(found))
                    self._tidy(node)

    def forget(self, nodes: list[Node]) -> None:
        """Free the host pages of a branch, and remove those of its nodes that had no others."""
        for node in nodes:
            for group, pages in enumerate(node.host_pages):
                self._drop(node, group, np.flatnonzero(pages))
            self.changed(node)
        self._prune_ends(nodes)

    def clear(self) -> None:
        """Take all host pages out of the tree, and with them the nodes that had no others."""
        nodes = list(self.tree.nodes())
        for node in nodes:
            for group, pages in enumerate(node.host_pages):
                self._announce(node, group, np.flatnonzero(pages), False)
            node.host_pages = []
        self._prune_ends(nodes)

    def _prune_ends(self, nodes: list[Node]) -> None:
        for node in [node for node in nodes if not node.on_device and not node.children]:
            self.tree.prune(node)

    def _evict(self, node: Node, groups: list[int], kind: int, shortfall: int) -> None:
        full = [group for group in groups if group in self.full]
        if kind == _SPARE:
            spare = {group: self._spare(node, group) for group in groups}
            count = max(1, shortfall // sum(map(np.any, spare.values())))
            lost = {group: np.flatnonzero(pages)[:count] for group, pages in spare.items()}
        elif not full:
            # A window is of use up to its end, so it shrinks from the front.
            count = max(1, shortfall // len(groups))
            lost = {group: np.flatnonzero(node.host_pages[group])[:count] for group in groups}
        else:
            # What follows a hole in full attention is of no use, in whichever arena it is.
            cut = np.flatnonzero(node.host_pages[full[0]])[-max(1, shortfall // len(groups)) :][0]
            groups = list(range(len(self.ledgers))) if kind == _LAST_COPY else groups
            lost = {group: cut + np.flatnonzero(node.host_pages[group][cut:]) for group in groups}
        for group, offsets in lost.items():
            self._drop(node, group, offsets)
            self.stats.host_evicted_pages += len(offsets)
        self._tidy(node)

    def _drop(self, node: Node, group: int, offsets: np.ndarray) -> None:
        self.ledgers[group].uncache(node.host_pages[group][offsets])
        node.host_pages[group][offsets] = 0
        self._announce(node, group, offsets, False)

    def _tidy(self, node: Node) -> None:
        if node.on_device:
            self.changed(node)
        else:
            self.tree.prune(node)

    def _announce(self, node: Node, group: int, offsets: np.ndarray, is_stored: bool) -> None:
        for listener in self.tree.listeners:
            listener.host_changed(node, group, offsets, is_stored)

    # The order of eviction.

    def _groups_with_pages(self, node: Node, ledger: HostLedger) -> list[int]:
        groups = self._groups[ledger] if node.host_pages else ()
        return [group for group in groups if np.count_nonzero(node.host_pages[group])]

    def _spare(self, node: Node, group: int) -> np.ndarray:
        """The front of the node's host pages that no request has ended or branched after."""
        kept_from = 0 if group in self.full else node.kept_from[self.tree.rule_of[group].index]
        return node.host_pages[group][: max(0, kept_from - node.start)]

    def _rank(self, node: Node, groups: list[int]) -> tuple[int, Any]:
        if any(np.count_nonzero(self._spare(node, group)) for group in groups):
            return _SPARE, node.last_used
        if any(node.pages[self.tree.rule_of[group].index] for group in groups):
            return self._second_copy, node.last_used
        if node.children and any(group in self.full for group in groups):
            return _INNER, -node.end
        return _LAST_COPY, self.tree.policy.rank(node)

    def audit(self, held: Iterable[tuple[int, np.ndarray]]) -> None:
        """`held` gives the group and host pages of each transfer."""
        nodes, held = list(self.tree.nodes()), list(held)
        cached = [(g, own[own > 0]) for node in nodes for g, own in enumerate(node.host_pages)]
        for ledger, queue in self._queues.items():
            holders, caches = self._count(ledger, held), self._count(ledger, cached)
            free = np.bincount(ledger.free.peek(), minlength=ledger.capacity + 1)
            name = f"A host page of {ledger.name!r}"
            require((holders == ledger.holders).all(), f"{name} has other holders than counted")
            require((caches == ledger.cached).all(), f"{name} is not cached as the ledger says")
            require(
                (free + (holders + caches > 0) == 1)[1:].all(), f"{name} is lost or doubly owned"
            )
            require(ledger.num_held == np.count_nonzero(holders), f"{name} is miscounted as held")
            owners = [node for node in nodes if self._groups_with_pages(node, ledger)]
            is_right = len(queue) == len(owners) and all(node in queue for node in owners)
            require(is_right, f"{name} is queued wrongly for eviction")

    def _count(self, ledger: HostLedger, lists: list[tuple[int, np.ndarray]]) -> np.ndarray:
        own = [pages for group, pages in lists if self.ledgers[group] is ledger]
        return np.bincount(np.concatenate([np.empty(0, np.intp), *own]), None, ledger.capacity + 1)
