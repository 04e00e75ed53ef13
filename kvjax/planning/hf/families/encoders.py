"""Encoders, and decoders that attend to an encoder's output."""

import dataclasses

from kvjax.planning.hf.attention import (
    read_mha,
)
from kvjax.planning.hf.config import Config
from kvjax.planning.hf.families.registry import family
from kvjax.planning.hf.stack import Stack, num_layers, stack
from kvjax.planning.layers import LayerSpec


@family(
    "albert bert big_bird camembert data2vec-text deberta deberta-v2 distilbert electra ernie "
    "megatron-bert modernbert mpnet nomic_bert rembert roberta roberta-prelayernorm roc_bert "
    "roformer xlm-roberta xlm-roberta-xl xmod bert-generation"
)
def encoder(config: Config) -> Stack:
    """Every token sees every other, so nothing can be kept, unless it is set up as a decoder."""
    if config.flag("is_decoder"):
        return stack(config)
    config.ignore("")
    return Stack([LayerSpec()] * num_layers(config), [])


def encoder_decoder(config: Config) -> Stack:
    """The decoder's layers, which hold their own tokens and the encoder's output."""
    config.ignore("^(add_cross_attention|attention_window|conv_|median_filter)")
    if config.has("decoder", "decoder_config"):
        raise config.unsupported(config.find("decoder", "decoder_config")[0], "a separate model")
    renamed = {
        "num_hidden_layers": ("decoder_layers", "num_decoder_layers", "decoder_num_hidden_layers"),
        "num_attention_heads": ("decoder_attention_heads", "decoder_num_attention_heads"),
        "num_key_value_heads": ("decoder_num_key_value_heads",),
    }
    config = config.override(
        {name: config.size(*names) for name, names in renamed.items() if config.has(*names)}
    )
    names = ("max_source_positions", "max_encoder_position_embeddings", "max_position_embeddings")
    cross = read_mha(config)
    layers = [dataclasses.replace(layer, cross_attention=cross) for layer in stack(config).layers]
    return Stack(layers, [], config.size(*names, "n_positions", default=2048))


@family("mllama")
def _mllama(config: Config) -> Stack:
    """Some layers attend to the image alone. There is room for one image's tiles."""
    crossing = config.sizes("cross_attention_layers")
    if crossing is None:
        raise config.error("cross_attention_layers", "is missing")
    vision = config.section("vision_config")
    side = vision.size("image_size", default=448) // vision.size("patch_size", default=14)
    result = stack(config, lambda index: "cross" if index in crossing else "full")
    return result._replace(max_encoder_len=vision.size("max_num_tiles", default=4) * (side**2 + 1))


@family("blip")
def _blip(config: Config) -> Stack:
    raise config.unsupported("encoder_hidden_size", "cross attention of undeclared length")
