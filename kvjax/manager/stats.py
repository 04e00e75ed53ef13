"""A snapshot of what a manager holds and has done."""

import dataclasses

from kvjax.manager.sequence import SequenceState
from kvjax.prefix.tree import Tree


@dataclasses.dataclass(frozen=True)
class GroupStats:
    """One group's pages. Groups that share a free list report the same capacity and free pages.

    A state group counts states. If they span pages of KV, it reports how many those would hold.
    """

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


@dataclasses.dataclass
class TierStats:
    """What the lower tiers hold, and what they have done. All ranks report the same."""

    host_capacity: dict[str, int] = dataclasses.field(default_factory=dict)
    """Pages, by the name of the free list that they back."""
    host_used: dict[str, int] = dataclasses.field(default_factory=dict)
    host_hit_tokens: int = 0
    """Tokens that came back from host memory, at admission or on resuming."""
    storage_hit_tokens: int = 0
    """Tokens that came back from storage."""
    offloaded_pages: int = 0
    loaded_pages: int = 0
    host_evicted_pages: int = 0
    skipped_pages: int = 0
    """Not copied to the host, since it had no room."""
    stored_pages: int = 0
    fetched_pages: int = 0
    pending_pages: int = 0
    """Waiting to be written to storage."""
    copy_errors: int = 0
    """Failed copies between the device and the host."""
    storage_errors: int = 0
    """Failed calls to the store, and damaged values."""
    prefetch_timeouts: int = 0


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

    def count_hit(self, seq: SequenceState, sign: int = 1) -> None:
        self.hit_tokens += sign * seq.num_cached
        if (name := seq.limited_by) is not None:
            lost = sign * (seq.num_matched - seq.num_cached)
            self.lost_hit_tokens[name] = self.lost_hit_tokens.get(name, 0) + lost


def snapshot(tree: Tree, num_running: int, counters: Counters, tiers: TierStats | None) -> Stats:
    groups = {
        group.name: GroupStats(
            capacity=rule.arena.free.capacity,
            free=rule.arena.num_free,
            pinned=(rule.num_taken - tree.num_evictable(rule)) // rule.width,
            evictable=tree.num_evictable(rule) // rule.width,
            evicted=rule.num_evicted // rule.width,
            lost_hit_tokens=counters.lost_hit_tokens.get(group.name, 0),
        )
        for group, rule in zip(tree.groups, tree.rule_of, strict=True)
    }
    return Stats(
        num_running=num_running,
        num_requests=counters.num_requests,
        num_retractions=counters.num_retractions,
        num_steps=counters.num_steps,
        prompt_tokens=counters.prompt_tokens,
        hit_tokens=counters.hit_tokens,
        num_nodes=tree.num_nodes,
        groups=groups,
        tiers=tiers,
    )
