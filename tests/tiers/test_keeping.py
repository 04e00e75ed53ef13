"""A store keeps what matters: prefixes outlive what follows them, and lost pages come back."""

import collections
import os
import random
import time

import pytest

import kvjax
from kvjax.tiers import DirectoryStorage
from tests.support.simulation import MODELS, tiny_plan
from tests.support.tiered_ops import MemoryStorage, TieredOps

PROMPT = list(range(41))
BLOCK = 4096


class LeastRecentlyUsed(MemoryStorage):
    """A user's own store, which knows nothing of dates."""

    def __init__(self, capacity):
        self.values, self.capacity = collections.OrderedDict(), capacity

    def exists(self, key):
        assert type(key) is str
        if key in self.values:
            self.values.move_to_end(key)
        return key in self.values

    def get(self, key):
        return self.values[key] if self.exists(key) else None

    def set(self, key, value):
        super().set(key, value)
        while len(self.values) > self.capacity:
            self.values.popitem(last=False)


def start(storage, model="full", **options):
    options = {"storage": storage, "prefetch_policy": "wait_complete"} | options
    return TieredOps(tiny_plan(model, page_size=4, num_pages=40), options)


def chain_of(tokens):
    """The keys of a prompt's pages, in order."""
    sim = start(storage := MemoryStorage())
    sim.serve(tokens)
    sim.drain()
    return list(storage.values)


def random_prompts(count):
    rng = random.Random(0)
    stems = [[n] * 4 * rng.randint(1, 4) for n in range(3)]
    return [
        [*rng.choice(stems), *[rng.randrange(9, 20)] * rng.randint(5, 30)] for _ in range(count)
    ]


def is_whole_up_to_its_end(present):
    return present == sorted(present, reverse=True)


