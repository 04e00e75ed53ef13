"""The tree on its own, with SGLang's names, for engines that bring their own scheduler."""

from typing import NamedTuple

import numpy as np

from kvjax.allocators.free_list import FreeList, Pages, as_pages
from kvjax.allocators.slots import PagedTokenToKVPoolAllocator, check_held
from kvjax.errors import InvalidArgumentError
from kvjax.planning.limits import MAX_INDEX, check_int
from kvjax.planning.plans import Group
from kvjax.planning.retention import Retention
from kvjax.prefix.arenas import Arena
from kvjax.prefix.identity import Label, encode_label
from kvjax.prefix.keys import PrefixKey
from kvjax.prefix.nodes import Node
from kvjax.prefix.policies import DEFAULT_POLICY, make_policy
from kvjax.prefix.printing import format_tree
from kvjax.prefix.tokens import Ints, as_int32
from kvjax.prefix.tree import Tree


class Place(NamedTuple):
    """The end of a match. It is good for locking until its pages are evicted."""

    tree: Tree
    node: Node
    end: int


class MatchResult(NamedTuple):
    device_indices: np.ndarray
    """The slot of each matched token."""
    last_device_node: Place


class _AllocatorPages(FreeList):
    """Stands in for the tree's free list: the pages that it frees go back to an allocator."""

    def __init__(self, allocator: PagedTokenToKVPoolAllocator) -> None:
        super().__init__(1)
        self.allocator, self.num_cached = allocator, 0
        self.is_cached = np.zeros(allocator.size // allocator.page_size + 1, np.bool_)

    def borrow(self, pages: np.ndarray) -> None:
        self.is_cached[pages] = True
        self.num_cached += len(pages)

    def give(self, pages: Pages) -> None:
        ids = np.array(pages, np.intp)
        self.allocator.free(ids * self.allocator.page_size)
        self.is_cached[ids] = False
        self.num_cached -= len(ids)


class RadixCache:
    """Maps token prefixes to an allocator's slots, in whole pages.

    Inserted slots become the cache's, and return to the allocator when they are evicted. This
    serves full attention; for windows and recurrent state, use `CacheManager`.
    """

    def __init__(
        self, allocator: PagedTokenToKVPoolAllocator, policy: str = DEFAULT_POLICY
    ) -> None:
        if not isinstance(allocator, PagedTokenToKVPoolAllocator):
            raise InvalidArgumentError(
                "RadixCache takes a TokenToKVPoolAllocator or a PagedTokenToKVPoolAllocator, "
                f"not {type(allocator).__name__}."
            )
        self._size = size = allocator.page_size
        self._pages = pages = _AllocatorPages(allocator)
        groups, ranking = (
            [Group("full", Retention(), 0, ())],
            make_policy(policy, size, allocator.size),
        )
        self._tree = Tree(groups, lambda: [Arena("full", pages)], ranking, size)
        (self._rule,) = self._tree.full

    def match_prefix(self, token_ids: Ints, extra_key: Label = None) -> MatchResult:
        """The longest cached prefix. Different values of `extra_key` share nothing."""
        tree, key = self._tree, self._key(token_ids)
        root = tree.root(encode_label(extra_key, "extra_key"))
        path = [root, *tree.walk(root, key)]
        tree.clock += 1
        for node in path:
            node.last_used, node.uses = tree.clock, node.uses + 1
        last = path[-1]
        slots = self._slots(np.array(self._rule.gather(last, 0), np.intp))
        tree.prune(last)
        return MatchResult(slots, Place(tree, last, last.end))

    def insert(
        self, token_ids: Ints, value: Ints, extra_key: Label = None, *, priority: int = 0
    ) -> int:
        """Cache the whole pages of `token_ids`, whose KV is in the slots `value`.

        Returns how many tokens were cached already. The cache keeps its own slots for those, so
        the caller frees any others that it has for them, and those of a partial last page.
        """
        tree, key, slots = self._tree, self._key(token_ids), as_int32(value, "value")
        if len(slots) != len(token_ids):
            raise InvalidArgumentError(f"Got {len(slots)} slots for {len(token_ids)} tokens.")
        priority, namespace = (
            check_int("priority", priority, -MAX_INDEX, MAX_INDEX),
            encode_label(extra_key, "extra_key"),
        )
        root = tree.root(namespace)
        last = [root, *tree.walk(root, key)][-1]
        present = last.end
        try:
            pages = self._own_pages(slots[present * self._size : key.end * self._size])
            tree.clock += 1
            uses = tree.policy.observe(namespace, key, present, tree.clock)
            last = [root, *tree.publish(root, key, uses, priority)][-1]
            last.last_used = tree.clock
            if len(pages):
                self._pages.borrow(pages)
                self._rule.add(last, as_pages(pages))
        finally:
            tree.prune(last)
        return present * self._size

    def inc_lock_ref(self, node: Place) -> None:
        """Protect a match from eviction. Locks nest."""
        if (last := self._locate(node)) is not None:
            self._tree.lock(last)

    def dec_lock_ref(self, node: Place) -> None:
        if (last := self._locate(node)) is not None:
            if last.locks == sum(child.locks for child in last.children.values()):
                raise InvalidArgumentError("This match is not locked.")
            last.last_used = self._tree.clock
            self._tree.unlock(last)
            self._tree.prune(last)

    def evict(self, num_tokens: int) -> int:
        """Free up to `num_tokens` unlocked slots, rounded up to pages. Returns how many."""
        tree, wanted = self._tree, -(-check_int("num_tokens", num_tokens) // self._size)
        pages, before = self._pages, self._pages.num_cached
        while (left := wanted - before + pages.num_cached) and (leaf := tree.leaves.first()):
            tree.cut_tail(leaf, left)
        return (before - pages.num_cached) * self._size

    def evictable_size(self) -> int:
        return self._tree.num_idle_columns * self._size

    def protected_size(self) -> int:
        return self._pages.num_cached * self._size - self.evictable_size()

    def reset(self) -> None:
        """Return every slot to the allocator. Nothing may be locked."""
        if self.protected_size():
            raise InvalidArgumentError(f"{self.protected_size()} tokens are still locked.")
        self._tree.forget()

    def format_tree(self, max_nodes: int = 200) -> str:
        """Draw the tree. It shows lengths and pages, never token ids."""
        return format_tree(self._tree, max_nodes)

    def __repr__(self) -> str:
        return (
            f"RadixCache({self.protected_size():,} tokens locked, "
            f"{self.evictable_size():,} evictable)"
        )

    def _key(self, token_ids: Ints) -> PrefixKey:
        ids = as_int32(token_ids, "Token ids")
        return PrefixKey(ids.tobytes(), 0, len(ids) // self._size, 4 * self._size, {})

    def _slots(self, pages: np.ndarray) -> np.ndarray:
        return (pages[:, None] * self._size + np.arange(self._size)).ravel().astype(np.int32)

    def _own_pages(self, slots: np.ndarray) -> np.ndarray:
        pages = slots[:: self._size].astype(np.intp) // self._size
        if not np.array_equal(self._slots(pages), slots):
            raise InvalidArgumentError("value must fill each page in order, as the allocator does.")
        check_held(self._pages.allocator, slots, "value")
        if self._pages.is_cached[pages].any() or len(np.unique(pages)) < len(pages):
            raise InvalidArgumentError("value has a page that already holds other tokens.")
        return pages

    def _locate(self, place: Place) -> Node | None:
        if not isinstance(place, Place) or place.tree is not self._tree:
            raise InvalidArgumentError(
                "Expected the last_device_node of this cache's match_prefix."
            )
        if place.end and (not any(place.node.pages) or place.node.end != place.end):
            raise InvalidArgumentError("This match has been evicted since. Match again.")
        return place.node if place.end else None
