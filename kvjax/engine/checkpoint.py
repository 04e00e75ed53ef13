"""A model's saved tensors: the ones that transformers would load from the same files."""

import os
from typing import Any

import numpy as np
import safetensors

import kvjax
from kvjax.engine.config import HybridConfig, ModelConfig

Source = str | os.PathLike[str] | kvjax.ModelFiles

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SCALE_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "{0}_cache.scale", "attn.{0}_scale", "kv_scale")


def open_files(source: Source) -> kvjax.ModelFiles:
    return source if isinstance(source, kvjax.ModelFiles) else kvjax.ModelFiles(source)


class Checkpoint:
    """The tensors of one safetensors file, or of the shards that an index lists."""

    def __init__(self, files: kvjax.ModelFiles, config: ModelConfig) -> None:
        self._name, self._config = files.name, config
        self._fused = _fused_weights(config)
        if files.find("adapter_config.json"):
            raise kvjax.UnsupportedError(
                f"{files.name} holds a PEFT adapter, which the engine does not apply. Merge it "
                "into the weights with `merge_and_unload`, and save the result to a new folder."
            )
        self._stored: dict[str, tuple[Any, str]] = {}
        """For each tensor, its open file and its key there."""
        for path in map(files.require, _weight_files(files)):
            try:
                file: Any = safetensors.safe_open(path, framework="numpy")
            except (OSError, safetensors.SafetensorError) as error:
                raise kvjax.ConfigError(f"Cannot read the weights in {path}: {error}.") from error
            for key in file.keys():  # noqa: SIM118
                # A model that was saved without its head has no "model." in its keys.
                name = key if key.startswith(("model.", "lm_head.")) else f"model.{key}"
                self._stored[name.replace("model.language_model.", "model.")] = file, key
        if config.tied_embeddings and _HEAD in self._stored:
            self._stored.setdefault(_EMBEDDING, self._stored[_HEAD])

    def has_own_head(self) -> bool:
        """Whether the head is not the embedding. A stored head that differs overrides a tie."""
        if not self._config.tied_embeddings:
            return True
        shape = (self._config.vocab_size, self._config.hidden_size)
        return _HEAD in self._stored and not np.array_equal(
            self.read(_HEAD, shape), self.read(_EMBEDDING, shape)
        )

    def kv_scales(self) -> tuple[tuple[float, ...], ...] | None:
        """`Llama.kv_scales`, if the config declares an fp8 cache."""
        if self._config.spec.declared_kv_dtype != "fp8_e4m3":
            return None
        layers = range(len(self._config.spec.layers))
        return tuple(tuple(self._kv_scale(layer, kind) for layer in layers) for kind in "kv")

    def _kv_scale(self, layer: int, kind: str) -> float:
        """Exporters leave out a scale of 1. Of one for each head, the largest suits them all."""
        names = (f"model.layers.{layer}.self_attn.{name.format(kind)}" for name in _SCALE_NAMES)
        if (name := next((name for name in names if name in self._stored), None)) is None:
            return 1.0
        file, key = self._stored[name]
        scales = file.get_tensor(key).astype(np.float32)
        if not scales.size or not (np.isfinite(scales) & (scales > 0)).all():
            raise kvjax.ConfigError(f"{name} of {self._name} must be positive, not {scales}.")
        return float(scales.max())

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if (module := name.split(".")[-2]) in self._fused:
            return self._join(name, module, shape)
        if name not in self._stored:
            raise kvjax.ConfigError(f"The weights of {self._name} lack {name}.")
        file, key = self._stored[name]
        header = file.get_slice(key)
        found, dtype = tuple(header.get_shape()), header.get_dtype()
        if found != shape or dtype not in ("F64", "F32", "F16", "BF16"):
            raise kvjax.ConfigError(
                f"{name} is {dtype} {found}; the config calls for unquantised floats {shape}."
            )
        return file.get_tensor(key)

    def _join(self, name: str, fused: str, shape: tuple[int, ...]) -> np.ndarray:
        """Read the parts of a fused weight, and deal their rows out to its groups."""
        groups, parts = self._fused[fused]
        pieces = []
        for part, rows in parts.items():
            tensor = self.read(name.replace(fused, part), (sum(rows), *shape[1:]))
            pieces += [each.reshape(groups, -1) for each in np.split(tensor, np.cumsum(rows[:-1]))]
        return np.concatenate(pieces, axis=1).reshape(shape)


def _fused_weights(config: ModelConfig) -> dict[str, tuple[int, dict[str, list[int]]]]:
    """For each weight that the model keeps in groups: how many, and its stored parts.

    A part consists of sections of so many rows, and each group takes its share of every section.
    """
    kv, mlp = [config.num_kv_heads * config.head_dim], [config.mlp_size]
    attention = {"q_proj": [config.query_rows], "k_proj": kv, "v_proj": kv}
    fused = {
        "qkv_proj": (config.num_kv_heads, attention),
        "gate_up_proj": (config.mlp_groups, {"gate_proj": mlp, "up_proj": mlp}),
    }
    if isinstance(config, HybridConfig):
        sizes = config.delta
        qkv, gates = [sizes.key_rows, sizes.key_rows, sizes.value_rows], [sizes.num_value_heads]
        parts = {"in_proj_qkv": qkv, "in_proj_z": qkv[2:], "in_proj_b": gates, "in_proj_a": gates}
        fused["in_proj_qkvzba"] = sizes.num_key_heads, parts
        fused["conv_qkv"] = sizes.num_key_heads, {"conv1d": qkv}
    return fused


def _weight_files(files: kvjax.ModelFiles) -> list[str]:
    """The file that the config names, else the single file, else the shards of the index."""
    name = files.config.get("transformers_weights")
    if name is None:
        name = next(filter(files.find, (_SINGLE_FILE, _INDEX)), None)
    if not isinstance(name, str):
        raise kvjax.ConfigError(
            f"Found no {_SINGLE_FILE} or {_INDEX} for {files.name}. The engine reads only "
            "safetensors; transformers' `save_pretrained` converts other formats."
        )
    if not name.endswith(".index.json"):
        return [name]
    path = files.require(name)
    shards = files.read_json(name).get("weight_map")
    if not isinstance(shards, dict):
        raise kvjax.ConfigError(f"{path} has no weight_map.")
    return sorted(set(map(str, shards.values())))
