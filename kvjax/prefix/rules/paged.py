"""The rules under which each column of a sequence has a page: full attention, and local."""

from array import array
from typing import Any

import numpy as np

from kvjax.allocators.free_list import Pages
from kvjax.planning.retention import Length
from kvjax.prefix.nodes import NEVER, Node
from kvjax.prefix.rules.base import Holding, TableRule, Write
from kvjax.prefix.rules.partial import PartialRule


class PagedRule(TableRule):
    def first_column(self, end: Length) -> Length:
        return self.retention.first_needed(end * self.page_size) // self.page_size

    def columns_in_step(self, kept: np.ndarray, ends: np.ndarray, encoder_len: int) -> Any:
        return -(-ends // self.page_size) - self.first_column(kept)

    def columns_at(self, length: int, encoder_len: int) -> range:
        size = self.page_size
        return range(self.retention.first_needed(length) // size, -(-length // size))

    def offset(self, held: Holding, column: int) -> int:
        """Where the holding's pages from `column` on start."""
        return (column - held.first) * self.width if column > held.first else 0

    def gather(self, node: Node, first: int) -> Pages:
        """The path's pages for the columns `[first, node.end)`, all of which it must have."""
        parts = []
        while node.end > first:
            parts.append(node.pages[self.index][(first - node.end) * self.width :])
            assert node.parent is not None
            node = node.parent
        pages = parts.pop() if parts else array("i")
        while parts:
            pages += parts.pop()
        return pages

    # The pages of sequences.

    def borrow(self, node: Node, root: Node) -> Holding:
        return Holding(self.gather(node, 0))

    def share(self, held: Holding, node: Node) -> Holding:
        return Holding(held.pages[:], held.first)

    def owned(self, held: Holding, node: Node) -> Pages:
        return held.pages[self.offset(held, node.end) :]

    def release(self, held: Holding, node: Node) -> None:
        if pages := self.owned(held, node):
            self.give(pages)

    def hand_to(self, node: Node, held: Holding) -> int:
        """Give a node the sequence's pages for its columns. Where it has pages already, the
        sequence takes those instead. Returns the first column that so changed, or `NEVER`."""
        start, end = self.offset(held, node.start), self.offset(held, node.end)
        changed_from, theirs = NEVER, node.pages[self.index]
        if theirs and (num_both := min(len(theirs), end - start)):
            self.give(held.pages[end - num_both : end])
            held.pages[end - num_both : end] = theirs[-num_both:]
            changed_from, end = node.end - num_both // self.width, end - num_both
        if start < end:
            self.add(node, held.pages[start:end])
        return changed_from

    def take_over(self, held: Holding, node: Node) -> None:
        """Make the sequence the owner of what it uses of a private node that nobody locks."""
        self.detach(node, self.offset(held, node.end) - self.offset(held, node.start))

    def trim(self, held: Holding, node: Node, num_columns: int) -> None:
        """Drop the columns from `num_columns` on, and free those that the sequence owns."""
        self.give(held.pages[self.offset(held, max(num_columns, node.end)) :])
        del held.pages[self.offset(held, num_columns) :]

    def receive(self, held: Holding, node: Node, columns: range, pages: Pages, root: Node) -> None:
        held.pages += pages

    # Steps.

    def num_wanted(self, held: Holding, write: Write) -> int:
        first = write.fresh_from if write.fresh_from > held.first else held.first
        return (write.num_columns - first) * self.width

    def entries(self, held: Holding, write: Write, fresh: Pages) -> tuple[int, Pages]:
        start = write.send_from if write.send_from > held.first else held.first
        if start >= write.fresh_from:
            return start, fresh
        kept = held.pages[self.offset(held, start) : self.offset(held, write.fresh_from)]
        return start, kept + fresh

    def copied(self, held: Holding, write: Write) -> Pages:
        """The pages that a step copies to the first of its fresh ones."""
        return held.pages[self.offset(held, write.fresh_from) :]

    def commit(self, held: Holding, write: Write, fresh: Pages, root: Node) -> None:
        held.pages[self.offset(held, write.fresh_from) :] = fresh


class FullRule(PagedRule):
    """Every node on the device has all its pages, and they go only from the ends of leaves."""

    def num_pinned(self, node: Node) -> int:
        return len(node.pages[self.index]) // self.width if node.locks else 0


class LocalRule(PagedRule, PartialRule):
    """Windows, chunks and any other retention that lets a sequence's first pages go."""

    def borrow(self, node: Node, root: Node) -> Holding:
        first = self.first_column(node.end)
        self.use(first, node)
        return Holding(self.gather(node, first), first)

    def share(self, held: Holding, node: Node) -> Holding:
        self.use(held.first, node)
        return super().share(held, node)

    def release(self, held: Holding, node: Node) -> None:
        super().release(held, node)
        self.stop_using(held.first, node)

    def receive(self, held: Holding, node: Node, columns: range, pages: Pages, root: Node) -> None:
        self.slide(held, node, columns.start)
        held.pages += pages

    def use(self, first: int, node: Node, stop: Node | None = None) -> None:
        """Pin the columns from `first` on, in `node` and its ancestors below `stop`."""
        while node is not stop and node.end > first:
            if node.start < node.end:
                self.pin(node, first if first > node.start else node.start)
            assert node.parent is not None
            node = node.parent

    def stop_using(self, first: int, node: Node, stop: Node | None = None) -> None:
        while node is not stop and node.end > first:
            if node.start < node.end:
                self.move_pin(node, first if first > node.start else node.start)
            assert node.parent is not None
            node = node.parent

    def slide(self, held: Holding, node: Node, first: int) -> None:
        """Let go of the columns before `first`."""
        if first <= (old := held.first):
            return
        count = (first - old) * self.width
        if first > node.end:
            self.give(held.pages[self.offset(held, node.end) : count])
        while node.end > old:
            if (start := node.start) < first and start < node.end:
                self.move_pin(node, old if old > start else start, first)
            assert node.parent is not None
            node = node.parent
        del held.pages[:count]
        held.first = first
