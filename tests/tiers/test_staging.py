"""Copies that run beside the steps: no page is read before it has arrived, or reused too early."""

import dataclasses
import functools
import hashlib
import math
import threading
import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import kvjax
from kvjax.manager.manager import books_of
from kvjax.prefix.eviction import make_room, num_available
from kvjax.testing import assert_no_recompile
from kvjax.tiers import Tiers, cuda_memory, page_format, staging
from kvjax.tiers.placement import read_ahead
from tests.support.mapped_memory import use_mapped_pages
from tests.support.specs import FULL
from tests.support.thread_ranks import run_ranks
from tests.support.tier_caches import (
    PROMPT,
    admit,
    case_plan,
    needed_bytes,
    pretend_to_run,
    random_cache,
    small_plan,
)
from tests.tiers.test_round_trip import LENGTH, OPTIONS, read

pytestmark = pytest.mark.skipif(jax.default_backend() == "tpu", reason="needs CUDA")

PLAN = small_plan((FULL,))
PAGE_BYTES = PLAN.page_size * PLAN.bytes_per_token
OTHER = list(range(200, 227))


class Link:
    """The copy engines. They stand still until they are let go."""

    def __init__(self, copy):
        self.copy, self.is_open, self.num_bytes, self.fails = copy, threading.Event(), 0, False

    def __call__(self, device, targets, sources, sizes):
        assert self.is_open.wait(20)
        if self.fails:
            raise MemoryError("injected")
        self.copy(device, targets, sources, sizes)
        self.num_bytes += int(sizes.sum())

    def open_soon(self):
        threading.Timer(0.2, self.is_open.set).start()


@pytest.fixture
def link(monkeypatch):
    use_mapped_pages(monkeypatch)
    monkeypatch.setattr(staging, "_MIN_BYTES", 1)
    monkeypatch.setattr(read_ahead, "MIN_BYTES", 1)
    monkeypatch.setattr(page_format, "_BATCH_PAGES", 2)
    monkeypatch.setattr(cuda_memory, "copy", link := Link(cuda_memory.copy))
    return link


