"""Steps that are prepared but not yet committed. A sequence is in at most one."""

import contextlib
from collections.abc import Iterator

import numpy as np

from kvjax.errors import KVJaxError, SequenceError
from kvjax.manager.sequences import Members, Sequence, SequenceTable
from kvjax.manager.steps import Step
from kvjax.manager.work import Work


class OpenSteps:
    def __init__(self, table: SequenceTable) -> None:
        self.table = table
        self.steps: list[Step] = []

    def add(self, step: Step) -> Step:
        if step._needs.num_tokens:
            self.steps.append(step)
        return step

    def close(self, step: Step, status: str) -> None:
        step._status = status
        if step in self.steps:
            self.steps.remove(step)

    def cancel(self, step: Step) -> None:
        self._check_own(step)
        if step._status != "cancelled":
            self.check_prepared(step)
            if step._reservation.updates_state_in_place() and not step.begun_in_torch:
                self.table.log.drop(step.number)
            self._undo(step)

    def _undo(self, step: Step) -> None:
        step._reservation.undo(step._reservation.live_mask())
        self.close(step, "cancelled")

    def cancel_all(self) -> None:
        for step in list(self.steps):
            self.cancel(step)

    @contextlib.contextmanager
    def replacing(self, members: Members) -> Iterator[None]:
        """Cancel the steps that have any of these sequences, unless their successor is refused."""
        before, dropped, in_place = list(self.steps), [], []
        for step in before:
            if _mask(step, members.rows).any():
                dropped.append((step, step._reservation.restore_point()))
                in_place += [step.number] * step._reservation.updates_state_in_place()
                self._undo(step)
        try:
            yield
        except KVJaxError:
            for step, restore in reversed(dropped):
                restore()
                step._status = "prepared"
            self.steps = before
            raise
        for number in in_place:
            self.table.log.drop(number)

    def check_ids(self, work: Work) -> np.ndarray | None:
        """Refuse ids that nobody has. If any may be on the device, say whose samples are there."""
        overlap, (seqs, rows) = self.table.overlap, work.members
        outstanding = work.starts - self.table.known[rows]
        if work.drafts is None and not np.count_nonzero(outstanding >= 0):
            return None
        was_in_previous = overlap.was_in_previous(rows, self.steps[-1].number if self.steps else 0)
        overlap.check(seqs, outstanding, was_in_previous)
        return was_in_previous

    def withdraw(self, seq: Sequence) -> bool:
        """Take a sequence out of its open step, if it has one. The others can still commit."""
        found = self.find(seq)
        if found is not None:
            step, mask = found
            step._booking = step._reservation  # A shortcut commits all or none.
            step._booking.undo(mask)
            if not step._reservation.live_mask().any():
                self.steps.remove(step)
        return found is not None

    def have_drafts(self) -> bool:
        return any(step._reservation.work.drafts is not None for step in self.steps)

    def check_prepared(self, step: Step) -> None:
        self._check_own(step)
        if step._status == "committed":
            raise SequenceError(f"{step} was committed already.")
        if step._status == "cancelled":
            raise SequenceError(
                f"{step} was cancelled, by cancel() or by preparing one of its sequences again. "
                "To overlap steps, commit each as soon as it is dispatched."
            )

    def check_idle(self, seq: Sequence, action: str) -> None:
        self.table.check_running(seq)
        if self.find(seq) is not None:
            raise SequenceError(f"{seq} cannot be {action} until its step is committed.")

    def check_no_draft_ids(self, seq: Sequence) -> None:
        if (found := self.find(seq)) is not None:
            drafts = found[0]._reservation.work.drafts
            if drafts is not None and (drafts.ids[found[1]] >= 0).any():
                raise SequenceError(f"Commit the drafts of {seq} before appending to it.")

    def _check_own(self, step: Step) -> None:
        if not isinstance(step, Step):
            raise SequenceError(f"Expected a Step from prepare(), not {type(step).__name__}.")
        if step._table is not self.table:
            raise SequenceError(f"{step} belongs to another CacheManager.")

    def find(self, seq: Sequence) -> tuple[Step, np.ndarray] | None:
        for step in self.steps:
            reservation = step._reservation
            mask = (reservation.work.members.rows == seq._row) & reservation.live_mask()
            if mask.any():
                return step, mask
        return None


def _mask(step: Step, rows: np.ndarray) -> np.ndarray:
    return np.isin(step._reservation.work.members.rows, rows) & step._reservation.live_mask()
