"""The tree's nodes and the keys that are matched against them.

Positions here are *columns*: indices of pages within a sequence.
"""

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from kvjax.allocators.ledger import PageLedger
from kvjax.planning.layers import Length, Retention

if TYPE_CHECKING:
    from kvjax.prefix.cold import Residency

NO_PAGES = np.empty(0, np.intp)
NO_PAGES.flags.writeable = False


class Node:
    """The run of columns `[start, end)` that follows its parent's.

    `pages[t]` holds track `t`'s pages for the node's *last* `len(pages[t])` columns, so a hole is
    always at the front. A window keeps the tail that it needs, and a recurrent state is the one
    entry of the last column. A root has no columns; its only pages are an encoder's.
    """

    __slots__ = (
        "children",
        "created",
        "edge",
        "end",
        "host",
        "is_junction",
        "key",
        "last_used",
        "pages",
        "parent",
        "pins",
        "priority",
        "start",
        "uses",
    )
    host: "Residency"
    """Its host pages, and its children that have left the device. Set only with a host tier."""

    def __init__(
        self, parent: "Node | None", edge: bytes, key: bytearray, end: int, num_tracks: int
    ) -> None:
        self.parent = parent
        self.edge = edge
        """The node's name among its siblings: its first page and any mark, or its namespace."""
        self.key = key
        self.start: int = parent.end if parent else 0
        self.end: int = end
        self.children: dict[bytes, Node] = {}
        self.pages = [NO_PAGES] * num_tracks
        self.pins = 0
        """Sequences whose shared prefix ends here. Their ancestors are safe as non-leaves."""
        self.is_junction = False
        """Whether a request has branched off at `end`, which makes it a place worth resuming at."""
        self.uses: float = 0
        self.created = self.last_used = self.priority = 0

    def ancestry(self) -> Iterator["Node"]:
        """This node, its parent, and so on to the root."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def __repr__(self) -> str:
        return f"Node(columns=[{self.start}, {self.end}), pins={self.pins})"


@dataclasses.dataclass(frozen=True)
class Track:
    """One group, as the tree sees it."""

    name: str
    retention: Retention
    ledger: PageLedger
    page_size: int

    def first_column(self, end: Length) -> Length:
        """The first column that a sequence needs in order to go on from column `end`."""
        if self.retention.kind == "state":
            return end - (end > 0)
        return self.retention.first_needed(end * self.page_size) // self.page_size


@dataclasses.dataclass(slots=True)
class PrefixKey:
    """The columns `[start, end)` of a sequence, as bytes. It views the tokens: do not keep it."""

    data: memoryview
    start: int
    end: int
    page_bytes: int
    marks: dict[int, bytes]
    """See `identity.page_marks`. A marked column always starts a node."""

    @classmethod
    def of(
        cls,
        tokens: np.ndarray,
        start: int,
        end: int,
        page_size: int,
        marks: dict[int, bytes],
        pairs: bool = False,
    ) -> "PrefixKey":
        """Cut a key from a sequence's int32 `tokens`. With `pairs`, each joins its successor."""
        first, last = start * page_size, end * page_size
        ids = tokens[first:last]
        if pairs:
            ids = np.stack([ids, tokens[first + 1 : last + 1]], axis=1).ravel()
        return cls(ids.data.cast("B"), start, end, page_size * (8 if pairs else 4), marks)

    def edge(self, column: int) -> bytes:
        offset = (column - self.start) * self.page_bytes
        page = self.data[offset : offset + self.page_bytes].tobytes()
        return page + self.marks.get(column, b"") if self.marks else page

    def run_end(self, column: int) -> int:
        """Where a node that starts at `column` has to end at the latest."""
        if not self.marks:
            return self.end
        return min(self.end, next((mark for mark in self.marks if mark > column), self.end))

    def run(self, start: int, end: int) -> bytearray:
        size = self.page_bytes
        return bytearray(self.data[(start - self.start) * size : (end - self.start) * size])

    def agrees_until(self, node: Node) -> int:
        """The first column, from the node's start on, that the key and the node do not share."""
        offset = (node.start - self.start) * self.page_bytes
        if (end := self.run_end(node.start)) > node.end:
            end = node.end
        mine = self.data[offset : offset + (end - node.start) * self.page_bytes]
        if node.key.startswith(mine):
            return end
        differs = np.frombuffer(mine, np.int32) != np.frombuffer(node.key, np.int32, len(mine) // 4)
        return node.start + int(differs.argmax()) * 4 // self.page_bytes
