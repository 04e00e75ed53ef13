"""Reading and writing rows of a pool's buffer without ever copying the buffer.

On CPU and GPU these are a gather and a scatter. On TPU, XLA may change the layout of an array that
it gathers from or scatters into, which copies all of it. There, DMAs move the enclosing *units*
(the smallest parts that a DMA can address), and XLA works on those alone.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.padding import LANES, SUBLANES, pad_axis, round_up
from kvjax.pallas.targets import target_platform

_MAX_STAGED_BYTES = 32 << 20
_MAX_STAGED_UNITS = 1024

Index = tuple[Array, ...]
"""An array for each of a buffer's leading axes, all of one shape."""


def _gather(pages: Array, index: Index) -> Array:
    return pages.at[index].get(mode="clip")


def _scatter(pages: Array, index: Index, rows: Array) -> Array:
    return pages.at[index].set(rows, mode="drop", unique_indices=True)


@dataclasses.dataclass(frozen=True)
class Rows:
    """How an index addresses a buffer."""

    content_shape: tuple[int, ...] | None = None
    """If pages are stored flattened and padded, the shape of a page that indices refer to."""
    gather: Callable[[Array, Index], Array] = _gather
    scatter: Callable[[Array, Index, Array], Array] = _scatter
    """With `gather`, for rows that are not plain slices. It drops pages that are out of range."""
    interpret: bool = False
    """Use the TPU's DMA kernels on any device, in the interpreter."""

    def take(self, buffer: Array, index: Index) -> Array:
        """`buffer[index]`, with indices clipped to the buffer."""
        index = tuple(map(jnp.asarray, index))
        if self.content_shape is None and not self._uses_dma(buffer):
            return self.gather(buffer, index)
        take = jax.custom_batching.custom_vmap(self._take_staged)

        @take.def_vmap
        def _(size: int, batched: Any, buffer: Array, index: Index) -> tuple[Array, bool]:
            """A batch of indices is just a longer index, where Pallas would loop."""
            index = _broadcast(size, batched[1], index)
            if batched[0]:
                return lax.map(lambda args: take(*args), (buffer, index)), True
            return take(buffer, index), True

        return take(buffer, index)

    def put(self, buffer: Array, index: Index, rows: Array) -> Array:
        """`buffer` with `rows [n, ...]` at distinct indices. A negative page is padding."""
        if self.content_shape is None and not self._uses_dma(buffer):
            if len(rows) == 1:
                # XLA makes a slice update of one row, and may repeat that on a copy of the buffer.
                index = pad_axis(index[0], 0, 2, -1), *(pad_axis(part, 0, 2) for part in index[1:])
                rows = pad_axis(rows, 0, 2)
            return self.scatter(buffer, _drop_padding(index, len(buffer)), rows)
        depth = self._unit_depth(buffer, index)
        units = _unit_ids(buffer, index[:depth])
        units = jnp.where((index[0] >= 0) & (index[0] < len(buffer)), units, -1)
        if depth == len(index):
            return self._put_units(buffer, depth, units, self._stored(buffer, rows))

        def put_chunk(buffer: Array, chunk: Any) -> tuple[Array, None]:
            units, inner, rows = chunk
            # Each unit is staged once, in the order in which the rows first name it.
            first = jnp.argmax(units[:, None] == units[None], axis=1)
            place = jnp.cumsum(first == jnp.arange(len(units)))[first] - 1
            distinct = jnp.full_like(units, -1).at[place].set(units)
            staged = self._content(self._take_units(buffer, depth, distinct))
            inside = _drop_padding((jnp.where(units < 0, -1, place), *inner), len(staged))
            staged = self._stored(buffer, self.scatter(staged, inside, rows))
            return self._put_units(buffer, depth, distinct, staged), None

        return lax.scan(put_chunk, buffer, _chunks(buffer, depth, (units, index[depth:], rows)))[0]

    def _take_staged(self, buffer: Array, index: Index) -> Array:
        depth, shape = self._unit_depth(buffer, index), index[0].shape
        index = tuple(part.ravel() for part in index)
        units = _unit_ids(buffer, index[:depth])

        def take_chunk(chunk: Any) -> Array:
            staged = self._content(self._take_units(buffer, depth, chunk[0]))
            return self.gather(staged, (jnp.arange(len(staged)), *chunk[1]))

        if depth == len(index):
            rows = self._content(self._take_units(buffer, depth, units))
        else:
            chunks = _chunks(buffer, depth, (units, index[depth:]))
            rows = lax.collapse(lax.map(take_chunk, chunks), 0, 2)
        return rows[: len(units)].reshape(*shape, *rows.shape[1:])

    def _uses_dma(self, buffer: Array) -> bool:
        if not self.interpret and target_platform() != "tpu":
            return False
        if buffer.ndim < 3 or buffer.shape[-1] % LANES or buffer.dtype == jnp.float16:
            return False
        pack = 4 // buffer.dtype.itemsize
        return buffer.shape[-2] == pack or buffer.shape[-2] % (SUBLANES * pack) == 0

    def _unit_depth(self, buffer: Array, index: Index) -> int:
        """How many axes select a unit. A DMA cannot address part of the last two."""
        return 1 if self.content_shape is not None else min(len(index), buffer.ndim - 2, 2)

    def _take_units(self, buffer: Array, depth: int, units: Array) -> Array:
        """What a negative unit gives is undefined."""
        if not self._uses_dma(buffer):
            return _gather(buffer, (units,))
        from kvjax.pallas import rows_tpu  # Only a TPU pays for importing its Pallas.

        return rows_tpu.take_units(buffer, depth, units, self.interpret)

    def _put_units(self, buffer: Array, depth: int, units: Array, data: Array) -> Array:
        if not self._uses_dma(buffer):
            return _scatter(buffer, _drop_padding((units,), len(buffer)), data)
        from kvjax.pallas import rows_tpu

        return rows_tpu.put_units(buffer, depth, units, data, self.interpret)

    def _content(self, units: Array) -> Array:
        if self.content_shape is None:
            return units
        flat = lax.collapse(units, 1)[:, : math.prod(self.content_shape)]
        return flat.reshape(len(units), *self.content_shape)

    def _stored(self, buffer: Array, units: Array) -> Array:
        if self.content_shape is None:
            return units
        flat = pad_axis(lax.collapse(units, 1), 1, math.prod(buffer.shape[1:]))
        return flat.reshape(len(units), *buffer.shape[1:])


