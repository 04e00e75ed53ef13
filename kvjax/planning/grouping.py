"""Sorts a model's layers into groups, arenas and pools. No sizes are decided here."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kvjax.errors import PlanError
from kvjax.planning.dtypes import number_format
from kvjax.planning.formats import Format
from kvjax.planning.layers import LayerSpec, Role
from kvjax.planning.number_formats.base import NumberFormat
from kvjax.planning.plans import Group, Route
from kvjax.planning.retention import Retention

MAX_SPLIT_GROUPS = 6
"""Layers are split into equal groups, so that they can share pages, only up to this many groups:
each costs a request table and host work in every step."""


class Contents(NamedTuple):
    """What a slot holds on one device. Only layers that agree in it can share a pool."""

    format: Format
    number: NumberFormat
    tokens_per_row: int


class Member(NamedTuple):
    """One role of one layer, as a member of a group."""

    layer: int
    role: Role
    contents: Contents

    @property
    def retention(self) -> Retention:
        return self.role.retention


class PoolShape(NamedTuple):
    name: str
    contents: Contents
    arena: int
    num_layers: int
    num_groups: int


@dataclasses.dataclass(frozen=True)
class Stage:
    """One pipeline stage. All stages have the same groups and arenas, even if some are empty."""

    groups: tuple[Group, ...]
    arena_names: tuple[str, ...]
    pools: tuple[PoolShape, ...]
    routes: tuple[dict[str, Route], ...]


def arrange(
    layers: Sequence[LayerSpec],
    draft: Sequence[LayerSpec],
    number: NumberFormat,
    *,
    tp: int,
    pp: int,
    share: bool,
) -> list[Stage]:
    """Arrange each stage. With `share`, groups whose pages are alike get one arena."""
    own = list(_members(layers, 0, number, tp))
    attached = _sort(member for member in own if member.role.is_attached)
    share = share and pp == 1 and not attached
    groups = _sort(member for member in own if not member.role.is_attached)
    if share:
        groups = _split_evenly(groups)
    # Groups with equal keys share an arena.
    keys = [
        (group[0].contents, len(group)) if share and not group[0].role.format.is_state else index
        for index, group in enumerate(groups)
    ]
    # These and a draft model's layers use the page ids of a group that keeps the same tokens.
    for members in [*attached, *_sort(_members(draft, len(layers), number, tp))]:
        matches = (group for group in groups if group[0].retention == members[0].retention)
        match = next(matches, None)
        if match is None:
            keys.append(len(groups))
            groups.append(members)
        else:
            match.extend(members)
    if not groups:
        raise PlanError("No layer of this model stores anything, so it needs no cache.")
    distinct = list(dict.fromkeys(keys))
    arenas = [distinct.index(key) for key in keys]
    ranges = _stage_ranges(len(layers), pp)
    ranges[-1] = range(ranges[-1].start, len(layers) + len(draft))
    return [_stage(groups, arenas, owned, layers, draft) for owned in ranges]


def _members(
    layers: Sequence[LayerSpec], first_id: int, number: NumberFormat, tp: int
) -> Iterator[Member]:
    for layer_id, layer in enumerate(layers, first_id):
        for role in layer.roles:
            own = number_format(role.kv_dtype or number)
            contents = Contents(role.format.shard(tp), own, role.tokens_per_row)
            yield Member(layer_id, role, contents)


def _sort(members: Iterator[Member]) -> list[list[Member]]:
    """Lists of members alike in contents and retention: full attention first, state last."""
    alike = collections.defaultdict(list)
    for member in members:
        alike[member.contents, member.retention].append(member)
    return sorted(alike.values(), key=lambda group: group[0].retention.order)


def _split_evenly(groups: list[list[Member]]) -> list[list[Member]]:
    """Deal the layers with equal contents out to groups of one size, if that gives few groups.

    Dealing in turn gives each position of a repeating pattern its own group, so a model can still
    scan over the repeats. Groups of state or of encoder output stay whole.
    """
    can_split = [group[0].retention.is_paged for group in groups]
    sizes: dict[Contents, int] = collections.defaultdict(int)
    for group in itertools.compress(groups, can_split):
        sizes[group[0].contents] = math.gcd(sizes[group[0].contents], len(group))
    split = []
    for group, is_split in zip(groups, can_split, strict=True):
        parts = len(group) // sizes[group[0].contents] if is_split else 1
        split += [group[part::parts] for part in range(parts)]
    return split if len(split) <= MAX_SPLIT_GROUPS else groups


def _names(groups: list[list[Member]]) -> list[str]:
    kinds = [group[0].retention.kind for group in groups]
    return [
        kind if kinds.count(kind) == 1 else f"{kind}{kinds[:index].count(kind)}"
        for index, kind in enumerate(kinds)
    ]


def _arena_names(groups: list[list[Member]], arenas: list[int]) -> tuple[str, ...]:
    """The name of an arena's one group, or the kinds of the groups that share it."""
    names = []
    for arena in range(max(arenas) + 1):
        sharing = [index for index, own in enumerate(arenas) if own == arena]
        kinds = dict.fromkeys(groups[index][0].retention.kind for index in sharing)
        names.append("+".join(kinds) if len(sharing) > 1 else _names(groups)[sharing[0]])
    return tuple(names)


def _stage_ranges(num_layers: int, pp: int) -> list[range]:
    """Each pipeline stage's layers. Later stages take the remainder."""
    if pp > num_layers:
        raise PlanError(f"{num_layers} layers cannot fill pp={pp} pipeline stages. Lower pp.")
    each, extra = divmod(num_layers, pp)
    sizes = (each + (stage >= pp - extra) for stage in range(pp))
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))


def _stage(
    groups: list[list[Member]],
    arenas: list[int],
    owned: range,
    layers: Sequence[LayerSpec],
    draft: Sequence[LayerSpec],
) -> Stage:
    """The pools and routes of the stage that has the layers `owned`."""
    planned = []
    arena_names = _arena_names(groups, arenas)
    routes: list[dict[str, Route]] = [{} for _ in range(len(layers) + len(draft))]
    pools: dict[object, PoolShape] = {}
    for index, (name, members) in enumerate(zip(_names(groups), groups, strict=True)):
        local = [member for member in members if member.layer in owned]
        arena = arenas[index]
        planned.append(Group(name, members[0].retention, arena, tuple(m.layer for m in local)))
        by_pool = collections.defaultdict(list)
        for member in local:
            by_pool[member.layer >= len(layers), member.contents].append(member)
        for (is_draft, contents), pooled in by_pool.items():
            key = (arena, contents, index if is_draft else None)
            if key in pools:
                pools[key] = pools[key]._replace(num_groups=pools[key].num_groups + 1)
            else:
                role = pooled[0].role
                label = role.name if role.is_attached else name if is_draft else arena_names[arena]
                label = _unused(f"draft_{label}" if is_draft else label, pools.values())
                pools[key] = PoolShape(label, contents, arena, len(pooled), 1)
            pool = list(pools).index(key)
            for position, (layer, role, _) in enumerate(pooled):
                routes[layer][role.name] = Route(index, pool, position, role.format)
    _route_shared(routes, owned, layers, 0)
    _route_shared(routes, owned, draft, len(layers))
    return Stage(tuple(planned), arena_names, tuple(pools.values()), tuple(routes))


def _unused(name: str, pools: Iterable[PoolShape]) -> str:
    taken = {pool.name for pool in pools}
    names = itertools.chain([name], (f"{name}{number}" for number in itertools.count(1)))
    return next(each for each in names if each not in taken)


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
