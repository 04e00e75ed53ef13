"""The dense keys and values that a model attends to while its cache is in use.

transformers' attention takes `[rows, heads, columns, width]`. Gathering that from pages at every
token would cost more than the attention does, so it is gathered once and then grows in place.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvjax.errors import UnsupportedError

_SPARE_COLUMNS = 128


class Columns:
    """Fields of one layer, such as its keys and values, from column `start` on.

    Each is `[rows, ..., columns, width]`. They have one shape and lie one after another in one
    buffer, so that a token costs one kernel launch for them all.
    """

    filled_at: int
    """If the cache is cropped to fewer columns than this, a part of a window may be missing."""
    _buffer: Tensor

    def __init__(self, held: Sequence[Tensor], start: int, num_new: int) -> None:
        self._num_fields = len(held)
        self._move(held, start, num_new + _SPARE_COLUMNS)

    def views(self, first: int, end: int) -> Sequence[Tensor]:
        return self._buffer.narrow(-2, first - self._start, end - first).chunk(self._num_fields)

    def append(
        self, states: tuple[Tensor, ...], past: int, first: int, stored: int
    ) -> list[Tensor]:
        """Write each field's `states` after column `past`, and view all from `first` on.

        Columns before both `first` and `stored` may be let go.
        """
        *outer, count, width = states[0].shape
        if (outer, width) != self._form:  # `cat` would resize its output.
            raise UnsupportedError(
                f"A layer caches {[*outer, count, width]}, which does not go with its earlier "
                "columns. Use a new_cache()."
            )
        if past + count > self._end:
            kept = min(first, stored)
            self._move(self.views(kept, past), kept, count + _SPARE_COLUMNS)
        # This runs in each layer for each token, and `as_strided` is torch's quickest view.
        view, strides, start = self._buffer.as_strided, self._strides, self._start
        new = view((*self._outer, count, width), strides, (past - start) * width)
        torch.cat(states, out=new)
        shape, offset = (*outer, past + count - first, width), (first - start) * width
        return [view(shape, strides, field + offset) for field in self._offsets]

    def select(self, rows: Tensor) -> None:
        with torch.inference_mode(False):
            fields = self._buffer.unflatten(0, (self._num_fields, -1))
            self._use(fields.index_select(1, rows.to(fields.device)).flatten(0, 1))

    def keep_only(self, first: int, end: int) -> None:
        self._move(self.views(first, end), first, 0)

    def _move(self, held: Sequence[Tensor], start: int, room: int) -> None:
        num_rows, *inner, count, width = held[0].shape
        # A tensor made in inference mode could not be written in a later call outside it.
        with torch.inference_mode(False):
            buffer = held[0].new_empty(len(held) * num_rows, *inner, count + room, width)
        if count:
            torch.cat([*held], out=buffer.narrow(-2, 0, count))
        self._use(buffer)
        self._start, self.filled_at, self._end = start, start + count, start + count + room

    def _use(self, buffer: Tensor) -> None:
        *self._outer, _, width = buffer.shape
        num_rows, *inner = self._outer
        num_rows //= self._num_fields
        self._buffer, self._strides, self._form = (
            buffer,
            buffer.stride(),
            ([num_rows, *inner], width),
        )
        self._offsets = [field * num_rows * buffer.stride(0) for field in range(self._num_fields)]
