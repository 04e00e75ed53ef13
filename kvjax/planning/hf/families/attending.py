"""Families whose layers all attend to the model's own tokens."""

from kvjax.planning.hf.attention import NUM_HEADS, NUM_KV_HEADS
from kvjax.planning.hf.config import Config
from kvjax.planning.hf.families.registry import family
from kvjax.planning.hf.stack import KINDS, LAYER_TYPES, Stack, every, listed, num_layers, stack
from kvjax.planning.hf.suspects import refuse_unread
from kvjax.planning.hf.windows import has_window


@family(
    "afmoe cohere2 exaone4 exaone_moe gemma2 gemma3 gemma3n gpt_oss kolibri1 olmo3 vaultgemma ergo"
)
def _periodic_windows(config: Config) -> Stack:
    if config.text("model_type").startswith("gemma3") and config.flag(
        "use_bidirectional_attention"
    ):
        raise config.unsupported("use_bidirectional_attention", True)
    names = ("global_attn_every_n_layers", "global_attention_every_n_layers")
    name, period = config.find("sliding_window_pattern", "_sliding_window_pattern", *names)
    if isinstance(period, str) and period.isalpha():
        kinds = config.choices({"L": "window", "G": "full"}, name) or []
        return stack(config, lambda index: kinds[index % len(kinds)])
    if not has_window(config) or config.has(*LAYER_TYPES):
        return stack(config)
    return stack(config, every(config.size(name), "window"))


@family("cwm granite_swa granitemoe_swa")
def _full_layer_first(config: Config) -> Stack:
    return stack(config, every(4, "window", first=True))


@family(
    "beam cohere2_moe cohere_compass diffusion_gemma dots3_note flint hy_v4 hy_v4_vl laguna "
    "mellum muse_glimmer muse_spark step3p5 modernbert-decoder"
)
def _listed_layers(config: Config) -> Stack:
    """Families whose pattern, if the config omitted it, would not be the usual one."""
    config.ignore("^(prefix_dense_sliding_window_pattern|local_attention)$")
    also_needed = {
        "hy_v4": "indexer_types",
        "hy_v4_vl": "indexer_types",
        "dots3_note": "per_layer_config",
        "diffusion_gemma": "per_layer_config",
    }
    for name in ("layer_types", also_needed.get(config.text("model_type"), "layer_types")):
        if not config.has(name):
            raise config.error(name, "is missing, and this family's layers differ")
    other = config.section("attention_other_setting")
    if not other.fields:
        return stack(config)
    if other.text("attention_type") != "sliding_attention":
        raise other.unsupported(*other.find("attention_type"))
    heads = {"num_key_value_heads": other.size(*NUM_KV_HEADS), "head_dim": other.size("head_dim")}
    return stack(config, overrides={"window": heads})


@family("gemma4 gemma4_unified")
def _gemma4(config: Config) -> Stack:
    if config.find("use_bidirectional_attention")[1] == "all":
        raise config.unsupported("use_bidirectional_attention", "all")
    full = {"head_dim": config.size("global_head_dim", default=512)}
    if config.has("num_global_key_value_heads") and config.flag("attention_k_eq_v"):
        full["num_key_value_heads"] = config.size("num_global_key_value_heads")
    return stack(
        config,
        lambda index: "full" if index == num_layers(config) - 1 else every(6, "window")(index),
        overrides={} if "per_layer_config" in config.fields else {"full": full},
    )


@family("qwen2 qwen3 qwen2_vl qwen2_5_vl qwen2_5_omni dots1")
def _windows_in_late_layers(config: Config) -> Stack:
    if not has_window(config):
        return stack(config)
    return stack(
        config, lambda i: "window" if i >= config.size("max_window_layers", low=0) else "full"
    )


@family("qwen2_moe")
def _qwen2_moe(config: Config) -> Stack:
    if not has_window(config):
        return stack(config)
    last = config.size("max_window_layers", low=0)
    return stack(config, lambda index: "window" if index % 2 == 0 and index < last else "full")


@family("llama4 smollm3")
def _local_by_rope(config: Config) -> Stack:
    """Llama 4 is local in the layers with rotary positions, and SmolLM3 in those without."""
    if config.text("model_type") == "smollm3":
        kinds = {0: "window" if has_window(config) else "full", 1: "full"}
    else:
        kinds = {0: "full", 1: "chunked" if config.has("attention_chunk_size") else "full"}
    if config.sizes("no_rope_layers"):
        return stack(config, listed(config, kinds, "no_rope_layers"))
    period = config.size("no_rope_layer_interval", default=4)
    return stack(config, lambda index: kinds[min(1, (index + 1) % period)])


