"""Carries out calls to storage on background threads.

A thread touches host pages only through a loan, which ends with its call. So one that is abandoned,
and wakes much later, can neither overwrite a page that has been reused nor store it under its old
key.
"""

import concurrent.futures
import functools
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from kvjax.errors import StorageError
from kvjax.planning.plans import Plan
from kvjax.tiers.directory import open_cached
from kvjax.tiers.host_pool import HostPool
from kvjax.tiers.keys import page_key
from kvjax.tiers.loans import Loan
from kvjax.tiers.migration import WithUnmaskedPages
from kvjax.tiers.page_format import PageFormat, padded
from kvjax.tiers.placement.remote import MAX_READS, MAX_WRITES
from kvjax.tiers.placement.transfers import Outcome, Run
from kvjax.tiers.storage import Bytes, DatedKey, now_in_microseconds
from kvjax.tiers.values import HEADER_BYTES, decode_value, encode_value, is_intact
from kvjax.tiers.workers import Workers, run_job

logger = logging.getLogger("kvjax.tiers")

Item = TypeVar("Item")

_LOOKUP_KEYS = 256
_REQUEST_BYTES = 2 << 20
"""Values are read and written this much at a time, so that the allocator reuses their memory."""
_SLOW_FAILURE_SECONDS = 1.0
_MAX_UNREADABLE = 1 << 16
_NO_USE = 0
"""The date of a lookup or read. It would make pages newer than those before them, so only a round
of writes, which knows whole prefixes, counts as a use."""


