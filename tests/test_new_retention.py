"""A retention that kvjax does not know, written here in one place, works everywhere."""

import pickle
import random

import jax
import numpy as np
import pytest

import kvjax
from kvjax import MHA, LayerSpec, ModelSpec, Retention
from kvjax.planning.retention import LocalRetention
from kvjax.testing import poison
from tests.support.simulation import FULL, HEADS, tiny_plan
from tests.support.tiered_ops import MemoryStorage, TieredOps


class WindowInChunk(LocalRetention, kind="window_in_chunk"):
    """A window that also never reaches back past the start of a chunk of three windows."""

    @property
    def window(self):
        return self.num_tokens

    @property
    def chunk(self):
        return 3 * self.num_tokens

    def first_needed(self, length):
        behind = length % self.chunk
        return length - behind + (behind - self.window + 1) * (behind >= self.window)


TOY, LENGTH = Retention("window_in_chunk", 6), 47
Q, K, V = np.random.default_rng(0).normal(size=(3, LENGTH, 1, 8)).astype("f4")
EAGER = {"load_threshold": 1, "prefetch_threshold": 1, "prefetch_policy": "wait_complete"}


def make_plan(retention):
    spec = ModelSpec((LayerSpec(MHA(1, 8, 8)), LayerSpec(MHA(1, 8, 8), retention)), 64, name="toy")
    sizes = {"page_size": 4, "max_total_tokens": 64, "max_window_tokens": 20}
    return kvjax.plan(spec, kv_dtype="float32", max_running_requests=2, **sizes)


def expected_attention():
    query, key = np.arange(LENGTH)[:, None], np.arange(LENGTH)
    sees = (key <= query) & (key > query - 6) & (key // 18 == query // 18)
    weights = np.exp(Q[:, 0] @ K[:, 0].T / 8**0.5) * sees
    return (weights / weights.sum(axis=1, keepdims=True) @ V[:, 0])[:, None]


@jax.jit
def forward(cache, inputs, q, k, v):
    cache, batch = cache.begin(inputs)
    cache = cache.write(0, batch, k, v).write(1, batch, k, v)
    return cache, kvjax.attend(q, cache, 1, batch)


def serve(plan, folder):
    """The tokens that came from the store, and attention for the others."""
    cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan, weight_version="1")
    with kvjax.Tiers(manager, cache, storage=folder, **EAGER) as tiers:
        seq, outputs = manager.admit(range(LENGTH)), []
        cache = tiers.sync(cache, wait=True)
        while (first := seq.num_computed) < LENGTH:
            cache = poison(cache, manager)
            step = manager.prepare([seq], count := manager.chunk_len(seq, 5))
            rows = [np.resize(x[first:], (step.bucket.num_tokens, 1, 8)) for x in (Q, K, V)]
            cache, out = forward(cache, step.inputs, *rows)
            manager.commit(step)
            outputs.append(out[:count])
            cache = tiers.flush(cache)
    return seq.num_cached, np.concatenate(outputs)


def test_it_is_planned_as_a_window_is():
    plan = make_plan(TOY)
    assert [group.name for group in plan.groups] == ["full", "window_in_chunk"]
    assert [arena.num_pages for arena in plan.arenas] == [17, 6]
    assert sum(x.nbytes for x in jax.tree.leaves(kvjax.KVCache.create(plan))) == plan.total_bytes
    assert pickle.loads(pickle.dumps(plan)) == plan != make_plan(Retention("window", 6))


def test_a_step_attends_by_it_cold_and_from_a_store(tmp_path):
    for wanted in (0, 44):  # The prompt is longer than the toy's pool, so pages are let go.
        num_cached, out = serve(make_plan(TOY), tmp_path)
        assert num_cached == wanted
        np.testing.assert_allclose(out, expected_attention()[wanted:], atol=1e-5)
    assert serve(make_plan(Retention("window", 6)), tmp_path)[0] == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_it_holds_under_random_operations():
    layers = FULL, LayerSpec(HEADS, Retention("window_in_chunk", 3))
    plan, rng = tiny_plan(layers, page_size=2, num_draft_tokens=3), random.Random(0)
    sim = TieredOps(plan, {"storage": MemoryStorage()})
    for _ in range(600):
        sim.random_op(rng)
        sim.check()
    sim.drain()
    assert {"hit", "fork", "host_hit_tokens"} <= set(+sim.seen)
