"""Tells a cache-aware router which prefixes this replica holds."""

import dataclasses
from typing import Literal

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.manager.guard import Guarded, exclusive
from kvjax.manager.manager import CacheManager, books_of
from kvjax.planning.limits import check_int
from kvjax.prefix.hashes import node_digests
from kvjax.prefix.nodes import Node, TreeListener
from kvjax.prefix.tree import Tree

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


class PageEvents(Guarded):
    """Collects a manager's events until they are drained. Without one, nothing is hashed.

    They follow the full-attention pages. A window or state that a hit also needs may be gone.

    Args:
        max_pages: If events for more pages than this are waiting, they are dropped, and the next
            `drain` describes the whole cache anew, as the first one does.
    """

    def __init__(self, manager: CacheManager, *, max_pages: int = 1 << 18) -> None:
        if not isinstance(manager, CacheManager):
            raise InvalidArgumentError(f"Expected a CacheManager, not {type(manager).__name__}.")
        books = books_of(manager)
        super().__init__(books.guard)
        self._recorder = _Recorder(books.tree, check_int("max_pages", max_pages, 1))

    @exclusive
    def drain(self) -> list[PageEvent]:
        """The events since the last call, oldest first."""
        return self._recorder.drain()

    @exclusive
    def close(self) -> None:
        """Stop collecting."""
        self._recorder.close()


class _Recorder(TreeListener):
    def __init__(self, tree: Tree, max_pages: int) -> None:
        self._tree, self._max_pages = tree, max_pages
        self._group = (*tree.full, *tree.paged, *tree.states)[0].groups.start
        self._events: list[PageEvent] | None = None
        """None while the next `drain` is to describe everything."""
        self._num_pages = 0
        tree.listeners.append(self)

    def drain(self) -> list[PageEvent]:
        if self not in self._tree.listeners:
            raise InvalidArgumentError("These PageEvents are closed. Make new ones.")
        events = self._describe_all() if self._events is None else self._events
        self._events, self._num_pages = [], 0
        return events

    def close(self) -> None:
        if self in self._tree.listeners:
            self._tree.listeners.remove(self)
        self._events = None

    def _describe_all(self) -> list[PageEvent]:
        events = [PageEvent("cleared", "device"), PageEvent("cleared", "host")]
        for node in self._tree.nodes():
            if node.on_device:
                events += self._runs("stored", "device", node, np.arange(node.end - node.start))
            if node.host_pages:
                offsets = np.flatnonzero(node.host_pages[self._group])
                events += self._runs("stored", "host", node, offsets)
        return events

    # What the tree reports.

    def came_on_device(self, node: Node) -> None:
        self._note("stored", "device", node, np.arange(node.end - node.start))

    def cutting(self, node: Node, column: int) -> None:
        self._note("removed", "device", node, np.arange(column, node.end) - node.start)

    def host_changed(self, node: Node, group: int, offsets: np.ndarray, is_stored: bool) -> None:
        if group == self._group:
            self._note("stored" if is_stored else "removed", "host", node, offsets)

    def was_reset(self) -> None:
        self._events = None

    def _note(
        self, kind: Literal["stored", "removed"], tier: Tier, node: Node, offsets: np.ndarray
    ) -> None:
        if self._events is not None:
            self._events += self._runs(kind, tier, node, offsets)
            self._num_pages += len(offsets)
            if self._num_pages > self._max_pages:
                self._events = None

    def _runs(
        self, kind: Literal["stored", "removed"], tier: Tier, node: Node, offsets: np.ndarray
    ) -> list[PageEvent]:
        """An event for each unbroken run of these columns, counted from the node's start."""
        if node.parent is None or not len(offsets):
            return []
        size, events = self._tree.page_bytes, []
        digests = [node_digests(node.parent, size)[-1], *node_digests(node, size)]
        ids_per_token = size // 4 // self._tree.page_size
        for run in np.split(offsets, np.flatnonzero(np.diff(offsets) > 1) + 1):
            start, end = int(run[0]), int(run[-1]) + 1
            key = node.key[start * size : end * size] if kind == "stored" else b""
            ids = np.frombuffer(key, np.int32)[::ids_per_token].tolist()
            hashes = tuple(digest.hex() for digest in digests[start + 1 : end + 1])
            events.append(PageEvent(kind, tier, hashes, digests[start].hex(), tuple(ids)))
        return events
