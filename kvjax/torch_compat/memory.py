"""The memory behind a `TorchKVCache`, and the record of every view that was handed out of it."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from kvjax.errors import InvalidArgumentError, LeaseError
from kvjax.planning.limits import MAX_INDEX, check_int
from kvjax.planning.plans import Plan
from kvjax.torch_compat.dlpack import torch_dtype

_ALIGNMENT = 256

Leaf = tuple[int, str]
"""One array of a cache: a pool and a buffer's name or "scales", or a group and "table"."""


class ExpiredView(torch.Tensor):
    """What a view turns into when its lease ends. It holds no memory, and every use raises."""

    label: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [item for each in given if isinstance(each, list | tuple) for item in each]
        next(each for each in given if isinstance(each, cls))._refuse()

    def _refuse(self) -> NoReturn:
        raise LeaseError(
            f"This view of {self.label} has outlived its lease. Take a new lease, or clone() "
            "what you want to keep before the lease ends."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ExpiredView({self.label})"


class Memory:
    """Opens a cache's arrays on first use, and makes each view of them once."""

    def __init__(self, device: torch.device, open_leaf: Callable[[Leaf], torch.Tensor]) -> None:
        self.device = device
        self.refusal: str | None = None
        """Why torch may not use the memory now."""
        self._open_leaf = open_leaf
        self._leaves: dict[Leaf, torch.Tensor] = {}
        self._views: dict[str, torch.Tensor] = {}
        self._left_views: list[tuple[str, weakref.ref[torch.Tensor]]] = []
        self._left_leaves: list[tuple[Leaf, weakref.ref[torch.UntypedStorage]]] = []

    def check(self) -> None:
        if self.refusal:
            raise LeaseError(self.refusal)

    def leaf(self, leaf: Leaf) -> torch.Tensor:
        """A whole array in its stored type, for use inside one call."""
        self.check()
        if leaf not in self._leaves:
            self._leaves[leaf] = _outside_inference(functools.partial(self._open_leaf, leaf))
        return self._leaves[leaf]

    def view(self, label: str, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        """A view for the caller to keep. Asking again gives the same tensor."""
        self.check()
        if label not in self._views:
            # Detached, it is the base of whatever the caller derives from it.
            self._views[label] = _outside_inference(lambda: make().detach())
        return self._views[label]

    def revoke(self) -> tuple[list[str], list[Leaf]]:
        """Expire the views. Returns those that others were made from, and the arrays still held."""
        self._left_views += [(label, weakref.ref(view)) for label, view in self._views.items()]
        self._left_leaves += [
            (leaf, weakref.ref(tensor.untyped_storage())) for leaf, tensor in self._leaves.items()
        ]
        self._views, self._leaves = {}, {}
        self._left_views = [(label, ref) for label, ref in self._left_views if _resists(ref, label)]
        self._left_leaves = [(leaf, ref) for leaf, ref in self._left_leaves if ref() is not None]
        return [label for label, _ in self._left_views], [leaf for leaf, _ in self._left_leaves]


def _resists(ref: weakref.ref[torch.Tensor], label: str) -> bool:
    """Expire a view, unless something else reads the memory through it."""
    view: Any = ref()
    if view is None:
        return False
    if view._use_count() > 1:
        return True
    view.data = view.new_empty(0)
    view.label, view.__class__ = label, ExpiredView
    return False


def _outside_inference(make: Callable[[], torch.Tensor]) -> torch.Tensor:
    """A tensor that is made in inference mode could never be written outside it."""
    if not torch.is_inference_mode_enabled():
        return make()
    with torch.inference_mode(False):
        return make()


def allocate_leaves(plan: Plan, device: torch.device) -> dict[Leaf, torch.Tensor]:
    """Zeroed arrays from torch's allocator. Each pool is one block, so that K and V can stack."""
    leaves: dict[Leaf, torch.Tensor] = {}
    for index, layout in enumerate(plan.pools):
        sizes = [layout.num_layers * layout.num_pages * b.page_bytes for b in layout.buffers]
        strides = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
        block = torch.zeros(sum(strides), dtype=torch.uint8, device=device)
        for buffer, size, raw in zip(layout.buffers, sizes, block.split(strides), strict=True):
            typed = raw[:size].view(torch_dtype(buffer.dtype))
            leaves[index, buffer.name] = typed.view(layout.shape(buffer))
        if layout.scale_shape:
            scales = torch.ones(layout.scale_shape, dtype=torch.float32, device=device)
            leaves[index, "scales"] = scales
    for index, group in enumerate(plan.groups):
        if group.retention.kind != "state":
            leaves[index, "table"] = torch.zeros(plan.table_shape, dtype=torch.int32, device=device)
    return leaves


def carve_states(
    raw: torch.Tensor,
    num_blocks: int,
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[torch.dtype],
) -> list[torch.Tensor]:
    """Views `[num_blocks, *shape]` of a byte buffer, one whole state after another.

    Bytes after the last state are padding. Nothing is copied or zeroed.
    """
    is_bytes = isinstance(raw, torch.Tensor) and raw.dtype in (torch.uint8, torch.int8)
    if not is_bytes or raw.ndim != 1 or not raw.is_contiguous():
        raise InvalidArgumentError("raw must be a flat, contiguous uint8 or int8 tensor.")
    if len(shapes) != len(dtypes) or not all(isinstance(each, torch.dtype) for each in dtypes):
        raise InvalidArgumentError(f"Give a torch dtype for each of the {len(shapes)} shapes.")
    count = check_int("num_blocks", num_blocks, 1, MAX_INDEX)
    full = [(count, *(check_int("An axis", n, 1, MAX_INDEX) for n in shape)) for shape in shapes]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(full, dtypes, strict=True)]
    if sum(sizes) > len(raw):
        raise InvalidArgumentError(
            f"{count} blocks of these states take {sum(sizes)} bytes, and raw has {len(raw)}."
        )
    states = []
    for shape, dtype, part in zip(full, dtypes, raw[: sum(sizes)].split(sizes), strict=True):
        if part.storage_offset() % dtype.itemsize:
            raise InvalidArgumentError(
                f"The {dtype} state would start at byte {part.storage_offset()}, which is no "
                f"multiple of {dtype.itemsize}. Use an even num_blocks, or put wider types first."
            )
        states.append(part.view(dtype).view(shape))
    return states
