"""Copies and calls to storage, and what is expected of whoever carries them out."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

WritePolicy = Literal["write_through", "write_through_selective", "write_back"]
PrefetchPolicy = Literal["best_effort", "wait_complete", "timeout"]

Agree = Callable[[np.ndarray], np.ndarray]
"""Returns the elementwise minimum, over all ranks, of an int32 vector."""


class Copy(NamedTuple):
    """Pages of one arena that go between the device and the host."""

    arena: int
    device_pages: np.ndarray
    """For states that span pages of KV, a row of those for each."""
    host_pages: np.ndarray


Copier = Callable[[Sequence[Copy], Sequence[Copy]], bool]
"""Dispatches copies to the host, then copies to the device. Returns whether that succeeded."""


class Stage:
    """Device memory outside the cache, through which pages can come and go while steps run.

    This base has none, so every load runs between steps.
    """

    read_ahead_bytes = 0
    """How much can be read at a time. It is the same on every rank."""

    def room_to_save(self) -> int | None:
        """The bytes that can leave now without delaying a step; None if every save delays one.

        Whether it is None is the same on every rank.
        """
        return None

    def read(self, host_pages: Sequence[np.ndarray]) -> None:
        """Start on each arena's pages, which stay as they are until `drop_read`. Never raises."""

    def has_read(self) -> bool:
        """Whether that has ended on this rank, well or not."""
        return True

    def drop_read(self) -> None:
        """Forget what was read."""

    def take_failed_saves(self) -> dict[int, np.ndarray]:
        """For each arena with any: host pages whose dispatched save has failed on this rank.

        Each is reported once, unless it has been written again by then.
        """
        return {}

    def finish(self) -> None:
        """Wait until no copy is under way beside the steps."""


class Run(NamedTuple):
    """Consecutive pages of one group of a prefix, from the column `start` on."""

    group: int
    start: int
    digests: Sequence[bytes]


class Outcome(NamedTuple):
    """How a call to the store ended."""

    done: np.ndarray
    """For each page, whether it is in the store, has arrived on the host, or has been written."""
    num_errors: int = 0


class Call(Protocol):
    def poll(self) -> Outcome | None:
        """The outcome, or None while the call runs. It must end at some point, and never raise.

        Once there is an outcome, the call leaves its host pages alone.
        """

    def cancel(self) -> None:
        """From now on, the call leaves its host pages alone."""


class Store(Protocol):
    """Starts calls to storage. A page's name is its group's index and its chained digest."""

    def pages_per_call(self, group: int) -> int: ...

    def lookup(self, group: int, digests: Sequence[bytes]) -> Call:
        """For a full-attention group, pages after the first miss may count as missing."""

    def fetch(self, group: int, digests: Sequence[bytes], host_pages: np.ndarray) -> Call: ...

    def begin_round(self, runs: Sequence[Run], written: Sequence[Run]) -> Call:
        """Mark the pages of `runs` as used, so that later columns are dropped first.

        The outcome says which of them the store has. `written` are the prefixes of the last round,
        for a store that takes the order from its calls and so has them the wrong way round.
        """

    def write(
        self, group: int, digests: Sequence[bytes], host_pages: np.ndarray, columns: np.ndarray
    ) -> Call:
        """Write pages of the round that was begun last, once its prefixes have been marked."""

    def rebind(self) -> None:
        """Note that the weights or the cache have been replaced."""

    def cancel_all(self) -> None:
        """From now on, every call that has been started leaves its host pages alone."""

    def now(self) -> float:
        """Seconds on this rank's clock."""
