"""Host pages that both an NVIDIA GPU and the CPU address directly."""

import collections
import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kvjax.errors import StorageError
from kvjax.pallas.rows import Rows
from kvjax.tiers import cuda_memory
from kvjax.tiers.cuda_memory import map_memory
from kvjax.tiers.device_pages import gather_pages, scatter_pages
from kvjax.tiers.host_pages import (
    MAX_COPY_PAGES,
    Access,
    Block,
    HostPages,
    InPlace,
    Piece,
    on_device,
)

_RING_SLOTS = 64
"""More copies than JAX keeps in flight, so that a slot is free when its turn comes."""

# A finalizer cannot wait for copies: with JAX 0.10, using an array there may crash the process.
_unused: list[tuple[Iterable[tuple[int, jax.Array]], object]] = []


class MappedPages(HostPages):
    """Pinned memory that XLA takes for the GPU's own, so that one kernel moves a whole batch.

    A copy's page numbers wait in a ring of the same memory, since uploading them would take longer
    than the call. Each copy returns the next one's place in the ring, which also marks its end.
    The memory outlives this object until `free_unused_pages` is called.
    """

    def __init__(self, device: jax.Device, num_pages: int, pieces: Sequence[Piece]) -> None:
        self._turns: collections.deque[tuple[int, jax.Array]]
        """The slot that follows each of the last copies, as the host and the device know it."""
        self._turns = collections.deque(maxlen=_RING_SLOTS)
        self._turns.append((0, jax.device_put(np.int32(0), device)))
        self._device, self._pieces = device, tuple(pieces)
        self._ring, self._slots = map_memory(
            device, (_RING_SLOTS, 2, MAX_COPY_PAGES), np.dtype(np.int32)
        )
        self._pools, self._views = [], []
        for shape, dtype in pieces:
            rows = (num_pages, shape[0], math.prod(shape[1:]))
            pool, view = map_memory(device, rows, np.dtype(f"uint{8 * dtype.itemsize}"))
            self._pools.append(pool)
            self._views.append(view.view(dtype).reshape(num_pages, *shape))
        weakref.finalize(self, _unused.append, (self._turns, (self._slots, self._views)))

    def offload(self, buffers: list[jax.Array], pages: np.ndarray, host_pages: np.ndarray) -> None:
        """Copy straight out of a device buffer `[layers * num_pages, ...]` for each piece."""
        self._pools = self._run(_offload, self._pools, buffers, pages, host_pages)

    def load(
        self, buffers: list[jax.Array], pages: np.ndarray, host_pages: np.ndarray
    ) -> list[jax.Array]:
        """The reverse of `offload`. `buffers` are donated."""
        return self._run(_load, buffers, self._pools, pages, host_pages)

    def put(self, pages: np.ndarray, blocks: Sequence[Block]) -> None:
        placed = [on_device(block, self._device) for block in blocks]
        self._pools = self._run(_put, self._pools, placed, pages, pages)

    def get(self, pages: np.ndarray) -> Sequence[Block]:
        return self._run(_get, self._pieces, self._pools, pages, pages)

    def access(self, pages: np.ndarray, *, to_fill: bool) -> Access:
        self.check_in_place()
        return InPlace(self._views, pages, self._turns[-1][1])

    def empty(self, size: int) -> Sequence[Block]:
        """New blocks for `transfer` to fill."""
        return _empty(self._pieces, size, self._ring)

    def transfer(self, pages: np.ndarray, blocks: Sequence[Block], *, to_host: bool) -> None:
        """On any thread: copy between `pages` and the blocks' first rows, and wait for that.

        It waits for the blocks, and so for the copies that were dispatched before them.
        """
        rows = np.flatnonzero(np.diff(pages, prepend=-2) != 1)  # Where each run of pages starts.
        counts, firsts = np.diff(rows, append=len(pages)), pages[rows].astype(np.int64)
        on_host, in_block, sizes = [], [], []
        for view, block, piece in zip(self._views, blocks, self._pieces, strict=True):
            assert isinstance(block, jax.Array)
            address = block.block_until_ready().unsafe_buffer_pointer()
            on_host.append(view.ctypes.data + firsts * piece.num_bytes)
            in_block.append(address + rows * piece.num_bytes)
            sizes.append(counts * piece.num_bytes)
        if len(pages):
            ends = (on_host, in_block) if to_host else (in_block, on_host)
            cuda_memory.copy(self._device, *map(np.concatenate, (*ends, sizes)))

    def check_in_place(self) -> None:
        """Raise unless XLA's copies and those that go by address use the same memory."""
        for pool, view in zip(self._pools, self._views, strict=True):
            if pool.unsafe_buffer_pointer() != view.ctypes.data:
                raise StorageError(
                    "JAX has moved the host tier instead of updating it in place, as it does "
                    "under jax.disable_jit. Make new Tiers."
                )

    def _run(
        self, copy: Callable[..., Any], to: Any, source: Any, pages: np.ndarray, host: np.ndarray
    ) -> list[jax.Array]:
        if len(self._turns) == _RING_SLOTS:
            self._turns[0][1].block_until_ready()
        slot, turn = self._turns[-1]
        self._slots[slot, :, : len(pages)] = pages, host
        result, turn = copy(to, source, self._ring, turn, len(pages))
        self._turns.append(((slot + 1) % _RING_SLOTS, turn))
        return result


