"""Orders a stream of torch's and JAX's stream by events, without making the host wait."""

import functools
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental.buffer_callback import buffer_callback

_DLPACK_DEFAULT_STREAM = 1
"""DLPack's name for the stream that CUDA calls 0."""


class StreamOrder:
    """For one thread at a time. On a CPU, torch has no stream and the host waits for results."""

    def __init__(self, device: jax.Device) -> None:
        self._is_gpu = device.platform == "gpu"
        if self._is_gpu:
            self._jax_stream, self._event = _computation_stream(device), torch.cuda.Event()

    def torch_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self._jax_stream.device_index) if self._is_gpu else None

    def hold_jax_behind(self, stream: torch.cuda.Stream | None) -> None:
        """What JAX is given from now on starts after what `stream` has been given so far.

        Importing a tensor through DLPack does so too, but takes the host many times longer.
        """
        if stream is not None:
            self._event.record(stream)
            self._event.wait(self._jax_stream)

    def copy_rows(self, array: Any, count: int, stream: torch.cuda.Stream | None) -> torch.Tensor:
        """The first rows of a result in torch's own memory. `stream` waits for JAX to make it."""
        name = None if stream is None else stream.cuda_stream or _DLPACK_DEFAULT_STREAM
        rows = torch.from_dlpack(array.__dlpack__(stream=name))
        copy = (rows if rows.shape[0] == count else rows[:count]).clone()
        self.hold_jax_behind(stream)  # JAX reuses the array's memory as soon as it is dropped.
        return copy


@functools.cache
def _computation_stream(device: jax.Device) -> torch.cuda.ExternalStream:
    """JAX runs all of a device's programs on one stream, which it shows only to callbacks."""
    seen = []

    def note(context: Any, *_: Any) -> None:
        seen.append(context.stream)

    one = jax.device_put(np.zeros(1, np.int32), device)
    call = buffer_callback(note, jax.ShapeDtypeStruct(one.shape, one.dtype), has_side_effect=True)
    jax.block_until_ready(jax.jit(call)(one))
    return torch.cuda.ExternalStream(seen[0], torch.device("cuda", device.local_hardware_id))
