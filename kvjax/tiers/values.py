"""The stored value: a versioned header, then the bytes of one page. See docs/storage-format.md."""

import struct
from collections.abc import Sequence

import numpy as np
import xxhash

from kvjax.errors import StorageError
from kvjax.tiers.storage import MAX_VALUE_BYTES, Bytes

MAGIC = b"KVJX"
VERSION = 1

_FIELDS = struct.Struct("<4sIQ32s")  # magic, version, payload bytes, key
HEADER_BYTES = _FIELDS.size + 16  # the checksum follows the fields
MAX_PAYLOAD_BYTES = MAX_VALUE_BYTES - HEADER_BYTES


def encode_value(key: bytes, parts: Sequence[np.ndarray]) -> memoryview:
    """The value for the 32-byte `key` whose payload is the bytes of `parts`, back to back."""
    payload = [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts]
    # Unlike `bytes.join`, NumPy lets the step loop run while it copies.
    value = np.concatenate([np.zeros(HEADER_BYTES, np.uint8), *payload]).data
    fields = _FIELDS.pack(MAGIC, VERSION, len(value) - HEADER_BYTES, key)
    value[:HEADER_BYTES] = fields + _checksum(fields, value[HEADER_BYTES:])
    return value


def decode_value(key: bytes, value: Bytes, payload_bytes: int) -> memoryview:
    """The payload of `value`, without a copy, if it is intact and was written for `key`."""
    view = memoryview(value)
    if len(view) < HEADER_BYTES:
        raise StorageError(f"A value of {len(view)} bytes is too short to hold a header.")
    magic, version, declared, written_for = _FIELDS.unpack_from(view)
    payload = view[HEADER_BYTES:]
    if magic != MAGIC:
        raise StorageError("The value was not written by kvjax.")
    if version != VERSION:
        raise StorageError(f"The value has format {version}; this kvjax reads format {VERSION}.")
    if not declared == len(payload) == payload_bytes:
        raise StorageError(
            f"The value declares {declared} bytes and holds {len(payload)}; "
            f"{payload_bytes} were expected."
        )
    if _checksum(view[: _FIELDS.size], payload) != view[_FIELDS.size : HEADER_BYTES]:
        raise StorageError("The value does not match its checksum.")
    if written_for != key:
        raise StorageError("The value was written for another key.")
    return payload


def is_intact(key: bytes, header: Bytes, parts: Sequence[memoryview]) -> bool:
    """Whether the header and these bytes, back to back, are what `encode_value` gives for `key`."""
    fields = _FIELDS.pack(MAGIC, VERSION, sum(map(len, parts)), key)
    return header == fields + _checksum(fields, *parts)


def _checksum(fields: Bytes, *payload: memoryview) -> bytes:
    state = xxhash.xxh3_128(fields)
    for part in payload:
        state.update(part)
    return state.digest()
