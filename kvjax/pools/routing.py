"""From a layer id, static or traced, to its group and its place in a pool."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kvjax.errors import InvalidArgumentError
from kvjax.planning.layers import LayerSpec
from kvjax.planning.plans import Plan, Route
from kvjax.pools.checks import as_layer, is_traced

Role = Literal["attention", "state", "cross_attention"]

_NOUNS = {
    "attention": "keys and values",
    "state": "recurrent state",
    "cross_attention": "cross-attention keys and values",
}


class Place(NamedTuple):
    group: int
    pool: int
    index: Any
    """Among the pool's layers. If traced, out of range for a layer that does not belong."""
    layer: int
    """The layer itself, or for a traced one a layer like it."""


def find_place(
    plan: Plan, role: Role, layer: Any, group: str | int | None, *, writing: bool = False
) -> Place:
    layer = as_layer(layer, 0, len(plan.routes))
    if not is_traced(layer):
        route = _route(plan, role, layer)
        if group is not None and _like(plan, role, group)[1].group != route.group:
            raise InvalidArgumentError(
                f"Layer {layer} is in group {plan.groups[route.group].name!r}, not in {group!r}."
            )
        if writing and not route.owner:
            raise InvalidArgumentError(
                f"Layer {layer} reads another layer's keys and values. Attend without writing."
            )
        return Place(route.group, route.pool, route.index, layer)
    like, route = _like(plan, role, group)
    indices = np.full(len(plan.routes) + 1, -1, np.int32)
    for layer_id, other in _routes(plan, role).items():
        if (other.group, other.pool) == (route.group, route.pool) and (other.owner or not writing):
            indices[layer_id] = other.index
    if (indices[:-1] == np.arange(len(plan.routes))).all():
        return Place(route.group, route.pool, layer, like)
    inside = (layer >= 0) & (layer < len(plan.routes))
    index = jnp.asarray(indices)[jnp.where(inside, layer, len(plan.routes))]
    return Place(route.group, route.pool, index, like)


def _routes(plan: Plan, role: Role) -> dict[int, Route]:
    routes = ((layer, getattr(routes, role)) for layer, routes in enumerate(plan.routes))
    return {layer: route for layer, route in routes if route is not None}


def _route(plan: Plan, role: Role, layer: int) -> Route:
    route = getattr(plan.routes[layer], role)
    if route is None:
        stage = f" on pipeline stage {plan.pp_rank}" if plan.pp > 1 else ""
        raise InvalidArgumentError(
            f"Layer {layer} stores no {_NOUNS[role]}{stage}. The layers that do: "
            f"{list(_routes(plan, role)) or 'none'}."
        )
    return route


def _like(plan: Plan, role: Role, group: str | int | None) -> tuple[int, Route]:
    """A layer of `group`, which is a name or itself a layer id."""
    if is_traced(group):
        raise InvalidArgumentError("group must be known when tracing: a name or a Python int.")
    if group is not None and not isinstance(group, str):
        layer = as_layer(group, 0, len(plan.routes))
        return layer, _route(plan, role, layer)
    first: dict[str, tuple[int, Route]] = {}
    for layer, route in _routes(plan, role).items():
        first.setdefault(plan.groups[route.group].name, (layer, route))
    if not first:
        raise InvalidArgumentError(f"No layer of this cache stores {_NOUNS[role]}.")
    if group is None and len(first) == 1:
        return next(iter(first.values()))
    if group not in first:
        raise InvalidArgumentError(
            f"Pass group= with a traced layer: one of {list(first)}, or the id of any layer in "
            f"the group; not {group!r}."
        )
    return first[group]


def first_scale_row(plan: Plan, group: int, pool: int) -> int:
    """Groups that share a pool each have rows of their own in its scales."""
    sharing = {r.group for routes in plan.routes for r in routes.stored if r.pool == pool}
    return sorted(sharing).index(group) * plan.pools[pool].num_layers


def group_view(plan: Plan, pool: Any, place: Place) -> Any:
    """The pool with the scales of one group alone."""
    if pool.scales is None or pool.layout.num_groups == 1:
        return pool
    start = first_scale_row(plan, place.group, place.pool)
    return dataclasses.replace(
        pool, scales=lax.slice_in_dim(pool.scales, start, start + pool.layer_num)
    )


def layer_spec(plan: Plan, layer: int) -> LayerSpec:
    """A layer as the whole model has it, before any split over devices."""
    layers = [each for spec in (plan.spec, plan.draft) if spec for each in spec.layers]
    return layers[layer]
