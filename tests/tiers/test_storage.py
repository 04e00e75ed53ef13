"""One suite for every back end."""

import numpy as np
import pytest

from kvjax.errors import InvalidArgumentError
from kvjax.tiers.directory import DirectoryStorage
from kvjax.tiers.storage import MAX_VALUE_BYTES
from kvjax.tiers.valkey import ValkeyStorage

A, B, C = (letter * 64 for letter in "abc")


@pytest.fixture(params=["directory", "valkey"])
def storage(request, tmp_path):
    if request.param == "directory":
        store = DirectoryStorage(tmp_path)
    else:
        store = ValkeyStorage(request.getfixturevalue("server").url)
    yield store
    store.close()


def test_single_operations(storage):
    assert (storage.get(A), storage.exists(A)) == (None, False)
    storage.set(A, b"first")
    storage.set(A, bytearray(b"second"))
    assert (storage.get(A), storage.exists(A)) == (b"second", True)
    storage.delete(A)
    storage.delete(A)
    assert (storage.get(A), storage.exists(A)) == (None, False)


def test_batches_answer_per_key(storage):
    wide = np.arange(5000, dtype=np.int32)
    storage.batch_set([A, C], [b"\r\n\0", wide.data])
    assert storage.batch_exists([A, B, C]) == [True, False, True]
    assert storage.batch_get([C, B, A]) == [wide.tobytes(), None, b"\r\n\0"]
    assert storage.batch_get([]) == []
    storage.clear()
    assert storage.batch_exists([A, B, C]) == [False] * 3


@pytest.mark.parametrize("key", ["", "../" + "a" * 61, "A" * 64, "a" * 65, A + "\n", b"a" * 64])
def test_bad_keys_are_refused(storage, key):
    for call in (storage.get, storage.exists, storage.delete, lambda key: storage.set(key, b"x")):
        with pytest.raises(InvalidArgumentError, match="64 lowercase hex"):
            call(key)


def test_a_bad_batch_writes_nothing(storage):
    too_large = np.zeros(MAX_VALUE_BYTES + 1, np.uint8).data  # never touched, so never allocated
    for values, reason in ([b"x", too_large], "limit"), ([b"x", "y"], "bytes"), ([b"x"], "2 keys"):
        with pytest.raises(InvalidArgumentError, match=reason):
            storage.batch_set([A, B], values)
    assert not storage.exists(A)
