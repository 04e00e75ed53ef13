import copy

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvjax.allocators.slots import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from kvjax.allocators.swa import SWATokenToKVPoolAllocator
from kvjax.errors import InvalidArgumentError

BOTH = pytest.mark.parametrize(
    "make",
    [lambda: PagedTokenToKVPoolAllocator(16, 4), lambda: SWATokenToKVPoolAllocator(16, 16, 4)],
    ids=["paged", "swa"],
)


def test_worked_example_of_alloc_extend():
    allocator = PagedTokenToKVPoolAllocator(36, 4)
    allocator.alloc(36)
    for page in (9, 8, 7, 3, 5):
        allocator.free([4 * page])
    assert allocator.free_pages.tolist() == [5, 3, 7, 8, 9]
    slots = allocator.alloc_extend([6, 0], [13, 5], [9, -1], 12)
    assert slots.tolist() == [10, 11, 20, 21, 22, 23, 12, 28, 29, 30, 31, 32]
    assert slots.dtype == np.int32
    assert allocator.free_pages.tolist() == [9]


def test_decode_takes_a_page_only_at_a_boundary():
    allocator = PagedTokenToKVPoolAllocator(12, 4)
    assert allocator.alloc_extend([0, 0], [4, 2], [-1, -1]).tolist() == [4, 5, 6, 7, 8, 9]
    assert allocator.alloc_decode([5, 3], [7, 9]).tolist() == [12, 10]
    assert allocator.alloc_decode([6, 4], [12, 10]).tolist() == [13, 11]
    assert allocator.alloc_decode([7, 5], [13, 11]) is None


def test_token_allocator_hands_out_one_to_size():
    allocator = TokenToKVPoolAllocator(5)
    assert allocator.alloc(6) is None
    assert allocator.alloc(5).tolist() == [1, 2, 3, 4, 5]
    assert allocator.alloc(0).tolist() == []
    allocator.free([4, 2])
    assert sorted(allocator.alloc_decode([3, 1], [1, -1])) == [2, 4]
    assert "0 of 5 slots free" in repr(allocator)


def test_one_slot_frees_its_page_to_the_front():
    allocator = PagedTokenToKVPoolAllocator(18, 4)
    assert allocator.available_size() == 16
    allocator.alloc(12)
    allocator.free([14, 5, 13])
    assert allocator.free_pages.tolist() == [1, 3, 4]


def test_need_sort_merges_when_the_free_list_runs_short():
    allocator = TokenToKVPoolAllocator(6, need_sort=True)
    allocator.alloc(4)
    allocator.free([3])
    allocator.free([1])
    assert (allocator.available_size(), sorted(allocator.release_pages)) == (4, [1, 3])
    assert allocator.alloc(1).tolist() == [5]
    assert allocator.alloc(4) is None
    assert allocator.free_pages.tolist() == [6]
    assert allocator.alloc(3).tolist() == [1, 3, 6]


@BOTH
def test_a_free_group_is_applied_as_one(make):
    allocator = make()
    allocator.alloc(8)
    allocator.free_group_begin()
    allocator.free([4, 5])
    allocator.free([6, 8])
    with pytest.raises(InvalidArgumentError, match=r"Slot 5 .* already free"):
        allocator.free([5])
    with pytest.raises(InvalidArgumentError, match="already open"):
        allocator.free_group_begin()
    assert allocator.available_size() == 8
    allocator.free_group_end()
    assert allocator.available_size() == 16


@BOTH
@pytest.mark.parametrize(
    ("method", "args", "message"),
    [
        ("free", ([4, 12],), "already free"),
        ("free", ([4, 0],), "reserved page 0"),
        ("free", ([4, 4],), "twice"),
        ("free", ([4, 20],), "from 0 to 19"),
        ("free", ([-1],), "from 0 to 19"),
        ("free", ([4.0],), "integers"),
        ("free", ([[4], [5, 6]],), "flat"),
        ("alloc", (3,), "whole pages"),
        ("alloc", (-4,), "need_size"),
        ("alloc_extend", ([6], [5], [9]), "shrink"),
        ("alloc_extend", ([6], [9], [8]), "offset"),
        ("alloc_extend", ([6], [9], [13]), "already free"),
        ("alloc_extend", ([6, 6], [7, 7], [9, 9]), "twice"),
        ("alloc_extend", ([6], [9], [9], 2), "extend_num_tokens"),
        ("alloc_extend", ([6], [9, 9], [9]), "Each sequence"),
        ("alloc_decode", ([0], [-1]), "seq_lens"),
        ("free_group_end", (), "No free group"),
        ("restore_state", (None,), "backup_state"),
    ],
)
def test_misuse_raises_and_changes_nothing(make, method, args, message):
    allocator = make()
    allocator.alloc_extend([0], [6], [-1])
    with pytest.raises(InvalidArgumentError, match=message):
        getattr(allocator, method)(*args)
    assert allocator.alloc_extend([6], [16], [9]).tolist() == list(range(10, 20))
    allocator.free(np.arange(4, 20))
    assert allocator.available_size() == 16


@BOTH
def test_another_allocators_state_is_refused(make):
    with pytest.raises(InvalidArgumentError, match="this allocator"):
        make().restore_state(make().backup_state())


