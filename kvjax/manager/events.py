"""Tells a cache-aware router which prefixes this replica holds."""

import dataclasses
import itertools
from typing import Literal

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.manager.guard import Guarded, exclusive
from kvjax.manager.manager import CacheManager, books_of
from kvjax.planning.limits import check_int
from kvjax.prefix.hashes import chain, event_seed
from kvjax.prefix.identity import Label, adapter_of
from kvjax.prefix.nodes import Node, TreeListener
from kvjax.prefix.tree import Tree

Tier = Literal["device", "host"]


@dataclasses.dataclass(frozen=True)
class PageEvent:
    """Consecutive pages of one prefix have entered or left a tier, or all are to be forgotten."""

    kind: Literal["stored", "removed", "cleared"]
    tier: Tier
    hashes: tuple[str, ...] = ()
    """As `page_hashes` gives them."""
    parent_hash: str = ""
    """That of the page before the first; empty at the start of a prefix."""
    token_ids: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    """For `stored`: the pages' ids."""
    page_size: int = 0
    adapter: Label = None
    """As given to `admit`. The salt is in the hashes alone."""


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
        self._chains: dict[Node, tuple[int, list[bytes]]] = {}
        """By node: a column at or before its start, the hash before that, and those from it on."""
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
        self.was_reset()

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

    def removed(self, node: Node) -> None:
        self._chains.pop(node, None)

    def was_reset(self) -> None:
        self._events, self._chains = None, {}

    def _hashes(self, node: Node) -> list[bytes]:
        """The hash before the node's first page, and then its pages'."""

        def known(each: Node) -> list[bytes]:
            first, digests = self._chains[each]
            return digests[each.start - first : each.end - first + 1]

        def is_unknown(each: Node) -> bool:
            # A node can lose its first and last columns, or absorb its parent's.
            return each not in self._chains or each.start < self._chains[each][0]

        size = self._tree.page_bytes
        for each in reversed(list(itertools.takewhile(is_unknown, node.ancestry()))):
            prior = event_seed(each.edge) if each.parent is None else known(each.parent)[-1]
            own = chain(prior, each.key, size, {0: each.edge[size:]})
            self._chains[each] = each.start, [prior, *own]
        return known(node)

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
        digests, (*_, root) = self._hashes(node), node.ancestry()
        about = self._tree.page_size, adapter_of(root.edge)
        ids_per_token = size // 4 // self._tree.page_size
        for run in np.split(offsets, np.flatnonzero(np.diff(offsets) > 1) + 1):
            start, end = int(run[0]), int(run[-1]) + 1
            key = node.key[start * size : end * size] if kind == "stored" else b""
            ids = np.frombuffer(key, np.int32)[::ids_per_token].tolist()
            hashes = tuple(digest.hex() for digest in digests[start + 1 : end + 1])
            parent = digests[start].hex() if node.start + start else ""
            events.append(PageEvent(kind, tier, hashes, parent, tuple(ids), *about))
        return events
