"""Qwen 3.5's recurrent layers. `DeltaBlock.mix` is where recurrent state meets kvjax."""

import jax
import jax.numpy as jnp
from flax import nnx

import kvjax
from kvjax.engine.config import HybridConfig, ModelConfig
from kvjax.engine.layers import Angles, Layers, Linear, Loader, Weight, normalize, stacking


class DeltaBlock(Layers):
    """Layers with a short convolution and the gated delta rule."""

    def __init__(self, config: ModelConfig, layers: range, load: Loader) -> None:
        assert isinstance(config, HybridConfig)
        super().__init__(config, layers, load := stacking(load, layers))
        self.sizes = sizes = config.delta
        self.eps, hidden, heads = config.norm_eps, config.hidden_size, (sizes.num_value_heads,)
        channels = 2 * sizes.key_rows + sizes.value_rows

        def own(name: str, shape: tuple[int, ...], axis: int | None, typical: float) -> nnx.Param:
            return nnx.Param(load(Weight(f"linear_attn.{name}", shape, axis, typical=typical)))

        # The rows of these two go by key head, so a split by head needs no exchange.
        rows = channels + sizes.value_rows + 2 * sizes.num_value_heads
        self.qkvzba = Linear(load, "linear_attn.in_proj_qkvzba", (rows, hidden), 0)
        self.conv = own("conv_qkv.weight", (channels, 1, sizes.conv_width), 0, 0.0)
        self.a_log, self.dt_bias = own("A_log", heads, 0, -3.0), own("dt_bias", heads, 0, 0.0)
        self.out_scale = own("norm.weight", (sizes.value_dim,), None, 1.0)
        self.out = Linear(load, "linear_attn.out_proj", (hidden, sizes.value_rows), 1)

    def mix(
        self,
        x: jax.Array,
        cache: kvjax.KVCache,
        layer: jax.Array,
        batch: kvjax.Batch,
        angles: Angles,
    ) -> tuple[jax.Array, kvjax.KVCache]:
        sizes, group = self.sizes, self.layers.start
        key_dim, ratio = sizes.key_dim, sizes.num_value_heads // sizes.num_key_heads
        by_key_head, by_value_head = (
            (len(x), sizes.num_key_heads, -1),
            (len(x), -1, sizes.value_dim),
        )
        cuts = [2 * key_dim + ratio * sizes.value_dim, 2 * (key_dim + ratio * sizes.value_dim)]
        qkv, z, b, a = jnp.split(self.qkvzba(x).reshape(by_key_head), [*cuts, cuts[1] + ratio], -1)

        qkv, weight = qkv.reshape(len(x), -1), self.conv[...][:, 0]
        qkv, cache = kvjax.causal_conv(
            qkv, weight, cache, layer, batch, activation="silu", group=group
        )
        q, k, v = jnp.split(qkv.reshape(by_key_head), [key_dim, 2 * key_dim], axis=-1)
        a, b = (gate.reshape(len(x), -1).astype(jnp.float32) for gate in (a, b))
        g = -jnp.exp(self.a_log[...].astype(jnp.float32)) * jax.nn.softplus(a + self.dt_bias[...])
        mixed, cache = kvjax.gated_delta(
            q, k, v.reshape(by_value_head), g, jax.nn.sigmoid(b), cache, layer, batch, group=group
        )

        gate = jax.nn.silu(z.reshape(by_value_head).astype(jnp.float32))
        mixed = normalize(mixed, self.eps).astype(x.dtype) * self.out_scale[...] * gate
        return self.out(mixed.astype(x.dtype).reshape(len(x), -1)), cache
