"""Whatever `admit` accepts can finish when it has the pool to itself."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import kvjax
from kvjax import LayerSpec, Retention
from tests.support.simulation import FULL, HEADS, RECURRENT, tiny_plan

local_layers = st.builds(
    LayerSpec,
    st.just(HEADS),
    st.builds(Retention, st.sampled_from(["window", "chunked"]), st.integers(1, 24)),
    bidirectional_images=st.booleans(),
)
other_layers = st.sampled_from([FULL, RECURRENT, LayerSpec(HEADS, cross_attention=HEADS)])


def run_alone(manager, seq):
    while seq.num_computed < seq.num_tokens:
        manager.commit(manager.prepare([seq], manager.chunk_len(seq, 1)))
    manager.release(seq)
    manager.audit()


def admit_longest(manager, image, **identity):
    for length in range(manager.plan.context_len, 0, -1):
        content = [kvjax.Content(*image, "cat")] if image and image[1] <= length else []
        try:
            return manager.admit([7] * length, content=content, **identity)
        except kvjax.InvalidArgumentError:
            pass
    return None


@settings(max_examples=150)
@given(
    layers=st.lists(local_layers | other_layers, min_size=1, max_size=4),
    page_size=st.sampled_from([1, 2, 3, 4, 8]),
    num_pages=st.integers(1, 20),
    pair_keys=st.booleans(),
    reuse=st.booleans(),
    image=st.none() | st.builds(lambda at, n: (at, at + n), st.integers(0, 30), st.integers(1, 12)),
    options=st.fixed_dictionaries(
        {},
        optional={
            "max_window_tokens": st.integers(1, 40),
            "max_mamba_cache_size": st.integers(1, 3),
        },
    ),
)
def test_the_longest_accepted_prompt_finishes(layers, reuse, image, options, **sizes):
    try:
        plan = tiny_plan(tuple(layers), context_len=80, reuse=reuse, **sizes, **options)
    except (kvjax.PlanError, kvjax.InvalidArgumentError):
        assume(False)
    manager = kvjax.CacheManager(plan, checkpoint_interval=1)
    identity = {"encoder": kvjax.EncoderInput(8, "speech")} if plan.max_encoder_len else {}
    for _ in range(2):  # The second time, it starts from whatever the first has left cached.
        seq = admit_longest(manager, image, **identity)
        assume(seq is not None)
        run_alone(manager, seq)


@pytest.mark.parametrize(("num_pages", "longest"), [(2, 8), (3, 12), (4, 64)])
def test_a_prompt_is_refused_only_if_it_could_not_finish(num_pages, longest):
    """A window of 6 keeps up to 3 pages of 4, and its next step may start another."""
    manager = kvjax.CacheManager(tiny_plan("window", num_pages=num_pages))
    seq = admit_longest(manager, None)
    assert seq.num_tokens == longest
    if longest < 64:
        manager.extend(seq, [7])
        with pytest.raises(kvjax.OutOfPagesError):
            run_alone(manager, seq)
