"""Handing a whole cache to the other framework for a while."""

import contextlib
import functools
import gc
import logging
from typing import Any, Self

import jax
import torch

from kvjax.errors import InvalidArgumentError, KVJaxError, LeaseError, UnsupportedError
from kvjax.manager.order import check_record
from kvjax.planning.buckets import record_size
from kvjax.planning.plans import Plan
from kvjax.pools import records
from kvjax.pools.cache import KVCache
from kvjax.pools.checks import check_alive, check_type, is_traced
from kvjax.torch_compat import dlpack
from kvjax.torch_compat.leased import LeasedMemory, read_record, write_record
from kvjax.torch_compat.memory import describe, leaf_layouts
from kvjax.torch_compat.views import TorchKVCache, check_plan

logger = logging.getLogger("kvjax.torch")

# Donation takes the arrays from their old handles without moving a byte. It also waits for
# JAX's pending reads, which DLPack alone does not.
_take_over = jax.jit(lambda arrays: arrays, donate_argnums=0)


class Lease:
    """Gives torch the memory of a `KVCache`. `cache` is donated, and nothing is copied.

    Use it in a `with` block, and go on with `lease.cache` after it. Both ends wait for the device,
    so any CUDA stream may be used in between. When it ends, each view that it handed out raises
    `LeaseError` on use. A slice of one cannot be reached, so it makes the ending itself raise:
    delete the slice, and `close` again.
    """

    def __init__(self, cache: KVCache) -> None:
        check_type("cache", cache, KVCache, "KVCache.create")
        check_plan(cache.plan)
        arrays, structure = jax.tree.flatten(cache)
        _check_leasable(arrays)
        devices = _devices(arrays[0].sharding)
        self._records = {
            device: read_record(_parts([cache.record], device, devices)[0], _torch_device(device))
            for device in devices
        }
        for record in self._records.values():
            check_record(record)
        # A GPU refuses to donate an array that something else views. A CPU copies it.
        before = [
            tuple([part.unsafe_buffer_pointer() for part in _parts(arrays[:-1], device, devices)])
            for device in devices
            if device.platform == "cpu"
        ]
        taken = _take_over(arrays)
        self._cache: KVCache = jax.tree.unflatten(structure, taken)
        self._is_closed = False
        # The last array is the record, which torch keeps on the host.
        self._memories = [
            LeasedMemory(cache.plan, _torch_device(device), _parts(taken[:-1], device, devices))
            for device in devices
        ]
        if before and before != [memory.addresses for memory in self._memories]:
            logger.warning("A NumPy or DLPack view of the cache is alive, so XLA copied a buffer.")
        self._shards = {
            device: TorchKVCache(memory, self._records[device])
            for device, memory in zip(devices, self._memories, strict=True)
        }

    @property
    def views(self) -> TorchKVCache:
        """The cache as torch sees it."""
        if len(self._shards) > 1:
            raise InvalidArgumentError(
                f"This cache lies on {len(self._shards)} devices. Take each from lease.shards."
            )
        return next(iter(self._shards.values()))

    @property
    def shards(self) -> dict[jax.Device, TorchKVCache]:
        """The part that each of this process's devices holds."""
        return dict(self._shards)

    @property
    def cache(self) -> KVCache:
        """The cache with all that torch wrote, once the lease has ended."""
        if not self._is_closed:
            raise LeaseError("torch still holds this cache. End the with block, or call close().")
        return self._cache

    def close(self) -> KVCache:
        """End the lease, and return the cache. Closing again does nothing."""
        if self._is_closed:
            return self._cache
        for memory in self._memories:
            dlpack.wait_for(memory.device)
        for views in self._shards.values():
            views.check()
        if self._revoke():
            gc.collect()
            if held := self._revoke():
                raise LeaseError(
                    f"The lease cannot end: a tensor made from {', '.join(held)} is still alive. "
                    "Delete it, or keep a clone() instead, and call close() again."
                )
        for device, views in self._shards.items():
            if views.record != self._records[device]:
                (part,) = _parts([self._cache.record], device, list(self._shards))
                write_record(part, views.device, views.record)
        for memory in self._memories:
            memory.end()
        self._is_closed = True
        return self._cache

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, _: object) -> None:
        try:
            self.close()
        except KVJaxError as problem:
            # A traceback keeps its frames' views alive, and its error matters more.
            if kind is None:
                raise
            error.add_note(str(problem))

    def __repr__(self) -> str:
        return f"Lease({self._cache!r}, {'ended' if self._is_closed else 'held by torch'})"

    def _revoke(self) -> list[str]:
        return [name for memory in self._memories for name in memory.revoke()]


