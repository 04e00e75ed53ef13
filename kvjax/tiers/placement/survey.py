"""Where each page of one prefix is, and how much of the prefix can be put together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvjax.prefix.keys import PrefixKey
from kvjax.prefix.nodes import Node
from kvjax.prefix.tree import Tree

Masks = Sequence[np.ndarray]
"""By group, a flag for each column."""


class Prefix(NamedTuple):
    """All that a request could reuse. The key starts at column 0."""

    namespace: bytes
    key: PrefixKey
    encoder_columns: int
    spans: tuple[tuple[int, int], ...]
    """Ranges of tokens inside which the request cannot resume, such as images."""


def descend(tree: Tree, prefix: Prefix) -> list[tuple[Node, int]]:
    """The nodes that match the prefix from the root on, each with the column where that stops."""
    node, key, path = tree.roots.get(prefix.namespace), prefix.key, []
    while node is not None:
        end = key.agrees_until(node) if node.parent else 0
        path.append((node, end))
        node = node.children.get(key.edge(end)) if node.end == end < key.end else None
    return path


class Survey:
    """`device[g]` and `host[g]` give group `g`'s page for each column of the key, or 0.

    An encoder's columns are its own pages. It is wanted whole, whatever the prefix's length.
    """

    def __init__(self, tree: Tree, prefix: Prefix) -> None:
        self.tree, self.end, self._spans = tree, prefix.key.end, prefix.spans
        self.encoders = [group for rule in tree.encoders for group in rule.groups]
        lengths = [
            prefix.encoder_columns if group in self.encoders else self.end
            for group in range(len(tree.groups))
        ]
        self.device = [np.zeros(length, np.intp) for length in lengths]
        self.host = [np.zeros(length, np.intp) for length in lengths]
        self.pinned = [np.zeros(length, np.bool_) for length in lengths]
        """The device pages that some sequence uses."""
        for node, end in descend(tree, prefix):
            for group in range(len(lengths)):
                if (group in self.encoders) == (node.parent is None):
                    self._add(node, group, end if node.parent else lengths[group])

    def _add(self, node: Node, group: int, end: int) -> None:
        rule, last = self.tree.rule_of[group], max(node.end, end)
        if node.host_pages:
            host = node.host_pages[group][: end - node.start]
            self.host[group][node.start : node.start + len(host)] = host
        device = rule.of_group(node.pages[rule.index], group)
        if (first := last - len(device)) < end:
            self.device[group][first:end] = device[: end - first]
            self.pinned[group][last - rule.num_pinned(node) : end] = True

    def in_memory(self) -> list[np.ndarray]:
        return [(device | host) > 0 for device, host in zip(self.device, self.host, strict=True)]

    def choose(
        self, have: Masks, costs: Masks, room: Sequence[int], *, on_device: bool = False
    ) -> tuple[int, list[np.ndarray]]:
        """The last column at which a request could resume, and by group the columns that it needs.

        Args:
            have: The columns that can be had.
            costs: The columns that would take up room.
            room: By arena, the pages that are available.
            on_device: Whether that room is the device's, where states may take pages of KV.
        """
        groups, left = self.tree.groups, list(room)
        for group in self.encoders:
            left[groups[group].arena] -= int(np.count_nonzero(costs[group]))
        with_encoder = min(left) >= 0 and all(have[group].all() for group in self.encoders)
        ends = np.arange(self.end + 1)
        left_at = np.array(left if with_encoder else room)[:, None].repeat(len(ends), axis=1)
        fits, size = np.ones(len(ends), np.bool_), self.tree.page_size
        for first, last in self._spans:
            fits[first // size + 1 : -(-last // size)] = False
        for group, rule in enumerate(self.tree.rule_of):
            if group not in self.encoders:
                firsts = rule.first_column(ends)
                fits &= _count_between(~have[group], firsts) == 0
                arena, price = (rule.home, rule.span) if on_device else (rule.arena, 1)
                left_at[self.tree.arenas.index(arena)] -= price * _count_between(
                    costs[group], firsts
                )
        end = int(np.flatnonzero(fits & (left_at >= 0).all(axis=0))[-1])
        return end, [
            np.arange(len(self.host[group]) * with_encoder)
            if group in self.encoders
            else np.arange(rule.first_column(end), end)
            for group, rule in enumerate(self.tree.rule_of)
        ]


def _count_between(mask: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """For each `end`, how many of the columns `[firsts[end], end)` are flagged."""
    totals = np.cumulative_sum(mask, dtype=np.intp, include_initial=True)
    return totals - totals[firsts]
