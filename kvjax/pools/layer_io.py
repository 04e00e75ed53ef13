"""One layer's writes and state reads: checks the whole arrays, then runs on each device's part."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas.checks import as_floats
from kvjax.planning.layers import MHA, MLA, StateTensor
from kvjax.planning.plans import Plan
from kvjax.pools import records, rows
from kvjax.pools.base import pool_splits
from kvjax.pools.batch import Batch
from kvjax.pools.begin import encoder_slots
from kvjax.pools.checks import is_traced
from kvjax.pools.mamba import LayerState, check_state
from kvjax.pools.routing import Place, layer_spec
from kvjax.pools.sharding import (
    PER_HEAD,
    PER_REPLICA,
    WHOLE,
    Placement,
    Split,
    global_shape,
    num_shards,
    run_sharded,
)
from kvjax.pools.table import ReqToTokenPool


@dataclasses.dataclass(frozen=True)
class Site:
    """One layer of a cache in one step."""

    plan: Plan
    place: Place
    pool: Any
    table: ReqToTokenPool | None
    record: Array
    batch: Batch
    placement: Placement | None

    @property
    def num_tokens(self) -> int:
        return len(self.batch.positions)

    def nan_if_out_of_step(self, x: Array) -> Array:
        """For one device's part of a kernel's input: XLA fuses this into whatever made `x`."""
        # Asking the record also catches a cache from before `begin`. XLA does that once for
        # unrolled layers, but in a loop it would launch a kernel for it in every layer.
        in_step = self.batch.in_step
        if not is_traced(self.place.index):
            in_step = records.has_begun(self.record, self.batch.stamp)
        return jnp.where(in_step[0], x, jnp.nan)

    def run(
        self, fn: Callable[..., Any], args: tuple[Any, ...], splits: tuple[Any, ...], out: Any
    ) -> Any:
        """Call `fn(site, *args)` with each device's part of the site and of `args`."""
        index = self.place.index

        def local(
            pool: Any, table: Any, record: Array, batch: Batch, traced: Any, *args: Any
        ) -> Any:
            place = self.place if traced is None else self.place._replace(index=traced)
            return fn(Site(self.plan, place, pool, table, record, batch, None), *args)

        return run_sharded(
            local,
            self.placement,
            (
                self.pool,
                self.table,
                self.record,
                self.batch,
                index if is_traced(index) else None,
                *args,
            ),
            (pool_splits(self.pool), PER_REPLICA, PER_REPLICA, PER_REPLICA, WHOLE, *splits),
            out,
        )


def write(site: Site, k: Any, v: Any, label: Any, index_key: Any) -> Any:
    shape = site.pool.layout.format
    if isinstance(shape, MHA):
        widths = {"k": shape.head_dim, "v": shape.v_head_dim, "label": shape.heavy_channel_num}
    else:
        widths = {"k": rows.head_shape(site.pool.layout)[1], "index_key": shape.index_head_dim}
    for name, value in {"k": k, "v": v, "label": label, "index_key": index_key}.items():
        if bool(widths.get(name)) != (value is not None):
            remedy = "pass" if value is None else "leave out"
            raise InvalidArgumentError(
                f"Layer {site.place.layer} stores {', '.join(n for n in widths if widths[n])}: "
                f"{remedy} {name}."
            )
    splits = pool_splits(site.pool)
    if isinstance(shape, MLA):
        k = as_floats("k", k, (site.num_tokens, 1, widths["k"]))
        if index_key is not None:
            index_key = as_floats("index_key", index_key, (site.num_tokens, shape.index_head_dim))
        return site.run(_write_latent, (k, index_key), (PER_REPLICA, PER_REPLICA), splits)
    whole = layer_spec(site.plan, site.place.layer).attention if site.placement else None
    parts = tuple(
        _by_head(site, name, value, site.num_tokens, widths[name], whole)
        for name, value in (("k", k), ("v", v), ("label", label))
        if value is not None
    )
    return site.run(_write_heads, parts, (PER_HEAD,) * len(parts), splits)


def _write_heads(site: Site, k: Array, *parts: Array) -> Any:
    # Attention kernels other than kvjax's learn of a fault through the keys.
    slots, k = site.batch.slots[site.place.group], site.nan_if_out_of_step(k)
    return site.pool.set_kv_buffer(site.place.index, slots, k, *parts)


