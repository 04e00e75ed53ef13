"""Turns states that span pages of KV into the blocks that a pool of state would give, and back.

So the host tier, storage and other processes see no difference between the two.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.recurrent.states import States
from kvjax.planning.plans import Plan
from kvjax.pools.states import striped_states

Tensors = tuple[tuple[int, int], ...]
"""For each block, its pool and its place among the buffers of that pool's layout."""


@functools.partial(jax.jit, static_argnums=(2, 3))
@jax.named_scope("kvjax.gather_pages")
def gather_states(arrays: list[Array], pages: Array, plan: Plan, tensors: Tensors) -> list[Array]:
    """A block for each tensor, out of one device's KV. `pages` has a row for each state."""

    def take(pool: int, buffer: int) -> Array:
        def take_layer(layer: Array) -> Array:
            return _states(arrays, pages, plan, pool, buffer, layer).take(_slots(pages))

        return jax.vmap(take_layer, out_axes=1)(jnp.arange(plan.pools[pool].num_layers))

    return [take(*tensor) for tensor in tensors]


@functools.partial(jax.jit, static_argnums=(3, 4), donate_argnums=0)
@jax.named_scope("kvjax.scatter_pages")
def scatter_states(
    arrays: list[Array], pages: Array, blocks: list[Array], plan: Plan, tensors: Tensors
) -> list[Array]:
    def put_layer(tensor: tuple[int, int], block: Array, layer: Array, arrays: Any) -> list[Array]:
        states = _states(arrays, pages, plan, *tensor, layer)
        return list(states.write(_slots(pages), block[:, layer]).buffers)

    for tensor, block in zip(tensors, blocks, strict=True):
        put = functools.partial(put_layer, tensor, block)
        arrays = lax.fori_loop(0, block.shape[1], put, arrays)
    return arrays


def _slots(pages: Array) -> Array:
    """The rows of `pages` stand for slots. One of the reserved page is padding."""
    return jnp.where(pages[:, 0] > 0, jnp.arange(len(pages), dtype=jnp.int32), -1)


def _states(
    arrays: list[Array], pages: Array, plan: Plan, pool: int, buffer: int, layer: Array
) -> States:
    stripes, tensor = plan.pool_stripes[pool], plan.pools[pool].buffers[buffer]
    assert stripes is not None
    size = plan.pools[stripes.pool].num_pages
    found = striped_states(
        stripes, pool, tensor, layer, buffers=arrays, num_pages=size, table=pages
    )
    return dataclasses.replace(found, dtype=tensor.dtype)
