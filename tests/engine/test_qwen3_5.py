"""Tiny Qwen 3.5 through the engine, against transformers."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import kvjax
from kvjax.cli import main
from kvjax.engine import Engine, Sampling, Tokenizer, load_model, random_model, weight_version
from kvjax.engine.config import ModelConfig
from tests.support.hf_models import (
    assert_matches,
    reference_logprobs,
    save_reference,
    torch,
    transformers,
)
from tests.support.tiny_models import (
    CONFIG,
    make_engine,
    make_prompts,
    run_audited,
    save_checkpoint,
)

TEXT = CONFIG | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "full_attention_interval": 3,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_conv_kernel_dim": 4,
}
ROOMY = {"max_total_tokens": 256, "max_running_requests": 2, "checkpoints_in_step": True}
APART = ROOMY | {"max_mamba_cache_size": 24, "checkpoints_in_step": False}
PROMPTS, GREEDY = make_prompts([3, 22, 9], shared=18), Sampling(max_new_tokens=14)
EAGER = {"prefetch_policy": "wait_complete", "prefetch_threshold": 1, "load_threshold": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("qwen3_5")


@pytest.fixture(scope="module")
def reference(folder):
    model = save_reference(folder, "qwen3_5_text", **TEXT)
    with torch.no_grad():  # At its usual rates of decay, a wrong state is forgotten at once.
        for layer in model.model.layers[:2]:
            layer.linear_attn.A_log.copy_(torch.tensor([-5.0, -3.0, -1.0, 1.0]))
    model.save_pretrained(folder, max_shard_size="40KB")
    return model


@pytest.fixture(scope="module")
def model(folder, reference):
    return load_model(folder, dtype="float32")


def cached(requests):
    return [request.cached_tokens for request in requests]


@pytest.mark.parametrize("options", [ROOMY, APART], ids=["shared", "apart"])
def test_cold_and_after_a_hit(model, reference, options):
    engine = make_engine(model, **options)
    assert engine.plan.shares_arena == (options is ROOMY)
    assert [len(block.layers) for block in model.blocks] == [2, 1]
    assert_matches(reference, first := run_audited(engine, PROMPTS, GREEDY))
    assert_matches(reference, again := run_audited(engine, PROMPTS, GREEDY))
    assert (cached(first), cached(again)) == ([0, 16, 16], [20, 36, 24])

    pool = engine.plan.routes[0]["state"].pool
    for which in range(len(engine.cache.pools[pool].buffers)):  # Either part of the state matters.
        good = [buffer.copy() for buffer in engine.cache.pools[pool].buffers]
        bad = [-buffer if i == which else buffer for i, buffer in enumerate(good)]
        engine.cache = engine.cache.with_buffers(pool, bad)
        with pytest.raises(AssertionError):
            assert_matches(reference, engine.generate(PROMPTS[:1], GREEDY))
        engine.reset()
        assert_matches(reference, engine.generate(PROMPTS[:1], GREEDY))


def test_a_waiting_prompt_gets_a_checkpoint_where_it_will_branch(model, reference):
    engine = make_engine(model, **ROOMY)
    requests = run_audited(engine, make_prompts([19, 17], shared=25), GREEDY)
    assert cached(requests) == [0, 24]
    assert_matches(reference, requests)


def test_forks_sample_from_the_references_distribution(model, reference):
    engine = make_engine(model, **ROOMY)
    sampling = dataclasses.replace(GREEDY, n=2, temperature=1.0, seed=3)
    requests = [r for prompt in PROMPTS[:2] for r in run_audited(engine, [prompt], sampling)]
    assert engine.stats.forks == 2
    assert len({tuple(request.token_ids) for request in requests}) == 4
    for request in requests:
        expected = reference_logprobs(reference, request)[np.arange(14), request.token_ids]
        np.testing.assert_allclose(request.logprobs, expected, atol=2e-4)


def test_drafts_that_are_accepted_and_rejected(model, reference, monkeypatch):
    answers = make_engine(model, **ROOMY).generate(PROMPTS, GREEDY)
    texts = [[*request.prompt_ids.tolist(), *request.token_ids] for request in answers]

    def propose(ids, count):
        """The true continuation, with a mistake in every fifth position."""
        (text,) = [text for text in texts if text[: len(ids)] == ids.tolist()]
        return [(text[i] + (i % 5 == 0)) % 96 for i in range(len(ids), len(ids) + count)]

    monkeypatch.setattr("kvjax.engine.ngram.propose", propose)
    engine = make_engine(model, **ROOMY, num_draft_tokens=3)
    for _ in range(2):
        assert_matches(reference, run_audited(engine, PROMPTS, GREEDY))
    assert 30 < engine.stats.accepted_tokens < engine.stats.drafted_tokens


@pytest.mark.slow
def test_retracted_requests_resume(model, reference):
    engine = make_engine(model, **APART | {"max_total_tokens": 64})
    assert_matches(reference, run_audited(engine, make_prompts([21, 23]), GREEDY))
    assert engine.stats.retractions


def with_tiers(model, **options):
    plain = make_engine(model, **ROOMY | {"max_total_tokens": 64})
    manager = kvjax.CacheManager(plain.plan, weight_version=weight_version(model))
    tiers = kvjax.Tiers(manager, plain.cache, **EAGER, **options)
    return Engine(model, plain.cache, manager, tiers=tiers)


@pytest.mark.slow
def test_from_the_host_tier(model, reference):
    prompts, engine = make_prompts([41] * 3), with_tiers(model, host_ratio=8)
    with engine.tiers:
        # The device has room for one of these, so each pushes out the last.
        requests = [run_audited(engine, [prompt], GREEDY)[0] for prompt in prompts * 2]
    assert cached(requests) == [0] * 3 + [40] * 3
    assert_matches(reference, requests)


def test_from_another_engines_storage(model, reference, tmp_path):
    for num_cached in (0, 36):
        engine = with_tiers(model, storage=tmp_path)
        with engine.tiers:
            requests = run_audited(engine, PROMPTS[1:2], GREEDY)
            engine.cache = engine.tiers.flush(engine.cache)
        assert cached(requests) == [num_cached]
        assert_matches(reference, requests)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs 2 devices")
def test_tensor_parallel_and_unrolled(folder, reference):
    mesh = jax.make_mesh((2,), ("tp",), (AxisType.Auto,))
    model = load_model(folder, dtype="float32", mesh=mesh, scan=False)
    engine = make_engine(model, mesh=mesh, tp=2, **ROOMY)
    assert_matches(reference, run_audited(engine, PROMPTS, GREEDY))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
def test_more_devices_than_key_heads_are_refused():
    with pytest.raises(kvjax.UnsupportedError, match="tp=4 must divide linear_num_key_heads=2"):
        random_model(TEXT, mesh=jax.make_mesh((4,), ("tp",), (AxisType.Auto,)))


@pytest.mark.slow
def test_the_text_model_of_a_checkpoint_with_a_vision_tower(reference, tmp_path):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=reference.config.to_dict(), vision_config=vision, tie_word_embeddings=True
    )
    whole = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(reference.model.state_dict())
    whole.save_pretrained(tmp_path)
    model = load_model(tmp_path, dtype="float32")
    assert model.head is None
    assert_matches(whole, make_engine(model, **ROOMY).generate(PROMPTS[:1], GREEDY))


@pytest.mark.slow
def test_bfloat16_stays_close(folder, reference):
    engine = make_engine(load_model(folder, dtype="bfloat16"), **ROOMY)
    (request,) = engine.generate(PROMPTS[:1], GREEDY)
    expected = reference_logprobs(reference, request)[np.arange(14), request.token_ids]
    assert np.abs(request.logprobs - expected).mean() < 0.1


@pytest.mark.slow
def test_the_command_line(tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps(TEXT | {"vocab_size": 256}))
    prompts = [f"--prompt=The same long beginning, and then {word}" for word in ("one", "two")]
    main(["generate", f"--model={path}", "--random-weights", "--json", "--samples=2", *prompts])
    result = json.loads(capsys.readouterr().out)
    assert [len(output["token_ids"]) for output in result["outputs"]] == [64] * 4
    assert result["outputs"][2]["cached_tokens"] == 32
    assert {"causal_conv", "gated_delta"} <= result["backends"].keys()


def test_the_text_configs_end_token_stops_an_answer(tmp_path):
    config = {"model_type": "qwen3_5", "text_config": TEXT | {"eos_token_id": 9}}
    (save_checkpoint(tmp_path) / "config.json").write_text(json.dumps(config))
    assert Tokenizer(tmp_path).stop_ids == {2, 9}


def test_a_published_config(shared_data):
    fields = json.loads(shared_data("configs/Qwen--Qwen3.5-27B.json").read_text())
    config = ModelConfig.from_hf(fields, "bfloat16")
    assert dataclasses.astuple(config.delta) == (16, 48, 128, 128, 4)
    assert (len(config.spec.layers), len(config.rope.frequencies)) == (64, 32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_num_key_heads": 3}, "multiple of linear_num_key_heads"),
        ({"linear_conv_kernel_dim": 1}, "at least 2"),
        ({"full_attention_interval": 1}, "bears on the cache|a linear_attention layer"),
        ({"partial_rotary_factor": 0.2}, "even number"),
        ({"model_type": "qwen3_5_moe_text"}, "model types"),
        ({"model_type": "qwen3_5", "text_config": [1]}, "text_config must be"),
    ],
)
def test_configs_that_cannot_run_are_refused(changes, message):
    with pytest.raises(kvjax.KVJaxError, match=message):
        random_model(TEXT | changes)
