"""Decides what the `storage` argument names: a store, a server or a folder."""

import os

from kvjax.errors import InvalidArgumentError
from kvjax.tiers.directory import DirectoryStorage
from kvjax.tiers.storage import Storage
from kvjax.tiers.valkey import ValkeyStorage


def open_storage(where: object) -> Storage:
    if isinstance(where, Storage):
        return where
    if isinstance(where, str) and "://" in where:
        return ValkeyStorage(where)
    if isinstance(where, str | os.PathLike) and os.fspath(where).strip():
        return DirectoryStorage(where)
    raise InvalidArgumentError("storage must be a folder, a Valkey or Redis URL, or a Storage.")
