"""The arrays of a pool. The same object gives the planned bytes and the allocation."""

import dataclasses
import functools
import itertools
import math

import numpy as np

from kvjax.errors import InvalidArgumentError, PlanError
from kvjax.planning.dtypes import (
    TPU_LANES,
    TPU_PLATFORMS,
    TPU_SUBLANES,
    canonical_platform,
    number_format,
    stored_dtype,
)
from kvjax.planning.fields import Field, Heads
from kvjax.planning.formats import Format
from kvjax.planning.limits import MAX_INDEX, MAX_LAYERS, MAX_PAGE_SIZE, check_int
from kvjax.planning.number_formats.base import Array, NumberFormat


@dataclasses.dataclass(frozen=True)
class Buffer:
    """One array of a pool, `[num_layers * num_pages, *page_shape]` on each device."""

    name: str
    page_shape: tuple[int, ...]
    dtype: str
    """The NumPy name of the stored type: on CPU, bf16 and fp8 are kept as unsigned integers."""
    element_dtype: str
    """The type that those bits stand for."""
    slot_axes: tuple[int, ...]
    """The first axes of a page, over which its slots are spread. A page of state has none."""
    row_shape: tuple[int, ...]
    """What the buffer holds for one slot."""
    shard_axis: int | None = None
    """The axis of `page_shape` along which tensor-parallel devices differ."""
    sections: tuple[int, ...] = ()
    """See `RowPart.sections`. A page that has them is flat."""
    content_shape: tuple[int, ...] | None = None
    """On TPU, a page that does not consist of whole tiles is flattened and padded to `page_shape`.
    This is then its shape on other platforms."""

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * np.dtype(self.dtype).itemsize

    def split_pages(self, pages: Array) -> list[Array]:
        """Whole pages as arrays `[..., *slot_axes, ...]`: one for each section, or just one."""
        if not self.sections:
            return [pages]
        shapes = [(*self.slot_axes, *self.row_shape[:-1], width) for width in self.sections]
        bounds = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
        return [
            pages[..., start:end].reshape(*pages.shape[:-1], *shape)
            for (start, end), shape in zip(bounds, shapes, strict=True)
        ]


