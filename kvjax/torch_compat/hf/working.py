"""The dense keys and values that a model attends to while its cache is in use.

transformers' attention takes `[rows, heads, columns, width]`. Gathering that from pages at every
token would cost more than the attention does, so it is gathered once and then grows in place.
"""

import torch
from torch import Tensor

_SPARE_COLUMNS = 128


class Columns:
    """One layer's keys, values or the like, `[rows, ..., columns, width]`, from column `start`."""

    _buffer: Tensor

    def __init__(self, held: Tensor, start: int, num_new: int) -> None:
        self._move(held, start, num_new + _SPARE_COLUMNS)

    def view(self, first: int, end: int) -> Tensor:
        return self._buffer.narrow(-2, first - self._start, end - first)

    def serves(self, past: int) -> bool:
        """False once the cache is cropped to before this was filled: a window may be missing."""
        return past >= self._filled_at

    def put(self, states: Tensor, column: int, first_needed: int) -> None:
        """Write `states` from `column` on. Columns before `first_needed` may be let go."""
        end = column + states.shape[-2]
        if end > self._end:
            self._move(self.view(first_needed, column), first_needed, end - column + _SPARE_COLUMNS)
        self.view(column, end).copy_(states)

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
        self._filled_at, self._end = start + count, start + count + room
