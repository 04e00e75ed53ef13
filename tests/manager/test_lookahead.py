"""Where KV depends on later tokens, nothing invalid is split, kept or shared."""

import random

import jax
import pytest

import kvjax
from kvjax import MHA, Content, InvalidArgumentError, LayerSpec, ModelSpec, Retention

FULL = LayerSpec(MHA(1, 8, 8))
WINDOW = LayerSpec(MHA(1, 8, 8), Retention("window", 6), bidirectional_images=True)
SEEING = LayerSpec(MHA(1, 8, 8), bidirectional_images=True)
IMAGE = Content(6, 15, "cat")
begin = jax.jit(lambda cache, inputs: cache.begin(inputs)[0])


def new_manager(layers=(FULL,), max_step_tokens=32, **spec):
    options = {"max_total_tokens": 512, "page_size": 4, "num_draft_tokens": 2}
    plan = kvjax.plan(ModelSpec(layers, 64, **spec), max_step_tokens=max_step_tokens, **options)
    return kvjax.CacheManager(plan)


def run(manager, seq, budget=32):
    """Compute all its tokens, and return where each chunk ended."""
    ends = []
    while seq.num_computed < seq.num_tokens:
        manager.commit(manager.prepare([seq], manager.chunk_len(seq, budget)))
        ends.append(seq.num_computed)
    manager.audit()
    return ends


def hit(manager, ids, **identity):
    seq = manager.admit(ids, **identity)
    run(manager, seq)
    manager.release(seq)
    return seq.num_cached


@pytest.fixture(params=[(SEEING,), (WINDOW, FULL)], ids=["full", "window"])
def manager(request):
    return new_manager(request.param)


def test_a_chunk_stops_before_an_image_or_takes_all_of_it(manager):
    assert run(manager, manager.admit(range(20), content=[IMAGE]), 4) == [4, 6, 15, 19, 20]


def test_audio_and_the_images_of_causal_models_are_split():
    audio = Content(6, 15, "speech", is_image=False)
    for manager, item in ((new_manager((SEEING,)), audio), (new_manager(), IMAGE)):
        assert run(manager, manager.admit(range(16), content=[item]), 8) == [8, 16]
        assert hit(manager, range(15), content=[item]) == 12


def test_a_step_that_would_split_an_image_is_refused(manager):
    seq = manager.admit(range(20), content=[IMAGE])
    manager.commit(manager.prepare([seq], 6))
    before = manager.fingerprint()
    for count in (1, 8):
        with pytest.raises(InvalidArgumentError, match=r"\[6, 15\) attend to each other"):
            manager.prepare([seq], count)
    assert manager.fingerprint() == before


def test_an_image_that_no_step_can_hold_is_refused():
    manager = new_manager((SEEING,), max_step_tokens=8)
    with pytest.raises(InvalidArgumentError, match="max_step_tokens=8"):
        manager.admit(range(20), content=[IMAGE])
    seq = manager.admit(range(6))
    with pytest.raises(InvalidArgumentError, match="max_step_tokens=8"):
        manager.extend(seq, range(9), content=[IMAGE])
    assert seq.num_tokens == 6


def test_only_steps_with_an_image_take_an_image_bucket(manager):
    text, seq = manager.admit(range(3)), manager.admit(range(20), content=[IMAGE])
    assert manager.prepare([text, seq], [3, 6]).bucket.kind == "extend"
    step = manager.prepare([text, seq], [3, 16])
    assert step.bucket.kind == "image"
    assert step.span_ends.tolist() == [0] * 9 + [15] * 9 + [0]
    idle = kvjax.CacheManager(manager.plan).prepare([], [])
    assert kvjax.stack_inputs([idle, step]).bucket == step.bucket
    assert "image" not in {bucket.kind for bucket in new_manager().plan.buckets}


def test_a_hit_ends_at_a_page_outside_every_image(manager):
    content = [Content(5, 9, "cat"), Content(10, 14, "dog")]
    hit(manager, range(24), content=content)
    assert hit(manager, [*range(17), 99], content=content) == 16
    # 12 is inside the dog, and the page before the dog ends inside the cat.
    assert hit(manager, [*range(14), 99, 99, 99], content=content) == 4


