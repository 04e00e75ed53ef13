"""What is written to storage and fetched from it. The test decides when each call ends."""

import pytest

import kvjax
from tests.support.simulation import MODELS, tiny_plan
from tests.support.tiered_ops import MemoryStorage, TieredOps

PROMPT = list(range(41))


class Counting(MemoryStorage):
    reads = 0

    def get(self, key):
        self.reads += 1
        return super().get(key)


def stored(model="full", identity=None, page_size=4, **tiers):
    """A new process, after one that served `PROMPT`."""
    plan = tiny_plan(model, page_size=page_size, num_pages=160 // page_size)
    sim = TieredOps(plan, {"storage": Counting()} | tiers)
    sim.serve(PROMPT, **identity or {})
    sim.flush()
    sim.restart()
    sim.storage = sim.tier_options["storage"]
    return sim


def finish_calls(sim):
    sim.threads.run(lambda: True)
    sim.sync()


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
@pytest.mark.parametrize("model", MODELS)
def test_a_new_process_gets_a_full_hit(model, write_policy):
    identity = {"encoder": kvjax.EncoderInput(7, "audio")} if "encoder" in model else {}
    sim = stored(model, identity, write_policy=write_policy)
    request = sim.admit_and_wait([*PROMPT, 7], **identity)
    assert request.seq.num_cached == 40
    assert request.seq.encoder_cached == bool(identity)
    sim.prefill(request)
    sim.drain()


def test_only_the_last_window_is_read():
    sim = stored("full+window")
    assert sim.hit(PROMPT) == sim.tier_stats.storage_hit_tokens == 40
    assert sim.storage.reads == sim.tier_stats.fetched_pages == 10 + 2
    assert sim.tier_stats.offloaded_pages == 0


def test_a_state_is_reused_only_at_the_length_that_produced_it():
    sim = stored("full+recurrent")
    assert sim.hit([*PROMPT[:36], 99]) == sim.storage.reads == 0


@pytest.mark.parametrize(
    ("mine", "theirs", "shared"),
    [
        ({"salt": "a"}, {"salt": "b"}, 0),
        ({"salt": "a"}, {}, 0),
        ({"salt": "a"}, {"adapter": "a"}, 0),
        ({"adapter": b"\1"}, {"adapter": b"\2"}, 0),
        ({"content": [kvjax.Content(9, 20, "cat")]}, {"content": [kvjax.Content(9, 20, "car")]}, 8),
        ({"content": [kvjax.Content(9, 20, "cat")]}, {}, 8),
    ],
)
def test_other_tenants_adapters_and_images_miss_on_every_tier(mine, theirs, shared):
    sim = stored(identity=mine)
    sim.release(other := sim.admit_and_wait(PROMPT, **theirs))
    assert other.seq.num_cached == shared
    assert sim.hit(PROMPT, **mine) == 40
    for _ in ("from the device", "from the host"):
        sim.release(other := sim.admit_and_wait(PROMPT, **theirs))
        assert other.seq.num_cached == shared
        sim.evict_device()


def test_new_weights_miss_also_after_a_restart():
    sim = stored()
    assert sim.hit(PROMPT) == 40
    sim.invalidate("weights 1")
    assert sim.admit_and_wait(PROMPT).seq.num_cached == 0
    sim.restart()
    assert sim.hit(PROMPT) == 0
    sim.flush()
    sim.restart()
    assert sim.hit(PROMPT) == 40


@pytest.mark.parametrize("version", [None, "", "weights 0"])
def test_without_a_new_version_storage_is_neither_read_nor_written(version, caplog):
    sim = stored()
    before = dict(sim.storage.values)
    sim.invalidate(version)
    assert sim.hit([*PROMPT, 1, 2, 3, 4]) == 0
    sim.flush()
    assert (sim.storage.values, sim.storage.reads) == (before, 0)
    assert "Storage is off" in caplog.text
    sim.invalidate("weights 2")
    sim.serve(PROMPT)
    sim.flush()
    assert len(sim.storage.values) == 2 * len(before)


def test_a_fetch_that_outlives_the_weights_is_dropped():
    sim = stored()
    request = sim.admit(PROMPT)
    sim.sync()
    finish_calls(sim)
    sim.threads.run(lambda: True)
    assert sim.storage.reads == 10
    sim.invalidate("weights 1")
    sim.sync(wait=True)
    assert request.seq.num_cached == 0
    sim.drain()


def test_the_threshold_counts_what_is_found():
    sim = stored(prefetch_threshold=16)
    sim.admit(PROMPT[:13])
    sim.sync()
    assert not sim.threads.jobs
    assert sim.admit_and_wait([*PROMPT[:12], *[99] * 20]).seq.num_cached == sim.storage.reads == 0
    assert sim.admit_and_wait(PROMPT[:17]).seq.num_cached == 16


@pytest.mark.parametrize(
    ("policy", "waits"),
    [
        ("best_effort", [False] * 3),
        ("timeout", [True, False, False]),
        ("wait_complete", [True] * 2 + [False]),
    ],
)
def test_how_long_a_request_waits_for_a_silent_store(policy, waits):
    sim = stored(prefetch_policy=policy, storage_timeout=30)
    request, seen = sim.admit(PROMPT), []
    sim.sync()
    for sim.threads.time in (1.009, 1.011, 31):
        sim.sync()
        seen.append(sim.tiers.is_loading(request.seq))
    assert seen == waits
    assert sim.tier_stats.prefetch_timeouts == (policy == "timeout")
    sim.prefill(request)
    sim.drain()


@pytest.mark.parametrize("policy", ["timeout", "best_effort"])
def test_what_has_arrived_in_time_is_used(policy):
    sim = stored(prefetch_policy=policy)
    sim.tiers._pool.formats[0].batch_sizes = [4]
    request = sim.admit(PROMPT)
    sim.sync()
    finish_calls(sim)
    arrivals = iter([True, False, True])
    sim.threads.run(lambda: next(arrivals))
    sim.threads.time = 2
    sim.sync()
    assert request.seq.num_cached == 16
    sim.prefill(request)
    sim.drain()


@pytest.mark.parametrize("cancel", ["release", "retract", "prefill"])
def test_a_cancelled_fetch_is_not_read_and_gives_its_pages_back(cancel):
    sim = stored()
    request = sim.admit(PROMPT)
    sim.sync()
    finish_calls(sim)
    assert sim.tier_stats.host_used == {"full": 10}
    getattr(sim, cancel)(request)
    sim.sync()
    finish_calls(sim)
    assert sim.storage.reads == 0
    assert sim.tier_stats.host_used == {"full": 10 * (cancel == "prefill")}
    sim.drain()


@pytest.mark.parametrize("first_is_cancelled", [False, True])
def test_requests_for_one_prefix_read_it_once(first_is_cancelled):
    sim = stored()
    requests = [sim.admit([*PROMPT, n]) for n in range(2 if first_is_cancelled else 4)]
    sim.sync()
    if first_is_cancelled:
        sim.release(requests.pop(0))
    sim.sync(wait=True)
    assert {request.seq.num_cached for request in requests} == {40}
    assert sim.storage.reads == sim.tier_stats.loaded_pages == 10


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_a_prefix_longer_than_the_host_streams_through_it_both_ways(write_policy):
    sim = stored(host_memory=5 * 128, write_policy=write_policy)
    assert len(sim.storage.values) == 10
    assert sim.hit(PROMPT) == 40
    assert (sim.storage.reads, sim.tier_stats.offloaded_pages) == (10, 0)
    sim.drain()


def test_a_stalled_store_ties_up_half_the_host_and_a_few_calls():
    sim = stored(host_ratio=1, prefetch_policy="best_effort")
    for n in range(1, 40):
        sim.serve([100 * n + i for i in range(9)])
        assert sim.tier_stats.pending_pages <= 20
    assert sim.tier_stats.pending_pages == 20
    assert sum(not future.cancelled() for future, _ in sim.threads.jobs) <= 5
    sim.drain()
