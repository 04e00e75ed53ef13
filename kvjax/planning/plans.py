"""The memory plan: everything that the host half and the device half must agree on."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from fractions import Fraction

import xxhash

from kvjax.errors import UnsupportedError
from kvjax.planning.buckets import Bucket, StepLimits, list_buckets, record_size, usual_buckets
from kvjax.planning.formats import Format
from kvjax.planning.layers import LayerSpec
from kvjax.planning.layout import PoolLayout
from kvjax.planning.retention import Retention, Scope
from kvjax.planning.sizes import format_bytes
from kvjax.planning.spec import ModelSpec
from kvjax.planning.stripes import Stripes


@dataclasses.dataclass(frozen=True)
class Arena:
    """One free list. A page id from it addresses that page in each of its pools."""

    name: str
    num_pages: int
    """The reserved page 0 included."""
    pools: tuple[int, ...]
    """Indices into `Plan.pools`: the target model's pool, then any draft model's."""
    stripes: Stripes | None = None
    """Set if its pages are recurrent states that span pages of another arena. Its pools then have
    no arrays, and `num_pages` says how many states there could be if there were no KV."""
    nominal_pages: int | None = None
    """Where states and KV share memory: this arena's part of it, with requests of usual length."""


@dataclasses.dataclass(frozen=True)
class Group:
    """Layers alike in format and retention. A sequence has one list of pages per group."""

    name: str
    retention: Retention
    arena: int
    layers: tuple[int, ...]
    """The layers that store into it on this pipeline stage, once for each role that does."""


