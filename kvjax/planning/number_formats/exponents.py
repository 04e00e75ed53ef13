"""Scales that are powers of two. One is kept as its exponent plus 127, as in a float32."""

import math

import numpy as np

from kvjax.planning.number_formats.base import Array, ArrayOps

_BIAS = 127
_NOT_FINITE = 255
_FRACTION_BITS = 23
_FRACTION = (1 << _FRACTION_BITS) - 1


def block_exponents(xp: ArrayOps, blocks: Array, largest: float, smallest_scale: float) -> Array:
    """For each float32 block, the least scale under which no magnitude exceeds `largest`.

    It is read from the floats' bits, because log2 is not exact at powers of two. The maximum is
    taken over those bits too, so that no platform can drop a NaN: such a block's scale is 255.
    """
    bits, limit = xp.amax(xp.view(xp.abs(blocks), "int32"), -1), np.float32(largest).view("int32")
    exponent, limit_exponent = bits >> _FRACTION_BITS, int(limit) >> _FRACTION_BITS
    rounds_up = xp.cast(bits & _FRACTION > int(limit) & _FRACTION, "int32")
    least = math.ceil(math.log2(smallest_scale)) + _BIAS
    scale = xp.clip(exponent - limit_exponent + _BIAS + rounds_up, least, None)
    return xp.where(exponent == _NOT_FINITE, _NOT_FINITE, scale)


def power_of_two(xp: ArrayOps, exponents: Array) -> Array:
    """The scales as float32. That of a block which was not finite is infinite."""
    return xp.view(xp.cast(exponents, "int32") << _FRACTION_BITS, "float32")


def divide_by_power(xp: ArrayOps, blocks: Array, exponents: Array) -> Array:
    return blocks * power_of_two(xp, 2 * _BIAS - exponents)[..., None]
