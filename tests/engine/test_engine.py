import ast
import concurrent.futures
import dataclasses
import functools
import itertools
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

import kvjax
from kvjax.engine import Engine, Sampling, random_model, runner
from kvjax.testing import assert_no_recompile
from tests.support.tiny_models import (
    CONFIG,
    assert_same_output,
    finish,
    make_engine,
    make_prompts,
    run_audited,
    tiny_model,
)

PROMPTS = make_prompts([3, 20, 1, 9, 14, 6], shared=18)
GREEDY = Sampling(max_new_tokens=24)
WARM = Sampling(max_new_tokens=24, temperature=0.7, top_k=30, top_p=0.9, seed=5)


def alone(prompts, sampling, model=None):
    """The output with every feature off: one request at a time, nothing reused or overlapped."""
    engine = make_engine(model or tiny_model(), overlap=False, reuse=False)
    return [engine.generate([prompt], sampling)[0] for prompt in prompts]


@functools.cache
def expected(sampling):
    return alone(PROMPTS, sampling)


def assert_idle(engine):
    """No row or page is held: a request as large as the pool still runs."""
    (request,) = run_audited(engine, make_prompts([95], seed=9), Sampling(max_new_tokens=2))
    assert request.finish_reason == "length"


@pytest.mark.parametrize("sampling", [GREEDY, WARM], ids=["greedy", "sampled"])
@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize(("overlap", "drafts"), [(False, 0), (True, 0), (True, 3)])
def test_batching_reuse_overlap_and_speculation_change_nothing(sampling, reuse, overlap, drafts):
    engine = make_engine(tiny_model(), overlap=overlap, reuse=reuse, num_draft_tokens=drafts)
    requests = run_audited(engine, PROMPTS, sampling)
    assert_same_output(requests, expected(sampling))
    stats = engine.stats
    assert stats.retractions > 0
    assert [r.cached_tokens for r in requests] == [0] + [16 * reuse] * 5
    assert (stats.overlapped_steps > stats.steps / 2) == (overlap and not drafts)
    if drafts and sampling is GREEDY:
        assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert_idle(engine)


@pytest.mark.parametrize(("overlap", "drafts"), [(False, 0), (True, 0), (True, 3)])
def test_stop_tokens_end_a_sample_wherever_they_fall(overlap, drafts):
    full = [request.token_ids for request in expected(GREEDY)]
    stop_ids = frozenset({full[0][0], full[1][7], full[3][12]})
    engine = make_engine(tiny_model(), overlap=overlap, num_draft_tokens=drafts)
    requests = run_audited(engine, PROMPTS, dataclasses.replace(GREEDY, stop_ids=stop_ids))
    for request, tokens in zip(requests, full, strict=True):
        end = next((i + 1 for i, token in enumerate(tokens) if token in stop_ids), None)
        assert request.token_ids == tokens[:end]
        assert request.finish_reason == ("stop" if end else "length")
    assert_idle(engine)


@pytest.mark.parametrize("sampling", [GREEDY, WARM], ids=["greedy", "sampled"])
@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("prompt", [PROMPTS[0], PROMPTS[3], [7]], ids=["aligned", "mid", "one"])
def test_forked_samples_equal_separate_requests(sampling, drafts, prompt):
    engine = make_engine(tiny_model(), num_draft_tokens=drafts)
    requests = run_audited(engine, [prompt], dataclasses.replace(sampling, n=6))
    separate = [alone([prompt], dataclasses.replace(sampling, seed=r.seed))[0] for r in requests]
    assert_same_output(requests, separate)
    assert len({tuple(r.token_ids) for r in requests}) == (1 if sampling is GREEDY else 6)
    assert engine.stats.forks >= 3
    assert_idle(engine)


def test_samples_of_different_seeds_are_independent():
    engine, seeds = make_engine(tiny_model()), [0, 1, 2, 3, 2**32 - 1, 2**32, 2**32 + 1, 2**64 - 1]

    def draw(seed, n):
        sampling = Sampling(max_new_tokens=8, temperature=1.0, n=n, seed=seed)
        return [tuple(request.token_ids) for request in engine.generate([[1, 2, 3]], sampling)]

    groups = [draw(seed, 8) for seed in seeds]
    assert len({sample for group in groups for sample in group}) == 64
    # Shared noise would show as equal tokens at equal places, even after a different start.
    samples = np.array(groups).reshape(64, 8)
    agreement = (samples[:, None] == samples).mean(-1)[np.triu_indices(64, 1)]
    assert agreement.mean() < 0.04
    assert agreement.max() <= 0.5
    assert draw(1, 3) == groups[1][:3]
    assert draw(7, 1) == [(14, 28, 78, 44, 77, 67, 0, 8)]


