"""The tree on its own, with SGLang's names, for engines that bring their own scheduler."""

from typing import NamedTuple

import numpy as np

from kvjax.allocators.ledger import PageLedger
from kvjax.allocators.slots import PagedTokenToKVPoolAllocator
from kvjax.errors import InvalidArgumentError
from kvjax.planning.layers import Retention
from kvjax.planning.limits import MAX_INDEX, check_int
from kvjax.prefix.identity import Label, encode_label
from kvjax.prefix.nodes import Node, PrefixKey, Track
from kvjax.prefix.policies import DEFAULT_POLICY, make_policy
from kvjax.prefix.printing import format_tree
from kvjax.prefix.radix import RadixTree
from kvjax.prefix.tokens import Ints, as_int32


class Place(NamedTuple):
    """The end of a match. It is good for locking until its pages are evicted."""

    tree: RadixTree
    node: Node
    end: int


class MatchResult(NamedTuple):
    device_indices: np.ndarray
    """The slot of each matched token."""
    last_device_node: Place


class _Borrowed(PageLedger):
    """Counts locks on pages that belong to an allocator, and frees them there."""

    def __init__(self, allocator: PagedTokenToKVPoolAllocator) -> None:
        super().__init__("full", allocator.size // allocator.page_size + 1)
        self.allocator = allocator

    def _give(self, pages: np.ndarray) -> None:
        self.allocator.free(pages * self.allocator.page_size)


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
        self._ledger = _Borrowed(allocator)
        track = Track("full", Retention(), self._ledger, size)
        self._tree = RadixTree([track], make_policy(policy, size, allocator.size), 4 * size)

    def match_prefix(self, token_ids: Ints, extra_key: Label = None) -> MatchResult:
        """The longest cached prefix. Different values of `extra_key` share nothing."""
        tree, key = self._tree, self._key(token_ids)
        root = tree.root(encode_label(extra_key, "extra_key"))
        path = [root, *tree.walk(root, key)]
        tree.clock += 1
        for node in path:
            node.last_used, node.uses = tree.clock, node.uses + 1
        last = path[-1]
        slots = self._slots(tree.gather(last, 0, 0))
        tree.settle(last)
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
            last = [root, *tree.insert(root, key, uses, priority)][-1]
            last.last_used = tree.clock
            if len(pages):
                tree.add_pages(last, 0, pages)
        finally:
            tree.settle(last)
        return present * self._size

    def inc_lock_ref(self, node: Place) -> None:
        """Protect a match from eviction. Locks nest."""
        if (last := self._locate(node)) is not None:
            self._tree.pin(last)
            self._ledger.hold(self._tree.gather(last, 0, 0))

    def dec_lock_ref(self, node: Place) -> None:
        if (last := self._locate(node)) is not None:
            if not last.pins:
                raise InvalidArgumentError("This match is not locked.")
            self._ledger.drop(self._tree.gather(last, 0, 0))
            self._tree.unpin(last)

    def evict(self, num_tokens: int) -> int:
        """Free up to `num_tokens` unlocked slots, rounded up to pages. Returns how many."""
        tree, wanted = self._tree, -(-check_int("num_tokens", num_tokens) // self._size)
        before = tree.num_cached[0]
        while (left := wanted - before + tree.num_cached[0]) and (leaf := tree.leaves.first()):
            tree.drop_tail(leaf, left)
        return (before - tree.num_cached[0]) * self._size

    def evictable_size(self) -> int:
        return self._tree.num_cached[0] * self._size - self.protected_size()

    def protected_size(self) -> int:
        return self._ledger.num_held * self._size

    def reset(self) -> None:
        """Return every slot to the allocator. Nothing may be locked."""
        if self.protected_size():
            raise InvalidArgumentError(f"{self.protected_size()} tokens are still locked.")
        self._tree.clear()

    def format_tree(self, max_nodes: int = 200) -> str:
        """Draw the tree. It shows lengths and pages, never token ids."""
        return format_tree(self._tree, self._size, max_nodes)

    def __repr__(self) -> str:
        return (
            f"RadixCache({self.protected_size():,} tokens locked, "
            f"{self.evictable_size():,} evictable)"
        )

    def _key(self, token_ids: Ints) -> PrefixKey:
        tokens = np.ascontiguousarray(as_int32(token_ids, "Token ids"))
        return PrefixKey.of(tokens, 0, len(tokens) // self._size, self._size, {})

    def _slots(self, pages: np.ndarray) -> np.ndarray:
        return (pages[:, None] * self._size + np.arange(self._size)).ravel().astype(np.int32)

    def _own_pages(self, slots: np.ndarray) -> np.ndarray:
        pages = slots[:: self._size].astype(np.intp) // self._size
        if not np.array_equal(self._slots(pages), slots):
            raise InvalidArgumentError("value must fill each page in order, as the allocator does.")
        self._ledger.allocator._check_held(slots, "value")
        if self._ledger.cached[pages].any() or len(np.unique(pages)) < len(pages):
            raise InvalidArgumentError("value has a page that already holds other tokens.")
        return pages

    def _locate(self, place: Place) -> Node | None:
        if not isinstance(place, Place) or place.tree is not self._tree:
            raise InvalidArgumentError(
                "Expected the last_device_node of this cache's match_prefix."
            )
        if place.end and (not place.node.pages or place.node.end != place.end):
            raise InvalidArgumentError("This match has been evicted since. Match again.")
        return place.node if place.end else None
