"""The values that a family's config class assumes for fields which a file omits."""

from typing import Any

_QWEN = "qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen2_5_omni qwen3 qwen3_moe qwen3_omni_moe"

_BY_FIELD: dict[str, dict[Any, str]] = {
    "head_dim": {
        64: "gpt_oss",
        128: "beam ernie4_5 flint hy_v3 jetmoe kolibri1 laguna lara_mini llama4 mellum "
        "minicpm5_moe minimax_m2 molmo3 muse_glimmer paddleocr_vl qwen3 seed_oss "
        "solar_open step3p5",
        192: "mimo_v2_flash",
        256: "gemma gemma2 gemma3 gemma3n gemma4 gemma4_unified vaultgemma diffusion_gemma "
        "qwen3_next qwen3_5 qwen3_5_moe",
    },
    "d_kv": {64: "longt5 mt5 switch_transformers t5 umt5"},
    "v_head_dim": {128: "mimo_v2_flash"},
    "use_bidirectional_attention": {"vision": "gemma4_unified"},
    "causal": {False: "flaubert xlm"},
    "prefix_lm": {True: "hrm_text"},
    "use_sliding_window": {False: f"{_QWEN} smollm3"},
    "max_window_layers": {28: _QWEN},
    "sliding_window": {
        128: "gpt_oss",
        375: "kyutai_speech_to_text",
        512: "gemma3n ergo",
        513: "kolibri1",
        1024: "afmoe",
        3000: "moshi",
        4096: f"{_QWEN} cohere2 exaone4 exaone_moe gemma2 gemma3 mistral ministral "
        "olmo3 vaultgemma",
        8192: "voxtral_realtime",
    },
    "sliding_window_pattern": {
        2: "gemma2 gpt_oss vaultgemma",
        4: "afmoe cohere2 ergo exaone4 exaone_moe olmo3",
        5: "gemma3n kolibri1",
        6: "gemma3",
    },
    "attention_chunk_size": {8192: "llama4"},
    "full_attention_interval": {4: "olmo_hybrid qwen3_5 qwen3_5_moe qwen3_next"},
    "num_kv_shared_layers": {15: "gemma3n"},
    "num_nextn_predict_layers": {1: "mimo_v2_flash qwen3_next"},
    "is_encoder_decoder": {
        True: "cohere_asr longt5 moonshine_streaming mt5 pop2piano switch_transformers t5 udop "
        "umt5 whisper"
    },
}

_SIZE_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)
_NESTED_SIZES = {
    "llama": (32, 4096, 32, None, 2048),
    "mistral": (32, 4096, 32, 8, 131072),
    "qwen2": (32, 4096, 32, 32, 32768),
    "qwen3": (32, 4096, 32, 32, 32768),
    "gemma": (28, 3072, 16, 16, 8192),
    "gemma2": (26, 2304, 8, 4, 8192),
    "gemma3": (26, 2304, 8, 4, 131072),
    "gemma3n": (35, 2048, 8, 2, 32768),
    "llama4": (48, 5120, 40, 8, 131072),
    "cohere2": (40, 8192, 64, None, 8192),
    "opt": (12, 768, 12, None, 2048),
}
"""transformers saves a `text_config` without the fields that have these values."""


def family_defaults(family: str, *, nested: bool) -> dict[str, Any]:
    """At the top level a config must state its own sizes: one that does not is broken."""
    found = {
        field: value
        for field, values in _BY_FIELD.items()
        for value, families in values.items()
        if family in families.split()
    }
    sizes = zip(_SIZE_FIELDS, _NESTED_SIZES.get(family, ()) if nested else (), strict=False)
    return found | {field: size for field, size in sizes if size is not None}
