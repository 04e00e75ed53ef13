"""The transformers bridge beyond parity: other ways to call a model, and what it refuses."""

import copy
import pickle

import pytest
import torch

pytest.importorskip("transformers")

import kvjax
from kvjax import InvalidArgumentError, OutOfPagesError, SequenceError, UnsupportedError
from kvjax.engine import Engine, Sampling, load_model
from kvjax.torch_compat import Lease, TorchKVCache, TransformersBridge
from tests.support.torch_caches import DEVICE, small_plan
from tests.support.torch_models import (
    NEW_API,
    cache_keyword,
    generate,
    make_bridge,
    padded,
    tiny_model,
    tokens,
)

PROMPT = tokens(23, seed=1)

each_retention = pytest.mark.parametrize("name", ["Gemma3Text", "DeepseekV32", "Qwen3Next"])


@torch.no_grad()
def forward(model, cache, **inputs):
    return model(**inputs, use_cache=True, **{cache_keyword(model): cache}).logits


def assert_close(logits, expected):
    # Chunking alone moves some of Qwen3-Next's logits by 3e-4, in transformers' own cache too.
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_a_hit_is_not_computed_again():
    model, widths = tiny_model("Llama"), []
    with (
        make_bridge(model) as bridge,
        model.get_input_embeddings().register_forward_pre_hook(
            lambda _, args: widths.append(tuple(args[0].shape))
        ),
    ):
        for options in ({}, {}, {"num_beams": 3}):
            generate(model, [PROMPT], bridge.new_cache(), max_new_tokens=1, **options)
    assert widths == [(1, 23), (1, 3), (1, 2), (3, 1)]


@pytest.mark.parametrize("name", ["Llama", "Gemma3Text", "DeepseekV32"])
def test_a_cold_batch_is_one_pass_and_decoding_takes_no_steps(name):
    model, shapes, prompts = tiny_model(name), [], [PROMPT[:5], PROMPT, PROMPT[9:]]
    embedding = model.get_input_embeddings()
    with make_bridge(model) as bridge:
        with embedding.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape)):
            generate(model, [tokens(3, seed=2)], bridge.new_cache(), max_new_tokens=1)
            logits = generate(model, prompts, cache := bridge.new_cache(), max_new_tokens=3)[1]
        assert shapes[1:] == [(3, 23), (3, 1), (3, 1)]
        assert (bridge.manager.stats().num_steps, cache.get_seq_length()) == (2, 25)
    assert_close(logits, generate(model, prompts, max_new_tokens=3)[1])


@pytest.mark.parametrize("name", ["Llama", "Gemma3Text", "Bamba"])
def test_a_decode_call_that_fails_halfway_can_be_repeated(name, monkeypatch):
    model, ids = tiny_model(name), padded([PROMPT])["input_ids"]

    def fail(*_):
        raise KeyboardInterrupt

    with make_bridge(model) as bridge:
        logits = [forward(model, cache := bridge.new_cache(), input_ids=ids[:, :9])]
        for index, column in enumerate(ids[:, 9:].split(1, dim=1)):
            if index % 3 == 2:
                with monkeypatch.context() as patch:
                    patch.setattr(type(cache), "check_written", fail)
                    with pytest.raises(KeyboardInterrupt):
                        forward(model, cache, input_ids=column + 1)
            logits.append(forward(model, cache, input_ids=column))
        bridge.manager.audit()
    assert_close(torch.cat(logits, dim=1), forward(model, None, input_ids=ids))


def test_a_window_pool_too_small_for_all_waiting_columns_takes_them_in_parts():
    model, many = tiny_model("Gemma3Text"), {"max_new_tokens": 50, "suppress_tokens": [0]}
    sizes = {"max_total_tokens": 64, "max_running_requests": 1, "max_window_tokens": 20}
    with make_bridge(model, **sizes) as bridge:
        ids = generate(model, [PROMPT[:6]], bridge.new_cache(), **many)[0].tolist()
        logits = generate(model, ids, cache := bridge.new_cache(), max_new_tokens=1)[1]
        assert cache.num_cached == [52]
    assert_close(logits, generate(model, ids, max_new_tokens=1)[1])


