"""Configs as they are published, in old and new spellings."""

import contextlib
import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvjax.errors import ConfigError, PlanError, UnsupportedError
from kvjax.planning import MHA, MLA, LayerSpec, ModelSpec, Retention, plan
from kvjax.planning.hf.families import READERS

BASE = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}
LATENT = {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "v_head_dim": 32}
WINDOW = {"sliding_window": 64}
MAMBA2 = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_d_conv": 4}
DELTA = {
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_conv_kernel_dim": 4,
}
NEMOTRON = {
    "mamba_num_heads": 4,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 16,
    "conv_kernel": 4,
}
KDA = {"kda_layers": [1, 3], "num_heads": 2, "head_dim": 8, "short_conv_kernel_size": 4}

# A letter a layer: Full, Window, Chunked, Indexed, State, Both, X cross, the source's digit, none.
FAMILIES = [
    ("llama", {}, "FFFF"),
    ("some_new_model", {}, "FFFF"),
    ("llama", WINDOW, "FFFF"),
    ("some_new_model", {**WINDOW, "layer_types": ["local", "global"] * 2}, "WFWF"),
    ("some_new_model", {**WINDOW, "use_sliding_window": True}, "WWWW"),
    ("some_new_model", {"sliding_window": 4096}, "WWWW"),
    ("mistral", WINDOW, "WWWW"),
    ("mistral", {"sliding_window": None}, "FFFF"),
    ("qwen2", {**WINDOW, "use_sliding_window": False, "max_window_layers": 1}, "FFFF"),
    ("qwen2", {**WINDOW, "use_sliding_window": True, "max_window_layers": 1}, "FWWW"),
    ("qwen3", {**WINDOW, "use_sliding_window": False, "layer_types": ["local"] * 4}, "FFFF"),
    ("qwen2_moe", {**WINDOW, "use_sliding_window": True, "max_window_layers": 2}, "WFFF"),
    ("gemma2", {**WINDOW, "sliding_window_size": 64}, "WFWF"),
    ("gemma3_text", {"sliding_window_pattern": 3}, "WWFW"),
    ("gemma3n_text", {"sliding_window_pattern": 2, "num_kv_shared_layers": 2}, "WF01"),
    ("gemma4_text", WINDOW, "WWWF"),
    ("gpt_oss", {}, "WFWF"),
    ("exaone4", {"sliding_window_pattern": "LLG"}, "WWFW"),
    ("exaone4", {"sliding_window": None}, "FFFF"),
    ("cwm", WINDOW, "FWWW"),
    ("llama4_text", {"no_rope_layers": []}, "CCCF"),
    ("llama4_text", {"no_rope_layers": [1, 0, 1, 0]}, "CFCF"),
    ("llama4_text", {"attention_chunk_size": None}, "FFFF"),
    ("smollm3", {**WINDOW, "use_sliding_window": True}, "FFFW"),
    ("mimo_v2_flash", {**WINDOW, "hybrid_layer_pattern": [0, 1, 1, 0]}, "FWWF"),
    ("gpt_neo", {"window_size": 8, "attention_layers": ["global", "local"] * 2}, "FWFW"),
    ("deepseek_v3", LATENT, "FFFF"),
    ("deepseek_v32", {**LATENT, "index_topk": 8}, "IIII"),
    ("glm_moe_dsa", {**LATENT, "index_topk": 8, "index_topk_pattern": "FSFS"}, "IFIF"),
    ("longcat_flash", {**LATENT, "num_layers": 1}, "FF"),
    ("qwen3_next", {**DELTA, "full_attention_interval": 2}, "SFSF"),
    ("nemotron_h", {**NEMOTRON, "hybrid_override_pattern": "M*-E"}, "SF.."),
    ("falcon_h1", MAMBA2, "BBBB"),
    ("bamba", {**MAMBA2, "attn_layer_indices": [2]}, "SSFS"),
    ("granitemoehybrid", {**MAMBA2, "layer_types": ["mamba", "attention"] * 2}, "SFSF"),
    ("jamba", {**MAMBA2, "attn_layer_period": 2, "attn_layer_offset": 0}, "FSFS"),
    ("kimi_linear", {**LATENT, "linear_attn_config": KDA}, "SFSF"),
    ("lfm2", {"conv_L_cache": 3, "full_attn_idxs": [3]}, "SSSF"),
    ("minimax_m1", {"attn_type_list": [0, 0, 0, 1]}, "SSSF"),
    ("minimax_m2", {"attn_type_list": [1] * 4}, "FFFF"),
    ("mllama_text_model", {"cross_attention_layers": [1]}, "FXFF"),
    ("bert", {}, "...."),
    ("some_new_encoder", {"architectures": ["SomeForMaskedLM"]}, "...."),
]


