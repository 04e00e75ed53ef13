"""Tells a cache-aware router which prefixes this replica holds."""

import dataclasses
from typing import Literal

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.manager.guard import Guard, exclusive
from kvjax.manager.manager import CacheManager
from kvjax.planning.limits import check_int
from kvjax.prefix.hashes import node_digests
from kvjax.prefix.host import HostWatcher
from kvjax.prefix.nodes import Node
from kvjax.prefix.radix import RadixTree

Tier = Literal["device", "host"]


@dataclasses.dataclass(frozen=True)
class PageEvent:
    """Consecutive pages of one prefix have entered or left a tier, or all are to be forgotten."""

    kind: Literal["stored", "removed", "cleared"]
    tier: Tier
    hashes: tuple[str, ...] = ()
    """Chained over the ids, salt, adapter and content, and the same in every process."""
    parent_hash: str = ""
    """The page before the first. A prefix starts from a hash of its salt and adapter."""
    token_ids: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    """For `stored`: the pages' ids."""


class PageEvents:
    """Collects a manager's events until they are drained. Without one, nothing is hashed.

    They follow the full-attention pages. A window or state that a hit also needs may be gone.

    Args:
        max_pages: If events for more pages than this are waiting, they are dropped, and the next
            `drain` describes the whole cache anew, as the first one does.
    """

    _guard: Guard
    _recorder: "_Recorder"

    def __init__(self, manager: CacheManager, *, max_pages: int = 1 << 18) -> None:
        if not isinstance(manager, CacheManager):
            raise InvalidArgumentError(f"Expected a CacheManager, not {type(manager).__name__}.")
        self._guard = manager._guard
        self._recorder = _Recorder(manager, check_int("max_pages", max_pages, 1))

    @exclusive
    def drain(self) -> list[PageEvent]:
        """The events since the last call, oldest first."""
        return self._recorder.drain()

    @exclusive
    def close(self) -> None:
        """Stop collecting."""
        self._recorder.close()


class _Recorder(HostWatcher):
    def __init__(self, manager: CacheManager, max_pages: int) -> None:
        self._tree: RadixTree = manager._tree
        self._max_pages, self._stride = max_pages, 1 + manager.plan.pair_keys
        self._track = (*self._tree.full, *manager._table.paged, *manager._table.stateful)[0]
        self._digests: dict[Node, list[bytes]] = {}
        self._events: list[PageEvent] | None = None
        """None while the next `drain` is to describe everything."""
        self._num_pages = 0
        self._tree.observers.append(self)

    def drain(self) -> list[PageEvent]:
        if self not in self._tree.observers:
            raise InvalidArgumentError("These PageEvents are closed. Make new ones.")
        events = self._describe_all() if self._events is None else self._events
        self._events, self._num_pages = [], 0
        return events

    def close(self) -> None:
        if self in self._tree.observers:
            self._tree.observers.remove(self)
        self._events = None
        self._digests.clear()

    def _describe_all(self) -> list[PageEvent]:
        events = [PageEvent("cleared", "device"), PageEvent("cleared", "host")]
        for node in self._tree.nodes():
            self._hash(node)
            events += self._runs("stored", "device", node, np.arange(node.end - node.start))
        for node in self._tree.host.cold.nodes() if self._tree.host else ():
            offsets = np.flatnonzero(node.host.pages[self._track])
            events += self._runs("stored", "host", node, offsets)
        return events

    # What the tree and the host tier report.

    def added(self, node: Node) -> None:
        if self._events is not None:
            self._hash(node)
            self._note("stored", "device", node, np.arange(node.end - node.start))

    def split(self, upper: Node, lower: Node) -> None:
        if self._events is not None:
            digests, count = self._digests[lower], upper.end - upper.start
            self._digests[upper], self._digests[lower] = digests[:count], digests[count:]

    def cutting(self, node: Node, end: int) -> None:
        self._note("removed", "device", node, np.arange(end, node.end) - node.start)
        if end == node.start:
            self._digests.pop(node, None)
        elif self._events is not None:
            del self._digests[node][end - node.start :]

    def host_changed(self, node: Node, t: int, offsets: np.ndarray, is_stored: bool) -> None:
        if t == self._track:
            self._note("stored" if is_stored else "removed", "host", node, offsets)

    def _hash(self, node: Node) -> None:
        prior = self._digests[node.parent][-1] if node.parent else b""
        self._digests[node] = node_digests(node, prior, self._tree.page_bytes)

    def _note(
        self, kind: Literal["stored", "removed"], tier: Tier, node: Node, offsets: np.ndarray
    ) -> None:
        if self._events is not None:
            self._events += self._runs(kind, tier, node, offsets)
            self._num_pages += len(offsets)
            if self._num_pages > self._max_pages:
                self._events = None
                self._digests.clear()

    def _runs(
        self, kind: Literal["stored", "removed"], tier: Tier, node: Node, offsets: np.ndarray
    ) -> list[PageEvent]:
        """An event for each unbroken run of these columns, counted from the node's start."""
        if node.parent is None or not len(offsets):
            return []
        host, size, events = self._tree.host, self._tree.page_bytes, []
        find = host.cold.digests if host and tier == "host" else self._digests.__getitem__
        digests = find(node)
        for run in np.split(offsets, np.flatnonzero(np.diff(offsets) > 1) + 1):
            start, end = int(run[0]), int(run[-1]) + 1
            parent = digests[start - 1] if start else find(node.parent)[-1]
            key = node.key[start * size : end * size] if kind == "stored" else b""
            ids = np.frombuffer(key, np.int32)[:: self._stride].tolist()
            hashes = tuple(digest.hex() for digest in digests[start:end])
            events.append(PageEvent(kind, tier, hashes, parent.hex(), tuple(ids)))
        return events
