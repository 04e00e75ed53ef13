"""What a spec says of masks, rope and scales, beside what transformers' own models compute."""

import dataclasses
from pathlib import Path

import pytest

from kvjax.errors import ConfigError, InvalidArgumentError
from kvjax.planning import MHA, LayerSpec, ModelSpec, plan
from kvjax.planning.hf.config import Config
from kvjax.planning.hf.windows import never_slides

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 64,
    "pad_token_id": 0,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 16,
}
YARN = {"rope_type": "yarn", "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.707}
LONG = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
LATENT = (
    "axk1 axk2 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite glm_moe_dsa hy_v4 "
    "kimi_linear longcat_flash minicpm3 mistral4 mistral_large4_text youtu"
)
ORIGINAL = {"original_max_position_embeddings": 8}


def config_of(family, **fields):
    return transformers.AutoConfig.for_model(family, **fields)


@pytest.mark.parametrize("rope", [None, YARN, YARN | {"mscale_all_dim": 0}])
@pytest.mark.parametrize("family", LATENT.split())
def test_latent_attention_has_the_models_scale(family, rope):
    config = config_of(family)
    if rope:
        config.rope_parameters = {"rope_theta": 1e4, **ORIGINAL, **rope}
    scales = {layer.softmax_scale for layer in ModelSpec.from_hf(config).layers if layer.attention}
    for name in ("n_routed_experts", "num_experts", "num_local_experts"):
        if hasattr(config, name):
            setattr(config, name, 16)
    with torch.device("meta"):
        modules = transformers.AutoModel.from_config(config).modules()
    expected = {module.scaling for module in modules if hasattr(module, "kv_lora_rank")}
    assert sorted(scales) == pytest.approx(sorted(expected))


@pytest.mark.parametrize(
    ("family", "fields", "length"),
    [
        ("llama", {}, None),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}, None),
        ("llama", {"rope_scaling": YARN | ORIGINAL}, None),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 16),
        ("llama", {"rope_scaling": {"type": "longrope", "factor": 2.0, **LONG, **ORIGINAL}}, 8),
        ("phi3", {"rope_scaling": {"type": "yarn", **LONG}, **ORIGINAL}, 8),
        (
            "hunyuan_v1_dense",
            {"head_dim": 8, "rope_scaling": {"type": "dynamic", "alpha": 9.0, "factor": 1.0}},
            None,
        ),
        (
            "gemma3_text",
            {
                "sliding_window_pattern": 2,
                "rope_parameters": {
                    "full_attention": {"rope_type": "dynamic", "factor": 2.0},
                    "sliding_attention": {"rope_type": "default"},
                },
            },
            16,
        ),
    ],
)
def test_the_length_at_which_earlier_keys_change(family, fields, length):
    assert ModelSpec.from_hf({"model_type": family, **SIZES, **fields}).fixed_rope_len == length
    config = config_of(family, **SIZES, **fields, initializer_range=0.3)
    assert ModelSpec.from_hf(config).fixed_rope_len == length
    model, ids = transformers.AutoModel.from_config(config).eval(), torch.arange(1, 25)[None]
    with torch.no_grad():
        starts = {n: model(ids[:, :n]).last_hidden_state[0, :4] for n in (4, 8, 9, 16, 17, 24)}
    same = [n for n, start in starts.items() if torch.allclose(start, starts[4], atol=1e-4)]
    assert max(same) == (length or 24)


