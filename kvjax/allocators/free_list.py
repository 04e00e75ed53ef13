"""The free list that every allocator draws on."""

import numpy as np


class FreeList:
    """A stack of the page ids `1 .. num_pages - 1`. Page 0 is reserved for padding.

    It trusts its callers: they check that enough pages are free and give back only what they took.
    """

    def __init__(self, num_pages: int) -> None:
        self.capacity = num_pages - 1
        self._stack = np.empty(self.capacity, np.intp)
        self._top = 0
        self.assign(np.arange(1, num_pages))

    def __len__(self) -> int:
        return self.capacity - self._top

    def take(self, count: int) -> np.ndarray:
        """Remove and return the first `count` pages."""
        assert 0 <= count <= self.capacity - self._top
        start, self._top = self._top, self._top + count
        return self._stack[start : self._top].copy()

    def give(self, pages: np.ndarray) -> None:
        """Put `pages` in front, in their order."""
        assert len(pages) <= self._top
        end, self._top = self._top, self._top - len(pages)
        self._stack[self._top : end] = pages

    def peek(self) -> np.ndarray:
        """A copy of the free pages, in the order in which they would be taken."""
        return self._stack[self._top :].copy()

    def assign(self, pages: np.ndarray) -> None:
        """Make `pages` the whole list."""
        self._top = self.capacity
        self.give(pages)
