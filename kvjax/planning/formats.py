"""Which buffers hold each format, in each kv dtype, on each platform."""

import dataclasses
import functools
import math

import numpy as np

from kvjax.errors import InvalidArgumentError, PlanError, UnsupportedError
from kvjax.planning.dtypes import (
    TPU_LANES,
    TPU_PLATFORMS,
    TPU_SUBLANES,
    UNQUANTIZED,
    canonical_dtype,
    canonical_platform,
    stored_dtype,
)
from kvjax.planning.layers import MHA, MLA, Format, RecurrentState, StateTensor
from kvjax.planning.layout import Buffer, PoolLayout
from kvjax.planning.limits import MAX_INDEX, MAX_LAYERS, MAX_PAGE_SIZE, check_int

FP4_BLOCK = 16
"""Consecutive fp4 values that share a scale byte."""
NSA_BLOCK = 128
"""Consecutive fp8 values of an NSA row or index key that share a float32 scale."""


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
) -> PoolLayout:
    """Decide the arrays of a pool. `num_pages` includes the reserved page 0."""
    if not isinstance(format, Format):
        raise InvalidArgumentError(f"A format is MHA, MLA or RecurrentState, not {format!r}.")
    num_layers = check_int("num_layers", num_layers, 1, MAX_LAYERS)
    num_pages = check_int("num_pages (with the reserved page)", num_pages, 2, MAX_INDEX)
    page_size = check_int("page_size", page_size, 1, MAX_PAGE_SIZE)
    dtype, platform = canonical_dtype(kv_dtype), canonical_platform(platform)
    if isinstance(format, RecurrentState):
        format, page_size = _resolve_state(format, dtype), 1
    num_slots = num_layers * num_pages * page_size
    if num_slots > MAX_INDEX:
        raise PlanError(
            f"Pool {name!r} would have {num_slots:,} slots over its {num_layers} layers; slots are "
            f"int32, so the limit is {MAX_INDEX:,}. Use fewer pages."
        )
    buffers = _buffers(format, page_size, dtype, platform)
    if platform in TPU_PLATFORMS:
        # The buffer that the kernels read has a layout of its own. Coded rows are bytes.
        has_packed_rows = buffers[0].name == "kv" and buffers[0].dtype != "uint8"
        buffers = (*buffers[:has_packed_rows], *map(_in_whole_tiles, buffers[has_packed_rows:]))
    return PoolLayout(
        name, format, dtype, platform, num_layers, num_pages, page_size, buffers, num_groups
    )


def table_shape(num_rows: int, num_columns: int, platform: str) -> tuple[int, int]:
    """The shape of a request table with room for these: on TPU, whole tiles."""
    if platform in TPU_PLATFORMS:
        return _round_up(num_rows, TPU_SUBLANES), _round_up(num_columns, TPU_LANES)
    return num_rows, num_columns


@functools.lru_cache(maxsize=256)
def payload_bytes(format: Format, kv_dtype: str) -> int:
    """One layer's bytes for a token, or for a state, with block scales but without padding."""
    return sum(buffer.page_bytes for buffer in _buffers(format, 1, kv_dtype, "cpu"))


def _buffers(format: Format, page_size: int, kv_dtype: str, platform: str) -> tuple[Buffer, ...]:
    if isinstance(format, MHA):
        return _mha_buffers(format, page_size, kv_dtype, platform)
    if isinstance(format, MLA):
        rows = _mla_buffers(format, page_size, kv_dtype, platform)
        return rows + _index_buffers(format, page_size, kv_dtype, platform)
    return tuple(
        Buffer(name, tensor.shape, stored_dtype(tensor.dtype, platform), tensor.shard_axis)
        for name, tensor in _resolve_state(format, kv_dtype).tensors.items()
    )


def _mha_buffers(format: MHA, page_size: int, kv_dtype: str, platform: str) -> tuple[Buffer, ...]:
    rows = (page_size, format.num_kv_heads)
    widths = {"k": format.head_dim, "v": format.v_head_dim}
    if kv_dtype == "fp4":
        if format.heavy_channel_num:
            raise UnsupportedError("Double sparsity does not work in fp4. Use fp8 or bf16.")
        return _fp4_buffers(rows, widths, shard_axis=1)
    if format.heavy_channel_num:
        widths["label"] = format.heavy_channel_num
    stored = stored_dtype(kv_dtype, platform)
    buffers = tuple(Buffer(name, (*rows, width), stored, 1) for name, width in widths.items())
    if platform in TPU_PLATFORMS:
        return (_packed_heads(format, page_size, stored), *buffers[2:])
    return buffers