@pytest.mark.parametrize(
    ("family", "fields", "causal"),
    [
        ("gemma", {}, True),
        ("gemma", {"use_bidirectional_attention": True}, False),
        ("llama", {"is_causal": False}, False),
        ("xlm", {}, False),
        ("xlm", {"causal": True}, True),
        ("mpt", {"attn_config": {"prefix_lm": True}}, False),
        ("paligemma", {}, False),
        ("molmo2", {}, False),
        ("cpmant", {"head_dim": 128, "dim_head": 0}, False),
        ("gemma3", {}, True),
    ],
)
def test_models_whose_prompt_attends_both_ways(family, fields, causal):
    assert ModelSpec.from_hf(config_of(family, **fields)).causal == causal


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gemma3", {}),
        ("gemma4", {"use_bidirectional_attention": "vision"}),
        ("gemma4", {}),
        ("gemma4_unified", {}),
    ],
)
def test_the_layers_in_which_an_image_attends_both_ways(family, fields):
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    small = {"vocab_size_per_layer_input": 64} if family == "gemma4" else {}
    towers = {"vision_config": SIZES} if family == "gemma3" else {}
    config = config_of(family, text_config=SIZES | kinds | small | fields, **towers)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    types = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
    image = {types: torch.tensor([[0, 1, 1, 1, 0]])}
    with torch.no_grad():
        weights = model(torch.arange(1, 6)[None], **image, output_attentions=True).attentions
    looks_ahead = [bool(layer[0, 0, 1, 3] > 0) for layer in weights]
    assert [layer.bidirectional_images for layer in ModelSpec.from_hf(config).layers] == looks_ahead


def test_a_plan_shares_only_what_target_and_draft_both_allow():
    spec = ModelSpec((LayerSpec(MHA(1, 8, 8)),), 64, fixed_rope_len=32)
    draft = dataclasses.replace(spec, causal=False, fixed_rope_len=16)
    alone, both = plan(spec, max_total_tokens=64), plan(spec, max_total_tokens=64, draft=draft)
    assert (alone.causal, alone.fixed_rope_len, len(alone.layers)) == (True, 32, 1)
    assert (both.causal, both.fixed_rope_len, len(both.layers)) == (False, 16, 2)


@pytest.mark.parametrize("scale", [0, -1.0, float("nan"), float("inf"), "0.1"])
def test_a_scale_must_be_a_positive_number(scale):
    with pytest.raises(InvalidArgumentError, match="softmax_scale"):
        LayerSpec(MHA(1, 8, 8), softmax_scale=scale)


def reach(model):
    """How many tokens the last of twelve attends to, in each layer."""
    with torch.no_grad():
        output = model.eval()(torch.arange(1, 13)[None], use_cache=False, output_attentions=True)
    return [int((layer[0, 0, -1] > 0).sum()) for layer in output.attentions if layer.ndim == 4]


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        *((family, {}) for family in ("llama", "gemma", "granite", "olmo2", "phi", "gpt_neox")),
        *((family, {}) for family in ("mistral", "mixtral", "ministral3", "phi3", "starcoder2")),
        ("olmoe", {"num_experts": 8}),
        ("llama", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3_moe", {"use_sliding_window": True, "num_experts": 8}),
        ("qwen3_moe", {"num_experts": 8}),
        ("minimax", {"layer_types": ["full_attention"] * 2}),
    ],
)
def test_a_sliding_window_counts_where_the_model_masks_by_it(family, fields):
    config = config_of(family, **SIZES, **fields, sliding_window=5)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    for source in (config, {"model_type": family, **SIZES, **fields, "sliding_window": 5}):
        layers = ModelSpec.from_hf(source).layers
        assert [layer.retention.num_tokens or 12 for layer in layers] == reach(model)


def test_no_family_is_given_a_window_that_its_code_lacks_or_denied_one_that_it_has():
    auto = transformers.models.auto
    checked = 0
    for family in auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            spec = ModelSpec.from_hf({"model_type": family, **SIZES, "sliding_window": 5})
        except ConfigError:
            continue
        module = auto.configuration_auto.model_type_to_module_name(family)
        files = (Path(transformers.__file__).parent / "models" / module).glob("modeling_*.py")
        text, checked = "".join(file.read_text() for file in files), checked + 1
        if any(layer.retention.kind == "window" for layer in spec.layers):
            assert "config.sliding_window" in text or "create_sliding_window" in text, family
        if never_slides(Config({"model_type": family})):
            assert "create_sliding_window" not in text, family
    assert checked > 80
