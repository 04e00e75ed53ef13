"""The free list of recurrent states that span ordinary pages of KV."""

from array import array
from collections.abc import Callable, Iterable

import numpy as np

from kvjax.allocators.free_list import FreeList, Pages, as_pages


class StateSlots(FreeList):
    """Slot ids, of which each that is in use has been assembled from `span` pages of KV.

    A slot that is given back keeps its pages until `dismantle` wants them, so the device's table
    seldom changes. Callers check that there are enough pages, and then there are enough ids.
    """

    def __init__(self, num_slots: int, span: int, take_pages: Callable[[int], Pages]) -> None:
        super().__init__(num_slots)
        self.span, self._take_pages = span, take_pages
        self.pages = np.zeros((num_slots, span), np.int32)
        """By slot. All are 0 for one that is not assembled."""
        self.idle: Pages = array("i")
        """The free slots that are assembled. The stack has the others."""
        self.unsent: dict[int, int] = {}
        """The slots whose pages the device may not know, each with the number of its assembly."""
        self._num_assembled = 0

    def take(self, count: int) -> Pages:
        num_left = max(len(self.idle) - count, 0)
        slots = self.idle[num_left:]
        del self.idle[num_left:]
        if len(slots) < count:
            for slot in (new := super().take(count - len(slots))):
                self._num_assembled += 1
                self.pages[slot], self.unsent[slot] = (
                    self._take_pages(self.span),
                    self._num_assembled,
                )
            slots += new
        return slots

    def give(self, pages: Pages) -> None:
        self.idle += pages

    def peek(self) -> np.ndarray:
        return np.concatenate([np.array(self.idle, np.intp), super().peek()])

    def dismantle(self) -> Pages:
        """Take the slot that has been idle longest apart, and return its pages."""
        slot = self.idle.pop(0)
        pages, self.pages[slot] = as_pages(self.pages[slot]), 0
        self.unsent.pop(slot, None)
        super().give(array("i", [slot]))
        return pages

    def unsent_among(self, slots: Iterable[int]) -> dict[int, int]:
        return {slot: self.unsent[slot] for slot in slots if slot in self.unsent}

    def mark_sent(self, sent: dict[int, int]) -> None:
        """Take note of a committed step's `unsent_among`. Some may have other pages by now."""
        for slot, assembly in sent.items():
            if self.unsent.get(slot) == assembly:
                del self.unsent[slot]
