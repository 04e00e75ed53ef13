"""What every pool can do with its bytes, whatever they mean."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import Backend
from kvjax.pallas.backends import check_backend
from kvjax.pallas.checks import Shape, as_indices
from kvjax.pallas.pytrees import pytree
from kvjax.pallas.targets import target_platform
from kvjax.planning.formats import Format
from kvjax.planning.layout import Buffer, PoolLayout, pool_layout
from kvjax.planning.limits import check_int
from kvjax.pools import storage
from kvjax.pools.checks import STATIC, check_alive, check_distinct, is_traced
from kvjax.pools.sharding import WHOLE, Placement, Split, allocate


@dataclasses.dataclass(frozen=True)
class Kernels:
    """Which back end a pool's ops ask for."""

    backend: Backend | None = None
    interpret: bool = False

    def __post_init__(self) -> None:
        check_backend(self.backend)

    @property
    def options(self) -> dict[str, Any]:
        return {"backend": self.backend, "interpret": self.interpret}


class PoolOptions(TypedDict, total=False):
    """The keywords that every pool's `create` takes."""

    start_layer: int
    """The id of the first layer, for a pipeline stage. By default 0."""
    platform: str | None
    """Whose layout to use, such as "tpu-v6e" on a laptop. By default the device's."""
    device: jax.Device | None
    backend: Backend | None
    """Runs or raises. By default each op takes the fastest that suits it."""
    interpret: bool
    """Run a Pallas back end in its interpreter."""


