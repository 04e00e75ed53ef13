"""Keeps the pages of a cache that is out of step with its manager from going anywhere."""

import collections
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, runtime_checkable

from kvjax.errors import OutOfStepError
from kvjax.manager.order import NEW_RECORD, Record, Stamp, StepLog, advance, check_record
from kvjax.tiers.device_pages import CachePages, DevicePages

_NEW_SCALES = (
    "The cache's fp8 scales have changed, and the host tier holds pages of the old ones. Set the "
    "scales before the first step, or call manager.reset()."
)


@runtime_checkable
class RecordedPages(Protocol):
    """`DevicePages` of a cache that records its steps, as a `KVCache` and torch's views do."""

    def record(self, cache: Any, wait: bool) -> Record | None:
        """None if steps are still running, and `wait` is false."""

    def with_record(self, cache: Any, record: Record) -> Any: ...


class InStep:
    """Compares one cache with one manager's log of steps.

    Args:
        check_later: Runs a check on a thread, if the host tier can hold pages back until it passes.
    """

    def __init__(
        self,
        device: DevicePages,
        log: StepLog,
        check_later: Callable[[Callable[[], None]], Future[None]] | None = None,
    ) -> None:
        self._device, self._log, self._check_later = device, log, check_later
        self._checks: collections.deque[tuple[int, Future[None]]] = collections.deque()
        """Those that were left to the thread, each with the manager's name in its stamps."""
        self._recorded = device if isinstance(device, RecordedPages) else None
        self._scales: list[bytes] | None = None
        self._scales_are_final = False

    def check(self, cache: Any, *, wait: bool = True) -> None:
        """Raise `OutOfStepError` if they disagree. Wait if pages are about to leave the device."""
        while self._checks and self._checks[0][1].done():
            owner, check = self._checks.popleft()
            # After a reset, the manager no longer counts on what that check was about.
            if owner == Stamp(*self._log.upcoming()).owner:
                check.result()
        record = None if self._recorded is None else self._recorded.record(cache, wait)
        if record is not None:
            check_record(record, self._log)

    def check_for_save(self, cache: Any) -> Future[None] | None:
        """Like `check`, or else return a check that must pass before the saved pages are used.

        A later call of `check` raises what that one finds.
        """
        if self._check_later is None:
            self.check(cache)
            return None
        assert isinstance(self._device, CachePages)
        read, stamp = self._device.snapshot(cache), Stamp(*self._log.upcoming())
        expected = self._scales or []

        def check() -> None:
            record, scales = read()
            check_record(advance(record, stamp, False))
            if [array.tobytes() for array in scales] != expected:
                raise OutOfStepError(_NEW_SCALES)

        self._checks.append((stamp.owner, self._check_later(check)))
        return self._checks[-1][1]

    def warm_up(self, cache: Any) -> None:
        if self._check_later is not None and isinstance(self._device, CachePages):
            self._device.snapshot(cache)

    def has_new_scales(self, cache: Any, *, has_pages_to_save: bool, has_host_pages: bool) -> bool:
        """Whether the fp8 scales have changed, which they may until a page is stored.

        Reading them waits for the device, so after the first step only a save does it.
        """
        has_commits = self._log.newest_commit > 0
        is_left_to_save = self._check_later is not None and has_host_pages
        if self._scales_are_final and has_commits and (is_left_to_save or not has_pages_to_save):
            return False
        scales = [array.tobytes() for array in self._device.scales(cache)]
        is_new = self._scales not in (None, scales)
        if is_new and has_host_pages:
            raise OutOfStepError(_NEW_SCALES)
        self._scales, self._scales_are_final = scales, has_commits
        return is_new

    def note_load(self, cache: Any) -> Any:
        """Pages that arrive before any step count as one: the manager now counts on this cache."""
        if self._recorded is None or not self._log.is_unused:
            return cache
        record = advance(NEW_RECORD, Stamp(*self._log.stamp()), False)
        self._log.commit(self._log.number)
        return self._recorded.with_record(cache, record)
