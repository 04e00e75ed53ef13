"""Reads what an attention layer stores, from the fields that most families share."""

from kvjax.planning.formats import MHA, MLA
from kvjax.planning.hf.config import Config
from kvjax.planning.hf.rope import yarn_correction
from kvjax.planning.retention import Retention

HIDDEN_SIZE = ("hidden_size", "d_model", "n_embd", "n_embed", "embed_dim", "emb_dim")
NUM_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
NUM_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "num_attention_groups")
HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels", "d_kv")


def head_dim(config: Config) -> int:
    if config.has(*HEAD_DIM):
        return config.size(*HEAD_DIM)
    for names in (HIDDEN_SIZE, NUM_HEADS):
        if not config.has(*names):
            raise config.error(
                names[0], "is missing or null, and so is `head_dim`, which would follow from it"
            )
    hidden_size, num_heads = config.size(*HIDDEN_SIZE), config.size(*NUM_HEADS)
    if hidden_size < num_heads:
        raise config.error("head_dim", f"is missing, and {hidden_size} // {num_heads} heads is 0")
    return hidden_size // num_heads


def read_mha(config: Config) -> MHA:
    config.has(*NUM_HEADS)
    width = head_dim(config)
    num_kv_heads = config.size(*(NUM_KV_HEADS if config.has(*NUM_KV_HEADS) else NUM_HEADS))
    return MHA(num_kv_heads, width, config.size("v_head_dim", default=width))


def read_attention(config: Config, *, indexed: bool = False) -> MHA | MLA:
    """MLA where a latent rank is given, and otherwise keys and values per head."""
    if not (config.has("kv_lora_rank") and config.flag("use_mla", True)):
        if indexed:
            raise config.unsupported("layer_types", "indexed_attention")
        if not config.flag("use_mla", True):
            config.ignore("^qk_(rope|nope)_head_dim$")
        return read_mha(config)
    # These size the heads that are computed from the latent row, which is all that is stored.
    config.has(
        *NUM_HEADS, *NUM_KV_HEADS, *HEAD_DIM, "v_head_dim", "qk_head_dim", "qk_nope_head_dim"
    )
    rank, rope = config.size("kv_lora_rank"), config.size("qk_rope_head_dim", low=0)
    if not indexed:
        return MLA(rank, rope)
    config.has("index_n_heads")
    return MLA(rank, rope, config.size("index_head_dim", default=128), config.size("index_topk"))


def softmax_scale(config: Config) -> float | None:
    """MLA's scale: that of the heads which the latent row stands for, and YaRN's correction."""
    if config.has("qk_nope_head_dim"):
        width = config.size("qk_nope_head_dim", low=0) + config.size("qk_rope_head_dim", low=0)
    else:
        width = config.size("qk_head_dim", default=0, low=0)
    if not width:
        return None
    is_plain = config.text("model_type") in ("dots3_note", "glm5_next", "kimi_linear")
    return width**-0.5 * (1 if is_plain else yarn_correction(config))


def read_retention(config: Config, kind: str) -> Retention:
    if kind == "window":
        return Retention("window", config.size("sliding_window"))
    if kind == "chunked":
        return Retention("chunked", config.size("attention_chunk_size"))
    return Retention()
