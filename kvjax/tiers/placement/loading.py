"""Brings a prefix from the host into the device's part of the tree."""

from collections.abc import Callable

import numpy as np

from kvjax.allocators.free_list import Pages
from kvjax.prefix.eviction import num_available
from kvjax.prefix.nodes import Node
from kvjax.prefix.rules.base import Rule
from kvjax.prefix.rules.partial import PartialRule
from kvjax.tiers.placement.offload import Offloader
from kvjax.tiers.placement.survey import Prefix, Survey
from kvjax.tiers.placement.transfers import Copy


class Load:
    """The longest part of a prefix that the host completes and the device has room for."""

    def __init__(self, offloader: Offloader, prefix: Prefix) -> None:
        self.offloader, self.index, self.prefix = offloader, offloader.index, prefix
        self.tree = tree = self.index.tree
        self.survey = survey = Survey(tree, prefix)
        room = [num_available(tree, arena) for arena in tree.arenas]
        costs = [~pinned for pinned in survey.pinned]
        self.end, self.needed = survey.choose(survey.in_memory(), costs, room, on_device=True)
        self.missing = [own[survey.device[g][own] == 0] for g, own in enumerate(self.needed)]
        """By group: the needed columns that the device lacks."""

    @property
    def must_copy(self) -> bool:
        return any(map(len, self.missing))

    @property
    def has_encoder(self) -> bool:
        return any(len(self.needed[group]) for group in self.survey.encoders)

    def sources(self, columns: list[np.ndarray]) -> list[np.ndarray]:
        """By group, the host pages of these columns."""
        return [host[own] for host, own in zip(self.survey.host, columns, strict=True)]

    def first_part(self, room: list[int]) -> tuple[int, list[np.ndarray]]:
        """The end and missing columns of the longest hit that copies `room` pages of each arena.

        If no such hit adds anything, they are those of the whole load.
        """
        survey, lacking = self.survey, [device == 0 for device in self.survey.device]
        end, needed = survey.choose(survey.in_memory(), lacking, room)
        missing = [own[lacks[own]] for own, lacks in zip(needed, lacking, strict=True)]
        is_part = 0 < end < self.end and any(map(len, missing))
        return (end, missing) if is_part else (self.end, self.missing)

    def run(self, uses: float, priority: int, attach: Callable[[], None]) -> bool:
        """Copy the missing pages and give them to their nodes. Returns whether that succeeded.

        `attach` is called while the path is still locked. At the start of a chunk no page may be
        needed, and a node without any lasts only as long as its locks.
        """
        tree, path = self.tree, self.index.path_to(self.prefix, self.end)
        # Making room must not evict the pages that are there already.
        tree.lock(path[-1])
        pins = [(rule, *pin) for rule in tree.partial for pin in self._present(rule, path)]
        for rule, node, column in pins:
            rule.pin(node, column)
        fresh = self._copy()
        if fresh is not None:
            key = self.prefix.key.until(self.end)
            tree.publish(tree.root(self.prefix.namespace), key, uses, priority)
            for each, pages in zip(tree.rules, fresh, strict=True):
                self._hand_out(each, pages, path)
                self.offloader.loaded(each.groups.start, pages)
            attach()
        for rule, node, column in pins:
            rule.move_pin(node, column)
        tree.unlock(path[-1])
        if not path[-1].on_device:
            tree.prune(next((node for node in reversed(path) if node.on_device), None))
        tree.prune(path[-1])
        return fresh is not None

    def _present(self, rule: PartialRule, path: list[Node]) -> list[tuple[Node, int]]:
        """The nodes that have needed device pages of the rule, each with the first such column."""
        if not len(needed := self.needed[rule.groups.start]):
            return []
        first = -len(needed) if rule.retention.is_encoder else int(needed[0])
        columns = ((node, max(first, rule.first_cached(node))) for node in path)
        return [(node, column) for node, column in columns if column < node.end]

    def _copy(self) -> list[Pages] | None:
        """By rule, fresh device pages that hold the missing columns; None if the copy failed."""
        sources = self.sources(self.missing)
        for ledger, pages in zip(self.index.ledgers, sources, strict=True):
            ledger.hold(pages)
        fresh, loads = [], []
        for rule in self.tree.rules:
            count = len(self.missing[rule.groups.start]) * rule.width
            self.offloader.make_room(rule.arena, count)
            fresh.append(rule.take(count))
            for group in rule.groups if count else ():
                targets = rule.arena.locate(rule.of_group(fresh[-1], group))
                loads.append(Copy(self.tree.groups[group].arena, targets, sources[group]))
        has_succeeded = self.offloader.copy(loads)
        for ledger, pages in zip(self.index.ledgers, sources, strict=True):
            ledger.drop(pages)
        if has_succeeded:
            return fresh
        for rule, own in zip(self.tree.rules, fresh, strict=True):
            rule.give(own)
        return None

    def _hand_out(self, rule: Rule, pages: Pages, path: list[Node]) -> None:
        """Give each node the pages of its missing columns."""
        columns, start = self.missing[rule.groups.start], 0
        for node in path:
            count = len(columns) if rule.retention.is_encoder else columns.searchsorted(node.end)
            if (end := int(count) * rule.width) > start:
                rule.add(node, pages[start:end])
                start = end
