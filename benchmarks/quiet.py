"""Keeps what an engine compiles ahead out of a later measurement."""

import time


def wait_for_other_threads(limit: float = 15, interval: float = 0.1) -> None:
    """Return once this process takes less than half of a core, or after `limit` seconds."""
    for _ in range(round(limit / interval)):
        before = time.process_time()
        time.sleep(interval)
        if time.process_time() - before < interval / 2:
            return
