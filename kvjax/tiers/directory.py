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
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from kvjax.errors import InvalidArgumentError, StorageError
from kvjax.planning.sizes import parse_bytes
from kvjax.tiers.folder_usage import Usage
from kvjax.tiers.storage import MAX_VALUE_BYTES, Bytes, Storage, check_entries, check_key, date_of

_BLOCK_BYTES = 4096
_DEFAULT_MAX_BYTES = 64 << 30
_LOCK_SECONDS = 10.0
_MAX_VICTIMS = 1 << 18
_RECENT_NS = 10**9
"""Values that are dated this close together may be pages of one prefix that is being written."""
_SHARD = re.compile(r"[0-9a-f]{2}")
_VALUE = re.compile(r"[0-9a-f]{64}\.kv")
_DRAFT = re.compile(r"[0-9a-f]{64}\.[0-9a-f]{16}\.tmp")
_SCHEME = r"(valkeys?|rediss?|unix|https?|tcp)"
_LIKE_AN_ADDRESS = re.compile(
    "|".join(
        [
            r"^[^/]*:",  # host:port, or a scheme that has lost a slash, as it does in a Path
            rf"/{_SCHEME}:/",  # the same, made absolute
            rf"^{_SCHEME};?//",
            r"^([^/]*@)?(localhost|\d+(\.\d+){3})(/\d*)?$",
        ]
    ),
    re.IGNORECASE,
)


class DirectoryStorage(Storage):
    """Keeps values in `path/kvjax-v1/`, readable by this user alone.

    Writes are atomic. One that would pass the folder's cap first deletes the values that were used
    longest ago. Opening the folder deletes no value.

    Args:
        max_size: Sets the cap, which is kept in the folder for all who use it. A folder that has
            never been given one gets 64 GiB, or what it holds if that is more.
    """

    takes_dates = True

    # The file `usage` is both the lock and a count of the bytes in use. The count rises before a
    # file grows and falls after one is gone, so a crash can only leave it too high, and every scan
    # of the folder corrects it. Values are not synced to disk: a torn one fails its checksum.

    def __init__(self, path: str | os.PathLike[str], *, max_size: int | str | None = None) -> None:
        self._max_bytes = wanted = 0 if max_size is None else parse_bytes(max_size, "max_size")
        if max_size is not None and wanted < _BLOCK_BYTES:
            raise InvalidArgumentError(f"max_size must be at least {_BLOCK_BYTES} bytes.")
        if _LIKE_AN_ADDRESS.search(os.fsdecode(path).strip()):
            # It is not quoted, since it may hold a password.
            raise InvalidArgumentError(
                "The storage folder looks like a server's address. For a server, give a URL as a "
                "string, such as 'valkey://host:6379'. For a folder, give its absolute path."
            )
        self._root = Path(path).expanduser().absolute() / "kvjax-v1"
        self._thread_lock = threading.Lock()
        self._victims: list[tuple[int, str]] = []
        """A heap of (time of last use, path) with every value up to the time `_listed_until`."""
        self._listed_until = self._generation = 0
        with self._reporting("open"):
            self._make_root()
            with self._locked() as usage:
                self._live_drafts(usage)
                self._max_bytes = wanted or usage.max_bytes
                usage.update(max_bytes=self._max_bytes)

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
        _touch(path, _time_of_use(key))
        return value

    def set(self, key: str, value: Bytes) -> None:
        check_entries([key], [value])
        path, size = self._path(key), memoryview(value).nbytes
        used_at = _time_of_use(key)
        draft = f"{self._root}/{key}.{secrets.token_hex(8)}.tmp"
        with self._reporting("write to"), contextlib.ExitStack() as stack:
            stack.callback(self._discard, draft)
            self._make_root()
            with self._locked() as usage:
                if _on_disk(size) > usage.max_bytes:
                    raise StorageError(f"A value of {size} bytes does not fit in {self!r}.")
                if not self._make_room(usage, _on_disk(size), used_at):
                    return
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
                if replaced := _size_on_disk(path):
                    used_at = max(used_at, os.lstat(path).st_mtime_ns)
                os.utime(draft, ns=(used_at, used_at))
                os.replace(draft, path)
                usage.add(-replaced)
                self._list_new(usage, path)

    def exists(self, key: str) -> bool:
        path = self._path(key)
        with self._reporting("look in"):
            found = _size_on_disk(path) > 0
        if found:
            _touch(path, _time_of_use(key))
        return found

    def batch_exists(self, keys: Sequence[str]) -> list[bool]:
        if not any(map(date_of, keys)):
            return super().batch_exists(keys)
        # Under the lock, so that no value is evicted just as it is being marked as used.
        with self._reporting("look in"):
            self._make_root()
            with self._locked():
                return super().batch_exists(keys)

    def delete(self, key: str) -> None:
        path = self._path(key)
        with self._reporting("delete from"):
            self._discard(path)

    def clear(self) -> None:
        with self._reporting("clear"):
            self._make_root()
            with self._locked() as usage:
                errors = [_try_remove(usage, entry.path) for entry in self._values()]
                self._scan(usage)
            for error in filter(None, errors):
                raise error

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
    def _locked(self) -> Iterator[Usage]:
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
            usage = Usage(descriptor)
            if not usage.is_counted:
                self._scan(usage)
            if not usage.max_bytes:
                usage.update(max_bytes=self._max_bytes or max(_DEFAULT_MAX_BYTES, usage.bytes))
            self._max_bytes = usage.max_bytes
            yield usage

    def _discard(self, path: str) -> None:
        if os.path.lexists(path):
            with self._locked() as usage:
                _remove(usage, path)

    def _scan(self, usage: Usage, before: int = 0, skip: Collection[str] = ()) -> None:
        """Recount the bytes in use, and list the oldest values, but none of `skip`.

        Those newer than `before` are left out if there are others, since each write that is dated
        among the listed values makes other processes scan again.
        """
        total = sum(map(_size_on_disk, self._live_drafts(usage)))

        def values() -> Iterator[tuple[int, str]]:
            nonlocal total
            for entry in self._values():
                with contextlib.suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    total += _on_disk(status.st_size)
                    if entry.path not in skip:
                        yield status.st_mtime_ns, entry.path

        oldest = heapq.nsmallest(_MAX_VICTIMS, values())
        self._victims = [victim for victim in oldest if victim[0] < before] or oldest
        self._listed_until = self._victims[-1][0] if self._victims else 0
        self._generation = usage.generation
        usage.update(bytes=total, listed_until=max(usage.listed_until, self._listed_until))

    def _list_new(self, usage: Usage, path: str) -> None:
        """See that no list of victims passes over a new value for the pages before it."""
        if (used_at := os.lstat(path).st_mtime_ns) <= usage.listed_until:
            self._generation += self._generation == usage.generation
            usage.update(generation=usage.generation + 1, listed_until=self._listed_until)
            if used_at <= self._listed_until:
                heapq.heappush(self._victims, (used_at, path))

    def _live_drafts(self, usage: Usage) -> list[str]:
        """Delete the drafts of writers that have died, and return the others."""
        drafts = [entry.path for entry in _files(self._root, _DRAFT)]
        for draft in filter(_is_abandoned, drafts):
            _try_remove(usage, draft)
        return list(filter(os.path.lexists, drafts))

    def _values(self) -> Iterator[os.DirEntry[str]]:
        for shard in list(os.scandir(self._root)):
            if _SHARD.fullmatch(shard.name) and shard.is_dir(follow_symlinks=False):
                with contextlib.suppress(PermissionError):
                    yield from _files(shard.path, _VALUE)

    def _make_room(self, usage: Usage, size: int, used_at: int) -> bool:
        """Delete values that are older than `used_at`, and say whether that has made room.

        One scan supplies the victims for many writes.
        """
        if self._generation != usage.generation:
            self._victims = []
        stuck: dict[str, OSError] = {}
        while usage.bytes + size > usage.max_bytes:
            if not self._victims:
                self._scan(usage, used_at - _RECENT_NS, stuck)
                if not self._victims and usage.bytes + size > usage.max_bytes:
                    if stuck:
                        break
                    raise StorageError(f"Unfinished writes fill {self!r}. Raise max_size.")
                continue
            listed_at, path = heapq.heappop(self._victims)
            try:
                last_use = os.lstat(path).st_mtime_ns
                if last_use != listed_at:
                    if last_use <= self._listed_until:
                        heapq.heappush(self._victims, (last_use, path))
                elif used_at < last_use <= time.time_ns():  # Future dates are a wrong clock's.
                    heapq.heappush(self._victims, (last_use, path))
                    break
                else:
                    _remove(usage, path)
            except FileNotFoundError:
                pass
            except OSError as error:
                stuck[path] = error
        has_room = usage.bytes + size <= usage.max_bytes
        if stuck and not has_room:
            raise stuck.popitem()[1]
        return has_room


