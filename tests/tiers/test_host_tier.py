"""What is copied to the host, what stays there, and what comes back. Every hit is verified."""

import subprocess
import sys

import numpy as np
import pytest

import kvjax
from kvjax.tiers.placement.tiering import Policies, Tiering
from tests.support.simulation import MODELS, Job, tiny_plan
from tests.support.tiered_ops import TieredOps


def prompt(n, length=17):
    return [n * 100 + i for i in range(length)]


def make(model="full", num_pages=12, **tiers):
    return TieredOps(tiny_plan(model, num_pages=num_pages), tiers)


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
@pytest.mark.parametrize("model", MODELS)
def test_evicted_conversations_come_back(model, write_policy):
    options = {"max_mamba_cache_size": 5} if "recurrent" in model or model == "mixed" else {}
    plan = tiny_plan(model, num_pages=12, **options)
    sim = TieredOps(plan, {"host_ratio": 20, "write_policy": write_policy})

    def identity(n):
        return {"encoder": kvjax.EncoderInput(7, str(n))} if plan.max_encoder_len else {}

    for n in range(16):
        sim.serve(prompt(n, 21), **identity(n))
    request = sim.admit(prompt(0, 21), **identity(0))
    assert request.seq.num_cached < 20
    sim.sync()
    assert request.seq.encoder_cached == bool(plan.max_encoder_len)
    sim.release(request)
    assert [sim.hit(prompt(n, 21), **identity(n)) for n in range(16)] == [20] * 16
    assert sim.manager.stats().hit_tokens == 17 * 20 + (model == "chunked") * 16 * 16
    sim.drain()


def test_max_cached_limits_what_comes_back():
    sim = make(host_ratio=20)
    for n in range(8):
        sim.serve(prompt(n))
    assert sim.hit(prompt(0), max_cached=9) == sim.tier_stats.host_hit_tokens == 8
    assert sim.hit(prompt(1)) == 16


def test_each_write_policy_copies_at_its_own_time():
    def offloaded(policy):
        sim, counts = make(write_policy=policy), []
        for n in (0, 0, 1, 2):
            sim.serve(prompt(n))
            counts.append(sim.tier_stats.offloaded_pages)
        return counts

    assert offloaded("write_through") == [4, 4, 8, 12]
    assert offloaded("write_through_selective") == [0, 4, 4, 4]
    assert offloaded("write_back") == [0, 0, 0, 1]


def test_write_back_adds_the_host_to_the_device():
    sim = make(write_policy="write_back", host_ratio=1)
    for _ in range(2):
        hits = [sim.hit(prompt(n)) for n in range(4)]
    assert hits == [16] * 4


def test_write_back_with_a_full_host_skips_what_does_not_fit():
    sim = make(write_policy="write_back", host_ratio=0.25)
    sim.serve(prompt(0, 44))
    sim.serve(prompt(1, 44))
    assert sim.tier_stats.skipped_pages > 0
    sim.drain()


def test_the_host_evicts_only_the_tail_of_its_oldest_prefix():
    sim = make(host_memory=11 * 128)
    assert sim.tier_stats.host_capacity == {"full": 10}
    for n in range(3):
        sim.serve(prompt(n))
        sim.evict_device()
    assert sim.tier_stats.host_evicted_pages == 2
    requests = [sim.admit_and_wait(prompt(n)) for n in range(3)]
    assert [request.seq.num_cached for request in requests] == [8, 16, 16]


def test_only_what_the_device_lacks_is_loaded():
    sim = make(host_ratio=4)
    sim.serve(prompt(0, 33))
    sim.serve(prompt(1, 24))  # takes two pages off the first
    assert sim.hit(prompt(0, 33)) == 32
    assert (sim.tier_stats.loaded_pages, sim.tier_stats.host_hit_tokens) == (2, 8)


def test_a_window_comes_back_without_the_pages_before_it():
    sim = make("full+window", num_pages=24, host_ratio=4)
    sim.serve(prompt(0, 41))
    sim.evict_device()
    assert sim.hit(prompt(0, 41)) == 40
    assert sim.tier_stats.loaded_pages == 10 + 2


def test_a_short_hit_is_not_worth_a_copy():
    sim = make(load_threshold=10)
    sim.serve(prompt(0))
    sim.evict_device()
    assert sim.admit_and_wait(prompt(0, 9)).seq.num_cached == 0
    assert sim.admit_and_wait(prompt(0, 13)).seq.num_cached == 12


def test_a_load_takes_no_more_than_is_available():
    sim = make()
    sim.serve(prompt(0))
    sim.prefill(sim.admit(prompt(1, 40)))
    assert sim.admit_and_wait(prompt(0)).seq.num_cached == 8
    sim.check()


