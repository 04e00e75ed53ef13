"""What every rule answers, and the records that it works on.

A rule serves all groups of one retention and arena in one pass. In its lists of pages, each column
takes `width` consecutive entries, one for each group.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from kvjax.allocators.free_list import Pages
from kvjax.planning.retention import Length, Retention
from kvjax.prefix.arenas import Arena
from kvjax.prefix.nodes import NO_PAGES, Node, TreeListener


@dataclasses.dataclass(frozen=True)
class Context:
    """What all rules of a tree have in common."""

    page_size: int
    rank: Callable[[Node], Any]
    """The eviction policy."""
    listeners: list[TreeListener]


@dataclasses.dataclass(slots=True)
class Holding:
    """One sequence's pages under one rule."""

    pages: Pages
    first: int = 0
    """The column of the first page. Pages before the end of the sequence's locked node belong to
    the tree, and the rest to the sequence."""
    lender: Node | None = None
    """For a state or an encoder's pages: the node that owns them, unless the sequence does."""
    saved: Pages | None = None
    """A checkpoint that is not in the tree yet. It may be `pages` itself."""


class Write:
    """What one step does to one sequence's pages, as far as the rules need to know."""

    __slots__ = (
        "encoder_len",
        "final_state",
        "fresh_from",
        "num_columns",
        "num_drafts",
        "saved_state",
        "send_from",
        "taken_over",
    )
    fresh_from: int
    """Columns from here on get fresh pages. Any that the sequence has now are copied to them."""
    num_columns: int
    """The columns that the sequence has during the step."""
    send_from: int
    """The first column that the device's tables lack."""
    encoder_len: int
    num_drafts: int
    taken_over: Node | None
    """A private node that the sequence writes to in place, and whose pages it then owns."""
    final_state: int
    """The state to go on from: 0 for that after the sequence's tokens, `1 + i` after draft `i`."""
    saved_state: int | None
    """Likewise, the state to keep as a checkpoint."""


class Rule(abc.ABC):
    """Decides all that depends on a retention, and counts the pages of its groups."""

    def __init__(
        self, index: int, groups: range, retention: Retention, arena: Arena, context: Context
    ) -> None:
        self.index, self.groups, self.width = index, groups, len(groups)
        self.retention, self.arena, self.context = retention, arena, context
        self.home, self.span = arena.home, arena.span
        self.page_size = context.page_size
        self.is_paged = retention.is_paged
        self.num_taken = 0
        """Pages that sequences, steps and nodes have."""
        self.num_evicted = 0

    def take(self, count: int) -> Pages:
        self.num_taken += count
        return self.arena.take(count)

    def give(self, pages: Pages) -> None:
        self.num_taken -= len(pages)
        self.arena.free.give(pages)

    def of_group(self, pages: Pages, group: int) -> np.ndarray:
        """One group's pages out of a list of this rule's."""
        return np.array(pages, np.intp)[group - self.groups.start :: self.width]

    # What a length needs.

    @abc.abstractmethod
    def first_column(self, end: Length) -> Length:
        """The first column that a sequence needs in order to go on from column `end`."""

    @abc.abstractmethod
    def columns_in_step(self, kept: np.ndarray, ends: np.ndarray, encoder_len: int) -> Any:
        """How many columns a sequence has in steps that reach the lengths `ends`, when it has
        kept what is needed to go on from the columns `kept`."""

    @abc.abstractmethod
    def columns_at(self, length: int, encoder_len: int) -> range:
        """The columns that another process needs to go on from `length` tokens."""

    # The pages of nodes.

    def add(self, node: Node, pages: Pages) -> None:
        """Make the node the owner of pages for the columns just before those that it has."""
        have = node.pages[self.index]
        node.pages[self.index] = pages + have if have else pages
        if not node.is_private:
            for listener in self.context.listeners:
                listener.gained(node, self.index, pages)

    def split(self, upper: Node, lower: Node) -> None:
        """Move to a node's new parent the pages of the columns that it has taken over."""
        pages = lower.pages[self.index]
        if (count := len(pages) - (lower.end - lower.start) * self.width) > 0:
            upper.pages[self.index] = pages[:count]
            del pages[:count]

    def detach(self, node: Node, count: int) -> Pages:
        """Remove and return up to `count` of the last pages of a node that no sequence uses."""
        pages = node.pages[self.index]
        if (num_left := len(pages) - count) <= 0:
            node.pages[self.index] = NO_PAGES
            return pages
        last = pages[num_left:]
        del pages[num_left:]
        return last

    @abc.abstractmethod
    def num_pinned(self, node: Node) -> int:
        """How many of the node's last columns some sequence uses."""

    # The pages of sequences. `node` is the one that the sequence has locked.

    @abc.abstractmethod
    def borrow(self, node: Node, root: Node) -> Holding:
        """What a sequence needs to go on from the node's end. The path must have it."""

    @abc.abstractmethod
    def share(self, held: Holding, node: Node) -> Holding:
        """The same pages for a fork. All of them must belong to nodes."""

    @abc.abstractmethod
    def owned(self, held: Holding, node: Node) -> Pages:
        """The pages that the sequence itself owns."""

    @abc.abstractmethod
    def release(self, held: Holding, node: Node) -> None:
        """Free the sequence's own pages, and stop using those of the tree."""

    @abc.abstractmethod
    def num_wanted(self, held: Holding, write: Write) -> int:
        """The fresh pages that a step takes."""

    @abc.abstractmethod
    def commit(self, held: Holding, write: Write, fresh: Pages, root: Node) -> None:
        """The step has been dispatched: the sequence takes its fresh pages."""

    @abc.abstractmethod
    def receive(self, held: Holding, node: Node, columns: range, pages: Pages, root: Node) -> None:
        """Take pages that another process has filled: the last ones of `columns`."""


class TableRule(Rule):
    """A rule whose pages the device finds through request tables."""

    tables: range
    """The places of its groups among those that have a table."""

    @abc.abstractmethod
    def entries(self, held: Holding, write: Write, fresh: Pages) -> tuple[int, Pages]:
        """The first column that a step changes in the tables, and the pages from there on."""
