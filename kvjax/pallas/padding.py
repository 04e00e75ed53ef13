"""Rounding shapes up to what the hardware wants."""

from typing import Any

import jax.numpy as jnp
from jax import Array

LANES = 128
"""The width of a TPU vector register, and so of a tile."""
SUBLANES = 8
"""The height of a TPU tile of 32-bit numbers."""


def round_up(size: Any, multiple: int) -> Any:
    return (size + multiple - 1) // multiple * multiple


def pad_axis(array: Array, axis: int, size: int, value: int = 0) -> Array:
    """Extend `array` to `size` along `axis`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, size - array.shape[axis])
    return jnp.pad(array, widths, constant_values=value) if size != array.shape[axis] else array
