"""Steps that are prepared but not yet committed. A sequence is in at most one."""

from kvjax.errors import SequenceError
from kvjax.manager.order import StepLog
from kvjax.manager.sequence import SequenceState
from kvjax.manager.work import Work
from kvjax.prefix.tree import Tree


class OpenSteps:
    def __init__(self, tree: Tree, log: StepLog) -> None:
        self.tree, self.log = tree, log
        self.works: list[Work] = []
        """Oldest first."""

    def is_busy(self, seq: SequenceState) -> bool:
        return bool(self.works) and any(work.index_of(seq) is not None for work in self.works)

    def have_withdrawals(self) -> bool:
        """Whether a step has lost a sequence. It may yet run, and write to pages that are free."""
        return any(work.withdrawn for work in self.works)

    def may_append(self) -> bool:
        """Whether committing any of them could add ids to a sequence."""
        return any(work.drafts or work.num_steps for work in self.works)

    def overlapping(self, rows: list[int]) -> list[Work]:
        """The steps that have any of these rows' sequences."""
        wanted = set(rows)
        return [
            work
            for work in self.works
            if any(row in wanted and i not in work.withdrawn for i, row in enumerate(work.rows))
        ]

    def close(self, work: Work, status: str) -> None:
        work.status = status
        if work in self.works:
            self.works.remove(work)

    def cancel(self, work: Work, may_have_run: bool = False) -> None:
        """Free a step's pages. Unless it `may_have_run`, the cache will object if it did."""
        if work in self.works:
            if not may_have_run and work.updates_state_in_place(self.tree):
                self.log.drop(work.number)
            work.free_pages(self.tree)
        self.close(work, "cancelled")

    def forget_all(self) -> None:
        """Cancel every step without freeing its pages, as all are about to be free."""
        for work in self.works:
            work.status = "cancelled"
        self.works = []

    def withdraw(self, seq: SequenceState) -> bool:
        """Take a sequence out of its open step, if it has one. The others can still commit."""
        for work in self.works:
            if (index := work.index_of(seq)) is not None:
                work.withdraw(self.tree, index)
                if len(work.withdrawn) == len(work.rows):
                    self.works.remove(work)
                return True
        return False

    def check_idle(self, seq: SequenceState, action: str) -> None:
        if self.is_busy(seq):
            raise SequenceError(f"{seq} cannot be {action} until its step is committed.")

    def check_no_ids_due(self, seq: SequenceState) -> None:
        """If a commit will append ids to the sequence, no others may come first."""
        for work in self.works:
            if (index := work.index_of(seq)) is not None and work.appends_at_commit(index):
                what = "drafts" if work.drafts else "loop"
                raise SequenceError(f"Commit the {what} of {seq} before appending to it.")
