"""The cached pages of windows, states and encoders, which a node can lose while it stays."""

import bisect
import math

from kvjax.allocators.free_list import Pages
from kvjax.planning.retention import Retention
from kvjax.prefix.arenas import Arena
from kvjax.prefix.nodes import NEVER, Node
from kvjax.prefix.rules.base import Context, Rule

SPARE, GATHERING, KEPT = range(3)
"""The first part of a rank in an arena's queue. See `Node.kept_from`, and `min_batch`."""


class PartialRule(Rule):
    """A rule of which a sequence needs only the last columns of its path.

    Locking a node would protect more than that, so a sequence also *pins* each node whose pages it
    uses, from some column to the node's end. The pages before the first pin are evictable.
    """

    def __init__(
        self, index: int, groups: range, retention: Retention, arena: Arena, context: Context
    ) -> None:
        super().__init__(index, groups, retention, arena, context)
        self.pins: dict[Node, list[int]] = {}
        """The column at which each pin of a node starts, in ascending order."""
        self.num_evictable = 0
        self.min_batch = (
            retention.num_tokens // (8 * context.page_size) if retention.is_local else 0
        )
        """A window that slides through a node leaves it one spare column at a time. They gather
        until there are this many, since evicting each alone would cost more than the step."""

    def first_cached(self, node: Node) -> int:
        """The first column for which the node has pages; its end if it has none."""
        return node.end - len(node.pages[self.index]) // self.width

    def num_pinned(self, node: Node) -> int:
        pins = self.pins.get(node)
        return node.end - pins[0] if pins else 0

    def pin(self, node: Node, column: int) -> None:
        pins = self.pins.setdefault(node, [])
        before = pins[0] if pins else node.end
        bisect.insort(pins, column)
        if column < before:
            self.num_evictable -= (before - column) * self.width
            self._requeue(node)

    def move_pin(self, node: Node, old: int, new: int = NEVER) -> None:
        """Let a pin start at a later column. From the node's end on, it is gone."""
        pins = self.pins[node]
        before = pins[0]
        del pins[0 if old == before else bisect.bisect_left(pins, old)]
        if new < node.end:
            bisect.insort(pins, new)
        elif not pins:
            del self.pins[node]
        if (gain := (pins[0] if pins else node.end) - before) > 0:
            self.num_evictable += gain * self.width
            had = before - node.end + len(node.pages[self.index]) // self.width
            # Only in these cases can the rank change.
            if not had or not pins or had < self.min_batch <= had + gain:
                self._requeue(node)

    def add(self, node: Node, pages: Pages) -> None:
        super().add(node, pages)
        self.num_evictable += len(pages)
        self._requeue(node)

    def split(self, upper: Node, lower: Node) -> None:
        super().split(upper, lower)
        if not upper.pages[self.index]:
            return
        if (pins := self.pins.get(lower)) and (count := bisect.bisect_left(pins, lower.start)):
            self.pins[upper], pins[:count] = pins[:count], [lower.start] * count
        if (rank := self.arena.queue.rank((lower, self.index))) is not None:
            self.arena.queue.put((upper, self.index), rank)
        self._requeue(lower)

    def detach(self, node: Node, count: int) -> Pages:
        pages = super().detach(node, count)
        self.num_evictable -= len(pages)
        if not node.pages[self.index]:
            self.arena.queue.discard((node, self.index))
        return pages

    # Resuming.

    def last_resumable(self, node: Node, limit: int) -> int:
        """The last column up to `limit` at which the path to `node` has all that is needed."""
        fallback = self._last_fresh_start(limit)
        end = needed = None
        while node.end > fallback:
            first = self.first_cached(node)
            if first < node.end and first < limit:
                if end is None or needed is None:
                    end = node.end if node.end < limit else limit
                    needed = self.first_column(end)
                if first <= needed:
                    return end if end > fallback else fallback
            if first > node.start:
                end = None
            assert node.parent is not None
            node = node.parent
        return fallback

    def _last_fresh_start(self, limit: int) -> int:
        """The last column up to `limit` from which a sequence can go on without any page."""
        if self.first_column(limit) == limit:
            return limit
        if (chunk := self.retention.chunk) is None:
            return 0
        return limit - limit % (math.lcm(chunk, self.page_size) // self.page_size)

    def keep(self, node: Node, clock: int) -> None:
        """Rank the pages that are needed to resume at the node's end behind all spare ones."""
        first = self.first_column(node.end)
        while node.end > first:
            self.mark_kept(node, first, clock)
            assert node.parent is not None
            node = node.parent

    def stop_keeping(self, node: Node, branch_end: int) -> None:
        """Undo `keep`, except for the nodes up to a branch, which may need them too."""
        first = max(self.first_column(node.end), branch_end)
        while node.end > first:
            node.kept_from[self.index] = NEVER
            self._requeue(node)
            assert node.parent is not None
            node = node.parent

    def mark_kept(self, node: Node, first: int, clock: int) -> None:
        """Note that the node's columns from `first` on are worth keeping."""
        node.last_used = clock
        if first < node.kept_from[self.index]:
            node.kept_from[self.index] = first
        if self.first_cached(node) >= node.kept_from[self.index]:
            self.arena.queue.discard((node, self.index))
            self._requeue(node)

    # Eviction.

    def evict(self, node: Node, num_pages: int) -> None:
        """Free about that many of a queued node's first pages: only spare ones, if it has any."""
        if not node.is_private:
            for listener in self.context.listeners:
                listener.losing(node, self.index)
        pages, first = node.pages[self.index], self.first_cached(node)
        end = node.end - self.num_pinned(node)
        if first < (kept_from := node.kept_from[self.index]) < end:
            end = kept_from
        count = min(-(-num_pages // self.width), end - first) * self.width
        self.give(pages[:count])
        node.pages[self.index] = pages[count:]
        self.num_evictable -= count
        self.num_evicted += count
        self._requeue(node)

    def _requeue(self, node: Node) -> None:
        queue, item, first = self.arena.queue, (node, self.index), self.first_cached(node)
        pins = self.pins.get(node)
        if first >= (pins[0] if pins else node.end):
            queue.discard(item)
            return
        kind, rank = KEPT, queue.rank(item)
        if first < node.kept_from[self.index]:
            kind = GATHERING if pins and pins[0] - first < self.min_batch else SPARE
        if rank is None or rank[0] != kind:
            queue.put(item, (kind, self.context.rank(node) if kind == KEPT else 0))