def read(**changes):
    """Read the base config with changes; `...` removes a field."""
    fields = {name: value for name, value in {**BASE, **changes}.items() if value is not ...}
    return ModelSpec.from_hf(fields)


def letter(layer):
    if layer.shares_kv_with is not None:
        return str(layer.shares_kv_with)
    if layer.state:
        return "B" if layer.attention else "S"
    if not layer.attention:
        return "X" if layer.cross_attention else "."
    return "I" if getattr(layer.attention, "index_topk", 0) else layer.retention.kind[0].upper()


@pytest.mark.parametrize(("family", "fields", "kinds"), FAMILIES)
def test_layer_kinds(family, fields, kinds):
    assert "".join(map(letter, read(model_type=family, **fields).layers)) == kinds


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, MHA(2, 32, 32)),
        ({"head_dim": None}, MHA(2, 32, 32)),
        ({"head_dim": 48}, MHA(2, 48, 48)),
        ({"head_dim": 48.0, "hidden_size": ..., "v_head_dim": 16}, MHA(2, 48, 16)),
        ({"num_key_value_heads": None}, MHA(8, 32, 32)),
        ({"num_key_value_heads": ...}, MHA(8, 32, 32)),
        ({"model_type": "gemma"}, MHA(2, 256, 256)),
        ({"model_type": "falcon", "multi_query": True}, MHA(1, 32, 32)),
        ({"model_type": "falcon", "new_decoder_architecture": True}, MHA(2, 32, 32)),
        ({"model_type": "dbrx", "attn_config": {"kv_n_heads": 4}}, MHA(4, 32, 32)),
        (
            {"model_type": "mpt", "attn_config": {"attn_type": "multiquery_attention"}},
            MHA(1, 32, 32),
        ),
        (
            {"model_type": "chatglm", "multi_query_attention": True, "multi_query_group_num": 4},
            MHA(4, 32, 32),
        ),
        (
            {"hidden_size": ..., "num_attention_heads": ..., "n_embd": 64, "n_head": 4},
            MHA(2, 16, 16),
        ),
        (LATENT, MLA(64, 16)),
        ({**LATENT, "use_mla": False, "use_cla": False, "cla_share_factor": 2}, MHA(2, 32, 32)),
    ],
)
def test_heads(changes, expected):
    assert read(**changes).layers[0].attention == expected


def test_window_layers_have_their_own_heads():
    fields = {"swa_num_key_value_heads": 8, "swa_head_dim": 24, "swa_v_head_dim": 16}
    pattern = {"hybrid_layer_pattern": [0, 1, 1, 0], "sliding_window_size": 128}
    spec = read(model_type="mimo_v2_flash", head_dim=48, v_head_dim=32, **fields, **pattern)
    assert spec.layers[0] == LayerSpec(MHA(2, 48, 32))
    assert spec.layers[1] == LayerSpec(MHA(8, 24, 16), Retention("window", 129))
    assert spec.mtp_layers == (spec.layers[1],)
    other = {"attention_type": "sliding_attention", "num_attention_groups": 4, "head_dim": 8}
    kinds = ["full_attention", "sliding_attention"] * 2
    spec = read(model_type="step3p5", attention_other_setting=other, layer_types=kinds, **WINDOW)
    assert [layer.attention for layer in spec.layers[:2]] == [MHA(2, 128, 128), MHA(4, 8, 8)]


