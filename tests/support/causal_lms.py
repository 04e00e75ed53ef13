"""Builds any causal-LM type of transformers tiny, by shrinking the fields of its default config."""

import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCAB = 128
FIRST_SPECIAL = 100
"""Ids from here on, and below 3, are left to special tokens."""
MAX_PARAMETERS = 30_000_000

_SIZES = {
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups depth",
    2: "num_key_value_heads num_kv_heads kv_n_heads num_experts_per_tok moe_topk moe_k top_k "
    "num_experts_per_token linear_num_key_heads "
    "swa_num_key_value_heads num_kv_shared_layers zero_expert_num o_groups moe_top_k",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads "
    "swa_num_attention_heads num_experts n_routed_experts num_local_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads laurel_rank hc_lowrank time_step_rank mamba_dt_rank "
    "adapter_rank num_query_groups",
    6: "num_hidden_layers num_layers n_layer n_layers decoder_layers num_decoder_layers "
    "encoder_layers num_encoder_layers mamba_d_state state_size ssm_state_size",
    7: "sliding_window window_size attention_window_size sliding_window_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim "
    "linear_head_dim mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size index_topk "
    "hidden_size_per_layer_input",
    10: "attention_chunk_size",
    16: "head_dim v_head_dim swa_head_dim global_head_dim kv_channels d_head dim_head d_kv "
    "kv_lora_rank q_lora_rank o_lora_rank index_head_dim mamba_d_head mamba_head_dim "
    "query_pre_attn_scalar",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff dff "
    "decoder_ffn_dim encoder_ffn_dim ffn_hidden_size shared_intermediate_size dim_ff d_inner "
    "shared_experts_intermediate_size intermediate_size_mlp dense_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size first_dense_intermediate_size "
    "mlp_only_intermediate_size mlp_dim prefix_dense_intermediate_size index_n_heads",
    64: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim "
    "embed_dim out_hidden_size lru_width input_embedding_size output_embedding_size",
    128: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size mamba_d_ssm",
    256: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions",
}
_SHRUNK = {name: size for size, names in _SIZES.items() for name in names.split()}
_FIXED = {
    # With the default of 0.02, a lost state or a wrong position hardly moves the logits.
    **dict.fromkeys(("initializer_range", "init_std"), 0.1),
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "is_decoder": True,
}
_HYBRID = ["linear_attention", "full_attention"] * 3
_BY_TYPE = {
    "bamba": {"attn_layer_indices": [1, 4]},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 3, 3],
            }
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 2},
    "dots3_note_text": {
        "per_layer_config": {i: {"kv_lora_rank": 24} for i in (2, 3, 4)},
        "head_dim": 16,
    },
    "gemma3n_text": {"layer_types": ["sliding_attention", "full_attention"] * 3},
    "gpt_neo": {"attention_types": [[["global", "local"], 3]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "mllama_text_model": {"cross_attention_layers": [1, 4]},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_vl_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    },
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16]},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "attention_head_dim": 32},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 3},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_causal_lm(model_type, auto=transformers.AutoModelForCausalLM):
    """Raises whatever transformers does if the shrunk config does not suit the type."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**_shrink(config_class()))
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"It still has {size:,} parameters.")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model.eval()


def _shrink(default):
    """The arguments for a config like this one. What it derives from them is left out."""
    fields = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = {"model_type": value.model_type, **_shrink(value)}
        elif name in _FIXED:
            fields[name] = _FIXED[name]
        elif name in _SHRUNK and type(value) is int and value > 0:
            fields[name] = _SHRUNK[name]
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int:
            fields[name] = FIRST_SPECIAL + len(fields) % (VOCAB - FIRST_SPECIAL)
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:
        fields["num_key_value_heads"] = fields["num_attention_heads"]
        fields |= {"head_dim": fields["qk_rope_head_dim"]} if "head_dim" in fields else {}
    return fields | _BY_TYPE.get(default.model_type, {})
