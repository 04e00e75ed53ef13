"""Host memory for the pages of one device array, page-major: `[num_pages, *block_shape]`."""

import functools
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

Block = jax.Array | np.ndarray
"""Some pages of one array, over all of its layers: `[pages, layers, *page_shape]`."""

_UNROLL = 8
_take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
_place = functools.partial(
    jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False
)


class HostPages(Protocol):
    """Copies take effect in the order of the calls, and none waits for the device."""

    def put(self, pages: np.ndarray, block: Block) -> None:
        """Store `block[i]` as page `pages[i]`."""

    def get(self, pages: np.ndarray) -> Block:
        """A copy of `pages`, for the device."""

    def snapshot(self, pages: np.ndarray) -> Block:
        """A copy of `pages` in host memory, which any thread may read."""

    def stage(self, block: np.ndarray) -> Block:
        """Make `block` quick to `put`. Any thread may call this."""


def allocate_host_pages(
    device: jax.Device, num_pages: int, block_shape: tuple[int, ...], dtype: np.dtype
) -> HostPages:
    if device.platform == "cpu":
        return PlainPages(num_pages, block_shape, dtype)
    return PinnedPages(device, num_pages, block_shape, dtype)


class PlainPages:
    """Ordinary memory, for a cache that is itself in RAM."""

    def __init__(self, num_pages: int, block_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._pool = np.zeros((num_pages, *block_shape), dtype)

    def put(self, pages: np.ndarray, block: Block) -> None:
        self._pool[pages] = np.asarray(block)

    def get(self, pages: np.ndarray) -> Block:
        return self._pool[pages]

    snapshot = get

    def stage(self, block: np.ndarray) -> Block:
        return block


class PinnedPages:
    """A `pinned_host` array that compiled code updates in place.

    No view of it is ever taken: one would stop the next donation, or outlive it.
    """

    def __init__(
        self, device: jax.Device, num_pages: int, block_shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self._device = SingleDeviceSharding(device)
        self._host = pinned_memory(device)
        self._put, self._get, self._snapshot = pinned_copies(device)
        self._pool = jax.device_put(np.zeros((num_pages, *block_shape), dtype), self._host)

    def put(self, pages: np.ndarray, block: Block) -> None:
        self._pool = self._put(self._pool, pages, jax.device_put(block, self._device))

    def get(self, pages: np.ndarray) -> Block:
        return self._get(self._pool, pages)

    def snapshot(self, pages: np.ndarray) -> Block:
        return self._snapshot(self._pool, pages)

    def stage(self, block: np.ndarray) -> Block:
        return jax.block_until_ready(jax.device_put(block, self._host))


def pinned_memory(device: jax.Device) -> NamedSharding:
    # Only a NamedSharding carries the memory space into an array's type.
    return NamedSharding(Mesh([device], ("device",)), PartitionSpec(), memory_kind="pinned_host")


@functools.cache
def pinned_copies(device: jax.Device) -> tuple[jax.stages.Wrapped, ...]:
    """The jitted `put`, `get` and `snapshot` for the pinned memory of `device`."""
    host = pinned_memory(device)
    return (
        jax.jit(_put, donate_argnums=0, out_shardings=host),
        jax.jit(_get, out_shardings=SingleDeviceSharding(device)),
        jax.jit(_get, out_shardings=host),
    )


# XLA moves slices between memories, but would run a gather or scatter of host memory on the CPU.
@jax.named_scope("kvjax.offload")
def _put(pool: jax.Array, pages: jax.Array, block: jax.Array) -> jax.Array:
    def put_page(i: jax.Array, pool: jax.Array) -> jax.Array:
        page = jax.device_put(_take(block, i), jax.memory.Space.Host)
        return _place(pool, page, _take(pages, i)[0])

    return jax.lax.fori_loop(0, len(pages), put_page, pool, unroll=_UNROLL)


@jax.named_scope("kvjax.load_back")
def _get(pool: jax.Array, pages: jax.Array) -> jax.Array:
    def get_page(i: jax.Array, block: jax.Array) -> jax.Array:
        page = jax.device_put(_take(pool, _take(pages, i)[0]), jax.memory.Space.Device)
        return _place(block, page, i)

    block = jnp.zeros((len(pages), *pool.shape[1:]), pool.dtype)
    return jax.lax.fori_loop(0, len(pages), get_page, block, unroll=_UNROLL)