@each_retention
def test_a_plain_call_gives_every_columns_logits_despite_a_hit(name):
    model, inputs = tiny_model(name), padded([PROMPT, PROMPT[:9]])
    real = inputs["attention_mask"].bool()
    with make_bridge(model) as bridge:
        generate(model, [PROMPT], bridge.new_cache(), max_new_tokens=1)
        logits = forward(model, cache := bridge.new_cache(), **inputs)
        assert cache.num_cached == [0, 0]
        after = padded([[*PROMPT, 5], [*PROMPT[:9], 6]])
        step = forward(model, cache, **{**after, "input_ids": after["input_ids"][:, -1:]})
    for row, length in enumerate((23, 9)):
        expected = forward(model, None, input_ids=after["input_ids"][row : row + 1, -length - 1 :])
        assert_close(torch.cat([logits[row, real[row]], step[row]]), expected[0])


@each_retention
def test_a_cache_goes_on_into_a_second_turn_and_can_be_cropped(name):
    model = tiny_model(name)
    with make_bridge(model, max_step_tokens=8) as bridge, torch.inference_mode():
        cache = bridge.new_cache()
        turn = generate(model, [PROMPT], cache)[0][0].tolist() + tokens(11, seed=2)
        assert_close(generate(model, [turn], cache)[1], generate(model, [turn])[1])
        cache.crop(14 - cache.get_seq_length())
        other = PROMPT[:14] + tokens(2, seed=3)
        assert_close(generate(model, [other], cache)[1], generate(model, [other])[1])
        bridge.manager.audit()


@each_retention
def test_assisted_decoding(name):
    if name == "Qwen3Next" and not NEW_API:
        pytest.skip("this transformers refuses assisted decoding for recurrent models")
    model, prompt = tiny_model(name), PROMPT[:6] * 3
    options = {"max_new_tokens": 12, "prompt_lookup_num_tokens": 4}
    with make_bridge(model) as bridge:
        ids = generate(model, [prompt], bridge.new_cache(), **options)[0]
        bridge.manager.audit()
    assert torch.equal(ids, generate(model, [prompt], max_new_tokens=12)[0])


def test_salts_adapters_and_new_weights_share_nothing():
    model = tiny_model("Llama")

    def reused(**identity):
        generate(model, [PROMPT], cache := bridge.new_cache(**identity), max_new_tokens=1)
        return cache.num_cached[0]

    with make_bridge(model) as bridge:
        assert [reused(), reused(salt="a"), reused(adapter="a"), reused(salt="a")] == [0, 0, 0, 20]
        bridge.manager.invalidate()
        assert reused() == 0


def test_a_new_bridge_finds_the_prefix_in_storage(tmp_path):
    model = tiny_model("Qwen3Next")
    for num_cached in (0, 20):
        with make_bridge(model, storage=tmp_path, weight_version="seed 0") as bridge:
            logits = generate(model, [PROMPT], cache := bridge.new_cache())[1]
            assert cache.num_cached == [num_cached]
        assert_close(logits, generate(model, [PROMPT])[1])


@pytest.mark.parametrize("name", ["Llama", "DeepseekV32"])
def test_a_bf16_model_over_an_fp8_pool_stays_close(name):
    model = copy.deepcopy(tiny_model(name)).bfloat16()
    expected = generate(model, [PROMPT[:5]], max_new_tokens=1)[1]
    with make_bridge(model, kv_dtype="fp8_e4m3") as bridge:
        for _ in range(2):
            logits = generate(model, [PROMPT[:5]], bridge.new_cache(), max_new_tokens=1)[1]
    assert 0 < (logits - expected).norm() / expected.norm() < 0.2


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_call_that_fails_halfway_publishes_nothing_and_can_be_repeated(error):
    model, ids = tiny_model("Bamba"), padded([PROMPT])["input_ids"]

    def fail(*_):
        raise error

    with make_bridge(model) as bridge:
        cache, logits = bridge.new_cache(), []
        for chunk in ids.split(12, dim=1):
            with model.lm_head.register_forward_hook(fail), pytest.raises(error):
                forward(model, cache, input_ids=chunk.flip(1))
            forward(model, None, input_ids=chunk)
            logits.append(forward(model, cache, input_ids=chunk))
            bridge.manager.audit()
    assert_close(torch.cat(logits, dim=1), forward(model, None, input_ids=ids))


