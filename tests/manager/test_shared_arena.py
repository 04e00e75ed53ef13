"""KV and recurrent states that draw on one arena, on the host."""

import itertools

import numpy as np
import pytest

import kvjax
from kvjax import MHA, MLA, LayerSpec, ModelSpec
from kvjax.planning.report import itemize, requests_that_fit
from kvjax.prefix.eviction import make_room
from tests.support.simulation import FULL, SPANNING, WINDOW, Job, Simulation, tiny_plan

QWEN_3_5_27B = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262144,
}


def concurrency(plan, length, num_new=40):
    """The most requests that were admitted, prefilled, and decoded in lockstep up to `length`."""
    manager, seqs = kvjax.CacheManager(plan), []
    try:
        for first in itertools.count():
            seqs.append(seq := manager.admit(np.full(length - num_new, first)))
            while seq.num_computed < seq.num_tokens:
                manager.commit(manager.prepare([seq], manager.chunk_len(seq, 8192)))
    except kvjax.OutOfPagesError:
        manager.release(seqs.pop())
    except kvjax.TooManySequencesError:
        pass
    while seqs[0].num_computed < length:
        manager.append(seqs, [0] * len(seqs))
        step = None
        while step is None:
            try:
                step = manager.prepare(seqs, 1)
            except kvjax.OutOfPagesError:
                manager.release(seqs.pop())
        manager.commit(step)
    manager.audit()
    return len(seqs)


@pytest.mark.parametrize("length", [1024, 4096, 32768, 131072])
def test_one_default_plan_runs_as_many_requests_as_a_split_made_for_their_length(length):
    spec, options = ModelSpec.from_hf(QWEN_3_5_27B), {"memory": "60GiB", "platform": "gpu"}
    default = kvjax.plan(spec, **options)
    split = kvjax.plan(spec, **options, fixed_state_pool=True, request_len=length)
    assert 0.999 * 60 * 2**30 < default.total_bytes <= 60 * 2**30
    count = concurrency(default, length)
    assert count >= concurrency(split, length) >= 7
    assert count >= requests_that_fit(default, length) >= 0.85 * requests_that_fit(split, length)


@pytest.mark.parametrize(
    ("layers", "options", "shares"),
    [
        ((FULL, SPANNING), {}, True),
        ((FULL, WINDOW, SPANNING), {"max_window_tokens": 64, "kv_dtype": "fp8"}, True),
        ((LayerSpec(MLA(8, 8)), SPANNING), {}, True),
        ((FULL, SPANNING), {"tp": 2}, True),
        ((FULL, SPANNING), {"fixed_state_pool": True}, False),
        ((FULL, SPANNING), {"max_mamba_cache_size": 8}, False),
        ((FULL, SPANNING), {"mamba_full_memory_ratio": 0.5}, False),
        ((FULL, SPANNING), {"states_per_request": 2}, False),
        ((FULL, SPANNING), {"platform": "tpu-v6e"}, False),
        ((FULL, SPANNING), {"pp": 2}, False),
        ((LayerSpec(MHA(2, 16, 16)), SPANNING), {"kv_dtype": "fp4"}, False),
        ((LayerSpec(MHA(1, 8, 4)), SPANNING), {}, False),
        ((LayerSpec(MLA(8, 8)), SPANNING), {"tp": 2}, False),
        ((LayerSpec(FULL.attention, state=SPANNING.state),), {}, False),
        ((WINDOW, SPANNING), {}, False),
    ],
)
def test_which_plans_share_an_arena(layers, options, shares):
    plan = kvjax.plan(ModelSpec(layers, 256), "1MiB", **options)
    assert plan.shares_arena == shares
    assert sum(item.num_bytes for item in itemize(plan)) == plan.total_bytes <= 2**20


def test_each_kind_evicts_the_others_cached_pages():
    sim = Simulation(tiny_plan("full+spanning", num_pages=8, context_len=512))
    groups = sim.manager.stats().groups
    span = groups["full"].capacity // groups["state"].capacity
    for first in range(groups["state"].capacity):
        sim.serve([first] * 5)
    before = sim.manager.stats().groups["state"].evictable
    assert before * span > groups["full"].capacity // 2

    long = [99] * 4 * (groups["full"].capacity - 3 * span)
    sim.serve(long)
    assert sim.manager.stats().groups["state"].evictable <= 3 < before
    running = [sim.admit([100 + i] * 3) for i in range(5)]
    sim.step([Job(request, 3) for request in running])
    assert sim.manager.stats().groups["full"].evictable < len(long) // 4
    sim.check()


def test_an_old_state_inside_a_prefix_goes_before_a_newer_leaf():
    sim = Simulation(tiny_plan("full+spanning", num_pages=8), policy="lru")
    for tail in (1, 2):
        sim.serve([0] * 8 + [tail] * 9)
    sim.serve([5] * 9)
    for tail in (1, 2):  # These pass the state at the branch, and go on from later ones.
        sim.serve([0] * 8 + [tail] * 9 + [3] * 4)
    tree = sim.books.tree
    (branch,) = [node for node in tree.nodes() if node.num_device_children == 2 and node.end]
    assert branch.pages[-1]
    while branch.pages[-1]:
        make_room(tree, tree.arenas[0], tree.arenas[0].num_free + 1)
    assert sim.manager.stats().groups["full"].evicted == 0


@pytest.mark.parametrize("drafts", [0, 2])
def test_the_longest_prompt_that_is_admitted_can_finish(drafts):
    options = {"context_len": 512, "max_running_requests": 1, "num_draft_tokens": drafts}
    sim = Simulation(plan := tiny_plan("full+spanning", num_pages=8, **options))
    with pytest.raises(kvjax.InvalidArgumentError, match="pages of 'full', and the whole pool"):
        sim.admit([1] * (plan.max_total_tokens + 1))
    sim.serve([1] * plan.max_total_tokens, chunk=4)
    sim.serve([2] * 3, num_new=plan.max_total_tokens - 3)


def slots_sent(step):
    return int(np.count_nonzero(step.inputs.field("slot_pages")[..., 0]))


def test_steady_decode_uploads_no_slots_and_a_dropped_step_sends_them_again():
    sim = Simulation(tiny_plan("full+spanning"))
    request = sim.admit([1, 2, 3])
    dropped = sim.prepare([Job(request, 3)])
    sim.manager.cancel(dropped.step)
    sim.flights.clear()
    assert slots_sent(dropped.step) == slots_sent(sim.step([Job(request, 3)])) == 1
    sim.deliver_all(request)
    sent = []
    for _ in range(40):
        sent.append(slots_sent(sim.step([Job(request, 1)])))
        sim.deliver([request])
    assert (sum(sent[:8]), sum(sent[8:])) == (2, 0)


def test_the_audit_follows_the_pages_of_states():
    sim = Simulation(tiny_plan("full+spanning"))
    sim.serve([1] * 9)
    slots = sim.books.tree.arenas[-1].slots
    slots.pages[1, 0] = slots.pages[1, 1]
    with pytest.raises(kvjax.AuditError, match=r"of 'full' is (lost|doubly owned)"):
        sim.manager.audit()
