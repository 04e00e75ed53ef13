"""The memory plan: everything that the host half and the device half must agree on."""

import dataclasses
import functools

from kvjax.planning.buckets import Bucket, StepLimits, list_buckets
from kvjax.planning.layers import Retention
from kvjax.planning.layout import PoolLayout


@dataclasses.dataclass(frozen=True)
class Arena:
    """One free list. A page id from it addresses that page in each of its pools."""

    name: str
    num_pages: int
    """The reserved page 0 included."""
    pools: tuple[int, ...]
    """Indices into `Plan.pools`: the target model's pool, then any draft model's."""


@dataclasses.dataclass(frozen=True)
class Group:
    """Layers alike in format and retention. A sequence has one list of pages per group."""

    name: str
    retention: Retention
    arena: int
    layers: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Route:
    """Where one layer's data lives: its group, its pool and its index among the pool's layers."""

    group: int
    pool: int
    index: int
    owner: bool = True
    """False for a layer that reads another layer's keys and values."""


@dataclasses.dataclass(frozen=True)
class LayerRoutes:
    attention: Route | None = None
    state: Route | None = None
    cross_attention: Route | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is allocated on each device, and the limits that the manager enforces."""

    page_size: int
    context_len: int
    max_running_requests: int
    max_total_tokens: int
    pools: tuple[PoolLayout, ...]
    arenas: tuple[Arena, ...]
    groups: tuple[Group, ...]
    routes: tuple[LayerRoutes, ...]
    """By layer id. A draft model's layers follow the target's."""
    table_shape: tuple[int, int]
    """Rows and columns of the request table that each group other than a state group has."""
    max_step_tokens: int
    platform: str = "cpu"
    num_draft_tokens: int = 0
    pair_keys: bool = False
    """Whether the KV at a position also depends on the next token, as an EAGLE draft's does."""
    max_encoder_len: int = 0

    @functools.cached_property
    def buckets(self) -> tuple[Bucket, ...]:
        """Every shape that a step can have, in the order in which `prepare` tries them."""
        kinds = [group.retention.kind for group in self.groups]
        limits = StepLimits(
            page_size=self.page_size,
            max_tokens=self.max_step_tokens,
            max_seqs=self.max_running_requests,
            num_columns=self.table_shape[1],
            num_tables=len(kinds) - kinds.count("state"),
            num_states=kinds.count("state"),
            num_draft_tokens=self.num_draft_tokens,
            has_encoder="encoder" in kinds,
            shared_prefix=self.platform == "gpu" and "full" in kinds,
        )
        return list_buckets(limits)
