"""Copies straight between the cache and host memory that the CPU shares, as on NVIDIA cards."""

import functools
import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import kvjax
from kvjax.testing import assert_no_recompile
from kvjax.tiers import Tiers, device_pages, mapped_pages, page_format
from kvjax.tiers.host_pages import Piece
from kvjax.tiers.mapped_pages import MappedPages
from tests.support.mapped_memory import use_mapped_pages
from tests.support.specs import FULL
from tests.support.tier_caches import (
    CASES,
    admit,
    case_plan,
    crowd_out,
    needed_bytes,
    pretend_to_run,
    random_cache,
    small_plan,
)
from tests.tiers.test_round_trip import LENGTH, OPTIONS, read, write

DEVICE = jax.devices()[0]
needs_gpu = pytest.mark.skipif(DEVICE.platform != "gpu", reason="needs a GPU")
pytestmark = pytest.mark.skipif(DEVICE.platform == "tpu", reason="needs CUDA")


@pytest.fixture(autouse=True)
def mapped(monkeypatch):
    use_mapped_pages(monkeypatch)


def ids(*pages):
    return np.array(pages, np.int32)


@jax.jit
def late(array):
    """The same values, after a while."""
    work = jax.lax.fori_loop(0, 40, lambda _, x: jnp.tanh(x @ x), jnp.eye(512) + array.ravel()[0])
    return jnp.where(work[0, 0] < 2, array, 0)


@pytest.mark.parametrize("name", CASES)
def test_direct_copies_store_and_load_what_copies_through_blocks_do(tmp_path, monkeypatch, name):
    plan, folders = case_plan(name), [tmp_path / "direct", tmp_path / "blocks"]
    with monkeypatch.context() as patch:
        patch.delattr(device_pages, "gather_pages")
        patch.delattr(device_pages, "scatter_pages")
        assert write(plan, folders[0]) == read(plan, folders[0])
    monkeypatch.setattr(device_pages.CachePages, "needs_staging", lambda *_: True)
    write(plan, folders[1])
    direct, blocks = ({p.name: p.read_bytes() for p in f.rglob("*.kv")} for f in folders)
    assert direct == blocks


def test_a_long_prefix_goes_in_one_warmed_up_copy_of_several_batches(monkeypatch):
    monkeypatch.setattr(page_format, "_BATCH_PAGES", 2)
    plan = small_plan((FULL,))
    manager, cache = kvjax.CacheManager(plan), kvjax.KVCache.create(plan)
    with Tiers(manager, cache) as tiers:
        cache, ((share, _),) = tiers.warm_up(cache), tiers._pool.arenas[0].mapped
        cache = cache.with_buffers(0, random_cache(plan).pools[0].buffers)
        pretend_to_run(manager, seq := admit(manager), LENGTH)
        expected, (before, _) = needed_bytes(manager, cache, seq), share._turns[-1]
        with assert_no_recompile():
            cache = tiers.sync(cache)
            manager.release(seq)
            crowd_out(manager)
            seq = admit(manager)
            cache = tiers.sync(cache)
            pretend_to_run(manager, admit(manager, [2] * 5), 4)
            cache = tiers.sync(cache)
        assert share._turns[-1][0] - before == 3
    assert needed_bytes(manager, cache, seq) == expected


def test_padding_is_written_in_neither_direction():
    pool = MappedPages(DEVICE, 4, [Piece((2, 3), np.dtype("float32"))])
    values = np.arange(30, dtype=np.float32).reshape(2 * 5, 3)
    pool.put(ids(1, 2, 3), [np.full((3, 2, 3), -1, np.float32)])
    pool.offload([jnp.array(values)], ids(4, 0, 0), ids(3, 0, 0))
    assert (np.asarray(pool.get(ids(1, 2))) == -1).all()
    (loaded,) = pool.load([jnp.array(values)], ids(1, 0, 0), ids(3, 0, 0))
    expected = values.copy()
    expected[[1, 6]] = values[[4, 9]]
    np.testing.assert_array_equal(loaded, expected)


