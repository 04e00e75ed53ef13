"""The sampler against a sort in float64, and the kinds of log-probability."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvjax
from kvjax.engine import Request, Sampling, random_model, runner, sampler
from tests.support.tiny_models import (
    CONFIG,
    assert_same_output,
    finish,
    make_engine,
    make_prompts,
    run_audited,
    tiny_model,
)

SCORED = Sampling(max_new_tokens=12, prompt_logprobs=True)


def offer_of(logits):
    return sampler.Offer.of(jnp.asarray(logits)[:, None], np.zeros((len(logits), 1), np.int32))


def sample(logits, samplings):
    requests = [Request(np.zeros(1), sampling, seed) for seed, sampling in enumerate(samplings)]
    zeros = np.zeros(len(logits), np.int32)
    return sampler.Sampler(requests, len(logits))(offer_of(logits), zeros)


def distribution(logits, sampling):
    logits = np.asarray(logits, np.float64)
    ranked = np.sort(logits)[::-1]
    shares = np.exp((logits - ranked[0]) / sampling.temperature)
    shares[logits < ranked[: sampling.top_k][-1]] = 0
    before = np.cumsum([0, *np.sort(shares)[:0:-1]]) / shares.sum()
    if sampling.top_p < 1:
        shares[logits < ranked[max((before < sampling.top_p).sum() - 1, 0)]] = 0
    return shares / shares.sum()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_each_row_keeps_what_a_sort_would(dtype):
    samplings = [
        Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
        for temperature in (0.01, 0.7, 30)
        for top_k in (None, 1, 7, 300, 1000, 2**31 - 1)
        for top_p in (0, 0.31, 0.953, 1)
    ]
    rng = np.random.default_rng(0)
    logits = rng.normal(rng.choice([-40, 0, 40], (len(samplings), 1)), 3, (len(samplings), 1000))
    logits[::5] = logits[::5].round()  # Ties, also between the two zeros.
    logits[:, :3] = -np.inf
    logits = logits.astype(dtype)
    expected = np.array([distribution(*pair) for pair in zip(logits, samplings, strict=True)])

    settings = sampler.pack_settings([Request(np.zeros(1), s, 0) for s in samplings], len(logits))
    offer = offer_of(logits)
    offer = offer._replace(floor=sampler.top_k_floor(offer, settings))
    kept = (logits >= sampler.top_p_floor(offer, settings)[:, 0]) & np.isfinite(logits)
    warm = [sampling.temperature > 0.01 for sampling in samplings]  # Else shares underflow.
    np.testing.assert_array_equal(np.asarray(kept)[warm], expected[warm] > 0)

    choice, rows = sample(logits, samplings), np.arange(len(logits))
    raw = np.array([distribution(row, Sampling(temperature=1)) for row in logits])
    _, logprobs, tempered, sampled = np.array(list(choice.read()))[..., 0].T
    for found, shares in [(sampled, expected), (logprobs, raw)]:
        np.testing.assert_allclose(found, np.log(shares[rows, choice.last]), atol=2e-5)
    unfiltered = [Sampling(temperature=sampling.temperature) for sampling in samplings]
    shares = np.array(list(map(distribution, logits, unfiltered)))[rows, choice.last]
    np.testing.assert_allclose(tempered, np.log(shares), atol=2e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.05, 0.5, 0.15, 0.3]),
        ({"temperature": 0.5}, np.array([25, 2500, 225, 900]) / 3650),
        ({"top_p": 0.7}, [0, 5 / 8, 0, 3 / 8]),
        ({"top_k": 3}, [0, 10 / 19, 3 / 19, 6 / 19]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_their_sampled_logprobs_say(options, expected):
    logits = np.tile(np.log(np.float32([0.05, 0.5, 0.15, 0.3])), (4000, 1))
    choice = sample(logits, [Sampling(**{"temperature": 1} | options)] * 4000)
    np.testing.assert_allclose(np.bincount(choice.last, minlength=4) / 4000, expected, atol=0.025)
    shares = np.exp([sampled[0] for *_, sampled in choice.read()])
    np.testing.assert_allclose(shares, np.array(expected)[choice.last], rtol=1e-5)


@pytest.mark.parametrize("size", [1, 2, 16, 37])
def test_every_token_comes_as_often_as_it_should_in_whole_and_partial_blocks(size):
    shares = np.random.default_rng(size).dirichlet(np.ones(size))
    logits = np.tile(np.log(shares).astype(np.float32), (20_000, 1))
    choice = sample(logits, [Sampling(temperature=1)] * len(logits))
    expected = shares * len(logits)
    errors = np.bincount(choice.last, minlength=size) - expected
    assert (abs(errors) < 4 * np.sqrt(expected) + 1).all()


def test_nothing_is_sorted():
    def program(logits):
        return sample(logits, [Sampling(temperature=1, top_k=5, top_p=0.5)])

    text = jax.jit(program).lower(np.zeros((1, 1000), np.float32)).as_text()
    assert "stablehlo.optimization_barrier" in text  # The search for a floor.
    assert not any(op in text for op in ("stablehlo.sort", "chlo.top_k", "TopK"))


def test_requests_of_all_kinds_share_a_batch():
    warm = Sampling(max_new_tokens=8, temperature=0.9, seed=1)
    changes = [{"temperature": 0, "top_k": 3}, {}, {"top_k": 3}, {"top_p": 0.4}]
    samplings = [dataclasses.replace(warm, **change) for change in changes]
    engine = make_engine(tiny_model())
    separate = [engine.generate([[1, 2, 3]], sampling)[0] for sampling in samplings]
    together = [engine.submit([1, 2, 3], sampling)[0] for sampling in samplings]
    finish(engine)
    assert_same_output(together, separate)
    assert together[0].sampled_logprobs == [0] * 8
    greedy, plain, top_k, _ = together
    assert greedy.tempered_logprobs == greedy.logprobs
    assert plain.sampled_logprobs == pytest.approx(plain.tempered_logprobs)
    assert plain.tempered_logprobs != pytest.approx(plain.logprobs)
    assert np.greater(top_k.sampled_logprobs, top_k.tempered_logprobs).all()
    assert len({tuple(request.token_ids) for request in together}) == 4


def test_the_loops_that_a_gpu_unrolls_give_the_same_output(monkeypatch):
    """Eight layers take two turns of four."""
    config, prompts = CONFIG | {"num_hidden_layers": 8}, make_prompts([5, 9])
    sampling = Sampling(max_new_tokens=6, temperature=0.9, top_k=40, top_p=0.8, seed=1)
    engines = [make_engine(random_model(config, dtype="float32", scan=s)) for s in (False, True)]
    expected = engines[0].generate(prompts, sampling)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    sampler.top_k_floor.clear_cache()
    sampler.top_p_floor.clear_cache()
    assert_same_output(engines[1].generate(prompts, sampling), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"overlap": False},
        pytest.param({"num_draft_tokens": 3}, marks=pytest.mark.slow),
        pytest.param({"max_step_tokens": 1}, marks=pytest.mark.slow),
    ],
    ids=["overlap", "plain", "drafts", "one token a step"],
)
def test_a_prompt_scores_as_it_did_when_it_was_generated(options):
    """The prompts are cached, chunked, forked and retracted, beside requests that score nothing."""
    engine = make_engine(tiny_model(), **options)
    sources = engine.generate([[5], [6], [7]], Sampling(max_new_tokens=29, temperature=1, seed=0))
    prompts = [[*source.prompt_ids, *source.token_ids] for source in sources]
    plain = engine.submit(prompts[0] * 2, Sampling(max_new_tokens=12))
    requests = run_audited(engine, [*prompts, [5]], dataclasses.replace(SCORED, n=2))
    expected = [source.logprobs for source in sources] + [[]]
    for index, request in enumerate(requests):
        np.testing.assert_allclose(request.prompt_logprobs, expected[index // 2], atol=2e-4)
    assert [request.cached_tokens for request in requests[::2]] == [0] * 4
    assert (plain[0].cached_tokens, plain[0].prompt_logprobs) == (28, None)
    assert engine.stats.retractions > 0 or "max_step_tokens" in options


def test_a_scored_prompt_is_run_once_and_can_be_reused():
    engine, prompts = make_engine(tiny_model()), make_prompts([30])
    engine.generate(prompts, Sampling(max_new_tokens=1, n=6, prompt_logprobs=True))
    assert engine.stats.computed_tokens < 2 * 29
    assert engine.generate(prompts, Sampling(max_new_tokens=1))[0].cached_tokens == 28


@pytest.mark.parametrize("num_steps", [1, 2, 3])
def test_the_other_samples_get_their_scores_if_the_first_is_cancelled(num_steps):
    engine, prompts = make_engine(tiny_model()), make_prompts([30])
    first, second = engine.submit(prompts[0], dataclasses.replace(SCORED, n=2))
    for _ in range(num_steps):
        engine.step()
    engine.cancel(first)
    finish(engine)
    assert_same_output([second], make_engine(tiny_model()).generate(prompts, SCORED))


def test_a_long_step_never_holds_all_its_logits():
    model, targets = tiny_model(), np.arange(4100, dtype=np.int32) % 96
    hidden = np.random.default_rng(0).normal(size=(4100, 32)).astype(np.float32)
    score = jax.jit(runner._score).lower(model, hidden, targets)
    assert "4100x96x" not in score.as_text()
    assert "256x96x" in score.as_text()
    expected = jax.nn.log_softmax(model.logits(hidden))[np.arange(4100), targets]
    np.testing.assert_allclose(score.compile()(model, hidden, targets), expected, atol=1e-5)


def test_scores_from_a_cache_that_is_out_of_step_are_not_kept():
    engine, prompts = make_engine(tiny_model()), make_prompts([60])
    requests = engine.submit(prompts[0], SCORED)
    engine.step()
    engine.cache = kvjax.KVCache.create(engine.plan)
    with pytest.raises(kvjax.OutOfStepError):
        finish(engine)
    finish(engine)
    assert_same_output(requests, make_engine(tiny_model()).generate(prompts, SCORED))
