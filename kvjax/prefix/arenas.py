"""The free lists of a tree, and how recurrent states draw on one that holds KV."""

from collections.abc import Sequence

import numpy as np

from kvjax.allocators.free_list import FreeList, Pages
from kvjax.allocators.state_slots import StateSlots
from kvjax.planning import plans
from kvjax.prefix.nodes import Node
from kvjax.prefix.queue import EvictionQueue


class Arena:
    """One free list, and the order in which its cached windows, states and encoder pages go.

    An arena of states may have no memory of its own. Each of its slots then spans `span` pages of
    its `home`, where all demand is added up and all eviction happens. Any other is its own home.
    """

    def __init__(self, name: str, free: FreeList, home: "Arena | None" = None) -> None:
        self.name, self.free, self.home = name, free, home or self
        self.slots = free if isinstance(free, StateSlots) else None
        self.span = self.slots.span if self.slots else 1
        self.guests: list[StateSlots] = []
        """The free lists of the other arenas whose home this is."""
        self.full_width = self.paged_width = 0
        """The pages that a column takes here: for full attention, and for all paged groups."""
        self.queue: EvictionQueue[tuple[Node, int]] = home.queue if home else EvictionQueue()
        """Nodes with evictable pages of a rule other than full attention, and that rule's index."""

    @property
    def num_free(self) -> int:
        """How many pages or slots can be taken without evicting any."""
        count = self.home.free.num_free
        for guest in self.home.guests:
            count += len(guest.idle) * guest.span
        return count // self.span

    def take(self, count: int) -> Pages:
        for guest in self.guests:
            while self.free.num_free < count and guest.idle:
                self.free.give(guest.dismantle())
        return self.free.take(count)

    def free_pages(self) -> np.ndarray:
        idle = (guest.pages[np.array(guest.idle, np.intp)].ravel() for guest in self.guests)
        return np.concatenate([self.free.peek(), *idle])

    def locate(self, pages: np.ndarray) -> np.ndarray:
        """Where these lie on the device now: for slots that span pages, `[len(pages), span]`."""
        return pages if self.slots is None else self.slots.pages[pages]


def make_arenas(planned: Sequence[plans.Arena]) -> list[Arena]:
    """All pages are free. A home comes before its guests."""
    arenas: list[Arena] = []
    for each in planned:
        if each.stripes is None:
            arenas.append(Arena(each.name, FreeList(each.num_pages)))
        else:
            home = arenas[each.stripes.home]
            home.guests.append(StateSlots(each.num_pages, each.stripes.span, home.take))
            arenas.append(Arena(each.name, home.guests[-1], home))
    return arenas
