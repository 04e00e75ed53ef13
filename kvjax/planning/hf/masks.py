"""Reads where a model's tokens attend to later ones.

The model that wraps a language model often builds its mask, so these functions take both the
`whole` config and the language model's.
"""

import dataclasses
from collections.abc import Sequence

from kvjax.planning.hf.config import Config
from kvjax.planning.layers import LayerSpec

_NOT_CAUSAL = (
    # The whole prompt attends both ways.
    *("paligemma", "colpali", "pi0", "pi05", "cpmant"),
    # An image attends to the images that follow it.
    "molmo2",
    # Every token attends both ways.
    *("llada", "dream", "llama_bidirec"),
)
_BIDIRECTIONAL_IMAGES = ("gemma3", "shieldgemma2", "git", "molmo3")


def is_causal(whole: Config, config: Config) -> bool:
    """Whether no token attends to a later one, other than within one image."""
    return not (
        whole.keyword("model_type") in _NOT_CAUSAL
        or _attends_both_ways(config) == "all"
        or config.flag("prefix_lm")
        or config.section("attn_config").flag("prefix_lm")
        or config.flag("position_encoding_2d")  # The first ChatGLM, which is a prefix LM.
        or not config.flag("is_causal", True)
        or not config.flag("causal", True)
    )


def mark_images(
    layers: Sequence[LayerSpec], whole: Config, config: Config
) -> tuple[LayerSpec, ...]:
    """The layers, with `bidirectional_images` set in those where it holds."""
    if whole.keyword("model_type") not in _BIDIRECTIONAL_IMAGES and (
        _attends_both_ways(config) != "vision"
    ):
        return tuple(layers)
    windows_only = config.text("model_type") == "gemma4"
    return tuple(
        dataclasses.replace(layer, bidirectional_images=True)
        if layer.attention and (layer.retention.is_local or not windows_only)
        else layer
        for layer in layers
    )


def _attends_both_ways(config: Config) -> str:
    """What Gemma's switch says: "all", "vision" or "" for nothing."""
    name, value = config.find("use_bidirectional_attention")
    if value not in (None, False, True, "all", "vision"):
        raise config.unsupported(name, value)
    return "all" if value is True else value or ""
