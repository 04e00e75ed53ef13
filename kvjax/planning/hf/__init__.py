"""Reads Hugging Face configs."""

from kvjax.planning.hf.source import load
from kvjax.planning.layers import MHA, LayerSpec, Retention
from kvjax.planning.spec import ModelSpec


def read_model(source: object, revision: str | None) -> ModelSpec:
    fields, name, revision = load(source, revision)
    heads = fields["num_attention_heads"]
    width = fields.get("head_dim") or fields["hidden_size"] // heads
    window = fields.get("use_sliding_window", True) and fields.get("sliding_window")
    layer = LayerSpec(
        MHA(fields.get("num_key_value_heads") or heads, width, width),
        Retention("window", window) if window else Retention(),
    )
    layers = (layer,) * fields["num_hidden_layers"]
    return ModelSpec(layers, fields["max_position_embeddings"], name, revision=revision)
