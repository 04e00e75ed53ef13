"""Reading whole pages out of the device pools, and writing them back."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.manager import CacheManager
from kvjax.manager.order import Record
from kvjax.pallas.rows import Rows
from kvjax.planning.limits import check_int
from kvjax.planning.plans import Plan, check_state_arrays
from kvjax.pools import records
from kvjax.pools.cache import KVCache
from kvjax.pools.checks import check_alive, check_type, is_traced
from kvjax.pools.sharding import num_shards
from kvjax.tiers.host_pages import Block, on_device
from kvjax.tiers.striped_pages import gather_states, scatter_states

Local = dict[tuple[int, int], dict[jax.Device, jax.Array]]
"""By pool and buffer: the array that each of this process's devices holds."""


class Part(NamedTuple):
    """One device's share of one buffer. A page of an arena is a piece of each of its parts."""

    pool: int
    buffer: int
    shard: int
    """Its place among the tensor-parallel devices; 0 if they all hold the same."""
    device: jax.Device


class DevicePages(Protocol):
    """How the tiers reach the device half. Replace it when something else owns the buffers.

    A block is `[len(pages), num_layers, *page_shape]` in the buffer's stored dtype. `pages` is
    int32, and page 0 pads it: it may be read, and must not be written. Copies must take effect
    after the steps that were dispatched before them, and before later ones.

    A plan whose states span pages of KV is refused, unless the object has `reads_stripes = True`.
    For an arena with `stripes`, `pages` then has a row of KV's pages for each state.
    """

    def check(self, cache: Any) -> None:
        """Raise if `cache` cannot be used. A failure in the other methods counts as a miss."""

    def parts(self, arena: int) -> Sequence[Part]:
        """What this process holds of the arena, ordered by pool, buffer and shard."""

    def gather(self, cache: Any, arena: int, pages: np.ndarray) -> Sequence[Block]:
        """A new block for each part."""

    def scatter(self, cache: Any, arena: int, pages: np.ndarray, blocks: Sequence[Block]) -> Any:
        """Write a block to each part, and return the cache."""

    def scales(self, cache: Any) -> Sequence[np.ndarray]:
        """The fp8 scales of each pool that has them."""


