"""sglang-jax's allocator, as one of kvjax's for each data-parallel rank."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sgl_jax.srt.mem_cache.allocator import BaseTokenToKVPoolAllocator, SWATokenToKVPoolAllocator

from kvjax import PagedTokenToKVPoolAllocator


def in_place_of(theirs: Any) -> Any:
    """With windows, sglang-jax keeps its map between the two pools, and each side is kvjax's."""
    if not isinstance(theirs, SWATokenToKVPoolAllocator):
        return Allocator(theirs)
    theirs.full_attn_allocator = Allocator(theirs.full_attn_allocator)
    theirs.swa_attn_allocator = Allocator(theirs.swa_attn_allocator)
    return theirs


class Allocator(BaseTokenToKVPoolAllocator):
    def __init__(self, theirs: Any) -> None:
        super().__init__(theirs.size, theirs.page_size, theirs.get_kvcache(), theirs.dp_size)
        self.ranks = [
            PagedTokenToKVPoolAllocator(theirs.available_size(rank), self.page_size)
            for rank in range(self.dp_size)
        ]
        self._is_in_group = False

    def available_size(self, dp_rank: int = 0) -> int:
        return self.ranks[dp_rank].available_size()

    def alloc(self, need_size: int, dp_rank: int = 0) -> np.ndarray | None:
        return self.ranks[dp_rank].alloc(need_size)

    def alloc_extend(
        self,
        prefix_lens: ArrayLike,
        seq_lens: ArrayLike,
        last_loc: ArrayLike,
        extend_num_tokens: int | None = None,
        dp_rank: int = 0,
    ) -> np.ndarray | None:
        # After a whole page the last slot means nothing, and a window's may have been freed.
        last = np.where(np.asarray(prefix_lens) % self.page_size, last_loc, -1)
        return self.ranks[dp_rank].alloc_extend(prefix_lens, seq_lens, last, extend_num_tokens)

    def alloc_decode(
        self, seq_lens: ArrayLike, last_loc: ArrayLike, dp_rank: int = 0
    ) -> np.ndarray | None:
        return self.alloc_extend(np.asarray(seq_lens) - 1, seq_lens, last_loc, dp_rank=dp_rank)

    def free(self, free_index: ArrayLike, dp_rank: int = 0) -> None:
        self.ranks[dp_rank].free(free_index)

    def free_group_begin(self) -> None:
        for rank in () if self._is_in_group else self.ranks:
            rank.free_group_begin()
        self._is_in_group = True

    def free_group_end(self) -> None:
        for rank in self.ranks if self._is_in_group else ():
            rank.free_group_end()
        self._is_in_group = False

    def backup_state(self) -> list[object]:
        return [rank.backup_state() for rank in self.ranks]

    def restore_state(self, state: list[object]) -> None:
        for rank, own in zip(self.ranks, state, strict=True):
            rank.restore_state(own)

    def clear(self, dp_rank: int | None = None) -> None:
        self.free_group_end()
        for rank in self.ranks if dp_rank is None else [self.ranks[dp_rank]]:
            rank.clear()
