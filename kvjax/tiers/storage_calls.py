"""Carries out calls to storage on background threads.

A thread touches host pages only through a loan, which ends with its call. So one that is abandoned,
and wakes much later, can neither overwrite a page that has been reused nor store it under its old
key.
"""

import concurrent.futures
import functools
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from kvjax.errors import StorageError
from kvjax.manager.remote import MAX_READS, MAX_WRITES
from kvjax.manager.transfers import Outcome
from kvjax.planning.plans import Plan
from kvjax.tiers.host_pool import HostPool
from kvjax.tiers.keys import page_key
from kvjax.tiers.loans import Loan
from kvjax.tiers.page_format import PageFormat, padded
from kvjax.tiers.storage import Bytes, Storage
from kvjax.tiers.values import decode_value, encode_value
from kvjax.tiers.workers import Workers

logger = logging.getLogger("kvjax.tiers")

Item = TypeVar("Item")

_LOOKUP_KEYS = 256
_REQUEST_BYTES = 2 << 20
"""Values are read and written this much at a time, so that the allocator reuses their memory."""
_SLOW_FAILURE_SECONDS = 1.0


class StorageCalls:
    """The manager's `Store`, over a back end and the host pool."""

    def __init__(
        self,
        plan: Plan,
        storage: Storage,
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
        self._avoid_until, self._num_errors = 0.0, 0

    now = staticmethod(time.monotonic)

    def rebind(self) -> None:
        self._bound = b""

    def pages_per_call(self, group: int) -> int:
        return self._format(group).batch_sizes[-1]

    def lookup(self, group: int, digests: Sequence[bytes]) -> "_Call":
        is_full = self.plan.groups[group].retention.kind == "full"

        def job(keys: list[bytes]) -> Outcome:
            found = np.zeros(len(keys), np.bool_)
            for start in range(0, len(keys), _LOOKUP_KEYS):
                span = slice(start, start + _LOOKUP_KEYS)
                found[span] = self._exists(keys[span])
                if is_full and not found[span].all():
                    break
            return Outcome(found)

        return self._start(self._readers, group, digests, job)

    def fetch(self, group: int, digests: Sequence[bytes], host_pages: np.ndarray) -> "_Call":
        job = functools.partial(self._read, self._format(group))
        return self._start(self._readers, group, digests, job, host_pages, to_fill=True)

    def write(self, group: int, digests: Sequence[bytes], host_pages: np.ndarray) -> "_Call":
        job = functools.partial(self._write, self._format(group))
        return self._start(self._writers, group, digests, job, host_pages)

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

    def _start(
        self,
        workers: Workers,
        group: int,
        digests: Sequence[bytes],
        job: Callable[..., Outcome],
        host_pages: np.ndarray | None = None,
        to_fill: bool = False,
    ) -> "_Call":
        """Run `job` on the pages' keys and, if there are `host_pages`, a loan of them."""
        loan = None
        try:
            if self.now() < self._avoid_until:
                raise StorageError("The store is left alone for a while after a slow failure.")
            bound = self._bound = self._bound or self._bind()
            if host_pages is not None:
                pages = padded(host_pages, self._format(group).batch_size(len(digests)))
                host = self.pool.arenas[self.plan.groups[group].arena]
                loan = Loan(host.access(pages, to_fill=to_fill))
                job = functools.partial(job, loan)
            future = workers.submit(lambda: job([page_key(bound, group, d) for d in digests]))
        except Exception as error:
            future = concurrent.futures.Future()
            future.set_exception(error)
        return _Call(self, future, len(digests), loan)

    # On the threads.

    def _exists(self, keys: list[bytes]) -> np.ndarray:
        answers = self.storage.batch_exists([key.hex() for key in keys])
        return np.array(answers, np.bool_).reshape(len(keys))

    def _get(self, keys: list[str]) -> list[bytes | None]:
        if len(values := self.storage.batch_get(keys)) != len(keys):
            raise StorageError(f"batch_get gave {len(values)} answers for {len(keys)} keys.")
        return values

    def _read(self, page_format: PageFormat, loan: Loan, keys: list[bytes]) -> Outcome:
        loan.wait()
        requests = _requests([key.hex() for key in keys], page_format)
        values = itertools.chain.from_iterable(map(self._get, requests))
        arrived, num_errors = np.zeros(len(keys), np.bool_), 0
        for row, (key, value) in enumerate(zip(keys, values, strict=True)):
            try:
                if value is not None:
                    payload = decode_value(key, value, page_format.page_bytes)
                    with loan.page(row) as page:
                        page_format.unpack(payload, page)
                    arrived[row] = True
            except StorageError as error:
                num_errors += 1
                self.failed(error)
        # An existing key is not written again, so a value that cannot be read has to go.
        try:
            for row in np.flatnonzero(~arrived).tolist():
                self.storage.delete(keys[row].hex())
        except Exception as error:
            num_errors += 1
            self.failed(error)
        loan.stage()
        return Outcome(arrived, num_errors)

    def _write(self, page_format: PageFormat, loan: Loan, keys: list[bytes]) -> Outcome:
        def encode(row: int) -> Bytes:
            with loan.page(row) as page:
                return encode_value(keys[row], page)

        loan.wait()
        for rows in _requests(np.flatnonzero(~self._exists(keys)).tolist(), page_format):
            values = list(map(encode, rows))
            self.storage.batch_set([keys[row].hex() for row in rows], values)
        return Outcome(np.ones(len(keys), np.bool_))


def _requests(items: list[Item], page_format: PageFormat) -> list[list[Item]]:
    count = max(1, _REQUEST_BYTES // max(1, page_format.page_bytes))
    return [items[start : start + count] for start in range(0, len(items), count)]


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