class CachePages:
    """The pages of one data-parallel replica of a `KVCache`, device by device.

    No copy involves a second device, so ranks need not make them together.
    """

    def __init__(self, plan: Plan, cache: KVCache, replica: int = 0) -> None:
        self._plan = plan
        self.check(cache)
        if cache.placement is None and plan.tp > 1:
            raise InvalidArgumentError(
                f"This cache is one of {plan.tp} tensor shards, and does not say which. Create it "
                "with a mesh, or pass device_pages."
            )
        check_int("replica", replica, 0, num_shards(cache.placement)[0] - 1)
        self._devices = [at for at, i in records.replicas(cache.record).items() if i == replica]
        self._buffers = [
            tuple((p, b) for p in arena.pools for b in range(len(plan.pools[p].buffers)))
            for arena in plan.arenas
        ]
        self._arrays = [
            [(own.pool, b) for b in range(own.num_buffers)] if (own := arena.stripes) else buffers
            for arena, buffers in zip(plan.arenas, self._buffers, strict=True)
        ]
        """By arena: the arrays that hold those buffers, which for states may be KV's."""
        self._shards = {
            (p, b): self._locate(cache, p, b, replica)
            for buffers in self._buffers
            for p, b in buffers
        }
        # Where several devices hold the same shard, one is read and all are written.
        sources = {
            (p, b, shard): device
            for (p, b), shards in self._shards.items()
            for device, shard in shards.items()
        }
        self._parts = [
            [Part(*where, sources[where]) for where in sorted(sources) if where[:2] in buffers]
            for buffers in self._buffers
        ]

    def check(self, cache: KVCache) -> None:
        check_type("cache", cache, KVCache, "KVCache.create")
        if cache.plan is not self._plan and cache.plan != self._plan:
            raise InvalidArgumentError("The cache and the manager have different plans.")
        if any(is_traced(pool.buffers[0]) for pool in cache.pools if pool.buffers):
            raise InvalidArgumentError("Pages move between tiers outside jit.")
        check_alive("cache", cache)

    def parts(self, arena: int) -> Sequence[Part]:
        return self._parts[arena]

    def gather(self, cache: KVCache, arena: int, pages: np.ndarray) -> Sequence[Block]:
        parts, local = self._parts[arena], self.split(cache, arena)
        blocks: dict[Part, Block] = {}
        for device in dict.fromkeys(part.device for part in parts):
            own = [part for part in parts if part.device == device]
            tensors = tuple(part[:2] for part in own)
            if self._plan.arenas[arena].stripes:
                arrays = [by_device[device] for by_device in local.values()]
                found = gather_states(arrays, pages, self._plan, tensors)
            else:
                arrays = [local[tensor][device] for tensor in tensors]
                found = gather_pages(arrays, pages, self._num_pages(arena))
            blocks.update(zip(own, found, strict=True))
        return [blocks[part] for part in parts]

    def scatter(
        self, cache: KVCache, arena: int, pages: np.ndarray, blocks: Sequence[Block]
    ) -> KVCache:
        by_part = {part[:3]: block for part, block in zip(self._parts[arena], blocks, strict=True)}
        buffers, local = self._buffers[arena], self.split(cache, arena)
        # Whatever can run out of memory comes before the first donation.
        placed = {
            device: [on_device(by_part[*b, self._shards[b][device]], device) for b in buffers]
            for device in (self._shards[buffers[0]] if buffers else ())
        }
        for device, new in placed.items():
            arrays = [by_device[device] for by_device in local.values()]
            if self._plan.arenas[arena].stripes:
                arrays = scatter_states(arrays, pages, new, self._plan, buffers)
            else:
                arrays = scatter_pages(arrays, pages, new, self._num_pages(arena))
            for by_device, array in zip(local.values(), arrays, strict=True):
                by_device[device] = array
        return self.assemble(cache, local)

    def needs_staging(self, arena: int) -> bool:
        """Whether its pages are no rows of arrays, or a write must reach further devices."""
        num_shards = sum(len(self._shards[b]) for b in self._buffers[arena])
        return bool(self._plan.arenas[arena].stripes) or num_shards > len(self._parts[arena])

    def split(self, cache: KVCache, arena: int) -> Local:
        return {(p, b): _by_device(cache.pools[p].buffers[b]) for p, b in self._arrays[arena]}

    def assemble(self, cache: KVCache, local: Local) -> KVCache:
        """The reverse of `split`, after some of its arrays were replaced."""
        pools = list(cache.pools)
        for p in dict.fromkeys(p for p, _ in local):
            olds = enumerate(pools[p].buffers)
            joined = (_join(old, local[p, b]) if (p, b) in local else old for b, old in olds)
            pools[p] = dataclasses.replace(pools[p], buffers=tuple(joined))
        return dataclasses.replace(cache, pools=tuple(pools))

    def scales(self, cache: KVCache) -> Sequence[np.ndarray]:
        return list(map(np.asarray, _copies_of_scales(cache)))

    def snapshot(self, cache: KVCache) -> Callable[[], tuple[Record, Sequence[np.ndarray]]]:
        """Without waiting: a way to read the record and scales after the cache has been donated."""
        device, scales = self._devices[0], _copies_of_scales(cache)
        record = jnp.copy(_by_device(cache.record)[device])
        return lambda: (records.read(record, device), list(map(np.asarray, scales)))

    def record(self, cache: KVCache, wait: bool) -> Record | None:
        is_ready = wait or cache.record.is_ready()  # type: ignore[attr-defined]
        if not is_ready or not self._devices:
            return None
        return records.read(cache.record, self._devices[0])

    def with_record(self, cache: KVCache, record: Record) -> KVCache:
        changes = dict.fromkeys(self._devices, record)
        return dataclasses.replace(cache, record=records.replace(cache.record, changes))

    def _num_pages(self, arena: int) -> int:
        return self._plan.arenas[arena].num_pages

    def _locate(self, cache: KVCache, p: int, b: int, replica: int) -> dict[jax.Device, int]:
        """The shard that each of this process's devices holds of `replica`."""
        layout, stripes = self._plan.pools[p], self._plan.pool_stripes[p]
        if stripes:  # Its KV is split over all tensor-parallel devices.
            shards = self._locate(cache, stripes.pool, 0, replica)
            return dict.fromkeys(shards, 0) if layout.buffers[b].shard_axis is None else shards
        array = cache.pools[p].buffers[b]
        shape, axis = layout.shape(layout.buffers[b]), layout.buffers[b].shard_axis
        shards = {}
        for device, index in array.sharding.addressable_devices_indices_map(array.shape).items():
            assert index is not None
            place = [(span.start or 0) // size for span, size in zip(index, shape, strict=True)]
            shard = 0 if axis is None else place[axis + 1]
            if place[0] == replica:
                shards[device] = shard
        return shards


def reach_device(
    manager: CacheManager, cache: Any, replica: int, device_pages: DevicePages | None
) -> DevicePages:
    check_type("manager", manager, CacheManager, "kvjax.CacheManager")
    if device_pages is None:
        return CachePages(manager.plan, cache, replica)
    if not getattr(device_pages, "reads_stripes", False):
        check_state_arrays(manager.plan, "device_pages")
    return device_pages


def outside_any_mesh() -> AbstractContextManager[Any]:
    """Copies run on one device each, which JAX refuses under the caller's `jax.set_mesh`."""
    return nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)


