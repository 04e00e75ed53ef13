"""Host pages in `pinned_host` arrays, for TPUs and for GPUs without CUDA."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, make_single_device_sharding

from kvjax.tiers.host_pages import Access, Block, HostPages, Piece, on_device

_UNROLL = 8
_take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
_place = functools.partial(
    jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False
)


def pinned_memory(device: jax.Device) -> NamedSharding:
    # Only a NamedSharding carries the memory space into an array's type.
    return NamedSharding(Mesh([device], ("device",)), PartitionSpec(), memory_kind="pinned_host")


class PinnedPages(HostPages):
    """Arrays that compiled code updates in place, a page at a time.

    No view of them is ever taken: one would stop the next donation, or outlive it. So threads work
    on copies.
    """

    def __init__(self, device: jax.Device, num_pages: int, pieces: Sequence[Piece]) -> None:
        self._device, self._pieces, self.memory = device, pieces, pinned_memory(device)
        self._put, self._get = pinned_copies(device)
        self._pools = [jax.device_put(piece.zeros(num_pages), self.memory) for piece in pieces]
        self._per_thread = threading.local()

    def put(self, pages: np.ndarray, blocks: Sequence[Block]) -> None:
        for i, block in enumerate(blocks):
            self._pools[i] = self._put(self._pools[i], pages, on_device(block, self._device))

    def get(self, pages: np.ndarray) -> Sequence[Block]:
        return [self._get(pool, pages) for pool in self._pools]

    def access(self, pages: np.ndarray, *, to_fill: bool) -> Access:
        if to_fill:
            return _Staging(self, pages)
        return _Snapshot(jax.device_put(self.get(pages), self.memory))

    def scratch(self, num_pages: int) -> list[np.ndarray]:
        """This thread's own blocks: faulting in new memory takes longer than reading into it."""
        spares = vars(self._per_thread).setdefault("blocks", {})
        if num_pages not in spares:
            spares[num_pages] = [piece.zeros(num_pages) for piece in self._pieces]
        return spares[num_pages]


class _Snapshot(Access):
    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks

    def wait(self) -> None:
        self._blocks = [np.asarray(block) for block in self._blocks]

    def page(self, i: int) -> list[np.ndarray]:
        return [np.asarray(block)[i] for block in self._blocks]


class _Staging(_Snapshot):
    def __init__(self, pool: PinnedPages, pages: np.ndarray) -> None:
        super().__init__(())
        self._pool, self._pages = pool, pages

    def wait(self) -> None:
        self._blocks = self._pool.scratch(len(self._pages))

    def stage(self) -> None:
        staged = jax.device_put(self._blocks, self._pool.memory, may_alias=False)
        self._blocks = jax.block_until_ready(staged)

    def land(self) -> None:
        self._pool.put(self._pages, self._blocks)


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