def _packed_heads(format: MHA, page_size: int, stored: str) -> Buffer:
    """K and V in one buffer, in whole 32-bit rows of whole lanes, which a TPU's DMA can address."""
    pack = _packing(stored)
    width = max(format.head_dim, format.v_head_dim)
    num_rows = format.num_kv_heads * (1 if 2 * width <= TPU_LANES else 2)
    shape = (page_size, -(-num_rows // pack), pack, _round_up(width, TPU_LANES))
    return Buffer("kv", shape, stored, 1)


def _in_whole_tiles(buffer: Buffer) -> Buffer:
    """A TPU stores other shapes with their axes permuted, and copies the pool to index them."""
    shape, pack = buffer.page_shape, _packing(buffer.dtype)
    if len(shape) > 1 and not shape[-1] % TPU_LANES and not shape[-2] % (TPU_SUBLANES * pack):
        return buffer
    flat = (-(-math.prod(shape) // (pack * TPU_LANES)), pack, TPU_LANES)
    shard_axis = None if buffer.shard_axis is None else 0
    return Buffer(buffer.name, flat, buffer.dtype, shard_axis, content_shape=shape)


def _packing(stored: str) -> int:
    return 4 // np.dtype(stored).itemsize


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _mla_buffers(format: MLA, page_size: int, kv_dtype: str, platform: str) -> tuple[Buffer, ...]:
    rank, rope = format.kv_lora_rank, format.qk_rope_head_dim
    if format.index_head_dim and kv_dtype in ("fp8_e5m2", "fp4"):
        raise UnsupportedError(
            f"Sparse attention with index keys (NSA) does not work in {kv_dtype}. "
            "Use bf16 or fp8_e4m3."
        )
    if kv_dtype == "fp4":
        return _fp4_buffers((page_size, 1), {"kv": rank + rope}, shard_axis=None)
    if format.index_head_dim and format.packed_rows and kv_dtype == "fp8_e4m3":
        return (Buffer("kv", (page_size, 1, _scaled_bytes(rank) + 2 * rope), "uint8"),)
    stored = stored_dtype(kv_dtype, platform)
    if platform in TPU_PLATFORMS:
        pack = _packing(stored)
        shape = (-(-page_size // pack), pack, _round_up(rank + rope, TPU_LANES))
        return (Buffer("kv", shape, stored),)
    return (Buffer("kv", (page_size, 1, rank + rope), stored),)


def _index_buffers(format: MLA, page_size: int, kv_dtype: str, platform: str) -> tuple[Buffer, ...]:
    if not format.index_head_dim:
        return ()
    if format.fp8_index:
        return (Buffer("index", (page_size * _scaled_bytes(format.index_head_dim),), "uint8"),)
    stored = stored_dtype(_unquantized(kv_dtype), platform)
    return (Buffer("index", (page_size, 1, format.index_head_dim), stored),)


def _scaled_bytes(width: int) -> int:
    return width + 4 * -(-width // NSA_BLOCK)


def _fp4_buffers(
    rows: tuple[int, int], widths: dict[str, int], shard_axis: int | None
) -> tuple[Buffer, ...]:
    for width in widths.values():
        if width % FP4_BLOCK:
            raise UnsupportedError(
                f"fp4 has a scale per {FP4_BLOCK} values, so it cannot hold heads of size {width}. "
                "Use fp8."
            )
    return tuple(
        Buffer(name + suffix, (*rows, width // per_byte), "uint8", shard_axis)
        for suffix, per_byte in (("", 2), ("_scale", FP4_BLOCK))
        for name, width in widths.items()
    )


def _unquantized(kv_dtype: str) -> str:
    return kv_dtype if kv_dtype in UNQUANTIZED else "bf16"


def _resolve_state(state: RecurrentState, kv_dtype: str) -> RecurrentState:
    def resolve(tensor: StateTensor) -> StateTensor:
        dtype = _unquantized(kv_dtype) if tensor.dtype == "auto" else tensor.dtype
        return dataclasses.replace(tensor, dtype=dtype)

    temporal = state.temporal and resolve(state.temporal)
    return RecurrentState(tuple(map(resolve, state.conv)), temporal)