def _drop_padding(index: Index, num_pages: int) -> Index:
    """Send each padding row to a page of its own past the end.

    Negative indices would wrap, and a scatter is several times faster if its indices are unique.
    """
    page, *within = index
    return jnp.where(page < 0, num_pages + jnp.arange(len(page), dtype=page.dtype), page), *within


def _unit_ids(buffer: Array, index: Index) -> Array:
    return jnp.ravel_multi_index(index, buffer.shape[: len(index)], mode="clip").astype(jnp.int32)


def _broadcast(size: int, batched: tuple[bool, ...], index: Index) -> Index:
    return tuple(
        part if is_batched else lax.broadcast(part, (size,))
        for part, is_batched in zip(index, batched, strict=True)
    )


def _chunks(buffer: Array, depth: int, arrays: tuple[Any, ...]) -> Any:
    """Cut unit ids, and the arrays beside them, into chunks whose units are cheap to stage."""
    count, unit_bytes = len(arrays[0]), math.prod(buffer.shape[depth:]) * buffer.dtype.itemsize
    size = max(min(count, _MAX_STAGED_UNITS, _MAX_STAGED_BYTES // unit_bytes), 1)

    def cut(array: Array, fill: int = 0) -> Array:
        return pad_axis(array, 0, round_up(count, size), fill).reshape(-1, size, *array.shape[1:])

    return cut(arrays[0], -1), *jax.tree.map(cut, arrays[1:])
