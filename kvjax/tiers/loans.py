"""Host pages that are lent to a background thread, and can be taken back from one that hangs."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError

import numpy as np

from kvjax.tiers.host_pages import Access


class Loan:
    """Once `end` has returned, the thread never touches the pages again: its calls raise."""

    def __init__(self, access: Access) -> None:
        self._access: Access | None = access
        self._lock = threading.Lock()

    def wait(self) -> None:
        self._current().wait()

    @contextlib.contextmanager
    def page(self, i: int) -> Iterator[list[np.ndarray]]:
        """`end` waits for the body, so it must do nothing that can hang, and keep no array."""
        with self._lock:
            yield self._current().page(i)

    def stage(self) -> None:
        self._current().stage()

    def land(self) -> None:
        self._current().land()

    def end(self) -> None:
        self._access = None
        with self._lock:
            pass

    def _current(self) -> Access:
        if (access := self._access) is None:
            raise CancelledError
        return access