def test_swa_mapping():
    allocator = SWATokenToKVPoolAllocator(16, 8, 4)
    slots = allocator.alloc_extend([0], [6], [-1])
    assert len(allocator.full_to_swa_index_mapping) == 16 + 4 + 1
    allocator.free_swa(slots[:4])
    allocator.free_swa(slots[:4])
    assert (allocator.full_available_size(), allocator.swa_available_size()) == (8, 4)
    assert allocator.alloc_extend([6], [9], [9]).tolist() == [10, 11, 12]
    window = allocator.translate_loc_from_full_to_swa([[4, 9], [12, -1]])
    assert window.tolist() == [[0, 9], [4, -1]]
    allocator.free_swa([12])
    with pytest.raises(InvalidArgumentError, match="no window slot"):
        allocator.alloc_decode([10], [12])


@pytest.mark.parametrize("sizes", [(8, 4), (4, 8)])
def test_failed_swa_decode_leaks_neither_side(sizes):
    allocator = SWATokenToKVPoolAllocator(*sizes, 4)
    allocator.alloc(4)
    assert allocator.alloc_decode([5], [7]) is None
    free = (allocator.full_available_size(), allocator.swa_available_size())
    assert free == (sizes[0] - 4, sizes[1] - 4)


class Allocators(RuleBasedStateMachine):
    """Sequences grow, slide and end. Each is a list of full slots and one of window slots."""

    @initialize(page_size=st.sampled_from([1, 3, 4]), need_sort=st.booleans(), swa=st.booleans())
    def start(self, page_size, need_sort, swa):
        self.page_size, self.swa, self.seqs, self.saved = page_size, swa, [], None
        self.capacity = (9, 6) if swa else (9,)
        sizes = [pages * page_size for pages in self.capacity]
        kind = SWATokenToKVPoolAllocator if swa else PagedTokenToKVPoolAllocator
        self.allocator = kind(*sizes, page_size, need_sort=need_sort)

    def pages(self, side):
        return [s // self.page_size for seq in self.seqs for s in seq[side][:: self.page_size] if s]

    def free_pages(self):
        return [total - len(self.pages(side)) for side, total in enumerate(self.capacity)]

    @rule(counts=st.lists(st.integers(0, 6), max_size=4), decode=st.booleans())
    def grow(self, counts, decode):
        self.seqs += [([], []) for _ in range(len(counts) - len(self.seqs))]
        seqs, counts = self.seqs[: len(counts)], [1] * len(counts) if decode else counts
        starts = [len(full) for full, _ in seqs]
        ends = [start + count for start, count in zip(starts, counts, strict=True)]
        last = [full[-1] if full else -1 for full, _ in seqs]
        new = [p for start, end in zip(starts, ends, strict=True) for p in range(start, end)]
        fits = sum(p % self.page_size == 0 for p in new) <= min(self.free_pages())
        if decode:
            slots = self.allocator.alloc_decode(ends, last)
        else:
            slots = self.allocator.alloc_extend(starts, ends, last, sum(counts))
        assert (slots is not None) == fits
        if fits:
            for (full, window), part in zip(seqs, np.split(slots, np.cumsum(counts)), strict=False):
                full += part.tolist()
                if self.swa:
                    window += self.allocator.translate_loc_from_full_to_swa(part).tolist()
                    assert not len(part) or all(window[-len(part) :])

    @precondition(lambda self: self.seqs and self.swa)
    @rule(index=st.integers(0, 3), keep=st.integers(0, 3))
    def slide(self, index, keep):
        full, window = self.seqs[index % len(self.seqs)]
        end = max(0, len(full) - keep) // self.page_size * self.page_size
        self.allocator.free_swa(full[:end])
        window[:end] = [0] * end

    @precondition(lambda self: self.seqs)
    @rule(index=st.integers(0, 3), cut=st.none() | st.integers(0, 9))
    def end(self, index, cut):
        full, _ = self.seqs.pop(index % len(self.seqs))
        if cut is None:
            self.allocator.free(full)
        else:
            self.allocator.free_group_begin()
            self.allocator.free(full[:cut])
            self.allocator.free(full[cut:])
            self.allocator.free_group_end()
        if full:
            with pytest.raises(InvalidArgumentError):
                self.allocator.free(full[-1:])

    @rule()
    def backup(self):
        self.saved = self.allocator.backup_state(), copy.deepcopy(self.seqs)

    @precondition(lambda self: self.saved)
    @rule()
    def restore(self):
        self.allocator.restore_state(self.saved[0])
        self.seqs = copy.deepcopy(self.saved[1])

    @precondition(lambda self: len(self.seqs) > 3)
    @rule()
    def clear(self):
        self.allocator.clear()
        self.seqs = []

    @invariant()
    def every_page_has_one_owner(self):
        assert self.allocator.available_size() == min(self.free_pages()) * self.page_size
        for side, total in enumerate(self.capacity):
            pages = self.pages(side)
            assert len(set(pages)) == len(pages)
            assert all(1 <= page <= total for page in pages)
            for slots in (seq[side] for seq in self.seqs):
                for position, slot in enumerate(slots):
                    offset = position % self.page_size
                    assert not slot or slot == slots[position - offset] + offset
                    assert not slot or slot % self.page_size == offset
        if self.swa:
            expected = np.zeros(10 * self.page_size + 1, int)
            expected[-1] = -1
            for full, window in self.seqs:
                expected[full] = window
            np.testing.assert_array_equal(self.allocator.full_to_swa_index_mapping, expected)
            free = [self.allocator.full_available_size(), self.allocator.swa_available_size()]
            assert free == [pages * self.page_size for pages in self.free_pages()]


TestAllocators = Allocators.TestCase
TestAllocators.settings = settings(max_examples=120, stateful_step_count=30)
