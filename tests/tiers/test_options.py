"""Sizes, and what `Tiers` refuses."""

import gc
import pathlib
import threading

import jax
import pytest

import kvjax
from kvjax.tiers import Tiers, page_format
from tests.support.specs import FULL, RECURRENT
from tests.support.tier_caches import small_plan
from tests.support.tiered_ops import Faults, SimulatedPages

PLAN = small_plan((FULL, RECURRENT), max_mamba_cache_size=7)
POOL_BYTES = sum(pool.total_bytes for pool in PLAN.pools)


@pytest.fixture(scope="module")
def cache():
    return kvjax.KVCache.create(PLAN)


@pytest.fixture
def manager():
    return kvjax.CacheManager(PLAN, weight_version="v1")


@pytest.mark.parametrize(
    ("options", "ram", "pages"),
    [
        ({}, 1 << 40, [31, 15]),
        ({}, 4 * POOL_BYTES, [15, 7]),
        ({"host_ratio": 0.5}, 1 << 40, [7, 3]),
        ({"host_memory": f"{3 * POOL_BYTES} B"}, 4 * POOL_BYTES, [47, 23]),
    ],
)
def test_the_host_tier_takes_what_it_was_given(manager, cache, monkeypatch, options, ram, pages):
    monkeypatch.setattr("kvjax.tiers.ram.available_ram", lambda: ram)
    with Tiers(manager, cache, **options) as tiers:
        assert list(manager.stats().tiers.host_capacity.values()) == pages
        assert repr(tiers) == f"Tiers(0 of {sum(pages)} host pages used, storage=None)"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"host_memory": "100TiB"}, "RAM available"),
        ({"host_memory": 100}, "cannot hold a page"),
        ({"host_memory": "lots"}, "host_memory must be"),
        ({"host_memory": "1MiB", "host_ratio": 1}, "not both"),
        ({"host_ratio": float("nan")}, "positive number"),
        ({"host_ratio": "2"}, "positive number"),
        ({"write_policy": "eager"}, "write_through, "),
        ({"prefetch_policy": None}, "best_effort, "),
        ({"load_threshold": -1}, "at least 0"),
        ({"storage_timeout": 0}, "positive number"),
        ({"storage": ""}, "a folder"),
        ({"storage": 7}, "a folder"),
        ({"replica": 1}, "replica"),
    ],
)
def test_bad_options_change_nothing(manager, cache, options, reason):
    with pytest.raises(kvjax.InvalidArgumentError, match=reason):
        Tiers(manager, cache, **options)
    assert manager.stats().tiers is None


def test_unsuitable_managers_and_caches(manager, cache, tmp_path, monkeypatch):
    def refused(reason, manager, cache, **options):
        with pytest.raises(kvjax.InvalidArgumentError, match=reason):
            Tiers(manager, cache, **options)

    refused("weight_version", kvjax.CacheManager(PLAN), cache, storage=tmp_path)
    refused("reuse=True", kvjax.CacheManager(PLAN, reuse=False), cache)
    refused("different plans", kvjax.CacheManager(small_plan((FULL,))), cache)
    refused("CacheManager", cache, manager)
    with Tiers(manager, cache):
        refused("already has", manager, cache)
    monkeypatch.setattr(page_format, "MAX_PAYLOAD_BYTES", 100)
    refused("smaller page_size", manager, cache, storage=tmp_path)
    assert not list(tmp_path.iterdir())


def test_sync_says_what_is_wrong(manager, cache):
    released = kvjax.KVCache.create(PLAN)
    released.release()
    with Tiers(manager, cache) as tiers:
        with pytest.raises(kvjax.KVJaxError, match="released"):
            tiers.sync(released)
        with pytest.raises(kvjax.InvalidArgumentError, match="outside jit"):
            jax.jit(tiers.sync)(cache)
        with pytest.raises(kvjax.SequenceError, match="another CacheManager"):
            tiers.is_loading(kvjax.CacheManager(PLAN).admit([1]))
    tiers.close()
    with pytest.raises(kvjax.InvalidArgumentError, match="closed"):
        tiers.sync(cache)


def test_a_second_thread_is_refused_during_a_sync(manager, cache):
    refusals = []

    def intrude():
        with pytest.raises(kvjax.ConcurrentUseError) as refusal:
            manager.admit([1])
        refusals.append(refusal)

    with Tiers(manager, cache) as tiers:
        thread = threading.Thread(target=intrude)
        tiers._tiering.sync = lambda **_: (thread.start(), thread.join())
        tiers.sync(cache)
    assert refusals


@pytest.mark.parametrize(
    ("layer", "split", "reason"),
    [
        (FULL, {"tp": 2}, "2 tensor shards"),
        (kvjax.LayerSpec(kvjax.MLA(16, 8)), {"tp": 2}, "2 tensor shards"),
        (FULL, {"pp": 2}, "2 pipeline stages"),
    ],
)
def test_a_rank_may_not_decide_alone(layer, split, reason):
    plan = small_plan((layer, layer), **split)
    manager, pages = kvjax.CacheManager(plan), SimulatedPages(plan, Faults())
    with pytest.raises(kvjax.InvalidArgumentError, match=f"{reason}.*Pass agree"):
        Tiers(manager, None, device_pages=pages)
    with pytest.raises(kvjax.InvalidArgumentError, match="agree must be a function"):
        Tiers(manager, None, device_pages=pages, agree=True)
    Tiers(manager, None, device_pages=pages, agree=lambda values: values).close()


@pytest.mark.parametrize(
    "where",
    [
        "127.0.0.1:1",
        "127.0.0.1",
        "localhost",
        "[::1]:1",
        ":s3cret@127.0.0.1:1",
        "redis:/:s3cret@127.0.0.1:1",
        "redis//:s3cret@127.0.0.1:1",
        "rediis://:s3cret@127.0.0.1:1",
        "unix:/nonexistent.sock",
        pathlib.Path("redis://:s3cret@127.0.0.1:1"),
        pathlib.Path("store/valkeys://:s3cret@127.0.0.1:1"),
    ],
    ids=range(11),
)
def test_a_mistyped_address_never_becomes_a_folder(manager, cache, tmp_path, monkeypatch, where):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kvjax.InvalidArgumentError, match="URL") as refusal:
        Tiers(manager, cache, storage=where)
    assert "s3cret" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["redis", "redis/kv", "v1.2", "./run:1", "runs/12:30", "a@b"])
def test_ordinary_names_are_folders(manager, cache, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Tiers(manager, cache, storage=name).close()
    assert (tmp_path / name / "kvjax-v1").is_dir()


def test_tiers_that_are_dropped_leave_no_thread(cache, tmp_path):
    before = set(threading.enumerate())
    tiers = Tiers(kvjax.CacheManager(PLAN, weight_version="v1"), cache, storage=tmp_path)
    threads = set(threading.enumerate()) - before
    del tiers
    gc.collect()
    for thread in threads:
        thread.join(5)
    assert threads
    assert not any(thread.is_alive() for thread in threads)
