"""What all of the model's layers are made of."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

import kvjax
from kvjax.engine.config import ModelConfig

Angles = tuple[jax.Array, jax.Array]

_GPU_UNROLL = 5
"""The most layers in one turn of a decode step's loop. They share attention's schedule, which is
some ten kernels. More would take longer to compile."""


@dataclasses.dataclass(frozen=True)
class Weight:
    """A weight that the model asks its loader for."""

    name: str
    """As in a Hugging Face checkpoint; within `model.layers.N` if `layers` is set."""
    shape: tuple[int, ...]
    split_axis: int | None = None
    """The axis of `shape` that tensor parallelism splits."""
    layers: range | None = None
    """The layers to stack along a new first axis."""
    typical: float = 0.0
    """The value around which a random model draws it."""


Loader = Callable[[Weight], jax.Array]


class Linear(nnx.Module):
    def __init__(
        self, load: Loader, name: str, shape: tuple[int, int], split_axis: int, bias: bool = False
    ) -> None:
        self.weight = nnx.Param(load(Weight(f"{name}.weight", shape, split_axis)))
        self.bias = nnx.Param(load(Weight(f"{name}.bias", shape[:1]))) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        # Accelerators round float32 operands unless told not to.
        precision = "highest" if x.dtype == jnp.float32 else None
        y = jnp.einsum("ti,oi->to", x, self.weight[...], precision=precision)
        return y if self.bias is None else y + self.bias[...]


class Norm(nnx.Module):
    def __init__(self, load: Loader, name: str, size: int, config: ModelConfig) -> None:
        self.eps, self.adds_one = config.norm_eps, config.norms_add_one
        typical = 0.0 if self.adds_one else 1.0
        self.weight = nnx.Param(load(Weight(f"{name}.weight", (size,), typical=typical)))

    def __call__(self, x: jax.Array) -> jax.Array:
        normal, weight = normalize(x, self.eps), self.weight[...]
        if self.adds_one:
            return (normal * (1 + weight.astype(jnp.float32))).astype(x.dtype)
        return normal.astype(x.dtype) * weight


def normalize(x: jax.Array, eps: float) -> jax.Array:
    """`x` over its root mean square, in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + eps)


def stacking(load: Loader, layers: range) -> Loader:
    """A loader for the weights of these layers together."""
    return lambda weight: load(dataclasses.replace(weight, layers=layers))


class Layers(nnx.Module):
    """Consecutive layers of one cache group. Every weight has a leading layer axis.

    A subclass supplies `mix`, through which tokens see each other.
    """

    def __init__(self, config: ModelConfig, layers: range, load: Loader) -> None:
        hidden, mlp = config.hidden_size, config.mlp_size
        self.layers = layers
        self.attention_norm = Norm(load, "input_layernorm", hidden, config)
        self.mlp_norm = Norm(load, "post_attention_layernorm", hidden, config)
        # Its rows go in groups, so a split needs no exchange. Left apart, XLA would join gate and
        # up with a copy in every step.
        self.gate_up = Linear(load, "mlp.gate_up_proj", (2 * mlp, hidden), 0, config.mlp_bias)
        self.mlp_groups = config.mlp_groups
        self.down = Linear(load, "mlp.down_proj", (hidden, mlp), 1, config.mlp_bias)

    def __call__(
        self, x: jax.Array, cache: kvjax.KVCache, batch: kvjax.Batch, angles: Angles
    ) -> tuple[jax.Array, kvjax.KVCache]:
        Carry = tuple[jax.Array, kvjax.KVCache]

        def run_layer(index: jax.Array, carry: Carry) -> Carry:
            (x, cache), layer = carry, self.layers.start + index
            # An unrolled scan over the weights would copy those of each turn.
            block = jax.tree.map(lambda w: w.at[index].get(wrap_negative_indices=False), self)
            mixed, cache = block.mix(block.attention_norm(x), cache, layer, batch, angles)
            x = x + mixed
            return x + block.mlp(block.mlp_norm(x)), cache

        most = _GPU_UNROLL if batch.bucket.is_decode and jax.default_backend() == "gpu" else 1
        unroll = max(count for count in range(1, most + 1) if len(self.layers) % count == 0)
        return jax.lax.fori_loop(0, len(self.layers), run_layer, (x, cache), unroll=unroll)

    def mlp(self, x: jax.Array) -> jax.Array:
        gate, up = jnp.split(self.gate_up(x).reshape(len(x), self.mlp_groups, -1), 2, axis=-1)
        return self.down((jax.nn.silu(gate) * up).reshape(len(x), -1))

    def mix(
        self,
        x: jax.Array,
        cache: kvjax.KVCache,
        layer: jax.Array,
        batch: kvjax.Batch,
        angles: Angles,
    ) -> tuple[jax.Array, kvjax.KVCache]:
        raise NotImplementedError
