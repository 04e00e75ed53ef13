"""The slot-level allocator for models that mix full and sliding-window layers."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from kvjax.allocators.slots import (
    PagedTokenToKVPoolAllocator,
    bounded_ints,
    check_extension,
    check_held,
    check_whole_pages,
    has_room_for,
    take_slots,
)
from kvjax.errors import InvalidArgumentError
from kvjax.planning.limits import MAX_INDEX


@dataclasses.dataclass(frozen=True, eq=False)
class _State:
    full: object
    window: object
    mapping: np.ndarray


class SWATokenToKVPoolAllocator:
    """Gives each token a slot in a full pool of `size` and one in a window pool of `size_swa`.

    Callers deal in full slots, and translate them for the window layers. The methods are those of
    `PagedTokenToKVPoolAllocator`, and act on both sides or on neither. A model with only window
    layers needs no second side: use that class.
    """

    def __init__(
        self, size: int, size_swa: int, page_size: int = 1, *, need_sort: bool = False
    ) -> None:
        self._full = PagedTokenToKVPoolAllocator(size, page_size, need_sort=need_sort)
        self._window = PagedTokenToKVPoolAllocator(size_swa, page_size, need_sort=need_sort)
        self.size, self.size_swa = self._full.size, self._window.size
        self.page_size = self._full.page_size
        self._mapping = np.zeros(self.size + self.page_size + 1, np.int32)
        self._mapping[-1] = -1

    def __repr__(self) -> str:
        return (
            f"SWATokenToKVPoolAllocator({self.full_available_size():,} of {self.size:,} full and "
            f"{self.swa_available_size():,} of {self.size_swa:,} window slots free, "
            f"page_size={self.page_size})"
        )

    @property
    def full_to_swa_index_mapping(self) -> np.ndarray:
        """A copy of each full slot's window slot. 0 is unmapped, and index -1 holds -1."""
        # A copy, since a step that is still running may share the memory of what it was given.
        return self._mapping.copy()

    def translate_loc_from_full_to_swa(self, kv_indices: ArrayLike) -> np.ndarray:
        """The window slots of full slots, in any shape."""
        flat = bounded_ints(np.ravel(kv_indices), "kv_indices", -1, len(self._mapping) - 2)
        return self._mapping[flat].reshape(np.shape(kv_indices))

    def available_size(self) -> int:
        return min(self.full_available_size(), self.swa_available_size())

    def full_available_size(self) -> int:
        return self._full.available_size()

    def swa_available_size(self) -> int:
        return self._window.available_size()

    def alloc(self, need_size: int) -> np.ndarray | None:
        return self.alloc_extend([0], [check_whole_pages(self._full, need_size)], [-1])

    def alloc_extend(
        self,
        prefix_lens: ArrayLike,
        seq_lens: ArrayLike,
        last_loc: ArrayLike,
        extend_num_tokens: int | None = None,
    ) -> np.ndarray | None:
        full = check_extension(self._full, prefix_lens, seq_lens, last_loc, extend_num_tokens)
        window = dataclasses.replace(full, last_loc=self._mapping[full.last_loc].astype(np.int64))
        continues = (full.prefix_lens % self.page_size != 0) & (full.seq_lens > full.prefix_lens)
        lost = full.last_loc[continues & (window.last_loc == 0)]
        if lost.size:
            raise InvalidArgumentError(
                f"Slot {lost[0]} in last_loc has no window slot, so its page cannot be continued. "
                "Call free_swa only on pages that have left the window."
            )
        if not (has_room_for(self._full, full) and has_room_for(self._window, window)):
            return None
        slots = take_slots(self._full, full)
        self._mapping[slots] = take_slots(self._window, window)
        return slots

    def alloc_decode(self, seq_lens: ArrayLike, last_loc: ArrayLike) -> np.ndarray | None:
        lens = bounded_ints(seq_lens, "seq_lens", 1, MAX_INDEX)
        return self.alloc_extend(lens - 1, lens, last_loc)

    def free(self, free_index: ArrayLike) -> None:
        slots = check_held(self._full, free_index, "free_index")
        self._unmap(slots)
        self._full.free(slots)

    def free_swa(self, free_index: ArrayLike) -> None:
        """Free the window side of the pages that these full slots touch, if they have one."""
        self._unmap(check_held(self._full, free_index, "free_index"))

    def free_group_begin(self) -> None:
        self._full.free_group_begin()
        self._window.free_group_begin()

    def free_group_end(self) -> None:
        self._full.free_group_end()
        self._window.free_group_end()

    def backup_state(self) -> object:
        return _State(self._full.backup_state(), self._window.backup_state(), self._mapping.copy())

    def restore_state(self, state: object) -> None:
        if not isinstance(state, _State):
            raise InvalidArgumentError("The state must come from this allocator's backup_state.")
        self._full.restore_state(state.full)
        self._window.restore_state(state.window)
        self._mapping[:] = state.mapping

    def clear(self) -> None:
        self._full.clear()
        self._window.clear()
        self._mapping[:-1] = 0

    def _unmap(self, slots: np.ndarray) -> None:
        firsts = np.unique(slots - slots % self.page_size)
        mapped = self._mapping[firsts]
        self._window.free(mapped[mapped != 0])
        self._mapping[firsts[:, None] + np.arange(self.page_size)] = 0
