import logging

import pytest

import kvjax
from kvjax.manager import GroupStats
from kvjax.tiers.placement.tiering import Tiering
from tests.support.simulation import Simulation, tiny_plan

SECRET = 987654


@pytest.fixture
def sim():
    sim = Simulation(tiny_plan("full+window", num_pages=12))
    sim.serve([SECRET] * 16 + [1] * 5, salt="tenant-secret")
    sim.prefill(sim.admit([SECRET] * 16 + [2] * 5, salt="tenant-secret"))
    return sim


def test_statistics_of_groups_that_share_a_free_list(sim):
    stats = sim.manager.stats()
    assert (stats.num_running, stats.num_requests, stats.num_steps) == (1, 2, 2)
    assert stats.hit_rate == 16 / 42
    assert stats.groups == {
        "full": GroupStats(24, free=10, pinned=6, evictable=1, evicted=0, lost_hit_tokens=0),
        "window": GroupStats(24, free=10, pinned=3, evictable=4, evicted=0, lost_hit_tokens=0),
    }


def test_the_tree_prints(sim):
    assert sim.manager.format_tree().splitlines() == [
        "namespace 0",
        "└─ tokens 0..16  full=4, window=4",
        "   ├─ tokens 16..20  full=1, window=1",
        "   └─ tokens 16..20  full=1, window=1, pinned by 1",
    ]
    assert sim.manager.format_tree(max_nodes=2).endswith("… and 2 more nodes")


def test_nothing_printed_or_logged_shows_a_prompt_or_salt(sim, caplog):
    caplog.set_level(logging.DEBUG, "kvjax")
    seq = sim.requests[0].seq
    texts = [sim.manager.format_tree(), repr(sim.manager), repr(seq), repr(sim.manager.stats())]
    texts.append(repr(sim.manager.prepare([seq], 1)))
    sim.manager.retract(seq)
    sim.manager.invalidate()
    assert len(caplog.records) == 2
    assert not any(str(SECRET) in text or "secret" in text for text in [*texts, caplog.text])


@pytest.mark.parametrize("form", ["one each", "list", "dict"])
def test_prometheus_collector(sim, form):
    prometheus = pytest.importorskip("prometheus_client")
    tiered = kvjax.CacheManager(tiny_plan())
    Tiering(tiered, [50])
    registry = prometheus.CollectorRegistry()
    managers = {"0": sim.manager, "1": tiered}
    if form == "one each":
        for name, manager in managers.items():
            registry.register(kvjax.PrometheusCollector(manager, labels={"replica": name}))
    else:
        given = managers if form == "dict" else list(managers.values())
        registry.register(kvjax.PrometheusCollector(given))
        assert prometheus.generate_latest(registry).count(b"# TYPE kvjax_requests_total ") == 1

    def value(name, replica="0", **labels):
        return registry.get_sample_value(f"kvjax_{name}", {"replica": replica, **labels})

    assert value("hit_tokens_total") == 16
    assert value("pages", group="window", state="evictable") == 4
    assert value("host_capacity_pages", "1", group="full") == 50
    assert value("storage_errors_total", "1") == 0
    sim.release(sim.requests[0])
    assert value("running_sequences") == 0
    assert b"# TYPE kvjax_requests_total counter" in prometheus.generate_latest(registry)
