"""One layer's writes and state reads: checks the whole arrays, then runs on each device's part."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.errors import InvalidArgumentError
from kvjax.pallas.backends import no_derivative
from kvjax.pallas.checks import as_floats
from kvjax.pallas.recurrent.states import States, keep_rows
from kvjax.planning.fields import Field
from kvjax.planning.plans import Plan, check_last_states_only
from kvjax.pools import records
from kvjax.pools.base import pool_splits
from kvjax.pools.batch import Batch
from kvjax.pools.begin import encoder_slots
from kvjax.pools.checks import is_traced
from kvjax.pools.layer import PoolLayer, argument_name
from kvjax.pools.mamba import LayerState, join_state, split_state
from kvjax.pools.routing import Place
from kvjax.pools.sharding import (
    PER_REPLICA,
    WHOLE,
    Placement,
    Split,
    global_shape,
    num_shards,
    run_sharded,
)
from kvjax.pools.states import striped_states, write_together
from kvjax.pools.storage import Buffers
from kvjax.pools.table import ReqToTokenPool

TOKENS = "the sequence's own tokens: use write and attend"
ENCODER_OUTPUT = "the encoder's output: use write_cross and attend"
STATE = "recurrent state: use read_state and write_state"


@dataclasses.dataclass(frozen=True)
class Site:
    """What one role of one layer needs of a cache in one step."""

    plan: Plan
    place: Place
    pool: Any
    table: ReqToTokenPool | None
    record: Array
    batch: Batch
    placement: Placement | None
    home: Any = None
    """The pool of KV in whose pages the role's states lie, if they have no arrays of their own."""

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

    @property
    def layer(self) -> PoolLayer:
        """The layer in its pool. Use it inside `run`, where the pool is one device's part."""
        return PoolLayer(self.pool, self.place.index)

    @property
    def storing_index(self) -> int:
        """Which of the cache's pools has the role's arrays."""
        stripes = self.plan.pool_stripes[self.place.pool]
        return stripes.pool if stripes else self.place.pool

    @property
    def storing_pool(self) -> Any:
        return self.home or self.pool

    @property
    def is_inside(self) -> Any:
        """False for a traced layer that is not in the group."""
        return (self.place.index >= 0) & (self.place.index < self.pool.layer_num)

    def states(self, name: str) -> States:
        """One tensor of the layer's state. Use it inside `run`."""
        layout, layer = self.pool.layout, self.place.index
        layer = jnp.clip(layer, 0, layout.num_layers - 1) if is_traced(layer) else layer
        tensor, stripes = layout.buffer(name), self.plan.pool_stripes[self.place.pool]
        if stripes is None or self.table is None:
            buffer = self.pool.buffers[layout.buffer_index(name)]
            start = jnp.asarray([layer * layout.num_pages], jnp.int32)
            return States((buffer,), start, tensor.row_shape, tensor.element_dtype)
        return striped_states(
            stripes,
            self.place.pool,
            tensor,
            layer,
            buffers=self.home.buffers,
            num_pages=self.home.layout.num_pages,
            table=self.table.req_to_token,
        )

    def with_states(self, name: str, states: States) -> "Site":
        """The site after a change to `self.states(name)`."""
        old, first = self.storing_pool, 0 if self.home else self.pool.layout.buffer_index(name)
        buffers = *old.buffers[:first], *states.buffers, *old.buffers[first + len(states.buffers) :]
        new = dataclasses.replace(old, buffers=buffers)
        return dataclasses.replace(self, **{"home" if self.home else "pool": new})

    def state_slots(self, by_group: tuple[Array | None, ...]) -> Array:
        """The group's slots out of a field of the batch, negative where there is none.

        In the batch, slot 0 stands for a fresh state, and for padding.
        """
        slots = by_group[self.place.group]
        assert slots is not None
        return jnp.where((slots > 0) & self.is_inside, slots, -1)

    @property
    def holds(self) -> str:
        """`TOKENS`, `ENCODER_OUTPUT` or `STATE`."""
        if self.pool.layout.format.is_state:
            return STATE
        return ENCODER_OUTPUT if self.batch.slots[self.place.group] is None else TOKENS

    def check_holds(self, *wanted: str) -> None:
        """Refuse a call that is meant for another kind of role."""
        if self.holds not in wanted:
            raise InvalidArgumentError(
                f"Role {self.place.role!r} of layer {self.place.layer} holds {self.holds}."
            )

    def run(
        self, fn: Callable[..., Any], args: tuple[Any, ...], splits: tuple[Any, ...], out: Any
    ) -> Any:
        """Call `fn(site, *args)` with each device's part of the site and of `args`."""
        index, pools = self.place.index, (self.pool, self.home)

        def local(
            pools: Any, table: Any, record: Array, batch: Batch, traced: Any, *args: Any
        ) -> Any:
            place = self.place if traced is None else self.place._replace(index=traced)
            return fn(Site(self.plan, place, pools[0], table, record, batch, None, pools[1]), *args)

        by_pool = tuple(pool and pool_splits(pool) for pool in pools)
        return run_sharded(
            local,
            self.placement,
            (
                pools,
                self.table,
                self.record,
                self.batch,
                index if is_traced(index) else None,
                *args,
            ),
            (by_pool, PER_REPLICA, PER_REPLICA, PER_REPLICA, WHOLE, *splits),
            out,
        )


