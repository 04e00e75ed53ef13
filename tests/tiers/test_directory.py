import fcntl
import hashlib
import os
import subprocess
import sys

import pytest

from kvjax.errors import InvalidArgumentError, StorageError
from kvjax.tiers import directory
from kvjax.tiers.directory import DirectoryStorage
from kvjax.tiers.storage import MAX_VALUE_BYTES, DatedKey

BLOCK = 4096


def key(n):
    return hashlib.sha256(str(n).encode()).hexdigest()


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.name != "usage"]


def used(folder):
    return sum(path.stat().st_size for path in files(folder))


def child(folder, code):
    """Start a process in which `store` is the folder's store, with room for 20 blocks."""
    setup = "import os, sys, hashlib; from kvjax.tiers.directory import DirectoryStorage\n"
    setup += f"store = DirectoryStorage(sys.argv[1], max_size={20 * BLOCK})\n"
    return subprocess.Popen([sys.executable, "-c", setup + code, str(folder)])


def test_the_cap_holds_across_restarts(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "_MAX_VICTIMS", 4)
    for restart in range(2):
        store = DirectoryStorage(tmp_path, max_size=10 * BLOCK)
        for n in range(100 * restart, 100 * restart + 100):
            store.set(key(n), bytes(BLOCK))
            assert used(tmp_path) == min(n + 1, 10) * BLOCK
    DirectoryStorage(tmp_path, max_size=3 * BLOCK)
    assert used(tmp_path) == 10 * BLOCK
    store.set(key(200), b"x")
    assert [n for n in range(201) if store.exists(key(n))] == [198, 199, 200]


def test_values_in_use_are_evicted_last(tmp_path):
    store = DirectoryStorage(tmp_path, max_size=4 * BLOCK)
    for n in range(30):
        store.set(key(n), b"x")
        assert store.get(key(0)) == b"x"


def test_overwriting_does_not_use_up_the_cap(tmp_path):
    store = DirectoryStorage(tmp_path, max_size=3 * BLOCK)
    store.set(key(0), b"kept")
    for _ in range(10):
        store.set(key(1), b"again")
    assert store.get(key(0)) == b"kept"


def test_processes_share_the_cap_and_never_see_half_a_value(tmp_path):
    code = """
for n in range(150):
    key = hashlib.sha256(bytes([n % 40])).hexdigest()
    store.set(key, bytes([os.getpid() % 256]) * 8192)
    value = store.get(key)
    assert value is None or (len(value), len(set(value))) == (8192, 1)
"""
    assert [process.wait() for process in [child(tmp_path, code) for _ in range(3)]] == [0] * 3
    assert 16 * BLOCK <= used(tmp_path) <= 20 * BLOCK


def test_a_writer_killed_before_it_finishes_leaves_nothing(tmp_path):
    DirectoryStorage(tmp_path).set(key(0), b"old")
    code = f"os.replace = lambda *_: os.kill(os.getpid(), 9); store.set({key(0)!r}, bytes(9000))"
    assert child(tmp_path, code).wait() == -9
    assert len(files(tmp_path)) == 2
    assert DirectoryStorage(tmp_path).get(key(0)) == b"old"
    assert len(files(tmp_path)) == 1


def test_a_live_writers_draft_is_kept_and_counted(tmp_path):
    DirectoryStorage(tmp_path).set(key(0), b"x")
    draft = tmp_path / "kvjax-v1" / f"{key(0)}.{'0' * 16}.tmp"
    with draft.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        store = DirectoryStorage(tmp_path, max_size=BLOCK)
        with pytest.raises(StorageError, match="Unfinished writes"):
            store.set(key(1), b"x")
    store.set(key(1), b"x")
    assert not draft.exists()


def test_only_its_own_files_are_touched(tmp_path):
    store = DirectoryStorage(tmp_path, max_size=2 * BLOCK)
    store.set(key(0), b"x")
    shard = files(tmp_path)[0].parent
    foreign = [tmp_path / f"{key(1)}.kv", shard.parent / "notes.txt", shard / "notes.kv"]
    for path in foreign:
        path.write_text("mine")
    link = shard / f"{shard.name * 32}.kv"
    link.symlink_to(foreign[0])
    for n in range(10):
        store.set(key(n), b"x")
    with pytest.raises(StorageError):
        store.get(link.stem)
    store.delete(link.stem)
    store.clear()
    assert sorted(files(tmp_path)) == sorted([*foreign, link])
    assert {path.read_text() for path in foreign} == {"mine"}


def test_everything_is_private_whatever_the_umask(tmp_path):
    (tmp_path / "kvjax-v1").mkdir(mode=0o755)
    previous = os.umask(0)
    try:
        DirectoryStorage(tmp_path).set(key(0), b"x")
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_unusable_folders_are_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Cannot open"):
        DirectoryStorage(tmp_path / "file")
    (tmp_path / "kvjax-v1").symlink_to(tmp_path)
    with pytest.raises(StorageError, match="link"):
        DirectoryStorage(tmp_path)
    with pytest.raises(InvalidArgumentError, match="at least"):
        DirectoryStorage(tmp_path / "small", max_size=100)
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    with pytest.raises(StorageError, match="another user"):
        DirectoryStorage(tmp_path / "theirs")


