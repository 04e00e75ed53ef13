"""Weights for the model: read from safetensors or drawn at random, and their digest."""

import functools
import math
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

import kvjax
from kvjax.engine.checkpoint import Checkpoint, Source, open_files
from kvjax.engine.config import HybridConfig, ModelConfig
from kvjax.engine.layers import Loader, Weight
from kvjax.engine.model import Llama

_DIGEST_CHUNK_BYTES = 256 * 2**20


def load_model(
    source: Source,
    *,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    scan: bool | None = None,
) -> Llama:
    """Read a model from a hub id, a folder or `kvjax.ModelFiles`.

    `dtype` defaults to float32 on CPU and bfloat16 elsewhere. `mesh` splits the weights over its
    `"tp"` axis. `scan` chooses between one loop over stacked layers, which compiles quickly, and
    code for each layer, which is the default for large models on GPU.
    """
    files, dtype = open_files(source), _compute_dtype(dtype)
    config = _read_config(files.config, dtype, mesh)
    tensors = Checkpoint(files, config)

    def load(weight: Weight) -> jax.Array:
        if weight.layers is None:
            array = tensors.read(weight.name, weight.shape)
        else:
            names = [f"model.layers.{layer}.{weight.name}" for layer in weight.layers]
            array = np.stack([tensors.read(name, weight.shape) for name in names])
        return jax.device_put(array.astype(dtype, copy=False), _sharding(weight, mesh))

    return _build(
        config, load, scan=scan, own_head=tensors.has_own_head(), kv_scales=tensors.kv_scales()
    )


def random_model(
    source: Source | Mapping[str, Any],
    *,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    scan: bool | None = None,
) -> Llama:
    """Draw a model's weights on the device. Only the config is read, and it may be a dict."""
    fields = source if isinstance(source, Mapping) else open_files(source).config
    dtype = _compute_dtype(dtype)
    config = _read_config(fields, dtype, mesh)

    def load(weight: Weight) -> jax.Array:
        seeds = [zlib.crc32(f"{seed} {i} {weight.name}".encode()) for i in weight.layers or [-1]]
        shape = weight.shape if weight.layers is None else (len(seeds), *weight.shape)
        # Matrices keep the size of the activations.
        spread = math.sqrt(3 / shape[-1]) if len(weight.shape) == 2 else 0.2
        draw = _drawer(shape, dtype, _sharding(weight, mesh))
        return draw(np.array(seeds, np.uint32), weight.typical - spread, weight.typical + spread)

    return _build(config, load, scan=scan)


def _build(config: ModelConfig, load: Loader, **options: Any) -> Llama:
    num_loaded = 0

    def load_now(weight: Weight) -> jax.Array:
        nonlocal num_loaded
        try:
            array = load(weight).block_until_ready()
        except (MemoryError, ValueError, jax.errors.JaxRuntimeError) as error:
            if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise kvjax.CapacityError(
                f"The weights do not fit: memory ran out at {weight.name}, after "
                f"{num_loaded / 2**30:.1f} GiB. Use 16 bits, more devices or a smaller model."
            ) from error
        num_loaded += array.nbytes
        return array

    return Llama(config, load_now, **options)


def weight_version(model: Llama) -> str:
    """A digest of the config and of every byte on the device that KV depends on."""
    # Stored pages are filed under this digest, so a change to it or to the repr loses them all.
    digest = xxhash.xxh3_128(repr(model.config).encode())
    head = None if model.config.tied_embeddings else model.head
    for array in jax.tree.leaves([model.blocks, model.embedding, head, model.norm]):
        digest.update(f"{array.dtype}{array.shape}".encode())
        rows = max(1, _DIGEST_CHUNK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            digest.update(np.asarray(array[start : start + rows]).view(np.uint8).data)
    return kvjax.ModelDigest(digest.hexdigest())


def _read_config(fields: Mapping[str, Any], dtype: np.dtype, mesh: Mesh | None) -> ModelConfig:
    config, tp = ModelConfig.from_hf(fields, dtype.name), mesh.shape.get("tp", 1) if mesh else 1
    if isinstance(config, HybridConfig) and config.delta.num_key_heads % tp:
        raise kvjax.UnsupportedError(
            f"The engine splits recurrent layers by key head, so tp={tp} must divide "
            f"linear_num_key_heads={config.delta.num_key_heads}."
        )
    return config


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