def test_queued_copies_keep_their_page_numbers_and_threads_wait_for_them(monkeypatch):
    monkeypatch.setattr(mapped_pages, "_RING_SLOTS", 4)
    pool = MappedPages(DEVICE, 12, [Piece((1, 1), np.dtype("float32"))])
    values = jax.device_put(np.arange(12, dtype=np.float32)[:, None], DEVICE)
    pool.offload([late(values)], ids(0), ids(0))  # Compiles both.
    for count in (2, 11):
        buffer = late(values + count)
        for page in range(1, count + 1):
            pool.offload([buffer], ids(page), ids(page))
        access = pool.access(ids(*range(1, count + 1)), to_fill=False)
        access.wait()
        found = [access.page(i)[0].item() for i in range(count)]
        assert found == list(range(count + 1, 2 * count + 1))


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_threads_and_a_busy_device_take_turns_on_a_small_host(tmp_path, write_policy):
    plan = small_plan((FULL,), kv_dtype="float32")
    manager, cache = kvjax.CacheManager(plan, weight_version="v1"), random_cache(plan)
    options = {"host_ratio": 1, "write_policy": write_policy, "load_threshold": 1} | OPTIONS
    prompts, checks = [0, 1, 2, 0, 3, 3, 1, 0, 4, 2, 2, 3, 0, 4, 1], []

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache, pages, is_new, values):
        k, v = cache.pools[0].buffers
        k = k.at[pages].set(jnp.where(is_new, late(values), k[pages].T).T)
        return cache.with_buffers(0, [k, v]), (values == k[pages].T).all()

    with Tiers(manager, cache, storage=tmp_path, **options) as tiers:
        for previous, prompt in itertools.pairwise([None, *prompts]):
            if prompt == previous:  # Some hits on storage do not depend on the threads' pace.
                cache = tiers.flush(cache)
                manager.reset()
            seq = admit(manager, [prompt] * (LENGTH + 1))
            cache = tiers.sync(cache, wait=True)
            pretend_to_run(manager, seq, LENGTH)
            columns = np.arange(LENGTH // plan.page_size, dtype=np.float32)
            is_new = columns >= seq.num_cached // plan.page_size
            pages = manager.page_table(seq, 0)
            cache, is_right = step(cache, pages, is_new, 10 * prompt + columns)
            checks.append(is_right)
            manager.release(seq)
        stats = manager.stats().tiers
    assert all(checks)
    assert stats.storage_hit_tokens > 0 == stats.storage_errors


def test_a_pool_that_jax_has_moved_is_not_stored_from_its_old_place(tmp_path, caplog):
    plan = small_plan((FULL,))
    manager, cache = kvjax.CacheManager(plan, weight_version="v1"), random_cache(plan)
    with Tiers(manager, cache, storage=tmp_path, **OPTIONS) as tiers:
        ((share, _),) = tiers._pool.arenas[0].mapped
        old = list(share._pools)  # Here, nothing else keeps the memory of the views.
        pretend_to_run(manager, admit(manager), LENGTH)
        with jax.disable_jit():
            tiers.flush(cache)
        assert not old[0].is_deleted()
        assert manager.stats().tiers.storage_errors > 0
    assert "moved the host tier" in caplog.text
    assert not list(tmp_path.rglob("*.kv"))


@pytest.mark.parametrize("is_closed", [True, False])
def test_memory_is_freed_on_closing_or_by_the_next_tiers_but_never_by_the_collector(is_closed):
    plan = small_plan((FULL,))
    tiers = Tiers(kvjax.CacheManager(plan), cache := random_cache(plan))
    memory = weakref.ref(tiers._pool.arenas[0].mapped[0][0]._views[0])
    if is_closed:
        tiers.close()
    else:
        del tiers
        gc.collect()
        assert memory() is not None
        Tiers(kvjax.CacheManager(plan), cache)
    assert memory() is None


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_load_that_fails_on_the_second_device_is_a_miss_and_keeps_the_cache(monkeypatch):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:2], (1, 2)), ("dp", "tp"))
    plan = small_plan((FULL,), tp=2)
    manager, cache = kvjax.CacheManager(plan), random_cache(plan, mesh=mesh)
    with Tiers(manager, cache) as tiers:
        pretend_to_run(manager, seq := admit(manager), LENGTH)
        expected = needed_bytes(manager, cache, seq)
        cache = tiers.sync(cache)
        manager.release(seq)
        crowd_out(manager)
        with monkeypatch.context() as patch:
            patch.setattr(tiers._pool.arenas[0].mapped[1][0], "load", lambda *_: 1 / 0)
            seq = admit(manager)
            cache = tiers.sync(cache)
        assert (seq.num_cached, manager.stats().tiers.copy_errors) == (0, 1)
        seq = admit(manager)
        cache = tiers.sync(cache)
    assert needed_bytes(manager, cache, seq) == expected


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32", "uint8"])
@pytest.mark.parametrize("shape", [(16, 8, 128), (16, 576), (3, 5)])
def test_a_direct_copy_stages_nothing_in_device_memory(dtype, shape):
    array, size = jax.ShapeDtypeStruct, 128
    buffer = array((32 * 1000, *shape), dtype)
    pool = array((2000, 32, np.prod(shape)), f"uint{8 * buffer.dtype.itemsize}")
    rest = array((64, 2, 2048), "int32"), array((), "int32"), size
    for copy in (
        mapped_pages._offload.lower([pool] * 2, [buffer] * 2, *rest),
        mapped_pages._load.lower([buffer] * 2, [pool] * 2, *rest),
    ):
        assert copy.compile().memory_analysis().temp_size_in_bytes < 50_000


@needs_gpu
def test_a_pool_takes_no_device_memory_and_gives_its_ram_back():
    process, size = psutil.Process(), 3 << 28
    jnp.zeros(1).block_until_ready()
    on_device = DEVICE.memory_stats()["bytes_in_use"]
    pool = MappedPages(DEVICE, 768, [Piece((1, 1 << 20), np.dtype("uint8"))])
    pool.put(ids(767), [np.ones((1, 1, 1 << 20), np.uint8)])
    assert np.asarray(pool.get(ids(767))).all()
    assert DEVICE.memory_stats()["bytes_in_use"] - on_device < size / 8
    with_pool = process.memory_info().rss
    del pool
    mapped_pages.free_unused_pages()
    assert with_pool - process.memory_info().rss == pytest.approx(size, rel=0.1)
