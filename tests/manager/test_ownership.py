"""Who holds which page, through releases, aborts, refusals, forks and speculation."""

import numpy as np
import pytest

import kvjax
from tests.support.simulation import MODELS, Job, Simulation, tiny_plan

DECODERS = [name for name in MODELS if name != "encoder-decoder"]


def full(sim):
    return sim.manager.stats().groups["full"]


@pytest.mark.parametrize("model", DECODERS)
@pytest.mark.parametrize("page_size", [1, 4])
def test_a_request_that_reserved_ahead_is_released_twice(model, page_size):
    sim = Simulation(tiny_plan(model, page_size=page_size, num_pages=64))
    request = sim.admit(list(range(8)))
    sim.prefill(request)
    sim.prepare([Job(request, 1)])
    sim.release(request)
    sim.assert_nothing_held()
    before = sim.manager.fingerprint()
    sim.manager.release(request.seq)
    assert sim.manager.fingerprint() == before


@pytest.mark.parametrize("model", ["full", "full+recurrent"])
@pytest.mark.parametrize("num_accepted", range(9))
def test_rejected_drafts_are_returned(model, num_accepted):
    sim = Simulation(tiny_plan(model, page_size=64, context_len=256, num_draft_tokens=8))
    request = sim.admit(list(range(61)))
    sim.prefill(request)
    job = Job(request, 1, list(range(8)), list(range(-1, 7)), list(range(num_accepted)))
    flight = sim.prepare([job])
    assert full(sim).pinned == 2
    sim.run(flight)
    sim.commit(flight)
    assert request.seq.num_computed == request.seq.num_tokens == 62 + num_accepted
    assert full(sim).pinned == (1 if num_accepted <= 2 else 2)
    sim.deliver([request])
    sim.decode([request], 3)
    sim.release(request)
    assert full(sim).free + full(sim).evictable == full(sim).capacity
    sim.assert_nothing_held()


def test_an_accepted_tree_path_moves_in_the_next_step_and_is_shared_only_then():
    sim = Simulation(tiny_plan(page_size=2, num_draft_tokens=4))
    request = sim.admit([1, 2, 3])
    step = sim.step([Job(request, 3, [7, 8, 9, 5], [-1, -1, 0, 1], [1, 3], next_token=6)])
    assert step.positions.tolist() == [0, 1, 2, 3, 3, 4, 4]
    assert request.seq.token_ids.tolist() == [1, 2, 3, 8, 5]
    assert sim.admit([1, 2, 3, 8, 4]).seq.num_cached == 2
    sim.deliver([request])
    moves = sim.step([Job(request, 1)]).inputs.unpack().moves
    assert np.count_nonzero(moves[0, 1]) == 2
    assert sim.serve([1, 2, 3, 8, 5, 6, 0]).seq.num_cached == 6


@pytest.mark.parametrize("model", DECODERS)
@pytest.mark.parametrize("num_chunks", range(4))
def test_an_abort_inside_a_page_harms_nobody(model, num_chunks):
    sim = Simulation(tiny_plan(model, page_size=16, context_len=128))
    bystander, aborted = sim.admit(list(range(40))), sim.admit(list(range(100)))
    sim.prefill(bystander)
    for _ in range(num_chunks):
        sim.step([Job(aborted, 24)])
    sim.release(aborted)
    sim.check()
    sim.decode([bystander], 20)
    sim.release(bystander)
    sim.assert_nothing_held()


def test_a_refused_hybrid_request_leaves_no_state_behind():
    sim = Simulation(tiny_plan("full+recurrent", num_pages=8))
    sim.prefill(sim.admit([1] * 24))
    second = sim.admit([2] * 16)
    before = sim.manager.stats()
    with pytest.raises(kvjax.OutOfPagesError, match="'full' needs 4 pages") as caught:
        sim.prepare([Job(second, 16)])
    assert (caught.value.shortfall, caught.value.group) == (2, "full")
    assert sim.manager.stats() == before
    sim.check()


