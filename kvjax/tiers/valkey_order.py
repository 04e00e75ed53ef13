"""Makes room on a Valkey or Redis server, so that it need not evict.

The server's own eviction takes random samples and tells time in whole seconds, so it would drop a
prefix before the pages that follow it. A sorted set holds each value's date instead, and writers
delete the oldest values before the server is full.
"""

from collections.abc import Sequence
from typing import Any

PREFIX = "kvjax:v1:"
DATES = f"{PREFIX}dates"

_FULL_SHARE = 0.9
"""Of `maxmemory`. The rest is for the writes that other threads and replicas make meanwhile."""
_ENTRY_BYTES = 256
"""What a value costs the server beyond its bytes: its name, twice, and the tables."""
_MAX_KEYS = 256
_PREFIX_MICROSECONDS = 10**6
"""How far apart the dates of one prefix's pages can be."""


class Eviction:
    """Deletes kvjax's values from one server, the oldest first."""

    def __init__(self, client: Any) -> None:
        self._client, self._cursor, self._value_bytes = client, 0, 0
        self._refused_at = 0
        """The date of the last value that did not fit."""

    def make_room(self, dates: Sequence[int], value_bytes: int) -> int:
        """Make room for new values with these dates, the newest first. Returns how many fit.

        A server whose memory holds mostly others' data is left to evict by its own policy, since
        giving way to stale data would leave nothing of this store.
        """
        self._value_bytes = max(self._value_bytes, value_bytes + _ENTRY_BYTES)
        cost = (value_bytes + _ENTRY_BYTES) * 5 // 4  # The allocator rounds up.
        # Room may appear by chance, but the pages after one that did not fit are of no use.
        count = sum(not 0 <= self._refused_at - date < _PREFIX_MICROSECONDS for date in dates)
        while count:
            memory = self._client.info("memory")
            used = memory.get("used_memory", 0) - memory.get("mem_not_counted_for_evict", 0)
            excess = used + count * cost - int(_FULL_SHARE * memory.get("maxmemory", 0))
            if excess <= 0 or not memory.get("maxmemory"):
                break
            own_bytes = self._count_values() * self._value_bytes
            if not own_bytes or 2 * own_bytes < memory.get("used_memory_dataset", used):
                break
            wanted = min(_MAX_KEYS, -(-excess // cost))
            if old := self._client.zrangebyscore(DATES, "-inf", f"({dates[count - 1]}", 0, wanted):
                self._client.pipeline(transaction=False).unlink(*old).zrem(DATES, *old).execute()
            else:  # The last new value is the oldest of all.
                count -= 1
                self._refused_at = dates[count]
        return count

    def _count_values(self) -> int:
        """Values without a date, such as an older kvjax's, get the oldest, some in each call."""
        pipeline = self._client.pipeline(transaction=False)
        num_dated, num_keys = pipeline.zcard(DATES).dbsize().execute()
        if num_keys > num_dated + 1:
            self._cursor, names = self._client.scan(self._cursor, PREFIX + "?" * 64, _MAX_KEYS)
            if names:
                num_dated += self._client.zadd(DATES, dict.fromkeys(names, 0), nx=True)
        return int(num_dated)
