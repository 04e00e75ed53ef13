"""transformers' dense `[rows, columns]` over a step's paged sequences."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvjax.errors import UnsupportedError
from kvjax.manager import Step
from kvjax.planning.plans import Plan
from kvjax.torch_compat.layer import LayerView, Places
from kvjax.torch_compat.views import TorchKVCache


def check_no_gradient(*tensors: Tensor) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise UnsupportedError(
            "No gradient flows through cached KV. Call the model under torch.no_grad(), or without "
            "this cache if you need gradients."
        )


def group_of(plan: Plan, layer: int, cross: bool = False) -> int:
    """The group that has a layer's keys and values, or with `cross` the encoder's."""
    route = plan.routes[layer].get("cross_attention" if cross else "attention")
    if route is None:
        raise UnsupportedError(
            f"The model caches {'cross ' * cross}attention in layer {layer}, and the plan has none."
        )
    return route.group


class Grid:
    """A begun step whose sequences all end in the last column, and follow `past` columns."""

    def __init__(self, views: TorchKVCache, step: Step, past: int, num_new: int) -> None:
        self.views, self.step, self.past, self.num_new = views, step, past, num_new
        self.batch = views.begin(step)
        counts = np.diff(step.query_start_loc)
        self.is_fresh = bool((step.seq_lens == counts).all())
        self._starts = step.seq_lens - counts
        self.pads = past + num_new - step.seq_lens
        real = np.arange(num_new) >= num_new - counts[:, None]
        self._real = None if real.all() else self._upload(np.flatnonzero(real))
        self._places: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._targets: dict[tuple[int, int], Places] = {}

    def write(self, layer: int, fields: dict[str, Tensor]) -> None:
        """Store each field's new columns, `[rows, ..., columns, width]`."""
        tokens = {}
        for name, states in fields.items():
            flat = states.transpose(1, -2).flatten(0, 1).to(self.views.device)
            tokens[name] = flat if self._real is None else flat[self._real]
        self.views.write(layer, self._target(layer), cross=False, role=None, **tokens)

    def read(self, layer: int, name: str, first: int) -> Tensor:
        """The past columns from `first` on, `[rows, ..., columns, width]`; 0 where none is held."""
        key = group_of(self.views.plan, layer), first
        if key not in self._places:
            self._places[key] = self._locate(*key)
        slots, absent = self._places[key]
        rows = self.views.read(layer, slots, name)
        absent = absent.view(*absent.shape, *[1] * (rows.ndim - 2))
        return rows.masked_fill(absent, 0).transpose(1, -2)

    def write_cross(self, layer: int, **values: Tensor) -> None:
        """Store `[rows, encoder tokens, H, D]` for the rows that do not have theirs yet."""
        check_no_gradient(*values.values())
        writers, slots = self.batch.encoder_writes, self.batch.slot_mapping[self._name(layer, True)]
        tokens = {
            name: x.to(self.views.device)[writers].flatten(0, 1) for name, x in values.items()
        }
        self.views.write(layer, slots, cross=True, role=None, **tokens)

    def read_cross(self, layer: int, name: str) -> Tensor:
        table = self.batch.block_table[self._name(layer, True)]
        length = int(self.step.inputs.unpack().encoder_lens[0])
        index = torch.arange(length, device=table.device).expand(len(table), -1)
        return self.views.read(layer, self._slots(table, index), name, cross=True)

    def _target(self, layer: int) -> Any:
        """Where the step's tokens go."""
        plan = self.views.plan
        key = group_of(plan, layer), plan.routes[layer]["attention"].pool
        if key not in self._targets:
            slots = self.batch.slot_mapping[plan.groups[key[0]].name]
            self._targets[key] = LayerView(self.views.memory, layer).locate("slots", slots)
        return self._targets[key]

    def _locate(self, group: int, first: int) -> tuple[Tensor, Tensor]:
        chosen, table = self.views.plan.groups[group], self.batch.block_table
        index = np.arange(first, self.past) - self.pads[:, None]
        absent = index < chosen.retention.first_needed(self._starts)[:, None]
        slots = self._slots(table[chosen.name], self._upload(np.where(absent, 0, index)))
        return slots, self._upload(absent)

    def _slots(self, table: Tensor, index: Tensor) -> Tensor:
        size = self.views.plan.page_size
        return table.gather(1, index // size) * size + index % size

    def _name(self, layer: int, cross: bool) -> str:
        return self.views.plan.groups[group_of(self.views.plan, layer, cross)].name

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.views.device)