def test_forks_prefill_once_even_without_the_prefix_cache():
    engine = make_engine(tiny_model(), reuse=False)
    requests = engine.generate([PROMPTS[3]], Sampling(max_new_tokens=2, n=4))
    assert [request.cached_tokens for request in requests] == [0, 26, 26, 26]
    assert engine.stats.computed_tokens == 26 + 4 * 2


def test_the_next_turn_reuses_the_answer_but_another_salt_does_not():
    engine = make_engine(tiny_model())
    (first,) = engine.generate([PROMPTS[0]], GREEDY)
    turn = [*PROMPTS[0], *first.token_ids, 1, 2]
    requests = engine.submit(turn, GREEDY) + engine.submit(turn, GREEDY, salt="other tenant")
    finish(engine)
    assert [request.cached_tokens for request in requests] == [44, 0]
    assert_same_output(requests, alone([turn], GREEDY) * 2)


def test_a_sequence_ends_at_the_pool_or_the_context():
    endless = Sampling(max_new_tokens=10**6)
    requests = run_audited(make_engine(tiny_model()), PROMPTS[:2], endless)
    assert [(r.finish_reason, len(r.prompt_ids) + len(r.token_ids)) for r in requests] == [
        ("pool", 97)
    ] * 2
    engine = make_engine(tiny_model(), context_len=18, max_running_requests=1)
    (request,) = engine.generate(make_prompts([16]), endless)
    assert (request.finish_reason, len(request.token_ids)) == ("length", 2)
    with pytest.raises(kvjax.InvalidArgumentError, match="context"):
        engine.submit([1] * 18)


