"""The bridge follows a model that changes: its weights, settings, hooks and adapters."""

import contextlib
import copy
import dataclasses

import pytest
import torch

pytest.importorskip("transformers")

import kvjax
from kvjax import InvalidArgumentError, SequenceError, UnsupportedError
from kvjax.torch_compat import TorchKVCache, TorchPages, TransformersBridge
from kvjax.torch_compat.hf.fingerprint import Snapshot
from tests.support.torch_caches import DEVICE
from tests.support.torch_models import generate, make_bridge, padded, tiny_model, tokens

PROMPT = tokens(23, seed=1)


@pytest.fixture
def model():
    return copy.deepcopy(tiny_model("Llama"))


def reused(model, bridge, prompts=(PROMPT,), atol=1e-4, **options):
    """The tokens that each row reused, in a call that gave the logits of transformers' cache."""
    logits = generate(model, prompts, cache := bridge.new_cache(), **options)[1]
    torch.testing.assert_close(logits, generate(model, prompts, **options)[1], atol=atol, rtol=0)
    bridge.manager.audit()
    return cache.num_cached


def attention(model):
    return model.model.layers[0].self_attn


def optimizer_step(model):
    ids = padded([PROMPT])["input_ids"]
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1, fused=True).step()


def swap_two_embeddings(model):
    weight = model.get_input_embeddings().weight.data
    weight[PROMPT[1:3]] = weight[PROMPT[2:0:-1]]


