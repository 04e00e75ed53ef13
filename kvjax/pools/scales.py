"""Keeps fp8 scales from changing under stored rows, which would then read as other numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kvjax.errors import InvalidArgumentError
from kvjax.planning.layout import PoolLayout
from kvjax.pools.array_ops import reinterpret
from kvjax.pools.checks import is_traced
from kvjax.pools.storage import Buffers


def refuse_change(layout: PoolLayout, buffers: Buffers, old: Array, new: Array) -> Array:
    """Return `new`, unless it differs from `old` for a layer that holds rows.

    That raises. Traced code cannot, so there the layer's scales become NaN.
    """
    refused = _changed_under_rows(layout, buffers, old, new)
    if is_traced(refused):
        return jnp.where(refused[:, None], jnp.nan, new)
    if np.any(np.asarray(refused)):
        raise InvalidArgumentError(
            f"Pool {layout.name!r} holds rows that were quantised with its present fp8 scales, so "
            "they cannot change. Set the scales on a new cache, and reset any manager."
        )
    return new


@functools.partial(jax.jit, static_argnums=0)
def _changed_under_rows(layout: PoolLayout, buffers: Buffers, old: Array, new: Array) -> Array:
    is_changed = (old != new).any(axis=1)

    def holds_rows() -> Array:
        by_layer = functools.reduce(jnp.logical_or, (_is_written(layout, b) for b in buffers))
        # Groups that share the pool each have a row of scales for each of its layers.
        return by_layer[np.arange(len(old)) % layout.num_layers]

    return is_changed & lax.cond(is_changed.any(), holds_rows, lambda: is_changed)


def _is_written(layout: PoolLayout, buffer: Array) -> Array:
    """By layer. A new pool is all zeros, and `testing.poison` sets all bits."""
    bits = reinterpret(buffer, f"uint{8 * buffer.dtype.itemsize}")
    by_page = ((bits != 0) & (~bits != 0)).any(axis=tuple(range(1, bits.ndim)))
    return by_page.reshape(-1, layout.num_layers, layout.num_pages)[:, :, 1:].any(axis=(0, 2))
