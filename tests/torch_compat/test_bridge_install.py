"""After `install()`, `generate` and pipelines reuse prefixes, and never fail because of it."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("transformers")

import tokenizers
import transformers

from kvjax import SequenceError
from tests.support.torch_caches import DEVICE, random
from tests.support.torch_models import VOCAB, generate, make_bridge, padded, tiny_model, tokens

PROMPT = tokens(23, seed=1)


def hit_tokens(bridge):
    return bridge.manager.stats().hit_tokens


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}])
def test_generate_reuses_prefixes_until_the_bridge_is_closed(options):
    model = tiny_model("Gemma3Text")
    before, expected = set(vars(model)), generate(model, [PROMPT], **options)
    with make_bridge(model).install() as bridge:
        for _ in range(2):
            torch.testing.assert_close(
                generate(model, [PROMPT], **options), expected, atol=1e-4, rtol=0
            )
        assert hit_tokens(bridge) == 20
        assert bridge.manager.stats().num_running == 0
    assert set(vars(model)) == before
    with pytest.raises(SequenceError, match="closed"):
        bridge.install()


def test_each_item_of_a_pipeline_gets_its_own_cache():
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w1")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="w0", padding_side="left"
    )
    model = copy.deepcopy(tiny_model("Llama"))
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=DEVICE)
    texts = [tokenizer.decode(PROMPT + tokens(count, seed=count)) for count in (2, 5, 3)]
    options = {"max_new_tokens": 4, "do_sample": False}
    expected = pipe(texts, **options)
    with make_bridge(model).install() as bridge:
        assert pipe(texts, **options) == expected
        assert hit_tokens(bridge) == 2 * 20
        assert pipe(texts, batch_size=2, **options) == expected


def test_threads_that_outnumber_the_rows_all_finish():
    model, prompts = tiny_model("Bamba"), [PROMPT + tokens(3, seed) for seed in range(6)]
    expected = [generate(model, [prompt]) for prompt in prompts]
    with make_bridge(model, max_running_requests=2).install() as bridge:
        generate(model, [PROMPT])
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda prompt: generate(model, [prompt]), prompts))
        assert hit_tokens(bridge) >= 20
    torch.testing.assert_close(results, expected, atol=1e-3, rtol=0)


def test_calls_that_the_bridge_cannot_take_run_on_transformers_cache(caplog):
    model, inputs = tiny_model("Llama"), padded([PROMPT, PROMPT[:9]])
    ids, mask = inputs.values()
    calls = {
        "padding_side='left'": {"input_ids": ids.flip(1), "attention_mask": mask.flip(1)},
        "nothing of inputs_embeds": {"inputs_embeds": model.get_input_embeddings()(ids).detach()},
        "context_len=64": {**inputs, "max_new_tokens": 45},
        "max_running_requests=6": {**inputs, "num_beams": 4},
        "the pool's 128 tokens": {**inputs, "num_beams": 3},
        "": {**inputs, "cache_implementation": "static", "disable_compile": True},
    }
    calls = {why: {"max_new_tokens": 3, **given} for why, given in calls.items()}
    expected = {why: model.generate(**given) for why, given in calls.items()}
    with make_bridge(model, max_total_tokens=128).install() as bridge:
        for why, given in calls.items():
            assert torch.equal(model.generate(**given), expected[why])
            assert why in caplog.text
        assert bridge.manager.stats().num_requests == 0


def test_whisper():
    model, audio = tiny_model("Whisper"), random(2, 8, 20)
    expected = model.generate(audio, max_new_tokens=8)
    with make_bridge(model).install() as bridge:
        assert torch.equal(model.generate(audio, max_new_tokens=8), expected)
        assert bridge.manager.stats().num_requests == 2


def test_the_model_keeps_the_last_installed_bridge_and_its_copies_keep_none():
    model = copy.deepcopy(tiny_model("Llama"))
    first = weakref.ref(make_bridge(model).install().views)
    manager = make_bridge(model).install(salt="tenant").manager
    gc.collect()
    for each in (model, copy.deepcopy(model), model):
        generate(each, [PROMPT])
    assert (first(), manager.stats().num_requests, manager.stats().hit_tokens) == (None, 2, 20)