def write(site: Site, **arguments: Any) -> Any:
    """The pool with the step's tokens stored. `arguments` are those of `KVCache.write`."""
    site.check_holds(TOKENS)
    if (size := site.pool.layout.tokens_per_row) > 1:
        raise InvalidArgumentError(
            f"Role {site.place.role!r} of layer {site.place.layer} has a row for every {size} "
            "tokens: use kvjax.compress."
        )
    return store(site, site.batch.slots[site.place.group], arguments)


def store(site: Site, slots: Any, arguments: dict[str, Any]) -> Any:
    """The pool with a row in each of `slots`, which every replica has its own part of."""
    rows = _as_rows(site, arguments, len(slots))

    def local(site: Site, slots: Array, rows: dict[str, Array]) -> Any:
        # Attention kernels other than kvjax's learn of a fault through the keys.
        key = next(iter(site.pool.layout.fields))
        return site.layer.write(slots, rows | {key: site.nan_if_out_of_step(rows[key])})

    return site.run(local, (slots, rows), (PER_REPLICA, _splits(site, 1)), pool_splits(site.pool))


def write_cross(site: Site, k: Any, v: Any) -> Any:
    """The pool with the encoder outputs of this step stored."""
    site.check_holds(ENCODER_OUTPUT)
    length = len(as_floats("k", k, (None, None, None)))
    rows = _as_rows(site, {"k": k, "v": v}, length)
    replicas = num_shards(site.placement)[0]
    if length % replicas:
        raise InvalidArgumentError(f"The {length} rows of k do not divide among the replicas.")

    def local(site: Site, rows: dict[str, Array]) -> Any:
        assert site.table is not None
        slots = encoder_slots(site.table, site.batch, site.plan.page_size, length // replicas)
        return site.layer.write(slots, rows)

    return site.run(local, (rows,), (_splits(site, 1),), pool_splits(site.pool))


def read_state(site: Site) -> LayerState:
    site.check_holds(STATE)

    def local(site: Site) -> LayerState:
        slots, state = site.state_slots(site.batch.state_slots)[:, 0], {}
        with jax.named_scope("kvjax.read_state"):
            for name in site.pool.layout.fields:
                values = keep_rows(slots >= 0, site.states(name).take(slots))
                state[name] = site.nan_if_out_of_step(jnp.where(site.is_inside, values, jnp.nan))
        return join_state(state)

    return site.run(local, (), (), join_state(_splits(site, 1)))


def write_state(site: Site, state: LayerState, drafts: LayerState | None) -> Buffers:
    """The new buffers of `site.storing_pool`."""
    site.check_holds(STATE)
    check_last_states_only(site.plan, "write_state")
    num_seqs, num_drafts = site.batch.bucket.num_seqs, site.batch.bucket.num_drafts
    if num_drafts and drafts is None:
        raise InvalidArgumentError(
            f"A step in this bucket may verify {num_drafts} drafts a sequence. Pass the state "
            "after each as drafts."
        )
    states = [_as_state(site, state, (num_seqs,))]
    if num_drafts and drafts is not None:
        states.append(_as_state(site, drafts, (num_seqs, num_drafts)))
    splits = tuple(join_state(_splits(site, axes)) for axes in range(1, len(states) + 1))

    def local(site: Site, *states: LayerState) -> Buffers:
        own = site.state_slots(site.batch.state_slots)[:, 1]
        targets = own, site.state_slots(site.batch.draft_slots)
        with jax.named_scope("kvjax.write_state"):
            for slots, state in zip(targets, states, strict=False):
                site = _store_state(site, slots, state)
        return site.storing_pool.buffers

    return site.run(local, tuple(states), splits, pool_splits(site.storing_pool).buffers)


def _store_state(site: Site, slots: Array, state: LayerState) -> Site:
    values = {
        name: lax.collapse(jnp.asarray(no_derivative(tensor)), 0, slots.ndim)
        for name, tensor in split_state(site.pool.layout, state).items()
    }
    if site.home:
        pairs = [(site.states(name), tensor) for name, tensor in values.items()]
        return site.with_states(next(iter(values)), write_together(slots.ravel(), pairs))
    for name, tensor in values.items():
        site = site.with_states(name, site.states(name).write(slots.ravel(), tensor))
    return site


def _as_rows(site: Site, arguments: dict[str, Any], length: int) -> dict[str, Array]:
    """The rows of each of the pool's fields. An argument must be given just if it has a field."""
    first, *others = site.pool.layout.fields.values()
    fields = {"k": first} | {argument_name(field.name): field for field in others}
    for name in (*arguments, *fields):
        if (name in fields) != (arguments.get(name) is not None):
            remedy = "pass" if name in fields else "leave out"
            raise InvalidArgumentError(
                f"Layer {site.place.layer} stores {', '.join(fields)}: {remedy} {name}."
            )
    return {
        field.name: as_floats(name, arguments[name], (length, *field.shape))
        if field.shard_axis is None
        else _by_head(site, name, arguments[name], length, field)
        for name, field in fields.items()
    }


def _by_head(site: Site, name: str, value: Any, length: int, field: Field) -> Array:
    """`value` with a head for each that the devices hold.

    Where the model has fewer heads than there are devices, it may give each of them once.
    """
    held, width = field.shape[0] * num_shards(site.placement)[1], field.shape[1]
    given = as_floats(name, value, (None, None, None)).shape[1]
    whole = site.plan.routes[site.place.layer][site.place.role].format.heads
    assert whole is not None
    heads = held if given == held else min(whole.num_heads, held)
    array = as_floats(name, value, (length, heads, width))
    if heads == held:
        return array
    repeated = jnp.broadcast_to(array[:, :, None], (length, heads, held // heads, width))
    return repeated.reshape(length, held, width)


def _as_state(site: Site, state: LayerState, leading: tuple[int, ...]) -> LayerState:
    """`state`, if each tensor has the shape `[*leading, ...]` on each device."""
    layout, splits, checked = site.pool.layout, _splits(site, len(leading)), {}
    for name, tensor in split_state(layout, state).items():
        shape = global_shape((*leading, *layout.fields[name].shape), splits[name], site.placement)
        checked[name] = as_floats(f"The state's {name}", tensor, shape)
    return join_state(checked)


def _splits(site: Site, num_leading: int) -> dict[str, Split]:
    """By field, how an array of rows is divided if `num_leading` axes come before a row's."""
    return {
        name: Split(tensor_axis=None if f.shard_axis is None else f.shard_axis + num_leading)
        for name, f in site.pool.layout.fields.items()
    }
