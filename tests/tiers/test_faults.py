"""Real stores and real threads. Each fault is a counted, logged miss with the right output."""

import builtins
import errno
import fcntl
import os
import pathlib
import subprocess
import sys
import threading
import time

import pytest

from kvjax.tiers import DirectoryStorage, ValkeyStorage, directory
from tests.support.simulation import tiny_plan
from tests.support.tiered_ops import MemoryStorage, TieredOps

PROMPT = list(range(41))


@pytest.fixture
def start():
    """Start simulations, and check at the end that they have leaked no page."""
    sims = []

    def make(storage, **options):
        options = {"storage": storage, "prefetch_policy": "wait_complete"} | options
        sims.append(TieredOps(tiny_plan(), options, real_time=True))
        return sims[-1]

    yield make
    for sim in sims:
        sim.drain()


def store(sim):
    hit = sim.hit(PROMPT)
    sim.flush()
    errors = sim.tier_stats.storage_errors
    sim.restart()
    return hit, errors


def newest_first(folder):
    return sorted(folder.rglob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize(
    "damage",
    [
        lambda value: value[:100] + bytes([value[100] ^ 1]) + value[101:],
        lambda value: value[:150],
        lambda value: value + b"x",
        lambda value: b"",
        lambda value: bytes(len(value)),
    ],
    ids=["flipped byte", "truncated", "longer", "empty", "zeroed by a power cut"],
)
def test_the_hit_ends_before_a_bad_file_which_is_then_repaired(start, tmp_path, caplog, damage):
    sim = start(tmp_path)
    store(sim)
    path = newest_first(tmp_path)[6]
    path.write_bytes(damage(path.read_bytes()))
    assert store(sim) == (24, 1)
    assert "taken as a miss" in caplog.text
    assert store(sim) == (40, 0)


def test_a_process_killed_during_a_write_costs_only_that_page_on(start, tmp_path):
    code = """
import os, sys
from tests.tiers.test_faults import *
real, calls = os.ftruncate, []
def die_in_the_seventh(descriptor, size):
    real(descriptor, size)
    calls.append(size)
    if len(calls) == 7:
        os.write(descriptor, b"KVJX")
        os.kill(os.getpid(), 9)
os.ftruncate = die_in_the_seventh
store(TieredOps(tiny_plan(), {"storage": sys.argv[1]}, real_time=True))
"""
    root = pathlib.Path(__file__).parents[2]
    assert subprocess.run([sys.executable, "-c", code, tmp_path], cwd=root).returncode == -9
    assert len(list(tmp_path.rglob("*.tmp"))) == 1
    sim = start(tmp_path)
    assert not list(tmp_path.rglob("*.tmp"))
    assert [store(sim), store(sim)] == [(24, 0), (40, 0)]


def test_a_disk_that_fills_halfway_through_a_write(start, tmp_path, monkeypatch, caplog):
    writes = []

    def open_on_small_disk(*arguments, **options):
        file = builtins.open(*arguments, **options)  # noqa: SIM115
        if "x" in file.mode and writes.append(1) is None and len(writes) > 3:
            file.write(b"half")
            file.flush()
            with builtins.open("/dev/full", "wb") as full:
                os.dup2(full.fileno(), file.fileno())
        return file

    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    sim = start(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(directory, "open", open_on_small_disk, raising=False)
        patch.setattr(os, "ftruncate", lambda *_: None)
        assert store(sim) == (0, 1)
    assert "No space left" in caplog.text
    assert not list(tmp_path.rglob("*.tmp"))
    assert [store(sim), store(sim)] == [(12, 0), (40, 0)]


OPERATIONS = ["open", "fstat", "lstat", "mkdir", "ftruncate", "replace", "unlink", "scandir"]
OPERATIONS += ["pread", "pwrite", "flock"]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_failing_file_operation(start, tmp_path, monkeypatch, caplog, operation):
    sim = start(DirectoryStorage(tmp_path, max_size=12 * 4096))
    store(sim)
    owner = fcntl if operation == "flock" else os
    real = getattr(owner, operation)

    def fail(*arguments, **options):
        if threading.current_thread().name.startswith("kvjax"):
            raise OSError(errno.EIO, "injected")
        return real(*arguments, **options)

    descriptors = len(os.listdir("/dev/fd"))
    with monkeypatch.context() as patch:
        patch.setattr(owner, operation, fail)
        if operation == "fstat":  # A read from the page cache needs none.
            patch.delattr(os, "RWF_NOWAIT", raising=False)
        sim.serve([*PROMPT[:20], *range(30)])  # reads, writes and evicts
        sim.flush()
    assert sim.tier_stats.storage_errors > 0
    assert "injected" in caplog.text
    assert len(os.listdir("/dev/fd")) == descriptors
    sim.restart()
    sim.tier_options["storage"].clear()
    assert [store(sim), store(sim)] == [(0, 0), (40, 0)]


@pytest.mark.parametrize("cached_bytes", [0, 100])
def test_a_value_that_the_page_cache_lacks_is_read_from_disk(
    start, tmp_path, monkeypatch, cached_bytes
):
    def read_what_is_cached(descriptor, buffers, offset, flags):
        assert flags == os.RWF_NOWAIT
        if not cached_bytes:
            raise BlockingIOError
        return cached_bytes

    monkeypatch.setattr(os, "preadv", read_what_is_cached)
    sim = start(tmp_path)
    assert [store(sim), store(sim)] == [(0, 0), (40, 0)]


def test_usage_stays_within_the_limit_across_restarts(start, tmp_path):
    for restart in range(2):
        sim = start(DirectoryStorage(tmp_path, max_size=10 * 4096))
        for n in range(10):
            sim.serve([restart, n, *PROMPT[2:]])
            sim.flush()
            assert len(newest_first(tmp_path)) == 10
    sim.restart()
    assert sim.hit([restart, n, *PROMPT[2:]]) == 40


@pytest.mark.parametrize("fault", ["dies", "hangs"])
def test_a_server_that_fails_and_comes_back(start, server, caplog, fault):
    sim = start(ValkeyStorage(server.url, timeout=0.5))
    assert [store(sim), store(sim)] == [(0, 0), (40, 0)]
    server.kill() if fault == "dies" else server.freeze()
    hit, errors = store(sim)
    assert (hit, errors) == (0, 3)  # the lookup, marking the prefix, and the write
    assert f"127.0.0.1:{server.port} failed" in caplog.text
    server.start() if fault == "dies" else server.thaw()
    assert [store(sim), store(sim)] == [(0 if fault == "dies" else 40, 0), (40, 0)]


def test_replicas_share_a_server_by_its_url(start, server):
    first, second = start(server.url), start(server.url)
    store(first)
    assert second.hit(PROMPT) == 40


def test_a_store_that_never_answers_is_left_alone_for_a_while(start, caplog):
    class Stuck(MemoryStorage):
        calls, release = 0, threading.Event()

        def batch_exists(self, keys):
            self.calls += 1
            self.release.wait()
            return super().batch_exists(keys)

    sim = start(storage := Stuck(), storage_timeout=60)
    clock = [0.0]
    sim.tiers._calls.now = lambda: clock[0]
    request = sim.admit(PROMPT)
    sim.sync()
    while not storage.calls:
        time.sleep(0.001)
    clock[0] = 61
    sim.sync(wait=True)
    sim.prefill(request)
    sim.flush()
    assert (storage.calls, sim.tier_stats.storage_errors) == (1, 3)
    assert "did not answer within 60 s" in caplog.text
    storage.release.set()
    clock[0] = 122
    sim.serve([7, *PROMPT])
    sim.flush()
    assert sim.tier_stats.stored_pages == 10


@pytest.mark.parametrize("answer", [None, [], [True], ["nonsense"] * 10, [7] * 10])
@pytest.mark.parametrize("method", ["batch_get", "batch_exists"])
def test_a_back_end_that_answers_nonsense(start, method, answer):
    sim = start(storage := MemoryStorage())
    if method == "batch_get":
        store(sim)
    setattr(storage, method, lambda keys: answer)
    assert sim.hit(PROMPT) == 0
