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

BLOCK = 16

_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
"""Halfway between the magnitudes that three bits stand for: 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
_SIGN = 8
_BIAS = 127
"""A scale byte is an exponent plus this, as in a float32."""
_MIN_SCALE = 94  # ceil(log2(1e-10)) + _BIAS
_NOT_FINITE = 255
_FRACTION_BITS = 23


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
        scale, is_finite = _block_scales(xp, blocks)
        magnitude = xp.abs(blocks) * _power_of_two(xp, 2 * _BIAS - scale)[..., None]
        codes = xp.cast(blocks < 0, "uint8") * _SIGN
        for midpoint in _MIDPOINTS:
            codes = codes + xp.cast(magnitude >= midpoint, "uint8")
        pairs = split_blocks(join_blocks(codes), 2)
        scale = xp.where(is_finite, scale, _NOT_FINITE)
        return pairs[..., 0] | (pairs[..., 1] << 4), xp.cast(scale, "uint8")

    def decode(self, xp: ArrayOps, parts: Sequence[Array], width: int) -> Array:
        """The result is bf16, which holds every fp4 value exactly."""
        packed, scale = parts
        codes = xp.stack([packed & 15, packed >> 4], -1).reshape(*scale.shape, BLOCK)
        index = xp.cast(codes & (_SIGN - 1), "float32")
        magnitude = xp.where(index < 5, index / 2, xp.where(index < 7, index - 2, 6))
        values = xp.where(codes >= _SIGN, -magnitude, magnitude)
        return xp.cast(join_blocks(values * _power_of_two(xp, scale)[..., None]), "bfloat16")


def _block_scales(xp: ArrayOps, blocks: Array) -> tuple[Array, Array]:
    """Each block's `ceil(log2(largest magnitude / 6)) + 127`, and whether the block is finite.

    It is read from the float's bits, because log2 is not exact at powers of two. The maximum is
    taken over those bits too, so that no platform can drop a NaN.
    """
    largest = xp.amax(xp.view(xp.abs(blocks), "int32"), -1)
    exponent, fraction = largest >> _FRACTION_BITS, largest & ((1 << _FRACTION_BITS) - 1)
    # 6 is 1.5 * 2**2, and the fraction of 1.5 is its highest bit alone.
    scale = exponent - 2 + xp.cast(fraction > 1 << (_FRACTION_BITS - 1), "int32")
    return xp.clip(scale, _MIN_SCALE, None), exponent != _NOT_FINITE


def _power_of_two(xp: ArrayOps, biased_exponent: Array) -> Array:
    return xp.view(xp.cast(biased_exponent, "int32") << _FRACTION_BITS, "float32")
