"""How a cache knows that it has run exactly the steps that its manager counts on.

The manager numbers its steps in a `StepLog`, and each step's upload carries a `Stamp`. A cache
keeps a `Record` of the steps that it has begun. `advance` compares the two, with the same code on
the host and inside a jitted step.
"""

import enum
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from kvjax.errors import OutOfStepError

_NUMBERS = (1 << 30) - 1
"""Step numbers wrap around within this mask, so that a server can run for ever in int32."""
_RECENT = 30
"""How many steps a set of bits covers. Bit `i` stands for the step that is `i` numbers back."""
_RECENT_BITS = (1 << _RECENT) - 1

# A counter, not a random number, so that hosts that run the same program upload the same bytes.
_owners = itertools.count(1)


class Stamp(NamedTuple):
    """What the manager knew when it prepared a step. All zero for a step without sequences."""

    owner: Any
    """Identifies the manager, from its creation or last `reset`."""
    number: Any
    since_commit: Any
    """How many numbers back the newest committed step is; 0 if there is none."""
    committed: Any
    """Bits of the recent steps that must have run."""
    dropped: Any
    """Bits of the recent steps that must not have run: they would have advanced a state."""


class Record(NamedTuple):
    """What a cache has run. All zero for a new one."""

    owner: Any
    number: Any
    """That of the last step."""
    ran: Any
    """Bits of the recent steps that have run, the last one included."""
    fault: Any
    """The first `Fault`. It stays until a new or reset manager takes the cache over."""


NEW_RECORD = Record(0, 0, 0, 0)


class Fault(enum.IntEnum):
    NONE = 0
    NEW_CACHE = 1
    OTHER_MANAGER = 2
    OUT_OF_ORDER = 3
    SKIPPED = 4
    STATE_TWICE = 5
    NEW_SCALES = 6


_CAUSES = {
    Fault.NEW_CACHE: (
        "it has run none of the steps that the manager has committed. Either it is a new cache "
        "and the manager was not reset, or the cache that a step returned was not kept, or a "
        "step was committed without running begin"
    ),
    Fault.OTHER_MANAGER: (
        "a second manager has run steps on it, or it ran a step from before reset(). A cache "
        "serves one manager at a time"
    ),
    Fault.OUT_OF_ORDER: "steps ran out of order. Run them in the order in which they were prepared",
    Fault.SKIPPED: (
        "a committed step has not run on it. Either the step was skipped or is run too late, or "
        "the cache that it returned was not kept"
    ),
    Fault.STATE_TWICE: (
        "a step advanced recurrent state twice. Either it ran twice, or it ran and was then "
        "cancelled or prepared again. Run such a step once, and commit it"
    ),
    Fault.NEW_SCALES: "its fp8 scales were changed under stored rows",
}


class StepLog:
    """The manager's side: which of its recent steps were committed or dropped."""

    def __init__(self) -> None:
        self.number = 0
        """That of the last step prepared. Steps count from 1."""
        self.restart()

    def restart(self) -> None:
        """Count on nothing that is on the device."""
        self._owner = self._committed = self._dropped = 0
        self.newest_commit, self._restarted_at = 0, self.number

    @property
    def is_unused(self) -> bool:
        return self.number == self._restarted_at

    def stamp(self) -> tuple[int, ...]:
        """Number the next step, and return its `Stamp`."""
        self._owner = self._owner or next(_owners)
        stamp = _, _, _, self._committed, self._dropped = self.upcoming()
        self.number += 1
        return stamp

    def upcoming(self) -> tuple[int, ...]:
        """The `Stamp` that the next step would get."""
        number = self.number + 1
        return (
            self._owner or -1,
            number & _NUMBERS,
            self.newest_commit and (number - self.newest_commit) & _NUMBERS,
            self._committed << 1 & _RECENT_BITS,
            self._dropped << 1 & _RECENT_BITS,
        )

    def commit(self, number: int) -> None:
        if number <= self._restarted_at:
            return
        if self.number - number < _RECENT:
            self._committed |= 1 << self.number - number
        if number > self.newest_commit:
            self.newest_commit = number

    def drop(self, number: int) -> None:
        """Note that a step which would update recurrent state in place was cancelled."""
        if self.number - number < _RECENT:
            self._dropped |= 1 << self.number - number


def _choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    return if_true if condition else if_false


def advance(
    record: Record, stamp: Stamp, reads_state: Any, where: Callable[..., Any] = _choose
) -> Record:
    """The record after a step has begun.

    Args:
        reads_state: Whether the step goes on from stored recurrent state, and so cannot run twice.
        where: `jnp.where`, if the fields are arrays.
    """
    is_owner = stamp.owner == record.owner
    gap = (stamp.number - record.number) & _NUMBERS
    shift = where(gap < _RECENT, gap, _RECENT)
    ran = where(is_owner, (record.ran & _RECENT_BITS >> shift) << shift, 0)
    has_commits = stamp.since_commit != 0
    is_skipped = has_commits & (gap > stamp.since_commit) | (stamp.committed & ~ran != 0)
    is_twice = (gap == 0) & reads_state | (stamp.dropped & ran != 0)

    own_fault = where(is_twice, int(Fault.STATE_TWICE), 0)
    own_fault = where(is_skipped, int(Fault.SKIPPED), own_fault)
    own_fault = where(gap > _NUMBERS // 2, int(Fault.OUT_OF_ORDER), own_fault)
    other_fault = where(record.owner == 0, int(Fault.NEW_CACHE), int(Fault.OTHER_MANAGER))
    fault = where(record.fault != 0, record.fault, where(is_owner, own_fault, other_fault))
    # A manager that has committed nothing counts on nothing, so it may take over any cache.
    fault = where(is_owner | has_commits, fault, 0)

    is_step = stamp.owner != 0
    runs = is_step & (fault == 0)
    return Record(
        where(runs, stamp.owner, record.owner),
        where(runs, stamp.number, record.number),
        where(runs, ran | 1, record.ran),
        where(is_step, fault, record.fault),
    )


def is_repeat(record: Record, stamp: Stamp) -> Any:
    """Whether this is the step that the cache began last."""
    return (stamp.owner == record.owner) & (stamp.number == record.number)


def has_begun(record: Record, stamp: Stamp) -> Any:
    """Whether the cache is in step and has come as far as this step, or the step is empty."""
    is_reached = (record.number - stamp.number) & _NUMBERS <= _NUMBERS // 2
    return (record.fault == 0) & (record.owner == stamp.owner) & is_reached | (stamp.owner == 0)


def check_record(record: Record, log: StepLog | None = None) -> None:
    """Raise if the cache has a fault, or would have one in the next step of `log`'s manager."""
    if log is not None:
        record = advance(record, Stamp(*log.upcoming()), False)
    if record.fault:
        raise OutOfStepError(
            f"The cache is out of step with its manager: {_CAUSES[Fault(record.fault)]}. To start "
            "again, create a new cache and call manager.reset()."
        )
