"""Page-locked host memory that an NVIDIA GPU addresses as it does its own, and copies of it."""

import ctypes
import functools
import itertools
import math
import sys
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kvjax.pools.cuda_driver import Context

_PORTABLE_AND_MAPPED = 3
_BURST_BYTES = 32 << 20
"""A copy engine finishes what it was given first, so a step's upload and tokens wait this long."""
_OWN_STREAM = ctypes.c_void_p(2)
"""`CU_STREAM_PER_THREAD`."""
_COPY_ATTRIBUTES = (ctypes.c_int * 6)(1, 0, 0, 0, 0, 1)
"""`CUmemcpyAttributes`: read in the stream's order, no hints of place, overlap with compute."""


def map_memory(
    device: jax.Device, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[jax.Array, np.ndarray]:
    """New memory, as an array that XLA takes for the device's own and as one for the CPU.

    It is freed with the last NumPy view of it. The JAX array must be out of use by then.

    Raises:
        OSError: There is no CUDA driver, or JAX takes the memory for another device's.
        MemoryError: The driver refuses.
    """
    memory = _Allocation(device.local_hardware_id, shape, dtype)
    on_gpu: Any = SimpleNamespace(__cuda_array_interface__=memory.__array_interface__)
    array = jnp.asarray(on_gpu, copy=False)
    if array.devices() != {device}:
        raise OSError(f"Host memory for {device} was mapped to {array.devices()}.")
    return jax.device_put(array, device), np.asarray(memory)


@functools.cache
def can_copy() -> bool:
    """Whether the driver takes a list of copies in one call, as it does from CUDA 12.8 on."""
    return hasattr(ctypes.CDLL("libcuda.so.1"), "cuMemcpyBatchAsync")


def copy(device: jax.Device, targets: np.ndarray, sources: np.ndarray, sizes: np.ndarray) -> None:
    """Copy between addresses on the card's copy engines, beside JAX's work, and wait for that."""
    lists, bounds = _cut(targets, sources, sizes)
    addresses = [each.ctypes.data for each in lists]
    first, failed = ctypes.byref(ctypes.c_size_t(0)), ctypes.byref(ctypes.c_size_t())
    rest = _COPY_ATTRIBUTES, first, ctypes.c_size_t(1), failed
    with _context(device.local_hardware_id).entered() as call:
        for start, end in itertools.pairwise(bounds):
            own = (ctypes.c_void_p(address + 8 * start) for address in addresses)
            try:
                call("cuMemcpyBatchAsync", *own, ctypes.c_size_t(end - start), *rest, _OWN_STREAM)
            finally:
                call("cuStreamSynchronize", _OWN_STREAM)


def _cut(
    targets: np.ndarray, sources: np.ndarray, sizes: np.ndarray
) -> tuple[list[np.ndarray], list[int]]:
    """The same lists, cut at every `_BURST_BYTES` of the total, and the bounds of those bursts."""
    starts, total = np.cumsum(sizes) - sizes, int(sizes.sum())
    bursts = np.arange(0, total, _BURST_BYTES)
    cuts = np.union1d(starts, bursts)
    whole = starts.searchsorted(cuts, "right") - 1
    offsets = cuts - starts[whole]
    lists = targets[whole] + offsets, sources[whole] + offsets, np.diff(cuts, append=total)
    bounds = [*cuts.searchsorted(bursts).tolist(), len(cuts)]
    return [each.astype(np.uint64) for each in lists], bounds


_context = functools.cache(Context)


class _Allocation:
    def __init__(self, ordinal: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._pointer = ctypes.c_void_p()
        self._context = _context(ordinal)
        size = ctypes.c_size_t(math.prod(shape) * dtype.itemsize)
        self._context.call(
            "cuMemHostAlloc", ctypes.byref(self._pointer), size, _PORTABLE_AND_MAPPED
        )
        self.__array_interface__ = {
            "shape": shape,
            "typestr": dtype.str,
            "data": (self._pointer.value, False),
            "strides": None,
            "version": 3,
        }

    def __del__(self) -> None:
        if self._pointer and not sys.is_finalizing():
            self._context.call("cuMemFreeHost", self._pointer)
