"""Look up the last entry of each sequence's prefix."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from kvjax.pallas import meshes
from kvjax.pallas.backends import Backend, Op
from kvjax.pallas.checks import as_indices, as_table

_OP = Op(__name__, "get_last_loc")


def get_last_loc(
    req_to_token: ArrayLike,
    req_pool_indices: ArrayLike,
    prefix_lens: ArrayLike,
    *,
    backend: Backend | None = None,
    interpret: bool = False,
) -> Array:
    """Column `prefix_lens[i] - 1` of row `req_pool_indices[i]`, or -1 for an empty prefix.

    Args:
        req_to_token: int32 `[R, C]`.
        req_pool_indices: `[B]`.
        prefix_lens: `[B]`.
        backend: runs or raises. By default, the fastest that supports the arguments.
        interpret: run a Pallas back end in its interpreter, on any device.
    """
    table = as_table("req_to_token", req_to_token)
    rows = as_indices("req_pool_indices", req_pool_indices, (None,), low=0, high=len(table) - 1)
    lens = as_indices("prefix_lens", prefix_lens, rows.shape, low=0, high=table.shape[1])
    if not len(rows):
        return jnp.zeros(0, jnp.int32)
    meshes.check_whole("req_to_token", table)
    look_up = functools.partial(_OP, backend=backend, interpret=interpret)
    return meshes.on_each_device(look_up, (table, rows, lens), meshes.WHOLE, meshes.WHOLE)