def test_the_shortfall_counts_pages_and_retracting_cures_it():
    sim = Simulation(tiny_plan(page_size=16, num_pages=72, max_running_requests=40), reuse=False)
    requests = [sim.admit([i] * 16) for i in range(40)]
    for request in requests:
        sim.prefill(request)
    assert full(sim).free == 32
    with pytest.raises(kvjax.OutOfPagesError) as caught:
        sim.decode(requests)
    assert caught.value.shortfall == 8
    for request in requests[36:]:
        sim.retract(request)
    sim.decode(requests[:36])
    for request in requests[:36]:
        sim.release(request)
    for request in requests[36:]:
        sim.resume(request)
        sim.prefill(request)
    sim.check()


def test_a_refusal_evicts_nothing_and_a_grant_only_the_shortfall():
    sim = Simulation(tiny_plan(num_pages=10))
    sim.serve([1] * 24)
    sim.prefill(sim.admit([2] * 12))
    request = sim.admit([3] * 32)
    with pytest.raises(kvjax.OutOfPagesError):
        sim.prepare([Job(request, 32)])
    assert full(sim).evicted == 0
    sim.step([Job(request, 12)])
    assert (full(sim).evicted, full(sim).free) == (2, 0)
    assert sim.admit([1] * 24).seq.num_cached == 16


def test_requests_that_prefill_the_same_prompt_together_end_up_with_one_copy():
    sim = Simulation(tiny_plan())
    requests = [sim.admit([*range(16), i]) for i in range(3)]
    sim.step([Job(request, 17) for request in requests])
    assert full(sim).pinned == 4 + 3
    sim.deliver(requests)
    sim.decode(requests, 2)


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("model", ["full", "full+recurrent"])
def test_eight_samples_share_one_prompt_under_pressure(model, reuse):
    sim = Simulation(tiny_plan(model, num_pages=14, max_running_requests=9), reuse=reuse)
    sim.serve([9] * 56)
    parent = sim.admit(list(range(26)))
    sim.step([Job(parent, 26)])
    samples = [parent, *sim.fork(parent, range(1, 8))]
    sim.deliver([parent])
    assert full(sim).pinned == 7
    assert [sample.seq.num_computed for sample in samples] == [26] * 8
    sim.decode(samples, 2)
    assert (full(sim).pinned, full(sim).free) == (6 + 8, 0)
    with pytest.raises(kvjax.OutOfPagesError):
        sim.prefill(sim.admit([7] * 4))
    sim.check()


def test_truncating_into_a_cached_page_leaves_the_cached_copy_alone():
    sim = Simulation(tiny_plan())
    request = sim.admit(list(range(13)))
    sim.prefill(request)
    sim.truncate(request, 6, next_token=99)
    assert request.seq.num_computed == 6
    sim.decode([request], 8)
    assert sim.serve(list(range(13))).seq.num_cached == 12


def test_truncating_a_recurrent_sequence_falls_back_to_a_checkpoint():
    sim = Simulation(tiny_plan("full+recurrent"))
    request = sim.admit(list(range(23)))
    sim.prefill(request, chunk=8)
    sim.truncate(request, 19)
    assert request.seq.num_computed == 16
    sim.prefill(request)


def test_a_dropped_step_leaves_the_table_right():
    sim = Simulation(tiny_plan())
    sim.serve(list(range(20)))
    request = sim.admit([*range(20), 1, 2, 3])
    dropped = sim.prepare([Job(request, 3)])
    sim.flights.clear()
    sim.step([Job(request, 2)])
    with pytest.raises(kvjax.SequenceError, match="preparing one of its sequences again"):
        sim.manager.commit(dropped.step)
    sim.check()


def test_a_late_id_is_a_placeholder_and_its_page_is_not_shared_until_it_arrives():
    sim = Simulation(tiny_plan())
    other, request = sim.admit([9]), sim.admit([1, 2, 3])
    sim.step([Job(other, 1), Job(request, 3, next_token=4)])
    assert sim.step([Job(request, 1)]).token_ids[0] == -2
    assert sim.admit([1, 2, 3, 0, 5]).seq.num_cached == 0
    assert sim.admit([1, 2, 3, 4, 5]).seq.num_cached == 0
    sim.deliver([request])
    assert sim.serve([1, 2, 3, 4, 5]).seq.num_cached == 4


