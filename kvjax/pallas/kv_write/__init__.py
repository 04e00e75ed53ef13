"""Store new tokens' keys and values in their slots."""

import functools

import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import meshes
from kvjax.pallas.backends import Backend, Op
from kvjax.pallas.checks import as_floats, as_indices, as_scale
from kvjax.pallas.pages import KVPages, check_pages

_OP = Op(__name__, "write_kv")


def write_kv(
    pages: KVPages,
    slots: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None = None,
    *,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    backend: Backend | None = None,
    interpret: bool = False,
) -> KVPages:
    """Return `pages` with the tokens stored. Under `jit`, with `pages` donated, it is in place.

    Args:
        pages: the pool.
        slots: `[T]` distinct values of `page * page_size + offset`. Negative ones are padding.
        k: `[T, H, D]`. For latent pages, the whole rows `[T, 1, D]`.
        v: `[T, H, Dv]`. None for latent pages.
        k_scale: what keys are divided by first: a scalar, or `[H]`. fp8 saturates.
        v_scale: likewise for values.
        backend: runs or raises. By default, the fastest that supports the arguments.
        interpret: run a Pallas back end in its interpreter, on any device.
    """
    check_pages(pages)
    indices = as_indices("slots", slots, (None,), high=pages.num_pages * pages.page_size - 1)
    if isinstance(indices, np.ndarray) and np.any(np.diff(np.sort(indices[indices >= 0])) == 0):
        raise InvalidArgumentError("slots names a slot twice. Give padding tokens -1.")
    heads = (len(indices), pages.num_kv_heads)
    k = as_floats("k", k, (*heads, pages.head_dim))
    if pages.is_latent:
        if v is not None or v_scale is not None:
            raise InvalidArgumentError("Latent pages store k alone: leave out v and v_scale.")
    elif v is None:
        raise InvalidArgumentError("These pages store keys and values apart: pass v too.")
    else:
        v = as_floats("v", v, (*heads, pages.v_head_dim))
    scales = as_scale("k_scale", k_scale, heads[1]), as_scale("v_scale", v_scale, heads[1])
    if not len(indices):
        return pages
    axis, pool = meshes.heads_axis(pages), meshes.pool_specs(pages)
    new = PartitionSpec(None, axis)
    return meshes.on_each_device(
        functools.partial(_OP, backend=backend, interpret=interpret),
        (pages, indices, k, v, *scales),
        (pool, meshes.WHOLE, new, new, *meshes.by_head(scales, axis)),
        out=pool,
    )
