"""A prepared step, as the caller sees it."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np

from kvjax.errors import InvalidArgumentError, SequenceError
from kvjax.manager.forward_mode import ForwardMode
from kvjax.manager.inputs import StepInputs
from kvjax.manager.packing import BucketIndex, Needs, repack
from kvjax.manager.reservation import Reservation
from kvjax.manager.sequences import Sequence, SequenceTable
from kvjax.manager.spans import Spans
from kvjax.planning.buckets import Bucket
from kvjax.planning.plans import Plan


class Shortcut(Protocol):
    """What a step from `shortcuts.py` has in place of a reservation."""

    def as_reservation(self) -> Reservation: ...

    def settle(self, number: int) -> None:
        """Commit the step, which must still have all of its sequences."""


class Step:
    """One forward pass, from `CacheManager.prepare`.

    A jitted step needs only `inputs`. The other arrays describe the same step on the host, without
    padding, for engines with kernels of their own.
    """

    __slots__ = (
        "_booking",
        "_buckets",
        "_general",
        "_needs",
        "_status",
        "_table",
        "begun_in_torch",
        "inputs",
        "number",
    )

    def __init__(
        self,
        buckets: BucketIndex,
        table: SequenceTable,
        inputs: StepInputs,
        needs: Needs,
        booking: Reservation | Shortcut,
    ) -> None:
        self.inputs = inputs
        self.number = table.log.number if needs.num_tokens else 0
        """Counts the manager's steps from 1; 0 for an idle step."""
        self.begun_in_torch = False
        """Such a step's kernels may not have run, so `cancel` takes the caller's word for it."""
        self._buckets, self._table, self._needs, self._booking = buckets, table, needs, booking
        self._general: Reservation | None = None
        self._status = "prepared"

    @property
    def plan(self) -> Plan:
        return self._buckets.plan

    @property
    def is_prepared(self) -> bool:
        """Whether the step is neither committed nor cancelled."""
        return self._status == "prepared"

    @property
    def _reservation(self) -> Reservation:
        if isinstance(self._booking, Reservation):
            return self._booking
        if self._general is None:
            self._general = self._booking.as_reservation()
        return self._general

    @property
    def seqs(self) -> tuple[Sequence, ...]:
        return tuple(self._reservation.work.members.seqs)

    @property
    def bucket(self) -> Bucket:
        return self.inputs.bucket

    @property
    def mode(self) -> ForwardMode:
        return ForwardMode(int(self.inputs.unpack().counts[3]))

    @property
    def num_tokens(self) -> int:
        """Tokens and drafts, without padding."""
        return self._needs.num_tokens

    @property
    def token_ids(self) -> np.ndarray:
        """`[bucket.num_tokens]`, padded with 0. Ids that have not arrived yet are negative."""
        return self.inputs.unpack().token_ids

    @property
    def seq_lens(self) -> np.ndarray:
        """Each sequence's length with this step's tokens and drafts."""
        return self._reservation.work.ends.astype(np.int32)

    @property
    def query_start_loc(self) -> np.ndarray:
        """Where each sequence's tokens start among the step's, and then their total."""
        work = self._reservation.work
        return np.cumulative_sum(work.ends - work.starts, dtype=np.int32, include_initial=True)

    @property
    def positions(self) -> np.ndarray:
        """Each token's position. A draft in a tree lies one past its parent."""
        work = self._reservation.work
        positions = Spans(work.members.rows, work.starts, work.ends).columns().astype(np.int32)
        if work.drafts is not None and work.drafts.is_tree:
            lens, _, parents, _ = work.drafts
            depths = np.zeros((len(lens), parents.shape[1] + 1), np.intp)
            for i in range(parents.shape[1]):
                depths[:, i + 1] = depths[np.arange(len(lens)), parents[:, i] + 1] + 1
            order = np.arange(parents.shape[1])
            used = order < lens[:, None]
            index = (self.query_start_loc[1:] - lens)[:, None] + order
            positions[index[used]] = (work.bases[:, None] - 1 + depths[:, 1:])[used]
        return positions

    @property
    def span_ends(self) -> np.ndarray:
        """For each token of an image that attends both ways, where that image ends; otherwise 0."""
        ends = self._reservation.work.span_ends
        return np.zeros(self.num_tokens, np.int32) if ends is None else ends.copy()

    def slots(self, group: int | str = 0) -> np.ndarray:
        """Where each token's KV goes in a paged group: `page * page_size + offset`."""
        table, work = self._table, self._reservation.work
        t = self._track(group, table.paged)
        spans = Spans(work.members.rows, work.starts, work.ends)
        columns, offsets = np.divmod(spans.columns(), table.page_size)
        pages = table.pages[t][spans.index[0], columns]
        return (pages * table.page_size + offsets).astype(np.int32)

    def page_table(self, group: int | str = 0) -> np.ndarray:
        """`[sequences, pages]` of a group, with 0 before the window and past the end."""
        table, work = self._table, self._reservation.work
        t, rows = self._track(group, table.tables), work.members.rows
        lens = table.encoder_len[rows] if t in table.encoders else work.ends
        ends = -(-lens // table.page_size)
        columns = np.arange(ends.max(initial=0))
        held = columns < ends[:, None]
        if t in table.sliding:
            held &= columns >= table.first[t][rows, None]
        return table.pages[t][rows, : len(columns)].astype(np.int32) * held

    def _track(self, group: int | str, allowed: list[int]) -> int:
        if self._status != "prepared" or self._reservation.live is not None:
            raise SequenceError(
                "A step's pages can be read only until it is committed or cancelled, or one of "
                "its sequences is released."
            )
        names = {t: self.plan.groups[t].name for t in allowed}
        for t, name in names.items():
            if group in (t, name):
                return t
        raise InvalidArgumentError(f"Group {group!r} is not one of those with such pages: {names}.")

    def __repr__(self) -> str:
        return (
            f"Step({self.mode.name}, {len(self.seqs)} sequences, {self.num_tokens} tokens "
            f"padded to {self.bucket.num_tokens}, {self._status})"
        )


def stack_inputs(steps: Iterable[Step]) -> StepInputs:
    """Pad the steps of data-parallel replicas to one bucket, and stack them in that order."""
    steps = list(steps)
    if not steps or not all(isinstance(step, Step) for step in steps):
        raise InvalidArgumentError("stack_inputs takes one Step per replica; see prepare([], []).")
    buckets = steps[0]._buckets
    if any(step.plan.buckets != buckets.plan.buckets for step in steps):
        raise InvalidArgumentError("The steps come from managers with different plans.")
    bucket = buckets.choose_common([step._needs for step in steps])
    return StepInputs(np.stack([repack(step.inputs, bucket) for step in steps]), bucket)
