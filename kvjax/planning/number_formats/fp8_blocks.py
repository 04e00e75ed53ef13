"""The formats of DeepSeek's sparse attention (NSA): e4m3 with a float32 scale per 128 values."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from kvjax.planning.number_formats.base import (
    Array,
    ArrayOps,
    NumberFormat,
    RowPart,
    join_blocks,
    split_blocks,
)

BLOCK = 128

_E4M3_MAX = 448.0
_SMALLEST_SCALE = float(np.finfo(np.float32).smallest_normal)


@dataclasses.dataclass(frozen=True)
class FP8IndexKey(NumberFormat):
    """An index key as bytes: its values, then their scales. A page has all of its values first."""

    name = "fp8_index_key"

    def parts(self, width: int) -> tuple[RowPart, ...]:
        sections = width, _scale_bytes(width)
        return (RowPart(sum(sections), "uint8", sections=sections),)

    def encode(self, xp: ArrayOps, rows: Array) -> Sequence[Array]:
        return (xp.concatenate(_encode_blocks(xp, rows), -1),)

    def decode(self, xp: ArrayOps, parts: Sequence[Array], width: int) -> Array:
        return _decode_blocks(xp, parts[0], width)


@dataclasses.dataclass(frozen=True)
class FP8LatentRow(NumberFormat):
    """An MLA row as bytes: the latent's values, their scales, then the rotary part in bf16."""

    kv_lora_rank: int

    name = "fp8_latent_row"
    view_dtype = "float8_e4m3fn"

    def parts(self, width: int) -> tuple[RowPart, ...]:
        return (RowPart(self._rope_start + 2 * (width - self.kv_lora_rank), "uint8"),)

    def encode(self, xp: ArrayOps, rows: Array) -> Sequence[Array]:
        latent, rope = rows[..., : self.kv_lora_rank], rows[..., self.kv_lora_rank :]
        rope_bytes = xp.view(xp.cast(rope, "bfloat16"), "uint8")
        return (xp.concatenate([*_encode_blocks(xp, latent), rope_bytes], -1),)

    def decode(self, xp: ArrayOps, parts: Sequence[Array], width: int) -> Array:
        latent = _decode_blocks(xp, parts[0][..., : self._rope_start], self.kv_lora_rank)
        rope = xp.view(parts[0][..., self._rope_start :], "bfloat16")
        return xp.concatenate([latent, xp.cast(rope, "float32")], -1)

    @property
    def _rope_start(self) -> int:
        return self.kv_lora_rank + _scale_bytes(self.kv_lora_rank)


def _scale_bytes(width: int) -> int:
    return 4 * -(-width // BLOCK)


def _encode_blocks(xp: ArrayOps, rows: Array) -> list[Array]:
    """The bytes of the values, and the bytes of the scales."""
    blocks = _padded_blocks(xp, rows)
    largest = xp.amax(xp.abs(blocks), -1)
    scale = xp.divide(largest, xp.full_like(largest, _E4M3_MAX))
    inverse = xp.divide(xp.ones_like(scale), xp.where(scale >= _SMALLEST_SCALE, scale, 1))
    values = join_blocks(xp.clip(blocks * inverse[..., None], -_E4M3_MAX, _E4M3_MAX))
    values = xp.cast(values[..., : rows.shape[-1]], "float8_e4m3fn")
    return [xp.view(values, "uint8"), xp.view(scale, "uint8")]


def _decode_blocks(xp: ArrayOps, data: Array, width: int) -> Array:
    """float32 from the bytes of `width` values, which those of their scales follow."""
    values = xp.view(data[..., :width], "float8_e4m3fn")
    scale = xp.view(data[..., width:], "float32")
    return join_blocks(_padded_blocks(xp, values) * scale[..., None])[..., :width]


def _padded_blocks(xp: ArrayOps, rows: Array) -> Array:
    """float32 `[..., blocks, 128]`. Zeros fill up the last block."""
    rows = xp.cast(rows, "float32")
    if missing := -rows.shape[-1] % BLOCK:
        zeros = xp.broadcast_to(xp.zeros_like(rows[..., :1]), (*rows.shape[:-1], missing))
        rows = xp.concatenate([rows, zeros], -1)
    return split_blocks(rows, BLOCK)