class StorageCalls:
    """The `Store` of `placement`, over a back end and the host pool."""

    def __init__(
        self,
        plan: Plan,
        storage: WithUnmaskedPages,
        pool: HostPool,
        bind: Callable[[], bytes],
        timeout: float,
    ) -> None:
        self.plan, self.storage, self.pool, self.timeout = plan, storage, pool, timeout
        self._bind, self._bound = bind, b""
        # Apart, so that a backlog of writes never delays a request.
        self._readers = Workers("kvjax-read", num_threads=8, max_queued=2 * MAX_READS)
        self._writers = Workers("kvjax-write", num_threads=MAX_WRITES, max_queued=2 * MAX_WRITES)
        self.running: set[concurrent.futures.Future] = set()
        self._loans: weakref.WeakSet[Loan] = weakref.WeakSet()
        self._avoid_until, self._num_errors = 0.0, 0
        self._unreadable: set[str] = set()
        """Keys whose values could be neither read nor deleted, and so are written over."""
        self._round_date = 0
        self._touch_once: _Once | None = None

    now = staticmethod(time.monotonic)

    @property
    def is_bound(self) -> bool:
        """Whether keys can be made without the cache. They can once any page is to be written."""
        return bool(self._bound)

    def rebind(self) -> None:
        self._bound = b""

    def cancel_all(self) -> None:
        for future in self.running:
            future.cancel()
        for loan in list(self._loans):
            loan.end()
        self.running.clear()

    def pages_per_call(self, group: int) -> int:
        return self._format(group).batch_sizes[-1]

    def lookup(self, group: int, digests: Sequence[bytes]) -> "_Call":
        is_full = self.plan.groups[group].retention.is_full

        def job(bound: bytes) -> Outcome:
            keys = [self._key(bound, group, digest, _NO_USE) for digest in digests]
            found = np.zeros(len(keys), np.bool_)
            for start in range(0, len(keys), _LOOKUP_KEYS):
                span = slice(start, start + _LOOKUP_KEYS)
                found[span] = self._exists(keys[span])
                if is_full and not found[span].all():
                    break
            return Outcome(found)

        return self._start(self._readers, len(digests), job)

    def fetch(self, group: int, digests: Sequence[bytes], host_pages: np.ndarray) -> "_Call":
        def job(loan: Loan, bound: bytes) -> Outcome:
            keys = [self._key(bound, group, digest, _NO_USE) for digest in digests]
            return self._read(self._format(group), loan, keys)

        lend = functools.partial(self._lend, group, host_pages, to_fill=True)
        return self._start(self._readers, len(digests), job, lend)

    def begin_round(self, runs: Sequence[Run], written: Sequence[Run]) -> "_Call":
        self._round_date = date = now_in_microseconds()
        count = sum(len(run.digests) for run in runs)
        if not self.storage.takes_dates:
            runs = [*runs, *written]

        def touch(bound: bytes) -> Outcome:
            return Outcome(self._touch(bound, runs, date)[:count])

        self._touch_once = _Once(touch, self.timeout)
        return self._start(self._writers, count, self._touch_once)

    def write(
        self, group: int, digests: Sequence[bytes], host_pages: np.ndarray, columns: np.ndarray
    ) -> "_Call":
        dates, touch = self._dates(group, columns, self._round_date), self._touch_once
        assert touch is not None

        def job(loan: Loan, bound: bytes) -> Outcome:
            touch.finish(bound)  # first, or making room for these pages could drop their prefix
            keys = [self._key(bound, group, *page) for page in zip(digests, dates, strict=True)]
            return self._write(self._format(group), loan, keys)

        lend = functools.partial(self._lend, group, host_pages, to_fill=False)
        return self._start(self._writers, len(digests), job, lend)

    def wait(self, seconds: float) -> None:
        """Sleep until a call ends here. With none left, it is another rank that is behind."""
        if self.running:
            concurrent.futures.wait(self.running, seconds, concurrent.futures.FIRST_COMPLETED)
        else:
            time.sleep(seconds / 20)

    def close(self) -> None:
        for workers in (self._readers, self._writers):
            workers.close(min(self.timeout, 5.0))

    def failed(self, error: BaseException, seconds: float = 0.0) -> None:
        """Log a failure. After a slow one, leave the store alone for as long as it took."""
        if seconds >= min(_SLOW_FAILURE_SECONDS, self.timeout):
            self._avoid_until = self.now() + seconds
        self._num_errors += 1
        is_power_of_two = self._num_errors.bit_count() == 1  # an outage must not flood the log
        level = logging.WARNING if is_power_of_two else logging.DEBUG
        logger.log(level, "Storage error %d, taken as a miss: %s", self._num_errors, error)

    def _format(self, group: int) -> PageFormat:
        return self.pool.formats[self.plan.groups[group].arena]

    def _lend(self, group: int, host_pages: np.ndarray, to_fill: bool) -> Loan:
        pages = padded(host_pages, self._format(group).batch_size(len(host_pages)))
        loan = Loan(self.pool.access(self.plan.groups[group].arena, pages, to_fill=to_fill))
        self._loans.add(loan)
        return loan

    def _start(
        self,
        workers: Workers,
        num_pages: int,
        job: Callable[..., Outcome],
        lend: Callable[[], Loan] | None = None,
    ) -> "_Call":
        """Run `job` on a loan of host pages, if it needs one, and the binding of the keys."""
        loan = None
        try:
            self._bound = self._bound or self._bind()
            if self.now() < self._avoid_until:
                raise StorageError("The store is left alone for a while after a slow failure.")
            if lend is not None:
                job = functools.partial(job, loan := lend())
            future = workers.submit(functools.partial(job, self._bound))
        except Exception as error:
            future = concurrent.futures.Future()
            future.set_exception(error)
        return _Call(self, future, num_pages, loan)

    def _dates(self, group: int, columns: np.ndarray, date: int) -> list[int]:
        """Each column is older than the one before, and a window or state than full attention."""
        is_full = self.plan.groups[group].retention.is_full
        return (date - 2 * columns.astype(np.int64) - (not is_full)).tolist()

    # On the threads.

    def _key(self, bound: bytes, group: int, digest: bytes, date: int) -> str:
        key = page_key(bound, group, digest).hex()
        return DatedKey(key, date) if self.storage.takes_dates else key

    def _exists(self, keys: list[str]) -> np.ndarray:
        return np.array(self.storage.batch_exists(keys), np.bool_).reshape(len(keys))

    def _touch(self, bound: bytes, runs: Sequence[Run], date: int) -> np.ndarray:
        """Mark pages as used, and say which the store has. A slow one is not asked for them all."""
        keys, dates = [], []
        for group, start, digests in runs:
            own = self._dates(group, np.arange(start, start + len(digests)), date)
            keys += [self._key(bound, group, *page) for page in zip(digests, own, strict=True)]
            dates += own
        by_key = dict(zip(keys, dates, strict=True))
        newest_first = sorted(by_key, key=by_key.__getitem__, reverse=True)
        batches = _batches(newest_first, _LOOKUP_KEYS)
        first_pages = batches[0] if batches else []
        if not self.storage.takes_dates:  # It takes the last call for the newest.
            batches = [batch[::-1] for batch in reversed(batches)]
        absent: set[str] = set()
        deadline = self.now() + self.timeout / 4
        for batch in batches:
            if self.now() < deadline or first_pages[0] in batch:
                absent.update(itertools.compress(batch, ~self._exists(batch)))
        return np.array([key not in absent for key in keys], np.bool_)

    def _get(self, keys: list[str]) -> list[bytes | None]:
        try:
            if len(values := self.storage.batch_get(keys)) != len(keys):
                raise StorageError(f"batch_get gave {len(values)} answers for {len(keys)} keys.")
        except Exception:
            self._distrust(keys)
            raise
        return values

    def _distrust(self, keys: list[str]) -> None:
        if len(self._unreadable) > _MAX_UNREADABLE:
            self._unreadable.clear()
        self._unreadable.update(keys)

    def _read_in_place(self, loan: Loan, row: int, key: str) -> bool:
        """Take an intact value from the page cache without a copy in between, if it is there."""
        if (folder := self.storage.folder) is None:
            return False
        header = bytearray(HEADER_BYTES)
        with open_cached(folder, key) as read_into, loan.page(row) as page:
            parts = [array.reshape(-1).view(np.uint8).data for array in page]
            return read_into([header, *parts]) and is_intact(bytes.fromhex(key), header, parts)

    def _read(self, page_format: PageFormat, loan: Loan, keys: list[str]) -> Outcome:
        loan.wait()
        arrived = np.array([self._read_in_place(loan, *each) for each in enumerate(keys)], np.bool_)
        rows, num_errors = np.flatnonzero(~arrived).tolist(), 0
        requests = _requests([keys[row] for row in rows], page_format)
        values = itertools.chain.from_iterable(map(self._get, requests))
        for row, value in zip(rows, values, strict=True):
            try:
                if value is not None:
                    payload = decode_value(bytes.fromhex(keys[row]), value, page_format.page_bytes)
                    with loan.page(row) as page:
                        page_format.unpack(payload, page)
                    arrived[row] = True
            except StorageError as error:
                num_errors += 1
                self.failed(error)
        # An existing key is not written again, so a value that cannot be read has to go.
        for key in itertools.compress(keys, ~arrived):
            try:
                self.storage.delete(key)
            except Exception as error:
                num_errors += 1
                self.failed(error)
                self._distrust([key])
        loan.stage()
        return Outcome(arrived, num_errors)

    def _write(self, page_format: PageFormat, loan: Loan, keys: list[str]) -> Outcome:
        def encode(row: int) -> Bytes:
            with loan.page(row) as page:
                return encode_value(bytes.fromhex(keys[row]), page)

        loan.wait()
        is_needed = ~self._exists(keys) | [key in self._unreadable for key in keys]
        for rows in _requests(np.flatnonzero(is_needed).tolist(), page_format):
            own = [keys[row] for row in rows]
            self.storage.batch_set(own, list(map(encode, rows)))
            self._unreadable.difference_update(own)
        return Outcome(np.ones(len(keys), np.bool_))