def test_old_and_new_spellings_of_per_layer_heads_agree():
    shared = {"model_type": "gemma4_text", "attention_k_eq_v": True, **WINDOW}
    old = read(**shared, global_head_dim=64, num_global_key_value_heads=1)
    new = read(**shared, per_layer_config={"03": {"head_dim": 64, "num_key_value_heads": 1}})
    assert old == new
    assert new.layers[3].attention == MHA(1, 64, 64)


def test_state_shapes():
    state = read(model_type="qwen3_next", **DELTA, mamba_ssm_dtype="bfloat16").layers[0].state
    assert [tensor.shape for tensor in state.tensors.values()] == [(96, 3), (4, 8, 16)]
    assert state.temporal.dtype == "bf16"
    state = read(model_type="kimi_linear", **LATENT, linear_attn_config=KDA).layers[0].state
    assert [tensor.shape for tensor in state.tensors.values()] == [(3, 16)] * 3 + [(2, 8, 8)]
    sizes = {"expand": 16, "intermediate_size": 512, "state_size": 16, "conv_kernel": 4}
    state = read(model_type="falcon_mamba", num_key_value_heads=..., **sizes).layers[0].state
    assert [tensor.shape for tensor in state.tensors.values()] == [(512, 3), (512, 16)]


def test_a_text_config_wins_and_takes_the_defaults_that_it_omits():
    outer = {"model_type": "gemma3", "hidden_size": 1, "torch_dtype": "float16"}
    text = {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 1024}
    spec = ModelSpec.from_hf({**outer, "text_config": text, "vision_config": {"window_size": 7}})
    assert spec.layers[0] == LayerSpec(
        MHA(4, 256, 256), Retention("window", 1024), bidirectional_images=True
    )
    assert (len(spec.layers), spec.context_len, spec.dtype) == (6, 131072, "float16")
    assert ModelSpec.from_hf({"thinker_config": {"text_config": BASE}}) == read()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 4.0}}, 16384),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4}}, 16384),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, 4096),
        ({"rope_scaling": {"factor": 8, "original_max_position_embeddings": 512}}, 4096),
        ({"model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": 8}}, 4096),
        ({"seq_length": 100, "model_max_length": 200}, 100),
        ({"model_max_length": 1e30}, 4096),
    ],
)
def test_context_len(changes, expected):
    assert read(**changes).context_len == expected


def test_the_case_of_a_family_or_a_rope_type_does_not_matter():
    spec = read(model_type="Gemma2", rope_scaling={"type": "Dynamic", "factor": 2}, **WINDOW)
    assert ("".join(map(letter, spec.layers)), spec.fixed_rope_len) == ("WFWF", 4096)


