"""Real pools: device, host, storage, a new process and the device again."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import kvjax
from kvjax.manager.manager import books_of
from kvjax.testing import assert_no_recompile
from kvjax.tiers import Tiers, device_pages
from tests.support.mapped_memory import use_mapped_pages
from tests.support.specs import FULL, RECURRENT
from tests.support.tier_caches import (
    CASES,
    LATENT,
    admit,
    case_plan,
    crowd_out,
    needed_bytes,
    pretend_to_run,
    random_cache,
    small_plan,
)

LENGTH = 24
OPTIONS = {"prefetch_threshold": 1, "prefetch_policy": "wait_complete"}


def write(plan, folder, cache=None, **options):
    """Store a prefix, and return a digest of its pages."""
    manager, cache = kvjax.CacheManager(plan, weight_version="v1"), cache or random_cache(plan)
    with Tiers(manager, cache, storage=folder, **OPTIONS | options) as tiers:
        pretend_to_run(manager, seq := admit(manager), LENGTH)
        cache = tiers.flush(cache)
        assert manager.stats().tiers.storage_errors == manager.stats().tiers.copy_errors == 0
    return hashlib.sha256(needed_bytes(manager, cache, seq, options.get("replica", 0))).hexdigest()


def read(plan, folder, cache=None, version="v1", **options):
    """The digest of what a new manager gets, in other pages than the writer's; None on a miss."""
    manager, cache = (
        kvjax.CacheManager(plan, weight_version=version),
        cache or random_cache(plan, 1),
    )
    for arena in books_of(manager).tree.arenas:
        if arena.slots is None:
            arena.free.assign(np.random.default_rng(0).permutation(arena.free.peek()))
    with Tiers(manager, cache, storage=folder, **OPTIONS | options) as tiers:
        seq = admit(manager)
        cache = tiers.sync(cache, wait=True)
        manager.audit()
    read.cache = cache
    if not seq.num_cached:
        return None
    return hashlib.sha256(needed_bytes(manager, cache, seq, options.get("replica", 0))).hexdigest()


