"""One forward pass: transformers' dense `[rows, columns]` over a step's paged sequences."""

import numpy as np
import torch
from torch import Tensor

from kvjax.errors import UnsupportedError
from kvjax.manager import Step
from kvjax.planning.plans import Plan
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
        self.unwritten = {
            (layer, role)
            for layer, routes in enumerate(views.plan.routes)
            for role, route in routes.items()
            if route.owner and role != "cross_attention"
        }
        """What the model has yet to store. Nothing is committed unless it stores it all."""
        self._starts = step.seq_lens - counts
        self._pads = past + num_new - self.batch.seq_lens
        real = np.arange(num_new) >= num_new - counts[:, None]
        self._real = None if real.all() else self._upload(np.flatnonzero(real))
        self._places: dict[tuple[int, int, bool], tuple[Tensor, Tensor]] = {}

    def write(self, layer: int, *, compact: bool = False, **values: Tensor) -> None:
        """Store `[rows, new columns, ...]`. If `compact`, each row's padding comes last."""
        check_no_gradient(*values.values())
        real = self._real
        if compact and real is not None:
            counts = np.diff(self.step.query_start_loc)
            real = self._upload(np.flatnonzero(np.arange(self.num_new) < counts[:, None]))
        flat = {name: x.flatten(0, 1).to(self.views.device) for name, x in values.items()}
        tokens = {name: x if real is None else x[real] for name, x in flat.items()}
        slots = self.batch.slot_mapping[self._name(layer, False)]
        self.views.write(layer, slots, cross=False, role=None, **tokens)

    def read(
        self, layer: int, name: str, like: Tensor | None, *, first: int = 0, compact: bool = False
    ) -> Tensor:
        """`[rows, columns, ...]` from column `first` on; zeros where none is held.

        In memory, heads come before columns, as in transformers' own cache.
        """
        key = group_of(self.views.plan, layer), first, compact
        if key not in self._places:
            self._places[key] = self._locate(*key)
        slots, absent = self._places[key]
        rows = self.views.read(layer, slots, name)
        rows = rows if like is None else rows.to(like)
        result = rows.new_empty(rows.transpose(1, -2).shape).transpose(1, -2)
        absent = absent.view(*absent.shape, *[1] * (rows.ndim - 2)).to(rows.device)
        return torch.where(absent, rows.new_zeros(()), rows, out=result)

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

    def check_written(self) -> None:
        if self.unwritten:
            layer, role = min(self.unwritten)
            raise UnsupportedError(
                f"The plan keeps {role} for layer {layer}, and the model stored none. Plan from "
                "this model's config, and call it with use_cache=True."
            )

    def _locate(self, group: int, first: int, compact: bool) -> tuple[Tensor, Tensor]:
        chosen, table = self.views.plan.groups[group], self.batch.block_table
        columns = torch.arange(first, self.past + self.num_new, device=self.views.device)
        index = columns - self._pads[:, None] * (not compact)
        held_from = self._upload(chosen.retention.first_needed(self._starts))
        absent = (index < held_from[:, None]) | (index >= self.batch.seq_lens[:, None])
        return self._slots(table[chosen.name], index.masked_fill(absent, 0)), absent

    def _slots(self, table: Tensor, index: Tensor) -> Tensor:
        size = self.views.plan.page_size
        return table.gather(1, index // size) * size + index % size

    def _name(self, layer: int, cross: bool) -> str:
        return self.views.plan.groups[group_of(self.views.plan, layer, cross)].name

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.views.device)
