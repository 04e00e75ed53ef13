"""The bridge among threads, copies and gradients, and what it leaves when it is done or dropped."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

from kvjax import ConcurrentUseError, UnsupportedError
from tests.support.torch_models import generate, make_bridge, padded, tiny_model, tokens

PROMPT = tokens(23, seed=1)


def assert_right(model, prompt, cache, **options):
    logits = generate(model, [prompt], cache, **options)[1]
    torch.testing.assert_close(logits, generate(model, [prompt])[1], atol=1e-3, rtol=0)


def test_threads_share_one_bridge_beside_plain_calls():
    model = tiny_model("DeepseekV3")
    prompts = [PROMPT + tokens(3, seed) for seed in range(8)]
    with make_bridge(model) as bridge, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda prompt: assert_right(model, prompt, bridge.new_cache()), prompts))
        assert bridge.manager.stats().hit_tokens == 7 * 20
        bridge.manager.audit()


@torch.no_grad()
def test_a_call_from_inside_a_call_may_be_plain_but_not_bridged():
    model, ids = tiny_model("Llama"), padded([PROMPT])["input_ids"]
    expected, inner = model(ids).logits, []

    def call_again(*_):
        handle.remove()
        inner.append(model(ids).logits)
        with pytest.raises(ConcurrentUseError, match="inside another"):
            model(ids, **{bridge.keyword: bridge.new_cache()})

    with make_bridge(model) as bridge:
        handle = model.model.layers[1].register_forward_pre_hook(call_again)
        outer = model(ids, **{bridge.keyword: bridge.new_cache()}).logits
    torch.testing.assert_close([outer, *inner], [expected, expected])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_model_is_free_of_the_bridge(duplicate):
    model = copy.deepcopy(tiny_model("DeepseekV3"))
    with make_bridge(model) as bridge:
        other = duplicate(model)
        assert b"kvjax" not in pickle.dumps(other)
        other.lm_head.weight.data.neg_()
        logits = [generate(m, [PROMPT], max_new_tokens=1)[1] for m in (model, other)]
        torch.testing.assert_close(logits[0], -logits[1])
        with make_bridge(other) as second:
            for expected in ([0], [20]):
                assert_right(other, PROMPT, cache := second.new_cache())
                assert cache.num_cached == expected
        assert_right(model, PROMPT, bridge.new_cache())


@pytest.mark.parametrize("name", ["Gemma3Text", "Qwen3Next"])
def test_copies_of_a_cache_go_on_apart(name):
    model = tiny_model(name)
    with make_bridge(model) as bridge:
        generate(model, [PROMPT], cache := bridge.new_cache(), max_new_tokens=1)
        for seed in (2, 3):
            assert_right(model, PROMPT + tokens(5, seed), copy.deepcopy(cache))
        assert_right(model, PROMPT + tokens(5, seed=4), cache)
        assert bridge.manager.stats().num_running == 1


def test_two_bridges_on_one_model_close_in_any_order():
    model = tiny_model("Llama")
    first, second = make_bridge(model), make_bridge(model)
    assert_right(model, PROMPT, first.new_cache())
    first.close()
    assert_right(model, PROMPT, second.new_cache())
    second.close()
    assert "forward" not in vars(model)


@torch.no_grad()
def test_a_compiled_model_takes_plain_and_bridged_calls():
    model, ids = tiny_model("Llama"), padded([PROMPT])["input_ids"]
    compiled = torch.compile(model, backend="eager")
    with make_bridge(compiled) as bridge:
        for expected in ([0], [20]):
            cache = bridge.new_cache()
            logits = compiled(ids, logits_to_keep=1, **{bridge.keyword: cache}).logits
            torch.testing.assert_close(logits, compiled(ids).logits[:, -1:])
            assert cache.num_cached == expected


def test_generate_with_use_cache_off_is_right():
    model = tiny_model("Llama")
    with make_bridge(model) as bridge:
        assert_right(model, PROMPT, bridge.new_cache(), use_cache=False)


def test_calls_that_want_gradients_or_dropout_are_refused():
    model, ids = copy.deepcopy(tiny_model("Llama")), padded([PROMPT])["input_ids"]
    with make_bridge(model) as bridge:
        given = {bridge.keyword: bridge.new_cache()}
        with pytest.raises(UnsupportedError, match="no_grad"):
            model(ids, **given)
        model.requires_grad_(False).enable_input_require_grads()
        with pytest.raises(UnsupportedError, match="no_grad"):
            model(ids, **given)
        model.disable_input_require_grads()
        assert bridge.manager.stats().num_running == 0
        torch.testing.assert_close(model(ids, **given).logits, model(ids).logits)
        model.model.layers[1].self_attn.train().attention_dropout = 0.5
        with pytest.raises(UnsupportedError, match=r"model\.eval"):
            generate(model, [PROMPT], bridge.new_cache())


@pytest.mark.parametrize(("name", "stored"), [("Llama", 308), ("Gemma3Text", 308), ("Bamba", 300)])
def test_a_finished_calls_pages_are_in_storage_while_its_cache_lives(name, stored, tmp_path):
    model, prompt = tiny_model(name), tokens(301, seed=2)
    options = {"storage": tmp_path, "weight_version": "0", "max_total_tokens": 2048}
    with make_bridge(model, context_len=320, **options) as writer:
        held = writer.new_cache()
        ids = generate(model, [prompt], held, max_new_tokens=10, suppress_tokens=[0])[0]
        with make_bridge(model, context_len=320, **options) as reader:
            assert_right(model, ids[0].tolist(), cache := reader.new_cache())
            assert (held.num_cached, cache.num_cached) == ([0], [stored])


@pytest.mark.parametrize("has_tiers", [False, True])
def test_a_dropped_bridge_frees_its_pool_with_its_last_cache(has_tiers, tmp_path):
    model = tiny_model("DeepseekV3")
    before = [set(vars(module)) for module in model.modules()]
    bridge = make_bridge(model, **{"storage": tmp_path, "weight_version": "0"} if has_tiers else {})
    cache, pool = bridge.new_cache(), weakref.ref(bridge.views)
    del bridge
    assert_right(model, PROMPT, cache)
    del cache
    if has_tiers:
        gc.collect()
    assert pool() is None
    assert [set(vars(module)) for module in model.modules()] == before


def test_a_dropped_cache_keeps_only_the_columns_that_the_pool_lacks():
    model = tiny_model("Llama")
    with make_bridge(model) as bridge:
        generate(model, [PROMPT], cache := bridge.new_cache(), max_new_tokens=3)
        columns = cache.rows.working[0, ("k", "v")]
        del cache
        keys, values = columns.views(23, 25)
        assert keys.untyped_storage().nbytes() == keys.nbytes + values.nbytes


@pytest.mark.slow
def test_a_program_may_end_while_a_cache_is_in_use():
    program = """
from tests.support.torch_models import generate, make_bridge, tiny_model
model = tiny_model("Llama")
bridge = make_bridge(model)
generate(model, [[3, 4, 5]], cache := bridge.new_cache(), max_new_tokens=3)
"""
    command, root = [sys.executable, "-c", program], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr


def test_a_cache_goes_on_outside_inference_mode():
    model = tiny_model("Bamba")
    with make_bridge(model) as bridge:
        with torch.inference_mode():
            ids = generate(model, [PROMPT], cache := bridge.new_cache(), max_new_tokens=3)[0]
        assert_right(model, ids[0].tolist(), cache)


def test_a_model_that_holds_its_own_bridge_is_freed():
    model = copy.deepcopy(tiny_model("Llama"))
    model.bridge = make_bridge(model)
    assert_right(model, PROMPT, model.bridge.new_cache())
    pool = weakref.ref(model.bridge.views)
    del model
    gc.collect()
    assert pool() is None
