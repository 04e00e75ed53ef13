"""Random operations against the naive model, with an audit and a check of contents after each."""

import collections
import random

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import kvjax
from kvjax.allocators.state_slots import StateSlots
from kvjax.manager import sharing, upload
from kvjax.prefix.policies import POLICY_NAMES
from kvjax.prefix.rules.paged import PagedRule
from kvjax.prefix.rules.whole import StateRule
from tests.support.random_ops import RandomOps
from tests.support.simulation import FULL, MODELS, crowded_plan, tiny_plan

seeds = st.integers(0, 2**32).map(random.Random)


def machine_for(model):
    class Machine(RuleBasedStateMachine):
        sim = None

        @initialize(
            page_size=st.sampled_from([4, 1, 2, 3, 8]),
            room=st.sampled_from([48, 96, 400]),
            num_draft_tokens=st.sampled_from([4, 0, 1]),
            pair_keys=st.sampled_from([False, False, True]),
            own_window_pool=st.booleans(),
            max_mamba_cache_size=st.sampled_from([35, 10]),
            checkpoints_in_step=st.booleans(),
            max_decode_steps=st.just(9),
            policy=st.sampled_from(POLICY_NAMES),
            reuse=st.sampled_from([True, True, True, False]),
            interval=st.sampled_from([4, 1, 256]),
        )
        def create(self, page_size, room, own_window_pool, policy, reuse, interval, **options):
            if own_window_pool and model in ("full+window", "full+3 windows", "mixed"):
                options["max_window_tokens"] = 48
            plan = tiny_plan(model, page_size=page_size, num_pages=room // page_size, **options)
            self.sim = RandomOps(plan, policy=policy, reuse=reuse, checkpoint_interval=interval)

        @rule(op=st.sampled_from([name for name, _ in RandomOps.WEIGHTS]), rng=seeds)
        def any_operation(self, op, rng):
            getattr(self.sim, op)(rng)

        @rule(rng=seeds)
        def typical_traffic(self, rng):
            for _ in range(8):
                self.sim.random_op(rng)
                self.sim.check()

        @invariant()
        def books_and_contents_are_right(self):
            if self.sim:
                self.sim.check()

        def teardown(self):
            if self.sim:
                self.sim.drain()

    return Machine


@pytest.mark.parametrize("model", MODELS)
def test_state_machine(model):
    # Operations draw their arguments from seeds, which do not shrink.
    options = settings(max_examples=12, stateful_step_count=50, phases=[Phase.generate])
    run_state_machine_as_test(machine_for(model), settings=options)


@pytest.mark.parametrize("seed", range(3))
def test_a_window_of_many_pages(seed):
    window = kvjax.LayerSpec(FULL.attention, kvjax.Retention("window", 24))
    plan = tiny_plan((FULL, window, window), page_size=1, num_pages=100, num_draft_tokens=4)
    sim, rng = RandomOps(plan), random.Random(seed)
    for _ in range(400):
        sim.random_op(rng)
        sim.check()
    assert all(group.evicted for group in sim.manager.stats().groups.values())
    sim.drain()


def run_mixed(num_seeds):
    seen = collections.Counter()
    for seed in range(num_seeds):
        rng = random.Random(seed)
        more = {"max_decode_steps": 9, "max_mamba_cache_size": (10, 35)[seed // 2 % 2]}
        plan = tiny_plan("mixed", num_pages=(24, 8)[seed % 2], num_draft_tokens=4, **more)
        sim = RandomOps(plan, checkpoint_interval=4)
        for _ in range(400):
            sim.random_op(rng)
            sim.check()
        seen["evicted"] += sum(group.evicted for group in sim.manager.stats().groups.values())
        sim.drain()
        seen += sim.seen
    return seen


def test_random_operations_reach_the_hard_cases():
    outcomes = {"hit", "short hit", "evicted", "OutOfPagesError", "fork", "moved path", "dropped"}
    assert outcomes | {"decode", "extend", "wide", "tree", "loop"} <= set(run_mixed(4))


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (PagedRule, "copied", lambda self, held, write: held.pages[:0]),
        (StateRule, "is_shared", staticmethod(lambda held: False)),
        (upload, "_slot_moves", lambda work, rule: np.zeros((2, 0, rule.width), int)),
        (sharing, "last_resumable", lambda tree, node, limit: (limit, None)),
        (sharing.Sharing, "invalidate", lambda *arguments: None),
    ],
    ids=[
        "no copy on write",
        "shared state written",
        "no moves",
        "hits ignore holes",
        "stale weights",
    ],
)
def test_the_model_notices_a_broken_manager(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(Exception):  # noqa: B017, PT011
        run_mixed(4)


def run_crowded():
    seen = collections.Counter()
    for seed in range(4):
        options = {"num_draft_tokens": seed % 2 * 2, "checkpoints_in_step": seed < 2}
        plan = crowded_plan("mixed, spanning", num_pages=8, max_decode_steps=9, **options)
        sim, rng = RandomOps(plan, checkpoint_interval=4), random.Random(seed)
        for _ in range(400):
            sim.random_op(rng)
            sim.check()
        seen.update({name: group.evicted for name, group in sim.manager.stats().groups.items()})
        sim.drain()
        seen += sim.seen
    return seen


def test_states_and_kv_that_compete_for_pages(monkeypatch):
    assert {"hit", "OutOfPagesError", "dropped", "loop", "full", "state0"} <= set(run_crowded())
    # The model notices if slots count as sent before their step is committed.
    monkeypatch.setattr(StateSlots, "mark_sent", lambda self, sent: self.unsent.clear())
    with pytest.raises(AssertionError):
        run_crowded()
