"""Where a slot's bytes lie in each of a pool's buffers, and how to move them undecoded.

Slots and pages here count through all layers. Negative ones are padding.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kvjax.pallas import KVPages
from kvjax.pallas.rows import Index, Rows
from kvjax.planning.dtypes import NUMPY_NAMES, UNQUANTIZED
from kvjax.planning.layers import MHA, MLA, RecurrentState
from kvjax.planning.layout import Buffer, PoolLayout
from kvjax.pools.codecs import num_fp8_blocks

Buffers = tuple[Array, ...]


def number_type(kv_dtype: str) -> np.dtype:
    return np.dtype(NUMPY_NAMES[kv_dtype])


def is_coded(layout: PoolLayout) -> bool:
    """Whether rows carry scales of their own, so that the kernels cannot read them as numbers."""
    return layout.kv_dtype not in UNQUANTIZED and layout.scale_shape is None


def kv_pages(layout: PoolLayout, buffers: Buffers) -> KVPages:
    """The kernels' view of a pool that is not coded. Its buffers are the pool's first."""
    shape, dtype = layout.format, number_type(layout.kv_dtype)
    if isinstance(shape, MHA):
        if layout.buffers[0].name == "k":
            return KVPages.split(buffers[0], buffers[1], dtype=dtype)
        return KVPages.packed(
            buffers[0],
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
            v_head_dim=shape.v_head_dim,
            dtype=dtype,
        )
    assert isinstance(shape, MLA)
    if not layout.platform.startswith("tpu"):
        return KVPages.latent(buffers[0], v_head_dim=shape.kv_lora_rank, dtype=dtype)
    return KVPages.packed_latent(
        buffers[0],
        page_size=layout.page_size,
        head_dim=shape.kv_lora_rank + shape.qk_rope_head_dim,
        v_head_dim=shape.kv_lora_rank,
        dtype=dtype,
    )


def take_rows(layout: PoolLayout, buffers: Buffers, which: int, slots: Array) -> Array:
    """What buffer `which` holds for `slots`: `[*slots.shape, ...]`. Padding reads slot 0."""
    index = _locate(layout, buffers, which, jnp.maximum(slots, 0))
    return _rows(layout, which).take(buffers[which], index)


def take_pages(layout: PoolLayout, buffers: Buffers, which: int, pages: Array) -> Array:
    """Whole pages of buffer `which`, in the shape of their contents."""
    return Rows(layout.buffers[which].content_shape).take(buffers[which], (pages,))


def put_rows(
    layout: PoolLayout, buffers: Buffers, which: int, slots: Array, rows: Array
) -> Buffers:
    """The inverse of `take_rows`, for distinct `slots [n]`."""
    buffer = _rows(layout, which).put(buffers[which], _locate(layout, buffers, which, slots), rows)
    return (*buffers[:which], buffer, *buffers[which + 1 :])


def buffer_index(layout: PoolLayout, name: str) -> int:
    return [buffer.name for buffer in layout.buffers].index(name)


def in_layer(index: Any, per_layer: int, num_layers: int, ids: Any) -> Array:
    """Layer `index`'s slots or pages among all layers'. Anything out of range becomes padding."""
    inside = (ids >= 0) & (ids < per_layer) & (index >= 0) & (index < num_layers)
    return jnp.where(inside, ids + index * per_layer, -1)


@functools.partial(jax.jit, static_argnames=("layout", "whole_pages"))
def move(
    layout: PoolLayout, buffers: Buffers, targets: Array, sources: Array, *, whole_pages: bool
) -> Buffers:
    """Copy slots or pages in every layer, reading all before writing any."""
    per_layer = layout.num_pages * (1 if whole_pages else layout.page_size)
    targets = jnp.where((sources >= 0) & (sources < per_layer), targets, -1)

    # A layer at a time keeps the temporary small, and with nothing to move the loop is skipped.
    def move_layer(index: Array, buffers: Buffers) -> Buffers:
        to, source = (
            in_layer(index, per_layer, layout.num_layers, ids) for ids in (targets, sources)
        )
        if whole_pages:
            return tuple(_copy_pages(buffer, to, source) for buffer in buffers)
        for which in range(len(buffers)):
            rows = take_rows(layout, buffers, which, source)
            buffers = put_rows(layout, buffers, which, to, rows)
        return buffers

    num_layers = jnp.where((targets >= 0).any(), layout.num_layers, 0)
    return lax.fori_loop(0, num_layers, move_layer, buffers)


def _copy_pages(buffer: Array, targets: Array, sources: Array) -> Array:
    return Rows().put(buffer, (targets,), Rows().take(buffer, (jnp.maximum(sources, 0),)))


def _rows(layout: PoolLayout, which: int) -> Rows:
    content_shape = layout.buffers[which].content_shape
    if not _is_fp8_index(layout, which):
        return Rows(content_shape)
    take, put = (functools.partial(fn, layout) for fn in (_take_index_rows, _put_index_rows))
    return Rows(content_shape, take, put)


def _locate(layout: PoolLayout, buffers: Buffers, which: int, slots: Array) -> tuple[Array, ...]:
    if isinstance(layout.format, RecurrentState):
        return (slots,)
    if _holds_numbers(layout, layout.buffers[which]):
        return kv_pages(layout, buffers).locate(slots)
    return jnp.divmod(slots, layout.page_size)


def _holds_numbers(layout: PoolLayout, buffer: Buffer) -> bool:
    return buffer.name in ("k", "v", "kv") and not is_coded(layout)


def _is_fp8_index(layout: PoolLayout, which: int) -> bool:
    is_index = layout.buffers[which].name == "index"
    return is_index and isinstance(layout.format, MLA) and layout.format.fp8_index


def _index_parts(layout: PoolLayout) -> tuple[tuple[int, int], ...]:
    """An index page holds all keys, then all scales: each part's start and bytes per token."""
    assert isinstance(layout.format, MLA)
    width = layout.format.index_head_dim
    return (0, width), (width * layout.page_size, 4 * num_fp8_blocks(width))


def _take_index_rows(layout: PoolLayout, buffer: Array, index: Index) -> Array:
    page, offset = index
    axes = lax.GatherDimensionNumbers(
        offset_dims=(page.ndim,), collapsed_slice_dims=(0,), start_index_map=(0, 1)
    )
    parts = [
        lax.gather(
            buffer, jnp.stack([page, start + offset * width], -1), axes, (1, width), mode="clip"
        )
        for start, width in _index_parts(layout)
    ]
    return jnp.concatenate(parts, axis=-1)


def _put_index_rows(layout: PoolLayout, buffer: Array, index: Index, rows: Array) -> Array:
    page, offset = (part[:, None] for part in index)
    columns = [start + offset * width + jnp.arange(width) for start, width in _index_parts(layout)]
    # One scatter for both parts: with two, a move's second read would make XLA copy the buffer.
    target = buffer.at[page, jnp.concatenate(columns, axis=1)]
    return target.set(rows, mode="drop", unique_indices=True)
