"""Which token ids a step may take from the device, before they have been appended."""

from collections.abc import Sequence

import numpy as np

from kvjax.errors import SequenceError

NO_SOURCE = -(2**30)
"""The id of a draft that the previous step's results do not hold. `fill_token_ids` leaves it."""


class Overlap:
    """The device has the samples of one step only: the one that was dispatched last."""

    def __init__(self, num_rows: int) -> None:
        self.last_step = np.zeros(num_rows, np.intp)
        """By row: the number of the step that computed its last token; 0 if none did."""
        self._previous = -1
        self._most_outstanding = 0

    def commit(self, number: int, num_drafts: int) -> None:
        """Note the newest step. `number` is 0 for an idle one, which samples for nobody."""
        self._previous = number or -1
        # After drafts, the ids of the step's own token and of those accepted may all come later.
        self._most_outstanding = num_drafts and num_drafts + 1

    def was_in_previous(self, rows: np.ndarray, newest_open: int = 0) -> np.ndarray:
        """For each row, whether the previous step's samples include its own."""
        return self.last_step[rows] == (self._previous if newest_open < self._previous else -1)

    def can_supply(self, rows: np.ndarray, outstanding: np.ndarray) -> bool:
        """Whether `check` is sure to pass, if no step is open."""
        is_recent = outstanding.item(outstanding.argmax()) <= self._most_outstanding
        return is_recent and np.count_nonzero(self.was_in_previous(rows)) == len(rows)

    def check(
        self, seqs: Sequence[object], outstanding: np.ndarray, was_in_previous: np.ndarray
    ) -> None:
        """Refuse a step that needs an id which neither the host nor the device has.

        Args:
            outstanding: Each sequence's computed tokens less its known ids. From 0 up, the id of
                its next token is not known.
        """
        if (is_forgotten := outstanding > self._most_outstanding).any():
            raise SequenceError(
                f"{seqs[int(is_forgotten.argmax())]} has already run a token whose id was never "
                "appended. Call append() with each sampled token, at most one step late."
            )
        if (is_lost := (outstanding >= 0) & ~was_in_previous).any():
            raise SequenceError(
                f"The next token of {seqs[int(is_lost.argmax())]} has not been appended, and the "
                "previous step did not sample it, so the device does not have it either. Call "
                "append() first."
            )
