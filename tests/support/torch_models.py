"""Tiny transformers models with random weights, one for each kind of layer."""

import functools

import torch
import transformers

from kvjax.torch_compat import TransformersBridge
from tests.support.torch_caches import DEVICE

VOCAB = 97
PAGE = 4
NEW_API = hasattr(transformers.cache_utils, "DynamicCompressedLayer")

# With the default of 0.02, recurrent state hardly moves the logits.
_BASE = {"vocab_size": VOCAB, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1}
_BODY = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 128}
_GQA = {**_BODY, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_WINDOWS = {
    **_GQA,
    "num_hidden_layers": 3,
    "head_dim": 8,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_MLA = {
    **_GQA,
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 8,
    "v_head_dim": 6,
    "first_k_dense_replace": 2,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 6, "mamba_chunk_size": 8}

CONFIGS = {
    "Llama": _GQA,
    "Qwen3": {**_GQA, "head_dim": 16},
    "Gemma3Text": _WINDOWS,
    "GptOss": {**_WINDOWS, "num_local_experts": 2, "num_experts_per_tok": 1},
    "Llama4Text": {
        **_GQA,
        "num_hidden_layers": 4,
        "head_dim": 8,
        "attention_chunk_size": 10,
        "intermediate_size_mlp": 32,
        "moe_layers": [],
    },
    "Gemma3nText": {
        **_WINDOWS,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 4,
        "laurel_rank": 4,
        "altup_num_inputs": 2,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "DeepseekV3": _MLA,
    # With few heads, relu leaves scores of 0, and ties in the top k fall either way.
    "DeepseekV32": {**_MLA, "index_head_dim": 8, "index_n_heads": 32, "index_topk": 6},
    "Qwen3Next": {
        **_GQA,
        "num_hidden_layers": 3,
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 6,
        "linear_value_head_dim": 8,
        "mlp_only_layers": [0, 1, 2],
    },
    "GraniteMoeHybrid": {
        **_GQA,
        **_MAMBA,
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "shared_intermediate_size": 32,
    },
    "Bamba": {**_GQA, **_MAMBA, "attn_layer_indices": [1]},
    "FalconH1": {**_GQA, **_MAMBA, "mamba_d_ssm": 64},
    "Mamba2": {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_heads": 8,
        "head_dim": 8,
        "state_size": 6,
        "n_groups": 2,
        "chunk_size": 8,
    },
}

_WHISPER = {
    **{f"{side}coder_layers": 2 for side in ("en", "de")},
    **{f"{side}coder_attention_heads": 2 for side in ("en", "de")},
    **{f"{side}coder_ffn_dim": 32 for side in ("en", "de")},
    "d_model": 32,
    "num_mel_bins": 8,
    "max_source_positions": 10,
    "max_target_positions": 64,
    "decoder_start_token_id": 1,
    "eos_token_id": 2,
    "init_std": 0.2,
    "begin_suppress_tokens": None,
}


@functools.cache
def tiny_model(name):
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    if name == "Whisper":
        config = transformers.WhisperConfig(**_BASE, **_WHISPER)
        return transformers.WhisperForConditionalGeneration(config).to(DEVICE).eval()
    config = getattr(transformers, f"{name}Config")(**_BASE, **CONFIGS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    return model.to(DEVICE).eval()


def cache_keyword(model):
    if NEW_API:
        return "cache"
    return "cache_params" if "mamba" in model.config.model_type else "past_key_values"


def make_bridge(model, **options):
    defaults = {"page_size": PAGE, "max_total_tokens": 256, "max_running_requests": 6}
    return TransformersBridge.create(model, **{**defaults, "context_len": 64, **options})


def tokens(length, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCAB, (length,), generator=generator).tolist()


def padded(prompts):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=DEVICE)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generate(model, prompts, cache=None, **options):
    """Greedy, with every step's logits; through transformers' own cache unless one is given."""
    given = {} if cache is None else {cache_keyword(model): cache}
    defaults = {"max_new_tokens": 6, "do_sample": False, "use_cache": True}
    output = model.generate(
        **padded(prompts),
        **given,
        **{**defaults, **options},
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences, torch.stack(output.logits)