@pytest.mark.parametrize("capacity", [3, 16])
@pytest.mark.parametrize("restarts", [False, True])
def test_no_file_is_ever_deleted_before_one_that_follows_it(
    tmp_path, monkeypatch, capacity, restarts
):
    prompts = random_prompts(30)
    follows = collections.defaultdict(set)
    for chain in map(chain_of, prompts):
        for i, key in enumerate(chain):
            follows[key].update(chain[i + 1 :])
    unlink, orphans = os.unlink, []

    def watched(path):
        stored = {each.stem for each in tmp_path.rglob("*.kv")}
        orphans.append(follows[os.path.basename(path)[:64]] & stored)
        unlink(path)

    monkeypatch.setattr(os, "unlink", watched)
    replicas = [start(DirectoryStorage(tmp_path, max_size=capacity * BLOCK)) for _ in range(2)]
    for n, prompt in enumerate(prompts):
        sim = replicas[n // 2 % 2]
        sim.serve(prompt, chunk=8)
        sim.flush()
        if restarts:
            sim.restart()
    assert len(orphans) > 20
    assert not any(orphans)
    sim.restart()
    assert sim.hit(prompt) == min(capacity, (len(prompt) - 1) // 4) * 4


def test_a_store_of_ones_own_drops_the_ends_first():
    prompts, sim = random_prompts(20), start(storage := LeastRecentlyUsed(24))
    chains = list(map(chain_of, prompts))
    for prompt, own in zip(prompts, chains, strict=True):
        sim.serve(prompt, chunk=8)
        sim.flush()
        assert set(own) <= set(storage.values)
        for chain in chains:
            assert is_whole_up_to_its_end([key in storage.values for key in chain])
    assert len(storage.values) == 24


@pytest.mark.parametrize("model", ["full", "full+window", "full+recurrent"])
def test_a_prefix_that_is_served_from_the_device_stays_in_the_store(tmp_path, model):
    sim = start(DirectoryStorage(tmp_path, max_size=40 * BLOCK), model)
    for n in range(1, 25):
        assert sim.hit(PROMPT) == 40 * (n > 1)  # writes nothing new
        sim.flush()
        sim.serve([100 * n] * 13)
        sim.flush()
    assert sim.tier_stats.stored_pages < 24 * 8  # so it was not written again and again
    sim.restart()
    assert sim.hit(PROMPT) == 40


@pytest.mark.parametrize("kept_on", ["both", "device", "host"])
@pytest.mark.parametrize("model", MODELS)
def test_pages_that_the_store_has_lost_are_written_again_when_reused(model, kept_on):
    identity = {"encoder": kvjax.EncoderInput(7, "audio")} if "encoder" in model else {}
    small = {"host_ratio": 0.5} if kept_on == "device" else {}
    sim = start(storage := MemoryStorage(), model, **small)
    sim.serve(PROMPT, **identity)
    sim.flush()
    if kept_on == "host":
        sim.evict_device()
    elif kept_on == "device":
        sim.evict_host()
    storage.clear()
    assert sim.hit(PROMPT, **identity) == 40
    sim.flush()
    sim.tier_options.pop("host_ratio", None)
    sim.restart()
    assert sim.hit(PROMPT, **identity) == 40
    sim.drain()


@pytest.mark.parametrize("policy", ["write_through", "write_through_selective", "write_back"])
def test_pages_whose_write_failed_are_written_when_reused(policy):
    sim = start(storage := MemoryStorage(), write_policy=policy)
    storage.set = lambda key, value: 1 / 0
    for _ in range(2):
        sim.serve(PROMPT)
        sim.flush()
    assert sim.tier_stats.storage_errors > 0
    del storage.set
    sim.serve(PROMPT)
    sim.flush()
    assert sim.tier_stats.stored_pages == len(storage.values) == 10
    sim.serve(PROMPT)
    sim.flush()
    assert sim.tier_stats.stored_pages == 10


@pytest.mark.parametrize("fault", ["delete", "get"])
def test_a_bad_value_that_cannot_be_removed_is_written_over(fault):
    sim = start(storage := MemoryStorage())
    sim.serve(PROMPT)
    sim.flush()
    sim.restart()
    storage.values[list(storage.values)[3]] = b"torn"
    setattr(storage, fault, lambda key: 1 / 0)
    assert sim.hit(PROMPT) == (12 if fault == "delete" else 0)
    sim.flush()
    delattr(storage, fault)
    sim.restart()
    assert sim.hit(PROMPT) == 40


def test_a_slow_store_is_asked_only_for_the_start_of_a_long_prefix(monkeypatch):
    monkeypatch.setattr("kvjax.tiers.storage_calls._LOOKUP_KEYS", 2)
    sim = start(storage := MemoryStorage(), storage_timeout=30)
    sim.serve(PROMPT)
    sim.flush()
    asked = []

    def exists(key):
        sim.threads.time += 4
        return asked.append(key) is None

    storage.exists = exists
    sim.serve(PROMPT)
    sim.flush()
    assert asked == [list(storage.values)[i] for i in (9, 8, 1, 0)]
    assert sim.tier_stats.storage_errors == 0


class Slow(MemoryStorage):
    def set(self, key, value):
        time.sleep(0.002)
        super().set(key, value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("error", [None, KeyError])
def test_leaving_the_block_finishes_every_write_that_has_started(error):
    sim = TieredOps(tiny_plan(num_pages=40), {"storage": (storage := Slow())}, real_time=True)
    sim.tiers._pool.formats[0].batch_sizes = [1]
    sim.serve(PROMPT)
    sim.tiers._tiering.remote.agree = None  # The other ranks may have left already.
    sim.tiers.__exit__(error, None, None)
    assert len(storage.values) == 10


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_closing_says_how_many_pages_never_left_the_device(policy, caplog):
    sim = start(MemoryStorage(), write_policy=policy)
    sim.serve([7] * 13)
    sim.flush()
    sim.prefill(sim.admit(PROMPT))
    with pytest.warns(RuntimeWarning, match="^10 pages never left the device.*flush"):
        sim.tiers.close()
    assert "10 pages never left" in caplog.text


def test_closing_says_how_many_pages_could_not_be_written():
    sim = start(storage := MemoryStorage())
    sim.serve(PROMPT)
    storage.set = lambda key, value: 1 / 0
    with pytest.warns(RuntimeWarning, match="^10 pages could not be written"):
        sim.tiers.close()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("policy", ["write_through", "write_through_selective", "write_back"])
def test_closing_is_silent_when_nothing_is_lost(policy):
    sim = start(MemoryStorage(), write_policy=policy, host_memory=5 * 128)
    sim.serve(PROMPT)
    sim.flush()
    sim.tiers.close()
    sim = start(None, write_policy=policy)
    sim.prefill(sim.admit(PROMPT))
    sim.tiers.close()