@contextlib.contextmanager
def open_cached(folder: DirectoryStorage, key: str) -> Iterator[Callable[[Sequence[Bytes]], bool]]:
    """Gives a function that reads the value into buffers, and never waits for a disk.

    It says whether the page cache had the whole value, and that filled the buffers exactly.
    Otherwise `get` has the answer, or the error. This counts as no use.
    """
    descriptor = None

    def read_into(buffers: Sequence[Bytes]) -> bool:
        if descriptor is not None and hasattr(os, "RWF_NOWAIT"):
            with contextlib.suppress(OSError):
                size = os.preadv(descriptor, [*buffers, bytearray(1)], 0, os.RWF_NOWAIT)
                return size == sum(map(len, buffers))
        return False

    with contextlib.suppress(OSError):
        descriptor = _open_plain(folder._path(key), os.O_RDONLY)
    try:
        yield read_into
    finally:
        if descriptor is not None:
            os.close(descriptor)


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
    with contextlib.suppress(OSError), open(draft, "rb", opener=_open_plain) as file:
        return _try_lock(file.fileno())
    return False


def _on_disk(size: int) -> int:
    return max(1, -(-size // _BLOCK_BYTES)) * _BLOCK_BYTES


def _size_on_disk(path: str) -> int:
    """Zero unless `path` is a regular file."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return 0
    return _on_disk(status.st_size) if stat.S_ISREG(status.st_mode) else 0


def _remove(usage: Usage, path: str) -> None:
    if size := _size_on_disk(path):
        os.unlink(path)
        usage.add(-size)


def _try_remove(usage: Usage, path: str) -> OSError | None:
    try:
        _remove(usage, path)
    except OSError as error:
        return error
    return None


def _time_of_use(key: str) -> int:
    return date_of(key) * 1000


def _touch(path: str, used_at: int) -> None:
    with contextlib.suppress(OSError):  # the time only orders eviction
        if used_at and os.lstat(path).st_mtime_ns < used_at:
            os.utime(path, ns=(used_at, used_at), follow_symlinks=False)
