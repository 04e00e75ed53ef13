"""The manager's state machine with tiers on, and with transfers that end late or fail."""

import collections
import random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from kvjax.prefix.hashes import node_digests
from kvjax.prefix.policies import POLICY_NAMES
from kvjax.tiers import storage_calls
from kvjax.tiers.placement import offload, read_ahead, remote
from kvjax.tiers.placement.host_index import HostIndex
from tests.support.simulation import MODELS, tiny_plan
from tests.support.thread_ranks import run_ranks
from tests.support.tiered_ops import MemoryStorage, TieredOps

seeds = st.integers(0, 2**32).map(random.Random)
WRITE_POLICIES = ["write_through", "write_back", "write_through_selective"]


@pytest.fixture(autouse=True)
def small_copies_are_staged(monkeypatch):
    monkeypatch.setattr(TieredOps, "is_staged", True)
    monkeypatch.setattr(read_ahead, "MIN_BYTES", 1)


def machine_for(model):
    class Machine(RuleBasedStateMachine):
        sim = None

        @initialize(
            page_size=st.sampled_from([4, 1, 3]),
            num_draft_tokens=st.sampled_from([0, 4]),
            pair_keys=st.sampled_from([False, False, True]),
            checkpoints_in_step=st.booleans(),
            policy=st.sampled_from(POLICY_NAMES),
            fault_rate=st.sampled_from([0.03, 0.2, 0]),
            tiers=st.fixed_dictionaries(
                {
                    "host_ratio": st.sampled_from([2, 0.5, 1]),
                    "storage": st.builds(MemoryStorage) | st.none(),
                    "write_policy": st.sampled_from(WRITE_POLICIES),
                    "prefetch_policy": st.sampled_from(["timeout", "best_effort", "wait_complete"]),
                }
            ),
        )
        def create(self, page_size, policy, fault_rate, tiers, **options):
            plan = tiny_plan(model, page_size=page_size, num_pages=48 // page_size, **options)
            self.sim = TieredOps(
                plan, tiers, fault_rate=fault_rate, policy=policy, checkpoint_interval=4
            )

        @rule(op=st.sampled_from([name for name, _ in TieredOps.WEIGHTS]), rng=seeds)
        def any_operation(self, op, rng):
            getattr(self.sim, op)(rng)

        @rule(rng=seeds)
        def typical_traffic(self, rng):
            run(self.sim, rng, 12)

        @invariant()
        def books_and_contents_are_right(self):
            if self.sim:
                self.sim.check()

        def teardown(self):
            if self.sim:
                self.sim.drain()

    return Machine


def run(sim, rng, num_ops):
    for _ in range(num_ops):
        sim.random_op(rng)
        sim.check()


@pytest.mark.parametrize("model", MODELS)
def test_state_machine(model, monkeypatch):
    monkeypatch.setattr(offload, "EARLY_COPY_BYTES", 1)  # Even these small saves go in parts.
    run_state_machine_as_test(
        machine_for(model), settings=settings(max_examples=6, stateful_step_count=40)
    )


def run_seeds(num_seeds):
    seen = collections.Counter()
    for seed in range(num_seeds):
        plan = tiny_plan(["full+window", "full+recurrent", "full"][seed % 3], page_size=2)
        tiers = {"storage": MemoryStorage(), "write_policy": WRITE_POLICIES[seed // 3 % 2]}
        sim = TieredOps(plan, tiers, fault_rate=0.05, fault_seed=seed, checkpoint_interval=2)
        run(sim, random.Random(seed), 500)
        sim.drain()
        seen += sim.seen
    return seen


def test_random_operations_reach_the_hard_cases():
    hits = {"host_hit_tokens", "storage_hit_tokens", "host_evicted_pages", "received"}
    assert hits | {"copy_errors", "storage_errors", "purged"} <= set(run_seeds(4))


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (HostIndex, "revoke", lambda *arguments: None),
        (storage_calls.StorageCalls, "rebind", lambda self: None),
        (storage_calls, "decode_value", lambda key, value, size: value[64:].ljust(size)),
        (remote, "node_digests", lambda *arguments: node_digests(*arguments)[::-1]),
    ],
    ids=["failed copies count", "stale weights", "values unchecked", "wrong keys"],
)
def test_the_model_notices_broken_tiers(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError):
        run_seeds(40)


def test_ranks_with_different_faults_and_delays_decide_alike():
    def rank(index, agree):
        tiers = {"storage": MemoryStorage(), "agree": agree, "host_ratio": 1 + index}
        plan, rng = tiny_plan("full+window", page_size=2), random.Random(1)
        sim, states = TieredOps(plan, tiers, fault_rate=0.04 * index, fault_seed=index), []
        for _ in range(800):
            run(sim, rng, 1)
            states.append((sim.manager.fingerprint(), sim.manager.stats()))
        sim.drain()
        return states, sim.seen

    (states, seen), other = run_ranks(rank)
    assert (states, seen) == other
    # Rank 0 had no fault of its own.
    assert {"copy_errors", "storage_errors", "storage_hit_tokens"} <= set(+seen)
