"""Who keeps each host page of an arena alive."""

import numpy as np

from kvjax.allocators.free_list import FreeList, as_pages


class HostLedger:
    """Reference counts over a free list.

    A host page is *held* by any number of copies and calls to storage, and *cached* by at most one
    tree node. It returns to the free list at the moment it is neither, so eviction cannot take a
    page that a thread still uses. The pages passed to a method are distinct.
    """

    def __init__(self, name: str, capacity: int) -> None:
        self.name, self.capacity = name, capacity
        self.free = FreeList(capacity + 1)
        self.holders = np.zeros(capacity + 1, np.int32)
        self.cached = np.zeros(capacity + 1, np.bool_)
        self.num_held = 0

    @property
    def num_available(self) -> int:
        """Pages that are free or evictable."""
        return self.capacity - self.num_held

    @property
    def num_used(self) -> int:
        return self.capacity - self.free.num_free

    def take(self, count: int) -> np.ndarray:
        """Take free pages, each with one holder."""
        pages = np.array(self.free.take(count), np.intp)
        self.holders[pages] = 1
        self.num_held += count
        return pages

    def hold(self, pages: np.ndarray) -> None:
        """Add a holder to pages that are already held or cached."""
        self.num_held += len(pages) - int(np.count_nonzero(self.holders[pages]))
        self.holders[pages] += 1

    def drop(self, pages: np.ndarray) -> None:
        self.holders[pages] -= 1
        idle = pages[self.holders[pages] == 0]
        self.num_held -= len(idle)
        self.free.give(as_pages(idle[~self.cached[idle]]))

    def cache(self, pages: np.ndarray) -> None:
        self.cached[pages] = True

    def uncache(self, pages: np.ndarray) -> None:
        self.cached[pages] = False
        self.free.give(as_pages(pages[self.holders[pages] == 0]))
