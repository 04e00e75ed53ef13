"""Finds a tensor of recurrent state: in its own pool, or in the pages of KV that it spans."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.padding import pad_axis, round_up
from kvjax.pallas.recurrent.states import States
from kvjax.planning.layout import Buffer
from kvjax.planning.stripes import Stripes


def striped_states(
    stripes: Stripes,
    pool: int,
    tensor: Buffer,
    layer: Any,
    *,
    buffers: Sequence[Array],
    num_pages: int,
    table: Array,
) -> States:
    """One layer's `tensor` of the state pool `pool`.

    Args:
        buffers: those of the pool `stripes.pool` on one device, which has `num_pages` pages.
        table: `[slots, stripes.span]`, each slot's pages.
    """
    first, stride = stripes.place(pool, tensor.name)
    start = jnp.asarray([first + layer * stride], jnp.int32)
    own = tuple(buffers[: stripes.num_buffers])
    return States(own, start, tensor.row_shape, tensor.element_dtype, table, num_pages)


def write_together(slots: Array, tensors: Sequence[tuple[States, Array]]) -> States:
    """Store all of a layer's striped tensors, each with its values, in one scatter.

    With a scatter each, the first need not wait for the reads of the others, and XLA would copy
    the pool to keep them apart.
    """
    parts = []
    for states, values in tensors:
        flat, count = lax.collapse(values.astype(states.dtype), 1), len(states.buffers)
        flat = pad_axis(flat, 1, round_up(flat.shape[1], count))
        words = flat.reshape(len(slots), count, -1).view(jnp.uint16)
        parts.append(pad_axis(words, 2, states.padded_bytes // 2))
    block = jnp.concatenate(parts, axis=2)
    whole = dataclasses.replace(tensors[0][0], shape=block.shape[1:], dtype="uint16")
    return whole.write(slots, block)
