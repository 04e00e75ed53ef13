"""Where a prefill caches recurrent state, and what later requests gain by it."""

import pytest

import kvjax
from kvjax.prefix.rules.partial import SPARE
from tests.support.simulation import Job, Simulation, tiny_plan

SYSTEM = list(range(1000, 1500))


def simulate(model="full+spanning", **options):
    defaults = {"page_size": 16, "num_pages": 256, "context_len": 2048, "checkpoints_in_step": True}
    return Simulation(tiny_plan(model, **defaults | options))


def evict_spare_states(sim):
    """As on a busy server, where only the kept ones last."""
    (rule,) = sim.books.tree.states
    while (item := rule.arena.queue.first()) and rule.arena.queue.rank(item)[0] == SPARE:
        rule.evict(item[0], 1)


def hit(sim, tokens, **options):
    return sim.serve(tokens, **options).seq.num_cached


@pytest.mark.parametrize("model", ["full+spanning", "mixed"])
def test_a_prompt_runs_in_one_step_and_is_reused(model):
    sim = simulate(model)
    assert [hit(sim, SYSTEM) for _ in range(2)] == [0, 496]
    assert sim.manager.stats().num_steps == 2


@pytest.mark.parametrize(("question", "cached"), [(5, 496), (40, 464), (200, 432)])
def test_the_second_request_reuses_most_of_a_system_prompt(question, cached):
    sim = simulate()
    assert [hit(sim, SYSTEM + [first] * question) for first in range(3)] == [0, cached, 496]


@pytest.mark.parametrize("in_step", [False, True])
def test_an_expected_branch_is_reused_whole_and_outlasts_spare_states(in_step):
    sim = simulate(checkpoints_in_step=in_step, num_pages=64, max_running_requests=2)
    request = sim.admit(SYSTEM + [1] * 300)
    sim.manager.expect_branch(request.seq, len(SYSTEM))
    sim.prefill(request)
    sim.release(request)
    sim.serve([7] * 300)
    assert sim.manager.stats().groups["state"].evicted
    assert hit(sim, SYSTEM + [2] * 30) == 496


def test_a_branch_must_lie_within_the_sequence():
    manager = simulate().manager
    with pytest.raises(
        kvjax.InvalidArgumentError, match="num_tokens must be an integer from 0 to 3"
    ):
        manager.expect_branch(manager.admit([1, 2, 3]), 4)


@pytest.mark.parametrize("length", range(96, 112, 3))
def test_the_next_turn_loses_little_if_the_template_drops_the_prompts_end(length):
    sim, history = simulate(), SYSTEM[:length]
    sim.serve([*history, 1, 2, 3, 4], num_new=40)
    evict_spare_states(sim)
    assert hit(sim, history + [5] * 30) > length - 4 - 16


def test_a_chat_whose_template_drops_nothing_keeps_one_state():
    sim, history = simulate(), SYSTEM
    for turn in range(3):
        history = sim.serve(history + [turn] * 50, num_new=40).tokens
    evict_spare_states(sim)
    assert sim.manager.stats().groups["state"].evictable == 1


def test_guesses_evict_nothing_and_no_checkpoint_makes_a_step_fail():
    sim = simulate("full+recurrent", max_mamba_cache_size=3)
    assert hit(sim, [1] * 17) == 0
    sim.serve(SYSTEM[:300])
    assert sim.manager.stats().groups["state"].evicted == 0
    requests = [sim.admit([first] * 100) for first in range(2, 5)]
    step = sim.step([Job(request, 100) for request in requests])
    assert not step.inputs.field("checkpoint_slots").any()
    sim.check()
