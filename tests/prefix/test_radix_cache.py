import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvjax


def make(size=32, page_size=2, policy="lru"):
    allocator = kvjax.PagedTokenToKVPoolAllocator(size, page_size)
    return allocator, kvjax.RadixCache(allocator, policy)


def add(allocator, cache, tokens, **options):
    slots = allocator.alloc(len(tokens))
    present = cache.insert(tokens, slots, **options)
    allocator.free(slots[:present])
    return slots


def cached(cache, tokens):
    return len(cache.match_prefix(tokens).device_indices)


def test_match_insert_lock_and_evict():
    allocator, cache = make()
    slots = add(allocator, cache, [1, 2, 3, 4, 5, 6])
    match = cache.match_prefix([1, 2, 3, 4, 5, 9])
    assert match.device_indices.tolist() == slots[:4].tolist()
    assert not len(cache.match_prefix([1, 2, 3, 4], extra_key="other").device_indices)
    cache.inc_lock_ref(match.last_device_node)
    add(allocator, cache, [1, 2, 7, 8])
    assert (cache.protected_size(), cache.evictable_size()) == (4, 4)
    assert cache.evict(100) == 4
    with pytest.raises(kvjax.InvalidArgumentError, match="still locked"):
        cache.reset()
    cache.dec_lock_ref(match.last_device_node)
    assert cache.evict(1) == 2
    assert cache.format_tree() == "namespace 0\n└─ tokens 0..2  full=1"
    cache.reset()
    assert allocator.available_size() == 32


@pytest.mark.parametrize(
    ("policy", "victim"),
    [
        ("lru", 1),
        ("adaptive", 1),
        ("mru", 2),
        ("fifo", 0),
        ("filo", 5),
        ("lfu", 3),
        ("priority", 4),
    ],
)
def test_each_policy_picks_its_own_victim(policy, victim):
    allocator, cache = make(policy=policy)
    for i in range(6):
        add(allocator, cache, [i, i], priority=int(i != 4))
    for i in [1, 1, 0, 0, 3, 4, 4, 5, 5, 2, 2]:
        cached(cache, [i, i])
    cache.evict(2)
    assert [i for i in range(6) if not cached(cache, [i, i])] == [victim]


def test_bad_input_changes_nothing():
    allocator, cache = make()
    taken, slots = add(allocator, cache, [1, 2, 3, 4]), allocator.alloc(4)
    place = cache.match_prefix([1, 2, 3, 4]).last_device_node
    mistakes = {
        "4 slots for 2 tokens": lambda: cache.insert([5, 6], slots),
        "fill each page in order": lambda: cache.insert([5, 6], slots[1:3]),
        "already holds other tokens": lambda: cache.insert([5, 6], taken[:2]),
        "value": lambda: cache.insert([5, 6], [30, 31], "new namespace"),
        "not locked": lambda: cache.dec_lock_ref(place),
        "this cache's match_prefix": lambda: make()[1].inc_lock_ref(place),
        "RadixCache takes": lambda: kvjax.RadixCache(None),
    }
    before = cache.format_tree(), allocator.available_size()
    for message, mistake in mistakes.items():
        with pytest.raises(kvjax.InvalidArgumentError, match=message):
            mistake()
        assert (cache.format_tree(), allocator.available_size()) == before
    cache.evict(2)
    with pytest.raises(kvjax.InvalidArgumentError, match="evicted since"):
        cache.inc_lock_ref(place)


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), max_size=30))
def test_slots_keep_their_prefix_and_are_all_accounted_for(prompts):
    allocator = kvjax.TokenToKVPoolAllocator(24)
    cache, contents = kvjax.RadixCache(allocator), {}
    for prompt in prompts:
        slots, place = cache.match_prefix(prompt)
        cache.inc_lock_ref(place)
        missing = len(prompt) - len(slots)
        cache.evict(max(0, missing - allocator.available_size()))
        row = np.concatenate([slots, allocator.alloc(missing)])
        contents |= {row[i]: prompt[: i + 1] for i in range(len(slots), len(prompt))}
        assert [contents[slot] for slot in row] == [prompt[: i + 1] for i in range(len(prompt))]
        assert cache.insert(prompt, row) == len(slots)
        cache.dec_lock_ref(place)
        assert cache.evictable_size() + allocator.available_size() == 24
