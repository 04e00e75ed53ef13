"""The free list that every allocator draws on."""

from array import array

import numpy as np

Pages = array
"""Page ids as int32. A short `array` is sliced and joined several times faster than NumPy's."""


def as_pages(ids: np.ndarray) -> Pages:
    return array("i", ids.astype(np.int32).tobytes())


class FreeList:
    """A stack of the page ids `1 .. num_pages - 1`. Page 0 is reserved for padding.

    It trusts its callers: they check that enough pages are free and give back only what they took.
    """

    def __init__(self, num_pages: int) -> None:
        self.capacity = self.num_free = num_pages - 1
        self._stack = as_pages(np.arange(1, num_pages, dtype=np.int32))

    def take(self, count: int) -> Pages:
        """Remove and return the first `count` pages."""
        top = self.capacity - self.num_free
        self.num_free -= count
        assert self.num_free >= 0
        return self._stack[top : top + count]

    def give(self, pages: Pages) -> None:
        """Put `pages` in front, in their order."""
        top, count = self.capacity - self.num_free, len(pages)
        assert count <= top
        self._stack[top - count : top] = pages
        self.num_free += count

    def peek(self) -> np.ndarray:
        """A copy of the free pages, in the order in which they would be taken."""
        return np.array(self._stack[self.capacity - self.num_free :], np.intp)

    def assign(self, pages: np.ndarray) -> None:
        """Make `pages` the whole list."""
        self.num_free = 0
        self.give(as_pages(pages))
