"""A Tunix model as the engine's: its config, and its weights rearranged on the device."""

import functools
import importlib.metadata
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

import kvjax
from kvjax.engine.config import ModelConfig
from kvjax.engine.layers import Weight
from kvjax.engine.model import Llama

_FAMILIES = {"Llama3": "llama", "Qwen2": "qwen2", "Qwen3": "qwen3"}
_TESTED_VERSION = "0.1.8"
_LLAMA3_THETA = 1_000_000
"""What the tested version's `Llama3` computes with. It never reads its config's `rope_theta`."""

_EMBEDDING = "model.embed_tokens.weight"
_SOURCES = {
    _EMBEDDING: ("embedder.input_embedding",),
    "model.norm.weight": ("final_norm.w",),
    "lm_head.weight": ("lm_head.w",),
    "input_layernorm.weight": ("input_layernorm.w",),
    "self_attn.qkv_proj.weight": ("attn.q_proj.w", "attn.k_proj.w", "attn.v_proj.w"),
    "self_attn.qkv_proj.bias": ("attn.q_bias", "attn.k_bias", "attn.v_bias"),
    "self_attn.q_norm.weight": ("attn.q_norm.w",),
    "self_attn.k_norm.weight": ("attn.k_norm.w",),
    "self_attn.o_proj.weight": ("attn.o_proj.w",),
    "post_attention_layernorm.weight": ("post_attention_layernorm.w",),
    "mlp.gate_up_proj.weight": ("mlp.gate_proj.kernel", "mlp.up_proj.kernel"),
    "mlp.down_proj.weight": ("mlp.down_proj.kernel",),
}
"""For each of the engine's weights, the parameters that it is made of."""


def named_arrays(state: nnx.State) -> dict[str, jax.Array]:
    """A state's arrays, by names such as `layers.0.attn.q_proj.w`."""
    flat = nnx.traversals.flatten_mapping(nnx.to_pure_dict(state))
    return {".".join(map(str, path)): array for path, array in flat.items()}


def read_config(actor: Any, context_len: int, dtype: Any) -> tuple[ModelConfig, np.dtype]:
    """The engine's config for `actor`, and the type to compute in: `dtype`, else the actor's."""
    names = [each.__name__ for each in type(actor).__mro__ if each.__module__.startswith("tunix.")]
    family = next((_FAMILIES[name] for name in names if name in _FAMILIES), None)
    if family is None or getattr(actor.config, "num_experts", None):
        raise kvjax.UnsupportedError(
            f"kvjax's rollouts run Tunix's {', '.join(_FAMILIES)} without experts; "
            f"this {type(actor).__name__} is none of them."
        )
    if family == "llama" and importlib.metadata.version("google-tunix") != _TESTED_VERSION:
        warnings.warn(
            f"kvjax runs Llama3 with a rope_theta of {_LLAMA3_THETA:,}, as Tunix {_TESTED_VERSION} "
            "does. This is another version: check that the log-probabilities match the trainer's.",
            stacklevel=2,
        )
    given = actor.config
    if dtype is None:
        dtype = getattr(given, "dtype", actor.embedder.input_embedding.dtype)
    dtype = np.dtype(dtype)
    if dtype.name not in ("float32", "bfloat16", "float16"):
        raise kvjax.InvalidArgumentError(
            f"data_type must be float32, bfloat16 or float16, not {dtype.name}."
        )
    fields = {
        "model_type": family,
        "num_hidden_layers": given.num_layers,
        "vocab_size": given.vocab_size,
        "hidden_size": given.embed_dim,
        "intermediate_size": given.hidden_dim,
        "num_attention_heads": given.num_heads,
        "num_key_value_heads": given.num_kv_heads,
        "head_dim": given.head_dim,
        "rms_norm_eps": given.norm_eps,
        "rope_theta": _LLAMA3_THETA if family == "llama" else given.rope_theta,
        "tie_word_embeddings": not hasattr(actor, "lm_head"),
        "max_position_embeddings": context_len,
    }
    return ModelConfig.from_hf(fields, dtype.name), dtype


