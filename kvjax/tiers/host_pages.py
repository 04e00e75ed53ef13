"""Host memory for the pages that one device has of an arena, page-major."""

import abc
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import make_single_device_sharding

Block = jax.Array | np.ndarray
"""Some pages of one buffer, over all of its layers: `[pages, layers, *page_shape]`."""

MAX_COPY_PAGES = 2048


class Piece(NamedTuple):
    """One page of a block."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def zeros(self, num_pages: int) -> np.ndarray:
        return np.zeros((num_pages, *self.shape), self.dtype)


class Access(abc.ABC):
    """Some host pages, for a background thread to read or to fill."""

    @abc.abstractmethod
    def wait(self) -> None:
        """On the thread, first: wait for the copies that were dispatched before."""

    @abc.abstractmethod
    def page(self, i: int) -> list[np.ndarray]:
        """An array for each piece. It may be the pool's own memory."""

    def stage(self) -> None:  # noqa: B027  (pages that are filled in place need nothing)
        """On the thread, once the pages are filled."""

    def land(self) -> None:  # noqa: B027
        """On the pool's thread, after `stage`: see that later copies find what was filled in."""


class HostPages(abc.ABC):
    """Takes and gives a block for each piece of its pages. Page 0 is padding.

    Copies take effect in the order of the calls, and none waits for an accelerator.
    """

    @abc.abstractmethod
    def put(self, pages: np.ndarray, blocks: Sequence[Block]) -> None:
        """Store row `i` of the blocks as page `pages[i]`."""

    @abc.abstractmethod
    def get(self, pages: np.ndarray) -> Sequence[Block]:
        """A copy of `pages`, for the device."""

    @abc.abstractmethod
    def access(self, pages: np.ndarray, *, to_fill: bool) -> Access:
        """Nothing else may write to `pages` while the result is in use."""


def on_device(block: Block, device: jax.Device) -> jax.Array:
    """`device_put`, which is slow even when it has nothing to do."""
    if isinstance(block, jax.Array) and block.committed:
        sharding = block.sharding
        if sharding.device_set == {device} and sharding.memory_kind == "device":
            return block
    return jax.device_put(block, make_single_device_sharding(device))


class InPlace(Access):
    """Rows of arrays that the CPU addresses. Copies are over once `last_copy` is ready."""

    def __init__(
        self, pools: Sequence[np.ndarray], rows: np.ndarray, last_copy: jax.Array | None = None
    ) -> None:
        self._pools, self._rows, self._last_copy = pools, rows, last_copy

    def wait(self) -> None:
        if self._last_copy is not None:
            self._last_copy.block_until_ready()

    def page(self, i: int) -> list[np.ndarray]:
        return [pool[self._rows[i]] for pool in self._pools]


class PlainPages(HostPages):
    """Ordinary memory, for a cache that is itself in RAM."""

    def __init__(self, num_pages: int, pieces: Sequence[Piece]) -> None:
        self._pools = [piece.zeros(num_pages) for piece in pieces]

    def put(self, pages: np.ndarray, blocks: Sequence[Block]) -> None:
        for pool, block in zip(self._pools, blocks, strict=True):
            pool[pages] = np.asarray(block)

    def get(self, pages: np.ndarray) -> Sequence[Block]:
        return [pool[pages] for pool in self._pools]

    def access(self, pages: np.ndarray, *, to_fill: bool) -> Access:
        return InPlace(self._pools, pages)