@family("mimo_v2_flash mimo_v2")
def _mimo(config: Config) -> Stack:
    config.ignore("^(attention_chunk_size|hybrid_block_size)$")
    if config.has("sliding_window_size"):
        # This one leaves out the query's own token.
        config = config.override({"sliding_window": config.size("sliding_window_size") + 1})
    doubled = 2 * config.size(*NUM_KV_HEADS)
    config = config.override(
        {"swa_num_key_value_heads": config.size("swa_num_key_value_heads", default=doubled)}
    )
    pattern = listed(config, {0: "full", 1: "window"}, "hybrid_layer_pattern")
    return stack(config, pattern, mtp_kinds=["window"])


@family("unlimited_ocr unlimited-ocr")
def _window_after_the_prompt(config: Config) -> Stack:
    """Every token sees the whole prompt, and the window covers only what was generated."""
    raise config.unsupported("sliding_window", "a window that leaves out the prompt")


@family("gpt_neo")
def _gpt_neo(config: Config) -> Stack:
    config.ignore("^attention_types$")
    config = config.override({"sliding_window": config.size("window_size")})
    return stack(config, listed(config, KINDS, "attention_layers"))


@family("falcon gpt_bigcode")
def _multi_query(config: Config) -> Stack:
    if config.flag("multi_query", True) and not config.flag("new_decoder_architecture"):
        config = config.override({"num_key_value_heads": 1})
    return stack(config)


@family("chatglm")
def _chatglm(config: Config) -> Stack:
    config.has("multi_query_group_num")
    if config.flag("multi_query_attention"):
        config = config.override({"num_key_value_heads": config.size("multi_query_group_num")})
    return stack(config)


@family("dbrx mpt")
def _attn_config(config: Config) -> Stack:
    section = config.section("attn_config")
    if section.size("sliding_window_size", default=-1, low=-1) > 0:
        raise section.unsupported(*section.find("sliding_window_size"))
    default = "multihead_attention" if config.text("model_type") == "mpt" else ""
    kind = section.text("attn_type", default=default)
    if kind != "multihead_attention":
        num_kv_heads = 1 if kind == "multiquery_attention" else section.size("kv_n_heads")
        config = config.override({"num_key_value_heads": num_kv_heads})
    return stack(config)


@family("longcat_flash")
def _longcat(config: Config) -> Stack:
    """Each block attends twice."""
    return stack(config.override({"num_hidden_layers": 2 * config.size("num_layers")}))


@family("mistral_large4")
def _mistral_large4(config: Config) -> Stack:
    """Layers without rotary positions store the latent row alone."""
    rotary = listed(config, {0: "", 1: "rotary"}, "no_rope_layers")
    fields = {"qk_rope_head_dim": 0}
    if config.has("qk_nope_head_dim"):  # Their heads are as wide as the others.
        widths = (config.size(name, low=0) for name in ("qk_nope_head_dim", "qk_rope_head_dim"))
        fields["qk_nope_head_dim"] = sum(widths)
    plain = {index: fields for index in range(num_layers(config)) if not rotary(index)}
    return stack(config.override({"per_layer_config": plain}))


@family("nemotron-nas nemotron_nas")
def _searched_blocks(config: Config) -> Stack:
    """Each block has its own number of KV heads, or no attention at all."""
    blocks, num_heads = config.sections("block_configs"), config.size(*NUM_HEADS)
    if len(blocks) != num_layers(config):
        raise config.error("block_configs", f"must have {num_layers(config)} entries")
    by_layer = {}
    for index, attention in enumerate(block.section("attention") for block in blocks):
        if attention.flag("no_op") or attention.flag("replace_with_linear"):
            continue
        num_kv_heads, rest = divmod(num_heads, attention.size("n_heads_in_group"))
        if rest:
            raise attention.error("n_heads_in_group", f"does not divide the {num_heads} heads")
        if attention.has("num_sink_tokens"):
            raise attention.unsupported(*attention.find("num_sink_tokens"))
        refuse_unread(attention)
        by_layer[index] = {"num_key_value_heads": num_kv_heads}
    config = config.override({"per_layer_config": by_layer})
    return stack(config, lambda index: "full" if index in by_layer else "none")
