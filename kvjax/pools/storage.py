"""Where a slot's bytes lie in each of a pool's buffers, and how to move them undecoded.

Slots and pages here count through all layers. Negative ones are padding.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kvjax.pallas import KVPages
from kvjax.pallas.rows import Index, Rows
from kvjax.planning.layout import Buffer, PoolLayout

Buffers = tuple[Array, ...]


def kv_pages(layout: PoolLayout, buffers: Buffers) -> KVPages:
    """The kernels' view of a pool that has a `kernel_dtype`. Its buffers are the pool's first."""
    heads, dtype = layout.heads, layout.kernel_dtype
    if not layout.is_tpu:
        if heads.is_latent:
            return KVPages.latent(buffers[0], v_head_dim=heads.value_dim, dtype=dtype)
        if layout.is_joined:
            return KVPages.joined(buffers[0], v_head_dim=heads.value_dim, dtype=dtype)
        return KVPages.split(buffers[0], buffers[1], dtype=dtype)
    sizes = {"head_dim": heads.key_dim, "v_head_dim": heads.value_dim}
    if heads.is_latent:
        return KVPages.packed_latent(buffers[0], page_size=layout.page_size, dtype=dtype, **sizes)
    return KVPages.packed(buffers[0], num_kv_heads=heads.num_heads, dtype=dtype, **sizes)


def take_rows(layout: PoolLayout, buffers: Buffers, which: int, slots: Array) -> Array:
    """What buffer `which` holds for `slots`: `[*slots.shape, *row_shape]`. Padding reads slot 0."""
    about = layout.buffers[which]
    return _rows(about).take(buffers[which], _locate(layout, about, jnp.maximum(slots, 0)))


def take_pages(layout: PoolLayout, buffers: Buffers, which: int, pages: Array) -> Array:
    """The rows of whole pages of buffer `which`: `[*pages.shape, *slot_axes, *row_shape]`."""
    about = layout.buffers[which]
    contents = Rows(about.content_shape).take(buffers[which], (pages,))
    return jnp.concatenate(about.split_pages(contents), axis=-1)


def put_rows(
    layout: PoolLayout, buffers: Buffers, which: int, slots: Array, rows: Array
) -> Buffers:
    """The inverse of `take_rows`, for distinct `slots [n]`."""
    about = layout.buffers[which]
    buffer = _rows(about).put(buffers[which], _locate(layout, about, slots), rows)
    return (*buffers[:which], buffer, *buffers[which + 1 :])


def in_layer(index: Any, per_layer: int, num_layers: int, ids: Any) -> Array:
    """Layer `index`'s slots or pages among all layers'. Anything out of range becomes padding."""
    if np.ndim(index):
        index, ids = jnp.broadcast_arrays(index, ids)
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


def _locate(layout: PoolLayout, about: Buffer, slots: Array) -> Index:
    """Each slot's page, and its index along each of the page's `slot_axes`."""
    if not about.slot_axes:
        return (slots,)
    index = jnp.divmod(slots, layout.page_size)
    return index if len(about.slot_axes) == 1 else (index[0], *divmod(index[1], about.slot_axes[1]))


def _rows(about: Buffer) -> Rows:
    if not about.sections:
        return Rows(about.content_shape)
    take, put = (functools.partial(fn, about) for fn in (_take_sections, _put_sections))
    return Rows(about.content_shape, take, put)


def _section_spans(about: Buffer) -> list[tuple[int, int]]:
    """Where each section starts in a page, and how many elements of it belong to one slot."""
    sizes = [math.prod(about.row_shape[:-1]) * width for width in about.sections]
    return [(about.slot_axes[0] * sum(sizes[:number]), size) for number, size in enumerate(sizes)]


def _take_sections(about: Buffer, buffer: Array, index: Index) -> Array:
    page, offset = index
    axes = lax.GatherDimensionNumbers(
        offset_dims=(page.ndim,), collapsed_slice_dims=(0,), start_index_map=(0, 1)
    )
    sections = []
    for (start, size), width in zip(_section_spans(about), about.sections, strict=True):
        starts = jnp.stack([page, start + offset * size], -1)
        flat = lax.gather(buffer, starts, axes, (1, size), mode="clip")
        sections.append(flat.reshape(*page.shape, *about.row_shape[:-1], width))
    return jnp.concatenate(sections, axis=-1)


def _put_sections(about: Buffer, buffer: Array, index: Index, rows: Array) -> Array:
    page, offset = (jnp.expand_dims(part, range(1, rows.ndim)) for part in index)
    columns = [
        start + offset * size + jnp.arange(size).reshape(1, *about.row_shape[:-1], -1)
        for start, size in _section_spans(about)
    ]
    # One scatter for all sections: with several, a move's later reads would copy the buffer.
    target = buffer.at[page, jnp.concatenate(columns, axis=-1)]
    return target.set(rows, mode="drop", unique_indices=True)
