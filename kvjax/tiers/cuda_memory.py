"""Page-locked host memory that an NVIDIA GPU addresses as it does its own."""

import ctypes
import functools
import math
from typing import Any

import numpy as np

_PORTABLE_AND_MAPPED = 3


class MappedMemory:
    """`jnp.asarray` makes an array over it, which must be out of use before `free` is called.

    Raises:
        OSError: There is no CUDA driver.
        MemoryError: It refuses.
    """

    def __init__(self, ordinal: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._pointer, self._context, device = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_int()
        _call("cuDeviceGet", ctypes.byref(device), ordinal)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)
        size = ctypes.c_size_t(math.prod(shape) * dtype.itemsize)
        self._call("cuMemHostAlloc", ctypes.byref(self._pointer), size, _PORTABLE_AND_MAPPED)
        self.__cuda_array_interface__ = {
            "shape": shape,
            "typestr": dtype.str,
            "data": (self._pointer.value, False),
            "strides": None,
            "version": 2,
        }

    def free(self) -> None:
        self._call("cuMemFreeHost", self._pointer)

    def _call(self, name: str, *arguments: Any) -> None:
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            _call(name, *arguments)
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise MemoryError(f"{name} failed with CUDA error {status}.")