def test_a_full_pool_refuses_a_batch_and_keeps_none_of_it():
    model = tiny_model("Llama")
    with make_bridge(model, max_total_tokens=32) as bridge:
        with pytest.raises(OutOfPagesError):
            generate(model, [PROMPT, tokens(22, seed=2)], cache := bridge.new_cache())
        assert bridge.manager.stats().num_running == 0
        assert_close(generate(model, [PROMPT], cache)[1], generate(model, [PROMPT])[1])


def test_calls_whose_kv_the_token_ids_do_not_decide_are_refused(monkeypatch):
    model, inputs = tiny_model("Llama"), padded([PROMPT, PROMPT[:9]])
    ids, mask = inputs.values()
    refusals = {
        "padding_side='left'": {"input_ids": ids, "attention_mask": mask.flip(1)},
        "position_ids must count": {**inputs, "position_ids": mask.cumsum(1)},
        "nothing of inputs_embeds": {"inputs_embeds": model.get_input_embeddings()(ids)},
        "nothing of pixel_values": {**inputs, "pixel_values": torch.ones(1)},
    }
    with make_bridge(model) as bridge:
        cache = bridge.new_cache()
        for message, given in refusals.items():
            with pytest.raises(UnsupportedError, match=message):
                forward(model, cache, **given)
        forward(model, cache, **inputs)
        with pytest.raises(InvalidArgumentError, match=r"needs a new_cache\(\)"):
            forward(model, cache, **inputs)
        with pytest.raises(InvalidArgumentError, match="holds 2 rows"):
            forward(model, cache, input_ids=ids[:1])
        with monkeypatch.context() as patch:
            patch.setattr(model, "training", True)
            with pytest.raises(UnsupportedError, match=r"model\.eval"):
                forward(model, bridge.new_cache(), **inputs)
        with pytest.raises(UnsupportedError, match="cannot be pickled"):
            pickle.dumps(cache)
        with pytest.raises(SequenceError, match="only inside a call of the model"):
            forward(tiny_model("Qwen3"), bridge.new_cache(), **inputs)


def test_closing_leaves_the_model_as_it_was():
    model = tiny_model("DeepseekV3")
    before = [set(vars(module)) for module in model.modules()]
    with make_bridge(model) as bridge:
        generate(model, [PROMPT], cache := bridge.new_cache())
    assert (bridge.manager.stats().num_running, cache.get_seq_length()) == (0, 0)
    assert not model._forward_hooks | model._forward_pre_hooks
    assert [set(vars(module)) for module in model.modules()] == before
    with pytest.raises(SequenceError, match="closed"):
        bridge.new_cache()
    plan = small_plan()
    with pytest.raises(InvalidArgumentError, match="The plan is for"):
        TransformersBridge(model, TorchKVCache.create(plan), kvjax.CacheManager(plan))


def test_torch_and_the_jax_engine_decode_each_others_prefill(tmp_path):
    model = tiny_model("Llama")
    model.save_pretrained(tmp_path)
    jax_model = load_model(tmp_path, dtype="float32")
    plan = small_plan(jax_model.config.spec, max_running_requests=1)
    engine = Engine(jax_model, kvjax.KVCache.create(plan), kvjax.CacheManager(plan))

    def in_torch(prompt, count):
        with (
            Lease(engine.cache) as lease,
            TransformersBridge(model, lease.views, engine.manager) as bridge,
        ):
            assert lease.views.device == DEVICE
            ids = generate(model, [prompt], cache := bridge.new_cache(), max_new_tokens=count)[0]
        engine.cache = lease.cache
        return ids[0, len(prompt) :].tolist(), cache.num_cached[0]

    def in_jax(prompt, count):
        [request] = engine.generate([prompt], Sampling(max_new_tokens=count))
        return list(request.token_ids), request.cached_tokens

    for seed, (prefill, decode) in enumerate([(in_torch, in_jax), (in_jax, in_torch)]):
        prompt = tokens(13, seed)
        prefill(prompt, 1)
        assert decode(prompt, 6) == (generate(model, [prompt])[0][0, 13:].tolist(), 12)
    engine.manager.audit()
