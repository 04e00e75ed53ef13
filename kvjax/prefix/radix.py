"""The one radix tree: which pages hold which prefixes, for every kind of group."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from kvjax.allocators.ledger import PageLedger
from kvjax.prefix.nodes import NO_PAGES, Node, PrefixKey, Track
from kvjax.prefix.policies import Policy
from kvjax.prefix.queue import EvictionQueue

if TYPE_CHECKING:
    from kvjax.prefix.host import HostIndex

SPARE, KEPT = 0, 1
"""The classes of a lane's nodes. Spare pages were merely passed on the way; kept pages let a
request resume where one ended or branched."""


@dataclasses.dataclass(frozen=True)
class Lane:
    """The tracks of one arena that can lose pages anywhere in the tree, not only at its leaves."""

    ledger: PageLedger
    tracks: tuple[int, ...]
    queue: EvictionQueue


class TreeObserver(Protocol):
    """Is told of changes to the tree's shape, while the node concerned is still whole."""

    def added(self, node: Node) -> None: ...

    def split(self, upper: Node, lower: Node) -> None: ...

    def cutting(self, node: Node, end: int) -> None:
        """The node is about to lose its columns from `end` on; from its start, it goes whole."""


class RadixTree:
    """Nodes, their pages and their places in the eviction queues. It moves no bytes."""

    def __init__(self, tracks: Sequence[Track], policy: Policy, page_bytes: int) -> None:
        self.tracks = tuple(tracks)
        self.policy = policy
        self.page_bytes = page_bytes
        self.roots: dict[bytes, Node] = {}
        self.observers: list[TreeObserver] = []
        self.host: HostIndex | None = None
        self.clock = 0
        """Counts admissions and releases. No decision depends on the time of day."""
        self.num_nodes = self.num_created = 0
        self.num_cached = [0] * len(tracks)
        self.num_evicted = [0] * len(tracks)
        self.full = tuple(t for t, track in enumerate(tracks) if track.retention.kind == "full")
        self.leaves = EvictionQueue()
        by_ledger: dict[PageLedger, list[int]] = {}
        for t, track in enumerate(tracks):
            if t not in self.full:
                by_ledger.setdefault(track.ledger, []).append(t)
        self.lanes = [Lane(key, tuple(ts), EvictionQueue()) for key, ts in by_ledger.items()]
        self.lane_of = {lane.ledger: lane for lane in self.lanes}
        self.num_full = collections.Counter(tracks[t].ledger for t in self.full)

    def nodes(self) -> Iterator[Node]:
        """Every node, parents first. For audits and printing only."""
        stack = list(self.roots.values())[::-1]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children.values()))

    # Finding and adding nodes. The caller pins or settles the last node that it is given.

    def root(self, namespace: bytes) -> Node:
        return self.roots.get(namespace) or self._new_node(None, namespace, bytearray(), 0)

    def walk(self, node: Node, key: PrefixKey) -> list[Node]:
        """The nodes below `node` that match `key`, split so that the last ends with the match."""
        path = []
        while node.end < key.end and (child := node.children.get(key.edge(node.end))):
            end = key.agrees_until(child)
            node = child if end == child.end else self.split(child, end)
            path.append(node)
        return path

    def insert(self, node: Node, key: PrefixKey, uses: float, priority: int) -> list[Node]:
        """Like `walk`, then add nodes without pages for the rest of `key`."""
        path = self.walk(node, key)
        for passed in path:
            passed.priority = max(passed.priority, priority)
        node = path[-1] if path else node
        while node.end < key.end:
            start, end = node.end, key.run_end(node.end)
            if self.host is not None:
                end = self.host.align(node, key, end)
            self.leaves.discard(node)
            node = self._new_node(node, key.edge(start), key.run(start, end), end)
            node.uses, node.priority = uses, priority
            path.append(node)
        return path

    def split(self, node: Node, column: int) -> Node:
        """Give the node a new parent that ends at `column`, and return that parent."""
        assert node.start < column < node.end
        assert node.parent is not None
        size, num_lower = (column - node.start) * self.page_bytes, node.end - column
        upper = Node(node.parent, node.edge, node.key[:size], column, len(node.pages))
        upper.created, upper.last_used = node.created, node.last_used
        upper.uses, upper.priority = node.uses, node.priority
        node.parent.children[node.edge] = upper
        del node.key[:size]
        node.parent, node.start, node.edge = upper, column, bytes(node.key[: self.page_bytes])
        upper.children[node.edge] = node
        for t, pages in enumerate(node.pages):
            if len(pages) > num_lower:
                upper.pages[t], node.pages[t] = pages[:-num_lower].copy(), pages[-num_lower:].copy()
        for lane in self.lanes:
            if self.has_pages(upper, lane):
                lane.queue.put(upper, lane.queue.rank(node))
        self.num_nodes += 1
        for observer in self.observers:
            observer.split(upper, node)
        return upper

    def node_ending_at(self, node: Node, column: int) -> Node:
        """The ancestor that ends at `column`, made by a split if there is none."""
        while node.parent is not None and node.start >= column:
            node = node.parent
        return node if node.end == column else self.split(node, column)

    def _new_node(self, parent: Node | None, edge: bytes, key: bytearray, end: int) -> Node:
        node = Node(parent, edge, key, end, len(self.tracks))
        (parent.children if parent else self.roots)[edge] = node
        self.num_nodes += 1
        self.num_created += 1
        node.created, node.last_used = self.num_created, self.clock
        for observer in self.observers:
            observer.added(node)
        return node

    # Pages.

    def gather(self, node: Node, t: int, first: int) -> np.ndarray:
        """Track `t`'s pages for the columns `[first, node.end)`, all of which it must have."""
        parts, count = [], node.end - first
        while node.end > first and node.parent is not None:
            parts.append(node.pages[t])
            node = node.parent
        if not parts:
            return NO_PAGES
        return (parts[0] if len(parts) == 1 else np.concatenate(parts[::-1]))[-count:]

    def add_pages(self, node: Node, t: int, pages: np.ndarray) -> None:
        """Cache `pages` as the columns just before those that the node has. Takes the array."""
        self.tracks[t].ledger.cache(pages)
        self.num_cached[t] += len(pages)
        node.pages[t] = np.concatenate([pages, node.pages[t]]) if len(node.pages[t]) else pages
        for lane in self.lanes:
            if t in lane.tracks and node not in lane.queue:
                lane.queue.put(node, (SPARE, self.clock))
        if self.host is not None:
            self.host.gained(node, t, pages)

    def drop_front(self, node: Node, lane: Lane, count: int) -> None:
        """Forget the first `count` pages that the node has in each track of `lane`."""
        if self.host is not None:
            self.host.losing(node, lane)
        for t in lane.tracks:
            pages = node.pages[t]
            whole = self.tracks[t].retention.kind == "encoder" or count >= len(pages)
            self._forget(t, pages if whole else pages[:count])
            node.pages[t] = NO_PAGES if whole else pages[count:]
        if self.host is not None:
            self.host.lost(node)
        if not self.has_pages(node, lane):
            lane.queue.discard(node)
            self.settle(node)

    def drop_tail(self, node: Node, count: int) -> None:
        """Cut up to `count` columns off an unpinned leaf."""
        if count >= node.end - node.start:
            parent = self._remove(node)
            if parent is not None:
                self.settle(parent)
            return
        for observer in self.observers:
            observer.cutting(node, node.end - count)
        node.end -= count
        node.is_junction = False
        del node.key[-count * self.page_bytes :]
        for t, pages in enumerate(node.pages):
            self._forget(t, pages[-count:])
            node.pages[t] = pages[:-count]
        for lane in self.lanes:
            if not self.has_pages(node, lane):
                lane.queue.discard(node)

    def has_pages(self, node: Node, lane: Lane) -> bool:
        return any(len(node.pages[t]) for t in lane.tracks)

    def _forget(self, t: int, pages: np.ndarray) -> None:
        if count := len(pages):
            self.tracks[t].ledger.uncache(pages)
            self.num_cached[t] -= count
            self.num_evicted[t] += count

    # Pins and removal.

    def pin(self, node: Node) -> None:
        node.pins += 1
        self.leaves.discard(node)

    def unpin(self, node: Node) -> None:
        node.pins -= 1
        node.last_used = self.clock
        self.settle(node)

    def settle(self, node: Node | None) -> None:
        """Queue the node if it is now an idle leaf; remove it and its like if it holds nothing."""
        while node is not None and not node.children and not node.pins:
            if any(map(len, node.pages)):
                if self.full:
                    self.leaves.put(node, self.policy.rank(node))
                return
            node = self._remove(node)

    def clear(self) -> None:
        """Forget every prefix. Pages that are held stay with their holders."""
        evicted = list(self.num_evicted)
        for node in reversed(list(self.nodes())):
            self._remove(node)
        self.num_evicted = evicted

    def _remove(self, node: Node) -> Node | None:
        for observer in self.observers:
            observer.cutting(node, node.start)
        for t, pages in enumerate(node.pages):
            self._forget(t, pages)
        self.leaves.discard(node)
        for lane in self.lanes:
            lane.queue.discard(node)
        parent = node.parent
        del (parent.children if parent else self.roots)[node.edge]
        if parent is not None and parent.last_used < node.last_used:
            parent.last_used = node.last_used
        # A stale heap entry may outlive the node, so leave it nothing large to keep alive.
        node.parent, node.key, node.pages = None, bytearray(), []
        self.num_nodes -= 1
        return parent
