"""Eviction policies: each ranks nodes, and the lowest rank goes first."""

import math
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_intdigest

from kvjax.errors import InvalidArgumentError
from kvjax.prefix.keys import PrefixKey
from kvjax.prefix.nodes import Node

BLOCK_TOKENS = 512
"""The shortest prefix in the history. The others are 2, 4, 8, ... times as long."""
MAX_USES = 3
NOISE = 0.15
"""Log odds below this do not count as evidence that used prefixes return more often."""


class Policy:
    """A ranking that needs only what a node records."""

    def __init__(self, rank: Callable[[Node], Any]) -> None:
        self.rank = rank

    def observe(self, namespace: bytes, key: PrefixKey, matched_end: int, clock: int) -> float:
        """Note a request. Return how many uses the nodes that it adds start with."""
        return 0


class Adaptive(Policy):
    """LRU, where each earlier use, up to three, makes a prefix count as more recent.

    Uses are remembered in a history of prefixes that outlives eviction. If prefixes come back after
    `gap` on average, and those with earlier uses have `odds` times the odds of coming back, a use
    is worth `gap * ln(odds)` of age. Both are measured, so without such a pattern this is LRU.
    """

    def __init__(self, page_size: int, capacity_tokens: int) -> None:
        super().__init__(self._rank)
        self.bonus = 0.0
        self._block_columns = max(1, BLOCK_TOKENS // page_size)
        self._generation_size = max(1 << 15, 4 * capacity_tokens // BLOCK_TOKENS)
        # A prefix's hash maps to `8 * clock + uses`. The older half goes when the newer is full.
        self._recent: dict[int, int] = {}
        self._older: dict[int, int] = {}
        self._arrivals = [1.0] * (MAX_USES + 3)
        """Blocks that came with 0, 1, ... earlier uses; the last entry takes all the rest."""
        self._gap = 0.0
        self._num_gaps = self._num_requests = 0

    def _rank(self, node: Node) -> float:
        return node.last_used + self.bonus * (node.uses if node.uses < MAX_USES else MAX_USES)

    def observe(self, namespace: bytes, key: PrefixKey, matched_end: int, clock: int) -> float:
        """A prefix's uses stand for the columns from its last block to the next prefix's."""
        block, recent, stamp = self._block_columns, self._recent, 8 * clock + 1
        names = self._prefix_hashes(namespace, key)
        num_seen = start = missed_uses = last = 0
        for name in names:
            if not (entry := recent.get(name) or self._older.get(name)):
                break
            last, uses, num_seen = entry, entry & 7, num_seen + 1
            end = key.end if num_seen == len(names) else 2 * start + block
            self._arrivals[uses] += (end - start) / block
            recent[name] = stamp + (uses if uses <= MAX_USES else MAX_USES + 1)
            if end > matched_end:
                missed_uses += min(uses, MAX_USES) * (end - max(start, matched_end))
            start = end
        for name in names[num_seen:]:
            recent[name] = stamp
        if names:
            self._arrivals[0] += (key.end - start) / block
        self._learn(clock - last // 8 if 0 < last & 7 <= MAX_USES else None)
        return missed_uses / (key.end - matched_end) if missed_uses else 0

    def _prefix_hashes(self, namespace: bytes, key: PrefixKey) -> list[int]:
        """Chained over the last few tokens of each prefix, which is enough for a ranking."""
        names, name = [], xxh3_64_intdigest(namespace)
        data, size, total = key.data, self._block_columns * key.page_bytes, key.end * key.page_bytes
        while size <= total:
            names.append(name := xxh3_64_intdigest(data[size - 64 : size], name))
            size *= 2
        return names

    def _learn(self, gap: int | None) -> None:
        """`gap` is the time since the request's prefix was last seen, unless that is a hot one."""
        if gap is not None:
            self._num_gaps += 1
            self._gap += (gap - self._gap) / min(self._num_gaps, 256)
        if len(self._recent) > self._generation_size:
            self._recent, self._older = {}, self._recent
        self._num_requests += 1
        if self._num_requests % 32 == 0:
            new, *used, _ = self._arrivals
            advantage = _log_odds(sum(used[1:]) / sum(used[:-1])) - _log_odds(used[0] / new)
            self.bonus = self._gap * max(0.0, advantage - NOISE)
            self._arrivals = [max(1.0, 0.995 * count) for count in self._arrivals]


def _log_odds(chance: float) -> float:
    # Near certainty, small errors in the chance would make large differences in the odds.
    chance = min(max(chance, 0.02), 0.85)
    return math.log(chance / (1 - chance))


_RANKS: dict[str, Callable[[Node], Any]] = {
    "lru": lambda node: node.last_used,
    "mru": lambda node: -node.last_used,
    "fifo": lambda node: node.created,
    "filo": lambda node: -node.created,
    "lfu": lambda node: (node.uses, node.last_used),
    "priority": lambda node: (node.priority, node.last_used),
}
DEFAULT_POLICY = "adaptive"
POLICY_NAMES = (DEFAULT_POLICY, *_RANKS)


def check_policy(name: str) -> str:
    if not isinstance(name, str) or name.lower() not in POLICY_NAMES:
        raise InvalidArgumentError(
            f"Unknown eviction policy {name!r}. Choose from {', '.join(POLICY_NAMES)}."
        )
    return name.lower()


def make_policy(name: str, page_size: int, capacity_tokens: int) -> Policy:
    name = check_policy(name)
    return Policy(_RANKS[name]) if name in _RANKS else Adaptive(page_size, capacity_tokens)
