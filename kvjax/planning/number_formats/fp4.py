"""Four bits for each value, and a power of two that scales each block of 16 values."""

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

BLOCK = 16

_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
"""Halfway between the magnitudes that three bits stand for: 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
_SIGN = 8
SMALLEST_SCALE = 1e-10


@dataclasses.dataclass(frozen=True)
class FP4(NumberFormat):
    """Ties round away from zero. A block with a NaN or an infinity decodes to no finite value."""

    name = "fp4"
    unsupported_fields = ("label", "index")

    def parts(self, width: int) -> tuple[RowPart, ...]:
        if width % BLOCK:
            raise UnsupportedError(
                f"fp4 has a scale per {BLOCK} values, so it cannot hold heads of size {width}. "
                "Use fp8."
            )
        return RowPart(width // 2, "uint8"), RowPart(width // BLOCK, "uint8", "_scale")

    def encode(self, xp: ArrayOps, rows: Array) -> Sequence[Array]:
        blocks = split_blocks(xp.cast(rows, "float32"), BLOCK)
        scale = block_exponents(xp, blocks, 6, SMALLEST_SCALE)
        magnitude = divide_by_power(xp, xp.abs(blocks), scale)
        codes = xp.cast(blocks < 0, "uint8") * _SIGN
        for midpoint in _MIDPOINTS:
            codes = codes + xp.cast(magnitude >= midpoint, "uint8")
        pairs = split_blocks(join_blocks(codes), 2)
        return pairs[..., 0] | (pairs[..., 1] << 4), xp.cast(scale, "uint8")

    def decode(self, xp: ArrayOps, parts: Sequence[Array], width: int) -> Array:
        """The result is bf16, which holds every fp4 value exactly."""
        packed, scale = parts
        codes = xp.stack([packed & 15, packed >> 4], -1).reshape(*scale.shape, BLOCK)
        index = xp.cast(codes & (_SIGN - 1), "float32")
        magnitude = xp.where(index < 5, index / 2, xp.where(index < 7, index - 2, 6))
        values = xp.where(codes >= _SIGN, -magnitude, magnitude)
        return xp.cast(join_blocks(values * power_of_two(xp, scale)[..., None]), "bfloat16")
