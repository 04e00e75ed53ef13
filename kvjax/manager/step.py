"""A prepared step, as the caller sees it."""

from array import array
from collections.abc import Iterable

import numpy as np

from kvjax.errors import InvalidArgumentError, SequenceError
from kvjax.manager.buckets import Needs, repack
from kvjax.manager.forward_mode import ForwardMode
from kvjax.manager.inputs import StepInputs
from kvjax.manager.sequence import Sequence
from kvjax.manager.stepper import Stepper
from kvjax.manager.work import Work
from kvjax.planning.buckets import Bucket
from kvjax.planning.plans import Plan
from kvjax.prefix.rules.base import Holding, Rule


class Step:
    """One forward pass, from `CacheManager.prepare`.

    A jitted step needs only `inputs`. The other arrays describe the same step on the host, without
    padding, for engines with kernels of their own.
    """

    __slots__ = ("_needs", "_seqs", "_stepper", "_work", "begun_in_torch", "inputs")

    def __init__(
        self, stepper: Stepper, seqs: list[Sequence], work: Work, inputs: StepInputs, needs: Needs
    ) -> None:
        self.inputs = inputs
        self.begun_in_torch = False
        """Such a step's kernels may not have run, so `cancel` takes the caller's word for it."""
        self._stepper, self._seqs, self._work, self._needs = stepper, seqs, work, needs

    @property
    def plan(self) -> Plan:
        return self._stepper.plan

    @property
    def number(self) -> int:
        """Counts the manager's steps from 1; 0 for an idle step."""
        return self._work.number

    @property
    def is_prepared(self) -> bool:
        """Whether it has been neither committed nor cancelled."""
        return self._work.status == "prepared"

    @property
    def seqs(self) -> tuple[Sequence, ...]:
        return tuple(self._seqs)

    @property
    def bucket(self) -> Bucket:
        return self.inputs.bucket

    @property
    def mode(self) -> ForwardMode:
        return ForwardMode(int(self.inputs.field("counts")[2]))

    @property
    def num_tokens(self) -> int:
        """Tokens and drafts, without padding."""
        return self._work.num_tokens

    @property
    def token_ids(self) -> np.ndarray:
        """`[bucket.num_tokens]`, padded with 0. Ids that have not arrived yet are negative."""
        return self.inputs.field("token_ids")

    @property
    def seq_lens(self) -> np.ndarray:
        """Each sequence's length with this step's tokens and drafts."""
        return self.inputs.field("seq_lens")[: len(self._seqs)].copy()

    @property
    def query_start_loc(self) -> np.ndarray:
        """Where each sequence's tokens start among the step's, and then their total."""
        lens = self.inputs.field("query_lens")[: len(self._seqs)]
        return np.cumulative_sum(lens, dtype=np.int32, include_initial=True)

    @property
    def positions(self) -> np.ndarray:
        """Each token's position. A draft in a tree lies one past its parent."""
        return self.inputs.unpack().positions()

    @property
    def span_ends(self) -> np.ndarray:
        """For each token of an image that attends both ways, where that image ends; otherwise 0."""
        ends = self.inputs.field("span_ends")[: self.num_tokens]
        return np.pad(ends, (0, self.num_tokens - len(ends)))

    def slots(self, group: int | str = 0) -> np.ndarray:
        """Where each token's KV goes in a paged group: `page * page_size + offset`."""
        group, rule = self._find_group(group, self._stepper.tree.paged)
        starts, counts, entries = self._entries(group)
        owners, positions = self.inputs.unpack().places()
        columns, offsets = np.divmod(positions, rule.page_size)
        # A token's page is among those that the step uploads, or else its sequence's last.
        last, lists = group - rule.groups.stop, self._stepper.rows.page_lists[rule.index]
        pages = [own[last] if (own := lists[row]) else 0 for row in self._work.rows]
        found = np.frombuffer(array("i", pages), np.int32)[owners]
        is_sent = (counts[owners] > 0) & (columns >= starts[owners])
        found[is_sent] = entries[((counts.cumsum() - counts - starts)[owners] + columns)[is_sent]]
        return found * rule.page_size + offsets

    def page_table(self, group: int | str = 0) -> np.ndarray:
        """`[sequences, pages]` of a group, with 0 before the window and past the end."""
        group, rule = self._find_group(group, self._stepper.tree.tables)
        lens = self.inputs.field("encoder_lens") if rule.retention.is_encoder else self.seq_lens
        ends = -(-lens[: len(self._seqs)] // rule.page_size)
        starts, counts, entries = self._entries(group)
        width = int(max(ends.max(initial=0), (starts + counts).max(initial=0)))
        table = np.zeros((len(ends), width), np.int32)
        for row, held in zip(table, self._held(rule), strict=True):
            pages = np.frombuffer(held.pages, np.int32)[group - rule.groups.start :: rule.width]
            row[held.first : held.first + len(pages)] = pages
        owners = np.arange(len(ends)).repeat(counts)
        columns = np.arange(len(owners)) - (counts.cumsum() - counts - starts)[owners]
        table[owners, columns] = entries[: len(owners)]
        table[np.arange(width) >= ends[:, None]] = 0
        return table[:, : ends.max(initial=0)]

    def _entries(self, group: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        table, size = (
            sum(not g.retention.is_state for g in self.plan.groups[:group]),
            len(self._seqs),
        )
        field = self.inputs.field
        starts, counts = field("entry_starts")[table, :size], field("entry_counts")[table, :size]
        return starts, counts, field("entries")[table]

    def _held(self, rule: Rule) -> list[Holding]:
        states, index = self._stepper.rows.states, rule.index
        return [states[row].holdings.by_rule[index] for row in self._work.rows]

    def _find_group(self, group: int | str, rules: Iterable[Rule]) -> tuple[int, Rule]:
        if not self.is_prepared or self._work.withdrawn:
            raise SequenceError(
                "A step's pages can be read only until it is committed or cancelled, or one of "
                "its sequences is released."
            )
        names = {index: self.plan.groups[index].name for rule in rules for index in rule.groups}
        for index, name in names.items():
            if group in (index, name):
                return index, self._stepper.tree.rule_of[index]
        raise InvalidArgumentError(f"Group {group!r} is not one of those with such pages: {names}.")

    def __repr__(self) -> str:
        return (
            f"Step({self.mode.name}, {len(self._seqs)} sequences, {self.num_tokens} tokens "
            f"padded to {self.bucket.num_tokens}, {self._work.status})"
        )


def work_of(step: Step, stepper: Stepper) -> Work:
    """What `stepper` has prepared for the step."""
    if type(step) is not Step:
        raise SequenceError(f"Expected a Step from prepare(), not {type(step).__name__}.")
    if step._stepper is not stepper:
        raise SequenceError(f"{step} belongs to another CacheManager.")
    return step._work


def closed_error(step: Step, status: str) -> SequenceError:
    if status == "committed":
        return SequenceError(f"{step} was committed already.")
    return SequenceError(
        f"{step} was cancelled, by cancel() or by preparing one of its sequences again. "
        "To overlap steps, commit each as soon as it is dispatched."
    )


def stack_inputs(steps: Iterable[Step]) -> StepInputs:
    """Pad the steps of data-parallel replicas to one bucket, and stack them in that order."""
    steps = list(steps)
    if not steps or not all(isinstance(step, Step) for step in steps):
        raise InvalidArgumentError("stack_inputs takes one Step per replica; see prepare([], []).")
    if any(step.plan.all_buckets != steps[0].plan.all_buckets for step in steps):
        raise InvalidArgumentError("The steps come from managers with different plans.")
    bucket = steps[0]._stepper.buckets.choose_common([step._needs for step in steps])
    return StepInputs(np.stack([repack(step.inputs, bucket) for step in steps]), bucket)
