"""DeepSeek-V4's row: e4m3 with a power of two for every 64 values, and the rotary part in bf16."""

import dataclasses
from collections.abc import Sequence

from kvjax.errors import UnsupportedError
from kvjax.planning.number_formats.base import (
    Array,
    ArrayOps,
    NumberFormat,
    RowPart,
    join_blocks,
    split_blocks,
)
from kvjax.planning.number_formats.exponents import block_exponents, divide_by_power, power_of_two

BLOCK = 64
_E4M3_MAX = 448.0
_SMALLEST_AMAX = 1e-4
_SCALE_ALIGNMENT = 8


@dataclasses.dataclass(frozen=True)
class FP8PowerRow(NumberFormat):
    """A page has all of its rows' values first, and then their scale bytes, padded to eights."""

    num_quantized: int
    """The values at the start of a row that are e4m3."""

    name = "fp8_power_row"

    def parts(self, width: int) -> tuple[RowPart, ...]:
        if self.num_quantized % BLOCK:
            raise UnsupportedError(
                f"Packed fp8 rows have a scale per {BLOCK} values, so they cannot hold "
                f"{self.num_quantized}. Plan with nsa_packed_rows=False."
            )
        sections = 2 * width - self.num_quantized, self._scale_bytes
        return (RowPart(sum(sections), "uint8", sections=sections),)

    def encode(self, xp: ArrayOps, rows: Array) -> Sequence[Array]:
        blocks = split_blocks(xp.cast(rows[..., : self.num_quantized], "float32"), BLOCK)
        exponents = block_exponents(xp, blocks, _E4M3_MAX, _SMALLEST_AMAX / _E4M3_MAX)
        values = xp.cast(join_blocks(divide_by_power(xp, blocks, exponents)), "float8_e4m3fn")
        rope = xp.cast(rows[..., self.num_quantized :], "bfloat16")
        scales = xp.cast(exponents, "uint8")
        padding = [xp.zeros_like(scales[..., :1])] * (self._scale_bytes - scales.shape[-1])
        pieces = [xp.view(values, "uint8"), xp.view(rope, "uint8"), scales, *padding]
        return (xp.concatenate(pieces, -1),)

    def decode(self, xp: ArrayOps, parts: Sequence[Array], width: int) -> Array:
        (data,), count = parts, self.num_quantized
        end = 2 * width - count
        blocks = split_blocks(
            xp.cast(xp.view(data[..., :count], "float8_e4m3fn"), "float32"), BLOCK
        )
        values = blocks * power_of_two(xp, data[..., end : end + count // BLOCK])[..., None]
        rope = xp.view(data[..., count:end], "bfloat16")
        return xp.concatenate([xp.cast(join_blocks(values), "bfloat16"), rope], -1)

    @property
    def _scale_bytes(self) -> int:
        return -(-self.num_quantized // (BLOCK * _SCALE_ALIGNMENT)) * _SCALE_ALIGNMENT