CHANGES = {
    "optimizer step": optimizer_step,
    "load_state_dict": lambda m: m.load_state_dict({k: -v for k, v in m.state_dict().items()}),
    "one value through .data": lambda m: attention(m).v_proj.weight.data[3, 5].add_(1),
    "two rows swapped through .data": swap_two_embeddings,
    "a new module": lambda m: setattr(attention(m), "k_proj", copy.deepcopy(attention(m).v_proj)),
    "a buffer": lambda m: m.model.rotary_emb.inv_freq.mul_(2),
    "an attribute": lambda m: setattr(attention(m), "scaling", 1.0),
    "a plain tensor": lambda m: setattr(attention(m), "scaling", torch.tensor(1.0)),
    "the config": lambda m: setattr(m.config, "rms_norm_eps", 0.1),
    "attention's implementation": lambda m: m.set_attn_implementation("eager"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_starts_cold_and_then_hits_again(model, change):
    with make_bridge(model) as bridge:
        assert [reused(model, bridge), reused(model, bridge)] == [[0], [20]]
        CHANGES[change](model)
        assert [reused(model, bridge), reused(model, bridge)] == [[0], [20]]


@pytest.mark.parametrize("change", [name for name in CHANGES if "through .data" not in name])
def test_a_change_between_two_decoded_tokens_ends_the_sharing(model, change, caplog):
    ids = padded([PROMPT])["input_ids"]
    with make_bridge(model) as bridge:
        given = {bridge.keyword: bridge.new_cache()}
        for index, chunk in enumerate(ids.split([20, 1, 1, 1], dim=1)):
            if index == 3:
                assert not caplog.text
                CHANGES[change](model)
            with torch.no_grad():
                model(chunk, **given)
        assert "the model has changed" in caplog.text


def test_weights_that_were_made_in_inference_mode_are_followed_too():
    with torch.inference_mode():
        model = copy.deepcopy(tiny_model("Llama"))
        with make_bridge(model) as bridge:
            reused(model, bridge)
            attention(model).v_proj.weight[3, 5] += 1
            assert reused(model, bridge) == [0]


def test_another_dtype_shares_nothing_and_is_never_rounded(model):
    with make_bridge(model) as bridge:
        reused(model, bridge)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            assert reused(model, bridge, atol=0.2, max_new_tokens=1) == [0]
        assert reused(model, bridge) == [20]
        assert reused(model.bfloat16(), bridge, atol=0.2, max_new_tokens=1) == [0]
    with make_bridge(model) as bridge, pytest.raises(UnsupportedError, match="would round"):
        generate(model.float(), [PROMPT], bridge.new_cache())


def test_a_config_that_no_longer_fits_the_plan_is_refused():
    model = copy.deepcopy(tiny_model("Gemma3Text"))
    with make_bridge(model) as bridge:
        model.config.sliding_window = 12
        with pytest.raises(InvalidArgumentError, match="present config"):
            generate(model, [PROMPT], bridge.new_cache())


def test_kv_from_weights_that_changed_in_mid_generation_is_not_shared(model):
    weight = attention(model).v_proj.weight

    def change_after_two_tokens(ids, scores):
        if ids.shape[1] == len(PROMPT) + 2:
            weight.data.neg_()
        return scores

    def run(cache):
        options = {"max_new_tokens": 12, "logits_processor": [change_after_two_tokens]}
        result = generate(model, [PROMPT], cache, **options)
        weight.data.neg_()
        return result

    with make_bridge(model) as bridge:
        ids, logits = run(bridge.new_cache())
        torch.testing.assert_close(logits, run(None)[1], atol=1e-4, rtol=0)
        assert reused(model, bridge, ids.tolist()) == [24]


def test_storage_serves_only_the_weights_and_dtype_that_wrote_it(model, tmp_path):
    def in_a_new_bridge(model, **options):
        given = {"storage": tmp_path, "weight_version": "one name for all", "kv_dtype": "float32"}
        with make_bridge(model, **given) as bridge:
            return reused(model, bridge, max_new_tokens=1, **options)[0]

    other = copy.deepcopy(model)
    with make_bridge(other, storage=tmp_path, weight_version="one name for all") as bridge:
        optimizer_step(other)
        reused(other, bridge)
    assert [in_a_new_bridge(model), in_a_new_bridge(copy.deepcopy(model))] == [0, 20]
    optimizer_step(other)
    assert in_a_new_bridge(other) == 0
    assert in_a_new_bridge(model.bfloat16(), atol=0.2) == 0


def test_a_store_whose_keys_name_no_weights_opens_once_it_is_migrated(model, tmp_path):
    # Without a config digest, the keys are those that kvjax 0.1.0 gave the bridge's pages.
    spec = dataclasses.replace(kvjax.ModelSpec.from_hf(model.config), config_digest="")
    plan = kvjax.plan(spec, kv_dtype="float32", page_size=4, max_total_tokens=256)
    views = TorchKVCache.create(plan, device=DEVICE)
    manager = kvjax.CacheManager(plan, weight_version="v")
    with (
        kvjax.Tiers(manager, views, storage=tmp_path, device_pages=TorchPages(views)) as tiers,
        TransformersBridge(model, views, manager, tiers=tiers) as bridge,
    ):
        reused(model, bridge)
    with make_bridge(model, storage=tmp_path, weight_version="v") as bridge:
        assert reused(model, bridge, [PROMPT[:9]], max_new_tokens=1) == [0]
        bridge.tiers.migrate(bridge.views)
        assert reused(model, bridge) == [20]


def test_a_state_that_was_cropped_away_is_not_recomputed_by_other_weights():
    model = copy.deepcopy(tiny_model("Bamba"))
    with make_bridge(model) as bridge:
        generate(model, [PROMPT], cache := bridge.new_cache(), max_new_tokens=1)
        cache.crop(-9)
        optimizer_step(model)
        with pytest.raises(SequenceError, match="whole conversation"):
            generate(model, [PROMPT], cache)


def test_a_change_between_two_bridges_on_one_manager_is_noticed(model):
    spec = kvjax.ModelSpec.from_hf(model.config)
    plan = kvjax.plan(spec, kv_dtype="float32", page_size=4, max_total_tokens=256)
    views, manager = TorchKVCache.create(plan, device=DEVICE), kvjax.CacheManager(plan)

    def in_a_new_bridge():
        with TransformersBridge(model, views, manager) as bridge:
            return reused(model, bridge)[0]

    assert [in_a_new_bridge(), in_a_new_bridge()] == [0, 20]
    optimizer_step(model)
    assert [in_a_new_bridge(), in_a_new_bridge()] == [0, 20]


def steer_by_result(module, strength):
    return module.register_forward_hook(lambda _, args, out: out + strength[0])


def steer_in_place(module, strength):
    def hook(_, args, out):
        out.data += strength[0]

    return module.register_forward_hook(hook)


def steer_the_input(module, strength):
    return module.register_forward_pre_hook(lambda _, args: (args[0] + strength[0],))


def patch_one_token(module, strength):
    def hook(_, args, out):
        if out.shape[1] > 10:
            out[:, 10] = strength[0]

    return module.register_forward_hook(hook)


def steer_globally(module, strength):
    return torch.nn.modules.module.register_module_forward_hook(
        lambda which, args, out: out + strength[0] if which is module else None
    )


@contextlib.contextmanager
def replace_forward(module, strength):
    forward = module.forward
    module.forward = lambda x: forward(x) + strength[0]
    yield
    del module.forward


@pytest.mark.parametrize(
    "steer",
    [
        steer_by_result,
        steer_in_place,
        steer_the_input,
        patch_one_token,
        steer_globally,
        replace_forward,
    ],
)
def test_a_hook_that_acts_neither_uses_nor_leaves_shared_kv(model, steer):
    strength, other = [1.0], tokens(15, seed=2)
    with make_bridge(model) as bridge:
        reused(model, bridge)
        with steer(model.model.layers[0].mlp, strength):
            assert reused(model, bridge) == [0]
            strength[0] = -1.0
            assert reused(model, bridge, [PROMPT, other]) == [0, 0]
        assert reused(model, bridge, [PROMPT, other]) == [20, 0]


def test_a_hook_that_only_watches_keeps_hits_until_it_acts(model):
    strength = [0.0]

    def hook(_, args, out):
        return out + strength[0] if strength[0] else None

    with make_bridge(model) as bridge, model.model.layers[0].mlp.register_forward_hook(hook):
        assert [reused(model, bridge), reused(model, bridge)] == [[0], [20]]
        strength[0] = 1.0
        assert reused(model, bridge) == [0]


def test_a_hook_that_acts_on_decoded_tokens_alone_keeps_those_apart(model):
    def hook(_, args, out):
        return out + 1 if out.shape[1] == 1 else None

    with make_bridge(model) as bridge:
        with model.model.layers[0].mlp.register_forward_hook(hook):
            ids, logits = generate(model, [PROMPT], bridge.new_cache(), max_new_tokens=12)
            expected = generate(model, [PROMPT], max_new_tokens=12)[1]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        assert reused(model, bridge, ids.tolist()) == [20]


@pytest.fixture
def adapted(model):
    peft = pytest.importorskip("peft")
    targets = ["k_proj", "v_proj"]
    config = peft.LoraConfig("CAUSAL_LM", r=4, target_modules=targets, init_lora_weights=False)
    wrapper = peft.get_peft_model(model, config, "first")
    wrapper.add_adapter("second", copy.deepcopy(config))
    return wrapper.eval()


def test_each_adapter_has_its_own_prefixes(adapted):
    with make_bridge(adapted) as bridge:
        for expected in ([0], [20]):
            for name in ("first", "second"):
                adapted.set_adapter(name)
                assert reused(adapted, bridge) == expected
            with adapted.disable_adapter():
                assert reused(adapted, bridge) == expected
        attention(adapted.get_base_model()).v_proj.set_scale("second", 0.5)
        assert reused(adapted, bridge) == [0]
        adapted.merge_adapter()
        assert reused(adapted, bridge) == [0]


@pytest.mark.parametrize("num_beams", [1, 2])
def test_each_row_runs_under_its_own_adapter(adapted, num_beams):
    prompts = [PROMPT, PROMPT, PROMPT[:14]]
    with make_bridge(adapted) as bridge:

        def run(*names):
            options = {"adapter_names": list(names), "num_beams": num_beams}
            return reused(adapted, bridge, prompts, **options)[::num_beams]

        assert run("first", "__base__", "second") == [0, 0, 0]
        assert run("second", "first", "__base__") == [12, 20, 12]


@torch.no_grad()
def test_an_adapter_that_is_scaled_between_two_decoded_tokens_ends_the_sharing(adapted, caplog):
    with make_bridge(adapted) as bridge:
        given = {bridge.keyword: bridge.new_cache()}
        for chunk in padded([PROMPT])["input_ids"].split([21, 1, 1], dim=1):
            assert not caplog.text
            if given[bridge.keyword].get_seq_length() == 22:
                attention(adapted.get_base_model()).v_proj.set_scale("first", 0.5)
            adapted(input_ids=chunk, **given)
        assert "the model has changed" in caplog.text


def test_prompt_tuning_is_refused_at_create(model):
    peft = pytest.importorskip("peft")
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(UnsupportedError, match="prefix tuning"):
        make_bridge(peft.get_peft_model(model, config))


def test_the_digest_that_names_stored_pages_stays_the_same():
    module, values = torch.nn.Module(), torch.arange(15000.0, device=DEVICE)
    weights = {"plain": values, "turned": values.view(300, 50).T, "gaps": values[::2]}
    weights |= {"odd": values.half()[1:], "small": values[:5], "empty": values[:0]}
    for name, weight in (weights | {"meta": values.to("meta")}).items():
        module.register_buffer(name, weight)
    assert Snapshot(module).digest() == "02729793700212381a7144d7dc2b289a"


def test_a_layer_whose_heads_change_under_a_cache_is_refused(model):
    ids = padded([PROMPT])["input_ids"]
    with make_bridge(model) as bridge, torch.no_grad():
        model(ids, **{bridge.keyword: (cache := bridge.new_cache())})
        update = cache.layers[0].update
        cache.layers[0].update = lambda k, v, *_, **__: update(k[:, :1], v[:, :1])
        with pytest.raises(UnsupportedError, match="does not go with its earlier columns"):
            model(ids[:, :1], **{bridge.keyword: cache})
