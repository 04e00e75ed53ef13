"""JAX's array functions, as number formats use them."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from kvjax.planning.number_formats.base import ArrayOps, join_blocks, split_blocks

_NOT_FINITE = 255
_MANTISSA_BITS = 23
_ONE = 1 << _MANTISSA_BITS


class _JaxOps(ArrayOps):
    def cast(self, x: jax.Array, dtype: str) -> jax.Array:
        return x.astype(dtype)

    def view(self, x: jax.Array, dtype: str) -> jax.Array:
        old, new = x.dtype.itemsize, jnp.dtype(dtype).itemsize
        if new > old:
            return reinterpret(split_blocks(x, new // old), dtype)
        return join_blocks(reinterpret(x, dtype)) if new < old else reinterpret(x, dtype)

    def divide(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return _divide(a, b)


JAX_OPS = _JaxOps(jnp)


def reinterpret(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The same bits as another type."""
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a / b` for float32 of at least 0, rounded as IEEE 754 says on every platform.

    XLA's own quotient may be off by a few units in the last place, which would change the bytes.
    """
    rough = a / b
    (a_exponent, top), (b_exponent, bottom) = _split_float(a), _split_float(b)
    is_smaller = (top < bottom).astype(jnp.int32)
    shift = _MANTISSA_BITS + is_smaller
    guess = top.astype(jnp.float32) / bottom.astype(jnp.float32) * _power_of_two(127 + shift)
    # Both terms overflow, but their difference is small and so comes out right.
    remainder = (top << shift) - guess.astype(jnp.int32) * bottom
    mantissa = guess.astype(jnp.int32) + (2 * remainder + bottom) // (2 * bottom)
    exponent = a_exponent - b_exponent + 127 - is_smaller
    exact = lax.bitcast_convert_type(((exponent - 1) << _MANTISSA_BITS) + mantissa, jnp.float32)
    exponents = jnp.stack(jnp.broadcast_arrays(a_exponent, b_exponent, exponent))
    return jnp.where(((exponents > 0) & (exponents < _NOT_FINITE)).all(axis=0), exact, rough)


def _split_float(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The biased exponent of `|x|`, and its mantissa with the leading 1."""
    bits = lax.bitcast_convert_type(jnp.abs(x), jnp.int32)
    return bits >> _MANTISSA_BITS, bits & (_ONE - 1) | _ONE


def _power_of_two(biased_exponent: jax.Array) -> jax.Array:
    bits = biased_exponent.astype(jnp.int32) << _MANTISSA_BITS
    return lax.bitcast_convert_type(bits, jnp.float32)
