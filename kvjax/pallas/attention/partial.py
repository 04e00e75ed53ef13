"""Joining attention that was computed over separate sets of keys."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas.checks import as_floats


def merge_attention(parts: Sequence[tuple[ArrayLike, ArrayLike]]) -> tuple[Array, Array]:
    """Attention over all keys, from `(out [T, Hq, Dv], lse [T, Hq])` over disjoint sets of them.

    `lse` is the natural logarithm of the sum of `exp(score)`, as `return_lse=True` gives it. It is
    minus infinity where a part has no keys. Sinks count as keys, so give them to only one part.
    The merged `out` has the first part's type, and `lse` is float32.
    """
    is_list = isinstance(parts, list | tuple) and len(parts) > 0
    if not is_list or not all(isinstance(part, list | tuple) and len(part) == 2 for part in parts):
        raise InvalidArgumentError(
            "merge_attention takes a list of one or more (out, lse) pairs, each from a call with "
            "return_lse=True."
        )
    first = as_floats("out", parts[0][0], (None, None, None))
    outs = jnp.stack([as_floats("out", out, first.shape).astype(jnp.float32) for out, _ in parts])
    lses = jnp.stack(
        [as_floats("lse", lse, first.shape[:2]).astype(jnp.float32) for _, lse in parts]
    )
    peak = lses.max(axis=0, keepdims=True)
    weights = jnp.exp(lses - jnp.where(peak == -jnp.inf, 0, peak))
    total = weights.sum(axis=0)
    # Other libraries leave NaN in the output of a part without keys.
    weighted = jnp.where(weights[..., None] == 0, 0, outs * weights[..., None]).sum(axis=0)
    out = weighted / jnp.where(total == 0, 1, total)[..., None]
    return out.astype(first.dtype), peak[0] + jnp.log(total)
