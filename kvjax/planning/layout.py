"""The arrays of a pool. The same object gives the planned bytes and the allocation."""

import dataclasses
import math

import numpy as np

from kvjax.planning.dtypes import TPU_LANES, TPU_PLATFORMS
from kvjax.planning.layers import MLA, Format, RecurrentState


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One array of a pool, `[num_layers * num_pages, *page_shape]` on each device."""

    name: str
    page_shape: tuple[int, ...]
    dtype: str
    """The NumPy name of the stored type: on CPU, bf16 and fp8 are kept as unsigned integers."""
    shard_axis: int | None = None
    """The axis of `page_shape` along which tensor-parallel devices differ."""
    content_shape: tuple[int, ...] | None = None
    """On TPU, a page that does not consist of whole tiles is flattened and padded to `page_shape`.
    This is then its shape on other platforms."""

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
    num_groups: int = 1
    """How many groups share the pool. Each has `num_layers` layers and its own pages."""

    def shape(self, buffer: Buffer) -> tuple[int, ...]:
        return (self.num_layers * self.num_pages, *buffer.page_shape)

    @property
    def page_bytes(self) -> int:
        """Bytes of one page over all layers."""
        return self.num_layers * sum(buffer.page_bytes for buffer in self.buffers)

    @property
    def scale_shape(self) -> tuple[int, int] | None:
        """The float32 K and V scales of an fp8 pool, a row for each layer of each group.

        On TPU, unused rows follow up to a whole tile.
        """
        format = self.format
        if isinstance(format, RecurrentState) or not self.kv_dtype.startswith("fp8"):
            return None
        if isinstance(format, MLA) and format.index_head_dim and format.packed_rows:
            return None
        num_rows = self.num_groups * self.num_layers
        padding = -num_rows % TPU_LANES if self.platform in TPU_PLATFORMS else 0
        return (num_rows + padding, 2)

    @property
    def scale_bytes(self) -> int:
        return 4 * math.prod(self.scale_shape) if self.scale_shape else 0

    @property
    def total_bytes(self) -> int:
        return self.num_pages * self.page_bytes + self.scale_bytes