def test_a_submitted_array_is_never_written_again():
    sim = Simulation(tiny_plan())
    request = sim.admit(list(range(7)))
    packed = sim.step([Job(request, 7)]).inputs.packed
    before = packed.copy()
    sim.deliver([request])
    sim.decode([request], 6)
    assert not packed.flags.writeable
    assert (packed == before).all()


def test_the_prompt_is_copied():
    manager, prompt = kvjax.CacheManager(tiny_plan()), np.arange(9, dtype=np.int32)
    seq = manager.admit(prompt)
    prompt[:] = 0
    manager.commit(manager.prepare([seq], [9]))
    manager.release(seq)
    assert seq.token_ids.tolist() == list(range(9))
    assert manager.admit(np.arange(18)[::2] // 2).num_cached == 8


@pytest.mark.parametrize("model", DECODERS)
def test_invalidate_forgets_prefixes_and_keeps_running_sequences_private(model):
    sim, prompt = Simulation(tiny_plan(model)), list(range(13))
    sim.serve(prompt)
    running, fresh = sim.admit(prompt), sim.admit([5] * 9)
    assert running.seq.num_cached == 12
    sim.invalidate("step 2")
    sim.prefill(running)
    sim.decode([running], 8)
    sim.release(running)
    assert sim.serve(prompt).seq.num_cached == 0
    sim.prefill(fresh)
    assert sim.serve([5] * 9).seq.num_cached == 8


def test_reset_retracts_sequences_and_forgets_prefixes():
    sim = Simulation(tiny_plan("mixed"))
    request = sim.admit(list(range(13)))
    sim.prefill(request)
    sim.reset()
    assert request.seq.status == "retracted"
    assert all(group.free == group.capacity for group in sim.manager.stats().groups.values())
    sim.resume(request)
    assert request.seq.num_computed == 0
    sim.prefill(request)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda rule, held, node: rule.arena.free.take(1), "is lost"),
        (
            lambda rule, held, node: rule.arena.free.give(held.pages[-1:]),
            "doubly owned. Owners: Sequence.1.*free list",
        ),
        (
            lambda rule, held, node: node.pages[0].extend(held.pages[-1:]),
            "doubly owned. Owners: Sequence.1.*Node",
        ),
        (lambda rule, held, node: held.pages.insert(0, held.pages.pop(1)), "its shared prefix"),
        (lambda rule, held, node: setattr(node.parent, "locks", 2), "wrong lock count"),
    ],
)
def test_audit_names_the_owner(damage, message):
    sim = Simulation(tiny_plan())
    sim.prefill(request := sim.admit(list(range(9))))
    holdings = sim.books.rows.state_of(request.seq).holdings
    damage(sim.books.tree.rules[0], holdings.by_rule[0], holdings.anchor)
    with pytest.raises(kvjax.AuditError, match=message):
        sim.manager.audit()


@pytest.mark.parametrize("model", ["full", "full+recurrent", "mixed"])
@pytest.mark.parametrize(
    ("limits", "error"),
    [({}, kvjax.OutOfPagesError), ({"max_step_tokens": 16}, kvjax.InvalidArgumentError)],
)
def test_a_refused_step_leaves_the_one_that_it_would_replace(model, limits, error):
    sim = Simulation(tiny_plan(model, num_pages=64 if limits else 16, **limits))
    parent = sim.admit([1] * 6)
    sim.prefill(parent)
    (child,) = sim.fork(parent, [2])
    flight = sim.prepare([Job(child, 1)])
    others = [sim.admit([i] * 60) for i in range(2, 3 if limits else 5)]
    before = sim.manager.fingerprint()
    with pytest.raises(error):
        sim.manager.prepare([r.seq for r in (child, *others)], [1] + [60] * len(others))
    assert sim.manager.fingerprint() == before
    sim.check()
    sim.run(flight)
    sim.commit(flight)
    assert child.seq.num_computed == 7
    sim.check()
