"""The arrays of a pool. The same object gives the planned bytes and the allocation."""

import dataclasses
import math

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and the fp8 types)
import numpy as np

from kvjax.planning.layers import Format


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One array of a pool, `[num_layers * num_pages, *page_shape]` on each device."""

    name: str
    page_shape: tuple[int, ...]
    dtype: str
    """The NumPy name of the stored type: on CPU, bf16 and fp8 are kept as unsigned integers."""
    shard_axis: int | None = None
    """The axis of `page_shape` along which tensor-parallel devices differ."""

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * np.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class PoolLayout:
    """Layers of one format in shared arrays: page `p` of layer `i` is row `i * num_pages + p`."""

    name: str
    format: Format
    """As one device holds it, after any tensor-parallel split."""
    kv_dtype: str
    platform: str
    num_layers: int
    num_pages: int
    """The reserved page 0 included."""
    page_size: int
    """Tokens in a page; 1 for recurrent state, where a page is one sequence's state."""
    buffers: tuple[Buffer, ...]

    def shape(self, buffer: Buffer) -> tuple[int, ...]:
        return (self.num_layers * self.num_pages, *buffer.page_shape)

    @property
    def page_bytes(self) -> int:
        """Bytes of one page over all layers."""
        return self.num_layers * sum(buffer.page_bytes for buffer in self.buffers)

    @property
    def total_bytes(self) -> int:
        return self.num_pages * self.page_bytes
