"""Calls into NVIDIA's driver, for what JAX does not offer."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any


class Context:
    """A card's primary context, which JAX and torch use too.

    Raises:
        OSError: There is no CUDA driver.
        MemoryError: The driver refuses a call, here or in a method.
    """

    def __init__(self, ordinal: int) -> None:
        self._handle, device = ctypes.c_void_p(), ctypes.c_int()
        _call("cuDeviceGet", ctypes.byref(device), ordinal)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._handle), device)

    def call(self, name: str, *arguments: Any) -> None:
        with self.entered() as call:
            call(name, *arguments)

    @contextlib.contextmanager
    def entered(self) -> Iterator[Callable[..., None]]:
        """Gives a cheaper `call`, for several in a row."""
        _call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield _call
        finally:
            _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def free_bytes(self) -> int:
        """The card's memory that no framework or program holds."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise MemoryError(f"{name} failed with CUDA error {status}.")
