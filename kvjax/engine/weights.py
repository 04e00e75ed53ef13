"""Weights for the model: read from safetensors or drawn at random, and their digest."""

import functools
import math
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import xxhash
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

import kvjax
from kvjax.engine.checkpoint import Checkpoint, Source
from kvjax.engine.config import ModelConfig
from kvjax.engine.model import Llama, Weight

_DIGEST_CHUNK_BYTES = 256 * 2**20


def load_model(
    source: Source,
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    scan: bool | None = None,
) -> Llama:
    """Read a model from a hub id or a folder.

    `dtype` defaults to float32 on CPU and bfloat16 elsewhere. `mesh` splits the weights over its
    `"tp"` axis. `scan` chooses between one loop over stacked layers, which compiles quickly, and
    code for each layer, which is the default for large models on GPU.
    """
    checkpoint, dtype = Checkpoint(source), _compute_dtype(dtype)
    config = ModelConfig.from_hf(checkpoint.config)
    tensors = _Safetensors(checkpoint, config)

    def load(weight: Weight) -> jax.Array:
        if weight.layers is None:
            array = tensors.read(weight.name, weight.shape)
        else:
            names = [f"model.layers.{layer}.{weight.name}" for layer in weight.layers]
            array = np.stack([tensors.read(name, weight.shape) for name in names])
        return jax.device_put(array.astype(dtype, copy=False), _sharding(weight, mesh))

    return Llama(config, load, scan=scan)


def random_model(
    source: Source,
    *,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    scan: bool | None = None,
) -> Llama:
    """Draw a model's weights on the device. Only the config is read, and it may be a dict."""
    config, dtype = ModelConfig.from_hf(Checkpoint(source).config), _compute_dtype(dtype)

    def load(weight: Weight) -> jax.Array:
        seeds = [zlib.crc32(f"{seed} {i} {weight.name}".encode()) for i in weight.layers or [-1]]
        shape = weight.shape if weight.layers is None else (len(seeds), *weight.shape)
        # Norms stay near one; matrices keep the size of the activations.
        mean = float(weight.name.endswith("norm.weight"))
        spread = math.sqrt(3 / shape[-1]) if len(weight.shape) == 2 else 0.2
        draw = _drawer(shape, dtype, _sharding(weight, mesh))
        return draw(np.array(seeds, np.uint32), mean - spread, mean + spread)

    return Llama(config, load, scan=scan)


def weight_version(model: Llama) -> str:
    """A digest of the config and of every byte of the weights, as they are on the device."""
    digest = xxhash.xxh3_128(repr(model.config).encode())
    for array in jax.tree.leaves(model):
        digest.update(f"{array.dtype}{array.shape}".encode())
        rows = max(1, _DIGEST_CHUNK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            digest.update(np.asarray(array[start : start + rows]).view(np.uint8).data)
    return digest.hexdigest()


def _compute_dtype(dtype: DTypeLike | None) -> np.dtype:
    if dtype is None:
        dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    for known in (jnp.float32, jnp.bfloat16, jnp.float16):
        if dtype in (known, np.dtype(known).name) or (dtype, known) == ("bf16", jnp.bfloat16):
            return np.dtype(known)
    raise kvjax.InvalidArgumentError(f"dtype must be float32, bfloat16 or float16, not {dtype!r}.")


def _sharding(weight: Weight, mesh: Mesh | None) -> NamedSharding | None:
    if mesh is None:
        return None
    if "tp" not in mesh.axis_names or any(kind != AxisType.Auto for kind in mesh.axis_types):
        raise kvjax.InvalidArgumentError(
            "The mesh needs an automatic axis named 'tp', and no other kind of axis: "
            "jax.make_mesh((n,), ('tp',), (jax.sharding.AxisType.Auto,))."
        )
    axes: list[str | None] = [None] * len(weight.shape)
    if weight.split_axis is not None and not weight.shape[weight.split_axis] % mesh.shape["tp"]:
        axes[weight.split_axis] = "tp"
    return NamedSharding(mesh, PartitionSpec(*([] if weight.layers is None else [None]), *axes))


@functools.lru_cache(maxsize=64)
def _drawer(shape: tuple[int, ...], dtype: np.dtype, sharding: NamedSharding | None) -> Any:
    def draw(seeds: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        def one_layer(seed: jax.Array) -> jax.Array:
            part = shape[1:] if len(seeds) > 1 else shape
            return jax.random.uniform(jax.random.key(seed), part, float, low, high).astype(dtype)

        return jax.vmap(one_layer)(seeds).reshape(shape)

    return jax.jit(draw, out_shardings=sharding)


class _Safetensors:
    """The tensors of one `model.safetensors`, or of the shards that its index lists."""

    def __init__(self, checkpoint: Checkpoint, config: ModelConfig) -> None:
        self._name = checkpoint.name
        q, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        mlp = dict.fromkeys(("gate_proj", "up_proj"), config.mlp_size)
        self._fused = {
            "qkv_proj": (config.num_kv_heads, {"q_proj": q, "k_proj": kv, "v_proj": kv}),
            "gate_up_proj": (config.mlp_groups, mlp),
        }
        index = checkpoint.read_json("model.safetensors.index.json").get("weight_map")
        names = set(map(str, index.values())) if isinstance(index, dict) else {"model.safetensors"}
        self._files: dict[str, Any] = {}
        for name in sorted(names):
            if Path(name).name != name:
                raise kvjax.ConfigError(f"The weight index names {name!r}, outside its folder.")
            path = checkpoint.require(name)
            try:
                file = safetensors.safe_open(path, framework="numpy")
            except (OSError, safetensors.SafetensorError) as error:
                raise kvjax.ConfigError(f"Cannot read the weights in {path}: {error}.") from error
            self._files.update(dict.fromkeys(file.keys(), file))

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if (module := name.split(".")[-2]) in self._fused:
            return self._join(name, module, shape)
        if name not in self._files:
            raise kvjax.ConfigError(f"The weights of {self._name} lack {name}.")
        header = self._files[name].get_slice(name)
        found, dtype = tuple(header.get_shape()), header.get_dtype()
        if found != shape or dtype not in ("F32", "F16", "BF16"):
            raise kvjax.ConfigError(
                f"{name} is {dtype} {found}; the config calls for unquantised floats {shape}."
            )
        return self._files[name].get_tensor(name)

    def _join(self, name: str, fused: str, shape: tuple[int, ...]) -> np.ndarray:
        """Read the parts of a fused weight, and deal their rows out to its groups."""
        groups, parts = self._fused[fused]
        pieces = [
            self.read(name.replace(fused, part), (rows, *shape[1:])).reshape(groups, -1)
            for part, rows in parts.items()
        ]
        return np.concatenate(pieces, axis=1).reshape(shape)
