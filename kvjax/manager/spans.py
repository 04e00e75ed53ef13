"""A run of columns in each of several rows, as one NumPy index."""

from typing import Any

import numpy as np


class Spans:
    """Columns `[starts[i], ends[i])` of row `rows[i]`; `array[spans.index]` concatenates them."""

    __slots__ = ("counts", "index", "total")
    index: tuple[Any, Any]

    def __init__(self, rows: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        self.counts = counts = ends - starts
        if len(rows) == 1:
            self.total = int(counts[0])
            self.index = (rows[0], slice(starts[0], ends[0]))
            return
        self.total = int(np.add.reduce(counts))
        if self.total == len(used := counts.nonzero()[0]):
            self.index = (rows[used], starts[used])
        else:
            columns = np.arange(self.total) + (ends - counts.cumsum()).repeat(counts)
            self.index = (rows.repeat(counts), columns)

    def columns(self) -> np.ndarray:
        columns = self.index[1]
        return np.arange(columns.start, columns.stop) if isinstance(columns, slice) else columns