def _write_latent(site: Site, k: Array, index_key: Array | None) -> Any:
    pool = _write_heads(site, k)
    if index_key is None:
        return pool
    return pool.set_index_key(site.place.index, site.batch.slots[site.place.group], index_key)


def write_cross(site: Site, k: ArrayLike, v: ArrayLike) -> Any:
    shape = site.pool.layout.format
    whole = layer_spec(site.plan, site.place.layer).cross_attention if site.placement else None
    keys = _by_head(site, "k", k, None, shape.head_dim, whole)
    values = _by_head(site, "v", v, len(keys), shape.v_head_dim, whole)
    if len(keys) % num_shards(site.placement)[0]:
        raise InvalidArgumentError(f"The {len(keys)} rows of k do not divide among the replicas.")

    def local(site: Site, k: Array, v: Array) -> Any:
        assert site.table is not None
        slots = encoder_slots(site.table, site.batch, site.plan.page_size, len(k))
        return site.pool.set_kv_buffer(site.place.index, slots, k, v)

    return site.run(local, (keys, values), (PER_HEAD, PER_HEAD), pool_splits(site.pool))


def _by_head(
    site: Site, name: str, value: Any, length: int | None, width: int, whole: Any
) -> Array:
    """`value` with a head for each that the devices hold. Too few heads are repeated."""
    held = site.pool.layout.format.num_kv_heads * num_shards(site.placement)[1]
    given = as_floats(name, value, (None, None, None)).shape[1]
    heads = held if whole is None or given == held else min(whole.num_kv_heads, held)
    array = as_floats(name, value, (length, heads, width))
    if heads == held:
        return array
    repeated = jnp.broadcast_to(array[:, :, None], (len(array), heads, held // heads, width))
    return repeated.reshape(len(array), held, width)


def read_state(site: Site) -> LayerState:
    def local(site: Site) -> LayerState:
        slots = site.batch.state_slots[site.place.group]
        assert slots is not None
        return jax.tree.map(site.nan_if_out_of_step, site.pool.read(site.place.index, slots[:, 0]))

    return site.run(local, (), (), _map_state(site, lambda tensor: _state_split(tensor, 1)))


def write_state(site: Site, state: LayerState, drafts: LayerState | None) -> Any:
    num_seqs, num_drafts = site.batch.bucket.num_seqs, site.batch.bucket.num_drafts
    if num_drafts and drafts is None:
        raise InvalidArgumentError(
            f"A step in this bucket may verify {num_drafts} drafts a sequence. Pass the state "
            "after each as drafts."
        )
    states = [_as_state(site, state, (num_seqs,))]
    if num_drafts and drafts is not None:
        states.append(_as_state(site, drafts, (num_seqs, num_drafts)))
    splits = tuple(
        _map_state(site, lambda tensor, axes=axes: _state_split(tensor, axes))
        for axes in range(1, len(states) + 1)
    )

    def local(site: Site, state: LayerState, drafts: LayerState | None = None) -> Any:
        index, group = site.place.index, site.place.group
        slots = site.batch.state_slots[group]
        assert slots is not None
        pool = site.pool.write(index, slots[:, 1], state)
        return pool if drafts is None else pool.write(index, site.batch.draft_slots[group], drafts)

    return site.run(local, tuple(states), splits, pool_splits(site.pool))


def _as_state(site: Site, state: LayerState, leading: tuple[int, ...]) -> LayerState:
    shape = site.pool.layout.format
    check_state(shape, state)
    given = dict(zip(shape.tensors, (*state.conv, state.temporal), strict=False))
    arrays = []
    for name, tensor in shape.tensors.items():
        split = _state_split(tensor, len(leading))
        wanted = global_shape((*leading, *tensor.shape), split, site.placement)
        arrays.append(as_floats(f"The state's {name}", given[name], wanted))
    return LayerState(tuple(arrays[: len(shape.conv)]), *arrays[len(shape.conv) :])


def _map_state(site: Site, fn: Callable[..., Any]) -> LayerState:
    shape = site.pool.layout.format
    return LayerState(tuple(map(fn, shape.conv)), shape.temporal and fn(shape.temporal))


def _state_split(tensor: StateTensor, num_leading: int) -> Split:
    return Split(tensor_axis=None if tensor.shard_axis is None else tensor.shard_axis + num_leading)