class BufferInfos(NamedTuple):
    """One entry per buffer and layer: all of the first buffer's layers, then the next buffer's."""

    addresses: list[int]
    lengths: list[int]
    page_bytes: list[int]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pool:
    """Pages of one format for several layers.

    A method that changes a pool returns a new one. That is in place under `jit` with the pool
    donated, and a copy otherwise. Negative slots and pages are padding. Ids on the host are
    checked; a traced id that is out of range is treated as padding.
    """

    buffers: tuple[Array, ...]
    """`[num_layers * num_pages, *page_shape]`, in the order of `layout.buffers`. A cache's pool
    of states has none if those lie in pages of KV."""
    scales: Array | None
    """float32 `[num_layers, 2]` for fp8: what each layer's keys and values are divided by."""
    layout: PoolLayout = dataclasses.field(metadata=STATIC)
    start_layer: int = dataclasses.field(default=0, metadata=STATIC)
    kernels: Kernels = dataclasses.field(default=Kernels(), metadata=STATIC)

    @property
    def page_size(self) -> int:
        return self.layout.page_size

    @property
    def size(self) -> int:
        """Usable slots. They follow the reserved page 0."""
        return (self.layout.num_pages - 1) * self.page_size

    @property
    def layer_num(self) -> int:
        return self.layout.num_layers

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(size={self.size}, page_size={self.page_size}, "
            f"layer_num={self.layer_num}, dtype={self.layout.kv_dtype!r}, {self.layout.format})"
        )

    def with_buffers(self, buffers: Sequence[Array]) -> Self:
        """This pool over other arrays of the same shapes and types."""
        old, new = ([(b.shape, str(b.dtype)) for b in each] for each in (self.buffers, buffers))
        if old != new:
            raise InvalidArgumentError(f"This pool's buffers are {old}, not {new}.")
        return dataclasses.replace(self, buffers=tuple(buffers))

    def move_kv_cache(self, tgt_loc: ArrayLike, src_loc: ArrayLike) -> Self:
        """Copy slots in every layer, scales, labels and index keys included. They may overlap."""
        return self._move(tgt_loc, src_loc, whole_pages=False)

    def move_pages(self, tgt_pages: ArrayLike, src_pages: ArrayLike) -> Self:
        """`move_kv_cache` for whole pages."""
        return self._move(tgt_pages, src_pages, whole_pages=True)

    def get_cpu_copy(self, indices: ArrayLike) -> dict[str, np.ndarray]:
        """Everything stored for these slots: `[num_layers, len(indices), ...]` by buffer name."""
        slots = self._slots_in_all_layers(as_slots(self, "indices", indices, low=0))
        copy = {
            buffer.name: storage.take_rows(self.layout, self.buffers, which, slots)
            for which, buffer in enumerate(self.layout.buffers)
        }
        if self.scales is not None:
            copy["scales"] = self.scales
        return jax.device_get(copy)

    def load_cpu_copy(self, kv_cache_cpu: Mapping[str, ArrayLike], indices: ArrayLike) -> Self:
        """Store a `get_cpu_copy` of this pool, or of one with its format and scales, in slots."""
        targets = as_targets(self, "indices", indices)
        self._check_copy(kv_cache_cpu, len(targets))
        slots, buffers = self._slots_in_all_layers(targets).reshape(-1), self.buffers
        with jax.named_scope("kvjax.load_cpu_copy"):
            for which, buffer in enumerate(self.layout.buffers):
                rows = jnp.asarray(kv_cache_cpu[buffer.name])
                rows = rows.reshape(len(slots), *rows.shape[2:])
                buffers = storage.put_rows(self.layout, buffers, which, slots, rows)
        return dataclasses.replace(self, buffers=buffers)

    def get_kv_size_bytes(self) -> int:
        """Bytes on each device, with the reserved page, padding, scales, labels and index keys."""
        return self.layout.total_bytes if self.buffers else 0

    def get_contiguous_buf_infos(self, device: jax.Device | None = None) -> BufferInfos:
        """Addresses for a transfer engine. In-place steps keep them valid.

        Args:
            device: whose part to describe, if the pool lies on several.
        """
        _check_has_arrays(self)
        infos = BufferInfos([], [], [])
        for array, buffer in zip(self.buffers, self.layout.buffers, strict=True):
            shards = [shard for shard in array.addressable_shards if device in (None, shard.device)]
            if len(shards) != 1:
                raise InvalidArgumentError(
                    f"Pass one of the pool's devices as device: {array.sharding.device_set}."
                )
            start = shards[0].data.block_until_ready().unsafe_buffer_pointer()
            length = self.layout.num_pages * buffer.page_bytes
            infos.addresses.extend(range(start, start + self.layer_num * length, length))
            infos.lengths.extend([length] * self.layer_num)
            infos.page_bytes.extend([buffer.page_bytes] * self.layer_num)
        return infos

    def _move(self, targets: ArrayLike, sources: ArrayLike, *, whole_pages: bool) -> Self:
        check_usable(self)
        last = self.layout.num_pages * (1 if whole_pages else self.page_size) - 1
        to = as_indices("The targets", targets, (None,), high=last)
        source = as_indices("The sources", sources, to.shape, high=last)
        check_distinct("The list of targets", to)
        if not len(to):
            return self
        with jax.named_scope("kvjax.move_pages" if whole_pages else "kvjax.move_slots"):
            buffers = storage.move(self.layout, self.buffers, to, source, whole_pages=whole_pages)
        return dataclasses.replace(self, buffers=buffers)

    def _check_copy(self, copy: Mapping[str, Any], num_slots: int) -> None:
        wanted: dict[str, Any] = {
            b.name: jax.ShapeDtypeStruct((self.layer_num, num_slots, *b.row_shape), b.dtype)
            for b in self.layout.buffers
        }
        if self.scales is not None:
            wanted["scales"] = self.scales
        needed = _describe(wanted)
        given = _describe(copy) if isinstance(copy, Mapping) else type(copy).__name__
        if given != needed:
            raise InvalidArgumentError(f"These slots need a copy of {needed}, not {given}.")
        if self.scales is None or is_traced(self.scales) or is_traced(copy["scales"]):
            return
        if not np.array_equal(self.scales, copy["scales"]):
            raise InvalidArgumentError(
                "The copy was quantised with other fp8 scales. Give this pool the same ones "
                "with with_scales()."
            )

    def _slots_in_all_layers(self, slots: Any) -> Array:
        layers = jnp.arange(self.layer_num, dtype=jnp.int32)[:, None]
        return storage.in_layer(layers, self.size + self.page_size, self.layer_num, slots)


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SidePool(Pool):
    """Rows that attention does not read, such as index keys."""