def _requests(items: list[Item], page_format: PageFormat) -> list[list[Item]]:
    return _batches(items, max(1, _REQUEST_BYTES // max(1, page_format.page_bytes)))


def _batches(items: list[Item], count: int) -> list[list[Item]]:
    return [items[start : start + count] for start in range(0, len(items), count)]


class _Once:
    """A job that the first thread to call it runs, while the others wait for its outcome."""

    def __init__(self, job: Callable[[bytes], Outcome], timeout: float) -> None:
        self._job, self._timeout = job, timeout
        self._first = threading.Lock()
        self._outcome: concurrent.futures.Future[Outcome] = concurrent.futures.Future()

    def __call__(self, bound: bytes) -> Outcome:
        self.finish(bound)
        return self._outcome.result()

    def finish(self, bound: bytes) -> None:
        """Return once the job has ended, well or not."""
        if self._first.acquire(blocking=False):
            run_job(self._outcome, functools.partial(self._job, bound))
        self._outcome.exception(self._timeout)


class _Call:
    def __init__(
        self,
        owner: StorageCalls,
        future: concurrent.futures.Future,
        num_pages: int,
        loan: Loan | None,
    ) -> None:
        self._owner, self._future, self._num_pages, self._loan = owner, future, num_pages, loan
        self._started = owner.now()
        self._outcome: Outcome | None = None
        self._seconds = owner.timeout
        future.add_done_callback(self._ended)
        owner.running.add(future)

    def _ended(self, _: concurrent.futures.Future) -> None:
        self._seconds = self._owner.now() - self._started

    def poll(self) -> Outcome | None:
        owner = self._owner
        if self._outcome is None and self._future.done():
            try:
                outcome = self._future.result()
                if self._loan is not None:
                    self._loan.land()
                self._outcome = outcome
            except Exception as error:
                self._fail(error)
        elif self._outcome is None and owner.now() > self._started + owner.timeout:
            self._fail(StorageError(f"The store did not answer within {owner.timeout} s."))
        if self._outcome is not None:
            self.cancel()
        return self._outcome

    def cancel(self) -> None:
        self._future.cancel()
        if self._loan is not None:
            self._loan.end()
        self._owner.running.discard(self._future)

    def _fail(self, error: Exception) -> None:
        self._owner.failed(error, self._seconds)
        self._outcome = Outcome(np.zeros(self._num_pages, np.bool_), 1)
