"""The layouts and dense attention in NumPy, written without any of the code under test."""

import ml_dtypes
import numpy as np

from kvjax.pallas import KVPages

DTYPES = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp8_e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "fp8_e5m2": np.dtype(ml_dtypes.float8_e5m2),
}


def make_pages(k, v, *, packed, as_bits=False):
    """Lay out `k [N, P, H, D]` and `v`. For MLA, `v` is the number of value columns."""
    dtype = k.dtype
    stored = f"uint{8 * dtype.itemsize}" if as_bits else dtype
    num_pages, page_size, heads, dim = k.shape
    pack = 4 // dtype.itemsize
    if isinstance(v, int) and not packed:
        return KVPages.latent(k.view(stored), v_head_dim=v, dtype=dtype)
    if isinstance(v, int):
        kv = np.zeros((num_pages, -(-page_size // pack), pack, -(-dim // 128) * 128), dtype)
        for token in range(page_size):
            kv[:, token // pack, token % pack, :dim] = k[:, token, 0]
        sizes = {"page_size": page_size, "head_dim": dim, "v_head_dim": v}
        return KVPages.packed_latent(kv.view(stored), dtype=dtype, **sizes)
    if not packed:
        return KVPages.split(k.view(stored), v.view(stored), dtype=dtype)
    v_dim = v.shape[3]
    narrow = max(dim, v_dim) <= 64
    rows, width = (heads, 128) if narrow else (2 * heads, -(-max(dim, v_dim) // 128) * 128)
    kv = np.zeros((num_pages, page_size, -(-rows // pack), pack, width), dtype)
    for head in range(heads):
        k_row, v_row, v_start = (head, head, 64) if narrow else (2 * head, 2 * head + 1, 0)
        kv[:, :, k_row // pack, k_row % pack, :dim] = k[:, :, head]
        kv[:, :, v_row // pack, v_row % pack, v_start : v_start + v_dim] = v[:, :, head]
    sizes = {"num_kv_heads": heads, "head_dim": dim, "v_head_dim": v_dim}
    return KVPages.packed(kv.view(stored), dtype=dtype, **sizes)


def by_head(scale):
    return np.float32(scale)[:, None] if isinstance(scale, tuple) else np.float32(scale or 1)


def quantize(values, dtype, scale=None):
    """`scale` is None, a number, or one for each head of `values [T, H, D]`."""
    values = values.astype(np.float32) / by_head(scale)
    if dtype.itemsize == 1:
        limit = float(ml_dtypes.finfo(dtype).max)
        values = values.clip(-limit, limit)
    return values.astype(dtype)


def poison(shape, dtype, rng):
    """NaN, and infinities where the type has them."""
    return np.array([np.nan, np.inf, -np.inf]).astype(dtype)[
        rng.integers(3, size=shape, dtype="u1")
    ]


def dense_attention(q, k, v, visible, *, scale, soft_cap=None, sinks=None, bias=None, lse=False):
    """One sequence in float64: `q [T, Hq, D]`, `k [S, H, D]`, `v [S, H, Dv]`, `visible [T, S]`.

    `bias [Hq, T, S]` is added to the capped scores. With `lse`, the log-sum-exp is returned too.
    """
    q, k, v = (x.astype(np.float64).swapaxes(0, 1) for x in (q, k, v))
    heads, num_queries = q.shape[:2]
    scores = q.reshape(len(k), -1, num_queries, q.shape[2]) @ k[:, None].swapaxes(2, 3) * scale
    if soft_cap is not None:
        scores = soft_cap * np.tanh(scores / soft_cap)
    if bias is not None:
        scores = scores + bias.reshape(scores.shape)
    scores = np.where(visible, scores, -np.inf)
    sink = -1e300 if sinks is None else np.maximum(sinks.astype(np.float64), -1e300)
    sink = np.broadcast_to(sink, heads).reshape(len(k), -1, 1, 1)
    peak = np.maximum(scores.max(axis=3, keepdims=True, initial=-np.inf), sink)
    weights = np.exp(scores - peak)
    total = weights.sum(axis=3, keepdims=True) + np.exp(sink - peak)
    out = (weights / total @ v[:, None]).reshape(heads, num_queries, v.shape[2]).swapaxes(0, 1)
    log_total = np.where(peak > -1e300, peak + np.log(total), -np.inf)
    return (out, log_total.reshape(heads, num_queries).T) if lse else out