@dataclasses.dataclass(frozen=True)
class PoolLayout:
    """Layers of one format in shared arrays: page `p` of layer `i` is row `i * num_pages + p`."""

    name: str
    format: Format
    """As one device holds it, after any tensor-parallel split."""
    number: NumberFormat
    """The pool's kv dtype. A format may keep some of its fields in another."""
    platform: str
    num_layers: int
    num_pages: int
    """The reserved page 0 included."""
    page_size: int
    """Rows in a page; 1 for recurrent state, where a page is one sequence's state."""
    buffers: tuple[Buffer, ...]
    num_groups: int = 1
    """How many groups share the pool. Each has `num_layers` layers and its own pages."""
    tokens_per_row: int = 1

    @property
    def kv_dtype(self) -> str:
        return self.number.name

    @functools.cached_property
    def fields(self) -> dict[str, Field]:
        return _fields(self.format, self.number)

    @property
    def heads(self) -> Heads:
        """The keys and values of a pool that attention reads."""
        assert self.format.heads is not None
        return self.format.heads

    @property
    def kernel_dtype(self) -> str | None:
        """The type of the keys and values, if the kernels can read them without decoding."""
        return _kernel_dtype(self.format, self.fields)

    @property
    def is_tpu(self) -> bool:
        return self.platform in TPU_PLATFORMS

    @property
    def is_joined(self) -> bool:
        """Whether this is the `joined` form of another layout."""
        return not self.is_tpu and self.buffers[0].name == "kv" and not self.heads.is_latent

    @functools.cached_property
    def joined(self) -> "PoolLayout":
        """The pool with "k" and "v" side by side in one buffer "kv", if it has plain ones."""
        if self.is_tpu or self.kernel_dtype is None or self.heads.is_latent:
            return self
        keys, _, *others = self.buffers
        row = self.heads.num_heads, self.heads.key_dim + self.heads.value_dim
        both = dataclasses.replace(
            keys, name="kv", page_shape=(*keys.slot_axes, *row), row_shape=row
        )
        return dataclasses.replace(self, buffers=(both, *others))

    def field(self, name: str) -> Field:
        if name not in self.fields:
            raise InvalidArgumentError(
                f"Pool {self.name!r} stores {list(self.fields)}, and no {name!r}."
            )
        return self.fields[name]

    def buffer_index(self, name: str) -> int:
        names = [buffer.name for buffer in self.buffers]
        if name not in names:
            raise InvalidArgumentError(
                f"Pool {self.name!r} has the buffers {names}, and no {name!r}."
            )
        return names.index(name)

    def buffer(self, name: str) -> Buffer:
        return self.buffers[self.buffer_index(name)]

    def shape(self, buffer: Buffer) -> tuple[int, ...]:
        return (self.num_layers * self.num_pages, *buffer.page_shape)

    @property
    def row_bytes(self) -> int:
        """One layer's bytes for a row, or for a state, with block scales but without padding."""
        return sum(f.part_bytes(part) for f in self.fields.values() for part in f.parts.values())

    @property
    def row_scale_bytes(self) -> int:
        """How many of `row_bytes` lie in buffers that hold only block scales."""
        fields = self.fields.values()
        return sum(f.part_bytes(part) for f in fields for part in f.parts.values() if part.suffix)

    @property
    def page_bytes(self) -> int:
        """Bytes of one page over all layers."""
        return self.num_layers * sum(buffer.page_bytes for buffer in self.buffers)

    @property
    def scale_shape(self) -> tuple[int, int] | None:
        """The float32 K and V scales, if a field has any: a row for each layer of each group.

        On TPU, unused rows follow up to a whole tile.
        """
        if not any(field.number.has_layer_scale for field in self.fields.values()):
            return None
        num_rows = self.num_groups * self.num_layers
        return (_round_up(num_rows, TPU_LANES) if self.is_tpu else num_rows, 2)

    @property
    def scale_bytes(self) -> int:
        return 4 * math.prod(self.scale_shape) if self.scale_shape else 0

    @property
    def total_bytes(self) -> int:
        return self.num_pages * self.page_bytes + self.scale_bytes


def pool_layout(
    format: Format,
    *,
    num_layers: int,
    num_pages: int,
    page_size: int,
    kv_dtype: object,
    platform: str,
    name: str = "pool",
    num_groups: int = 1,
    tokens_per_row: int = 1,
) -> PoolLayout:
    """Decide the arrays. `num_pages` includes the reserved page 0. `page_size` is in tokens."""
    if not isinstance(format, Format):
        raise InvalidArgumentError(f"A format is MHA, MLA or RecurrentState, not {format!r}.")
    num_layers = check_int("num_layers", num_layers, 1, MAX_LAYERS)
    num_pages = check_int("num_pages (with the reserved page)", num_pages, 2, MAX_INDEX)
    page_size = check_int("page_size", page_size, 1, MAX_PAGE_SIZE)
    number, platform = number_format(kv_dtype), canonical_platform(platform)
    if page_size % tokens_per_row:
        raise PlanError(
            f"Pool {name!r} has a row for every {tokens_per_row} tokens, so page_size must be a "
            f"multiple of that, not {page_size}."
        )
    page_size = 1 if format.is_state else page_size // tokens_per_row
    num_slots = num_layers * num_pages * page_size
    if num_slots > MAX_INDEX:
        raise PlanError(
            f"Pool {name!r} would have {num_slots:,} slots over its {num_layers} layers; slots are "
            f"int32, so the limit is {MAX_INDEX:,}. Use fewer pages."
        )
    buffers = _buffers(format, number, page_size, platform)
    sizes = num_layers, num_pages, page_size
    return PoolLayout(name, format, number, platform, *sizes, buffers, num_groups, tokens_per_row)


