"""The device half of a plan: all pools and request tables, as one pytree."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.manager.inputs import StepInputs, field_map
from kvjax.manager.manager import CacheManager
from kvjax.manager.order import Fault, check_record
from kvjax.pallas import Backend
from kvjax.pallas.checks import as_indices
from kvjax.pallas.pytrees import pytree
from kvjax.planning.buckets import Bucket, record_size
from kvjax.planning.layout import PoolLayout
from kvjax.planning.plans import Plan
from kvjax.planning.sizes import format_bytes
from kvjax.pools import layer_io, records
from kvjax.pools.base import Kernels, Pool, SidePool, allocate_pool, pool_splits
from kvjax.pools.batch import Batch
from kvjax.pools.begin import Tables, begin_step
from kvjax.pools.checks import STATIC, check_alive, check_type, is_traced
from kvjax.pools.mamba import LayerState, MambaPool
from kvjax.pools.mha import DoubleSparseTokenToKVPool, MHATokenToKVPool
from kvjax.pools.mla import MLATokenToKVPool, NSATokenToKVPool
from kvjax.pools.routing import find_place, first_scale_row, group_view
from kvjax.pools.sharding import (
    PER_REPLICA,
    Placement,
    allocate,
    num_shards,
    run_sharded,
)
from kvjax.pools.table import ReqToTokenPool
from kvjax.pools.token_pool import TokenPool, stack_scales


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KVCache:
    """Everything that a plan keeps on the device. Donate it to each jitted step.

    A `layer` is an id from the model, with a draft model's after the target's. It may be traced,
    as under `lax.scan`. Its group must then be known: the only one there is, or `group=` with a
    name from `plan.groups` or the id of any layer in the group. Give an id for a draft model's
    layers. A traced layer outside the group writes nothing and reads NaN.

    `role` names one of the layer's `extra_roles`, in place of the usual one for that call.
    """

    pools: tuple[Pool, ...]
    """In the order of `plan.pools`."""
    tables: Tables
    """By group; a state group has one, from slots to pages, only if its states span pages."""
    record: Array
    """int32: which steps have begun on this cache, and whether it is out of step."""
    plan: Plan = dataclasses.field(metadata=STATIC)
    placement: Placement | None = dataclasses.field(default=None, metadata=STATIC)

    @classmethod
    def create(
        cls,
        plan: Plan,
        *,
        mesh: Mesh | None = None,
        tp_axis: str = "tp",
        dp_axis: str = "dp",
        device: jax.Device | None = None,
        backend: Backend | None = None,
        interpret: bool = False,
    ) -> Self:
        """Allocate `plan.total_bytes` on each device, zeroed.

        Args:
            mesh: splits the cache by the plan's `tp` and `dp` along the axes of these names.
                Without it the cache is one device's part.
            device: where to put a cache that has no mesh. By default, JAX's default device.
            backend: for every op; runs or raises. By default each takes the fastest that suits
                it, which `kvjax.backends_used(step, ...)` reports.
            interpret: run a Pallas back end in its interpreter, on any device.
        """
        check_type("plan", plan, Plan, "kvjax.plan")
        if mesh is not None and device is not None:
            raise InvalidArgumentError("Give a mesh or a device, not both.")
        kernels, placement = Kernels(backend, interpret), None
        if mesh is not None:
            placement = Placement.create(
                mesh, tp=plan.tp, dp=plan.dp, tp_axis=tp_axis, dp_axis=dp_axis
            )
        where = placement or device
        pools = tuple(
            MambaPool((), None, layout, kernels=kernels)
            if stripes
            else _pool_class(layout)(*allocate_pool(layout, where), layout, kernels=kernels)
            for layout, stripes in zip(plan.pools, plan.pool_stripes, strict=True)
        )
        tables = tuple(
            ReqToTokenPool(allocate(shape, "int32", PER_REPLICA, where), kernels) if shape else None
            for shape in map(plan.table_shape_of, plan.groups)
        )
        record = allocate((record_size(plan.platform),), "int32", PER_REPLICA, where)
        return cls(pools, tables, record, plan, placement)

    def __repr__(self) -> str:
        pools = ", ".join(layout.name for layout in self.plan.pools)
        mesh = f", mesh {dict(self.placement.mesh.shape)}" if self.placement else ""
        size = format_bytes(self.plan.total_bytes)
        return f"KVCache(pools [{pools}], {self.plan.kv_dtype}, {size} a device{mesh})"

    def begin(self, inputs: StepInputs) -> tuple[Self, Batch]:
        """Start a step: apply its table changes, page copies and slot moves.

        Call it once a step. To run a step as several jitted calls, pass the batch between them.
        If the cache is out of step with the manager, attention and states are NaN from then on,
        and `check` says why. Outside `jit`, this raises `OutOfStepError` itself.
        """
        check_type("inputs", inputs, StepInputs, "step.inputs")
        _check_step(self, inputs.bucket)
        replicas, size = num_shards(self.placement)[0], field_map(inputs.bucket).size
        if replicas > 1 and np.ndim(inputs.packed) == 1:
            raise InvalidArgumentError(
                f"This cache has {replicas} replicas. Join a step of each with stack_inputs."
            )
        shape = (size,) if np.ndim(inputs.packed) == 1 else (replicas, size)
        packed = jnp.asarray(as_indices("inputs.packed", inputs.packed, shape))
        splits = self._splits()
        with jax.named_scope("kvjax.begin"):
            pools, tables, record, batch = run_sharded(
                functools.partial(begin_step, self.plan),
                self.placement,
                (self.pools, self.tables, self.record, StepInputs(packed, inputs.bucket)),
                (splits.pools, splits.tables, PER_REPLICA, PER_REPLICA),
                (splits.pools, splits.tables, PER_REPLICA, PER_REPLICA),
            )
        cache = dataclasses.replace(self, pools=pools, tables=tables, record=record)
        if not is_traced(record):
            cache.check()
        return cache, dataclasses.replace(batch, placement=self.placement)

    def check(self, manager: CacheManager | Sequence[CacheManager] | None = None) -> None:
        """Raise `OutOfStepError`, with the cause, if a step found this cache out of step.

        It waits for the steps that were dispatched.

        Args:
            manager: Also check that the cache has run all the steps that this manager has
                committed. For data-parallel replicas, their managers in order.
        """
        check_alive("cache", self)
        if is_traced(self.record):
            raise InvalidArgumentError("check reads from the device, so call it outside jit.")
        replicas = num_shards(self.placement)[0]
        managers = manager if isinstance(manager, Sequence) else [manager]
        if manager is not None:
            for each in managers:
                check_type("manager", each, CacheManager, "kvjax.CacheManager")
            if len(managers) != replicas:
                raise InvalidArgumentError(f"Pass a manager for each of the {replicas} replica(s).")
        for device, replica in records.replicas(self.record).items():
            owner = None if manager is None else managers[replica]
            log = None if owner is None else owner.step_log
            check_record(records.read(self.record, device), log)

    def write(
        self,
        layer: ArrayLike,
        batch: Batch,
        k: ArrayLike,
        v: ArrayLike | None = None,
        *,
        label: ArrayLike | None = None,
        index_key: ArrayLike | None = None,
        role: str = "attention",
        group: str | int | None = None,
    ) -> Self:
        """Store the step's tokens for one layer. Padding rows are ignored.

        Args:
            k: `[T, H, D]`. For MLA the whole rows `[T, 1, R + Q]`, latent first, and no `v`.
                For a role of `IndexKeys`, those: `[T, I]`.
            v: `[T, H, Dv]`.
            label: `[T, H, C]`, the keys' heavy channels; for double sparsity only.
            index_key: `[T, I]`; for NSA only.
        """
        site = find_site(self, role, layer, batch, group, writing=True)
        return self._with_pool(
            site, layer_io.write(site, k=k, v=v, label=label, index_key=index_key)
        )

    def write_cross(
        self,
        layer: ArrayLike,
        batch: Batch,
        k: ArrayLike,
        v: ArrayLike,
        *,
        role: str = "cross_attention",
        group: str | int | None = None,
    ) -> Self:
        """Store one layer's keys `[N, H, D]` and values for the encoder's output.

        They are those of the sequences marked in `batch.encoder_writes`, end to end and in order.
        Any rows after them are padding. Read them with `attend(..., cross=True)`.
        """
        site = find_site(self, role, layer, batch, group, writing=True)
        return self._with_pool(site, layer_io.write_cross(site, k, v))

    def read_state(
        self, layer: ArrayLike, batch: Batch, *, role: str = "state", group: str | int | None = None
    ) -> LayerState:
        """Each sequence's recurrent state `[B, ...]` before this step; zeros at its start.

        Read a layer's state before writing it: one sequence's old slot may be another's new one.
        """
        return layer_io.read_state(find_site(self, role, layer, batch, group))

    def write_state(
        self,
        layer: ArrayLike,
        batch: Batch,
        state: LayerState,
        *,
        drafts: LayerState | None = None,
        role: str = "state",
        group: str | int | None = None,
    ) -> Self:
        """Store each sequence's state `[B, ...]` after its last token that is no draft.

        Args:
            drafts: `[B, D, ...]`, the state after each draft. It is required in buckets whose
                `num_drafts` is not 0, and ignored past `batch.draft_lens`.
        """
        site = find_site(self, role, layer, batch, group, writing=True)
        return self.with_buffers(site.storing_index, layer_io.write_state(site, state, drafts))

    def with_scales(self, k_scale: ArrayLike, v_scale: ArrayLike | None = None) -> Self:
        """Set the fp8 scales, one number or one for each layer id.

        Writes divide by them and attention multiplies. `v_scale` defaults to `k_scale`. Once a
        layer holds rows, changing its scales raises; under `jit`, it puts the cache out of step.
        """
        check_alive("cache", self)
        pools = {i: p for i, p in enumerate(self.pools) if p.scales is not None}
        if not pools:
            raise InvalidArgumentError(
                f"This {self.plan.kv_dtype} cache has no per-layer scales; only plain fp8 does."
            )
        all_latent = all(pool.layout.heads.is_latent for pool in pools.values())
        by_layer = stack_scales(k_scale, v_scale, len(self.plan.routes), all_latent)
        new_pools = list(self.pools)
        for index, pool in pools.items():
            assert isinstance(pool, TokenPool)
            scales = by_layer[_layers_by_scale_row(self.plan, index)]
            is_latent = pool.layout.heads.is_latent
            new_pools[index] = pool.with_scales(scales[:, 0], None if is_latent else scales[:, 1])
        record, scaled = self.record, [new_pools[index].scales for index in pools]
        if any(map(is_traced, scaled)):
            is_refused = jnp.stack(
                [jnp.isnan(each).any() for each in jax.tree.leaves(scaled)]
            ).any()
            size = record_size(self.plan.platform)
            record = records.with_fault(record, size, Fault.NEW_SCALES, is_refused)
        return dataclasses.replace(self, pools=tuple(new_pools), record=record)

    def with_buffers(self, pool: int, buffers: Sequence[Array]) -> Self:
        """This cache with other arrays, of the same shapes and types, for `pools[pool]`."""
        index = int(as_indices("pool", pool, (), low=0, high=len(self.pools) - 1))
        pools = list(self.pools)
        pools[index] = pools[index].with_buffers(buffers)
        return dataclasses.replace(self, pools=tuple(pools))

    def partition_specs(self) -> Self:
        """The cache with a `PartitionSpec` for each array, for a `shard_map` of your own."""
        if self.placement is None:
            raise InvalidArgumentError("This cache has no mesh. Pass one to KVCache.create.")
        return jax.tree.map(self.placement.spec, self._splits())

    def release(self) -> None:
        """Free the device memory now. To resume, `create` a cache and `reset` the manager."""
        leaves = jax.tree.leaves(self)
        if any(map(is_traced, leaves)):
            raise InvalidArgumentError("release frees real memory, so call it outside jit.")
        for leaf in leaves:
            if not leaf.is_deleted():
                # A step that failed, or a donated shard, must not keep the rest from being freed.
                with contextlib.suppress(RuntimeError):
                    leaf.block_until_ready()
                leaf.delete()

    def _splits(self) -> Any:
        tables: Any = jax.tree.map(lambda _: PER_REPLICA, self.tables)
        pools, record = tuple(map(pool_splits, self.pools)), cast(Array, PER_REPLICA)
        return dataclasses.replace(self, pools=pools, tables=tables, record=record)

    def _with_pool(self, site: layer_io.Site, pool: Pool) -> Self:
        return self.with_buffers(site.place.pool, pool.buffers)


def find_site(
    cache: KVCache,
    role: str,
    layer: Any,
    batch: Batch,
    group: str | int | None,
    *,
    writing: bool = False,
) -> layer_io.Site:
    """Check the arguments that every call for one layer has, and find that layer's data."""
    check_type("cache", cache, KVCache, "KVCache.create")
    check_type("batch", batch, Batch, "cache.begin")
    _check_step(cache, batch.bucket)
    if not is_traced(cache.record):
        cache.check()
    place = find_place(cache.plan, role, layer, group, writing=writing)
    pool = group_view(cache.plan, cache.pools[place.pool], place)
    stripes, table = cache.plan.pool_stripes[place.pool], cache.tables[place.group]
    home = cache.pools[stripes.pool] if stripes else None
    return layer_io.Site(cache.plan, place, pool, table, cache.record, batch, cache.placement, home)


def _check_step(cache: KVCache, bucket: Bucket) -> None:
    check_alive("cache", cache)
    if bucket not in cache.plan.all_buckets:
        raise InvalidArgumentError(
            f"This step was prepared for another plan: {bucket} is not one of this cache's. "
            "Create the cache and the manager from the same plan."
        )


def _pool_class(layout: PoolLayout) -> type[Pool]:
    """The class that has SGLang's methods for these fields. The cache itself needs none of them."""
    by_fields: dict[tuple[str, ...], type[Pool]] = {
        ("k", "v"): MHATokenToKVPool,
        ("k", "v", "label"): DoubleSparseTokenToKVPool,
        ("kv",): MLATokenToKVPool,
        ("kv", "index"): NSATokenToKVPool,
    }
    return MambaPool if layout.format.is_state else by_fields.get(tuple(layout.fields), SidePool)


def _layers_by_scale_row(plan: Plan, pool: int) -> np.ndarray:
    rows = {
        first_scale_row(plan, route.group, pool) + route.index: layer
        for layer, route in plan.stored_routes()
        if route.pool == pool
    }
    return np.array([rows[row] for row in range(len(rows))])
