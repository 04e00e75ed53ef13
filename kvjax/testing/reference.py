"""Attention the slow and obvious way, in NumPy."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas.checks import as_floats, as_indices, as_mask


def dense_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    lens: Sequence[int] | ArrayLike | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    chunk: int | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> np.ndarray:
    """What `kvjax.attend` should give, in float64: `[T, Hq, Dv]`.

    The keys `k [N, H, D]` and values are one sequence, and `q [T, Hq, D]` its last `T` tokens.
    The other options are those of `attend`. A query that sees no key gives zeros.

    Args:
        lens: makes the rows several whole sequences, end to end and then padding, as in a first
            prefill step. `T` must equal `N`.
        chunk: a query sees only the keys since the last multiple of this.
        mask: `[T, N]` or `[T, Hq, N]`, False where a key is hidden besides.
    """
    keys = np.asarray(as_floats("k", k, (None, None, None)), np.float64)
    values = np.asarray(as_floats("v", v, (*keys.shape[:2], None)), np.float64)
    queries = np.asarray(as_floats("q", q, (None, None, keys.shape[2])), np.float64)
    num_tokens, num_heads, dim = queries.shape
    if num_heads % keys.shape[1]:
        raise InvalidArgumentError(
            f"{num_heads} query heads cannot share {keys.shape[1]} KV heads."
        )
    visible = _visible(num_tokens, len(keys), lens, causal, window, chunk)[:, None]
    if mask is not None:
        heads = (num_heads,) if np.ndim(mask) == 3 else ()
        given = np.asarray(as_mask("mask", mask, (num_tokens, *heads, len(keys))))
        visible = visible & (given if heads else given[:, None])
    # Rows that take no part may hold NaN.
    queries = np.where(visible.any(axis=2, keepdims=True), queries, 0)
    used, group = np.reshape(visible.any(axis=(0, 1)), (-1, 1, 1)), num_heads // keys.shape[1]
    keys, values = (np.where(used, part, 0).repeat(group, axis=1) for part in (keys, values))
    scores = np.einsum("thd,nhd->thn", queries, keys) * (dim**-0.5 if scale is None else scale)
    if soft_cap is not None:
        scores = soft_cap * np.tanh(scores / soft_cap)
    extra = np.full((num_tokens, num_heads, 1), np.finfo(np.float64).min)
    if sinks is not None:
        extra[:] = np.asarray(as_floats("sinks", sinks, (num_heads,)), np.float64)[:, None]
    logits = np.concatenate([np.where(visible, scores, -np.inf), extra], axis=2)
    weights = np.exp(logits - logits.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    return np.einsum("thn,nhd->thd", weights[..., :-1], values)


def _visible(
    num_tokens: int,
    num_keys: int,
    lens: Sequence[int] | ArrayLike | None,
    causal: bool,
    window: int | None,
    chunk: int | None,
) -> np.ndarray:
    keys = np.arange(num_keys)
    queries = np.arange(num_keys - num_tokens, num_keys)[:, None]
    visible = np.ones((num_tokens, num_keys), bool)
    if lens is not None:
        counts = np.asarray(as_indices("lens", lens, (None,), low=0))
        if not counts.sum() <= num_tokens == num_keys:
            raise InvalidArgumentError(
                f"With lens, q and k need the same number of rows, at least {counts.sum()}; "
                f"they have {num_tokens} and {num_keys}."
            )
        starts = np.cumulative_sum(counts, include_initial=True)
        sequence = np.searchsorted(starts[1:], keys, side="right")
        visible = (sequence[:, None] == sequence) & (sequence < len(counts))
        keys = keys - starts[sequence]
        queries = keys[:, None]
    if causal:
        visible &= keys <= queries
    if window is not None:
        visible &= keys > queries - window
    if chunk is not None:
        visible &= keys // chunk == queries // chunk
    return visible
