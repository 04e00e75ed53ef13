"""Sorts a model's layers into groups, arenas and pools. No sizes are decided here."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvjax.errors import PlanError
from kvjax.planning.layers import Format, LayerSpec, Retention
from kvjax.planning.parallel import shard_format, stage_ranges
from kvjax.planning.plans import Group, LayerRoutes, Route

MAX_SPLIT_GROUPS = 6
"""Layers are split into equal groups, so that they can share pages, only up to this many groups:
each costs a request table and host work in every step."""


class Store(NamedTuple):
    """One thing that one layer stores."""

    layer: int
    field: str
    """The field of `LayerRoutes` that leads to it."""
    format: Format
    retention: Retention


class PoolShape(NamedTuple):
    name: str
    format: Format
    arena: int
    num_layers: int
    num_groups: int


@dataclasses.dataclass(frozen=True)
class Stage:
    """One pipeline stage. All stages have the same groups and arenas, even if some are empty."""

    groups: tuple[Group, ...]
    arena_names: tuple[str, ...]
    pools: tuple[PoolShape, ...]
    routes: tuple[LayerRoutes, ...]


def arrange(
    layers: Sequence[LayerSpec], draft: Sequence[LayerSpec], *, tp: int, pp: int, share: bool
) -> list[Stage]:
    """Arrange each stage. With `share`, groups whose pages are alike get one arena."""
    share = share and pp == 1
    members = _classes(_stores(layers, 0, tp))
    if share:
        members = _split_evenly(members)
    keys = [
        (group[0].format, len(group)) if share and group[0].field != "state" else index
        for index, group in enumerate(members)
    ]
    for stores in _classes(_stores(draft, len(layers), tp)):
        matches = (group for group in members if group[0].retention == stores[0].retention)
        match = next(matches, None)
        if match is None:
            keys.append(len(members))
            members.append(stores)
        else:
            match.extend(stores)
    if not members:
        raise PlanError("No layer of this model stores anything, so it needs no cache.")
    distinct = list(dict.fromkeys(keys))
    arenas = [distinct.index(key) for key in keys]
    ranges = stage_ranges(len(layers), pp)
    ranges[-1] = range(ranges[-1].start, len(layers) + len(draft))
    return [_stage(members, arenas, owned, layers, draft) for owned in ranges]


def _stores(layers: Sequence[LayerSpec], first_id: int, tp: int) -> Iterator[Store]:
    for layer_id, layer in enumerate(layers, first_id):
        attention = layer.attention if layer.shares_kv_with is None else None
        for field, format, retention in (
            ("attention", attention, layer.retention),
            ("state", layer.state, Retention("state")),
            ("cross_attention", layer.cross_attention, Retention("encoder")),
        ):
            if format is not None:
                yield Store(layer_id, field, shard_format(format, tp), retention)


def _classes(stores: Iterator[Store]) -> list[list[Store]]:
    """Stores alike in format and retention: full attention first, state last."""
    alike = collections.defaultdict(list)
    for store in stores:
        alike[store.format, store.retention].append(store)
    order = ("full", "window", "chunked", "encoder", "state")
    return sorted(alike.values(), key=lambda group: order.index(group[0].retention.kind))


def _split_evenly(classes: list[list[Store]]) -> list[list[Store]]:
    """Deal the layers of each format out to groups of one size, if that gives few groups.

    Dealing in turn gives each position of a repeating pattern its own group, so a model can still
    scan over the repeats.
    """
    sizes: dict[Format, int] = collections.defaultdict(int)
    for stores in classes:
        if stores[0].field == "attention":
            sizes[stores[0].format] = math.gcd(sizes[stores[0].format], len(stores))
    groups = []
    for stores in classes:
        parts = len(stores) // sizes[stores[0].format] if stores[0].field == "attention" else 1
        groups += [stores[part::parts] for part in range(parts)]
    return groups if len(groups) <= MAX_SPLIT_GROUPS else classes


def _names(members: list[list[Store]]) -> list[str]:
    kinds = [group[0].retention.kind for group in members]
    return [
        kind if kinds.count(kind) == 1 else f"{kind}{kinds[:index].count(kind)}"
        for index, kind in enumerate(kinds)
    ]


def _arena_names(members: list[list[Store]], arenas: list[int]) -> tuple[str, ...]:
    """The name of an arena's one group, or the kinds of the groups that share it."""
    names = []
    for arena in range(max(arenas) + 1):
        sharing = [index for index, own in enumerate(arenas) if own == arena]
        kinds = dict.fromkeys(members[index][0].retention.kind for index in sharing)
        names.append("+".join(kinds) if len(sharing) > 1 else _names(members)[sharing[0]])
    return tuple(names)


def _stage(
    members: list[list[Store]],
    arenas: list[int],
    owned: range,
    layers: Sequence[LayerSpec],
    draft: Sequence[LayerSpec],
) -> Stage:
    groups = []
    arena_names = _arena_names(members, arenas)
    routes: list[dict[str, Route]] = [{} for _ in range(len(layers) + len(draft))]
    pools: dict[object, PoolShape] = {}
    for index, (name, stores) in enumerate(zip(_names(members), members, strict=True)):
        local = [store for store in stores if store.layer in owned]
        arena = arenas[index]
        groups.append(Group(name, stores[0].retention, arena, tuple(s.layer for s in local)))
        by_pool = collections.defaultdict(list)
        for store in local:
            by_pool[store.layer >= len(layers), store.format].append(store)
        for (is_draft, format), pooled in by_pool.items():
            key = (arena, format, index if is_draft else None)
            if key in pools:
                pools[key] = pools[key]._replace(num_groups=pools[key].num_groups + 1)
            else:
                pool_name = f"draft_{name}" if is_draft else arena_names[arena]
                pools[key] = PoolShape(pool_name, format, arena, len(pooled), 1)
            for position, store in enumerate(pooled):
                routes[store.layer][store.field] = Route(index, list(pools).index(key), position)
    _route_shared(routes, owned, layers, 0)
    _route_shared(routes, owned, draft, len(layers))
    by_layer = tuple(LayerRoutes(**fields) for fields in routes)
    return Stage(tuple(groups), arena_names, tuple(pools.values()), by_layer)


def _route_shared(
    routes: list[dict[str, Route]], owned: range, layers: Sequence[LayerSpec], first_id: int
) -> None:
    for layer_id, layer in enumerate(layers, first_id):
        if layer.shares_kv_with is None or layer_id not in owned:
            continue
        source = first_id + layer.shares_kv_with
        if source not in owned:
            raise PlanError(
                f"Layer {layer_id} reads the KV of layer {source}, which is on an earlier pipeline "
                "stage. Lower pp."
            )
        routes[layer_id]["attention"] = dataclasses.replace(
            routes[source]["attention"], owner=False
        )
