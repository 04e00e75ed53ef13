"""Eviction policies: each ranks nodes, and the lowest rank goes first."""

from collections.abc import Callable
from typing import Any

from kvjax.errors import InvalidArgumentError
from kvjax.prefix.nodes import Node, PrefixKey


class Policy:
    """A ranking that needs only what a node records."""

    def __init__(self, rank: Callable[[Node], Any]) -> None:
        self.rank = rank

    def observe(self, namespace: bytes, key: PrefixKey, clock: int) -> int:
        """Note a request. Return how many uses the nodes that it adds start with."""
        return 0


_POLICIES: dict[str, Callable[[], Policy]] = {
    "lru": lambda: Policy(lambda node: node.last_used),
    "mru": lambda: Policy(lambda node: -node.last_used),
    "fifo": lambda: Policy(lambda node: node.created),
    "filo": lambda: Policy(lambda node: -node.created),
    "lfu": lambda: Policy(lambda node: (node.uses, node.last_used)),
    "priority": lambda: Policy(lambda node: (node.priority, node.last_used)),
}
POLICY_NAMES = tuple(_POLICIES)
DEFAULT_POLICY = "lru"


def make_policy(name: str) -> Policy:
    if not isinstance(name, str) or name.lower() not in _POLICIES:
        raise InvalidArgumentError(
            f"Unknown eviction policy {name!r}. Choose from {', '.join(POLICY_NAMES)}."
        )
    return _POLICIES[name.lower()]()
