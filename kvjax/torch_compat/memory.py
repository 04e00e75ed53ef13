"""The memory behind a `TorchKVCache`."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import torch

from kvjax.errors import InvalidArgumentError, LeaseError, UnsupportedError
from kvjax.planning.limits import MAX_INDEX, check_int
from kvjax.planning.plans import Plan
from kvjax.torch_compat.array_ops import bits
from kvjax.torch_compat.dlpack import from_torch, torch_dtype

_ALIGNMENT = 256

Leaf = tuple[int, str]
"""One array of a cache: a pool and a buffer's name or "scales", or a group and "table"."""


class Memory:
    """A cache's arrays as tensors. Each view of them is made once."""

    def __init__(self, plan: Plan, device: torch.device, leaves: dict[Leaf, torch.Tensor]) -> None:
        self.plan, self.device, self.leaves = plan, device, leaves
        self.joined: dict[int, torch.Tensor] = {}
        """By pool, the array in which the leaves "k" and "v" lie side by side, if they do."""
        self.jax_plan = plan
        """The plan with the buffers of `arrays`."""
        self.refusal: str | None = None
        """Why torch may not use the memory now."""
        self.views: dict[str, torch.Tensor] = {}
        self._arrays: list[jax.Array] = []

    @classmethod
    def allocate(cls, plan: Plan, device: torch.device, joined_kv: bool) -> "Memory":
        if not joined_kv:
            return cls(plan, device, _allocate_leaves(plan, device))
        jax_plan = dataclasses.replace(plan, pools=tuple(pool.joined for pool in plan.pools))
        memory = cls(plan, device, _allocate_leaves(jax_plan, device))
        memory.jax_plan = jax_plan
        for index, pool in enumerate(plan.pools):
            if pool.joined is not pool:
                both = memory.joined[index] = memory.leaves[index, "kv"]
                halves = both.split([pool.heads.key_dim, pool.heads.value_dim], -1)
                memory.leaves[index, "k"], memory.leaves[index, "v"] = halves
        return memory

    def check_apart(self, what: str) -> None:
        if self.joined:
            raise UnsupportedError(
                f"{what} needs keys and values in arrays of their own. Create the cache without "
                "joined_kv=True."
            )

    def check(self) -> None:
        if self.refusal:
            raise LeaseError(self.refusal)

    def leaf(self, leaf: Leaf) -> torch.Tensor:
        """A whole array in its stored type, for use inside one call."""
        self.check()
        return self.leaves[leaf]

    def arrays(self) -> list[jax.Array]:
        """The leaves of `jax_plan` in order, for JAX to read. They must not be donated."""
        self._arrays = self._arrays or [
            from_torch(self.leaves[leaf]) for leaf in leaf_layouts(self.jax_plan)
        ]
        return self._arrays

    def buffer(self, pool: int, name: str, index: int | None = None) -> torch.Tensor:
        """A buffer in the type of its elements, for use inside one call.

        It is `[num_layers, num_pages, *page_shape]`, or just the pool's layer `index`.
        """
        layout = self.plan.pools[pool]
        about = layout.buffer(name)
        stored, dtype = self.leaf((pool, name)), torch_dtype(about.element_dtype)
        typed = stored if stored.dtype == dtype else stored.view(dtype)
        if index is not None:
            return typed.narrow(0, index * layout.num_pages, layout.num_pages)
        return typed.view(layout.num_layers, layout.num_pages, *about.page_shape)

    def move(
        self, arena: int, targets: torch.Tensor, sources: torch.Tensor, *, whole_pages: bool
    ) -> None:
        """Copy pages or slots in every layer of the arena's pools, reading before writing."""
        for pool in self.plan.arenas[arena].pools:
            layout = self.plan.pools[pool]
            to, source = (
                (ids,) if whole_pages else (ids // layout.page_size, ids % layout.page_size)
                for ids in (targets, sources)
            )
            for about in layout.buffers:
                pages = bits(self.buffer(pool, about.name))
                for part in [pages] if whole_pages else about.split_pages(pages):
                    part[:, *to] = part[:, *source]

    def view(self, label: str, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        """A view for the caller to keep. Asking again gives the same tensor."""
        self.check()
        if label not in self.views:
            self.views[label] = self._make(label, make)
        return self.views[label]

    def _make(self, label: str, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        # Detached, it is the base of whatever the caller derives from it.
        if not torch.is_inference_mode_enabled():
            return make().detach()
        with torch.inference_mode(False):  # Or it could never be written outside that mode.
            return make().detach()


def leaf_layouts(plan: Plan) -> dict[Leaf, tuple[tuple[int, ...], torch.dtype]]:
    """The shape and stored type of each array, in the order in which a `KVCache` flattens."""
    layouts: dict[Leaf, tuple[tuple[int, ...], torch.dtype]] = {}
    for index, pool in enumerate(plan.pools):
        layouts |= {(index, b.name): (pool.shape(b), torch_dtype(b.dtype)) for b in pool.buffers}
        if pool.scale_shape:
            layouts[index, "scales"] = pool.scale_shape, torch.float32
    for index, group in enumerate(plan.groups):
        if not group.retention.is_state:
            layouts[index, "table"] = plan.table_shape, torch.int32
    return layouts


def describe(plan: Plan, leaf: Leaf) -> str:
    index, name = leaf
    if name == "table":
        return f"the table {plan.groups[index].name!r}"
    return f"{name!r} of pool {plan.pools[index].name!r}"


def _allocate_leaves(plan: Plan, device: torch.device) -> dict[Leaf, torch.Tensor]:
    """Zeroed arrays from torch's allocator. Each pool is one block, so that K and V can stack."""
    leaves, layouts = {}, leaf_layouts(plan)
    for index, pool in enumerate(plan.pools):
        sizes = [pool.num_layers * pool.num_pages * buffer.page_bytes for buffer in pool.buffers]
        strides = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
        block = torch.zeros(sum(strides), dtype=torch.uint8, device=device)
        for buffer, size, raw in zip(pool.buffers, sizes, block.split(strides), strict=True):
            shape, dtype = layouts[index, buffer.name]
            leaves[index, buffer.name] = raw[:size].view(dtype).view(shape)
    return {
        leaf: leaves[leaf]
        if leaf in leaves
        else torch.full(shape, int(leaf[1] == "scales"), dtype=dtype, device=device)
        for leaf, (shape, dtype) in layouts.items()
    }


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
