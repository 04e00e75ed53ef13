"""Who keeps each page of an arena alive."""

from collections.abc import Callable

import numpy as np

from kvjax.allocators.free_list import FreeList


class PageLedger:
    """Reference counts over a free list.

    A page is *held* by any number of sequences, steps or transfers, and *cached* by at most one
    tree node. It returns to the free list at the moment it is neither, and nothing else frees a
    page, so eviction cannot take a page that is in use. Unless a method says otherwise, the pages
    passed to it are distinct.
    """

    def __init__(self, name: str, num_pages: int) -> None:
        self.name = name
        self.free = FreeList(num_pages)
        self.capacity = num_pages - 1
        self.holders = np.zeros(num_pages, np.int32)
        self.cached = np.zeros(num_pages, np.bool_)
        self.num_held = 0

    @property
    def num_available(self) -> int:
        """Pages that are free or evictable."""
        return self.capacity - self.num_held

    @property
    def num_evictable(self) -> int:
        return self.num_available - len(self.free)

    def take(self, count: int) -> np.ndarray:
        """Take free pages, each with one holder."""
        pages = self.free.take(count)
        self.holders[pages] = 1
        self.num_held += count
        return pages

    def hold(self, pages: np.ndarray) -> None:
        """Add a holder to pages that are already held or cached."""
        holders = self.holders[pages]
        self.num_held += len(pages) - int(np.count_nonzero(holders))
        self.holders[pages] = holders + 1

    def drop(self, pages: np.ndarray, times: int | np.ndarray = 1) -> None:
        holders = self.holders[pages] - times
        self.holders[pages] = holders
        idle = pages[holders == 0] if np.count_nonzero(holders) else pages
        self.num_held -= len(idle)
        cached = self.cached[idle]
        if np.count_nonzero(cached) < len(idle):
            self._give(idle[~cached])

    def drop_each(self, pages: np.ndarray) -> None:
        """Like `drop`, where a page may be listed once for each of several holders."""
        if np.count_nonzero(self.holders[pages] > 1):
            self.drop(*np.unique(pages, return_counts=True))
        else:
            self.drop(pages)

    def cache(self, pages: np.ndarray) -> None:
        self.cached[pages] = True

    def uncache(self, pages: np.ndarray) -> None:
        self.cached[pages] = False
        holders = self.holders[pages]
        self._give(pages[holders == 0] if np.count_nonzero(holders) else pages)

    def must_copy(self, pages: np.ndarray) -> np.ndarray:
        """Which of these holders need a copy of their page before they all write to it.

        A page is listed once per writer. If nobody else has it, its first writer keeps it.
        """
        holders, cached = self.holders[pages], self.cached[pages]
        shared = (holders > 1) | cached
        if np.count_nonzero(holders > 1) > 1:
            _, first, writers = np.unique(pages, return_index=True, return_counts=True)
            shared[first] = (holders[first] > writers) | cached[first]
        return shared

    def restore_point(self) -> Callable[[], None]:
        """Return a function that undoes any `drop` made from now on. This copies the books."""
        free, holders, num_held = self.free.peek(), self.holders.copy(), self.num_held

        def restore() -> None:
            self.free.assign(free)
            self.holders, self.num_held = holders, num_held

        return restore

    def _give(self, pages: np.ndarray) -> None:
        self.free.give(pages)
