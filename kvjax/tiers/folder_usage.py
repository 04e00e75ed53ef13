"""The file `usage` of a folder store: what the processes that share the folder must all know."""

import os

_MASK = 2**64 - 1
_FIELDS = ("bytes", "max_bytes", "listed_until", "generation")


class Usage:
    """The file's fields, for whoever holds its lock.

    Each is a `uint64` followed by its complement, which exposes a torn file.
    """

    bytes: int
    """The bytes in use."""
    max_bytes: int
    """The folder's cap, or 0 if none is recorded."""
    listed_until: int
    """The latest time of use that any process's list of the oldest values reaches."""
    generation: int
    """Rises when a value is added that those lists should have had."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        data = os.pread(descriptor, 16 * len(_FIELDS), 0)
        for i, name in enumerate(_FIELDS):
            number = int.from_bytes(data[16 * i : 16 * i + 8], "little")
            is_whole = data[16 * i : 16 * i + 16] == _encode(number)
            setattr(self, name, number if is_whole else 0)
        self.is_counted = data[:16] == _encode(self.bytes)

    def update(self, **fields: int) -> None:
        for name, number in fields.items():
            setattr(self, name, max(0, number))
            os.pwrite(self._descriptor, _encode(max(0, number)), 16 * _FIELDS.index(name))

    def add(self, count: int) -> None:
        if count:
            self.update(bytes=self.bytes + count)


def _encode(number: int) -> bytes:
    return number.to_bytes(8, "little") + (_MASK - number).to_bytes(8, "little")