def free_unused_pages() -> None:
    """Free the memory of the `MappedPages` that are gone, once their copies have ended."""
    with contextlib.suppress(IndexError):
        while True:
            turns, _memory = _unused.pop()
            for _, turn in turns:
                with contextlib.suppress(RuntimeError):
                    turn.block_until_ready()


@functools.partial(jax.jit, static_argnums=(0, 1), keep_unused=True)
def _empty(pieces: tuple[Piece, ...], size: int, beside: jax.Array) -> list[jax.Array]:
    return [jnp.empty((size, *shape), dtype) for shape, dtype in pieces]


def _take_turn(ring: jax.Array, turn: jax.Array, size: int) -> tuple[jax.Array, ...]:
    """The device pages, the host pages, and the next turn."""
    # Without the barrier, every thread of the copy would read its page numbers over PCIe.
    pages, host_pages = jax.lax.optimization_barrier(ring[turn, :, :size])
    return pages, host_pages, (turn + 1) % len(ring)


def _store(pools: list[jax.Array], pages: jax.Array, blocks: list[jax.Array]) -> list[jax.Array]:
    index = (jnp.where(pages > 0, pages, -1),)
    return [
        Rows().put(pool, index, block.view(pool.dtype).reshape(len(pages), *pool.shape[1:]))
        for pool, block in zip(pools, blocks, strict=True)
    ]


def _fetch(pools: list[jax.Array], pages: jax.Array, pieces: Sequence[Piece]) -> list[jax.Array]:
    return [
        Rows().take(pool, (pages,)).view(dtype).reshape(len(pages), *shape)
        for pool, (shape, dtype) in zip(pools, pieces, strict=True)
    ]


# In one call, XLA fuses the read into the write: it makes no block, and skips padding.
@functools.partial(jax.jit, static_argnums=4, donate_argnums=0)
@jax.named_scope("kvjax.offload")
def _offload(
    pools: list[jax.Array], buffers: list[jax.Array], ring: jax.Array, turn: jax.Array, size: int
) -> tuple[list[jax.Array], jax.Array]:
    pages, host_pages, turn = _take_turn(ring, turn, size)
    blocks = gather_pages(buffers, pages, len(buffers[0]) // pools[0].shape[1])
    return _store(pools, host_pages, blocks), turn


@functools.partial(jax.jit, static_argnums=4, donate_argnums=0)
@jax.named_scope("kvjax.load_back")
def _load(
    buffers: list[jax.Array], pools: list[jax.Array], ring: jax.Array, turn: jax.Array, size: int
) -> tuple[list[jax.Array], jax.Array]:
    pages, host_pages, turn = _take_turn(ring, turn, size)
    pieces = [
        Piece((pool.shape[1], *buffer.shape[1:]), buffer.dtype)
        for pool, buffer in zip(pools, buffers, strict=True)
    ]
    blocks = _fetch(pools, host_pages, pieces)
    return scatter_pages(buffers, pages, blocks, len(buffers[0]) // pools[0].shape[1]), turn


@functools.partial(jax.jit, static_argnums=4, donate_argnums=0)
@jax.named_scope("kvjax.offload")
def _put(
    pools: list[jax.Array], blocks: list[jax.Array], ring: jax.Array, turn: jax.Array, size: int
) -> tuple[list[jax.Array], jax.Array]:
    _, pages, turn = _take_turn(ring, turn, size)
    return _store(pools, pages, blocks), turn


@functools.partial(jax.jit, static_argnums=(0, 4))
@jax.named_scope("kvjax.load_back")
def _get(
    pieces: tuple[Piece, ...], pools: list[jax.Array], ring: jax.Array, turn: jax.Array, size: int
) -> tuple[list[jax.Array], jax.Array]:
    _, pages, turn = _take_turn(ring, turn, size)
    return _fetch(pools, pages, pieces), turn
