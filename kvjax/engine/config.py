"""What the engine's model needs to know beyond the cache's `ModelSpec`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import kvjax
from kvjax.engine.rope import Rope

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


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
        is_silu = config.get("hidden_act", "silu") in ("silu", "swish")
        if not is_silu or config.get("quantization_config"):
            raise kvjax.UnsupportedError("The engine runs unquantised models with SiLU only.")
        if config.get("is_causal") is False:
            raise kvjax.UnsupportedError("The engine runs causal models only; is_causal is false.")
        spec = kvjax.ModelSpec.from_hf(dict(config))
        # KV depends on the dtype that the model runs in, which need not be the config's.
        spec = dataclasses.replace(spec, config_digest=spec.config_digest + dtype)
        try:
            return cls._read(config, spec)
        except kvjax.KVJaxError:
            raise
        except KeyError as error:
            raise kvjax.ConfigError(f"The config lacks the field {error}.") from error
        except (TypeError, ValueError, ArithmeticError) as error:
            raise kvjax.ConfigError(f"The config's rope or norm is malformed: {error}.") from error

    @classmethod
    def _read(cls, config: Mapping[str, Any], spec: kvjax.ModelSpec) -> "ModelConfig":
        family, attention = config["model_type"], spec.layers[0].attention
        assert isinstance(attention, kvjax.MHA)
        num_heads = _size(config, "num_attention_heads")
        if num_heads % attention.num_kv_heads or attention.head_dim % 2:
            raise kvjax.ConfigError(
                "num_attention_heads must be a multiple of num_key_value_heads, and head_dim even."
            )
        bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
        return cls(
            spec=spec,
            vocab_size=_size(config, "vocab_size"),
            hidden_size=_size(config, "hidden_size"),
            mlp_size=_size(config, "intermediate_size"),
            num_heads=num_heads,
            num_kv_heads=attention.num_kv_heads,
            head_dim=attention.head_dim,
            norm_eps=float(config.get("rms_norm_eps", 1e-6)),
            rope=Rope.from_hf(config, attention.head_dim),
            qkv_bias=bias or family == "qwen2",
            out_bias=bias,
            mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
            qk_norm=family == "qwen3",
            tied_embeddings=bool(config.get("tie_word_embeddings")),
        )


def _size(config: Mapping[str, Any], key: str) -> int:
    value = config[key]
    if type(value) is not int or not 0 < value <= 2**24:
        raise kvjax.ConfigError(f"{key} must be an integer from 1 to {2**24}, not {value!r}.")
    return value
