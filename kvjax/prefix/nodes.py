"""The tree's nodes, and what others can be told about them.

Positions here are *columns*: indices of pages within a sequence.
"""

import sys
from array import array
from collections.abc import Iterator

import numpy as np

from kvjax.allocators.free_list import Pages

NEVER = sys.maxsize
"""A column or length that no sequence reaches."""
NO_KEY = memoryview(b"")
NO_PAGES: Pages = array("i")
"""Shared by all that have none, so never add to it in place."""


class Node:
    """The run of columns `[start, end)` that follows its parent's.

    `pages[r]` holds rule `r`'s device pages for the node's *last* columns, so a hole is always at
    the front. A recurrent state counts as the last column. A root has no columns, and its only
    pages are an encoder's.
    """

    __slots__ = (
        "children",
        "created",
        "digests",
        "edge",
        "end",
        "host_pages",
        "is_branch",
        "is_private",
        "kept_from",
        "key",
        "last_used",
        "locks",
        "num_device_children",
        "on_device",
        "pages",
        "parent",
        "priority",
        "start",
        "uses",
    )

    def __init__(
        self, parent: "Node | None", edge: bytes, key: memoryview, end: int, num_rules: int
    ) -> None:
        self.parent = parent
        self.edge = edge
        """The node's name among its siblings: its first page and any mark, or its namespace."""
        self.key = key
        """The ids of its columns, as `PrefixKey` has them."""
        self.start: int = parent.end if parent else 0
        self.end: int = end
        self.children: dict[bytes, Node] = {}
        self.pages = [NO_PAGES] * num_rules
        self.kept_from = [NEVER] * num_rules
        """By rule: from this column on, its pages let a request resume where one ended or
        branched. The pages before it are *spare*: a sequence merely passed them."""
        self.host_pages: list[np.ndarray] = []
        """By group: a page of the host tier for each column, 0 for a hole. May be left empty."""
        self.digests: list[bytes] | None = None
        self.on_device = False
        """False for a node that stays only for its host pages, or for those of its descendants."""
        self.num_device_children = 0
        self.is_private = False
        """A private node has no key, so no request can match it. It goes with its last lock."""
        self.locks = 0
        """The sequences that use this node or one of its descendants."""
        self.is_branch = False
        """Whether a request has branched off at `end`, which makes it a place worth resuming at."""
        self.uses: float = 0
        self.created = self.last_used = self.priority = 0

    def ancestry(self) -> Iterator["Node"]:
        """This node, its parent, and so on to the root."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def is_needed_by_host(self, column: int) -> bool:
        """Whether a descendant, or a host page from `column` on, depends on the node's key."""
        if self.children or not self.host_pages:
            return bool(self.children)
        return any(np.count_nonzero(pages[column - self.start :]) for pages in self.host_pages)

    def __repr__(self) -> str:
        return f"Node(columns=[{self.start}, {self.end}), locks={self.locks})"


class TreeListener:
    """Is told of changes to the nodes that requests can match. `rule` is a rule's index."""

    def came_on_device(self, node: Node) -> None:
        """The node is new, or was only on the host. Its pages follow."""

    def gained(self, node: Node, rule: int, pages: Pages) -> None:
        """The node has more device pages."""

    def losing(self, node: Node, rule: int) -> None:
        """The node is about to lose its first device pages of a window, a state or an encoder."""

    def cutting(self, node: Node, column: int) -> None:
        """The node is about to lose all its device pages from `column` on."""

    def split(self, upper: Node, lower: Node) -> None:
        """`upper` is a new parent that has taken over the first columns of `lower`."""

    def changed(self, node: Node) -> None:
        """The node has lost device pages, columns or children, or has absorbed its parent."""

    def removed(self, node: Node) -> None:
        """The node has left the tree."""

    def host_changed(self, node: Node, group: int, offsets: np.ndarray, is_stored: bool) -> None:
        """The columns at these offsets from the node's start have entered or left the host."""

    def was_reset(self) -> None:
        """The tree has been replaced by an empty one."""