@pytest.mark.parametrize("num_steps", [0, 1, 2, 3, 9, 25])
def test_cancelling_harms_nobody_else(num_steps):
    engine = make_engine(tiny_model())
    twins = dataclasses.replace(GREEDY, n=2)
    requests = [request for prompt in PROMPTS for request in engine.submit(prompt, twins)]
    for _ in range(num_steps):
        engine.step()
    for request in requests[::3] * 2:
        engine.cancel(request)
    finish(engine)
    for index, request in enumerate(requests):
        tokens = expected(GREEDY)[index // 2].token_ids
        assert request.finish_reason == "length" or index % 3 == 0
        assert request.token_ids == tokens[: len(request.token_ids)]
        assert (len(request.token_ids) == 24) == (request.finish_reason == "length")
    assert_idle(engine)


def test_new_weights_reuse_nothing_and_compile_nothing():
    engine = make_engine(tiny_model())
    engine.warm_up()
    engine.generate(PROMPTS[:1], GREEDY)
    (running,) = engine.submit(PROMPTS[3], GREEDY)
    for _ in range(5):
        engine.step()
    new, num_compiled = tiny_model(seed=1), runner.forward._cache_size()
    engine.update_weights(new, "v2")
    old_tokens = list(running.token_ids)
    finish(engine)
    assert runner.forward._cache_size() == num_compiled
    assert old_tokens == expected(GREEDY)[3].token_ids[:5]
    rest = alone([PROMPTS[3] + old_tokens], Sampling(max_new_tokens=19), new)[0]
    assert running.token_ids[5:] == rest.token_ids
    again = engine.generate(PROMPTS[:1], GREEDY)
    assert again[0].cached_tokens == 16
    assert_same_output(again, alone(PROMPTS[:1], GREEDY, new))


def test_kv_kept_across_a_weight_update_is_never_shared():
    engine = make_engine(tiny_model())
    engine.submit(PROMPTS[0], GREEDY)
    for _ in range(5):
        engine.step()
    engine.update_weights(tiny_model(seed=1), "v2", recompute=False)
    finish(engine)
    assert engine.stats.computed_tokens == 21 + 23
    again = engine.generate(PROMPTS[:1], GREEDY)
    assert again[0].cached_tokens == 0
    assert_same_output(again, alone(PROMPTS[:1], GREEDY, tiny_model(seed=1)))


def test_nothing_compiles_after_warm_up():
    engine = make_engine(tiny_model(), num_draft_tokens=3)
    engine.warm_up(sampled=True, prompt_logprobs=True)
    with jax.no_tracing():
        engine.generate(PROMPTS, Sampling(temperature=1, prompt_logprobs=True))
        engine.generate(PROMPTS, dataclasses.replace(WARM, n=3))
        engine.generate(PROMPTS, GREEDY)
    assert min(engine.stats.forks, engine.stats.retractions, engine.stats.drafted_tokens) > 0


def test_warm_up_compiles_on_other_threads_and_shows_progress(capsys):
    engine, threads = make_engine(tiny_model(), max_total_tokens=100), []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "forward" in fun_name:
            threads.append(threading.current_thread())

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        engine.warm_up(progress=True)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert len(threads) >= len(engine.plan.buckets) > 3
    assert threads.count(threading.current_thread()) == 1
    assert "100%" in capsys.readouterr().err


def test_the_wait_for_one_step_compiles_those_that_will_follow(monkeypatch):
    engine = make_engine(tiny_model(), max_total_tokens=104, max_step_tokens=16)
    engine._compiles_ahead = True
    monkeypatch.setattr(engine._runner, "_is_compiled", lambda *_: False)  # As a slow compiler.
    sampling = Sampling(temperature=1, top_p=0.9, seed=0)
    lengths = [dataclasses.replace(sampling, max_new_tokens=n) for n in (3, 6)]
    requests = [engine.submit([1, 2, 3], each)[0] for each in lengths]
    engine.step()
    concurrent.futures.wait(itertools.chain(*engine._runner._programs.values()))
    with assert_no_recompile():
        finish(engine)
    assert_same_output(requests, [alone([[1, 2, 3]], each)[0] for each in lengths])


def test_a_second_engine_takes_over_a_cache_and_its_manager():
    first = make_engine(tiny_model())
    first.generate(PROMPTS[1:2], GREEDY)
    requests = Engine(tiny_model(), first.cache, first.manager).generate(PROMPTS[1:2], GREEDY)
    assert requests[0].cached_tokens == 36
    assert_same_output(requests, expected(GREEDY)[1:2])


@pytest.mark.parametrize(
    "prompt", [[], [1, -1], [1.5], [[1, 2]], [96], [2**40], "text", [1] * 97, [1] * 300], ids=len
)
def test_a_bad_prompt_is_refused_before_any_is_queued(prompt):
    engine = make_engine(tiny_model())
    with pytest.raises(kvjax.KVJaxError):
        engine.generate([[1, 2], prompt])
    assert not engine.busy


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 0},
        {"max_new_tokens": 1.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.1},
        {"top_k": 0},
        {"top_k": 0.5},
        {"prompt_logprobs": 5},
        {"n": 0},
        {"seed": -1},
        {"stop_ids": 2},
        {"stop_ids": ["</s>"]},
    ],
)
def test_bad_sampling_is_refused(options):
    with pytest.raises(kvjax.InvalidArgumentError, match=next(iter(options))):
        Sampling(**options)


def test_parts_that_do_not_belong_together_are_refused():
    engine, deeper = make_engine(tiny_model()), random_model(CONFIG | {"num_hidden_layers": 3})
    with pytest.raises(kvjax.InvalidArgumentError, match="one plan"):
        Engine(deeper, engine.cache, engine.manager)
    with pytest.raises(kvjax.InvalidArgumentError, match="one plan"):
        Engine(tiny_model(), engine.cache, make_engine(tiny_model(), page_size=8).manager)
    with pytest.raises(kvjax.InvalidArgumentError, match="of the old one"):
        engine.update_weights(deeper, "v2")
    with pytest.raises(kvjax.InvalidArgumentError, match="version"):
        engine.update_weights(tiny_model(seed=1), 2.5)
    assert_same_output(engine.generate(PROMPTS[:1], GREEDY), expected(GREEDY)[:1])


def test_the_engine_uses_the_public_api_alone():
    used = set()
    for path in Path(runner.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("kvjax"):
                assert node.module.startswith("kvjax.engine"), path
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "kvjax":
                used.add(node.attr)
    assert {"attend", "CacheManager"} <= used <= set(kvjax.__all__)