def _copies_of_scales(cache: KVCache) -> list[jax.Array]:
    # A view of the array itself would make its next donation a copy.
    scales = (pool.scales for pool in cache.pools if pool.scales is not None)
    return [jnp.copy(array.addressable_data(0)) for array in scales]


def _is_whole(array: jax.Array) -> bool:
    return not isinstance(array.sharding, jax.sharding.NamedSharding)


def _by_device(array: jax.Array) -> dict[jax.Device, jax.Array]:
    if _is_whole(array):
        return dict.fromkeys(array.sharding.device_set, array)
    return {shard.device: shard.data for shard in array.addressable_shards}


def _join(like: jax.Array, by_device: dict[jax.Device, jax.Array]) -> jax.Array:
    arrays = list(by_device.values())
    if _is_whole(like):
        return arrays[0]
    return jax.make_array_from_single_device_arrays(like.shape, like.sharding, arrays)


def _rows(array: jax.Array, pages: jax.Array, num_pages: int) -> jax.Array:
    return pages[:, None] + jnp.arange(0, len(array), num_pages, dtype=jnp.int32)[None]


# One call for all of a device's buffers: a call takes about as long as moving 10 MB.
@functools.partial(jax.jit, static_argnums=2)
@jax.named_scope("kvjax.gather_pages")
def gather_pages(arrays: list[jax.Array], pages: jax.Array, num_pages: int) -> list[jax.Array]:
    return [Rows().take(array, (_rows(array, pages, num_pages),)) for array in arrays]


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
@jax.named_scope("kvjax.scatter_pages")
def scatter_pages(
    arrays: list[jax.Array], pages: jax.Array, blocks: list[jax.Array], num_pages: int
) -> list[jax.Array]:
    def write(array: jax.Array, block: jax.Array) -> jax.Array:
        rows = jnp.where(pages[:, None] == 0, -1, _rows(array, pages, num_pages)).ravel()
        return Rows().put(array, (rows,), jax.lax.collapse(block, 0, 2))

    return list(map(write, arrays, blocks))
