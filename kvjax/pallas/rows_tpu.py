"""Moves units between a buffer and a list of them by DMA, from HBM to HBM.

A unit is `buffer[i]` at depth 1 and `buffer[i, j]` at depth 2, and is named by its flat number.
Units that fill a whole page move in one DMA. Negative units are skipped.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvjax.pallas.padding import pad_axis
from kvjax.pallas.tpu_common import IN_HBM, MAX_SCALARS, output_like, tpu_call

_UNITS_IN_FLIGHT = 512
_UNITS_PER_CALL = MAX_SCALARS // 2


def take_units(buffer: Array, depth: int, units: Array, interpret: bool) -> Array:
    parts = [
        _move(buffer, depth, units[start : start + _UNITS_PER_CALL], None, interpret)
        for start in range(0, len(units), _UNITS_PER_CALL)
    ]
    return jnp.concatenate(parts or [jnp.zeros((0, *buffer.shape[depth:]), buffer.dtype)])


def put_units(buffer: Array, depth: int, units: Array, data: Array, interpret: bool) -> Array:
    for start in range(0, len(units), _UNITS_PER_CALL):
        part = slice(start, start + _UNITS_PER_CALL)
        buffer = _move(buffer, depth, units[part], data[part], interpret)
    return buffer


def _move(buffer: Array, depth: int, units: Array, data: Array | None, interpret: bool) -> Array:
    """Write `data` to the units, or without it, read them."""
    count, per_page = len(units), buffer.shape[1] if depth == 2 else 1
    breaks = jnp.cumsum(jnp.diff(units, prepend=units[:1]) != 1)
    breaks_ahead = pad_axis(breaks[per_page - 1 :], 0, count, -1)
    fills_page = (units >= 0) & (units % per_page == 0) & (breaks_ahead == breaks)
    inputs = [buffer] if data is None else [data, buffer]
    return tpu_call(
        functools.partial(_kernel, depth=depth, writing=data is not None),
        name="take_units" if data is None else "put_units",
        out_type=output_like(
            buffer, (count, *buffer.shape[depth:]) if data is None else buffer.shape
        ),
        interpret=interpret,
        aliased_input=None if data is None else 3,
        num_scalar_prefetch=2,
        grid=(1,),
        in_specs=[IN_HBM] * len(inputs),
        out_specs=IN_HBM,
        scratch_shapes=[pltpu.SemaphoreType.DMA((2,))],
    )(units, fills_page.astype(jnp.int32), *inputs)


def _kernel(units_ref: Any, fills_page_ref: Any, *refs: Any, depth: int, writing: bool) -> None:
    source_ref, *_, target_ref, semaphores = refs
    list_ref, buffer_ref = (source_ref, target_ref) if writing else (target_ref, source_ref)
    count, per_page = list_ref.shape[0], buffer_ref.shape[1] if depth == 2 else 1

    def visit(index: Array, *, wait: bool) -> Array:
        """Start or await the copy that begins at `index` of the list; give the next such index."""
        unit, whole = units_ref[index], fills_page_ref[index] == 1

        def copy(size: int, semaphore: Any) -> None:
            listed = list_ref.at[pl.ds(index, size)]
            if depth == 1:
                stored = buffer_ref.at[pl.ds(unit, size)]
            else:
                stored = buffer_ref.at[
                    lax.div(unit, per_page), pl.ds(lax.rem(unit, per_page), size)
                ]
            ends = (listed, stored) if writing else (stored, listed)
            dma = pltpu.make_async_copy(*ends, semaphore)
            (dma.wait if wait else dma.start)()

        if count >= per_page:
            pl.when(whole)(lambda: copy(per_page, semaphores.at[0]))
        if per_page > 1:
            pl.when(~whole & (unit >= 0))(lambda: copy(1, semaphores.at[1]))
        return index + jnp.where(whole, per_page, 1)

    def copy_some(first: Array) -> Array:
        end = jnp.minimum(first + _UNITS_IN_FLIGHT, count)
        lax.while_loop(lambda i: i < end, functools.partial(visit, wait=False), first)
        return lax.while_loop(lambda i: i < end, functools.partial(visit, wait=True), first)

    lax.while_loop(lambda first: first < count, copy_some, jnp.int32(0))