def convert(
    params: Mapping[str, jax.Array], config: ModelConfig, dtype: np.dtype, mesh: Mesh
) -> Llama:
    """Copy `params` to the devices of `mesh`, one weight at a time and never through the host.

    The result shares no buffer with `params`, so the trainer may donate those.
    """
    unused = dict(params)

    def take(name: str, axis: int | None) -> jax.Array:
        if name not in unused:
            raise kvjax.InvalidArgumentError(f"The trainer's parameters lack {name}.")
        array = unused.pop(name)
        return _move(array, _sharding(mesh, array.shape, axis))

    def load(weight: Weight) -> jax.Array:
        # Tunix keeps a matrix as [in, out], and the engine as [out, in]. Heads have an own axis.
        transposed = len(weight.shape) == 2 and weight.name != _EMBEDDING
        axis = weight.split_axis
        source_axis = 1 - axis if transposed and axis is not None else axis
        prefixes = [""] if weight.layers is None else [f"layers.{i}." for i in weight.layers]
        layers = [[take(p + name, source_axis) for name in _SOURCES[weight.name]] for p in prefixes]
        if any(sum(part.size for part in parts) != np.prod(weight.shape) for parts in layers):
            raise kvjax.InvalidArgumentError(
                f"The trainer's {', '.join(_SOURCES[weight.name])} do not fit the model's config."
            )
        groups = config.mlp_groups if weight.name.startswith("mlp") else config.num_kv_heads
        shape = weight.shape if weight.layers is None else (len(layers), *weight.shape)
        axis = None if axis is None else axis + len(shape) - len(weight.shape)
        return _assemble(layers, shape, transposed, groups, dtype, _sharding(mesh, shape, axis))

    model = Llama(config, load)
    if unused:
        raise kvjax.UnsupportedError(
            f"The engine has no place for {len(unused)} of the trainer's parameters, such as "
            f"{next(iter(unused))}. It runs the plain model: no LoRA and no quantisation."
        )
    return model


def _move(array: jax.Array, target: Sharding) -> jax.Array:
    """`device_put` alone goes through the host, unless `target`'s shards exist already."""
    source = array.sharding
    if not source.is_fully_replicated:
        assert isinstance(source, NamedSharding)
        on_device = jax.device_put(array, source.with_memory_kind("device"))
        array = _gatherer(source.mesh)(on_device)
    copies = array.addressable_shards
    nearest = next((copy for copy in copies if copy.device in target.device_set), copies[0])
    whole = jax.device_put(
        nearest.data, make_single_device_sharding(nearest.device, memory_kind="device")
    )
    return jax.device_put(whole, target)


@functools.lru_cache(maxsize=8)
def _gatherer(mesh: Mesh) -> Any:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _assemble(
    layers: list[list[jax.Array]],
    shape: tuple[int, ...],
    transposed: bool,
    groups: int,
    dtype: np.dtype,
    sharding: Sharding,
) -> jax.Array:
    def join(parts: list[jax.Array]) -> jax.Array:
        if transposed:
            parts = [part.reshape(shape[-1], -1).T for part in parts]
        if len(parts) == 1:
            return parts[0]
        # A fused weight's rows go by group, each with its share of every part.
        return jnp.concatenate([part.reshape(groups, -1) for part in parts], axis=1)

    array = jnp.stack([join(parts) for parts in layers]).reshape(shape).astype(dtype)
    return jax.lax.with_sharding_constraint(array, sharding)


def _sharding(mesh: Mesh, shape: tuple[int, ...], axis: int | None) -> Sharding:
    if mesh.size == 1:
        return make_single_device_sharding(mesh.devices.item())
    if axis is None or shape[axis] % mesh.size:
        return NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, "tp"))
