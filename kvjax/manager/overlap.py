"""Which token ids a step may take from the device, before they have been appended."""

import numpy as np

from kvjax.errors import SequenceError

NO_SOURCE = -(2**30)
"""The id of a draft that the previous step's results do not hold. `fill_token_ids` leaves it."""


class Overlap:
    """The device has the samples of one step only: the one that was dispatched last.

    In a step's upload, an id that is among them is a *placeholder*: `-1 - i` for the sample of that
    step's sequence `i`. `newest_open` is the number of the newest uncommitted step, or 0.
    """

    def __init__(self, num_rows: int) -> None:
        self._num_rows = num_rows
        self._rows: np.ndarray | list[int] | None = None
        self._by_row: np.ndarray | None = None
        self._changes: dict[int, int] = {}
        """The placeholders of rows that have got another sequence, or another length, since."""
        self.commit([], 0, 0)

    def commit(self, rows: np.ndarray | list[int], number: int, num_drafts: int) -> None:
        """Note the newest step and its rows. An idle one has none, and samples for nobody."""
        if rows is not self._rows or self._changes:  # Otherwise the batch is the last one again.
            self._rows, self._by_row, self._changes = rows, None, {}
        self._number = number
        # After drafts, the ids of the step's own token and of those accepted may all come later.
        self._most_outstanding = num_drafts and num_drafts + 1

    def forget(self, row: int) -> None:
        """No step has sampled the next token of the sequence that is in this row now."""
        self._changes[row] = NO_SOURCE

    def copy(self, source: int, target: int) -> None:
        self._changes[target] = self.placeholder(source, 0)

    def placeholders(self, rows: np.ndarray, newest_open: int) -> np.ndarray:
        """Each row's placeholder, or `NO_SOURCE`."""
        if newest_open > self._number:
            return np.full(len(rows), NO_SOURCE)
        return self._table()[rows]

    def placeholder(self, row: int, newest_open: int) -> int:
        return NO_SOURCE if newest_open > self._number else self._table().item(row)

    def _table(self) -> np.ndarray:
        """The placeholder of every row. It is made only for a step that needs it."""
        if self._by_row is None:
            assert self._rows is not None
            self._by_row = np.full(self._num_rows, NO_SOURCE, np.int32)
            self._by_row[self._rows] = np.arange(-1, -1 - len(self._rows), -1)
        while self._changes:
            row, placeholder = self._changes.popitem()
            self._by_row[row], self._rows = placeholder, None
        return self._by_row

    def check(self, seq: object, num_outstanding: int, placeholder: int) -> None:
        """Refuse to run a token whose id is not known, unless the device has it.

        Args:
            num_outstanding: The sequence's computed tokens less its known ids.
        """
        if num_outstanding > self._most_outstanding:
            raise SequenceError(
                f"{seq} has already run a token whose id was never appended. Call append() with "
                "each sampled token, at most one step late."
            )
        if placeholder == NO_SOURCE:
            raise SequenceError(
                f"The next token of {seq} has not been appended, and the previous step did not "
                "sample it, so the device does not have it either. Call append() first."
            )
