"""A priority queue of what is waiting to be evicted."""

import heapq
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class EvictionQueue(Generic[Item]):
    """A heap with removal. The lowest rank is first, and equal ranks keep their order."""

    def __init__(self) -> None:
        self._heap: list[tuple[Any, int, Item]] = []
        self._entries: dict[Item, tuple[Any, int, Item]] = {}
        self._num_puts = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: Item) -> bool:
        return item in self._entries

    def rank(self, item: Item) -> Any:
        """The item's rank, or None if it is not queued."""
        entry = self._entries.get(item)
        return None if entry is None else entry[0]

    def put(self, item: Item, rank: Any) -> None:
        """Add an item, or give it a new rank."""
        self._num_puts += 1
        entry = self._entries[item] = (rank, self._num_puts, item)
        heapq.heappush(self._heap, entry)
        # Replaced entries stay in the heap until they surface or outnumber the rest.
        if len(self._heap) > 2 * len(self._entries) + 64:
            self._heap = list(self._entries.values())
            heapq.heapify(self._heap)

    def discard(self, item: Item) -> None:
        self._entries.pop(item, None)

    def first(self) -> Item | None:
        heap = self._heap
        while heap:
            item = heap[0][2]
            if self._entries.get(item) is heap[0]:
                return item
            heapq.heappop(heap)
        return None
