"""Ctrl-C at any line of any engine call leaves an engine that gives the right output."""

import collections
import contextlib
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import kvjax
from kvjax.engine import Engine, Sampling, random_model, runner
from kvjax.testing import assert_no_recompile
from tests.support.tiny_models import (
    CONFIG,
    assert_same_output,
    finish,
    make_engine,
    make_prompts,
    tiny_model,
)

INTERRUPTED = str(Path(kvjax.__file__).parent / "engine")
PROMPTS = make_prompts([3, 9], shared=8)
SAMPLING = Sampling(max_new_tokens=5, temperature=0.7, n=2, seed=3)


def run_traced(action, stop_at=None):
    """Run `action`, with Ctrl-C before the `stop_at`th line. Return the lines that it reached."""
    lines = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(INTERRUPTED):
            return None
        if event == "line":
            if len(lines) == stop_at:
                raise KeyboardInterrupt
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.nullcontext() if stop_at is None else pytest.raises(KeyboardInterrupt):
            action()
    finally:
        sys.settrace(before)
    return lines


def interrupt_everywhere(start, action):
    """Yield a `start()` whose `action` was interrupted, for each line's middle and last run."""
    action(start())  # Compile first.
    runs = collections.defaultdict(list)
    state = start()
    for index, line in enumerate(run_traced(lambda: action(state))):
        runs[line].append(index)
    points = {point for found in runs.values() for point in (found[len(found) // 2], found[-1])}
    assert len(points) > 20
    for point in sorted(points):
        state = start()
        run_traced(lambda: action(state), point)  # noqa: B023
        yield state


def assert_as_new(engine, expected):
    assert not engine.busy
    assert engine.manager.stats().num_running == 0
    assert_same_output(engine.generate(PROMPTS, SAMPLING), expected)
    engine.manager.audit()


def under_way(engine, num_steps):
    requests = [request for prompt in PROMPTS for request in engine.submit(prompt, SAMPLING)]
    for _ in range(num_steps):
        engine.step()
    return engine, requests


@pytest.fixture(scope="module")
def expected():
    return make_engine(tiny_model()).generate(PROMPTS, SAMPLING)


@pytest.mark.slow
def test_a_prompt_is_scored_once_wherever_it_is_broken_off():
    prompt, sampling = make_prompts([20])[0], Sampling(max_new_tokens=1, n=2, prompt_logprobs=True)
    whole = make_engine(tiny_model()).generate([prompt], sampling)

    def start():
        engine = make_engine(tiny_model())
        return engine, engine.submit(prompt, sampling)

    for engine, requests in interrupt_everywhere(start, lambda state: finish(state[0])):
        finish(engine)
        assert_same_output(requests, whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"max_total_tokens": 28}, {"num_draft_tokens": 3}], ids=["overlap", "drafts"]
)
def test_submitted_requests_go_on(expected, options):
    def start():
        return under_way(make_engine(tiny_model(), **options), 0)

    for engine, requests in interrupt_everywhere(start, lambda state: finish(state[0])):
        seen = [list(request.token_ids) for request in requests]
        finish(engine)
        assert_same_output(requests, expected)
        assert all(r.token_ids[: len(ids)] == ids for r, ids in zip(requests, seen, strict=True))
        assert {request.finish_reason for request in requests} == {"length"}
        assert engine.manager.stats().num_running == 0


def test_generate_can_be_called_again(expected):
    def action(engine):
        engine.generate(PROMPTS[:1], Sampling(max_new_tokens=2))

    for engine in interrupt_everywhere(lambda: make_engine(tiny_model()), action):
        engine.step()  # It reads a step that may still be in flight.
        assert_as_new(engine, expected)


@pytest.mark.slow
def test_other_calls_and_recovery_itself(expected):
    def action(state):
        engine, requests = state
        engine.cancel(requests[0])
        engine.submit(PROMPTS[0])
        engine.cache = engine.cache
        engine.reset()

    for engine, requests in interrupt_everywhere(
        lambda: under_way(make_engine(tiny_model()), 3), action
    ):
        finish(engine)
        for request, whole in zip(requests, expected, strict=True):
            assert request.token_ids == whole.token_ids[: len(request.token_ids)]
            assert request.finish_reason == "cancelled" or len(request.token_ids) == 5
        assert_as_new(engine, expected)


@pytest.mark.slow
def test_weights_and_their_version_change_together(expected):
    new = tiny_model(seed=1)
    outputs = {None: expected, "v2": make_engine(new).generate(PROMPTS, SAMPLING)}
    versions = set()
    for engine, _ in interrupt_everywhere(
        lambda: under_way(make_engine(tiny_model()), 3),
        lambda state: state[0].update_weights(new, "v2"),
    ):
        finish(engine)
        versions.add(engine.manager.weight_version)
        assert_as_new(engine, outputs[engine.manager.weight_version])
    assert versions == {None, "v2"}


@pytest.fixture
def lose_next_cache(monkeypatch):
    """Make the next step raise after it has taken the cache, before it returns the new one."""

    def arm(error=KeyboardInterrupt):
        def forward(*arguments):
            monkeypatch.undo()
            runner.forward(*arguments)
            raise error

        monkeypatch.setattr(runner, "forward", forward)
        return pytest.raises(error)

    return arm


@pytest.mark.parametrize("tp", [1, 2])
def test_a_lost_cache_comes_back_with_its_scales_and_mesh(lose_next_cache, tp):
    if jax.device_count() < tp:
        pytest.skip(f"needs {tp} devices")
    mesh = jax.make_mesh((tp,), ("tp",), (AxisType.Auto,)) if tp > 1 else None
    model = random_model(CONFIG, dtype="float32", mesh=mesh)
    sizes = {"page_size": 4, "max_total_tokens": 32, "max_running_requests": 1}
    plan = kvjax.plan(model.config.spec, kv_dtype="fp8_e4m3", tp=tp, max_step_tokens=16, **sizes)
    cache = kvjax.KVCache.create(plan, mesh=mesh).with_scales([0.3, 0.07])
    engine, sampling = Engine(model, cache, kvjax.CacheManager(plan)), Sampling(max_new_tokens=3)
    first = engine.generate(PROMPTS[:1], sampling)
    scales = np.array(engine.cache.pools[0].scales)
    for error in (KeyboardInterrupt, MemoryError):
        with lose_next_cache(error):
            engine.generate(PROMPTS[:1], sampling)
        assert_same_output(engine.generate(PROMPTS[:1], sampling), first, atol=1e-6)
        np.testing.assert_array_equal(engine.cache.pools[0].scales, scales)


def test_a_lost_cache_leaves_the_tiers_right(expected, lose_next_cache, tmp_path):
    def with_storage():
        plain = make_engine(tiny_model())
        manager = kvjax.CacheManager(plain.plan, weight_version="v1")
        eager = {"prefetch_policy": "wait_complete", "prefetch_threshold": 1, "load_threshold": 1}
        cache = kvjax.KVCache.create(plain.plan)
        tiers = kvjax.Tiers(manager, cache, storage=tmp_path, **eager)
        return Engine(tiny_model(), cache, manager, tiers=tiers)

    writer, reader = with_storage(), with_storage()
    with writer.tiers, reader.tiers:
        _, requests = under_way(writer, 0)
        while writer.busy:
            with lose_next_cache():
                writer.warm_up()
            for _ in range(5):
                writer.step()
        assert_same_output(requests, expected)
        writer.cache = writer.tiers.flush(writer.cache)
        requests = reader.generate(PROMPTS, SAMPLING)
        assert [request.cached_tokens for request in requests[::2]] == [8, 16]
        assert_same_output(requests, expected)
        reader.tiers.flush(reader.cache)


def test_an_interrupt_inside_jax_stays_an_interrupt(expected, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine = make_engine(tiny_model())  # Its plan equals the one that the steps were compiled for.
    with monkeypatch.context() as patch:
        patch.setattr(kvjax.Plan, "__eq__", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.generate(PROMPTS, SAMPLING)
    assert_as_new(engine, expected)


def test_reset_cancels_everything_and_empties_the_cache(expected):
    engine, requests = under_way(make_engine(tiny_model()), 3)
    engine.cache.release()
    engine.reset()
    assert {request.finish_reason for request in requests} == {"cancelled"}
    assert engine.generate(PROMPTS[:1], SAMPLING)[0].cached_tokens == 0
    assert_as_new(engine, expected)


def test_a_request_that_filled_the_pool_ends_there(lose_next_cache):
    engine = make_engine(tiny_model())
    (request,) = engine.submit(make_prompts([95])[0])
    while len(request.token_ids) < 2:
        engine.step()
    with lose_next_cache():
        engine.warm_up()
    finish(engine)
    assert (request.finish_reason, len(request.token_ids)) == ("pool", 2)


def test_a_full_manager_keeps_the_callers_own_sequences():
    engine = make_engine(tiny_model())
    own = [engine.manager.admit([1]) for _ in range(4)]
    with pytest.raises(kvjax.TooManySequencesError):
        engine.generate(PROMPTS)
    assert not engine.busy
    assert {seq.status for seq in own} == {"running"}


@pytest.mark.parametrize("overlap", [True, False])
def test_a_cache_that_is_out_of_step_raises_once(expected, overlap):
    engine, requests = under_way(make_engine(tiny_model(), overlap=overlap), 3)
    engine.cache = kvjax.KVCache.create(engine.plan)
    with pytest.raises(kvjax.OutOfStepError):
        finish(engine)
    finish(engine)
    assert_same_output(requests, expected)


@pytest.mark.parametrize("overlap", [True, False])
def test_logits_that_are_not_finite_end_only_their_request(expected, overlap):
    used = {*PROMPTS[0], *PROMPTS[1], *(token for r in expected for token in r.token_ids)}
    broken, token = jax.tree.map(lambda weight: weight, tiny_model()), max({*range(96)} - used)
    broken.embedding.weight[...] = broken.embedding.weight[...].at[token].set(np.nan)
    engine = make_engine(broken, overlap=overlap)
    (victim,) = engine.submit([1, token, 2])
    _, requests = under_way(engine, 0)
    with pytest.raises(kvjax.KVJaxError, match=r"after 3 tokens .* not finite"):
        finish(engine)
    finish(engine)
    assert (victim.finish_reason, victim.token_ids) == ("cancelled", [])
    assert_same_output(requests, expected)


def test_an_interrupted_compilation_happens_only_once_more():
    def trace(frame, *_):
        if frame.f_code.co_name == "lower_jaxpr_to_module":
            raise KeyboardInterrupt

    engine = make_engine(tiny_model(), max_running_requests=1, max_total_tokens=12)
    prompts, sampling, before = [[1]], Sampling(max_new_tokens=4), sys.gettrace()
    sys.settrace(trace)
    try:
        with pytest.raises(KeyboardInterrupt):
            engine.generate(prompts, sampling)
    finally:
        sys.settrace(before)
    first = engine.generate(prompts, sampling)
    engine.reset()
    with assert_no_recompile():
        assert_same_output(engine.generate(prompts, sampling), first)
