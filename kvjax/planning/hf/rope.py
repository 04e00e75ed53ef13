"""Reads what rotary positions mean for the cache: its length, its sharing and MLA's scale."""

import math
from collections.abc import Mapping

from kvjax.planning.hf.config import Config

_ORIGINAL_LEN = "original_max_position_embeddings"


def context_factor(config: Config) -> float:
    """By how much rope scaling extends a length that does not already include it."""
    rope = _settings(config)
    is_included = (
        rope.has(_ORIGINAL_LEN)
        or config.has(_ORIGINAL_LEN)
        or _kind(rope) == "llama3"
        or config.text("model_type").startswith("gemma")
    )
    return 1 if is_included else max(1, rope.number("factor", 1))


def fixed_len(config: Config) -> int | None:
    """The length beyond which a sequence's rope depends on its length, if there is one."""
    rope = _settings(config)
    by_layer_type = [
        rope.section(name) for name in rope.names("") if isinstance(rope.fields[name], Mapping)
    ]
    lengths = [_fixed_len(config, settings) for settings in (rope, *by_layer_type)]
    if config.flag("use_dynamic_ntk"):  # The first Qwen.
        lengths.append(config.size("seq_length", "max_position_embeddings"))
    return min(filter(None, lengths), default=None)


def yarn_correction(config: Config) -> float:
    """What MLA multiplies its softmax scale by, to keep attention as sharp under scaled rope."""
    rope = _settings(config)
    if _kind(rope) == "default" or not rope.find("mscale_all_dim")[1]:
        return 1
    stretch = max(1, rope.number("factor", 1))
    return (1 + 0.1 * rope.number("mscale_all_dim", 1) * math.log(stretch)) ** 2


def _fixed_len(config: Config, rope: Config) -> int | None:
    if "dynamic" in _kind(rope) and not rope.has("alpha"):  # Hunyuan's alpha fixes the base.
        return config.size("max_position_embeddings")
    # LongRoPE also goes by the names "su" and, in Phi-3, "yarn", so its fields identify it.
    if _kind(rope) == "longrope" or rope.has("long_factor", "long_mscale"):
        if config.has(_ORIGINAL_LEN):
            return config.size(_ORIGINAL_LEN)
        return rope.size(_ORIGINAL_LEN, default=config.size("max_position_embeddings"))
    return None


def _settings(config: Config) -> Config:
    return config.section("rope_scaling", "rope_parameters")


def _kind(rope: Config) -> str:
    return rope.keyword("rope_type", "type", default="default")
