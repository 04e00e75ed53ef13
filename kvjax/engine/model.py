"""Llama, Mistral, Qwen2 and Qwen3 in Flax NNX. `Block.attention` is where kvjax comes in."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

import kvjax
from kvjax.engine.config import ModelConfig
from kvjax.engine.rope import rotate

Angles = tuple[jax.Array, jax.Array]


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
    def __init__(self, load: Loader, name: str, size: int, eps: float) -> None:
        self.weight = nnx.Param(load(Weight(f"{name}.weight", (size,))))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        power = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
        return (x * jax.lax.rsqrt(power + self.eps)).astype(x.dtype) * self.weight[...]


class Block(nnx.Module):
    """Consecutive layers of one cache group. Every weight has a leading layer axis."""

    def __init__(self, config: ModelConfig, layers: range, load_weight: Loader) -> None:
        def load(weight: Weight) -> jax.Array:
            return load_weight(dataclasses.replace(weight, layers=layers))

        hidden, mlp, dim, eps = (
            config.hidden_size,
            config.mlp_size,
            config.head_dim,
            config.norm_eps,
        )
        q_size, kv_size = config.num_heads * dim, config.num_kv_heads * dim
        self.layers, self.num_kv_heads, self.head_dim = layers, config.num_kv_heads, dim
        self.attention_norm = Norm(load, "input_layernorm", hidden, eps)
        # Its rows go by KV head (queries, key, value), so a split by head needs no exchange.
        self.qkv = Linear(
            load, "self_attn.qkv_proj", (q_size + 2 * kv_size, hidden), 0, config.qkv_bias
        )
        self.q_norm = Norm(load, "self_attn.q_norm", dim, eps) if config.qk_norm else None
        self.k_norm = Norm(load, "self_attn.k_norm", dim, eps) if config.qk_norm else None
        self.out = Linear(load, "self_attn.o_proj", (hidden, q_size), 1, config.out_bias)
        self.mlp_norm = Norm(load, "post_attention_layernorm", hidden, eps)
        # Likewise in groups. Left apart, XLA would join these two with a copy in every step.
        self.gate_up = Linear(load, "mlp.gate_up_proj", (2 * mlp, hidden), 0, config.mlp_bias)
        self.mlp_groups = config.mlp_groups
        self.down = Linear(load, "mlp.down_proj", (hidden, mlp), 1, config.mlp_bias)

    def __call__(
        self, x: jax.Array, cache: kvjax.KVCache, batch: kvjax.Batch, angles: Angles
    ) -> tuple[jax.Array, kvjax.KVCache]:
        Carry = tuple[jax.Array, kvjax.KVCache]

        def run_layer(carry: Carry, item: tuple[Block, jax.Array]) -> tuple[Carry, None]:
            (x, cache), (block, layer) = carry, item
            mixed, cache = block.attention(block.attention_norm(x), cache, layer, batch, angles)
            x = x + mixed
            return (x + block.mlp(block.mlp_norm(x)), cache), None

        layers = jnp.arange(self.layers.start, self.layers.stop)
        return jax.lax.scan(run_layer, (x, cache), (self, layers))[0]

    def mlp(self, x: jax.Array) -> jax.Array:
        gate, up = jnp.split(self.gate_up(x).reshape(len(x), self.mlp_groups, -1), 2, axis=-1)
        return self.down((jax.nn.silu(gate) * up).reshape(len(x), -1))

    def attention(
        self,
        x: jax.Array,
        cache: kvjax.KVCache,
        layer: jax.Array,
        batch: kvjax.Batch,
        angles: Angles,
    ) -> tuple[jax.Array, kvjax.KVCache]:
        qkv = self.qkv(x).reshape(len(x), self.num_kv_heads, -1, self.head_dim)
        q, k, v = qkv[:, :, :-2].reshape(len(x), -1, self.head_dim), qkv[:, :, -2], qkv[:, :, -1]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        # `layer` is traced, so name its group by a member. A sliding window comes with the group.
        group = self.layers.start
        cache = cache.write(layer, batch, rotate(k, angles), v, group=group)
        mixed = kvjax.attend(rotate(q, angles), cache, layer, batch, group=group)
        return self.out(mixed.reshape(len(x), -1)), cache


class Llama(nnx.Module):
    """A decoder of the Llama family. Build it with `load_model` or `random_model`."""

    def __init__(
        self, config: ModelConfig, load: Loader, *, scan: bool | None = None, own_head: bool = False
    ) -> None:
        """With `own_head`, a head is loaded even if the config ties it to the embedding."""
        self.config = config
        if scan is None:
            # A scan compiles sooner, but on GPU a large model runs faster without it.
            scan = jax.default_backend() != "gpu" or config.hidden_size < 2048
        shape = (config.vocab_size, config.hidden_size)
        self.embedding = Linear(load, "model.embed_tokens", shape, 0)
        # A scan must stay within one cache group, and only a uniform model is sure to have one.
        layers = config.spec.layers
        size = len(layers) if scan and len(set(layers)) == 1 else 1
        spans = [range(start, start + size) for start in range(0, len(layers), size)]
        self.blocks = nnx.List([Block(config, span, load) for span in spans])
        self.norm = Norm(load, "model.norm", config.hidden_size, config.norm_eps)
        is_tied = config.tied_embeddings and not own_head
        self.head = None if is_tied else Linear(load, "lm_head", shape, 0)

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding.weight.dtype

    def __call__(
        self, token_ids: jax.Array, cache: kvjax.KVCache, batch: kvjax.Batch, rows: jax.Array
    ) -> tuple[jax.Array, kvjax.KVCache]:
        """Store the KV of `token_ids` `[T]`; return the logits after the tokens at `rows`."""
        x, cache = self.hidden(token_ids, cache, batch)
        return self.logits(x[rows]), cache

    def hidden(
        self, token_ids: jax.Array, cache: kvjax.KVCache, batch: kvjax.Batch
    ) -> tuple[jax.Array, kvjax.KVCache]:
        """Likewise, but return the last layer's output for every token."""
        x = self.embedding.weight[...][token_ids]
        angles = self.config.rope.angles(batch.positions)
        for block in self.blocks:
            x, cache = block(x, cache, batch, angles)
        return x, cache

    def logits(self, x: jax.Array) -> jax.Array:
        """The logits after some rows of `hidden`'s result."""
        head = self.embedding if self.head is None else self.head
        return head(self.norm(x))
