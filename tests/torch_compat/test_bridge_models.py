"""Models whose KV depends on how they are called: they share only what stays right."""

import copy

import pytest
import torch

pytest.importorskip("transformers")

import transformers

from kvjax import UnsupportedError
from tests.support.bridge_sweep import judge
from tests.support.causal_lms import tiny_causal_lm
from tests.support.torch_caches import DEVICE
from tests.support.torch_models import NEW_API, generate, make_bridge, padded, tiny_model, tokens

PROMPT = tokens(23, seed=1)


def reused(model, bridge, prompts, **options):
    logits = generate(model, prompts, cache := bridge.new_cache(), **options)[1]
    torch.testing.assert_close(logits, generate(model, prompts, **options)[1], atol=1e-4, rtol=0)
    return cache.num_cached


def llama(**fields):
    config = transformers.LlamaConfig(**tiny_model("Llama").config.to_diff_dict() | fields)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).to(DEVICE).eval()
    model.generation_config.eos_token_id = None
    return model


@pytest.mark.parametrize(
    ("model_type", "verdict"),
    [
        ("gpt_neo", "hits"),  # It applies its window to all the keys itself.
        ("roberta", "hits"),  # Without position_ids it counts from 1.
        ("kimi_linear", "hits"),  # One convolution stands for the plan's three.
        ("jamba", "right"),  # Several tokens at once do not go on from its state.
        ("moshi", "right"),  # Only its cache applies its window.
        ("recurrent_gemma", "refused"),  # It keeps its state in its modules.
    ],
)
def test_a_sample_of_the_sweep(model_type, verdict):
    assert judge(model_type)[0] == verdict


@pytest.mark.parametrize(
    ("model_type", "verdict"),
    [("qwen2_vl", "hits"), ("gemma3", "hits"), ("mllama", "hits"), ("paligemma", "right")],
)
def test_text_on_a_vision_language_class(model_type, verdict):
    if model_type == "mllama" and not NEW_API:
        verdict = "refused"
    assert judge(model_type, transformers.AutoModelForImageTextToText)[0] == verdict


def test_token_types_that_mark_text_are_taken_and_others_refused():
    model = tiny_causal_lm("qwen2_vl", transformers.AutoModelForImageTextToText).to(DEVICE)
    types = torch.zeros_like(padded([PROMPT])["input_ids"])
    with make_bridge(model) as bridge:
        hits = [reused(model, bridge, [PROMPT], mm_token_type_ids=types) for _ in range(2)]
        assert hits == [[0], [20]]
        with pytest.raises(UnsupportedError, match="mm_token_type_ids"):
            generate(model, [PROMPT], bridge.new_cache(), mm_token_type_ids=types + 1)


@torch.no_grad()
def test_learned_positions_and_token_types_are_those_of_the_call():
    model, inputs = tiny_causal_lm("gpt2").to(DEVICE), padded([PROMPT, PROMPT[:14]])
    with make_bridge(model) as bridge:
        reused(model, bridge, [PROMPT])
        # With no position_ids, GPT-2 counts padding as positions.
        given = {bridge.keyword: bridge.new_cache(), "logits_to_keep": 1}
        torch.testing.assert_close(model(**inputs, **given).logits, model(**inputs).logits[:, -1:])
        types = torch.zeros_like(inputs["input_ids"][:1])
        assert reused(model, bridge, [PROMPT], token_type_ids=types) == [0]


ROPES = {
    "longrope": {"short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]},
    "dynamic": {},
}


@pytest.mark.parametrize("kind", ROPES)
def test_rope_that_depends_on_the_length_shares_only_below_its_limit(kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **ROPES[kind]}
    if kind == "longrope":
        model = llama(rope_parameters=rope | {"original_max_position_embeddings": 26})
    else:
        model = llama(rope_parameters=rope, max_position_embeddings=26)
    long, short, one = PROMPT + tokens(9, seed=2), tokens(10, seed=3), {"max_new_tokens": 1}
    with make_bridge(model) as bridge:
        assert [reused(model, bridge, [PROMPT], **one) for _ in range(2)] == [[0], [20]]
        # The long row decides the short one's rope too.
        assert reused(model, bridge, [long, short], **one) == [0, 0]
        assert reused(model, bridge, [short], **one) == [0]
        ids = generate(model, [PROMPT, short], bridge.new_cache(), max_new_tokens=12)[0]
        assert reused(model, bridge, [ids[1, 13:].tolist()], **one) == [12]


def test_attention_that_looks_ahead_shares_nothing():
    model = llama(is_causal=False)
    with make_bridge(model, host_memory="1MiB") as bridge:
        assert [reused(model, bridge, [p]) for p in (PROMPT, PROMPT[:21])] == [[0], [0]]
    model = llama()
    with make_bridge(model) as bridge, torch.no_grad():
        reused(model, bridge, [PROMPT[:9]])
        inputs = {**padded([PROMPT]), "is_causal": False, "logits_to_keep": 1}
        logits = model(**inputs, **{bridge.keyword: bridge.new_cache()}).logits
        torch.testing.assert_close(logits, model(**inputs).logits)
        assert reused(model, bridge, [PROMPT]) == [8]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lost_state_is_found_even_where_it_hardly_moves_the_logits(dtype, caplog):
    config = transformers.MambaConfig(vocab_size=97, hidden_size=32, num_hidden_layers=2)
    model = transformers.MambaForCausalLM(config).to(DEVICE, dtype).eval()
    with make_bridge(model) as bridge:
        assert [reused(model, bridge, [PROMPT]) for _ in range(2)] == [[0], [0]]
        assert caplog.text.count("comes in parts") == 1
        generate(model, [PROMPT], cache := bridge.new_cache(), max_new_tokens=1)
        with pytest.raises(UnsupportedError, match="whole conversation"):
            generate(model, [PROMPT + PROMPT], cache)


@pytest.mark.parametrize("name", ["GptOss", "Qwen3Next"])
def test_rounding_in_bf16_is_not_taken_for_a_fault(name):
    model = copy.deepcopy(tiny_model(name)).bfloat16()
    with make_bridge(model) as bridge:
        for expected in (0, 20):
            generate(model, [PROMPT, PROMPT[1:9]], cache := bridge.new_cache(), max_new_tokens=1)
            assert cache.num_cached[0] == expected


def test_a_refused_model_is_left_as_it_was():
    model = tiny_causal_lm("recurrent_gemma").train()
    with pytest.raises(UnsupportedError, match="model stored none"):
        make_bridge(model)
    assert "forward" not in vars(model)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_a_text_encoder_decoder(model_type):
    model = tiny_causal_lm(model_type, transformers.AutoModelForSeq2SeqLM).to(DEVICE)
    model.generation_config.decoder_start_token_id = 1
    with make_bridge(model, max_encoder_len=32) as bridge:
        for _ in range(2):
            assert reused(model, bridge, [PROMPT, PROMPT[:9]]) == [0, 0]
