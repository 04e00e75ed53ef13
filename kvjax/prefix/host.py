"""Which host pages hold which columns of the tree, and which of them go first. Moves no bytes."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvjax.allocators.ledger import PageLedger
from kvjax.prefix.cold import ColdNodes
from kvjax.prefix.nodes import Node, PrefixKey
from kvjax.prefix.queue import EvictionQueue
from kvjax.prefix.radix import KEPT, Lane, RadixTree
from kvjax.prefix.survey import Prefix

# The order of eviction: windows and states that were merely passed on the way; copies that the
# device would make again before evicting; the ends of prefixes that it has lost; copies that it
# would not make again; the middles of prefixes.
_SPARE, _REPEATABLE, _LAST_COPY, _SECOND_COPY, _INNER = range(5)


class HostWatcher(abc.ABC):
    """An observer of the tree that also wants to know about the host."""

    @abc.abstractmethod
    def host_changed(self, node: Node, t: int, offsets: np.ndarray, is_stored: bool) -> None: ...


class HostIndex:
    """Follows the tree as its observer.

    Args:
        ledgers: By track, the ledger of its arena's host pages.
        writes_back: Whether the device's pages are copied here when it evicts them.
    """

    def __init__(self, tree: RadixTree, ledgers: Sequence[PageLedger], writes_back: bool) -> None:
        self._second_copy = _REPEATABLE if writes_back else _SECOND_COPY
        self.tree, self.ledgers, self.cold = tree, tuple(ledgers), ColdNodes(tree)
        self.queues = {ledger: EvictionQueue() for ledger in ledgers}
        self.num_evicted = 0
        self.published: Callable[[Node, int, np.ndarray], None] | None = None
        """Is told of a node, a track and the device pages that it has gained."""
        self.evicting: Callable[[Node, Sequence[int], int], None] | None = None
        """Is told of a node that is about to lose these tracks' device pages from a column on."""
        self.unsaved: dict[Node, None] = {}
        """Warm nodes that may have pages to copy to the host, oldest first."""
        self._tracks = {
            ledger: [t for t, other in enumerate(ledgers) if other is ledger] for ledger in ledgers
        }
        for node in tree.nodes():
            node.host = self.cold.new_record(node)
        tree.observers.append(self)
        tree.host = self

    def detach(self) -> None:
        self.clear()
        self.tree.observers.remove(self)
        self.tree.host = None

    # What the tree tells it.

    def align(self, parent: Node, key: PrefixKey, end: int) -> int:
        """Where a new child of `parent` has to end so as to replace a cold one exactly."""
        twin = parent.host.cold.get(key.edge(parent.end))
        if twin is None:
            return end
        if (end := key.agrees_until(twin)) < twin.end:
            self.cold.split(twin, end)
            self._settle(twin)
        return end

    def added(self, node: Node) -> None:
        if (twin := self.cold.warm(node)) is not None:
            self._dequeue(twin)
            self._requeue(node)

    def split(self, upper: Node, lower: Node) -> None:
        upper.host = lower.host.take_front(upper.end - upper.start)
        self._requeue(upper)
        self._requeue(lower)
        if lower in self.unsaved:
            self.unsaved[upper] = None

    def gained(self, node: Node, t: int, pages: np.ndarray) -> None:
        if node in self.queues[self.ledgers[t]]:
            self._requeue(node)
        if self.published is not None:
            self.published(node, t, pages)

    def losing(self, node: Node, lane: Lane) -> None:
        self._note_kept(node, lane)
        if self.evicting is not None:
            self.evicting(node, lane.tracks, node.start)

    def lost(self, node: Node) -> None:
        self._requeue(node)

    def cutting(self, node: Node, end: int) -> None:
        for lane in self.tree.lanes:
            self._note_kept(node, lane)
        if self.evicting is not None:
            self.evicting(node, range(len(self.ledgers)), end)
        if end == node.start:
            self.unsaved.pop(node, None)
            self._dequeue(node)
            if node.host.is_empty():
                return
        cold = self.cold.cool(node, end)
        if (child := self.cold.absorb_child(cold)) is not None:
            self._dequeue(child)
        if end > node.start:
            self._requeue(node)
        self._settle(cold)

    def _note_kept(self, node: Node, lane: Lane) -> None:
        if node in lane.queue:
            kept, is_kept = node.host.kept, lane.queue.rank(node)[0] == KEPT
            node.host.kept = kept.union(lane.tracks) if is_kept else kept.difference(lane.tracks)

    # Adding pages.

    def take(self, t: int, count: int) -> np.ndarray:
        """Evict until `count` host pages are free, and hold them. That many must be available."""
        ledger = self.ledgers[t]
        queue = self.queues[ledger]
        while (shortfall := count - len(ledger.free)) > 0:
            node = queue.first()
            assert node is not None
            # The device half uses nodes without saying so.
            if (rank := self._rank(node, ledger)) != queue.rank(node):
                queue.put(node, rank)
            else:
                self._evict(node, ledger, rank[0], shortfall)
        return ledger.take(count)

    def place(self, node: Node, t: int, offsets: np.ndarray, pages: np.ndarray) -> None:
        """Cache held host pages at these offsets from the node's start, where it has none."""
        have = node.host.pages[t]
        if len(offsets) and offsets.max() >= len(have):  # an encoder's length is not the node's
            node.host.pages[t] = have = np.pad(have, (0, int(offsets.max()) + 1 - len(have)))
        is_new = have[offsets] == 0
        if is_new.any():
            have[offsets[is_new]] = pages[is_new]
            self.ledgers[t].cache(pages[is_new])
            self._requeue(node)
            self._announce(node, t, offsets[is_new], True)

    def insert(self, prefix: Prefix, t: int, columns: np.ndarray, pages: np.ndarray) -> None:
        """Like `place`, for ascending columns of a prefix that the tree need not have."""
        is_encoder = self.tree.tracks[t].retention.kind == "encoder"
        key = dataclasses.replace(prefix.key, end=0 if is_encoder else int(columns[-1]) + 1)
        path = self.cold.insert(prefix.namespace, key)
        for node in path:
            inside = (
                slice(None) if is_encoder else slice(*columns.searchsorted([node.start, node.end]))
            )
            node.last_used = self.tree.clock
            if len(columns[inside]):
                if t not in self.tree.full:
                    node.host.kept |= {t}
                self.place(node, t, columns[inside] - node.start, pages[inside])
        # A split moves pages to a new node, and a new child makes a leaf an inner node.
        for node in [*path, *(child for last in path[-2:] for child in last.host.cold.values())]:
            self._settle(node)

    # Removing pages.

    def revoke(self, t: int, pages: np.ndarray) -> None:
        """Forget host pages wherever they are. This scans the tree: it is for failed copies."""
        for node in list(self.cold.nodes()):
            if (found := np.flatnonzero(np.isin(node.host.pages[t], pages))).size:
                self._drop(node, t, found)
                self._settle(node)

    def clear(self) -> None:
        for node in list(self.cold.nodes()):
            for t, pages in enumerate(node.host.pages):
                self._drop(node, t, np.flatnonzero(pages))
            node.host.cold.clear()
        self.cold.roots.clear()
        self.unsaved.clear()
        self.queues = {ledger: EvictionQueue() for ledger in self.ledgers}

    def _evict(self, node: Node, ledger: PageLedger, kind: int, shortfall: int) -> None:
        tracks = [t for t in self._tracks[ledger] if node.host.pages[t].any()]
        full = [t for t in tracks if t in self.tree.full]
        if kind == _SPARE:
            tracks = [t for t in tracks if t not in full]
        count = max(1, shortfall // len(tracks))
        if kind == _SPARE or not full:
            # A window is of use up to its end, so it shrinks from the front.
            lost = {t: np.flatnonzero(node.host.pages[t])[:count] for t in tracks}
        else:
            # What follows a hole in full attention is of no use, in whichever arena it is.
            cut = np.flatnonzero(node.host.pages[full[0]])[-count:][0]
            tracks = list(range(len(self.ledgers))) if kind == _LAST_COPY else tracks
            lost = {t: cut + np.flatnonzero(node.host.pages[t][cut:]) for t in tracks}
        for t, offsets in lost.items():
            self._drop(node, t, offsets)
            self.num_evicted += len(offsets)
        self._settle(node)

    def _drop(self, node: Node, t: int, offsets: np.ndarray) -> None:
        if len(offsets):
            self.ledgers[t].uncache(node.host.pages[t][offsets])
            node.host.pages[t][offsets] = 0
            self._announce(node, t, offsets, False)

    def _announce(self, node: Node, t: int, offsets: np.ndarray, is_stored: bool) -> None:
        for observer in self.tree.observers:
            if isinstance(observer, HostWatcher):
                observer.host_changed(node, t, offsets, is_stored)

    def _settle(self, node: Node | None) -> None:
        """Queue the node anew; remove it and its like if it is cold and holds nothing."""
        while node is not None and node.host.is_cold and node.host.is_empty():
            self._dequeue(node)
            node = self.cold.remove(node)
        if node is not None:
            self._requeue(node)

    # The queues.

    def has_pages(self, node: Node, ledger: PageLedger) -> bool:
        return any(np.count_nonzero(node.host.pages[t]) for t in self._tracks[ledger])

    def _requeue(self, node: Node) -> None:
        for ledger, queue in self.queues.items():
            if self.has_pages(node, ledger):
                queue.put(node, self._rank(node, ledger))
            else:
                queue.discard(node)

    def _dequeue(self, node: Node) -> None:
        for queue in self.queues.values():
            queue.discard(node)

    def _rank(self, node: Node, ledger: PageLedger) -> tuple[int, Any]:
        for lane in self.tree.lanes:
            self._note_kept(node, lane)
        record, full = node.host, self.tree.full
        tracks = [t for t in self._tracks[ledger] if np.count_nonzero(record.pages[t])]
        if any(t not in full and t not in record.kept for t in tracks):
            return _SPARE, node.last_used
        if any(len(node.pages[t]) for t in tracks):
            return self._second_copy, node.last_used
        if record.cold and any(t in full for t in tracks):
            return _INNER, -node.end
        return _LAST_COPY, self.tree.policy.rank(node)
