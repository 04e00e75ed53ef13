"""One layer's writes and state reads: checks the whole arrays, then runs on each device's part."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kvjax.errors import InvalidArgumentError
from kvjax.pallas.checks import as_floats
from kvjax.planning.fields import Field
from kvjax.planning.plans import Plan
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
        slots = site.batch.state_slots[site.place.group]
        assert slots is not None
        return jax.tree.map(site.nan_if_out_of_step, site.pool.read(site.place.index, slots[:, 0]))

    return site.run(local, (), (), join_state(_splits(site, 1)))


def write_state(site: Site, state: LayerState, drafts: LayerState | None) -> Any:
    site.check_holds(STATE)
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

    def local(site: Site, state: LayerState, drafts: LayerState | None = None) -> Any:
        index, group = site.place.index, site.place.group
        slots = site.batch.state_slots[group]
        assert slots is not None
        pool = site.pool.write(index, slots[:, 1], state)
        return pool if drafts is None else pool.write(index, site.batch.draft_slots[group], drafts)

    return site.run(local, tuple(states), splits, pool_splits(site.pool))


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
