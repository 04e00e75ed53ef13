"""What one layer keeps under one role, as torch tensors: views of its pages, writes and reads."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvjax.errors import InvalidArgumentError
from kvjax.pools.routing import find_route, first_scale_row
from kvjax.torch_compat.array_ops import TORCH_OPS, bits
from kvjax.torch_compat.checks import check_ids, check_rows
from kvjax.torch_compat.memory import Memory


class Places(NamedTuple):
    """Slots that were checked and taken apart once, for all the layers of a pool."""

    page: Tensor
    offset: Tensor


class LayerView:
    """The torch counterpart of `kvjax.pools.layer.PoolLayer`. It changes the memory in place."""

    def __init__(
        self, memory: Memory, layer: int, role: str = "attention", *, writing: bool = False
    ) -> None:
        self.route = find_route(memory.plan, role, layer, writing=writing)
        self.layout = memory.plan.pools[self.route.pool]
        self.label = f"layer {layer}" if role == "attention" else f"layer {layer} ({role})"
        """Names the layer in the labels of its views."""
        self._memory = memory

    def pages(self, name: str) -> Tensor:
        """A view `[num_pages, *page_shape]` of the layer's part of a buffer."""
        memory, route = self._memory, self.route
        label = f"{name!r} of {self.label}"
        return memory.view(label, lambda: memory.buffer(route.pool, name, route.index))

    def sections(self, name: str) -> list[Tensor]:
        """Views `[num_pages, page_size, ...]` that together hold all of a buffer's rows."""
        return self.layout.buffer(name).split_pages(self.pages(name))

    @functools.cached_property
    def scale_row(self) -> int | None:
        """The layer's row of its pool's scales, if its number format has any."""
        if self.layout.scale_shape is None:
            return None
        route = self.route
        return first_scale_row(self._memory.plan, route.group, route.pool) + route.index

    def scales(self) -> Any:
        """That row `[2]` or None, for use inside one call."""
        if self.scale_row is None:
            return None
        return self._memory.leaf((self.route.pool, "scales"))[self.scale_row]

    def locate(self, name: str, slots: Any) -> Places:
        """The page of each slot in the argument `name`, and its place in that page."""
        if type(slots) is Places:
            return slots
        layout = self.layout
        if layout.format.is_state:
            raise InvalidArgumentError(f"{self.label} holds state, not tokens. Use pages().")
        ids = check_ids(name, slots, layout.num_pages * layout.page_size, self._memory.device)
        return Places(ids // layout.page_size, ids % layout.page_size)

    def write(self, slots: Any, values: Mapping[str, Any]) -> None:
        """Store rows `[T, *field.shape]`, by field, in `slots [T]`."""
        page, offset = self.locate("slots", slots)
        if page.ndim != 1:
            raise InvalidArgumentError(f"slots must be [T], not {list(page.shape)}.")
        encoded: dict[str, Tensor] = {}
        count = page.shape[0]
        for name, x in values.items():
            field = self.layout.field(name)
            rows = check_rows(name, x, (count, *field.shape), self._memory.device)
            # Rows that already have the pool's fp8 type were scaled by the caller.
            own_type = field.number.kernel_dtype
            is_scaled = own_type is not None and TORCH_OPS.has_dtype(rows, own_type)
            encoded |= field.encode(TORCH_OPS, rows, None if is_scaled else self.scales())
        for name, rows in encoded.items():
            sections = self.sections(name)
            widths = self.layout.buffer(name).sections
            pieces = rows.split(list(widths), -1) if widths else [rows]
            for section, piece in zip(sections, pieces, strict=True):
                stored = _reshaped(bits(piece), count, *section.shape[2:])
                bits(section).index_put_((page, offset), stored)

    def read(self, slots: Any, name: str) -> Tensor:
        """A copy of a field's rows as numbers: `[*slots.shape, *field.shape]`."""
        page, offset = self.locate("slots", slots)
        field, parts = self.layout.field(name), []
        for buffer, part in field.parts.items():
            pieces = [bits(each)[page, offset].view(each.dtype) for each in self.sections(buffer)]
            rows = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
            parts.append(_reshaped(rows, *page.shape, *field.part_shape(part)))
        return field.decode(TORCH_OPS, parts, self.scales())


def _reshaped(x: Tensor, *shape: int) -> Tensor:
    """Most rows have their shape already, and each torch call costs microseconds in every layer."""
    return x if x.shape == shape else x.reshape(shape)