class Server:
    def __init__(self, plan=PLAN, mesh=None, staging_bytes=2**20, **options):
        plan = dataclasses.replace(plan, staging_bytes=staging_bytes)
        self.manager = kvjax.CacheManager(plan, weight_version="v1")
        self.cache = random_cache(plan, mesh=mesh)
        self.tiers = Tiers(self.manager, self.cache, **{"load_threshold": 1} | options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.tiers.close()

    def sync(self, **options):
        self.cache = self.tiers.sync(self.cache, **options)
        self.manager.audit()

    def flush(self):
        self.cache = self.tiers.flush(self.cache)

    def save(self, prompt=PROMPT):
        """Start to save a prefix, then give its device pages other contents. Returns its bytes."""
        pretend_to_run(self.manager, seq := admit(self.manager, prompt), LENGTH)
        expected = self.bytes_of(seq)
        self.manager.release(seq)
        self.sync()
        self.evict()
        self.cache = dataclasses.replace(self.cache, pools=_scramble(self.cache.pools))
        return expected

    def evict(self):
        tree = books_of(self.manager).tree
        for arena in tree.arenas:
            make_room(tree, arena, num_available(tree, arena))

    def beside_another(self, prompt=PROMPT):
        """Admit a prompt while a sequence runs."""
        encoder = kvjax.EncoderInput(3, "other") if self.manager.plan.max_encoder_len else None
        pretend_to_run(self.manager, self.manager.admit([5, 6], encoder=encoder), 1)
        seq = admit(self.manager, prompt)
        self.sync()
        return seq

    def until_loaded(self, seq):
        lengths, deadline = {seq.num_cached}, time.monotonic() + 20
        while self.tiers.is_loading(seq):
            assert time.monotonic() < deadline
            self.sync()
            lengths.add(seq.num_cached)
        return sorted(lengths)

    def load(self, prompt=PROMPT):
        seq = admit(self.manager, prompt)
        self.sync(wait=True)
        found = self.bytes_of(seq) if seq.num_cached else None
        self.manager.release(seq)
        return found

    def bytes_of(self, seq):
        return needed_bytes(self.manager, self.cache, seq)


@functools.partial(jax.jit, donate_argnums=0)
def _scramble(pools):
    return tuple(
        dataclasses.replace(pool, buffers=tuple(-buffer for buffer in pool.buffers))
        for pool in pools
    )


@pytest.mark.parametrize(
    "name", ["mha-fp8_e4m3", "nsa-fp8", "window", "recurrent", "cross attention"]
)
def test_pages_leave_and_return_beside_steps_that_donate_the_cache(link, name):
    with Server(case_plan(name)) as server:
        expected = server.save()
        seq = server.beside_another()
        server.sync()
        assert (server.tiers.is_loading(seq), seq.num_cached, link.num_bytes) == (True, 0, 0)
        link.is_open.set()
        assert server.until_loaded(seq) == [0, LENGTH]
        assert server.bytes_of(seq) == expected
        assert link.num_bytes >= 2 * len(expected)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_each_device_stages_its_own_shard(link):
    mesh = jax.sharding.Mesh([jax.devices()[:2]], ("dp", "tp"))
    plan = small_plan((FULL,), tp=2)
    link.is_open.set()
    with Server(plan, mesh) as server:
        expected = server.save()
        server.until_loaded(seq := server.beside_another())
        assert (server.bytes_of(seq), link.num_bytes) == (expected, 2 * len(expected))


def test_a_load_between_steps_waits_for_the_save(link):
    with Server() as server:
        expected = server.save()
        link.open_soon()
        assert server.load() == expected


def test_storage_waits_for_the_save(link, tmp_path):
    with Server(storage=tmp_path, **OPTIONS) as server:
        expected = server.save()
        link.open_soon()
        server.flush()
        server.manager.reset()
        assert server.load() == expected


@pytest.mark.parametrize("writer", ["the device", "the device after a reset", "storage"])
def test_a_late_save_does_not_arrive_in_host_pages_that_were_reused(link, tmp_path, writer):
    with Server(staging_bytes=0, storage=tmp_path, **OPTIONS) as server:
        expected = server.save(OTHER)
        server.flush()
    with Server(host_memory=7 * PAGE_BYTES, storage=tmp_path, **OPTIONS) as server:
        server.tiers._tiering.remote.is_enabled = False  # Or its writes would hold the pages.
        server.save()
        server.tiers._pool.staging.capacity = 0  # The next copy overtakes it.
        link.open_soon()
        if writer == "storage":
            server.tiers._tiering.remote.is_enabled = True
            server.load(OTHER)
            server.evict()
        else:
            if "reset" in writer:
                server.manager.reset()
                server.tiers._tiering.remote.is_enabled = False
            expected = server.save(OTHER)
        server.flush()
        assert link.num_bytes == len(expected)
        assert server.load(OTHER) == expected


def test_pages_in_use_wait_on_the_device_for_room_and_leave_before_they_can_be_evicted(link):
    with Server(staging_bytes=4 * PAGE_BYTES) as server:
        server.tiers._pool.formats[0].direct_sizes = [1, 2]
        pretend_to_run(server.manager, seq := admit(server.manager), LENGTH)
        expected = server.bytes_of(seq)
        for _ in range(2):
            server.sync()
            assert 0 < server.manager.stats().tiers.offloaded_pages <= 4
        server.manager.release(seq)
        link.open_soon()
        server.sync()
        server.evict()
        assert server.load() == expected


def test_what_does_not_fit_goes_between_steps_and_a_long_hit_comes_in_parts(link):
    with Server(staging_bytes=4 * PAGE_BYTES) as server:
        server.tiers._pool.formats[0].direct_sizes = [1, 2]
        expected = server.save()
        link.is_open.set()
        server.flush()
        assert link.num_bytes == 4 * PAGE_BYTES
        assert server.until_loaded(seq := server.beside_another()) == [0, 8, 16, 24]
        assert server.bytes_of(seq) == expected
        assert server.manager.stats().tiers.host_hit_tokens == LENGTH


def test_a_save_waits_for_room_that_an_earlier_step_holds(link):
    with Server(staging_bytes=8 * PAGE_BYTES) as server:
        server.save()
        link.open_soon()
        expected = server.save(OTHER)
        assert link.num_bytes >= 4 * PAGE_BYTES
        assert server.load(OTHER) == expected
        assert link.num_bytes == 2 * len(expected)


def test_a_long_copy_is_cut_into_bursts(monkeypatch):
    monkeypatch.setattr(cuda_memory, "_BURST_BYTES", 10)
    lists, bounds = cuda_memory._cut(*np.array([[100, 200, 300], [500, 600, 700], [4, 23, 3]]))
    assert [each.tolist() for each in lists] == [
        [100, 200, 206, 216, 300],
        [500, 600, 606, 616, 700],
        [4, 6, 10, 7, 3],
    ]
    assert bounds == [0, 2, 3, 5]


def test_a_failed_save_is_a_miss_and_is_not_stored(link, tmp_path):
    with Server(storage=tmp_path, **OPTIONS) as server:
        server.save()
        link.fails = True
        link.is_open.set()
        server.flush()
        server.until_loaded(seq := server.beside_another())
        assert seq.num_cached == 0 < server.manager.stats().tiers.copy_errors
    assert not list(tmp_path.rglob("*.kv"))


@pytest.mark.parametrize("name", ["mha-bf16", "window", "recurrent"])
def test_a_prefix_whose_save_failed_is_saved_when_it_next_runs(link, name):
    link.fails = True
    link.is_open.set()
    with Server(case_plan(name)) as server:
        server.save()
        server.flush()
        link.fails = False
        kept = server.save(OTHER)
        assert server.load() is None
        expected = server.save()
        assert server.load() == expected
        server.evict()
        assert server.load(OTHER) == kept


def test_storage_gets_a_prefix_whose_save_failed_once_it_is_reused(link, tmp_path):
    link.fails = True
    link.is_open.set()
    with Server(storage=tmp_path, **OPTIONS) as server:
        pretend_to_run(server.manager, seq := admit(server.manager), LENGTH)
        server.manager.release(seq)
        server.flush()
        link.fails = False
        expected = server.load()
        server.flush()
    assert read(PLAN, tmp_path) == hashlib.sha256(expected).hexdigest()


def test_a_save_that_failed_on_one_rank_is_forgotten_on_all(link):
    link.is_open.set()

    def rank(index, agree):
        with Server(agree=agree) as server, pytest.MonkeyPatch.context() as patch:
            if index:
                patch.setattr(server.tiers._pool.arenas[0], "transfer", None)
            server.save()
            server.flush()
            return server.load(), server.manager.stats().tiers.host_used

    assert run_ranks(rank) == [(None, {"full": 0})] * 2


def test_pages_that_fail_to_come_ahead_are_loaded_between_steps(link):
    link.is_open.set()
    with Server() as server:
        expected = server.save()
        server.flush()
        link.fails = True
        server.until_loaded(seq := server.beside_another())
        assert server.bytes_of(seq) == expected


@pytest.mark.parametrize("end", ["release", "run", "wait", "invalidate"])
def test_a_sequence_that_stops_waiting_leaves_nothing_held(link, end):
    with Server() as server:
        expected = server.save()
        seq, manager = server.beside_another(), server.manager
        link.open_soon()
        if end == "release":
            manager.release(seq)
        elif end == "run":
            pretend_to_run(manager, seq, 1)
        elif end == "invalidate":
            manager.invalidate("v2")
        server.sync(wait=end == "wait")
        assert server.bytes_of(seq) == expected if end == "wait" else not seq.num_cached
        assert not server.tiers._tiering.index.arenas[0].num_held
        assert not server.tiers._pool.staging._arriving


@pytest.mark.parametrize("options", [{"prefetch_policy": "best_effort"}, {"staging_bytes": 0}])
def test_options_under_which_no_sequence_waits_for_the_host(link, options):
    link.is_open.set()
    with Server(**options) as server:
        expected = server.save()
        assert server.bytes_of(server.beside_another()) == expected


@pytest.mark.parametrize("staging_bytes", [0, 2**20])
@pytest.mark.parametrize("slip", ["out of step", "scales"])
def test_a_slip_that_shows_after_the_save_keeps_its_pages_from_use(
    link, tmp_path, monkeypatch, staging_bytes, slip
):
    plan = case_plan("mha-fp8_e4m3")
    begin = jax.jit(lambda cache, inputs: cache.begin(inputs)[0], donate_argnums=0)
    link.is_open.set()

    def run(prompt, is_skipped=False):
        step = server.manager.prepare([seq := admit(server.manager, prompt)], LENGTH)
        if not is_skipped:
            server.cache = begin(server.cache, step.inputs)
        server.manager.commit(step)
        server.manager.release(seq)

    with Server(plan, storage=tmp_path, staging_bytes=staging_bytes, **OPTIONS) as server:
        monkeypatch.setattr(server.tiers._pool.device, "record", lambda *_: None)  # Still running.
        run(OTHER)
        server.flush()
        if slip == "scales":
            (pool,) = server.cache.pools
            pool = dataclasses.replace(pool, scales=2 * pool.scales)
            server.cache = dataclasses.replace(server.cache, pools=(pool,))
        run(PROMPT, is_skipped=slip == "out of step")
        with pytest.raises(kvjax.OutOfStepError, match=slip):
            server.flush()
        server.evict()
        assert server.load() is None
    assert len(list(tmp_path.rglob("*.kv"))) == LENGTH // plan.page_size
    assert read(plan, tmp_path) is None


def test_warming_up_compiles_every_staged_copy(link):
    link.is_open.set()
    with Server(small_plan((FULL, FULL, FULL))) as server:
        server.cache = server.tiers.warm_up(server.cache)
        pretend_to_run(server.manager, seq := admit(server.manager), LENGTH)
        with assert_no_recompile():
            server.sync()
            server.manager.release(seq)
            server.evict()
            assert server.until_loaded(server.beside_another()) == [0, LENGTH]


@pytest.mark.parametrize(
    ("options", "free_gib", "least", "most"),
    [
        ({"memory": "8GiB"}, 70, 0, 2**20),
        ({"memory": "8GiB", "staging_memory": "1GiB"}, 70, 2**30, 2**30),
        ({"memory": "1GiB", "max_total_tokens": 64}, 70, 2**30 - 2**20, 2**30),
        ({"max_total_tokens": 64}, 70, 2**32, 2**32),
        ({"max_total_tokens": 64}, 4, 2**30, 2**30),
        ({"max_total_tokens": 64, "staging_memory": 0}, 70, 0, 0),
    ],
)
def test_blocks_and_the_cache_fit_the_budget_together(options, free_gib, least, most):
    plan = kvjax.plan(kvjax.ModelSpec((FULL,) * 64, 4096), **options)
    card = SimpleNamespace(memory_stats=lambda: {"bytes_limit": free_gib << 30, "bytes_in_use": 0})
    size = staging.size_staging(plan, [SimpleNamespace(parts=[SimpleNamespace(device=card)])])
    assert least <= size <= most
    assert plan.total_bytes + size <= (plan.budget_bytes or math.inf)
