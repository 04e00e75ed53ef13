"""One device's part of a cache, as torch sees it."""

from typing import Any, Self

import torch
from torch import Tensor

from kvjax.errors import InvalidArgumentError, SequenceError, UnsupportedError
from kvjax.manager import CacheManager, Step
from kvjax.manager.order import NEW_RECORD, Record, Stamp, advance, check_record, is_repeat
from kvjax.planning.layout import Buffer, PoolLayout
from kvjax.planning.limits import check_int
from kvjax.planning.plans import Plan, Route
from kvjax.pools.checks import check_type
from kvjax.pools.routing import Role, find_place, first_scale_row
from kvjax.torch_compat import rows
from kvjax.torch_compat.batch import TorchBatch, begin_step
from kvjax.torch_compat.memory import Memory, allocate_leaves
from kvjax.torch_compat.scales import ScaleWatch


class TorchKVCache:
    """The pools and request tables of a plan, changed in place. No address ever moves.

    Get one from `create`, if torch is to own the memory, or from a `lease` of a `KVCache`. Views
    have their real types, such as bfloat16 or float8_e4m3fn; fp4 and NSA's packed rows are bytes.
    """

    def __init__(self, plan: Plan, memory: Memory, record: Record = NEW_RECORD) -> None:
        self._plan, self._memory = plan, memory
        self.record = record
        """Which steps have begun on this cache. A `Lease` or `Loan` carries it to and from JAX."""
        self._scales, self._is_new = ScaleWatch(plan, memory), record == NEW_RECORD

    @classmethod
    def create(cls, plan: Plan, *, device: torch.device | str | int = "cpu") -> Self:
        """Allocate one device's part of `plan` with torch's allocator, zeroed."""
        check_plan(plan)
        where = torch.empty(0, device=device).device
        with torch.inference_mode(False):
            return cls(plan, Memory(where, allocate_leaves(plan, where)))

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def device(self) -> torch.device:
        return self._memory.device

    def __repr__(self) -> str:
        pools = ", ".join(layout.name for layout in self._plan.pools)
        return f"TorchKVCache(pools [{pools}], {self._plan.kv_dtype}, on {self.device})"

    def begin(self, step: Step) -> TorchBatch:
        """Start a step on torch's current stream. Call it once, and outside any CUDA graph.

        It applies the table changes, page copies and slot moves, and puts each sequence's
        recurrent state in the slot where the step is to update it.

        Raises:
            OutOfStepError: The cache has not run exactly the steps that the manager counts on.
        """
        check_type("step", step, Step, "CacheManager.prepare")
        self._memory.check()
        if step._plan is not self._plan and step._plan != self._plan:
            raise InvalidArgumentError(
                "This step was prepared for another plan. Create the cache and the manager from "
                "the same one."
            )
        if step._status != "prepared":
            raise SequenceError(f"{step} cannot begin. Call begin between prepare and commit.")
        fields = step.inputs.unpack()
        stamp, reads_state = Stamp(*fields.stamp.tolist()), bool(fields.state_slots[:, 0].any())
        record = advance(self.record, stamp, reads_state)
        check_record(record)
        self._scales.check(is_new := self.record == NEW_RECORD)
        batch = begin_step(self, step, is_repeat(self.record, stamp))
        self.record, self._is_new, step.begun_in_torch = record, is_new, True
        return batch

    def check(self, manager: CacheManager | None = None) -> None:
        """Raise if fp8 scales were changed under stored rows, and put them back.

        Args:
            manager: Also raise `OutOfStepError` unless all its committed steps have begun here.
        """
        self._memory.check()
        self._scales.check(self.record == NEW_RECORD)
        if manager is not None:
            check_type("manager", manager, CacheManager, "kvjax.CacheManager")
            check_record(self.record, manager.step_log)

    def pages(self, layer: int, name: str, *, cross: bool = False) -> Tensor:
        """A view `[num_pages, *page_shape]` of one layer's part of a buffer.

        Args:
            name: One of its pool's `buffers` in the plan: "k", "v", "kv", "index", "label",
                "k_scale", "conv0", "temporal" and so on. A page of state is one sequence's.
            cross: Take the layer's cross-attention keys or values.
        """
        route = self._route(layer, _role(name, cross))
        label = f"{'cross ' * cross}{name!r} of layer {layer}"
        return self._memory.view(label, lambda: self._buffer(route.pool, name, route.index))

    def page_table(self, group: int | str = 0) -> Tensor:
        """A view of a group's request table: int32 `[rows, pages]`."""
        index = self._group(group)
        name = self._plan.groups[index].name
        if self._plan.groups[index].retention.kind == "state":
            raise InvalidArgumentError(f"Group {name!r} holds state, so it has no table.")
        return self._memory.view(f"the table {name!r}", lambda: self._memory.leaf((index, "table")))

    def scales(self, layer: int, *, cross: bool = False) -> Tensor | None:
        """A view of a layer's float32 K and V scales `[2]`, if its pool is plain fp8.

        Once the layer holds rows, the next call undoes a change to them and raises.
        """
        if (place := self._scale_place(layer, cross)) is None:
            return None
        pool, row = place
        self._scales.watch(pool)
        label = f"the {'cross ' * cross}scales of layer {layer}"
        return self._memory.view(label, lambda: self._memory.leaf((pool, "scales"))[row])

    def write(self, layer: int, slots: Tensor, *, cross: bool = False, **values: Tensor) -> None:
        """Store rows in `slots [T]`, quantising as the pool needs. Negative slots are padding.

        Args:
            values: By name, any of `k [T, H, D]`, `v [T, H, Dv]` and `label [T, H, C]`; for MLA,
                `kv [T, 1, R + Q]` and `index [T, I]`. Rows of the pool's own fp8 type are
                stored as they are.
        """
        layout = self._layout(layer, cross, writing=True)
        page, offset = self._locate(layout, "slots", slots)
        if page.ndim != 1:
            raise InvalidArgumentError(f"slots must be [T], not {list(page.shape)}.")
        checked = {
            name: rows.check_rows(name, x, (len(page), *_row_shape(layout, name)), self.device)
            for name, x in values.items()
        }
        self._scales.check(self._is_new)
        if (place := self._scale_place(layer, cross)) is not None:
            self._scales.written.add(place)
        for name, x in checked.items():
            encoded = rows.encode(layout, name, x, self._scale(layer, name, cross))
            for part, data in zip(self._parts(layer, name, cross), encoded, strict=True):
                rows.bits(part)[page, offset] = rows.bits(data)

    def read(self, layer: int, slots: Tensor, name: str, *, cross: bool = False) -> Tensor:
        """A copy of what `write` stored under `name`, as numbers: `[*slots.shape, ...]`."""
        layout = self._layout(layer, cross)
        _row_shape(layout, name)
        self._scales.check(self._is_new)
        page, offset = self._locate(layout, "slots", slots)
        parts = [
            rows.bits(part)[page, offset].view(part.dtype)
            for part in self._parts(layer, name, cross)
        ]
        return rows.decode(layout, name, parts, self._scale(layer, name, cross))

    def _route(self, layer: int, role: Role, writing: bool = False) -> Route:
        routes = self._plan.routes
        route = getattr(routes[check_int("layer", layer, 0, len(routes) - 1)], role)
        if route is None or (writing and not route.owner):
            find_place(self._plan, role, layer, None, writing=writing)  # It says what is wrong.
        return route

    def _layout(self, layer: int, cross: bool = False, writing: bool = False) -> PoolLayout:
        return self._plan.pools[self._route(layer, _role("k", cross), writing).pool]

    def _group(self, group: int | str) -> int:
        names = [each.name for each in self._plan.groups]
        if isinstance(group, str) and group not in names:
            raise InvalidArgumentError(f"Group {group!r} is not one of {names}.")
        if isinstance(group, str):
            return names.index(group)
        return check_int("group", group, 0, len(names) - 1)

    def _buffer(self, pool: int, name: str, index: int | None = None) -> Tensor:
        """`[num_layers, num_pages, *page_shape]` or one layer of it, for use inside one call."""
        layout = self._plan.pools[pool]
        buffer = _find_buffer(layout, name)
        stored, dtype = self._memory.leaf((pool, name)), rows.element_type(layout, buffer)
        typed = stored if stored.dtype == dtype else stored.view(dtype)
        if index is not None:
            return typed.narrow(0, index * layout.num_pages, layout.num_pages)
        return typed.view(layout.num_layers, layout.num_pages, *buffer.page_shape)

    def _parts(self, layer: int, name: str, cross: bool) -> list[Tensor]:
        layout = self._layout(layer, cross)
        return [
            part
            for each in rows.buffers_of(layout, name)
            for part in rows.token_parts(layout, each, self.pages(layer, each, cross=cross))
        ]

    def _scale(self, layer: int, name: str, cross: bool) -> Tensor | None:
        if (place := self._scale_place(layer, cross)) is None:
            return None
        return self._memory.leaf((place[0], "scales"))[place[1], int(name == "v")]

    def _scale_place(self, layer: int, cross: bool) -> tuple[int, int] | None:
        """The pool, and the layer's row of its scales."""
        route = self._route(layer, _role("k", cross))
        if self._plan.pools[route.pool].scale_shape is None:
            return None
        return route.pool, first_scale_row(self._plan, route.group, route.pool) + route.index

    def _locate(self, layout: PoolLayout, name: str, slots: Any) -> tuple[Tensor, Tensor]:
        ids = rows.check_ids(name, slots, layout.num_pages * layout.page_size, self.device)
        return ids // layout.page_size, ids % layout.page_size

    def _move(self, arena: int, targets: Tensor, sources: Tensor, *, whole_pages: bool) -> None:
        """Copy pages or slots in every layer of the arena's pools, reading before writing."""
        for pool in self._plan.arenas[arena].pools:
            layout = self._plan.pools[pool]
            to, source = (
                (ids,) if whole_pages else (ids // layout.page_size, ids % layout.page_size)
                for ids in (targets, sources)
            )
            for buffer in layout.buffers:
                whole = rows.bits(self._buffer(pool, buffer.name))
                parts = [whole] if whole_pages else rows.token_parts(layout, buffer.name, whole)
                for part in parts:
                    part[:, *to] = part[:, *source]


def check_plan(plan: Plan) -> None:
    check_type("plan", plan, Plan, "kvjax.plan")
    if plan.platform.startswith("tpu"):
        raise UnsupportedError(
            f"torch cannot use the packed layout of a plan for {plan.platform}. Plan with "
            "platform='cpu' or 'gpu'."
        )


def _role(name: str, cross: bool) -> Role:
    if cross:
        return "cross_attention"
    return "state" if str(name).startswith(("conv", "temporal")) else "attention"


def _find_buffer(layout: PoolLayout, name: str) -> Buffer:
    for buffer in layout.buffers:
        if buffer.name == name:
            return buffer
    names = [buffer.name for buffer in layout.buffers]
    raise InvalidArgumentError(f"Pool {layout.name!r} has the buffers {names}, and no {name!r}.")


def _row_shape(layout: PoolLayout, name: str) -> tuple[int, ...]:
    shapes = rows.row_shapes(layout)
    if name not in shapes:
        raise InvalidArgumentError(f"Pool {layout.name!r} stores {list(shapes)}, and no {name!r}.")
    return shapes[name]
