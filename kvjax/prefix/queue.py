"""A priority queue of nodes that are waiting to be evicted."""

import heapq
from typing import Any

from kvjax.prefix.nodes import Node

_Entry = tuple[Any, int, Node]


class EvictionQueue:
    """A heap with removal. The lowest rank is first, and equal ranks keep their order."""

    def __init__(self) -> None:
        self._heap: list[_Entry] = []
        self._entries: dict[Node, _Entry] = {}
        self._num_puts = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, node: Node) -> bool:
        return node in self._entries

    def rank(self, node: Node) -> Any:
        return self._entries[node][0]

    def put(self, node: Node, rank: Any) -> None:
        """Add a node, or give it a new rank."""
        self._num_puts += 1
        entry = self._entries[node] = (rank, self._num_puts, node)
        heapq.heappush(self._heap, entry)
        # Replaced entries stay in the heap until they surface or outnumber the rest.
        if len(self._heap) > 2 * len(self._entries) + 64:
            self._heap = list(self._entries.values())
            heapq.heapify(self._heap)

    def discard(self, node: Node) -> None:
        self._entries.pop(node, None)

    def first(self) -> Node | None:
        heap = self._heap
        while heap:
            node = heap[0][2]
            if self._entries.get(node) is heap[0]:
                return node
            heapq.heappop(heap)
        return None