def test_a_retracted_sequence_resumes_from_the_host():
    sim = make()
    sim.prefill(request := sim.admit(prompt(0)))
    sim.decode([request], 8)
    sim.retract(request)
    sim.sync()
    sim.evict_device()
    sim.resume(request)
    sim.sync()
    assert request.seq.num_computed == 24
    assert sim.manager.stats().hit_tokens == 0
    sim.prefill(request)


@pytest.mark.parametrize("failing", ["offload", "load"])
def test_a_failed_copy_is_a_counted_logged_miss(failing, caplog):
    sim = make()
    sim.faults.rate = float(failing == "offload")
    sim.serve(prompt(0))
    sim.evict_device()
    sim.faults.rate = float(failing == "load")
    assert sim.hit(prompt(0)) == 0
    assert sim.tier_stats.copy_errors == 1
    assert "failed: injected" in caplog.text
    sim.drain()


def test_nothing_is_loaded_into_pages_that_a_prepared_step_will_write():
    sim = make(num_pages=9)
    sim.serve(prompt(0))
    sim.evict_device()
    doomed, other = sim.admit(prompt(1, 16)), sim.admit(prompt(2, 4))
    sim.prepare([Job(doomed, 16), Job(other, 4)])
    sim.release(doomed)
    request = sim.admit_and_wait(prompt(0))
    sim.finish_flights()
    sim.sync()
    assert request.seq.num_cached == 16
    sim.prefill(request)


@pytest.mark.parametrize("forget", ["invalidate", "reset"])
def test_the_host_forgets_with_the_device(forget):
    sim = make()
    sim.serve(prompt(0))
    getattr(sim, forget)()
    assert sim.tier_stats.host_used == {"full": 0}
    assert sim.hit(prompt(0)) == 0


def test_tiers_can_be_added_and_removed_while_a_manager_is_in_use():
    sim = make()
    sim.tiers.close()
    sim.prefill(request := sim.admit(prompt(0)))
    assert sim.manager.stats().tiers is None
    sim.attach_tiers()
    sim.sync()
    sim.release(request)
    sim.evict_device()
    assert sim.hit(prompt(0)) == 16


def test_a_prefix_evicted_page_by_page_stays_one_node():
    sim = make(host_ratio=4)
    sim.serve(prompt(0, 44))
    sim.prefill(request := sim.admit(prompt(1, 1)))
    sim.decode([request], 44)
    assert sum(not node.on_device for node in sim.books.tree.nodes()) == 1


def test_a_host_tier_hits_as_often_as_a_device_of_its_size():
    def hit_tokens(device_pages, host_pages):
        manager = kvjax.CacheManager(tiny_plan(num_pages=device_pages), "lru")
        tiering = Tiering(manager, [host_pages], Policies(load_threshold=1)) if host_pages else None
        for n in np.random.default_rng(0).zipf(1.2, 600) % 60:
            seq = manager.admit(prompt(n, 33))
            if tiering:
                tiering.sync()
            manager.commit(manager.prepare([seq], 33 - seq.num_cached))
            manager.release(seq)
        return manager.stats().hit_tokens

    small, large = hit_tokens(20, 0), hit_tokens(200, 0)
    assert small < large / 2
    assert hit_tokens(20, 200) == pytest.approx(large, rel=0.03)


@pytest.mark.parametrize("failing_part", [None, 0, 2])
def test_a_large_save_starts_early_and_counts_whole_or_not_at_all(failing_part):
    spec = kvjax.ModelSpec.dense(num_layers=32, num_kv_heads=8, head_dim=128, context_len=8192)
    manager, parts = kvjax.CacheManager(kvjax.plan(spec, max_total_tokens=8192)), []

    def copier(offloads, loads):
        parts.append(offloads[0].device_pages)
        return len(parts) - 1 != failing_part

    tiering, seq = Tiering(manager, [512], copier=copier), manager.admit(range(4096))
    for _ in range(8):
        manager.commit(manager.prepare([seq], 512))
    tiering.sync()
    assert [len(pages) for pages in parts] == [32, 96, 128]
    assert len(np.unique(np.concatenate(parts))) == 256
    stats, saved = manager.stats().tiers, 256 if failing_part is None else 0
    assert (stats.offloaded_pages, stats.host_used["full"]) == (saved, saved)
    assert stats.copy_errors == (failing_part is not None)
    manager.audit()


def test_the_bookkeeping_needs_no_jax():
    code = "import sys, kvjax.tiers.placement.tiering; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
