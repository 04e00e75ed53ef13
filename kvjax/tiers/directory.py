"""The embedded store: a file per value, in a folder that several processes may share."""

import contextlib
import fcntl
import heapq
import os
import re
import secrets
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from kvjax.errors import InvalidArgumentError, StorageError
from kvjax.planning.sizes import parse_bytes
from kvjax.tiers.storage import MAX_VALUE_BYTES, Bytes, Storage, check_entries, check_key

_BLOCK_BYTES = 4096
_LOCK_SECONDS = 10.0
_MAX_VICTIMS = 1 << 18
_SHARD = re.compile(r"[0-9a-f]{2}")
_VALUE = re.compile(r"[0-9a-f]{64}\.kv")
_DRAFT = re.compile(r"[0-9a-f]{64}\.[0-9a-f]{16}\.tmp")


class DirectoryStorage(Storage):
    """Keeps values in `path/kvjax-v1/`, readable by this user alone.

    Writes are atomic. Past `max_size`, the values that were used longest ago are deleted.
    """

    # The file `usage` is both the lock and a count of the bytes in use. The count rises before a
    # file grows and falls after one is gone, so a crash can only leave it too high, and every scan
    # of the folder corrects it. Values are not synced to disk: a torn one fails its checksum.

    def __init__(self, path: str | os.PathLike[str], *, max_size: int | str = "64GiB") -> None:
        self._max_bytes = parse_bytes(max_size, "max_size")
        if self._max_bytes < _BLOCK_BYTES:
            raise InvalidArgumentError(f"max_size must be at least {_BLOCK_BYTES} bytes.")
        self._root = Path(path).expanduser().absolute() / "kvjax-v1"
        self._thread_lock = threading.Lock()
        self._victims: list[tuple[int, str]] = []  # (time of last use, path), oldest last
        with self._reporting("open"):
            self._make_root()
            with self._locked() as usage:
                self._live_drafts(usage)
                self._make_room(usage, 0)

    def __repr__(self) -> str:
        return f"DirectoryStorage({str(self._root.parent)!r}, max_size={self._max_bytes})"

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        with self._reporting("read from"):
            try:
                with open(path, "rb", opener=_open_plain) as file:
                    size = os.fstat(file.fileno()).st_size
                    if size > MAX_VALUE_BYTES:
                        return None
                    value = file.read(size)
            except FileNotFoundError:
                return None
        _touch(path)
        return value

    def set(self, key: str, value: Bytes) -> None:
        check_entries([key], [value])
        path, size = self._path(key), memoryview(value).nbytes
        if _on_disk(size) > self._max_bytes:
            raise StorageError(f"A value of {size} bytes does not fit in {self!r}.")
        draft = f"{self._root}/{key}.{secrets.token_hex(8)}.tmp"
        with self._reporting("write to"), contextlib.ExitStack() as stack:
            stack.callback(self._discard, draft)
            self._make_root()
            with self._locked() as usage:
                self._make_room(usage, _on_disk(size))
                usage.add(_on_disk(size))
                try:
                    Path(path).parent.mkdir(mode=0o700, exist_ok=True)
                    file = stack.enter_context(open(draft, "xb", opener=_open_plain))
                    fcntl.flock(file, fcntl.LOCK_EX)  # tells a scan that the writer is alive
                    os.ftruncate(file.fileno(), size)  # so that a scan counts all of it
                finally:
                    usage.add(_size_on_disk(draft) - _on_disk(size))
            file.write(value)
            file.flush()
            with self._locked() as usage:
                replaced = _size_on_disk(path)
                os.replace(draft, path)
                usage.add(-replaced)
        _touch(path)

    def exists(self, key: str) -> bool:
        path = self._path(key)
        with self._reporting("look in"):
            found = _size_on_disk(path) > 0
        if found:
            _touch(path)
        return found

    def delete(self, key: str) -> None:
        path = self._path(key)
        with self._reporting("delete from"):
            self._discard(path)

    def clear(self) -> None:
        with self._reporting("clear"):
            self._make_root()
            with self._locked() as usage:
                for entry in self._values():
                    _remove(usage, entry.path)
                self._scan(usage)

    def _path(self, key: str) -> str:
        return f"{self._root}/{check_key(key)[:2]}/{key}.kv"

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"Cannot {action} {self._root}: {error}") from error

    def _make_root(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self._root.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise StorageError(f"{self._root} is a link or another user's. Choose another folder.")
        if status.st_mode & 0o077:
            self._root.chmod(0o700)

    @contextlib.contextmanager
    def _locked(self) -> Iterator["_Usage"]:
        deadline = time.monotonic() + _LOCK_SECONDS
        with contextlib.ExitStack() as stack:
            if not self._thread_lock.acquire(timeout=_LOCK_SECONDS):
                raise TimeoutError("another thread holds the lock")
            stack.callback(self._thread_lock.release)
            descriptor = _open_plain(str(self._root / "usage"), os.O_RDWR | os.O_CREAT)
            stack.callback(os.close, descriptor)
            while not _try_lock(descriptor):
                if time.monotonic() > deadline:
                    raise TimeoutError("another process holds the lock")
                time.sleep(0.001)
            # A forked child shares the open file, so closing alone would not always unlock it.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            usage = _Usage(descriptor)
            if not usage.known:
                self._scan(usage)
            yield usage

    def _discard(self, path: str) -> None:
        if os.path.lexists(path):
            with self._locked() as usage:
                _remove(usage, path)

    def _scan(self, usage: "_Usage") -> None:
        """Recount the bytes in use, and list the oldest values."""
        total = sum(map(_size_on_disk, self._live_drafts(usage)))

        def values() -> Iterator[tuple[int, str]]:
            nonlocal total
            for entry in self._values():
                status = entry.stat(follow_symlinks=False)
                total += _on_disk(status.st_size)
                yield status.st_mtime_ns, entry.path

        self._victims = heapq.nsmallest(_MAX_VICTIMS, values())[::-1]
        usage.set(total)

    def _live_drafts(self, usage: "_Usage") -> list[str]:
        """Delete the drafts of writers that have died, and return the others."""
        drafts = [entry.path for entry in _files(self._root, _DRAFT)]
        for draft in filter(_is_abandoned, drafts):
            _remove(usage, draft)
        return list(filter(os.path.lexists, drafts))

    def _values(self) -> Iterator[os.DirEntry[str]]:
        for shard in list(os.scandir(self._root)):
            if _SHARD.fullmatch(shard.name) and shard.is_dir(follow_symlinks=False):
                yield from _files(shard.path, _VALUE)

    def _make_room(self, usage: "_Usage", size: int) -> None:
        """One scan supplies the victims for many writes."""
        scanned = False
        while usage.bytes + size > self._max_bytes:
            if self._victims:
                last_use, path = self._victims.pop()
                with contextlib.suppress(FileNotFoundError):
                    if scanned or os.lstat(path).st_mtime_ns == last_use:
                        _remove(usage, path)
                continue
            self._scan(usage)
            scanned = True
            if not self._victims and usage.bytes + size > self._max_bytes:
                raise StorageError(f"Unfinished writes fill {self!r}. Raise max_size.")


class _Usage:
    """The count of bytes in use. It is followed by its complement, which exposes a torn file."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        record = os.pread(descriptor, 16, 0)
        self.bytes = int.from_bytes(record[:8], "little")
        self.known = record == self._record()

    def set(self, count: int) -> None:
        self.bytes = max(0, count)
        os.pwrite(self._descriptor, self._record(), 0)

    def add(self, count: int) -> None:
        if count:
            self.set(self.bytes + count)

    def _record(self) -> Bytes:
        return b"".join(n.to_bytes(8, "little") for n in (self.bytes, 2**64 - 1 - self.bytes))


def _files(folder: str | Path, name: re.Pattern[str]) -> list[os.DirEntry[str]]:
    entries = os.scandir(folder)
    return [e for e in entries if name.fullmatch(e.name) and e.is_file(follow_symlinks=False)]


def _open_plain(path: str, flags: int) -> int:
    """Open without following a link or waiting on a pipe; create for this user alone."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_abandoned(draft: str) -> bool:
    with open(draft, "rb", opener=_open_plain) as file:
        return _try_lock(file.fileno())


def _on_disk(size: int) -> int:
    return max(1, -(-size // _BLOCK_BYTES)) * _BLOCK_BYTES


def _size_on_disk(path: str) -> int:
    """Zero unless `path` is a regular file."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return 0
    return _on_disk(status.st_size) if stat.S_ISREG(status.st_mode) else 0


def _remove(usage: _Usage, path: str) -> None:
    if size := _size_on_disk(path):
        os.unlink(path)
        usage.add(-size)


def _touch(path: str) -> None:
    now = time.time_ns()  # finer than the kernel's own file times
    with contextlib.suppress(OSError):  # the time only orders eviction
        os.utime(path, ns=(now, now), follow_symlinks=False)