def test_a_hit_from_the_host_tier_ends_outside_an_image_too(manager):
    cache = kvjax.KVCache.create(manager.plan)
    with kvjax.Tiers(manager, cache, load_threshold=1) as tiers:
        for ids, content in ([range(24), [IMAGE]], *(([n] * 64, []) for n in range(30, 50))):
            seq = manager.admit(ids, content=content)
            while seq.num_computed < seq.num_tokens:
                cache = begin(
                    cache, (step := manager.prepare([seq], manager.chunk_len(seq, 32))).inputs
                )
                manager.commit(step)
                cache = tiers.sync(cache) if content else cache
            manager.release(seq)
        seq = manager.admit(range(15), content=[IMAGE])
        assert seq.num_cached == 0
        tiers.sync(cache)
        assert seq.num_cached == 4


def test_images_that_touch_are_one(manager):
    first = Content(4, 8, "cat")
    seq = manager.admit(range(14), content=[first, Content(8, 12, "dog")])
    assert run(manager, seq, 4) == [4, 12, 14]
    assert hit(manager, range(14), content=[first, Content(8, 12, "fox")]) == 4
    assert hit(manager, range(8), content=[first]) == 4
    assert hit(manager, range(14), content=[first, Content(8, 12, "dog")]) == 12
    seq = manager.admit(range(8), content=[first])
    with pytest.raises(InvalidArgumentError, match="touches"):
        manager.extend(seq, range(4), content=[Content(8, 12, "dog")])


def test_what_truncate_leaves_of_an_image_is_computed_again(manager):
    run(manager, seq := manager.admit(range(16), content=[IMAGE]))
    manager.truncate(seq, 13)
    assert seq.num_computed <= 6
    assert manager.prepare([seq], 13 - seq.num_computed).span_ends[-7:].tolist() == [13] * 7


def test_no_operation_leaves_a_sequence_inside_an_image(manager):
    rng = random.Random(0)
    for _ in range(150):
        start = rng.choice([3, 4, 9])
        image = Content(start, start + rng.choice([2, 7, 9]), rng.choice("ab"))
        ids = [0] * image.end + [rng.randrange(2) for _ in range(rng.randrange(8))]
        seq = manager.admit(ids, content=[image])
        places = [seq.num_cached, *run(manager, seq, rng.randint(1, 12))]
        manager.retract(seq)
        manager.resume(seq)
        assert not any(image.start < n < image.end for n in (*places, seq.num_computed))
        manager.release(seq)
    assert manager.stats().hit_rate > 0.3


def test_a_prompt_that_is_not_causal_runs_whole_and_alone():
    manager = new_manager(causal=False)
    assert [hit(manager, range(20)) for _ in range(2)] == [0, 0]
    seq = manager.admit(range(6))
    manager.extend(seq, range(4))
    with pytest.raises(InvalidArgumentError, match="must run together"):
        manager.prepare([seq], 9)
    assert run(manager, seq, 4) == [10]
    manager.extend(seq, [1, 2])
    manager.retract(seq)
    manager.resume(seq)
    with pytest.raises(InvalidArgumentError, match="Run its 10 tokens alone"):
        manager.prepare([seq], 12)
    assert run(manager, seq) == [10, 11, 12]
    manager.truncate(seq, 8)
    assert (seq.num_computed, run(manager, seq)) == (0, [8])
    with pytest.raises(InvalidArgumentError, match="max_step_tokens"):
        manager.admit(range(33))
    with pytest.raises(InvalidArgumentError, match="Leave out reuse=True"):
        kvjax.CacheManager(manager.plan, reuse=True)


def test_kv_of_a_long_rope_and_a_short_one_never_mix():
    manager = new_manager(fixed_rope_len=16)
    assert [hit(manager, range(n)) for n in (17, 17, 16, 16, 17)] == [0, 0, 0, 12, 0]
    seq = manager.admit(range(14))
    assert seq.num_cached == 12
    manager.extend(seq, range(14, 20))
    assert seq.num_computed == 0


@pytest.mark.parametrize(("growth", "shared"), [("decode", 16), ("extend", 8), ("drafts", 12)])
def test_a_sequence_that_outgrows_its_rope_shares_only_what_came_before(growth, shared):
    manager = new_manager(fixed_rope_len=17)
    run(manager, seq := manager.admit(range(15 if growth == "drafts" else 10)))
    if growth == "drafts":
        manager.append([seq], [15])
        manager.commit(manager.prepare([seq], 1, drafts=[[16, 17]]), [2])
    while seq.num_tokens < 24:
        manager.extend(seq, range(seq.num_tokens, 24 if growth == "extend" else seq.num_tokens + 1))
        run(manager, seq, 4)
    manager.release(manager.fork(seq)[0])
    manager.release(seq)
    assert hit(manager, range(17)) == shared