P = TypeVar("P", bound=Pool)


def create_pool(
    cls: type[P],
    format: Format,
    size: int,
    *,
    page_size: int,
    dtype: object,
    layer_num: int,
    start_layer: int = 0,
    platform: str | None = None,
    device: jax.Device | None = None,
    backend: Backend | None = None,
    interpret: bool = False,
) -> P:
    """A zeroed pool of `size` slots after the reserved page, outside any plan."""
    num_pages, rest = divmod(check_int("size", size, 1), check_int("page_size", page_size, 1))
    if rest:
        raise InvalidArgumentError(f"size={size} is no multiple of page_size={page_size}.")
    layout = pool_layout(
        format,
        num_layers=layer_num,
        num_pages=num_pages + 1,
        page_size=page_size,
        kv_dtype=dtype,
        platform=platform or (device.platform if device else target_platform()),
    )
    first, kernels = check_int("start_layer", start_layer, 0), Kernels(backend, interpret)
    return cls(*allocate_pool(layout, device), layout, first, kernels)


def check_usable(pool: Pool) -> None:
    """Refuse a pool that was donated, or whose arrays hold more than one device's part."""
    _check_has_arrays(pool)
    if pool.buffers[0].shape != pool.layout.shape(pool.layout.buffers[0]):
        raise InvalidArgumentError(
            "This pool is split over a mesh. Use the cache's methods, or call this one "
            "inside shard_map with cache.partition_specs()."
        )


def _check_has_arrays(pool: Pool) -> None:
    check_alive("pool", pool)
    if not pool.buffers:
        raise InvalidArgumentError(
            f"Pool {pool.layout.name!r} has no arrays, since its states lie in pages of KV. Use "
            "the cache's read_state and write_state, or plan with fixed_state_pool=True."
        )


def as_slots(pool: Pool, name: str, loc: ArrayLike, shape: Shape = (None,), **limits: int) -> Any:
    """The argument `name` as slots of one layer. Their range is checked if they are on the host."""
    check_usable(pool)
    return as_indices(name, loc, shape, high=pool.size + pool.page_size - 1, **limits)


def as_targets(pool: Pool, name: str, loc: ArrayLike, shape: Shape = (None,)) -> Any:
    """`as_slots` for slots to write to, which must also differ."""
    slots = as_slots(pool, name, loc, shape)
    check_distinct(name, slots)
    return slots


def _describe(arrays: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: f"{getattr(array, 'dtype', type(array).__name__)}{list(np.shape(array))}"
        for name, array in sorted(arrays.items())
    }


def _buffer_split(buffer: Buffer) -> Split:
    return Split(tensor_axis=None if buffer.shard_axis is None else buffer.shard_axis + 1)


def pool_splits(pool: Pool) -> Any:
    """The pool with a `Split` in place of each array."""
    buffers: Any = tuple(map(_buffer_split, pool.layout.buffers if pool.buffers else ()))
    scales: Any = None if pool.scales is None else WHOLE
    return dataclasses.replace(pool, buffers=buffers, scales=scales)


def allocate_pool(
    layout: PoolLayout, where: Placement | jax.Device | None
) -> tuple[storage.Buffers, Array | None]:
    """Zeroed buffers, and scales of one."""
    buffers = tuple(
        allocate(layout.shape(buffer), buffer.dtype, _buffer_split(buffer), where)
        for buffer in layout.buffers
    )
    shape = layout.scale_shape
    return buffers, None if shape is None else allocate(shape, "float32", WHOLE, where, fill=1)
