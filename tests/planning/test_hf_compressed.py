"""Configs of the families that pool or index their keys, differ by block, or declare a KV type."""

import dataclasses

import jax
import pytest

import kvjax
from kvjax import MHA, ConfigError, ModelSpec

SIZES = {"num_attention_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}
LLAMA = SIZES | {"model_type": "llama", "num_hidden_layers": 1, "dtype": "float16"}
V4 = SIZES | {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "sliding_window": 128,
    "index_head_dim": 128,
    "index_topk": 512,
    "compress_ratios": [0, 4, 128, 0],
    "num_nextn_predict_layers": 1,
}


def nemotron(*attentions):
    blocks = [{"attention": each, "ffn": {"ffn_mult": 2}} for each in attentions]
    return LLAMA | {"model_type": "nemotron-nas", "num_hidden_layers": 3, "block_configs": blocks}


def test_every_published_config_plans_to_the_byte(shared_data):
    paths = sorted(shared_data("configs").glob("*.json"))
    assert len(paths) >= 15
    for path in paths:
        plan = kvjax.plan(ModelSpec.from_hf(path), "60GiB", platform="gpu", kv_dtype="auto")
        leaves = jax.tree.leaves(jax.eval_shape(lambda plan=plan: kvjax.KVCache.create(plan)))
        allocated = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)
        assert 0.99 * 60 * 2**30 < allocated == plan.total_bytes <= 60 * 2**30, path.name


def test_deepseek_v4():
    spec = ModelSpec.from_hf(V4)
    assert [len(layer.extra_roles) for layer in (*spec.layers, *spec.mtp_layers)] == [0, 2, 1, 0]
    plan = kvjax.plan(spec, "1GiB", kv_dtype="fp8_e4m3", draft="mtp", num_draft_tokens=1)
    assert plan.page_size == 128
    assert plan.bytes_per_token == 4 * 584 + (584 + 132) // 4 + 5
    waiting = {pool.row_bytes // 4 for pool in plan.pools if "inputs" in pool.name}
    assert waiting == {2048, 512, 1024}


@pytest.mark.parametrize(
    ("name", "per_token"),
    [
        ("qwen4", 10 * (2 * 512 * 2 + 256 * 2 // 4)),
        ("qwen4_moe", None),
        ("glm5_next", 11 * (512 * 2 + 128 * 2 // 16)),
        ("deepseek_v4", 43 * 1024 + 20 * (1024 + 132) // 4 + 23 * 1024 // 128),
    ],
)
def test_transformers_default_configs(name, per_token):
    config = pytest.importorskip("transformers").AutoConfig.for_model(name)
    plan = kvjax.plan(ModelSpec.from_hf(config), "60GiB", platform="gpu")
    assert any(pool.tokens_per_row > 1 for pool in plan.pools)
    assert per_token in (None, plan.bytes_per_token)


def test_layers_that_reuse_a_selection_store_no_index_keys():
    config = pytest.importorskip("transformers").AutoConfig.for_model(
        "glm5_next_text",
        num_hidden_layers=3,
        layer_types=["indexed_attention"] * 3,
        indexer_types=["full", "shared", "full"],
    )
    first, second, third = ModelSpec.from_hf(config).layers
    assert first == third != second == dataclasses.replace(first, extra_roles=())


def test_nemotron_supers_blocks():
    config = nemotron({"n_heads_in_group": 4}, {"no_op": True}, {"n_heads_in_group": 8})
    formats = [layer.attention for layer in ModelSpec.from_hf(config).layers]
    assert formats == [MHA(2, 128, 128), None, MHA(1, 128, 128)]


@pytest.mark.parametrize(("use_mtp", "count"), [(True, 6), (False, 0)])
def test_minimaxs_prediction_modules(use_mtp, count):
    fields = {"use_mtp": use_mtp, "num_mtp_modules": 3, "mtp_transformer_layers": 2}
    assert (
        len(ModelSpec.from_hf(LLAMA | {"model_type": "minimax_m2", **fields}).mtp_layers) == count
    )


@pytest.mark.parametrize(
    ("config", "field"),
    [
        (V4 | {"compress_ratios": [0, 2, 1]}, "compress_ratios"),
        (V4 | {"compress_ratios": [0, 4]}, "compress_ratios"),
        (V4 | {"num_key_value_heads": 2}, "num_key_value_heads"),
        (V4 | {"kv_source_layer_ids": [0, 1, 1]}, "kv_source_layer_ids"),
        (LLAMA | {"model_type": "qwen4_moe", "ple_layer_ids": [1]}, "ple_layer_ids"),
        (
            LLAMA
            | {"model_type": "minimax_m3", "sparse_attention_config": {"sparse_init_block": 1}},
            "sparse_attention_config.sparse_init_block",
        ),
        (nemotron(*[{"n_heads_in_group": 4}] * 2), "block_configs"),
        (nemotron(*[{"n_heads_in_group": 3}] * 3), "block_configs.0.attention.n_heads_in_group"),
        (
            nemotron(*[{"n_heads_in_group": 4, "window_length": 64}] * 3),
            "block_configs.0.attention.window_length",
        ),
    ],
)
def test_what_is_not_understood_is_refused_by_field(config, field):
    with pytest.raises(ConfigError, match=f"`{field}`"):
        ModelSpec.from_hf(config)


@pytest.mark.parametrize(
    ("declared", "kv_dtype"),
    [
        ({"kv_cache_scheme": {"type": "float", "num_bits": 8}}, "fp8_e4m3"),
        ({"kv_cache_quant_algo": "FP8"}, "fp8_e4m3"),
        ({"quantization": {"kv_cache_quant_algo": "FP8"}}, "fp8_e4m3"),
        ({"kv_cache_scheme": None, "quant_method": "fp8"}, "float16"),
        ({"kv_cache_scheme": {"type": "float", "num_bits": 4}}, None),
        ({"kv_cache_scheme": {"type": "int", "num_bits": 8}}, None),
        ({"kv_cache_quant_algo": "NVFP4"}, None),
    ],
)
def test_auto_follows_a_declared_kv_cache(declared, kv_dtype):
    spec = ModelSpec.from_hf(LLAMA | {"quantization_config": declared})
    assert kvjax.plan(spec, "8MiB").kv_dtype == "bf16"
    if kv_dtype is None:
        with pytest.raises(kvjax.UnsupportedError, match="declares a KV cache in"):
            kvjax.plan(spec, "8MiB", kv_dtype="auto")
    else:
        assert kvjax.plan(spec, "8MiB", kv_dtype="auto").kv_dtype == kv_dtype
