"""From a layer id, static or traced, and one of the layer's roles, to a place in a pool."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from kvjax.errors import InvalidArgumentError
from kvjax.planning.limits import check_int
from kvjax.planning.plans import Plan, Route
from kvjax.pools.checks import as_layer, is_traced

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
    """The layer itself, or for a traced one another layer of the same group."""
    role: str


def choose_role(role: str | None, cross: bool, default: str = "attention") -> str:
    """The role that a call means. `cross=True` is short for `role="cross_attention"`."""
    if role is None:
        return "cross_attention" if cross else default
    if cross:
        raise InvalidArgumentError(f"Give role={role!r} or cross=True, not both.")
    return role


def find_route(plan: Plan, role: str, layer: int, *, writing: bool = False) -> Route:
    """Where a layer that is not traced keeps the data of a role."""
    routes = plan.routes[check_int("layer", layer, 0, len(plan.routes) - 1)]
    if not isinstance(role, str) or role not in routes:
        stage = f" on pipeline stage {plan.pp_rank}" if plan.pp > 1 else ""
        raise InvalidArgumentError(
            f"Layer {layer} stores no {_noun(role)}{stage}. The layers that do: "
            f"{list(_routes(plan, role)) or 'none'}. This layer's roles: {list(routes) or 'none'}."
        )
    if writing and not routes[role].owner:
        raise InvalidArgumentError(
            f"Layer {layer} reads another layer's keys and values. Attend without writing."
        )
    return routes[role]


def find_place(
    plan: Plan, role: str, layer: Any, group: str | int | None, *, writing: bool = False
) -> Place:
    """`find_route` for a layer that may be traced. `group` then says which layers it can be."""
    layer = as_layer(layer, 0, len(plan.routes))
    if not is_traced(layer):
        route = find_route(plan, role, layer, writing=writing)
        if group is not None and _layer_of_group(plan, role, group)[1].group != route.group:
            raise InvalidArgumentError(
                f"Layer {layer} is in group {plan.groups[route.group].name!r}, not in {group!r}."
            )
        return Place(route.group, route.pool, route.index, layer, role)
    example, route = _layer_of_group(plan, role, group)
    # By layer id, its index in the pool. The extra last entry serves ids that are out of range.
    indices = np.full(len(plan.routes) + 1, -1, np.int32)
    for layer_id, other in _routes(plan, role).items():
        if (other.group, other.pool) == (route.group, route.pool) and (other.owner or not writing):
            indices[layer_id] = other.index
    num_layers = plan.pools[route.pool].num_layers
    if np.array_equal(indices[:-1], np.arange(num_layers)):
        return Place(route.group, route.pool, layer, example, role)
    inside = (layer >= 0) & (layer < len(plan.routes))
    index = jnp.asarray(indices)[jnp.where(inside, layer, len(plan.routes))]
    return Place(route.group, route.pool, index, example, role)


def group_index(plan: Plan, group: int | str) -> int:
    """The position in `plan.groups` of a group that is given by name or by position."""
    names = [each.name for each in plan.groups]
    if not isinstance(group, str):
        return check_int("group", group, 0, len(names) - 1)
    if group not in names:
        raise InvalidArgumentError(f"Group {group!r} is not one of {names}.")
    return names.index(group)


def first_scale_row(plan: Plan, group: int, pool: int) -> int:
    """Groups that share a pool each have rows of their own in its scales."""
    sharing = {route.group for _, route in plan.stored_routes() if route.pool == pool}
    return sorted(sharing).index(group) * plan.pools[pool].num_layers


def group_view(plan: Plan, pool: Any, place: Place) -> Any:
    """The pool with the scales of one group alone."""
    if pool.scales is None or pool.layout.num_groups == 1:
        return pool
    start = first_scale_row(plan, place.group, place.pool)
    return dataclasses.replace(
        pool, scales=lax.slice_in_dim(pool.scales, start, start + pool.layer_num)
    )


def _noun(role: str) -> str:
    return _NOUNS.get(str(role), f"role {role!r}")


def _routes(plan: Plan, role: str) -> dict[int, Route]:
    if not isinstance(role, str):
        raise InvalidArgumentError(f"role must be the name of a role, not {role!r}.")
    return {layer: routes[role] for layer, routes in enumerate(plan.routes) if role in routes}


def _layer_of_group(plan: Plan, role: str, group: str | int | None) -> tuple[int, Route]:
    """A layer of `group`, which is a name or itself a layer id, and that layer's route."""
    if is_traced(group):
        raise InvalidArgumentError("group must be known when tracing: a name or a Python int.")
    if group is not None and not isinstance(group, str):
        layer = as_layer(group, 0, len(plan.routes))
        return layer, find_route(plan, role, layer)
    first: dict[str, dict[int, tuple[int, Route]]] = {}
    for layer, route in _routes(plan, role).items():
        pools = first.setdefault(plan.groups[route.group].name, {})
        if not pools or layer < len(plan.specs[0].layers):  # A draft model's go by id.
            pools.setdefault(route.pool, (layer, route))
    if not first:
        raise InvalidArgumentError(f"No layer of this cache stores {_noun(role)}.")
    name = next(iter(first)) if group is None and len(first) == 1 else group
    if name not in first:
        raise InvalidArgumentError(
            f"Pass group= with a traced layer: one of {list(first)}, or the id of any layer in "
            f"the group; not {group!r}."
        )
    found, *others = first[name].values()
    if others:
        raise InvalidArgumentError(
            f"The layers {found[0]} and {others[0][0]} store {_noun(role)} differently. With a "
            "traced layer, pass group= the id of one that is like it."
        )
    return found
