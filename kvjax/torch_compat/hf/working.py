"""The dense keys and values that a model attends to while its cache is in use.

transformers' attention takes `[rows, heads, columns, width]`. Gathering that from pages at every
token would cost more than the attention does, so it is gathered once and then grows in place.
"""

import torch
from torch import Tensor

_SPARE_COLUMNS = 128


class Columns:
    """One layer's keys, values or the like, `[rows, ..., columns, width]`, from column `start`."""

    filled_at: int
    """If the cache is cropped to fewer columns than this, a part of a window may be missing."""
    _buffer: Tensor

    def __init__(self, held: Tensor, start: int, num_new: int) -> None:
        self._move(held, start, num_new + _SPARE_COLUMNS)

    def view(self, first: int, end: int) -> Tensor:
        return self._buffer.narrow(-2, first - self._start, end - first)

    def append(self, states: Tensor, past: int, first: int, first_kept: int) -> Tensor:
        """Write `states` after column `past`, and view all from `first` on.

        Columns before `first_kept` may be let go.
        """
        end = past + states.shape[-2]
        if end > self._end:
            self._move(self.view(first_kept, past), first_kept, end - past + _SPARE_COLUMNS)
        buffer, start = self._buffer, self._start
        buffer[..., past - start : end - start, :] = states
        return buffer[..., first - start : end - start, :]

    def select(self, rows: Tensor) -> None:
        with torch.inference_mode(False):
            self._buffer = self._buffer.index_select(0, rows.to(self._buffer.device))

    def keep_only(self, first: int, end: int) -> None:
        self._move(self.view(first, end), first, 0)

    def _move(self, held: Tensor, start: int, room: int) -> None:
        *outer, count, width = held.shape
        # A tensor made in inference mode could not be written in a later call outside it.
        with torch.inference_mode(False):
            buffer = held.new_empty(*outer, count + room, width)
        buffer.narrow(-2, 0, count).copy_(held)
        self._buffer, self._start = buffer, start
        self.filled_at, self._end = start + count, start + count + room
