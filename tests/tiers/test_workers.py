import threading

import pytest

from kvjax.errors import StorageError
from kvjax.tiers.workers import Workers


def test_a_stuck_job_blocks_neither_submit_nor_close():
    workers = Workers("kvjax-test", num_threads=1, max_queued=3)
    started, release, ran = threading.Event(), threading.Event(), []
    workers.submit(lambda: (started.set(), release.wait()))
    started.wait()
    cancelled = workers.submit(lambda: ran.append(1))
    failing, last = workers.submit(lambda: 1 / 0), workers.submit(lambda: 7)
    with pytest.raises(StorageError, match="queue is full"):
        workers.submit(lambda: ran.append(2)).result(0)
    cancelled.cancel()
    workers.close(timeout=0)
    release.set()
    assert last.result() == 7
    assert isinstance(failing.exception(), ZeroDivisionError)
    assert not ran
