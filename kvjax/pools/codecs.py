"""Number formats that pack values and their scales into bytes. All work on the last axis."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from kvjax.pallas.padding import pad_axis
from kvjax.planning.formats import FP4_BLOCK, NSA_BLOCK

E4M3_MAX = 448.0

_FP4_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_MIN_FP4_SCALE = 94  # ceil(log2(1e-10)) + 127
_NOT_FINITE = 255
_MANTISSA_BITS = 23
_ONE = 1 << _MANTISSA_BITS


def reinterpret(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The same bits as another type of the same width."""
    return x if x.dtype == dtype else lax.bitcast_convert_type(x, dtype)


def to_bytes(x: jax.Array) -> jax.Array:
    """`[..., n]` of any type as uint8 `[..., n * itemsize]`."""
    return lax.bitcast_convert_type(x, jnp.uint8).reshape(
        *x.shape[:-1], x.shape[-1] * x.dtype.itemsize
    )


def from_bytes(data: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The inverse of `to_bytes`."""
    itemsize = jnp.dtype(dtype).itemsize
    return lax.bitcast_convert_type(data if itemsize == 1 else _blocks(data, itemsize), dtype)


def encode_fp4(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`[..., n]` as uint8 codes `[..., n / 2]` and power-of-two scales `[..., n / 16]`.

    Ties round away from zero. A block with a NaN or an infinity decodes to no finite value.
    """
    blocks = _blocks(x.astype(jnp.float32), FP4_BLOCK)
    # ceil(log2(amax / 6)) from the bits of amax, since log2 is not exact at powers of two.
    # The maximum is taken over integers, so that no platform can drop a NaN.
    amax = reinterpret(reinterpret(jnp.abs(blocks), jnp.int32).max(axis=-1), jnp.float32)
    exponent, mantissa = _split_float(amax)
    scale = jnp.maximum(exponent - 2 + (mantissa > 3 * _ONE // 2), _MIN_FP4_SCALE)
    magnitude = jnp.abs(blocks) * _power_of_two(254 - scale)[..., None]
    codes = jnp.where(blocks < 0, jnp.uint8(8), jnp.uint8(0))
    for midpoint in _FP4_MIDPOINTS:
        codes += (magnitude >= midpoint).astype(jnp.uint8)
    pairs = _blocks(codes.reshape(x.shape), 2)
    scale = jnp.where(exponent == _NOT_FINITE, _NOT_FINITE, scale)
    return pairs[..., 0] | (pairs[..., 1] << 4), scale.astype(jnp.uint8)


def decode_fp4(packed: jax.Array, scale: jax.Array) -> jax.Array:
    """The inverse of `encode_fp4`, in bf16, which holds every fp4 value exactly."""
    codes = jnp.stack([packed & 15, packed >> 4], axis=-1).reshape(*scale.shape, FP4_BLOCK)
    index = (codes & 7).astype(jnp.float32)
    magnitude = jnp.where(index < 5, index / 2, jnp.where(index < 7, index - 2, 6))
    values = jnp.where(codes >= 8, -magnitude, magnitude) * _power_of_two(scale)[..., None]
    return _unblock(values).astype(jnp.bfloat16)


def num_fp8_blocks(width: int) -> int:
    return -(-width // NSA_BLOCK)


def encode_fp8_blocks(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`[..., n]` as e4m3 `[..., n]` and float32 scales `[..., ceil(n / 128)]`."""
    blocks = _fp8_blocks(x)
    scale = _divide(jnp.abs(blocks).max(axis=-1), jnp.float32(E4M3_MAX))
    has_inverse = scale >= jnp.finfo(jnp.float32).smallest_normal
    inverse = _divide(jnp.float32(1), jnp.where(has_inverse, scale, 1))
    values = jnp.clip(blocks * inverse[..., None], -E4M3_MAX, E4M3_MAX)
    return _unblock(values)[..., : x.shape[-1]].astype(jnp.float8_e4m3fn), scale


def decode_fp8_blocks(values: jax.Array, scale: jax.Array) -> jax.Array:
    """The inverse of `encode_fp8_blocks`, in float32."""
    return _unblock(_fp8_blocks(values) * scale[..., None])[..., : values.shape[-1]]


def encode_nsa_row(row: jax.Array, kv_lora_rank: int) -> jax.Array:
    """An MLA row as bytes: the latent in e4m3, its scales in float32, the rope part in bf16."""
    latent, scale = encode_fp8_blocks(row[..., :kv_lora_rank])
    rope = row[..., kv_lora_rank:].astype(jnp.bfloat16)
    return jnp.concatenate([to_bytes(latent), to_bytes(scale), to_bytes(rope)], axis=-1)


def decode_nsa_row(data: jax.Array, kv_lora_rank: int) -> jax.Array:
    """The inverse of `encode_nsa_row`, in float32."""
    rope_start = kv_lora_rank + 4 * num_fp8_blocks(kv_lora_rank)
    latent = decode_fp8_blocks(
        from_bytes(data[..., :kv_lora_rank], jnp.float8_e4m3fn),
        from_bytes(data[..., kv_lora_rank:rope_start], jnp.float32),
    )
    rope = from_bytes(data[..., rope_start:], jnp.bfloat16)
    return jnp.concatenate([latent, rope.astype(jnp.float32)], axis=-1)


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


def _fp8_blocks(x: jax.Array) -> jax.Array:
    padded = pad_axis(x.astype(jnp.float32), -1, num_fp8_blocks(x.shape[-1]) * NSA_BLOCK)
    return _blocks(padded, NSA_BLOCK)


def _blocks(x: jax.Array, size: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _unblock(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
