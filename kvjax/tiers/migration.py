"""Opens pages that were stored without a mask, as kvjax 0.1.0 stored all of them.

Nothing in such a page says which config computed it, so the user says so once, and a record of that
is kept in the store. No page is rewritten: a lookup that misses tries the key without the mask.
"""

import hashlib
import itertools
from collections.abc import Sequence

import numpy as np

from kvjax.errors import StorageError
from kvjax.tiers.directory import DirectoryStorage
from kvjax.tiers.keys import NO_MASK, masked, split
from kvjax.tiers.storage import Bytes, DatedKey, Storage, date_of
from kvjax.tiers.values import HEADER_BYTES, decode_value, encode_value


class WithUnmaskedPages(Storage):
    """A view of `storage` in which the unmasked pages that belong to a binding have its keys."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self.takes_dates = storage, storage.takes_dates
        self._bound, self._needs_record = NO_MASK + NO_MASK, True
        self._not_migrated: bytes | None = None
        self.folder = storage if type(storage) is DirectoryStorage else None
        """The store, if its values are plain files. A subclass may keep them otherwise."""

    def follow(self, bound: bytes, needs_record: bool) -> None:
        """Keys are made with `bound` from here on."""
        self._bound, self._needs_record = bound, needs_record

    def migrate(self) -> None:
        """Record that the unmasked pages were computed as the binding says, in a single write."""
        base, mask = split(self._bound)
        if mask == NO_MASK or not self._needs_record:
            return
        if self._recorded_mask(base) is None:
            key = _record_key(base)
            self._storage.set(key.hex(), encode_value(key, [np.frombuffer(mask, np.uint8)]))
        recorded = self._recorded_mask(base)
        if recorded is None:
            raise StorageError("The store did not keep the record of the migration.")
        if recorded != mask:
            raise StorageError(
                "The pages that kvjax 0.1.0 stored for these weights were already migrated with "
                "another config, and only one can have computed them. If that was a mistake, "
                f"delete the key {_record_key(base).hex()} from the store and migrate again."
            )
        self._not_migrated = None

    def batch_exists(self, keys: Sequence[str]) -> list[bool]:
        found = list(self._storage.batch_exists(keys))
        if unmasked := self._unmasked(keys, found):
            answers = self._storage.batch_exists(list(unmasked.values()))
            for index, answer in zip(unmasked, answers, strict=True):
                found[index] = answer
        return found

    def batch_get(self, keys: Sequence[str]) -> list[bytes | None]:
        values = list(self._storage.batch_get(keys))
        if unmasked := self._unmasked(keys, [value is not None for value in values]):
            answers = self._storage.batch_get(list(unmasked.values()))
            for (index, key), value in zip(unmasked.items(), answers, strict=True):
                values[index] = value and _with_key(value, key, keys[index])
        return values

    def delete(self, key: str) -> None:
        """Forget the value that `get` gives."""
        unmasked = self._unmasked([key], [False])
        self._storage.delete(unmasked[0] if unmasked and not self._storage.exists(key) else key)

    def purge(self, keys: Sequence[str]) -> None:
        """Forget the keys' values, with and without their masks."""
        both = [*keys, *self._unmasked(keys, [False] * len(keys)).values()]
        for key in itertools.compress(both, self._storage.batch_exists(both)):
            self._storage.delete(key)

    def get(self, key: str) -> bytes | None:
        return self.batch_get([key])[0]

    def exists(self, key: str) -> bool:
        return self.batch_exists([key])[0]

    def set(self, key: str, value: Bytes) -> None:
        self._storage.set(key, value)

    def batch_set(self, keys: Sequence[str], values: Sequence[Bytes]) -> None:
        self._storage.batch_set(keys, values)

    def clear(self) -> None:
        self._storage.clear()

    def close(self) -> None:
        self._storage.close()

    def __repr__(self) -> str:
        return repr(self._storage)

    def _unmasked(self, keys: Sequence[str], found: Sequence[bool]) -> dict[int, str]:
        """The unmasked key to try in place of each key that was not found, by its index."""
        bound = self._bound
        base, mask = split(bound)
        if mask == NO_MASK or all(found) or bound == self._not_migrated:
            return {}
        # Reading the record each time keeps a full store from dropping it before the pages.
        if self._needs_record and self._recorded_mask(base) != mask:
            self._not_migrated = bound
            return {}
        missing = (index for index, is_there in enumerate(found) if not is_there)
        return {index: self._without_mask(keys[index], mask) for index in missing}

    def _without_mask(self, key: str, mask: bytes) -> str:
        unmasked = masked(bytes.fromhex(key), mask).hex()
        return DatedKey(unmasked, date_of(key)) if self.takes_dates else unmasked

    def _recorded_mask(self, base: bytes) -> bytes | None:
        key = _record_key(base)
        value = self._storage.get(key.hex())
        try:
            return None if value is None else bytes(decode_value(key, value, len(NO_MASK)))
        except StorageError:
            return None


def _record_key(base: bytes) -> bytes:
    return hashlib.sha256(b"kvjax migrated\0" + base).digest()


def _with_key(value: bytes, old_key: str, key: str) -> bytes:
    """`value` as if it had been written for `key`. A damaged one is left for the reader to find."""
    try:
        payload = decode_value(bytes.fromhex(old_key), value, len(value) - HEADER_BYTES)
    except StorageError:
        return value
    return bytes(encode_value(bytes.fromhex(key), [np.frombuffer(payload, np.uint8)]))
