"""Keys and values as numbers, in any format. Slots and pages here count through all layers."""

import jax.numpy as jnp
from jax import Array

from kvjax.pallas.pages import quantize
from kvjax.planning.dtypes import UNQUANTIZED
from kvjax.planning.layers import MHA, MLA
from kvjax.planning.layout import PoolLayout
from kvjax.pools import codecs, storage
from kvjax.pools.storage import Buffers


def head_shape(layout: PoolLayout) -> tuple[int, int, int]:
    """Heads, key width and value width. MLA is one head whose value is the start of its key."""
    shape = layout.format
    if isinstance(shape, MHA):
        return shape.num_kv_heads, shape.head_dim, shape.v_head_dim
    assert isinstance(shape, MLA)
    return 1, shape.kv_lora_rank + shape.qk_rope_head_dim, shape.kv_lora_rank


def read_slots(layout: PoolLayout, buffers: Buffers, slots: Array) -> tuple[Array, Array]:
    """Keys `[*slots.shape, H, D]` and values, before any per-layer scale. Padding reads slot 0."""
    if not storage.is_coded(layout):
        return storage.kv_pages(layout, buffers).read(jnp.maximum(slots, 0))
    parts = {
        buffer.name: storage.take_rows(layout, buffers, which, slots)
        for which, buffer in enumerate(layout.buffers)
        if buffer.name != "index"
    }
    return _decode(layout, parts)


def read_coded_pages(layout: PoolLayout, buffers: Buffers, pages: Array) -> tuple[Array, Array]:
    """Keys `[*pages.shape, P, H, D]` and values of a coded pool."""
    parts = {
        buffer.name: storage.take_pages(layout, buffers, which, pages)
        for which, buffer in enumerate(layout.buffers)
        if buffer.name != "index"
    }
    return _decode(layout, parts)


def encode(layout: PoolLayout, k: Array, v: Array | None) -> dict[str, Array]:
    """The rows of a coded pool's buffers for these tokens, by buffer name."""
    if layout.kv_dtype != "fp4":
        return {"kv": codecs.encode_nsa_row(k, head_shape(layout)[2])}
    rows = {}
    for name, values in ({"kv": k} if v is None else {"k": k, "v": v}).items():
        rows[name], rows[f"{name}_scale"] = codecs.encode_fp4(values)
    return rows


def _decode(layout: PoolLayout, parts: dict[str, Array]) -> tuple[Array, Array]:
    if isinstance(layout.format, MHA):
        k, v = (codecs.decode_fp4(parts[name], parts[f"{name}_scale"]) for name in "kv")
        return k, v
    rank = head_shape(layout)[2]
    if layout.kv_dtype == "fp4":
        k = codecs.decode_fp4(parts["kv"], parts["kv_scale"])
    else:
        k = codecs.decode_nsa_row(parts["kv"], rank)
    return k, k[..., :rank]


def encode_label(layout: PoolLayout, label: Array, scale: Array | None) -> Array:
    stored = layout.buffers[storage.buffer_index(layout, "label")].dtype
    return codecs.reinterpret(quantize(label, storage.number_type(layout.kv_dtype), scale), stored)


def read_labels(layout: PoolLayout, buffers: Buffers, slots: Array) -> Array:
    """`[*slots.shape, H, C]`, before the layer's key scale."""
    rows = storage.take_rows(layout, buffers, storage.buffer_index(layout, "label"), slots)
    return codecs.reinterpret(rows, storage.number_type(layout.kv_dtype))


def encode_index_key(layout: PoolLayout, key: Array) -> Array:
    assert isinstance(layout.format, MLA)
    if layout.format.fp8_index:
        return join_index_key(*codecs.encode_fp8_blocks(key))
    return codecs.reinterpret(key[:, None].astype(_index_type(layout)), layout.buffers[-1].dtype)


def join_index_key(values: Array, scales: Array) -> Array:
    return jnp.concatenate([codecs.to_bytes(values), codecs.to_bytes(scales)], axis=-1)


def read_index_keys(layout: PoolLayout, buffers: Buffers, slots: Array) -> Array:
    """`[*slots.shape, I]`."""
    assert isinstance(layout.format, MLA)
    rows = storage.take_rows(layout, buffers, storage.buffer_index(layout, "index"), slots)
    if not layout.format.fp8_index:
        return codecs.reinterpret(rows[..., 0, :], _index_type(layout))
    width = layout.format.index_head_dim
    return codecs.decode_fp8_blocks(
        codecs.from_bytes(rows[..., :width], jnp.float8_e4m3fn),
        codecs.from_bytes(rows[..., width:], jnp.float32),
    )


def _index_type(layout: PoolLayout) -> jnp.dtype:
    return storage.number_type(layout.kv_dtype if layout.kv_dtype in UNQUANTIZED else "bf16")
