"""Families with recurrent layers."""

from kvjax.planning.formats import RecurrentState
from kvjax.planning.hf import states
from kvjax.planning.hf.attention import (
    HIDDEN_SIZE,
    NUM_HEADS,
    head_dim,
    read_mha,
)
from kvjax.planning.hf.config import Config
from kvjax.planning.hf.families.registry import family
from kvjax.planning.hf.stack import KINDS, LAYER_TYPES, Stack, every, listed, stack
from kvjax.planning.hf.windows import has_window


@family("qwen3_next qwen3_5 qwen3_5_moe olmo_hybrid lara_mini")
def _gated_delta(config: Config) -> Stack:
    config.ignore("^linear_(a_log|dt|allow)")
    return stack(
        config,
        lambda index: every(config.size("full_attention_interval"), "state")(index),
        state=lambda: states.gated_delta(config),
    )


@family("kimi_linear bailing_hybrid")
def _delta_attention(config: Config) -> Stack:
    config.ignore("^kda_(lower_bound|safe_gate)$")
    sizes = states.delta_attention_sizes(config)
    linear = config.section("linear_attn_config").sizes("kda_layers")

    def pattern(index: int) -> str:
        if linear is not None:
            return "state" if index + 1 in linear else "full"
        if not config.has("layer_group_size"):
            raise config.error("layer_types", "is missing, as is `linear_attn_config.kda_layers`")
        return every(config.size("layer_group_size"), "state")(index)

    return stack(config, pattern, state=lambda: states.delta_attention(config, *sizes))


@family("nemotron_h")
def _nemotron_h(config: Config) -> Stack:
    config.ignore("^(mamba_|chunk_size$)")
    letters = {"M": "state", "*": "full", "-": "none", "E": "none"}
    names = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
    mtp = config.choices(
        {**KINDS, **letters}, "mtp_hybrid_override_pattern", "mtp_layers_block_type"
    )
    return stack(
        config,
        listed(config, letters, "hybrid_override_pattern"),
        state=lambda: states.mamba2(config, *names),
        mtp_kinds=mtp,
    )


@family("bamba falcon_h1 granitemoehybrid")
def _mamba2_hybrid(config: Config) -> Stack:
    config.ignore("^(mamba_|ssm_)")
    if config.find("mamba_d_head")[1] in (None, "auto"):
        inner = config.size("mamba_d_ssm", default=_expanded(config, "mamba_expand"))
        config = config.override({"mamba_d_head": inner // config.size("mamba_n_heads")})
    attending = config.sizes("attn_layer_indices") or []
    both = config.text("model_type") == "falcon_h1"
    names = ("n_heads", "d_head", "n_groups", "d_state", "d_conv")
    read_mha(config)  # The attention fields are understood even if no layer attends.
    return stack(
        config,
        lambda index: "hybrid" if both else "full" if index in attending else "state",
        state=lambda: states.mamba2(config, *(f"mamba_{name}" for name in names)),
    )


@family("mamba2")
def _mamba2(config: Config) -> Stack:
    config.ignore("^chunk_size$")
    names = ("num_heads", "head_dim", "n_groups", "state_size", "conv_kernel")
    return stack(config, lambda _: "state", state=lambda: states.mamba2(config, *names))


@family("mamba falcon_mamba")
def _mamba(config: Config) -> Stack:
    config.ignore("^(use_(falcon_)?mambapy|ssm_cfg|d_inner)$")
    # Where the two disagree, as in Falcon Mamba, the weights follow intermediate_size.
    channels = config.size("intermediate_size", default=_expanded(config, "expand"))
    sizes = channels, config.size("state_size"), config.size("conv_kernel")
    return stack(config, lambda _: "state", state=lambda: states.mamba1(config, *sizes))


@family("jamba zamba")
def _jamba(config: Config) -> Stack:
    config.ignore("mamba")
    sizes = _expanded(config, "mamba_expand"), *map(config.size, ("mamba_d_state", "mamba_d_conv"))
    lead, kind = (3, "hybrid") if config.text("model_type") == "zamba" else (0, "full")

    def pattern(index: int) -> str:
        period, offset = config.size("attn_layer_period"), config.size("attn_layer_offset", low=0)
        attends = (index - lead) % period == offset if index >= lead else index == lead - 1
        return kind if attends else "state"

    if lead:
        config = _wide_heads(config)
    return stack(config, pattern, state=lambda: states.mamba1(config, *sizes))


@family("zamba2")
def _zamba2(config: Config) -> Stack:
    config.ignore("mamba|^(chunk_size|hybrid_layer_ids|num_query_groups)$")
    width = _expanded(config, "mamba_expand") // config.size("n_mamba_heads")
    config = _wide_heads(config).override({"mamba_headdim": width})
    names = ("n_mamba_heads", "mamba_headdim", "mamba_ngroups", "mamba_d_state", "mamba_d_conv")
    pattern = listed(config, KINDS, "layers_block_type")
    return stack(config, pattern, state=lambda: states.mamba2(config, *names))


@family("lfm2 lfm2_moe lfm3")
def _short_convolution(config: Config) -> Stack:
    config.ignore("^conv_(dim|dim_out|use_xavier)")
    conv = states.conv_window(config.size(*HIDDEN_SIZE), config.size("conv_L_cache", low=2))
    attending = config.sizes("full_attn_idxs")
    if attending is None and not config.has(*LAYER_TYPES):
        raise config.error("layer_types", "is missing, as is `full_attn_idxs`")
    return stack(
        config,
        lambda index: "full" if index in (attending or ()) else "state",
        state=lambda: RecurrentState(conv, None),
    )


@family("minimax minimax_m1 minimax_m2 minimax_text_01")
def _lightning(config: Config) -> Stack:
    config.ignore("^linear_attn_(alpha|beta)_factor$")
    if config.text("model_type") == "minimax_m2" and not config.has("attn_type_list"):
        return stack(config)
    shape = config.size(*NUM_HEADS), head_dim(config), head_dim(config)
    return stack(
        config,
        listed(config, {0: "state", 1: "full"}, "attn_type_list"),
        state=lambda: RecurrentState((), states.temporal(config, *shape)),
        full_means="window" if has_window(config) else "full",
    )


@family("recurrent_gemma")
def _griffin(config: Config) -> Stack:
    width = config.size("lru_width", *HIDDEN_SIZE)
    kinds = config.choices(
        {"recurrent": "state", "attention": "window"}, "block_types", "_block_types"
    )
    if not kinds:
        raise config.error("block_types", "is missing or empty")
    conv = states.conv_window(width, config.size("conv1d_width"))
    return stack(
        config.override({"sliding_window": config.size("attention_window_size")}),
        lambda index: kinds[index % len(kinds)],
        state=lambda: RecurrentState(conv, states.temporal(config, width)),
    )


def _expanded(config: Config, factor: str) -> int:
    return int(config.size(*HIDDEN_SIZE) * config.number(factor, 2))


def _wide_heads(config: Config) -> Config:
    """Zamba attends over the hidden state and the embedding, side by side."""
    width = 2 * config.size(*HIDDEN_SIZE) // config.size(*NUM_HEADS)
    return config.override({"head_dim": config.size("attention_head_dim", default=width)})
