"""What a manager keeps, for the parts of kvjax that work beside it."""

import dataclasses
from typing import NamedTuple

import xxhash

from kvjax.manager.guard import Guard
from kvjax.manager.open_steps import OpenSteps
from kvjax.manager.overlap import Overlap
from kvjax.manager.sequence import Rows
from kvjax.manager.sharing import Sharing
from kvjax.manager.stats import Counters
from kvjax.prefix.identity import Label
from kvjax.prefix.tree import Tree


@dataclasses.dataclass
class Weights:
    version: Label
    is_repeated: bool = False
    """Whether `invalidate` has given new weights the name of the old ones."""

    @property
    def is_named(self) -> bool:
        return self.version not in (None, "", b"") and not self.is_repeated


class Books(NamedTuple):
    """The parts of a manager that kvjax's tiers and events work on."""

    guard: Guard
    tree: Tree
    rows: Rows
    steps: OpenSteps
    sharing: Sharing
    overlap: Overlap
    counters: Counters
    weights: Weights

    def fingerprint(self) -> int:
        tree, digest = self.tree, xxhash.xxh3_64()
        for arena in tree.arenas:
            digest.update(arena.free_pages().tobytes())
        for seq in self.rows.running():
            digest.update(repr((seq.row, seq.computed, seq.holdings.by_rule)).encode())
            digest.update(seq.identity.namespace + seq.ids())
        evictable = list(map(tree.num_evictable, tree.rules))
        digest.update(repr((tree.clock, tree.num_created, evictable)).encode())
        return digest.intdigest() >> 1
