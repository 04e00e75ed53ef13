"""A Flax attention layer moved onto kvjax, beside the dense layer that it replaces.

Three things change: tokens come packed as `[tokens, width]` with no batch axis, positions come
from the batch, and the mask and `dot_product_attention` become a `write` and an `attend`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import kvjax

WIDTH, HEADS, KV_HEADS, HEAD_DIM = 32, 4, 2, 8


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions[:, None, None] * 10_000 ** -jnp.linspace(0, 1, HEAD_DIM // 2, endpoint=False)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class Attention(nnx.Module):
    def __init__(self, layer: int, rngs: nnx.Rngs) -> None:
        self.layer = layer
        self.qkv = nnx.LinearGeneral(WIDTH, (HEADS + 2 * KV_HEADS, HEAD_DIM), rngs=rngs)
        self.out = nnx.LinearGeneral((HEADS, HEAD_DIM), WIDTH, axis=(-2, -1), rngs=rngs)

    def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
        q, k, v = jnp.split(self.qkv(x), [HEADS, HEADS + KV_HEADS], axis=1)
        return rotate(q, positions), rotate(k, positions), v

    def before(self, x: jax.Array) -> jax.Array:
        q, k, v = self.project(x, jnp.arange(len(x)))
        return self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True))

    def after(
        self, x: jax.Array, cache: kvjax.KVCache, batch: kvjax.Batch
    ) -> tuple[jax.Array, kvjax.KVCache]:
        q, k, v = self.project(x, batch.positions)
        cache = cache.write(self.layer, batch, k, v)
        return self.out(kvjax.attend(q, cache, self.layer, batch)), cache


@nnx.jit(donate_argnames="cache")
def forward(
    model: Attention, embeddings: jax.Array, cache: kvjax.KVCache, inputs: kvjax.StepInputs
) -> tuple[jax.Array, kvjax.KVCache]:
    cache, batch = cache.begin(inputs)
    return model.after(embeddings[batch.token_ids], cache, batch)


def main() -> None:
    model = Attention(layer=0, rngs=nnx.Rngs(0))
    embeddings = np.random.default_rng(0).normal(size=(100, WIDTH)).astype(np.float32)
    spec = kvjax.ModelSpec.dense(
        num_layers=1, num_kv_heads=KV_HEADS, head_dim=HEAD_DIM, context_len=64
    )
    plan = kvjax.plan(spec, max_total_tokens=256, page_size=4, kv_dtype="float32")
    cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan)

    for prompt in ([*range(12), 40, 41], [*range(12), 70, 71]):
        seq = manager.admit(prompt)
        step = manager.prepare([seq], [len(prompt) - seq.num_cached])
        out, cache = forward(model, embeddings, cache, step.inputs)
        manager.commit(step)
        manager.release(seq)
        expected = nnx.jit(Attention.before)(model, embeddings[prompt])[seq.num_cached :]
        np.testing.assert_allclose(np.asarray(out)[: step.num_tokens], expected, atol=1e-2)
        print(f"Reused {seq.num_cached} of {len(prompt)} tokens; the output is the dense layer's.")


if __name__ == "__main__":
    main()
