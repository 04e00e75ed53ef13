"""The write to fp4 pools in Mosaic GPU. It stores the bytes that `FP4.encode` gives.

Each thread encodes two blocks: 16 bytes of codes, and two of scales.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.gpu_ops import THREADS, Ref
from kvjax.planning.number_formats.fp4 import BLOCK, SMALLEST_SCALE

RUN = 2 * BLOCK
"""A token's values in each pool must be a multiple of this."""
_LAYOUT = ops.row_layout(1, 4)
_EIGHTS = ops.row_layout(1, 8)
"""A word has eight codes."""
_LEAST_EXPONENT = math.ceil(math.log2(SMALLEST_SCALE)) + 127
_ONE, _SIX, _INFINITY = np.array([1, 6, np.inf], np.float32).view(np.int32).tolist()


def write_rows(
    pools: Sequence[Array], slots: Array, parts: Sequence[Array], *, interpret: bool
) -> tuple[Array, ...]:
    """Encode each part into those rows of two pools of bytes: its codes, and then its scales."""
    rows = [part.reshape(len(slots), -1) for part in parts]
    rows = [
        part if part.dtype in (jnp.bfloat16, jnp.float16) else part.astype("f") for part in rows
    ]
    return ops.launch(
        _kernel,
        (slots, rows),
        updated=pools,
        name="write_fp4",
        grid={"block": -(-max(part.size for part in rows) // (RUN * THREADS))},
        interpret=interpret,
    )


def _kernel(slots: Ref, parts: list[Ref], *pools: Ref) -> None:
    # All loads come before any store, so that their latencies overlap.
    loaded = []
    for part in parts:
        per_token = jnp.int32(part.shape[1] // RUN)
        number = lax.axis_index("block") * THREADS + ops.row_numbers(THREADS, _EIGHTS)
        token, run = lax.div(number, per_token), lax.rem(number, per_token)
        slot = jnp.where(token < slots.shape[0], ops.gather(slots, token, _EIGHTS), -1)
        eights = [
            ops.gather(part, token, _EIGHTS, start=run * RUN + first, width=8)
            for first in range(0, RUN, 8)
        ]
        loaded.append((slot, run, eights))
    for (slot, run, eights), codes, scales in zip(loaded, pools[::2], pools[1::2], strict=True):
        (low, first_words), (high, last_words) = _encode(eights[:2]), _encode(eights[2:])
        words = columns = ops.column_numbers((THREADS, 4), _LAYOUT)
        for column, word in enumerate(first_words + last_words):
            words = jnp.where(columns == column, ops.spread(word, 4, _LAYOUT), words)
        ops.scatter(codes, slot, words, _LAYOUT, start=4 * run)
        ops.scatter(scales, slot, (low | (high << 8)).astype(jnp.int16), _LAYOUT, start=run)


def _encode(eights: list[Array]) -> tuple[Array, list[Array]]:
    """A block's exponent, and a word of codes for each of its halves."""
    halves = [each.astype(jnp.float32) for each in eights]
    sizes = [lax.bitcast_convert_type(half, jnp.int32) & (2**31 - 1) for half in halves]
    largest = jnp.maximum(*sizes).max(axis=1)
    # The difference of two floats' bits, rounded up to whole exponents, is the least power of two
    # by which the one must be divided so as not to exceed the other.
    exponent = jnp.maximum(((largest - _SIX + (2**23 - 1)) >> 23) + 127, _LEAST_EXPONENT)
    exponent = jnp.where(largest < _INFINITY, exponent, 255)
    # For a block that is not finite this is minus infinity, which leaves only the signs.
    inverse = lax.bitcast_convert_type((254 - exponent) << 23, jnp.float32)
    words = []
    for half, size in zip(halves, sizes, strict=True):
        scaled = lax.bitcast_convert_type(size, jnp.float32) * ops.spread(inverse, 8, _EIGHTS)
        # From 1 on, a code is the exponent and first bit of the fraction, rounded by the second.
        rounded = (lax.bitcast_convert_type(scaled, jnp.int32) - (_ONE - (5 << 21))) >> 22
        small = (scaled >= 0.25).astype(jnp.int32) + (scaled >= 0.75).astype(jnp.int32)
        codes = jnp.where(scaled >= 1.0, rounded, small) + (half < 0.0).astype(jnp.int32) * 8
        shifts = 4 * ops.column_numbers(codes.shape, _EIGHTS)
        words.append((codes << shifts).sum(axis=1, dtype=jnp.int32))
    return exponent, words
