import itertools

import pytest

import kvjax
from kvjax.cli.playback import Setup, play
from kvjax.cli.traces import read_trace
from kvjax.cli.workloads import generate_trace
from tests.support.simulation import Simulation, tiny_plan


@pytest.mark.parametrize(
    ("workload", "least_gain"),
    [("chat", -0.001), ("agents", -0.001), ("drift", 0), ("mixed", 0.04)],
)
def test_the_default_policy_does_not_lose_to_lru(workload, least_gain):
    requests = list(itertools.islice(generate_trace(workload, seed=1), 1500))
    adaptive, lru = (play(requests, Setup(500_000, name, 512)) for name in ("adaptive", "lru"))
    assert adaptive.hit_rate - lru.hit_rate >= least_gain


@pytest.mark.parametrize(
    ("capacity", "lru", "best"), [(1e6, 0.055, 0.10), (3e6, 0.142, 0.17), (1e7, 0.294, 0.30)]
)
def test_hit_rates_on_production_traffic(shared_data, capacity, lru, best):
    requests = list(read_trace(shared_data("conversation_trace.jsonl")))
    assert play(requests, Setup(int(capacity), "lru")).hit_rate == pytest.approx(lru, abs=0.005)
    assert play(requests, Setup(int(capacity), "adaptive")).hit_rate >= best


@pytest.mark.parametrize("model", ["full", "recurrent"])
def test_priority_outlasts_recency(model):
    options = {"max_mamba_cache_size": 5} if model == "recurrent" else {}
    sim = Simulation(tiny_plan(model, num_pages=9, **options), policy="priority")
    sim.serve([0] * 9, priority=1)
    for i in range(1, 9):
        sim.serve([i] * 9)
    assert [sim.serve([i] * 9).seq.num_cached for i in (0, 1)] == [8, 0]


def test_an_eviction_compares_a_logarithmic_number_of_leaves():
    comparisons = []

    class Rank(int):
        __hash__ = None

        def __eq__(self, other):
            comparisons.append(None)
            return int(self) == int(other)

    counts = []
    for num_leaves in (100, 10_000):
        allocator = kvjax.TokenToKVPoolAllocator(num_leaves)
        cache = kvjax.RadixCache(allocator, "lru")
        cache._tree.policy.rank = lambda node: Rank(node.last_used)
        for i, slot in enumerate(allocator.alloc(num_leaves)):
            cache.insert([i], [slot])
        comparisons.clear()
        assert cache.evict(10) == 10
        counts.append(len(comparisons))
    assert 0 < counts[1] < 3 * counts[0]
