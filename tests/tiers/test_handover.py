import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvjax
from kvjax.tiers import Handover
from tests.support.simulation import MODELS, Job, tiny_plan
from tests.support.tier_caches import (
    CASES,
    admit,
    case_plan,
    needed_bytes,
    pretend_to_run,
    random_cache,
)
from tests.support.tiered_ops import TieredOps

PROMPT = list(range(19))


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_page_arrives_bit_identical_without_what_others_left_in_it(name):
    plan = case_plan(name)
    sender, receiver = (kvjax.CacheManager(plan, weight_version="v1") for _ in range(2))
    source, target = random_cache(plan), random_cache(plan, 1)
    pretend_to_run(sender, sent := admit(sender), 26)
    data = Handover(sender, source).export(source, sent)
    target = Handover(receiver, target).receive(target, seq := admit(receiver), data)
    assert seq.num_computed == 26
    assert needed_bytes(receiver, target, seq) == needed_bytes(
        sender, source, sent, zero_tails=True
    )
    receiver.audit()


def prefilled(plan, **identity):
    sim = TieredOps(plan)
    sim.prefill(request := sim.admit(PROMPT, **identity))
    return sim, request, sim.handover.export(sim.device, request.seq)


def receive(sim, request, data):
    sim.handover.receive(sim.device, request.seq, data)
    sim.assume_hit(request)
    sim.check()


@pytest.mark.parametrize("cached", [0, 8, 28])
@pytest.mark.parametrize("model", MODELS)
def test_decoding_goes_on_from_a_partial_page(model, cached):
    identity = {"encoder": kvjax.EncoderInput(7, "audio")} if "encoder" in model else {}
    _, sent, data = prefilled(tiny_plan(model), **identity)
    sim, tokens = TieredOps(tiny_plan(model, num_pages=30)), [*sent.tokens, *range(9)]
    sim.serve(tokens[: cached + 1], **identity)
    receive(sim, request := sim.admit(tokens, **identity), data)
    assert request.seq.num_computed == max(19, cached)
    assert request.seq.encoder_cached == bool(identity)
    sim.prefill(request)
    sim.decode([request], 6)
    sim.drain()


def test_received_pages_are_shared_like_computed_ones():
    _, sent, data = prefilled(tiny_plan())
    sim = TieredOps(tiny_plan())
    receive(sim, sim.admit(sent.tokens), data)
    assert sim.hit(PROMPT) == 16


def test_reserved_pages_are_safe_from_other_sequences():
    _, sent, data = prefilled(tiny_plan())
    sim = TieredOps(tiny_plan(num_pages=8))
    request, rival = sim.admit(sent.tokens), sim.admit([9] * 16)
    sim.handover.reserve(request.seq, 19)
    with pytest.raises(kvjax.OutOfPagesError) as refusal:
        sim.handover.reserve(rival.seq, 16)
    assert refusal.value.shortfall == 1
    sim.step([Job(rival, 12)])
    receive(sim, request, data)
    sim.decode([request])
    sim.drain()


def test_releasing_gives_reserved_pages_back():
    sim = TieredOps(tiny_plan("mixed"))
    sim.handover.reserve((request := sim.admit(PROMPT)).seq, 19)
    sim.check()
    sim.release(request)
    sim.assert_nothing_held()


def test_data_for_something_else_is_refused():
    sender, sent, data = prefilled(tiny_plan())
    sim = TieredOps(tiny_plan())
    for tokens, identity in (([7, *sent.tokens], {}), (sent.tokens, {"salt": "other"})):
        with pytest.raises(kvjax.StorageError, match="other ids, salt"):
            receive(sim, sim.admit(tokens, **identity), data)
    with pytest.raises(kvjax.SequenceError, match="19 ids"):
        receive(sim, sim.admit(PROMPT[:5]), data)
    with pytest.raises(kvjax.InvalidArgumentError, match="bytes"):
        receive(sim, request := sim.admit(sent.tokens), "text")
    sim.invalidate("weights 1")
    with pytest.raises(kvjax.StorageError, match="weight_version"):
        receive(sim, request, data)
    with pytest.raises(kvjax.SequenceError, match="already run"):
        receive(sender, sent, data)


def test_only_settled_kv_is_exported():
    sim = TieredOps(tiny_plan(num_draft_tokens=2))
    request = sim.admit(PROMPT)

    def refused(reason):
        with pytest.raises(kvjax.SequenceError, match=reason):
            sim.handover.export(sim.device, request.seq)

    refused("must have run")
    sim.prefill(request)
    sim.prepare([Job(request, 1, drafts=[1, 2], parents=[-1, -1], path=[1])])
    refused("until its step is committed")
    sim.finish_flights()
    refused("not in place")
    sim.invalidate("weights 1")
    refused("before invalidate")


@pytest.fixture(scope="module")
def parcel():
    _, sent, data = prefilled(tiny_plan("full+recurrent"))
    sim = TieredOps(tiny_plan("full+recurrent"))
    return sim, sim.admit(sent.tokens), data


@given(st.integers(0, 1200), st.integers(0, 300), st.binary(max_size=40))
def test_damaged_data_changes_nothing(parcel, start, length, noise):
    sim, request, data = parcel
    damaged, before = data[:start] + noise + data[start + length :], sim.manager.fingerprint()
    if damaged != data:
        with pytest.raises(kvjax.StorageError):
            sim.handover.receive(sim.device, request.seq, damaged)
        assert sim.manager.fingerprint() == before