@pytest.fixture(scope="module")
def digests(tmp_path_factory):
    """For each case, what this process wrote and what one with another hash seed read."""
    folder = tmp_path_factory.mktemp("store")
    written = {name: write(case_plan(name), folder) for name in CASES}
    code = """
from tests.tiers.test_round_trip import *
print(json.dumps({name: read(case_plan(name), sys.argv[1]) for name in CASES}))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", code, folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "12345"},
    )
    return written, json.loads(output)


@pytest.mark.parametrize("name", CASES)
def test_pages_are_bit_identical_in_a_new_process(digests, name):
    written, got = digests
    assert got[name] == written[name]


@pytest.mark.parametrize("shares", [False, True])
def test_stored_states_do_not_depend_on_whether_they_share_an_arena(tmp_path, shares):
    layers, _ = CASES["recurrent"]
    writer, reader = (small_plan(layers, fixed_state_pool=each) for each in (not shares, shares))
    assert (writer.shares_arena, reader.shares_arena) == (shares, not shares)
    digest = write(writer, tmp_path)
    assert read(reader, tmp_path) == digest

    def start(plan):
        manager, cache = kvjax.CacheManager(plan, weight_version="v1"), random_cache(plan)
        return manager, cache, admit(manager)

    manager, cache, seq = start(writer)
    pretend_to_run(manager, seq, LENGTH)
    data = kvjax.tiers.Handover(manager, cache).export(cache, seq)
    sent, (manager, cache, seq) = needed_bytes(manager, cache, seq), start(reader)
    cache = kvjax.tiers.Handover(manager, cache).receive(cache, seq, data)
    assert needed_bytes(manager, cache, seq) == sent


def test_pages_are_bound_to_the_model_and_the_format_but_not_to_the_pool_size(tmp_path):
    def plan(layers=(FULL, FULL), name="test", revision="", **options):
        spec = kvjax.ModelSpec(layers, 64, name=name, revision=revision)
        defaults = {"page_size": 4, "max_total_tokens": 60, "kv_dtype": "fp8_e4m3"}
        return kvjax.plan(spec, max_running_requests=2, **defaults | options)

    digest = write(plan(), tmp_path)
    assert read(plan(max_total_tokens=40), tmp_path) == digest
    others = plan(name="other"), plan(revision="2"), plan(kv_dtype="fp8_e5m2"), plan((FULL,))
    for other in (*others, plan(page_size=8)):
        assert read(other, tmp_path, kvjax.KVCache.create(other)) is None
    assert read(plan(), tmp_path, version="v2") is None
    assert read(plan(), tmp_path, kvjax.KVCache.create(plan()).with_scales(2.0)) is None


@pytest.fixture(params=["plain", "mapped"] if jax.default_backend() == "cpu" else ["its own"])
def any_host_memory(request, monkeypatch):
    if request.param == "mapped":
        use_mapped_pages(monkeypatch)


def addresses(cache):
    buffers = (buffer for pool in cache.pools for buffer in pool.buffers)
    return [s.data.unsafe_buffer_pointer() for b in buffers for s in b.addressable_shards]


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("layers", [(FULL, RECURRENT), (LATENT,)], ids=["split", "replicated"])
@pytest.mark.usefixtures("any_host_memory")
def test_a_sharded_replica_loads_in_place_and_leaves_the_other_alone(tmp_path, layers):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("dp", "tp"))
    plan = small_plan(layers, tp=2, dp=2)
    digest = write(plan, tmp_path, random_cache(plan, mesh=mesh), replica=1)
    cache = random_cache(plan, 1, mesh=mesh)
    before, places = np.array(cache.pools[0].buffers[0].copy()), addresses(cache)
    with jax.set_mesh(mesh):
        assert read(plan, tmp_path, cache, replica=0) == digest
    assert addresses(read.cache) == places
    buffer = read.cache.pools[0].buffers[0]
    whole = np.asarray(buffer)
    assert whole[len(whole) // 2 :].tobytes() == before[len(whole) // 2 :].tobytes()
    for shard in buffer.addressable_shards:
        assert np.asarray(shard.data).tobytes() == whole[shard.index].tobytes()
    # Only pages that every device holds whole can serve another number of devices.
    assert (read(small_plan(layers), tmp_path) is not None) == (layers == (LATENT,))


@pytest.mark.usefixtures("any_host_memory")
def test_after_warm_up_nothing_compiles_and_nothing_has_changed(tmp_path):
    plan = small_plan((FULL,), max_total_tokens=68)
    manager, cache = kvjax.CacheManager(plan, weight_version="v1"), random_cache(plan)
    before = [np.array(buffer.copy()).tobytes() for buffer in cache.pools[0].buffers]
    with Tiers(manager, cache, storage=tmp_path, load_threshold=1, **OPTIONS) as tiers:
        cache = tiers.warm_up(cache)
        assert [np.array(buffer.copy()).tobytes() for buffer in cache.pools[0].buffers] == before
        with assert_no_recompile():
            for pages in (1, 3, 6, 13):
                tokens = [pages] * (4 * pages + 1)
                pretend_to_run(manager, admit(manager, tokens), 4 * pages)
                cache = tiers.flush(cache)
                manager.reset()
                seq = admit(manager, tokens)
                cache = tiers.sync(cache, wait=True)
                assert seq.num_cached == 4 * pages
                manager.release(seq)


@pytest.mark.usefixtures("any_host_memory")
def test_an_offload_is_safe_against_the_next_steps_donation():
    plan = small_plan((FULL, FULL))
    manager, cache = kvjax.CacheManager(plan), random_cache(plan)
    wipe = jax.jit(lambda cache: jax.tree.map(lambda x: x * 0 + 1, cache), donate_argnums=0)
    with Tiers(manager, cache) as tiers:
        pretend_to_run(manager, seq := admit(manager), LENGTH)
        expected, places = needed_bytes(manager, cache, seq), addresses(cache)
        cache = wipe(tiers.sync(cache))
        manager.release(seq)
        crowd_out(manager)
        seq = admit(manager)
        cache = tiers.sync(cache)
        assert manager.stats().tiers.host_hit_tokens == LENGTH
    assert needed_bytes(manager, cache, seq) == expected
    assert addresses(cache) == places


@pytest.mark.parametrize("kv_dtype", ["float32", "bf16", "fp8"])
def test_no_copy_has_a_temporary_the_size_of_the_pool(kv_dtype):
    layout = small_plan((FULL, FULL), kv_dtype=kv_dtype, max_total_tokens=1 << 16).pools[0]
    buffer, pages = layout.buffers[0], np.zeros(8, np.int32)
    pool = jax.ShapeDtypeStruct(layout.shape(buffer), buffer.dtype)
    block = jax.ShapeDtypeStruct((8, 2, *buffer.page_shape), buffer.dtype)
    gather = device_pages.gather_pages.lower([pool], pages, layout.num_pages)
    scatter = device_pages.scatter_pages.lower([pool], pages, [block], layout.num_pages)
    for copy in (gather, scatter):
        assert copy.compile().memory_analysis().temp_size_in_bytes < layout.total_bytes / 100
