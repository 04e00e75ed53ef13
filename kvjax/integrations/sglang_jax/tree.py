"""sglang-jax's prefix cache, as one of kvjax's for each data-parallel rank."""

from typing import Any, NamedTuple

from sgl_jax.srt.mem_cache import base_prefix_cache as base
from sgl_jax.srt.mem_cache import radix_cache

import kvjax


def in_place_of(theirs: Any) -> Any:
    """A model with windows keeps sglang-jax's tree, since `kvjax.RadixCache` has no windows."""
    if type(theirs) is not radix_cache.RadixCache or theirs.disable:
        return theirs
    return Tree(theirs.req_to_token_pool, theirs.token_to_kv_pool_allocator, theirs.page_size)


class _End(NamedTuple):
    """Where a match ends."""

    rank: int
    place: Any


class Tree(radix_cache.RadixCache):
    """The base class still decides what a request inserts, locks and frees."""

    def reset(self) -> None:
        """The scheduler clears the allocator next."""
        self.ranks = [kvjax.RadixCache(each) for each in self.token_to_kv_pool_allocator.ranks]
        self.root_node = _End(0, self.ranks[0].match_prefix([]).last_device_node)

    def match_prefix(self, params: Any) -> Any:
        key, rank = params.key, params.key.dp_rank or 0
        slots, place = self.ranks[rank].match_prefix(key.token_ids, key.extra_key)
        end = _End(rank, place) if len(slots) else self.root_node
        return base.MatchResult(slots, end, end, end)

    def insert(self, params: Any) -> int:
        key = params.key
        return self.ranks[key.dp_rank or 0].insert(key.token_ids, params.value, key.extra_key)

    def evict(self, params: Any) -> Any:
        count = 0
        for tree in self.ranks if params.dp_rank is None else [self.ranks[params.dp_rank]]:
            count += tree.evict(max(params.num_tokens - count, 0))
        return base.EvictResult(num_tokens_evicted=count)

    def inc_lock_ref(self, node: _End) -> Any:
        before = self.evictable_size(node.rank)
        self.ranks[node.rank].inc_lock_ref(node.place)
        return base.IncLockRefResult(delta=self.evictable_size(node.rank) - before)

    def dec_lock_ref(self, node: _End, params: Any = None) -> int:
        before = self.evictable_size(node.rank)
        self.ranks[node.rank].dec_lock_ref(node.place)
        return self.evictable_size(node.rank) - before

    def evictable_size(self, dp_rank: int = 0) -> int:
        return self.ranks[dp_rank].evictable_size()

    def protected_size(self, dp_rank: int = 0) -> int:
        return self.ranks[dp_rank].protected_size()

    def total_size(self) -> int:
        return sum(tree.evictable_size() + tree.protected_size() for tree in self.ranks)

    def pretty_print(self) -> None:
        print(*(tree.format_tree() for tree in self.ranks), sep="\n")
