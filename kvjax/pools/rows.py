"""A pool's fields as numbers, in any format. Slots and pages here count through all layers."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from kvjax.planning.layout import PoolLayout
from kvjax.pools import storage
from kvjax.pools.array_ops import JAX_OPS, reinterpret
from kvjax.pools.storage import Buffers

Take = Callable[[PoolLayout, Buffers, int, Array], Array]


def write_field(
    layout: PoolLayout, buffers: Buffers, name: str, slots: Array, rows: Array, scales: Array | None
) -> Buffers:
    """Encode `rows [n, *field.shape]` with a layer's `scales [2]`, and store them in `slots`."""
    for buffer_name, part in layout.fields[name].encode(JAX_OPS, rows, scales).items():
        which = layout.buffer_index(buffer_name)
        about = layout.buffers[which]
        stored = reinterpret(part, about.dtype).reshape(len(slots), *about.row_shape)
        buffers = storage.put_rows(layout, buffers, which, slots, stored)
    return buffers


def read_field(
    layout: PoolLayout, buffers: Buffers, name: str, ids: Array, take: Take = storage.take_rows
) -> Array:
    """The rows `[*ids.shape, *field.shape]` of slots, before any per-layer scale.

    Padding reads slot 0. With `storage.take_pages`, the ids are pages, and each gives all its rows.
    """
    field, parts = layout.fields[name], []
    for buffer_name, part in field.parts.items():
        which = layout.buffer_index(buffer_name)
        stored = take(layout, buffers, which, ids)
        leading = stored.shape[: stored.ndim - len(layout.buffers[which].row_shape)]
        parts.append(reinterpret(stored, part.dtype).reshape(*leading, *field.part_shape(part)))
    return field.decode(JAX_OPS, parts, None)


def read_kv(layout: PoolLayout, buffers: Buffers, slots: Array) -> tuple[Array, Array]:
    """Keys `[*slots.shape, H, D]` and values, before any per-layer scale. Padding reads slot 0."""
    if layout.kernel_dtype:
        return storage.kv_pages(layout, buffers).read(jnp.maximum(slots, 0))
    return decode_kv(layout, buffers, slots, storage.take_rows)


def decode_kv(layout: PoolLayout, buffers: Buffers, ids: Array, take: Take) -> tuple[Array, Array]:
    """`read_field` for the keys and values of a pool that the kernels cannot read."""
    heads = layout.heads
    rows = {name: read_field(layout, buffers, name, ids, take) for name in heads.field_names}
    return rows[heads.key_field], rows[heads.value_field][..., : heads.value_dim]
