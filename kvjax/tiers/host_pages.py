"""Host memory for the pages that one device has of an arena, page-major."""

import abc
import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from kvjax.tiers.cuda_memory import MappedMemory

Block = jax.Array | np.ndarray
"""Some pages of one buffer, over all of its layers: `[pages, layers, *page_shape]`."""

_UNROLL = 8
_take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
_place = functools.partial(
    jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False
)


class Piece(NamedTuple):
    """One page of a block."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def zeros(self, num_pages: int) -> np.ndarray:
        return np.zeros((num_pages, *self.shape), self.dtype)


class HostPages(abc.ABC):
    """Takes and gives a block for each piece of its pages.

    Copies take effect in the order of the calls, and none waits for an accelerator.
    """

    @abc.abstractmethod
    def put(self, pages: np.ndarray, blocks: Sequence[Block]) -> None:
        """Store row `i` of the blocks as page `pages[i]`. Page 0 is padding."""

    @abc.abstractmethod
    def get(self, pages: np.ndarray) -> Sequence[Block]:
        """A copy of `pages`, for the device."""

    @abc.abstractmethod
    def snapshot(self, pages: np.ndarray) -> Sequence[Block]:
        """A copy of `pages` in host memory, which any thread may read."""

    @abc.abstractmethod
    def stage(self, blocks: Sequence[np.ndarray]) -> Sequence[Block]:
        """A copy of `blocks` that is quick to `put`. Any thread may call this."""


def allocate_host_pages(device: jax.Device, num_pages: int, pieces: Sequence[Piece]) -> HostPages:
    if device.platform == "cpu":
        return PlainPages(num_pages, pieces)
    if "cuda" in device.client.platform_version.lower():
        with contextlib.suppress(OSError):
            return MappedPages(device, num_pages, pieces)
    return PinnedPages(device, num_pages, pieces)


def pinned_memory(device: jax.Device) -> NamedSharding:
    # Only a NamedSharding carries the memory space into an array's type.
    return NamedSharding(Mesh([device], ("device",)), PartitionSpec(), memory_kind="pinned_host")


def on_device(block: Block, device: jax.Device) -> jax.Array:
    """`device_put`, which is slow even when it has nothing to do."""
    if isinstance(block, jax.Array) and block.committed:
        sharding = block.sharding
        if sharding.device_set == {device} and sharding.memory_kind == "device":
            return block
    return jax.device_put(block, make_single_device_sharding(device))


class PlainPages(HostPages):
    """Ordinary memory, for a cache that is itself in RAM."""

    def __init__(self, num_pages: int, pieces: Sequence[Piece]) -> None:
        self._pools = [piece.zeros(num_pages) for piece in pieces]

    def put(self, pages: np.ndarray, blocks: Sequence[Block]) -> None:
        for pool, block in zip(self._pools, blocks, strict=True):
            pool[pages] = np.asarray(block)

    def get(self, pages: np.ndarray) -> Sequence[Block]:
        return [pool[pages] for pool in self._pools]

    snapshot = get

    def stage(self, blocks: Sequence[np.ndarray]) -> Sequence[Block]:
        return [block.copy() for block in blocks]


class _DonatedPages(HostPages):
    """Arrays that compiled code updates in place.

    No view of them is ever taken: one would stop the next donation, or outlive it.
    """

    def __init__(self, device: jax.Device) -> None:
        self._device, self._host = device, pinned_memory(device)

    def snapshot(self, pages: np.ndarray) -> Sequence[Block]:
        return jax.device_put(self.get(pages), self._host)

    def stage(self, blocks: Sequence[np.ndarray]) -> Sequence[Block]:
        return jax.block_until_ready(jax.device_put(list(blocks), self._host, may_alias=False))


class PinnedPages(_DonatedPages):
    """`pinned_host` arrays, copied a page at a time."""

    def __init__(self, device: jax.Device, num_pages: int, pieces: Sequence[Piece]) -> None:
        super().__init__(device)
        self._put, self._get = pinned_copies(device)
        self._pools = [jax.device_put(piece.zeros(num_pages), self._host) for piece in pieces]

    def put(self, pages: np.ndarray, blocks: Sequence[Block]) -> None:
        for i, block in enumerate(blocks):
            self._pools[i] = self._put(self._pools[i], pages, on_device(block, self._device))

    def get(self, pages: np.ndarray) -> Sequence[Block]:
        return [self._get(pool, pages) for pool in self._pools]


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

    def __init__(self, device: jax.Device, num_pages: int, pieces: Sequence[Piece]) -> None:
        super().__init__(device)
        self._pieces, sizes = tuple(pieces), [piece.num_bytes for piece in pieces]
        # Wide words make for wide stores, which PCIe carries better.
        word = np.dtype(f"uint{8 * math.gcd(4, *sizes)}")
        shape = (num_pages, sum(sizes) // word.itemsize)
        memory = MappedMemory(device.local_hardware_id, shape, word)
        array = jnp.asarray(memory, copy=False)
        if array.devices() != {device}:
            memory.free()
            raise OSError(f"Host memory for {device} was mapped to {array.devices()}.")
        self._pool, self._memory = jax.device_put(array, device), memory

    def put(self, pages: np.ndarray, blocks: Sequence[Block]) -> None:
        self._pool = _put_words(self._pool, pages, [on_device(b, self._device) for b in blocks])

    def get(self, pages: np.ndarray) -> Sequence[Block]:
        return _get_words(self._pool, pages, self._pieces)

    def __del__(self) -> None:
        if self._memory is not None and not sys.is_finalizing():
            # A donation waits for all that reads the pool.
            with jax.ensure_compile_time_eval():
                _touch(self._pool).block_until_ready().delete()
            self._memory.free()


_touch = jax.jit(lambda pool: pool.at[0, 0].set(0), donate_argnums=0)


def _as_integers(dtype: np.dtype) -> str:
    return f"uint{8 * dtype.itemsize}"


@functools.partial(jax.jit, donate_argnums=0)
@jax.named_scope("kvjax.offload")
def _put_words(pool: jax.Array, pages: jax.Array, blocks: list[jax.Array]) -> jax.Array:
    parts = [b.reshape(len(pages), -1).view(_as_integers(b.dtype)).view(pool.dtype) for b in blocks]
    words = jax.lax.optimization_barrier(jnp.concatenate(parts, axis=1))
    rows = jnp.where(pages > 0, pages, len(pool) + jnp.arange(len(pages)))
    return pool.at[rows].set(words, mode="drop", unique_indices=True)


@functools.partial(jax.jit, static_argnums=2)
@jax.named_scope("kvjax.load_back")
def _get_words(pool: jax.Array, pages: jax.Array, pieces: tuple[Piece, ...]) -> list[jax.Array]:
    # Without the barrier, XLA could read a word over PCIe once for each element in it.
    words = jax.lax.optimization_barrier(pool.at[pages].get(mode="promise_in_bounds"))
    ends = list(itertools.accumulate(piece.num_bytes // pool.dtype.itemsize for piece in pieces))
    return [
        part.view(_as_integers(dtype)).view(dtype).reshape(len(pages), *shape)
        for part, (shape, dtype) in zip(jnp.split(words, ends[:-1], axis=1), pieces, strict=True)
    ]


class SplitPages(HostPages):
    """Pieces that belong to several devices, each kept beside its own."""

    def __init__(
        self, devices: Sequence[jax.Device], num_pages: int, pieces: Sequence[Piece]
    ) -> None:
        members = {d: [i for i, other in enumerate(devices) if other == d] for d in devices}
        self._shares = [
            (allocate_host_pages(device, num_pages, [pieces[i] for i in own]), own)
            for device, own in members.items()
        ]

    def put(self, pages: np.ndarray, blocks: Sequence[Block]) -> None:
        for share, own in self._shares:
            share.put(pages, [blocks[i] for i in own])

    def get(self, pages: np.ndarray) -> Sequence[Block]:
        return self._join([share.get(pages) for share, _ in self._shares])

    def snapshot(self, pages: np.ndarray) -> Sequence[Block]:
        return self._join([share.snapshot(pages) for share, _ in self._shares])

    def stage(self, blocks: Sequence[np.ndarray]) -> Sequence[Block]:
        return self._join([share.stage([blocks[i] for i in own]) for share, own in self._shares])

    def _join(self, results: Sequence[Sequence[Block]]) -> list[Block]:
        places = (i for _, own in self._shares for i in own)
        blocks = dict(zip(places, itertools.chain(*results), strict=True))
        return [blocks[i] for i in range(len(blocks))]
