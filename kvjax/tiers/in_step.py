"""Keeps the pages of a cache that is out of step with its manager from going anywhere."""

from typing import Any, Protocol, runtime_checkable

from kvjax.errors import OutOfStepError
from kvjax.manager.order import NEW_RECORD, Record, Stamp, StepLog, advance, check_record
from kvjax.tiers.device_pages import DevicePages


@runtime_checkable
class RecordedPages(Protocol):
    """`DevicePages` of a cache that records its steps, as a `KVCache` and torch's views do."""

    def record(self, cache: Any, wait: bool) -> Record | None:
        """None if steps are still running, and `wait` is false."""

    def with_record(self, cache: Any, record: Record) -> Any: ...


class InStep:
    """Compares one cache with one manager's log of steps."""

    def __init__(self, device: DevicePages, log: StepLog) -> None:
        self._device, self._log = device, log
        self._recorded = device if isinstance(device, RecordedPages) else None
        self._scales: list[bytes] | None = None
        self._scales_are_final = False

    def check(self, cache: Any, *, wait: bool = True) -> None:
        """Raise `OutOfStepError` if they disagree. Wait if pages are about to leave the device."""
        record = None if self._recorded is None else self._recorded.record(cache, wait)
        if record is not None:
            check_record(record, self._log)

    def holds(self, cache: Any) -> bool:
        try:
            self.check(cache)
        except OutOfStepError:
            return False
        return True

    def has_new_scales(self, cache: Any, *, has_pages_to_save: bool, has_host_pages: bool) -> bool:
        """Whether the fp8 scales have changed, which they may until a page is stored.

        Reading them waits for the device, so after the first step only a save does it.
        """
        has_commits = self._log.newest_commit > 0
        if self._scales_are_final and has_commits and not has_pages_to_save:
            return False
        scales = [array.tobytes() for array in self._device.scales(cache)]
        is_new = self._scales not in (None, scales)
        if is_new and has_host_pages:
            raise OutOfStepError(
                "The cache's fp8 scales have changed, and the host tier holds pages of the old "
                "ones. Set the scales before the first step, or call manager.reset()."
            )
        self._scales, self._scales_are_final = scales, has_commits
        return is_new

    def note_load(self, cache: Any) -> Any:
        """Pages that arrive before any step count as one: the manager now counts on this cache."""
        if self._recorded is None or not self._log.is_unused:
            return cache
        record = advance(NEW_RECORD, Stamp(*self._log.stamp()), False)
        self._log.commit(self._log.number)
        return self._recorded.with_record(cache, record)
