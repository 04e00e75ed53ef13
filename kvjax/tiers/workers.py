"""Background threads behind a bounded queue."""

import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from kvjax.errors import StorageError


class Workers:
    """Runs jobs in order of arrival.

    Unlike a `ThreadPoolExecutor`, it refuses work rather than queue without bound, and a job that
    hangs in a dead file system keeps neither `close` nor the interpreter's exit waiting. Its
    threads also end when it is dropped.
    """

    def __init__(self, name: str, *, num_threads: int, max_queued: int) -> None:
        self._max_queued = max_queued
        self._queue: queue.SimpleQueue[tuple[Future, Callable[[], Any]] | None]
        self._queue = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=_serve, args=(self._queue,), name=f"{name}-{i}", daemon=True)
            for i in range(num_threads)
        ]
        for thread in self._threads:
            thread.start()
        self._stop = weakref.finalize(self, _stop, self._queue, num_threads)

    def submit(self, job: Callable[[], Any]) -> Future:
        """Never waits: with a full queue, the future has already failed."""
        future: Future = Future()
        if self._queue.qsize() >= self._max_queued:
            future.set_exception(StorageError("The store is too slow: its queue is full."))
        else:
            self._queue.put((future, job))
        return future

    def close(self, timeout: float) -> None:
        """Let the threads end once the queue is empty, and wait `timeout` seconds for that."""
        self._stop()
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))


def _stop(jobs: queue.SimpleQueue, num_threads: int) -> None:
    for _ in range(num_threads):
        jobs.put(None)


def _serve(jobs: queue.SimpleQueue) -> None:
    while (item := jobs.get()) is not None:
        run_job(*item)
        del item  # or an idle thread would keep its last pages alive


def run_job(future: Future, job: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
