"""The model, in Flax NNX. `Block.mix` is where attention meets kvjax."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx

import kvjax
from kvjax.engine.config import ModelConfig
from kvjax.engine.gated_delta import DeltaBlock
from kvjax.engine.layers import Angles, Layers, Linear, Loader, Norm, stacking
from kvjax.engine.rope import rotate


class Block(Layers):
    """Layers that attend."""

    def __init__(self, config: ModelConfig, layers: range, load: Loader) -> None:
        super().__init__(config, layers, load := stacking(load, layers))
        hidden, dim = config.hidden_size, config.head_dim
        self.num_kv_heads, self.head_dim = config.num_kv_heads, dim
        self.is_gated = config.gated_attention
        # Its rows go by KV head (queries, key, value), so a split by head needs no exchange.
        rows = config.query_rows + 2 * config.num_kv_heads * dim
        self.qkv = Linear(load, "self_attn.qkv_proj", (rows, hidden), 0, config.qkv_bias)
        self.q_norm = Norm(load, "self_attn.q_norm", dim, config) if config.qk_norm else None
        self.k_norm = Norm(load, "self_attn.k_norm", dim, config) if config.qk_norm else None
        shape = (hidden, config.num_heads * dim)
        self.out = Linear(load, "self_attn.o_proj", shape, 1, config.out_bias)

    def mix(
        self,
        x: jax.Array,
        cache: kvjax.KVCache,
        layer: jax.Array,
        batch: kvjax.Batch,
        angles: Angles,
    ) -> tuple[jax.Array, kvjax.KVCache]:
        qkv = self.qkv(x).reshape(len(x), self.num_kv_heads, -1, self.head_dim)
        q, k, v = qkv[:, :, :-2].reshape(len(x), -1, self.head_dim), qkv[:, :, -2], qkv[:, :, -1]
        if self.is_gated:
            q, gate = jnp.split(q.reshape(len(x), -1, 2 * self.head_dim), 2, axis=-1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        # `layer` is traced, so name its group by a member. A sliding window comes with the group.
        group = self.layers.start
        cache = cache.write(layer, batch, rotate(k, angles), v, group=group)
        mixed = kvjax.attend(rotate(q, angles), cache, layer, batch, group=group)
        if self.is_gated:
            mixed *= jax.nn.sigmoid(gate)
        return self.out(mixed.reshape(len(x), -1)), cache


def _blocks(config: ModelConfig, load: Loader, scan: bool) -> list[Layers]:
    layers, blocks, start = config.spec.layers, list[Layers](), 0
    for layer, alike in itertools.groupby(layers):
        count, kind = len(list(alike)), DeltaBlock if layer.state else Block
        # A scan must stay within one cache group. Recurrent layers that are alike share one, and
        # attention layers are sure to only in a uniform model.
        size = count if scan and (layer.state or count == len(layers)) else 1
        blocks += [
            kind(config, range(i, i + size), load) for i in range(start, start + count, size)
        ]
        start += count
    return blocks


class Llama(nnx.Module):
    """A decoder of the Llama family, or Qwen 3.5. Build it with `load_model` or `random_model`."""

    def __init__(
        self,
        config: ModelConfig,
        load: Loader,
        *,
        scan: bool | None = None,
        own_head: bool = False,
        kv_scales: tuple[tuple[float, ...], ...] | None = None,
    ) -> None:
        """With `own_head`, a head is loaded even if the config ties it to the embedding."""
        self.config = config
        self.kv_scales = kv_scales
        """Each layer's fp8 scale for keys, then each one's for values, if it was calibrated."""
        if scan is None:
            # A scan compiles sooner, but on GPU a large model runs faster without it.
            scan = jax.default_backend() != "gpu" or config.hidden_size < 2048
        shape = (config.vocab_size, config.hidden_size)
        self.embedding = Linear(load, "model.embed_tokens", shape, 0)
        self.blocks = nnx.List(_blocks(config, load, scan))
        self.norm = Norm(load, "model.norm", config.hidden_size, config)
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