class Loan:
    """Gives JAX the memory of a `TorchKVCache` that torch owns. Its views stay where they are.

    Use it in a `with` block. Donate `loan.cache` to jitted steps, and assign what they return to
    it. Both ends wait for the device. torch must leave its views alone in between.

    Args:
        copy: On CPU, XLA reads memory that it does not own in place, but writes to a copy. This
            allows that, and copies the result back. Otherwise a cache that has moved is refused.
    """

    cache: KVCache

    def __init__(self, views: TorchKVCache, *, copy: bool = False) -> None:
        check_type("views", views, TorchKVCache, "TorchKVCache.create")
        views.check()
        views.memory.check_apart("A loan")
        dlpack.wait_for(views.device)
        plan, memory = views.plan, views.memory
        self._views, self._copy, self._is_closed = views, copy, False
        self._tensors = [memory.leaf(leaf) for leaf in leaf_layouts(plan)]
        arrays = [dlpack.from_torch(tensor) for tensor in self._tensors]
        (self._device,) = arrays[0].devices()
        arrays.append(records.to_device(views.record, record_size(plan.platform), self._device))
        self.cache = jax.tree.unflatten(cache_structure(plan), arrays)
        self._lent = arrays
        memory.refusal = "This cache is on loan to JAX. End the loan first."

    def close(self) -> None:
        """End the loan. `cache` is deleted. Closing again does nothing."""
        if self._is_closed:
            return
        arrays = jax.tree.leaves(self.cache)
        try:
            self._take_back(arrays)
        finally:
            self._abandon(arrays)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif not self._is_closed:
            # Steps that ran before the error still count, and its own message matters more.
            with contextlib.suppress(KVJaxError):
                self.close()

    def _take_back(self, arrays: list[jax.Array]) -> None:
        plan = self._views.plan
        if not isinstance(self.cache, KVCache) or self.cache.plan != plan:
            raise InvalidArgumentError("loan.cache must stay a KVCache of the plan that was lent.")
        if any(array.is_deleted() for array in arrays):
            raise LeaseError(
                "loan.cache was donated. Assign the cache that the step returns to it."
            )
        *shared, record = arrays
        moved = [
            (leaf, tensor, array)
            for leaf, tensor, array in zip(leaf_layouts(plan), self._tensors, shared, strict=True)
            if array.block_until_ready().unsafe_buffer_pointer() != tensor.data_ptr()
        ]
        if moved and not self._copy:
            raise LeaseError(
                f"JAX wrote to a copy of {describe(plan, moved[0][0])}, which torch does not see. "
                "Donate the cache to every step. On CPU, pass copy=True, or let JAX own the cache "
                "and Lease it to torch."
            )
        for _, tensor, array in moved:
            tensor.copy_(dlpack.to_torch(array))
        if (now := records.read(record, self._device)) != self._views.record:
            self._views.record = now
        check_record(self._views.record)

    def _abandon(self, arrays: list[Any]) -> None:
        for array in (*arrays, *self._lent):
            if isinstance(array, jax.Array) and not array.is_deleted():
                array.block_until_ready().delete()
        dlpack.wait_for(self._views.device)
        self._views.memory.refusal, self._is_closed = None, True
        self._tensors, self._lent = [], []


def _check_leasable(arrays: list[jax.Array]) -> None:
    if is_traced(arrays[0]):
        raise InvalidArgumentError("A lease shares real memory, so take it outside jit.")
    if any(array.is_deleted() for array in arrays):
        check_alive("cache", arrays)
    if dlpack.is_shared(arrays):
        raise LeaseError(
            "A tensor from to_torch or from_torch still views one of this cache's arrays. "
            "Delete it, and take views from the lease instead."
        )


@functools.lru_cache(maxsize=16)
def _devices(sharding: Any) -> list[jax.Device]:
    devices = sorted(sharding.addressable_devices, key=lambda device: device.id)
    if obstacle := dlpack.platform_obstacle(devices[0].platform):
        raise UnsupportedError(f"torch cannot share this cache: {obstacle}.")
    return devices


def _parts(
    arrays: list[jax.Array], device: jax.Device, devices: list[jax.Device]
) -> list[jax.Array]:
    is_whole = len(devices) == 1 and arrays[0].is_fully_addressable
    return arrays if is_whole else [dlpack.shard_on(array, device) for array in arrays]


@functools.cache
def _torch_device(device: jax.Device) -> torch.device:
    if device.platform == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", device.local_hardware_id)


@functools.lru_cache(maxsize=16)
def cache_structure(plan: Plan) -> Any:
    return jax.tree.structure(jax.eval_shape(lambda: KVCache.create(plan)))
