"""Page-locked host memory that an NVIDIA GPU addresses as it does its own."""

import ctypes
import math
import sys
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kvjax.pools.cuda_driver import Context

_PORTABLE_AND_MAPPED = 3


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


class _Allocation:
    def __init__(self, ordinal: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._pointer = ctypes.c_void_p()
        self._context = Context(ordinal)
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
