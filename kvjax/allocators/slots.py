"""Slot-level allocators with SGLang's names, for engines that bring their own scheduler."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from kvjax.allocators.free_list import FreeList, as_pages
from kvjax.errors import InvalidArgumentError
from kvjax.planning.limits import MAX_INDEX, MAX_PAGE_SIZE, check_int


def bounded_ints(values: ArrayLike, name: str, low: int, high: int) -> np.ndarray:
    """Return `values` as a flat array, or raise unless all are integers from `low` to `high`."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidArgumentError(f"{name} must be a flat list or array of integers.")
    outside = array[(array < low) | (array > high)]
    if outside.size:
        raise InvalidArgumentError(f"{name} must be from {low} to {high}; one is {outside[0]}.")
    return array.astype(np.int64)


@dataclasses.dataclass(frozen=True)
class Extension:
    """A checked request to grow some sequences."""

    prefix_lens: np.ndarray
    seq_lens: np.ndarray
    last_loc: np.ndarray
    num_pages: np.ndarray
    """The new pages that each sequence takes."""


@dataclasses.dataclass(frozen=True, eq=False)
class _State:
    owner: object
    free_pages: np.ndarray
    release_pages: np.ndarray
    group: frozenset[int] | None


class PagedTokenToKVPoolAllocator:
    """Hands out the slots of pages `1 .. size // page_size`; page 0 is reserved for padding.

    An allocation returns int32 slots, or None if it does not fit. Misuse raises. Either way a
    failed call changes nothing. With `need_sort`, freed pages are set aside until the others run
    out, and then all are sorted, so that transfers find long runs.
    """

    def __init__(self, size: int, page_size: int, *, need_sort: bool = False) -> None:
        self.page_size = check_int("page_size", page_size, 1, MAX_PAGE_SIZE)
        self.size = check_int("size", size, self.page_size, MAX_INDEX - self.page_size)
        self.need_sort = need_sort
        self._end = self.size // self.page_size + 1
        self._free, self._released = FreeList(self._end), FreeList(self._end)
        self._in_use = np.zeros(self._end, bool)
        self._group: set[int] | None = None
        self.clear()

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.available_size():,} of {self.size:,} slots free, "
            f"page_size={self.page_size})"
        )

    @property
    def free_pages(self) -> np.ndarray:
        """A copy of the free list, in the order of allocation."""
        return self._free.peek()

    @property
    def release_pages(self) -> np.ndarray:
        """A copy of the pages that `need_sort` has set aside. They count as available."""
        return self._released.peek()

    def available_size(self) -> int:
        """Free slots."""
        return (self._free.num_free + self._released.num_free) * self.page_size

    def alloc(self, need_size: int) -> np.ndarray | None:
        """Every slot of `need_size / page_size` pages."""
        return self.alloc_extend([0], [check_whole_pages(self, need_size)], [-1])

    def alloc_extend(
        self,
        prefix_lens: ArrayLike,
        seq_lens: ArrayLike,
        last_loc: ArrayLike,
        extend_num_tokens: int | None = None,
    ) -> np.ndarray | None:
        """Slots for each sequence's positions `[prefix_len, seq_len)`, one sequence after another.

        `last_loc` is the slot of the prefix's last token, or -1 for an empty prefix. A sequence
        fills that page first. `extend_num_tokens`, if given, must be the number of new tokens.
        """
        extension = check_extension(self, prefix_lens, seq_lens, last_loc, extend_num_tokens)
        return take_slots(self, extension) if has_room_for(self, extension) else None

    def alloc_decode(self, seq_lens: ArrayLike, last_loc: ArrayLike) -> np.ndarray | None:
        """One slot for each sequence. `seq_lens` include the new token."""
        lens = bounded_ints(seq_lens, "seq_lens", 1, MAX_INDEX)
        return self.alloc_extend(lens - 1, lens, last_loc)

    def free(self, free_index: ArrayLike) -> None:
        """Free every page that these slots touch."""
        slots = check_held(self, free_index, "free_index")
        if self._group is None:
            self._give_back(slots)
        else:
            self._group.update(slots.tolist())

    def free_group_begin(self) -> None:
        """Put off frees until `free_group_end`, so that several calls may touch one page."""
        if self._group is not None:
            raise InvalidArgumentError("A free group is already open. Call free_group_end first.")
        self._group = set()

    def free_group_end(self) -> None:
        if self._group is None:
            raise InvalidArgumentError("No free group is open. Call free_group_begin first.")
        slots, self._group = np.fromiter(self._group, np.int64), None
        self._give_back(slots)

    def merge_and_sort_free(self) -> None:
        self._free.assign(np.sort(np.concatenate([self.free_pages, self.release_pages])))
        self._released.take(self._released.num_free)

    def backup_state(self) -> object:
        """A snapshot for `restore_state`."""
        group = None if self._group is None else frozenset(self._group)
        return _State(self, self.free_pages, self.release_pages, group)

    def restore_state(self, state: object) -> None:
        """Undo every allocation and free since the snapshot was taken."""
        if not isinstance(state, _State) or state.owner is not self:
            raise InvalidArgumentError("The state must come from this allocator's backup_state.")
        self._free.assign(state.free_pages)
        self._released.assign(state.release_pages)
        self._group = None if state.group is None else set(state.group)
        self._in_use[1:] = True
        self._in_use[state.free_pages] = self._in_use[state.release_pages] = False

    def clear(self) -> None:
        """Free everything."""
        self.restore_state(_State(self, np.arange(1, self._end), np.arange(0), None))

    def _give_back(self, slots: np.ndarray) -> None:
        pages = np.unique(slots // self.page_size)
        self._in_use[pages] = False
        (self._released if self.need_sort else self._free).give(as_pages(pages))


class TokenToKVPoolAllocator(PagedTokenToKVPoolAllocator):
    """The allocator at page size 1: it hands out the slots `1 .. size`."""

    def __init__(self, size: int, *, need_sort: bool = False) -> None:
        super().__init__(size, 1, need_sort=need_sort)


# The parts of an allocation, for the allocators and the cache that are built on this one.


def check_whole_pages(allocator: PagedTokenToKVPoolAllocator, need_size: int) -> int:
    need_size = check_int("need_size", need_size, 0, MAX_INDEX)
    if need_size % allocator.page_size:
        raise InvalidArgumentError(
            f"alloc hands out whole pages of {allocator.page_size}, and {need_size} slots are not. "
            "Round up, or use alloc_extend."
        )
    return need_size


def check_held(allocator: PagedTokenToKVPoolAllocator, values: ArrayLike, name: str) -> np.ndarray:
    """Return distinct slots of allocated pages, or raise."""
    slots = bounded_ints(values, name, 0, allocator._end * allocator.page_size - 1)
    wrong = slots[~allocator._in_use[slots // allocator.page_size]].tolist()
    if allocator._group and not wrong:
        wrong = list(allocator._group.intersection(slots.tolist()))
    if wrong:
        why = "in the reserved page 0" if wrong[0] < allocator.page_size else "already free"
        raise InvalidArgumentError(f"Slot {wrong[0]} in {name} is {why}.")
    ordered = np.sort(slots)
    repeats = ordered[1:][ordered[1:] == ordered[:-1]]
    if repeats.size:
        raise InvalidArgumentError(f"Slot {repeats[0]} is in {name} twice.")
    return slots


def check_extension(
    allocator: PagedTokenToKVPoolAllocator,
    prefix_lens: ArrayLike,
    seq_lens: ArrayLike,
    last_loc: ArrayLike,
    total: int | None,
) -> Extension:
    page_size = allocator.page_size
    starts = bounded_ints(prefix_lens, "prefix_lens", 0, MAX_INDEX)
    ends = bounded_ints(seq_lens, "seq_lens", 0, MAX_INDEX)
    last = bounded_ints(last_loc, "last_loc", -1, allocator._end * page_size - 1)
    if not len(starts) == len(ends) == len(last):
        raise InvalidArgumentError(
            f"Each sequence needs its lengths and a last_loc; got {len(starts)} prefix_lens, "
            f"{len(ends)} seq_lens and {len(last)} last_loc."
        )
    wrong = np.flatnonzero((ends < starts) | ((last + 1 - starts) % page_size != 0))
    if wrong.size:
        i = wrong[0]
        raise InvalidArgumentError(
            f"Sequence {i} cannot grow from {starts[i]} tokens, the last in slot {last[i]}, to "
            f"{ends[i]}: it may not shrink, and a slot's offset in its page must be its "
            "position's."
        )
    if total is not None and total != (ends - starts).sum():
        raise InvalidArgumentError(
            f"extend_num_tokens is {total}, but the lengths add {(ends - starts).sum()} tokens."
        )
    open_ends = last[(starts % page_size != 0) & (ends > starts)]
    check_held(allocator, open_ends - open_ends % page_size, "the open pages of last_loc")
    return Extension(starts, ends, last, -starts // page_size - -ends // page_size)


def has_room_for(allocator: PagedTokenToKVPoolAllocator, extension: Extension) -> bool:
    return int(extension.num_pages.sum()) * allocator.page_size <= allocator.available_size()


def take_slots(allocator: PagedTokenToKVPoolAllocator, extension: Extension) -> np.ndarray:
    page_size, starts, counts = allocator.page_size, extension.prefix_lens, extension.num_pages
    if counts.sum() > allocator._free.num_free:
        allocator.merge_and_sort_free()
    new_pages = np.array(allocator._free.take(int(counts.sum())), np.intp)
    allocator._in_use[new_pages] = True
    # Lay out each sequence's last page and then its new ones, and walk along those.
    firsts = np.cumsum(counts) - counts
    pages = np.insert(new_pages, firsts, extension.last_loc // page_size)
    origins = (firsts + np.arange(len(counts))) * page_size + (starts - 1) % page_size + 1
    lens = extension.seq_lens - starts
    places = np.arange(lens.sum()) + np.repeat(origins - (np.cumsum(lens) - lens), lens)
    return (pages[places // page_size] * page_size + places % page_size).astype(np.int32)
