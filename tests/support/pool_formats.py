"""The number formats in plain NumPy, written from their definitions and not from the codecs."""

import ml_dtypes
import numpy as np

from kvjax.planning.dtypes import NUMBER_FORMATS

E4M3 = ml_dtypes.float8_e4m3fn
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fp4_codes(x):
    """Each value's four bits, and each block's exponent."""
    blocks = np.asarray(x, np.float64).reshape(*x.shape[:-1], -1, 16)
    exponent = np.ceil(np.log2(np.maximum(np.abs(blocks).max(-1) / 6, 1e-10)))
    distance = np.abs(np.abs(blocks / 2 ** exponent[..., None])[..., None] - FP4_VALUES)
    nearest = 7 - distance[..., ::-1].argmin(-1)  # Of two equally near, the larger.
    return nearest + 8 * (blocks < 0), exponent


def fp4_bytes(x):
    codes, exponent = fp4_codes(x)
    codes = codes.reshape(x.shape)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).astype("u1"), (exponent + 127).astype("u1")


def fp8_blocks(x):
    """e4m3 values and float32 scales, for blocks of up to 128."""
    x = np.asarray(x, np.float32)
    blocks = x.reshape(*x.shape[:-1], -1, min(128, x.shape[-1]))
    scale = np.abs(blocks).max(-1) / np.float32(448)
    inverse = np.float32(1) / np.where(scale > 0, scale, np.float32(1))
    return np.clip(blocks * inverse[..., None], -448, 448).astype(E4M3).reshape(x.shape), scale


def nsa_bytes(row, rank):
    latent, scale = fp8_blocks(row[..., :rank])
    parts = latent, scale, row[..., rank:].astype(ml_dtypes.bfloat16)
    return np.concatenate([np.ascontiguousarray(part).view("u1") for part in parts], axis=-1)


def through_fp8_blocks(x):
    values, scale = fp8_blocks(x)
    return values.astype(np.float64) * scale.repeat(x.shape[-1] // scale.shape[-1], axis=-1)


def through_nsa(row, rank):
    rope = row[..., rank:].astype(ml_dtypes.bfloat16).astype(np.float64)
    return np.concatenate([through_fp8_blocks(row[..., :rank]), rope], axis=-1)


def through(x, kv_dtype, scale=1.0):
    """What is left of `x` after it was stored in this format."""
    if kv_dtype == "fp4":
        codes, exponent = fp4_codes(x)
        values = FP4_VALUES[codes % 8] * np.where(codes < 8, 1, -1) * 2 ** exponent[..., None]
        return values.reshape(x.shape)
    dtype = np.dtype(NUMBER_FORMATS[kv_dtype].kernel_dtype)
    limit = float(ml_dtypes.finfo(dtype).max)
    scaled = np.clip(np.asarray(x, np.float32) / np.float32(scale), -limit, limit)
    return scaled.astype(dtype).astype(np.float64) * scale