def table_shape(num_rows: int, num_columns: int, platform: str) -> tuple[int, int]:
    """The shape of a request table with room for these: on TPU, whole tiles."""
    if platform in TPU_PLATFORMS:
        return _round_up(num_rows, TPU_SUBLANES), _round_up(num_columns, TPU_LANES)
    return num_rows, num_columns


@functools.lru_cache(maxsize=256)
def _fields(format: Format, number: NumberFormat) -> dict[str, Field]:
    return {field.name: field for field in format.fields(number)}


def _kernel_dtype(format: Format, fields: dict[str, Field]) -> str | None:
    return None if format.heads is None else fields[format.heads.key_field].number.kernel_dtype


def _buffers(
    format: Format, number: NumberFormat, page_size: int, platform: str
) -> tuple[Buffer, ...]:
    """Every field's first part, then every field's second. Stored pages have this order too."""
    fields = _fields(format, number)
    by_field = [
        [_buffer(field, name, page_size, format.is_state, platform) for name in field.parts]
        for field in fields.values()
    ]
    buffers = [buffer for parts in itertools.zip_longest(*by_field) for buffer in parts if buffer]
    if platform not in TPU_PLATFORMS:
        return tuple(buffers)
    if format.heads is None or _kernel_dtype(format, fields) is None:
        return tuple(map(_in_whole_tiles, buffers))
    others = buffers[len(format.heads.field_names) :]
    return (_for_tpu_kernels(format.heads, buffers[0], page_size), *map(_in_whole_tiles, others))


def _buffer(field: Field, name: str, page_size: int, is_state: bool, platform: str) -> Buffer:
    part = field.parts[name]
    slot_axes: tuple[int, ...] = (page_size,)
    row, shard_axis = field.part_shape(part), field.shard_axis
    if is_state:
        slot_axes, row, page = (), field.shape, field.shape
    elif part.sections:
        page, shard_axis = (page_size * math.prod(row),), None if shard_axis is None else 0
    else:
        # Kernels take pages of [tokens, heads, width], so a row without heads gets one.
        row = row if len(row) > 1 else (1, *row)
        page, shard_axis = (page_size, *row), None if shard_axis is None else shard_axis + 1
    stored = stored_dtype(part.dtype, platform)
    return Buffer(name, page, stored, part.dtype, slot_axes, row, shard_axis, part.sections)


def _for_tpu_kernels(heads: Heads, keys: Buffer, page_size: int) -> Buffer:
    """K and V in one buffer, in whole 32-bit rows of whole lanes, which a TPU's DMA can address.

    These are the layouts that `KVPages` calls "packed" and "packed_latent".
    """
    pack, width = _packing(keys.dtype), max(heads.key_dim, heads.value_dim)
    lanes = _round_up(width, TPU_LANES)
    slots: tuple[int, ...]
    row: tuple[int, ...]
    if heads.is_latent:
        slots, row = (-(-page_size // pack), pack), (lanes,)
    else:
        num_rows = heads.num_heads * (1 if 2 * width <= TPU_LANES else 2)
        slots, row = (page_size,), (-(-num_rows // pack), pack, lanes)
    return dataclasses.replace(
        keys, name="kv", page_shape=(*slots, *row), slot_axes=slots, row_shape=row
    )


def _in_whole_tiles(buffer: Buffer) -> Buffer:
    """A TPU stores other shapes with their axes permuted, and copies the pool to index them."""
    shape, pack = buffer.page_shape, _packing(buffer.dtype)
    if len(shape) > 1 and not shape[-1] % TPU_LANES and not shape[-2] % (TPU_SUBLANES * pack):
        return buffer
    flat = (-(-math.prod(shape) // (pack * TPU_LANES)), pack, TPU_LANES)
    shard_axis = None if buffer.shard_axis is None else 0
    return dataclasses.replace(buffer, page_shape=flat, shard_axis=shard_axis, content_shape=shape)


def _packing(dtype: str) -> int:
    """How many elements fill 32 bits."""
    return 4 // np.dtype(dtype).itemsize


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
