"""The key that a sequence's tokens are matched by.

Positions here are *columns*: indices of pages within a sequence.
"""

import numpy as np

from kvjax.prefix.nodes import Node


class PrefixKey:
    """A sequence's columns up to `end`, as bytes.

    Args:
        data: int32 ids from the column `start` on. It may go on past `end`.
        marks: See `identity.page_marks`. A marked column always starts a node.
    """

    __slots__ = ("data", "end", "marks", "page_bytes", "start")

    def __init__(
        self, data: bytes, start: int, end: int, page_bytes: int, marks: dict[int, bytes]
    ) -> None:
        self.data, self.start, self.end = data, start, end
        self.page_bytes, self.marks = page_bytes, marks

    @classmethod
    def of_pairs(
        cls, ids: bytes, start: int, end: int, page_size: int, marks: dict[int, bytes]
    ) -> "PrefixKey":
        """The key in which each of a sequence's ids is joined with its successor."""
        own = np.frombuffer(ids, np.int32)[start * page_size : end * page_size + 1]
        return cls(
            np.stack([own[:-1], own[1:]], axis=1).tobytes(), start, end, 8 * page_size, marks
        )

    def until(self, end: int) -> "PrefixKey":
        return PrefixKey(self.data, self.start, end, self.page_bytes, self.marks)

    def edge(self, column: int) -> bytes:
        """The name that a node starting at `column` has among its siblings."""
        offset = (column - self.start) * self.page_bytes
        page = self.data[offset : offset + self.page_bytes]
        return page + self.marks.get(column, b"") if self.marks else page

    def run_end(self, column: int) -> int:
        """Where a node that starts at `column` has to end at the latest."""
        return min(self.end, next((mark for mark in self.marks if mark > column), self.end))

    def view(self, start: int, end: int) -> memoryview:
        size = self.page_bytes
        return memoryview(self.data)[(start - self.start) * size : (end - self.start) * size]

    def agrees_until(self, node: Node) -> int:
        """The first column, from the node's start on, that the key and the node do not share."""
        end = self.run_end(node.start) if self.marks else self.end
        offset = (node.start - self.start) * self.page_bytes
        if node.end <= end and self.data.startswith(node.key, offset):
            return node.end
        count = (min(end, node.end) - node.start) * self.page_bytes // 4
        mine = np.frombuffer(self.data, np.int32, count, offset)
        differs = mine != np.frombuffer(node.key, np.int32, count)
        first = int(differs.argmax())
        return node.start + (first if differs[first] else count) * 4 // self.page_bytes
