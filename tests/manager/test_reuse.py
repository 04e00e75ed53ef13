"""Which prefixes hit: by tokens and identity, and where windows and states allow."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvjax import Content, EncoderInput, InvalidArgumentError, LayerSpec, Retention, content_digest
from kvjax.prefix.identity import namespace
from tests.support.simulation import FULL, HEADS, Job, Simulation, tiny_plan


def hit(sim, tokens, **options):
    return sim.serve(tokens, **options).seq.num_cached


@given(
    page_size=st.sampled_from([1, 2, 3, 16]),
    pair_keys=st.booleans(),
    prompts=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=40), max_size=8),
)
def test_a_hit_is_the_longest_common_prefix_in_whole_pages(page_size, pair_keys, prompts):
    sim = Simulation(tiny_plan(page_size=page_size, num_pages=400, pair_keys=pair_keys))
    for i, prompt in enumerate(prompts):
        longest = 0
        for earlier in prompts[:i]:
            # A request samples a 0, whose KV is never computed.
            pairs = zip([*earlier, 0], prompt, strict=False)
            common = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
            longest = max(longest, min(common - pair_keys, len(earlier), len(prompt) - 1))
        assert hit(sim, prompt) == longest // page_size * page_size


@pytest.mark.parametrize(("max_cached", "reused"), [(0, 0), (7, 4), (8, 8), (100, 20), (None, 20)])
def test_max_cached_limits_a_hit_after_resuming_too(max_cached, reused):
    sim = Simulation(tiny_plan())
    sim.serve(list(range(22)))
    request = sim.admit(list(range(22)), max_cached=max_cached)
    assert request.seq.num_cached == reused
    sim.prefill(request)
    sim.retract(request)
    sim.resume(request)
    assert request.seq.num_computed == reused
    sim.prefill(request)


@pytest.mark.parametrize("max_cached", [-1, 1.5, True, "4"])
def test_a_bad_max_cached_takes_no_row(max_cached):
    manager = Simulation(tiny_plan()).manager
    with pytest.raises(InvalidArgumentError, match="max_cached"):
        manager.admit([1, 2, 3], max_cached=max_cached)
    assert manager.stats().num_running == 0


def test_chunks_are_shared_while_the_rest_is_still_prefilling():
    sim = Simulation(tiny_plan())
    sim.step([Job(sim.admit(list(range(30))), 10)])
    assert hit(sim, list(range(30))) == 8


def test_a_running_sequence_shares_what_it_has_decoded():
    sim = Simulation(tiny_plan())
    request = sim.admit(list(range(6)))
    sim.prefill(request)
    sim.decode([request], 11)
    assert hit(sim, request.tokens) == 16


def test_with_reuse_off_nothing_stays():
    sim = Simulation(tiny_plan("mixed", reuse=False))
    assert [hit(sim, list(range(30)), chunk=8, num_new=5) for _ in range(2)] == [0, 0]
    assert all(group.free == group.capacity for group in sim.manager.stats().groups.values())


# Identity.

LABELS = [None, "", b"", 0, "0", b"0", "a", "ab", "b", 1, -1, "-", 2**70]


def test_no_two_identities_have_the_same_encoding():
    encoders = [None, EncoderInput(1, "1a"), EncoderInput(11, "a"), EncoderInput(1, b"1a")]
    identities = list(itertools.product(LABELS, LABELS, encoders))
    assert len({namespace(*identity) for identity in identities}) == len(identities)


def test_salts_and_adapters_share_nothing():
    sim, prompt = Simulation(tiny_plan(num_pages=64)), list(range(9))
    identities = [{}, {"salt": "a"}, {"adapter": "a"}, {"salt": "a", "adapter": "a"}]
    assert [hit(sim, prompt, **identity) for identity in identities * 2] == [0] * 4 + [8] * 4


def test_adapters_with_one_display_name_differ_by_their_weights():
    sim, prompt = Simulation(tiny_plan()), list(range(9))
    versions = [content_digest(weights) for weights in ([1.0, 2.0], [[1.0, 2.0]], [1.0, 2.5])]
    assert [hit(sim, prompt, adapter=each) for each in versions * 2] == [0] * 3 + [8] * 3


@pytest.mark.parametrize("pair_keys", [False, True])
@pytest.mark.parametrize(("page_size", "start"), [(1, 8), (4, 8), (4, 10)])
def test_reuse_stops_before_a_different_image(page_size, start, pair_keys):
    sim = Simulation(tiny_plan(page_size=page_size, num_pages=200, pair_keys=pair_keys))
    prompt, before = list(range(25)), (start - pair_keys) // page_size * page_size
    cat, car = bytes(31) + b"t", bytes(31) + b"r"
    assert hit(sim, prompt, content=[Content(start, 20, cat)]) == 0
    assert hit(sim, prompt, content=[Content(start, 20, car)]) == before
    assert hit(sim, prompt, content=[Content(start, 19, cat)]) == before
    assert hit(sim, prompt) == before
    assert hit(sim, prompt, content=[Content(start, 20, cat)]) == 24


def test_an_encoder_output_is_reused_whole_or_not_at_all():
    sim = Simulation(tiny_plan("encoder-decoder", max_encoder_tokens=12))
    speech, other = EncoderInput(8, "speech"), EncoderInput(8, "other")
    sim.serve(list(range(9)), encoder=speech)
    again = sim.admit([5, 5], encoder=speech)
    assert again.seq.encoder_cached
    assert not sim.step([Job(again, 2)]).inputs.unpack().encoder_writes.any()
    sim.release(again)
    assert hit(sim, list(range(9)), encoder=other) == 0
    evicted = sim.admit(list(range(9)), encoder=speech)
    assert not evicted.seq.encoder_cached
    assert sim.step([Job(evicted, 1)]).inputs.unpack().encoder_writes[0] == 1


# Windows.


@pytest.mark.parametrize(("reuse", "most"), [(False, 3), (True, 4)])
@pytest.mark.parametrize("model", ["window", "chunked"])
def test_pages_leave_the_window_in_prefill_and_decode(model, reuse, most):
    sim = Simulation(tiny_plan(model, num_pages=6, context_len=400), reuse=reuse)
    request, held = sim.admit([i % 7 for i in range(200)]), []
    for count in [8] * 25 + [1] * 150:
        sim.step([Job(request, count)])
        sim.deliver_all(request)
        held += [group.pinned for group in sim.manager.stats().groups.values()]
    assert max(held) <= most
    sim.release(request)
    assert hit(sim, request.tokens, chunk=8) == 348 * reuse


@pytest.mark.parametrize("page_size", [1, 4])
def test_six_conversations_whose_final_windows_fit_always_hit(page_size):
    layers = (FULL, LayerSpec(HEADS, Retention("window", 16)))
    # Six windows with their page of slack, and one chunk: far less than one conversation.
    plan = tiny_plan(
        layers, page_size=page_size, num_pages=4000, context_len=600, max_window_tokens=6 * 20 + 24
    )
    sim, histories = Simulation(plan), [[i] for i in range(6)]
    for turn, i in itertools.product(range(4), range(6)):
        request = sim.serve(histories[i] + [turn] * 100, num_new=21, chunk=16)
        assert request.seq.num_cached == (len(histories[i]) - 1) // page_size * page_size
        histories[i] = request.tokens
    assert sim.manager.stats().groups["window"].evicted > 1000 // page_size


def test_a_miss_is_explained_and_the_branch_is_kept_from_then_on():
    sim = Simulation(tiny_plan("full+window", num_pages=200, max_window_tokens=40))
    system = list(range(16))
    sim.serve(system + [1] * 44, chunk=8)
    missed = sim.serve(system + [2] * 44, chunk=8).seq
    assert (missed.num_matched, missed.num_cached, missed.limited_by) == (16, 0, "window")
    assert sim.manager.stats().groups["window"].lost_hit_tokens == 16
    assert [hit(sim, system + [i] * 44, chunk=8) for i in range(3, 9)] == [16] * 6


def test_a_chunk_boundary_needs_no_chunked_pages():
    sim = Simulation(tiny_plan((FULL, LayerSpec(HEADS, Retention("chunked", 8))), num_pages=50))
    request = sim.admit([1])
    sim.prefill(request)
    sim.decode([request], 30)
    sim.release(request)
    assert hit(sim, [*request.tokens[:21], 5]) == 16


# Recurrent state.


def test_a_state_is_reused_only_at_the_length_that_produced_it():
    plan = tiny_plan("full+recurrent", page_size=512, num_pages=8, context_len=2048)
    sim, prompt = Simulation(plan, checkpoint_interval=64), list(range(1000))
    whole = sim.admit(prompt)
    sim.step([Job(whole, 960)])
    sim.step([Job(whole, 40)])
    sim.release(whole)
    second = sim.serve(prompt, chunk=64).seq
    assert (second.num_matched, second.num_cached, second.limited_by) == (512, 0, "state")
    assert hit(sim, prompt) == 512


@pytest.mark.parametrize("model", ["recurrent", "full+recurrent"])
def test_states_are_checkpointed_at_chunk_ends_in_decode_and_at_branches(model):
    sim = Simulation(
        tiny_plan(model, num_pages=99, max_mamba_cache_size=30), checkpoint_interval=16
    )
    tokens = sim.serve(list(range(1, 27)), num_new=24, chunk=8).tokens
    probes = {9: 8, 23: 16, 25: 24, 47: 32, 49: 48}
    for length, expected in probes.items():
        seq = sim.manager.admit(tokens[:length])
        assert seq.num_cached == expected
        sim.manager.release(seq)
    assert hit(sim, tokens[:13] + [77] * 20) == 8
    assert hit(sim, tokens[:13] + [88] * 20) == 12


def test_a_checkpoint_waits_for_a_late_id():
    sim = Simulation(tiny_plan("recurrent"), checkpoint_interval=8)
    request = sim.admit([1, 2, 3])
    sim.step([Job(request, 3)])
    for _ in range(8):
        sim.step([Job(request, 1)])
        sim.deliver([request])
    assert hit(sim, request.tokens) == 8


def test_eviction_is_per_group():
    sim = Simulation(tiny_plan("full+recurrent", num_pages=99, max_mamba_cache_size=5))
    for i in range(8):
        sim.serve([i] * 9)
    groups = sim.manager.stats().groups
    assert (groups["full"].evicted, groups["full"].evictable) == (0, 16)
    assert (groups["state"].evicted, groups["state"].evictable) == (4, 4)


@pytest.mark.parametrize("drafts", [[], [0, 0]], ids=["decode", "drafts"])
def test_a_hybrid_models_next_turn_reuses_the_answer_up_to_its_last_page(drafts):
    plan = tiny_plan("full+recurrent", max_mamba_cache_size=25, num_draft_tokens=2)
    for num_steps in range(1, 10):
        sim = Simulation(plan)
        request = sim.admit([1] * 6)
        sim.prefill(request)
        chain = list(range(len(drafts)))
        for _ in range(num_steps):
            sim.step([Job(request, 1, drafts, [i - 1 for i in chain], chain)])
            sim.deliver([request])
        assert sim.manager.stats().groups["state"].pinned <= 2
        sim.release(request)
        turn = sim.admit([*request.tokens, 2, 2])
        assert turn.seq.num_cached == len(request.values) // 4 * 4
        sim.prefill(turn)
