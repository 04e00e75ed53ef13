"""The KV write in Mosaic GPU: each thread moves, and quantises, a few 16-byte vectors."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.pages import KVPages

_VECTORS = 2 * ops.THREADS
"""What a block moves of each buffer."""


def unsupported(
    pages: KVPages,
    slots: Array,
    k: Array,
    v: Array | None,
    k_scale: Array | None,
    v_scale: Array | None,
) -> str | None:
    if reason := ops.unsupported_pages(pages):
        return reason
    for part, scale in [(k, k_scale)] if v is None else [(k, k_scale), (v, v_scale)]:
        if part.dtype.itemsize == 1 and (part.dtype != pages.dtype or scale is not None):
            return "fp8 keys and values can only be stored as they are"
        if math.prod(part.shape[1:]) * min(part.dtype.itemsize, pages.dtype.itemsize) % 4:
            return "a token's keys and values must each fill whole 32-bit words"
    return ops.unsupported_types(pages, slots, k, v, k_scale, v_scale)


def write_kv(
    pages: KVPages,
    slots: Array,
    k: Array,
    v: Array | None,
    k_scale: Array | None,
    v_scale: Array | None,
    *,
    interpret: bool,
) -> KVPages:
    parts = [part.reshape(len(slots), -1) for part in (k, v) if part is not None]
    scales = [None if scale is None else scale.reshape(1) for scale in (k_scale, v_scale)]
    vectors = max(part.size // _vector_size(part, pages.dtype) for part in parts)
    written = ops.launch(
        _kernel,
        (slots, parts, scales[: len(parts)]),
        updated=[buffer.reshape(-1, math.prod(buffer.shape[2:])) for buffer in pages.buffers],
        name="write_kv",
        grid={"block": -(-vectors // _VECTORS)},
        interpret=interpret,
    )
    return pages.with_buffers(
        *(new.reshape(old.shape) for new, old in zip(written, pages.buffers, strict=True))
    )


def _vector_size(part: Any, pool_type: Any) -> int:
    return math.gcd(part.shape[1], 16 // max(part.dtype.itemsize, pool_type.itemsize))


def _kernel(
    slots: ops.Ref, parts: list[ops.Ref], scales: list[ops.Ref | None], *pools: ops.Ref
) -> None:
    # All loads come before any store, so that their latencies overlap.
    loaded = []
    for part, pool in zip(parts, pools, strict=True):
        size = _vector_size(part, pool.dtype)
        layout, per_token = ops.row_layout(1, size), jnp.int32(part.shape[1] // size)
        vector = lax.axis_index("block") * _VECTORS + ops.row_numbers(_VECTORS, layout)
        token, column = lax.div(vector, per_token), lax.rem(vector, per_token) * size
        slot = jnp.where(token < slots.shape[0], ops.gather(slots, token, layout), -1)
        values = ops.gather(part, token, layout, start=column, width=size)
        loaded.append((slot, values, layout, column))
    for pool, scale, (slot, values, layout, column) in zip(pools, scales, loaded, strict=True):
        if scale is not None:
            values = values.astype(jnp.float32) / scale[0]
        if values.dtype != pool.dtype:
            values = values.astype(jnp.float32)
            is_fp8 = pool.dtype.itemsize == 1
            values = ops.saturate(values, pool.dtype) if is_fp8 else values.astype(pool.dtype)
        ops.scatter(pool, slot, values, layout, start=column)
