"""Families that pool their keys, or choose among them by index keys of their own."""

import dataclasses

from kvjax.planning.formats import MLA
from kvjax.planning.hf import states
from kvjax.planning.hf.attention import NUM_HEADS, NUM_KV_HEADS, read_mha
from kvjax.planning.hf.config import Config
from kvjax.planning.hf.families.registry import family
from kvjax.planning.hf.stack import NUM_MTP_LAYERS, Stack, every, num_layers, read_layer, stack
from kvjax.planning.layers import LayerSpec, Role
from kvjax.planning.limits import MAX_LAYERS
from kvjax.planning.retention import Retention
from kvjax.planning.side_formats import IndexKeys

_WINDOW, _SPARSE, _HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)


@family("deepseek_v4")
def _deepseek_v4(config: Config) -> Stack:
    """Every layer has a window. Most also have entries, each pooled from several tokens."""
    config.has(*NUM_HEADS, "compress_rope_theta")
    if config.size(*NUM_KV_HEADS, default=1) != 1:
        raise config.unsupported(*config.find(*NUM_KV_HEADS))
    width = config.size("head_dim")
    rope = int(width * config.number("partial_rotary_factor", 64 / 512))
    if not config.has("partial_rotary_factor"):
        rope = config.size("qk_rope_head_dim", default=rope, low=0)
    config.has("qk_rope_head_dim")
    row = MLA(width - rope, rope, rope_in_value=True)
    rates = config.section("compress_rates")
    sparse = config.size("compress_rate_csa", default=rates.size(_SPARSE, default=4), low=2)
    heavy = config.size("compress_rate_hca", default=rates.size(_HEAVY, default=128), low=2)
    keys = IndexKeys(config.size("index_head_dim"), config.size("index_topk"), "entries", fp8=True)

    def overlapping(name: str, format: MLA | IndexKeys, dim: int) -> Role:
        """A token gives values and logits, for its own row and for the next."""
        return Role(name, format, tokens_per_row=sparse, input_dim=4 * dim, overlap_tokens=sparse)

    roles = {
        _WINDOW: (),
        _SPARSE: (overlapping("entries", row, width), overlapping("index", keys, keys.dim)),
        _HEAVY: (Role("entries", row, tokens_per_row=heavy, input_dim=2 * width),),
    }
    window = Retention("window", config.size("sliding_window"))
    by_kind = {
        kind: LayerSpec(row, window, softmax_scale=width**-0.5, extra_roles=own)
        for kind, own in roles.items()
    }
    count, num_mtp = num_layers(config), config.size(*NUM_MTP_LAYERS, default=0, low=0)
    kinds = _v4_kinds(config, count)
    mtp_kinds = [*kinds[count:], *[_WINDOW] * MAX_LAYERS][: min(num_mtp, MAX_LAYERS)]
    return Stack([by_kind[kind] for kind in kinds[:count]], [by_kind[kind] for kind in mtp_kinds])


def _v4_kinds(config: Config, count: int) -> list[str]:
    """The kind of each layer, and then perhaps of the prediction layers."""
    by_ratio = config.choices({0: _WINDOW, 4: _SPARSE, 128: _HEAVY}, "compress_ratios")
    named = config.choices({kind: kind for kind in (_WINDOW, _SPARSE, _HEAVY)}, "layer_types")
    name, kinds = ("compress_ratios", by_ratio) if named is None else ("layer_types", named)
    if kinds is None:
        return [_SPARSE if index > 2 and index % 2 else _HEAVY for index in range(count)]
    if len(kinds) < count:
        raise config.error(name, f"has {len(kinds)} entries for {count} layers")
    return kinds


@family("qwen4 qwen4_moe qwen4_exp")
def _qwen4(config: Config) -> Stack:
    """Gated delta layers, and attention over the tokens whose mean index key scores best."""
    if config.sizes("ple_layer_ids"):  # These layers keep n-grams and a convolution of their own.
        raise config.unsupported(*config.find("ple_layer_ids"))
    config.ignore("^(ple_|heads_per_ngram$|number_of_conv_states$|indexer_n_heads$)")
    if config.size("indexer_kv_heads", default=1) != 1:
        raise config.unsupported(*config.find("indexer_kv_heads"))
    keys = IndexKeys(config.size("indexer_head_dim"), config.size("indexer_budget"))
    index = _pooled(keys, config.size("indexer_compress_ratio"), keys.dim)
    return stack(
        config,
        lambda layer: every(config.size("full_attention_interval", default=4), "state")(layer),
        state=lambda: states.gated_delta(config),
        full_means="indexed",
        indexed=lambda own: LayerSpec(read_mha(own), extra_roles=(index,)),
    )


@family("glm5_next")
def _glm5_next(config: Config) -> Stack:
    """KDA layers, and MLA over the tokens whose pooled index key scores best."""
    config.ignore("^linear_lower_bound$")
    keys = IndexKeys(
        config.size("index_head_dim"),
        config.size("index_topk"),
        keeps_tail=config.flag("index_kpool_always_select_tail", True),
    )
    index = _pooled(keys, config.size("index_kpool"), 2 * keys.dim)
    sizes = states.delta_attention_sizes(config)
    return stack(
        config,
        every(4, "state"),
        state=lambda: states.delta_attention(config, *sizes),
        full_means="indexed",
        indexed=lambda own: dataclasses.replace(read_layer(own, "full"), extra_roles=(index,)),
    )


@family("minimax_m3 minimax_m3_vl")
def _minimax_m3(config: Config) -> Stack:
    """Each KV head attends to the blocks of tokens that its own index head chooses."""
    old = config.section("sparse_attention_config")
    if old.size("sparse_init_block", default=0, low=0):
        raise old.unsupported(*old.find("sparse_init_block"))
    if old.keyword("sparse_score_type", default="max") != "max":
        raise old.unsupported(*old.find("sparse_score_type"))

    def size(name: str, old_name: str, default: int, low: int = 1) -> int:
        return old.size(old_name, default=config.size(name, default=default, low=low), low=low)

    block = size("index_block_size", "sparse_block_size", 128, low=2)
    keys = IndexKeys(
        size("index_head_dim", "sparse_index_dim", 128),
        size("index_topk_blocks", "sparse_topk_blocks", 16) * block,
        block_size=block,
        local_blocks=size("index_local_blocks", "sparse_local_block", 1, low=0),
    )
    kinds = old.choices({0: "full", 1: "indexed"}, "sparse_attention_freq")
    if kinds is not None and len(kinds) != num_layers(config):
        raise old.error("sparse_attention_freq", f"must have {num_layers(config)} entries")
    if kinds and not old.flag("use_sparse_attention", True):
        raise old.unsupported("use_sparse_attention", False)
    return stack(
        config,
        None if kinds is None else kinds.__getitem__,
        indexed=lambda own: LayerSpec(read_mha(own), extra_roles=(Role("index", keys),)),
    )


def _pooled(keys: IndexKeys, tokens_per_row: int, input_dim: int) -> Role:
    input_dim *= tokens_per_row > 1
    return Role("index", keys, tokens_per_row=tokens_per_row, input_dim=input_dim)
