"""A snapshot of what a manager holds and has done."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from kvjax.manager.sequences import Sequence, SequenceTable
from kvjax.manager.transfers import TierStats
from kvjax.prefix.radix import RadixTree

if TYPE_CHECKING:
    from kvjax.manager.tiering import Tiering


@dataclasses.dataclass(frozen=True)
class GroupStats:
    """One group's pages. Groups that share a free list report the same capacity and free pages."""

    capacity: int
    free: int
    pinned: int
    """Held by running sequences."""
    evictable: int
    """Cached, and held by none."""
    evicted: int
    """Evicted so far."""
    lost_hit_tokens: int
    """Tokens that matched a known prefix but were recomputed, since this group lacked the window
    or state to resume from."""


@dataclasses.dataclass(frozen=True)
class Stats:
    """Counts since the manager was made, and its use of pages now."""

    num_running: int
    num_requests: int
    num_retractions: int
    num_steps: int
    prompt_tokens: int
    hit_tokens: int
    """Prompt tokens that were reused at admission. Resuming a sequence does not count."""
    num_nodes: int
    groups: dict[str, GroupStats]
    tiers: TierStats | None = None
    """None without lower tiers."""

    @property
    def hit_rate(self) -> float:
        return self.hit_tokens / self.prompt_tokens if self.prompt_tokens else 0.0


@dataclasses.dataclass
class Counters:
    num_requests: int = 0
    num_retractions: int = 0
    num_steps: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0
    lost_hit_tokens: dict[str, int] = dataclasses.field(default_factory=dict)

    def count_hit(self, seq: Sequence, sign: int = 1) -> None:
        self.hit_tokens += sign * seq._num_cached
        if (name := seq._limited_by) is not None:
            lost = sign * (seq._num_matched - seq._num_cached)
            self.lost_hit_tokens[name] = self.lost_hit_tokens.get(name, 0) + lost


def snapshot(
    table: SequenceTable, tree: RadixTree, counters: Counters, tiers: "Tiering | None" = None
) -> Stats:
    groups = {}
    for t, track in enumerate(tree.tracks):
        ledger = track.ledger
        pinned, evictable = ledger.num_held, ledger.num_evictable
        if table.ledgers.count(ledger) > 1:
            held = np.zeros(ledger.capacity + 1, np.bool_)
            for seq in table.running():
                held[table.held(t, seq._row)] = True
            pinned = int(held.sum())
            evictable = tree.num_cached[t] - int((held & ledger.cached).sum())
        lost = counters.lost_hit_tokens.get(track.name, 0)
        groups[track.name] = GroupStats(
            ledger.capacity, len(ledger.free), pinned, evictable, tree.num_evicted[t], lost
        )
    return Stats(
        num_running=len(table.seqs) - len(table.free_rows),
        num_requests=counters.num_requests,
        num_retractions=counters.num_retractions,
        num_steps=counters.num_steps,
        prompt_tokens=counters.prompt_tokens,
        hit_tokens=counters.hit_tokens,
        num_nodes=tree.num_nodes,
        groups=groups,
        tiers=None if tiers is None else tiers.stats(),
    )