@dataclasses.dataclass(frozen=True)
class Route:
    """Where a layer keeps the data of one role."""

    group: int
    pool: int
    index: int
    """Among the pool's layers."""
    format: Format
    """As the whole model has it, before any split over devices."""
    owner: bool = True
    """False for a layer that reads another layer's keys and values."""


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What is allocated on each device, and the limits that the manager enforces."""

    page_size: int
    context_len: int
    max_running_requests: int
    max_total_tokens: int
    pools: tuple[PoolLayout, ...]
    arenas: tuple[Arena, ...]
    groups: tuple[Group, ...]
    routes: tuple[dict[str, Route], ...]
    """By layer id, then by the name of the role. A draft model's layers follow the target's."""
    table_shape: tuple[int, int]
    """Rows and columns of the request table that each group other than a state group has."""
    max_step_tokens: int
    platform: str = "cpu"
    num_draft_tokens: int = 0
    pair_keys: bool = False
    """Whether the KV at a position also depends on the next token, as an EAGLE draft's does."""
    max_encoder_len: int = 0
    num_prealloc_rows: int = 0
    """Rows beyond `max_running_requests`, for requests whose KV is still arriving."""
    spec: ModelSpec | None = None
    """The whole target model, before any split."""
    draft: ModelSpec | None = None
    kv_dtype: str = "bf16"
    tp: int = 1
    """Devices that split the heads of one replica."""
    dp: int = 1
    """Data-parallel replicas, each with pools and a manager of its own."""
    pp: int = 1
    pp_rank: int = 0
    """The pipeline stage whose pools these are. Stages differ in nothing that the host sees."""
    reuse: bool = True
    """Whether there is room for the windows and states of cached prefixes."""
    budget_bytes: int | None = None
    staging_bytes: int | None = None
    """The part of the budget that is kept for the tiers' copies, if the plan has a size for it."""
    max_decode_steps: int = 1
    """The most steps of a loop. With 1 there are no loops."""
    lists_all_buckets: bool = True
    """False if `max_step_tokens` is only what the pool allows."""
    checkpoints_in_step: bool = False
    """Whether a step may also store recurrent states from the middle of a sequence's tokens."""
    batch_invariant: bool = False
    """Whether the order in which attention adds up a token's keys depends only on that token."""

    def __hash__(self) -> int:
        # JAX hashes the plan on every call of a jitted step.
        return hash((self.page_size, self.max_total_tokens, self.table_shape, len(self.routes)))

    def __repr__(self) -> str:
        groups = ", ".join(group.name for group in self.groups)
        return (
            f"Plan({self.max_total_tokens:,} tokens in pages of {self.page_size}, "
            f"{self.max_running_requests:,} requests, {self.kv_dtype}, groups [{groups}], "
            f"{format_bytes(self.total_bytes)} on {self.platform})"
        )

    @property
    def specs(self) -> tuple[ModelSpec, ...]:
        """The target model, then the draft model if there is one."""
        return tuple(spec for spec in (self.spec, self.draft) if spec)

    @functools.cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        """What each layer is, by layer id as in `routes`."""
        return tuple(layer for spec in self.specs for layer in spec.layers)

    @functools.cached_property
    def bidirectional_images(self) -> bool:
        """Whether `LayerSpec.bidirectional_images` holds for any layer."""
        return any(layer.bidirectional_images for layer in self.layers)

    @functools.cached_property
    def allows_trees(self) -> bool:
        """Whether drafts may branch. They may not where it matters which keys lie side by side."""
        roles = (role for layer in self.layers for role in layer.extra_roles)
        return not self.batch_invariant and not any(role.spans_tokens for role in roles)

    @property
    def causal(self) -> bool:
        """Whether `ModelSpec.causal` holds for the target and the draft."""
        return all(spec.causal for spec in self.specs)

    @property
    def fixed_rope_len(self) -> int | None:
        """The lower `ModelSpec.fixed_rope_len` of the target and the draft."""
        return min((s.fixed_rope_len for s in self.specs if s.fixed_rope_len), default=None)

    @property
    def model_id(self) -> str:
        """The names and revisions of the target and draft models, for keys of stored pages."""
        return "+".join(f"{spec.name}@{spec.revision}" for spec in self.specs)

    @property
    def num_tables(self) -> int:
        return sum(not group.retention.is_state for group in self.groups)

    @property
    def shares_arena(self) -> bool:
        """Whether recurrent states lie in pages of KV, and not in arrays of their own."""
        return any(arena.stripes for arena in self.arenas)

    @functools.cached_property
    def pool_stripes(self) -> tuple[Stripes | None, ...]:
        """By pool: where its states lie, if it has no arrays."""
        by_pool = {pool: arena.stripes for arena in self.arenas for pool in arena.pools}
        return tuple(by_pool[pool] for pool in range(len(self.pools)))

    @property
    def allocated_pools(self) -> dict[int, PoolLayout]:
        """The pools that have arrays, by index."""
        return {i: pool for i, pool in enumerate(self.pools) if not self.pool_stripes[i]}

    def table_shape_of(self, group: Group) -> tuple[int, int] | None:
        """The shape of the group's table. That of states which span pages has a row a slot."""
        arena = self.arenas[group.arena]
        if arena.stripes:
            return arena.num_pages, arena.stripes.span
        return None if group.retention.is_state else self.table_shape

    @property
    def table_bytes(self) -> int:
        return 4 * sum(math.prod(self.table_shape_of(group) or [0]) for group in self.groups)

    @property
    def record_bytes(self) -> int:
        """The cache's record of the steps that it has run."""
        return 4 * record_size(self.platform)

    @property
    def total_bytes(self) -> int:
        """What `KVCache.create` allocates on each device."""
        pools = self.allocated_pools.values()
        return sum(pool.total_bytes for pool in pools) + self.table_bytes + self.record_bytes

    @property
    def bytes_per_token(self) -> int:
        """One token's KV on one device, over all layers that store any, before padding."""
        return self._payload_bytes("full", "local")

    @property
    def state_bytes_per_request(self) -> int:
        """One recurrent state on one device, over all layers, before padding."""
        return self._payload_bytes("state")

    def stored_routes(self) -> Iterator[tuple[int, Route]]:
        """Each route through which a layer writes, with the layer's id."""
        for layer, routes in enumerate(self.routes):
            yield from ((layer, route) for route in routes.values() if route.owner)

    def _payload_bytes(self, *scopes: Scope) -> int:
        pools = (
            self.pools[route.pool]
            for _, route in self.stored_routes()
            if self.groups[route.group].retention.scope in scopes and route.format.is_kv
        )
        return math.ceil(sum(Fraction(pool.row_bytes, pool.tokens_per_row) for pool in pools))

    @functools.cached_property
    def buckets(self) -> tuple[Bucket, ...]:
        """The shapes to warm up: all, or without a `max_step_tokens`, up to 16,384 tokens."""
        return self.all_buckets if self.lists_all_buckets else usual_buckets(self.all_buckets)

    @functools.cached_property
    def all_buckets(self) -> tuple[Bucket, ...]:
        """Every shape that a step can have, in the order in which `prepare` tries them."""
        scopes = [group.retention.scope for group in self.groups]
        limits = StepLimits(
            page_size=self.page_size,
            max_tokens=self.max_step_tokens,
            max_seqs=self.max_running_requests,
            num_columns=self.table_shape[1],
            num_tables=len(scopes) - scopes.count("state"),
            num_states=scopes.count("state"),
            num_draft_tokens=self.num_draft_tokens,
            has_encoder="encoder" in scopes,
            shared_prefix=self.platform == "gpu" and "full" in scopes and not self.batch_invariant,
            max_decode_steps=self.max_decode_steps,
            allows_trees=self.allows_trees,
            has_images=self.bidirectional_images,
            state_span=max((a.stripes.span for a in self.arenas if a.stripes), default=0),
            checkpoints_in_step=self.checkpoints_in_step,
            owner=(self._fingerprint(),),
        )
        return list_buckets(limits)

    def _fingerprint(self) -> int:
        """Differs between two plans if a step of one would be misread by a cache of the other.

        It is the same in every process, and on every pipeline stage, since one manager serves all.
        """
        facts = (
            self.page_size,
            self.table_shape,
            [arena.num_pages for arena in self.arenas],
            [(group.retention, group.arena) for group in self.groups],
            self.layers,
            (self.causal, self.fixed_rope_len, self.pair_keys),
            (self.num_draft_tokens, self.max_encoder_len),
        )
        return xxhash.xxh3_64_intdigest(repr(facts).encode())


def states_held(reuse: bool, num_draft_tokens: int) -> int:
    """The most states that a running request holds in one group.

    With reuse, those are its checkpoint, the state that a step reads and the one that it writes.
    """
    return (3 if reuse else 1) + num_draft_tokens


def check_state_arrays(plan: Plan, user: str) -> None:
    """Refuse a plan whose states `user`, which indexes arrays by slot, could not serve."""
    if plan.shares_arena:
        raise UnsupportedError(
            f"{user} needs recurrent states in arrays of their own, and this plan keeps them in "
            "pages of KV. Plan with fixed_state_pool=True."
        )


def check_last_states_only(plan: Plan, user: str) -> None:
    """Refuse a plan that counts on states which `user` never sees."""
    if plan.checkpoints_in_step:
        raise UnsupportedError(
            f"{user} stores only the states that a step ends with, and this plan also wants some "
            "from inside a step. Plan without checkpoints_in_step, or use causal_conv, "
            "gated_delta and ssd."
        )


def arena_page_bytes(plan: Plan, arena: int) -> int:
    """One page of an arena on one device, over all of its pools."""
    return sum(plan.pools[pool].page_bytes for pool in plan.arenas[arena].pools)