def test_an_assumed_context_is_reported(caplog):
    with caplog.at_level(logging.WARNING, "kvjax"):
        assert read(max_position_embeddings=...).context_len == 2048
    assert "context_len" in caplog.text


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"hidden_size": ...}, "head_dim"),
        ({"hidden_size": None}, "hidden_size"),
        ({"hidden_size": 4}, "head_dim"),
        ({"num_hidden_layers": ...}, "num_hidden_layers"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers"),
        ({"num_hidden_layers": "4"}, "num_hidden_layers"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"num_key_value_heads": [2, 2, 4, 4]}, "num_key_value_heads"),
        ({"max_position_embeddings": 2**40}, "max_position_embeddings"),
        ({"use_sliding_window": "false"}, "use_sliding_window"),
        ({"text_config": {"model_type": "phi", "head_dim": -1}}, "text_config.head_dim"),
        ({"layer_types": ["full_attention"] * 3}, "layer_types"),
        ({"layer_types": ["telepathy"] * 4}, "layer_types"),
        ({"layer_types": ["linear_attention"] * 4}, "layer_types"),
        ({"model_type": "new", "layer_types": ["sliding_attention"] * 4}, "sliding_window"),
        ({"model_type": "new", **WINDOW}, "sliding_window"),
        ({"model_type": "unlimited-ocr", **WINDOW}, "sliding_window"),
        ({**WINDOW, "sliding_window_pattern": 4}, "sliding_window_pattern"),
        ({**WINDOW, "model_type": "flint"}, "layer_types"),
        ({"per_layer_config": {"1": {"window_size": 4}}}, "window_size"),
        ({"per_layer_config": {"9": {}}}, "per_layer_config"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ({"kv_source_layers": [0, 0, 1, 3]}, "kv_source_layers"),
        ({"kv_lora_rank": 64}, "qk_rope_head_dim"),
        ({"index_topk": 8}, "index_topk"),
        ({"model_type": "nemotron_h", **NEMOTRON, "hybrid_override_pattern": "M*"}, "hybrid_over"),
        ({"model_type": "gemma3 "}, "model_type"),
        ({"model_type": "paligemma.", "text_config": BASE}, "model_type"),
        ({"rope_scaling": {"type": "", "factor": 2}}, "rope_scaling.type"),
        ({"rope_scaling": {"type": "\uff44ynamic", "factor": 2}}, "rope_scaling.type"),
        ({"use_bidirectional_attention": "Vision"}, "use_bidirectional_attention"),
        ({"peft_type": "LORA"}, "peft_type"),
        *(
            ({name: value}, name)
            for name, value in {
                "mamba_d_state": 16,
                "ssm_cfg": {"layer": "Mamba2"},
                "hybrid_override_pattern": "M*M*",
                "full_attention_interval": 4,
                "attention_chunk_size": 8192,
                "block_configs": [{}],
                "num_key_value_heads_per_layer": [1, 2, 2, 4],
                "add_cross_attention": True,
                "use_cla": True,
                "sliding_window_size": 64,
                "patch_size": 16,
                "compress_ratios": [4],
                "total_ut_steps": 4,
                "swa_num_key_value_heads": 8,
            }.items()
        ),
    ],
)
def test_what_is_not_understood_is_refused_by_name(changes, field):
    with pytest.raises(ConfigError, match=f"`{field}"):
        read(**changes)


def test_fields_that_are_off_or_beside_the_point_are_accepted():
    extras = {"mamba_d_state": None, "use_cla": False, "use_cache": True, "image_token_index": 5}
    assert (
        read(**extras, quantization_config={"kv_cache_scheme": None}, auto_map={"a": "b"}) == read()
    )


SCALARS = st.sampled_from(
    [None, True, False, 0, 1, 2, 3, -1, 2**27, 10**50, 0.5, float("nan"), "", "auto", "mamba"]
)
MORE_NAMES = (
    "0 factor text_config rope_scaling per_layer_config is_encoder_decoder swa_head_dim dtype "
    "kv_source_layers num_nextn_predict_layers mamba_expand attn_config mtp_layer_types"
)
NAMES = st.sampled_from(
    sorted({*BASE, *KDA, *MORE_NAMES.split()}.union(*(fields for _, fields, _ in FAMILIES)))
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(NAMES, inner), max_leaves=4
)


@settings(max_examples=500)
@given(st.sampled_from(FAMILIES), st.none() | st.sampled_from(sorted(READERS)), st.data())
def test_any_config_is_read_or_refused(family, other_type, data):
    fields = {**BASE, "model_type": other_type or family[0], **family[1]}
    names = st.sampled_from(sorted(fields)) | NAMES
    fields |= data.draw(st.dictionaries(names, VALUES, min_size=1, max_size=2))
    try:
        spec = ModelSpec.from_hf(fields)
    except ConfigError:
        return
    with contextlib.suppress(PlanError, UnsupportedError):
        assert plan(spec, max_total_tokens=64).total_bytes > 0
