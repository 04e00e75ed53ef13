"""What the engine's model needs to know beyond the cache's `ModelSpec`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import kvjax
from kvjax.engine.rope import Rope

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text")


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    spec: kvjax.ModelSpec
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: Rope
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool

    # Stored pages are filed under the repr, so what a new family needs goes in a subclass.
    norms_add_one: ClassVar[bool] = False
    """Whether a norm multiplies by one more than its weight."""
    gated_attention: ClassVar[bool] = False
    """Whether each query head comes with a gate for its output."""

    @property
    def query_rows(self) -> int:
        return self.num_heads * self.head_dim * (2 if self.gated_attention else 1)

    @property
    def mlp_groups(self) -> int:
        """The pieces in which the MLP's gate and up rows alternate, for tensor parallelism."""
        return math.gcd(self.mlp_size, self.num_kv_heads)

    @classmethod
    def from_hf(cls, config: Mapping[str, Any], dtype: str) -> "ModelConfig":
        """Read the config of a model that will compute in `dtype`."""
        family = config.get("model_type")
        if family not in FAMILIES:
            raise kvjax.UnsupportedError(
                f"The engine runs the model types {', '.join(FAMILIES)}; this one is {family!r}."
            )
        is_hybrid = family.startswith("qwen3_5")
        text = _qwen3_5_text(config) if is_hybrid else config
        is_silu = text.get("hidden_act", "silu") in ("silu", "swish")
        if not is_silu or any(map(_quantizes_weights, (config, text))):
            raise kvjax.UnsupportedError("The engine runs unquantised models with SiLU only.")
        if text.get("is_causal") is False:
            raise kvjax.UnsupportedError("The engine runs causal models only; is_causal is false.")
        spec = kvjax.ModelSpec.from_hf(dict(config))
        # KV depends on the dtype that the model runs in, which need not be the config's.
        spec = dataclasses.replace(spec, config_digest=spec.config_digest + dtype)
        try:
            if is_hybrid:
                return HybridConfig(**_read(text, spec), delta=_read_delta(spec))
            return cls(**_read(text, spec))
        except kvjax.KVJaxError:
            raise
        except KeyError as error:
            raise kvjax.ConfigError(f"The config lacks the field {error}.") from error
        except (TypeError, ValueError, ArithmeticError) as error:
            raise kvjax.ConfigError(f"The config's rope or norm is malformed: {error}.") from error


@dataclasses.dataclass(frozen=True)
class DeltaSizes:
    """The heads of a gated delta layer, and the width of its convolution."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def key_rows(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_rows(self) -> int:
        return self.num_value_heads * self.value_dim


@dataclasses.dataclass(frozen=True)
class HybridConfig(ModelConfig):
    """Qwen 3.5: gated delta layers among those that attend."""

    delta: DeltaSizes

    norms_add_one: ClassVar[bool] = True
    gated_attention: ClassVar[bool] = True


def _quantizes_weights(config: Mapping[str, Any]) -> bool:
    """A checkpoint may be quantised in its KV cache alone."""
    fields = config.get("quantization_config")
    if not isinstance(fields, Mapping):
        return bool(fields)
    declares_kv = fields.get("kv_cache_scheme") or fields.get("kv_cache_quant_algo")
    return bool(
        fields and (not declares_kv or fields.get("config_groups") or fields.get("quant_algo"))
    )


def _qwen3_5_text(config: Mapping[str, Any]) -> dict[str, Any]:
    """The text model's fields. Published configs nest them beside those of a vision tower."""
    text = config.get("text_config", config)
    if not isinstance(text, Mapping):
        raise kvjax.ConfigError(f"text_config must be an object, not {text!r}.")
    is_tied = text.get("tie_word_embeddings") or config.get("tie_word_embeddings")
    fixed = {"model_type": "qwen3_5_text", "tie_word_embeddings": is_tied}
    return {"partial_rotary_factor": 0.25, **text, **fixed}


def _read(config: Mapping[str, Any], spec: kvjax.ModelSpec) -> dict[str, Any]:
    """The fields of `ModelConfig`."""
    family = config["model_type"]
    attention = next((layer.attention for layer in spec.layers if layer.attention), None)
    if not isinstance(attention, kvjax.MHA):
        raise kvjax.UnsupportedError("The engine needs at least one layer that attends.")
    num_heads = _size(config, "num_attention_heads")
    if num_heads % attention.num_kv_heads or attention.head_dim % 2:
        raise kvjax.ConfigError(
            "num_attention_heads must be a multiple of num_key_value_heads, and head_dim even."
        )
    bias = family not in ("mistral", "qwen2") and bool(config.get("attention_bias"))
    return {
        "spec": spec,
        "vocab_size": _size(config, "vocab_size"),
        "hidden_size": _size(config, "hidden_size"),
        "mlp_size": _size(config, "intermediate_size"),
        "num_heads": num_heads,
        "num_kv_heads": attention.num_kv_heads,
        "head_dim": attention.head_dim,
        "norm_eps": float(config.get("rms_norm_eps", 1e-6)),
        "rope": Rope.from_hf(config, attention.head_dim, partial=family == "qwen3_5_text"),
        "qkv_bias": bias or family == "qwen2",
        "out_bias": bias,
        "mlp_bias": family == "llama" and bool(config.get("mlp_bias")),
        "qk_norm": family.startswith("qwen3"),
        "tied_embeddings": bool(config.get("tie_word_embeddings")),
    }


def _read_delta(spec: kvjax.ModelSpec) -> DeltaSizes:
    state = next((layer.state for layer in spec.layers if layer.state), None)
    if state is None or state.temporal is None or not state.conv:
        raise kvjax.UnsupportedError(
            "The engine's Qwen 3.5 needs a linear_attention layer, and a linear_conv_kernel_dim "
            "of at least 2."
        )
    (conv,), (num_value_heads, value_dim, key_dim) = state.conv, state.temporal.shape
    if num_value_heads % conv.num_groups:
        raise kvjax.ConfigError(
            "linear_num_value_heads must be a multiple of linear_num_key_heads."
        )
    return DeltaSizes(conv.num_groups, num_value_heads, key_dim, value_dim, conv.shape[1] + 1)


def _size(config: Mapping[str, Any], key: str) -> int:
    value = config[key]
    if type(value) is not int or not 0 < value <= 2**24:
        raise kvjax.ConfigError(f"{key} must be an integer from 1 to {2**24}, not {value!r}.")
    return value
