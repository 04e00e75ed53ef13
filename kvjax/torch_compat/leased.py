"""JAX's memory as torch sees it during a lease, and how every view of it is taken back.

These tensors are made from addresses, not through DLPack, whose references would stop the next
donation. So the ones that nobody kept can serve the next lease of the same memory, where making
them anew would cost several times the rest of a lease.
"""

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import torch

from kvjax.errors import LeaseError
from kvjax.manager.order import Record
from kvjax.planning.plans import Plan
from kvjax.torch_compat.memory import Memory, describe, leaf_layouts

_MAX_IDLE = 64
_LONE = {"": object()}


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


class _Mapping:
    """Tensors over some addresses. They own nothing, and lie idle between leases."""

    def __init__(self, plan: Plan, device: torch.device, addresses: tuple[int, ...]) -> None:
        self.plan = plan
        self.owners: list[jax.Array] = []
        """The arrays during a lease. The tensors hold this list, in case it is never ended."""
        self.spare: dict[str, torch.Tensor] = {}
        self.shapes: dict[str, tuple[Any, ...]] = {}
        layouts = zip(leaf_layouts(plan).items(), addresses, strict=True)
        with torch.inference_mode(False):
            self.leaves = {
                leaf: _tensor_at(address, shape, dtype, device, self.owners)
                for (leaf, (shape, dtype)), address in layouts
            }
        self.storages = [tensor.untyped_storage() for tensor in self.leaves.values()]
        self.own_counts = list(map(_num_users, self.storages))


_idle: dict[tuple[torch.device, tuple[int, ...]], _Mapping] = {}


class LeasedMemory(Memory):
    """The memory of one device's `arrays`, which are all results of one computation."""

    def __init__(self, plan: Plan, device: torch.device, arrays: list[jax.Array]) -> None:
        _wait_until_ready(arrays[0], device)
        self.addresses = tuple([array.unsafe_buffer_pointer() for array in arrays])
        self._key = device, self.addresses
        mapping = _idle.pop(self._key, None)
        if mapping is None or (mapping.plan is not plan and mapping.plan != plan):
            mapping = _Mapping(plan, *self._key)
        mapping.owners[:] = arrays
        self._mapping = mapping
        super().__init__(plan, device, mapping.leaves)

    def arrays(self) -> list[jax.Array]:
        return self._mapping.owners

    def revoke(self) -> list[str]:
        """Take back the views, and expire those that the caller kept. Names what is still held."""
        mapping, views = self._mapping, self.views
        for label in list(views):
            if views[label]._use_count() > 1:  # type: ignore[attr-defined]
                continue
            if sys.getrefcount(views[label]) > sys.getrefcount(_LONE[""]):
                _expire(views.pop(label), label)
            elif _geometry(views[label]) == mapping.shapes[label]:
                mapping.spare[label] = views.pop(label)
            else:
                del views[label]
        counts = list(map(_num_users, mapping.storages))
        if views or sum(counts) == sum(mapping.own_counts) + len(mapping.spare):
            return list(views)
        mapping.spare.clear()
        held = zip(self.leaves, mapping.storages, mapping.own_counts, strict=True)
        return [describe(mapping.plan, leaf) for leaf, at, own in held if _num_users(at) > own]

    def end(self) -> None:
        """Call it when `revoke` has named nothing."""
        self.refusal = "These views' lease has ended. Take a new Lease of the cache."
        self._mapping.owners.clear()
        _idle[self._key] = self._mapping
        if len(_idle) > _MAX_IDLE:
            del _idle[next(iter(_idle))]

    def _make(self, label: str, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        view = self._mapping.spare.pop(label, None)
        if view is None:
            view = super()._make(label, make)
            self._mapping.shapes[label] = _geometry(view)
        return view


def read_record(array: jax.Array, device: torch.device) -> Record:
    """One device's record of steps. Through JAX, this copy would cost several leases."""
    if not array.is_ready():  # type: ignore[attr-defined]
        _wait_until_ready(array, device)
    return Record(*_record_at(array.unsafe_buffer_pointer(), device).tolist())


def write_record(array: jax.Array, device: torch.device, record: Record) -> None:
    """Change a leased record in place, and wait for that."""
    _record_at(array.unsafe_buffer_pointer(), device).copy_(torch.tensor(record, device="cpu"))


@functools.lru_cache(maxsize=_MAX_IDLE)
def _record_at(address: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return _tensor_at(address, (len(Record._fields),), torch.int32, device, [])


def _expire(view: Any, label: str) -> None:
    view.data = _nothing(view.dtype, view.device)
    view.label, view.__class__ = label, ExpiredView


@functools.cache
def _nothing(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


def _geometry(view: torch.Tensor) -> tuple[Any, ...]:
    """What in-place methods such as `squeeze_` can change."""
    return view.data_ptr(), view.shape, view.stride(), view.requires_grad


def _num_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


class _CudaBytes:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _tensor_at(
    address: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, owners: list
) -> torch.Tensor:
    size, is_cuda = math.prod(shape) * dtype.itemsize, device.type == "cuda"
    source: Any = (
        _CudaBytes(address, size) if is_cuda else (ctypes.c_char * size).from_address(address)
    )
    source.owners = owners
    raw = (
        torch.as_tensor(source, device=device)
        if is_cuda
        else torch.frombuffer(source, dtype=torch.uint8)
    )
    assert raw.data_ptr() == address
    return raw.view(dtype).view(shape).detach()


def _wait_until_ready(array: Any, device: torch.device) -> None:
    if device.type != "cuda":
        array.block_until_ready()
        return
    # Through a stream, since JAX's own wait goes by way of a callback thread.
    stream = _idle_stream(device)
    array.__dlpack__(stream=stream.cuda_stream)
    stream.synchronize()


@functools.cache
def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
