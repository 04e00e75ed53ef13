"""What a storage back end has to offer."""

import abc
import re
import time
from collections.abc import Sequence
from typing import Self

from kvjax.errors import InvalidArgumentError

MAX_VALUE_BYTES = 512 << 20
"""The largest value that is written or read, header included. It is also Valkey's own limit."""

Bytes = bytes | bytearray | memoryview

_KEY = re.compile(r"[0-9a-f]{64}")


class Storage(abc.ABC):
    """A map from keys (64 lowercase hex digits) to bytes, which may forget any entry at any time.

    Methods are called from several threads at once. They should give up after a while rather than
    hang, and raise on failure. kvjax verifies every value that it reads, so a back end need not.

    A store that drops what was used longest ago should count `exists` as a use. kvjax asks for
    the pages of a prefix from its end to its start, so that the end is dropped first.
    """

    takes_dates: bool = False
    """Whether keys come as `DatedKey`s. Such a store drops the values with the oldest dates first,
    a new one included, and never moves a date back."""

    @abc.abstractmethod
    def get(self, key: str) -> bytes | None:
        """The value, or None on a miss."""

    @abc.abstractmethod
    def set(self, key: str, value: Bytes) -> None:
        """Store `value`, replacing any earlier one."""

    @abc.abstractmethod
    def exists(self, key: str) -> bool: ...

    @abc.abstractmethod
    def delete(self, key: str) -> None:
        """Forget `key`, if it is there."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Forget every key, and nothing that kvjax did not write."""

    def batch_get(self, keys: Sequence[str]) -> list[bytes | None]:
        return [self.get(key) for key in keys]

    def batch_set(self, keys: Sequence[str], values: Sequence[Bytes]) -> None:
        check_entries(keys, values)
        for key, value in zip(keys, values, strict=True):
            self.set(key, value)

    def batch_exists(self, keys: Sequence[str]) -> list[bool]:
        """An answer per key: window and recurrent groups are useful despite holes."""
        return [self.exists(key) for key in keys]

    def close(self) -> None:  # noqa: B027  (most back ends hold nothing)
        """Give up connections and the like."""


class DatedKey(str):
    """A key that says when its value counts as last used, in microseconds since the epoch."""

    used_at: int

    def __new__(cls, key: str, used_at: int) -> Self:
        dated = super().__new__(cls, key)
        dated.used_at = used_at
        return dated


def date_of(key: str) -> int:
    return key.used_at if isinstance(key, DatedKey) else now_in_microseconds()


def now_in_microseconds() -> int:
    return time.time_ns() // 1000


def check_key(key: str) -> str:
    if not isinstance(key, str) or not _KEY.fullmatch(key):
        raise InvalidArgumentError(f"A storage key is 64 lowercase hex digits, not {key!r:.80}.")
    return key


def check_entries(keys: Sequence[str], values: Sequence[Bytes]) -> None:
    if len(keys) != len(values):
        raise InvalidArgumentError(f"Got {len(keys)} keys and {len(values)} values.")
    for key, value in zip(keys, values, strict=True):
        check_key(key)
        if not isinstance(value, Bytes):
            raise InvalidArgumentError(f"A stored value is bytes, not {type(value).__name__}.")
        if (size := memoryview(value).nbytes) > MAX_VALUE_BYTES:
            raise InvalidArgumentError(
                f"A value of {size} bytes is over the limit of {MAX_VALUE_BYTES}."
            )
