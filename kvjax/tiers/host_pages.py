"""Host memory for the pages of one device array, page-major: `[num_pages, *block_shape]`."""

import abc
import contextlib
import functools
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from kvjax.tiers.cuda_memory import MappedMemory

Block = jax.Array | np.ndarray
"""Some pages of one array, over all of its layers: `[pages, layers, *page_shape]`."""

Shape = tuple[int, ...]

_UNROLL = 8
_take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
_place = functools.partial(
    jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False
)


class HostPages(abc.ABC):
    """Copies take effect in the order of the calls, and none waits for an accelerator."""

    @abc.abstractmethod
    def put(self, pages: np.ndarray, block: Block) -> None:
        """Store `block[i]` as page `pages[i]`. Page 0 is padding."""

    @abc.abstractmethod
    def get(self, pages: np.ndarray) -> Block:
        """A copy of `pages`, for the device."""

    def snapshot(self, pages: np.ndarray) -> Block:
        """A copy of `pages` in host memory, which any thread may read."""
        return self.get(pages)

    def stage(self, block: np.ndarray) -> Block:
        """Make `block` quick to `put`. Any thread may call this."""
        return block


def allocate_host_pages(
    device: jax.Device, num_pages: int, block_shape: Shape, dtype: np.dtype
) -> HostPages:
    if device.platform == "cpu":
        return PlainPages(num_pages, block_shape, dtype)
    if "cuda" in device.client.platform_version.lower():
        with contextlib.suppress(OSError):
            return MappedPages(device, num_pages, block_shape, dtype)
    return PinnedPages(device, num_pages, block_shape, dtype)


def pinned_memory(device: jax.Device) -> NamedSharding:
    # Only a NamedSharding carries the memory space into an array's type.
    return NamedSharding(Mesh([device], ("device",)), PartitionSpec(), memory_kind="pinned_host")


class PlainPages(HostPages):
    """Ordinary memory, for a cache that is itself in RAM."""

    def __init__(self, num_pages: int, block_shape: Shape, dtype: np.dtype) -> None:
        self._pool = np.zeros((num_pages, *block_shape), dtype)

    def put(self, pages: np.ndarray, block: Block) -> None:
        self._pool[pages] = np.asarray(block)

    def get(self, pages: np.ndarray) -> Block:
        return self._pool[pages]


class _DonatedPages(HostPages):
    """An array that compiled code updates in place.

    No view of it is ever taken: one would stop the next donation, or outlive it.
    """

    _pool: jax.Array

    def __init__(self, device: jax.Device) -> None:
        self._device, self._host = make_single_device_sharding(device), pinned_memory(device)

    def snapshot(self, pages: np.ndarray) -> Block:
        return jax.device_put(self.get(pages), self._host)

    def stage(self, block: np.ndarray) -> Block:
        return jax.block_until_ready(jax.device_put(block, self._host))


class PinnedPages(_DonatedPages):
    """A `pinned_host` array, copied a page at a time."""

    def __init__(
        self, device: jax.Device, num_pages: int, block_shape: Shape, dtype: np.dtype
    ) -> None:
        super().__init__(device)
        self._put, self._get = pinned_copies(device)
        self._pool = jax.device_put(np.zeros((num_pages, *block_shape), dtype), self._host)

    def put(self, pages: np.ndarray, block: Block) -> None:
        self._pool = self._put(self._pool, pages, jax.device_put(block, self._device))

    def get(self, pages: np.ndarray) -> Block:
        return self._get(self._pool, pages)


@functools.cache
def pinned_copies(device: jax.Device) -> tuple[Any, Any]:
    return (
        jax.jit(_put_slices, donate_argnums=0, out_shardings=pinned_memory(device)),
        jax.jit(_get_slices, out_shardings=make_single_device_sharding(device)),
    )


# XLA moves slices between memories, but would run a gather or scatter of host memory on the CPU.
@jax.named_scope("kvjax.offload")
def _put_slices(pool: jax.Array, pages: jax.Array, block: jax.Array) -> jax.Array:
    def put_page(i: jax.Array, pool: jax.Array) -> jax.Array:
        page = jax.device_put(_take(block, i), jax.memory.Space.Host)
        return _place(pool, page, _take(pages, i)[0])

    return jax.lax.fori_loop(0, len(pages), put_page, pool, unroll=_UNROLL)


@jax.named_scope("kvjax.load_back")
def _get_slices(pool: jax.Array, pages: jax.Array) -> jax.Array:
    def get_page(i: jax.Array, block: jax.Array) -> jax.Array:
        page = jax.device_put(_take(pool, _take(pages, i)[0]), jax.memory.Space.Device)
        return _place(block, page, i)

    block = jnp.zeros((len(pages), *pool.shape[1:]), pool.dtype)
    return jax.lax.fori_loop(0, len(pages), get_page, block, unroll=_UNROLL)


class MappedPages(_DonatedPages):
    """Pinned memory that XLA takes for the GPU's own, so that one kernel moves a whole batch.

    That loads a third faster than slices of a `pinned_host` array. It also takes the RAM that was
    asked for, where XLA's pinned allocator rounds up to a power of two.
    """

    _memory: MappedMemory | None = None

    def __init__(
        self, device: jax.Device, num_pages: int, block_shape: Shape, dtype: np.dtype
    ) -> None:
        super().__init__(device)
        self._block_shape, self._dtype = block_shape, dtype
        # Wide words make for wide stores, which PCIe carries better.
        size = math.prod(block_shape) * dtype.itemsize
        word = np.dtype(f"uint{8 * math.gcd(size, 4)}")
        memory = MappedMemory(device.local_hardware_id, (num_pages, size // word.itemsize), word)
        array = jnp.asarray(memory, copy=False)
        if array.devices() != {device}:
            memory.free()
            raise OSError(f"Host memory for {device} was mapped to {array.devices()}.")
        self._pool, self._memory = jax.device_put(array, device), memory

    def put(self, pages: np.ndarray, block: Block) -> None:
        self._pool = _put_words(self._pool, pages, jax.device_put(block, self._device))

    def get(self, pages: np.ndarray) -> Block:
        return _get_words(self._pool, pages, self._block_shape, self._dtype)

    def __del__(self) -> None:
        if self._memory is not None and not sys.is_finalizing():
            # A donation waits for all that reads the pool.
            with jax.ensure_compile_time_eval():
                _touch(self._pool).block_until_ready().delete()
            self._memory.free()


_touch = jax.jit(lambda pool: pool.at[0, 0].set(0), donate_argnums=0)


@functools.partial(jax.jit, donate_argnums=0)
@jax.named_scope("kvjax.offload")
def _put_words(pool: jax.Array, pages: jax.Array, block: jax.Array) -> jax.Array:
    words = block.reshape(len(pages), -1).view(f"uint{8 * block.dtype.itemsize}").view(pool.dtype)
    rows = jnp.where(pages > 0, pages, len(pool) + jnp.arange(len(pages)))
    return pool.at[rows].set(jax.lax.optimization_barrier(words), mode="drop", unique_indices=True)


@functools.partial(jax.jit, static_argnums=(2, 3))
@jax.named_scope("kvjax.load_back")
def _get_words(pool: jax.Array, pages: jax.Array, block_shape: Shape, dtype: np.dtype) -> jax.Array:
    # Without the barrier, XLA would read each word over PCIe once for each of its parts.
    words = jax.lax.optimization_barrier(pool.at[pages].get(mode="promise_in_bounds"))
    return words.view(f"uint{8 * dtype.itemsize}").view(dtype).reshape(len(pages), *block_shape)