def test_oversized_values(tmp_path):
    store = DirectoryStorage(tmp_path, max_size=BLOCK)
    store.set(key(0), b"x")
    with pytest.raises(StorageError, match="does not fit"):
        store.set(key(1), bytes(BLOCK + 1))
    os.truncate(files(tmp_path)[0], MAX_VALUE_BYTES + 1)
    assert store.get(key(0)) is None


@pytest.mark.parametrize("damage", [b"", b"\0" * 16, b"garbage" * 9])
def test_a_damaged_count_is_rebuilt(tmp_path, damage):
    store = DirectoryStorage(tmp_path, max_size=2 * BLOCK)
    for n in range(5):
        (tmp_path / "kvjax-v1" / "usage").write_bytes(damage)
        store.set(key(n), bytes(BLOCK))
    assert used(tmp_path) == 2 * BLOCK


def test_failed_writes_do_not_evict_what_is_there(tmp_path, monkeypatch):
    store = DirectoryStorage(tmp_path, max_size=8 * BLOCK)
    store.set(key(0), b"kept")
    monkeypatch.setattr(os, "ftruncate", lambda *_: os.stat(tmp_path / "absent"))
    for n in range(1, 20):
        with pytest.raises(StorageError, match="Cannot write"):
            store.set(key(n), bytes(3 * BLOCK))
    assert store.get(key(0)) == b"kept"
    assert len(files(tmp_path)) == 1


def test_a_stuck_lock_holder_costs_an_error_not_a_hang(tmp_path, monkeypatch):
    store = DirectoryStorage(tmp_path)
    monkeypatch.setattr(directory, "_LOCK_SECONDS", 0.01)
    with (tmp_path / "kvjax-v1" / "usage").open() as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        with pytest.raises(StorageError, match="holds the lock"):
            store.set(key(0), b"x")
    store.set(key(0), b"x")


def test_the_cap_is_kept_in_the_folder(tmp_path):
    earlier = DirectoryStorage(tmp_path, max_size=2 * BLOCK)
    DirectoryStorage(tmp_path, max_size=5 * BLOCK)
    for store in DirectoryStorage(tmp_path), earlier:
        store.clear()
        for n in range(9):
            store.set(key(n), b"x")
        assert len(files(tmp_path)) == 5
        assert f"max_size={5 * BLOCK}" in repr(store)


@pytest.mark.parametrize("usage_bytes", [0, 16], ids=["no count", "a count without a cap"])
def test_a_folder_without_a_recorded_cap_keeps_its_size(tmp_path, monkeypatch, usage_bytes):
    store = DirectoryStorage(tmp_path)
    for n in range(9):
        store.set(key(n), b"x")
    os.truncate(tmp_path / "kvjax-v1" / "usage", usage_bytes)
    monkeypatch.setattr(directory, "_DEFAULT_MAX_BYTES", 2 * BLOCK)
    DirectoryStorage(tmp_path).set(key(9), b"x")
    assert len(files(tmp_path)) == 9


def test_a_file_that_cannot_be_deleted_stops_nothing_else(tmp_path, monkeypatch):
    DirectoryStorage(tmp_path, max_size=5 * BLOCK).set(key(0), b"x")
    os.utime(files(tmp_path)[0], (1, 1))
    (tmp_path / "kvjax-v1" / f"{key(0)}.{'0' * 16}.tmp").touch()
    stuck, unlink = sorted(files(tmp_path)), os.unlink

    def refuse_some(path):
        if key(0) in path:
            raise PermissionError("immutable")
        unlink(path)

    monkeypatch.setattr(os, "unlink", refuse_some)
    store = DirectoryStorage(tmp_path)
    for n in range(1, 20):
        store.set(key(n), b"x")
    assert [n for n in range(20) if store.exists(key(n))] == [0, 17, 18, 19]
    with pytest.raises(StorageError, match="immutable"):
        store.clear()
    assert sorted(files(tmp_path)) == stuck


def test_files_from_a_clock_that_was_ahead_do_not_block_writes(tmp_path):
    store = DirectoryStorage(tmp_path, max_size=BLOCK)
    store.set(key(0), b"x")
    os.utime(files(tmp_path)[0], (2**32, 2**32))
    store.set(key(1), b"x")
    assert store.exists(key(1))


def test_a_value_that_another_process_dates_back_is_not_passed_over(tmp_path):
    mine, theirs = (DirectoryStorage(tmp_path, max_size=3 * BLOCK) for _ in range(2))
    for n, date in enumerate([10, 20, 50, 60]):
        mine.set(DatedKey(key(n), date), b"x")  # The last one lists the others as victims.
    theirs.set(DatedKey(key(4), 40), b"x")
    mine.set(DatedKey(key(5), 70), b"x")
    assert [n for n in range(6) if mine.exists(key(n))] == [2, 3, 5]
