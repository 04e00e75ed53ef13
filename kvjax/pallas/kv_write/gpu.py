"""The KV write in Mosaic GPU: each thread moves, and quantises, a few 16-byte vectors."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas import targets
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
    if any(_row_size(pages, buffer) * pages.dtype.itemsize % 4 for buffer in pages.buffers):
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
    parts = [part for part in (k, v) if part is not None]
    if not _encodes_itself(pages, parts, (k_scale, v_scale)):
        parts, k_scale, v_scale = list(pages.encode(k, v, k_scale, v_scale)), None, None
    pools = [buffer.reshape(-1, _row_size(pages, buffer)) for buffer in pages.buffers]
    written = write_rows(pools, slots, parts, (k_scale, v_scale), interpret=interpret)
    return pages.with_buffers(
        *(new.reshape(old.shape) for new, old in zip(written, pages.buffers, strict=True))
    )


def write_rows(
    pools: list[Array],
    slots: Array,
    parts: list[Array],
    scales: tuple[Array | None, ...] = (),
    *,
    interpret: bool,
) -> tuple[Array, ...]:
    """Store each part, over its scale if it has one, in those rows of its pool."""
    parts = [part.reshape(len(slots), -1) for part in parts]
    divisors = [None if scale is None else scale.reshape(1) for scale in scales]
    vectors = max(part.size // _vector_size(part, pools[0].dtype) for part in parts)
    return ops.launch(
        _kernel,
        (slots, parts, (divisors + [None] * len(parts))[: len(parts)]),
        updated=pools,
        name="write_kv",
        grid={"block": -(-vectors // _VECTORS)},
        interpret=interpret,
    )


def _row_size(pages: KVPages, buffer: Array) -> int:
    """Of one token in `buffer`."""
    return math.prod(buffer.shape[1:]) // pages.page_size


def _encodes_itself(pages: KVPages, parts: list[Array], scales: tuple[Array | None, ...]) -> bool:
    """Whether the kernel converts the numbers. If not, XLA does, and the kernel moves them."""
    # Cards before Ada have no instruction that rounds to fp8.
    can_round = pages.dtype.itemsize > 1 or targets.card().capability >= (8, 9)
    return (
        can_round
        and pages.layout in ("split", "latent")
        and all(part.dtype.itemsize > 1 and part.size // len(part) % 2 == 0 for part in parts)
        and all(scale is None or scale.size == 1 for scale in scales)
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
