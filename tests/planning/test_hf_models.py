"""The config readers beside the caches that transformers' own models fill."""

import math

import pytest

from kvjax.errors import ConfigError
from kvjax.planning import MHA, ModelSpec

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 64,
    "pad_token_id": 0,
    "hidden_size": 48,
    "intermediate_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LOCAL = {"head_dim": 8, "sliding_window": 6}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "q_lora_rank": 8}
LATENT |= {"qk_nope_head_dim": 8, "v_head_dim": 8, "first_k_dense_replace": 4}
MAMBA = {"mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 8, "mamba_chunk_size": 4}
MODELS = {
    "llama": {},
    "qwen3": {"use_sliding_window": True, "max_window_layers": 3, **LOCAL},
    "gemma3_text": {**LOCAL, "sliding_window_pattern": 3},
    "gpt_oss": {**LOCAL, "num_local_experts": 4},
    "llama4_text": {"head_dim": 8, "attention_chunk_size": 6, "intermediate_size_mlp": 16},
    "gemma3n_text": {
        **LOCAL,
        **ALTERNATING,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 64,
    },
    "deepseek_v3": LATENT,
    "deepseek_v32": {**LATENT, "index_head_dim": 16, "index_n_heads": 2, "index_topk": 2},
    "qwen3_next": {
        "head_dim": 8,
        "mlp_only_layers": [0, 1, 2, 3],
        "linear_num_value_heads": 4,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 6,
    },
    "granitemoehybrid": {**MAMBA, "layer_types": ["linear_attention", "full_attention"] * 2},
    "bamba": {**MAMBA, "attn_layer_indices": [1]},
    "mamba2": {"num_heads": 6, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 4},
}


def described(layer):
    """Heads, key and value widths and window; index width; conv channels and state elements."""
    facts, attention = [], layer.attention if layer.shares_kv_with is None else None
    if isinstance(attention, MHA):
        facts += [attention.num_kv_heads, attention.head_dim, attention.v_head_dim]
    elif attention:
        facts += [1, attention.kv_lora_rank, attention.qk_rope_head_dim]
    if attention:
        facts.append(layer.retention.num_tokens)
    if getattr(attention, "index_head_dim", 0):
        facts.append(attention.index_head_dim)
    if layer.state:
        facts += [layer.state.conv[0].shape[0], math.prod(layer.state.temporal.shape)]
    return facts


def observed(layer):
    facts = []
    if getattr(layer, "keys", None) is not None:
        facts += [layer.keys.shape[1], layer.keys.shape[3], layer.values.shape[3]]
        facts.append(getattr(layer, "sliding_window", 0))
    facts += [keys.shape[2] for keys in getattr(layer, "compressed_states", {}).values()]
    facts += [conv.shape[1] for conv in getattr(layer, "conv_states", {}).values()]
    return facts + [state.numel() for state in getattr(layer, "recurrent_states", {}).values()]


def filled_cache(config, **inputs):
    with torch.no_grad():
        output = transformers.AutoModel.from_config(config).eval()(**inputs, use_cache=True)
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


@pytest.mark.parametrize("family", MODELS)
def test_a_spec_describes_what_the_model_caches(family, tmp_path):
    sizes = {k: v for k, v in SIZES.items() if family != "mamba2" or not k.endswith("heads")}
    config = transformers.AutoConfig.for_model(family, **sizes | MODELS[family])
    spec = ModelSpec.from_hf(config)
    cache = filled_cache(config, input_ids=torch.ones(1, 3, dtype=torch.long))
    held = [facts for facts in map(observed, cache.layers) if facts]
    assert [facts for facts in map(described, spec.layers) if facts] == held
    config.save_pretrained(tmp_path)
    assert ModelSpec.from_hf(tmp_path) == spec


def test_whisper_holds_its_tokens_and_the_encoders_output():
    config = transformers.WhisperConfig(
        d_model=24,
        encoder_layers=1,
        decoder_layers=2,
        decoder_attention_heads=3,
        max_source_positions=10,
    )
    spec = ModelSpec.from_hf(config)
    cache = filled_cache(
        config, input_features=torch.zeros(1, 80, 20), decoder_input_ids=torch.tensor([[1]])
    )
    assert list(map(described, spec.layers)) == list(
        map(observed, cache.self_attention_cache.layers)
    )
    for layer, held in zip(spec.layers, cache.cross_attention_cache.layers, strict=True):
        cross = layer.cross_attention
        assert held.keys.shape == (1, cross.num_kv_heads, spec.max_encoder_len, cross.head_dim)
    assert spec.context_len == config.max_target_positions


@pytest.mark.parametrize(
    "family",
    [
        "afmoe",
        "cohere2",
        "cwm",
        "exaone4",
        "gemma2",
        "gemma3_text",
        "gemma3n_text",
        "gemma4_text",
        "gpt_oss",
        "llama4_text",
        "olmo3",
        "qwen3_5_text",
        "qwen3_next",
        "smollm3",
        "vaultgemma",
    ],
)
def test_a_config_from_before_layer_types_has_the_same_layers(family):
    fields = transformers.AutoConfig.for_model(family).to_dict()
    expected = ModelSpec.from_hf(fields)
    del fields["layer_types"]
    assert ModelSpec.from_hf(fields) == expected


@pytest.mark.parametrize("family", ["rwkv", "xlstm", "reformer", "t5gemma"])
def test_other_kinds_of_cache_are_refused(family):
    with pytest.raises(ConfigError, match="`"):
        ModelSpec.from_hf(transformers.AutoConfig.for_model(family))
