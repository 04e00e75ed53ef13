"""Full attention, a sliding window and a recurrent layer in one cache, with prefix reuse."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import kvjax

HEADS, DIM, CONV_WIDTH = 2, 8, 4
CHANNELS = HEADS * 3 * DIM  # Each head's query, key and value.
attention = kvjax.MHA(HEADS, DIM, DIM)
state = kvjax.RecurrentState(
    conv=(kvjax.StateTensor((CHANNELS, CONV_WIDTH - 1), "auto"),),
    temporal=kvjax.StateTensor((HEADS, DIM, DIM), "float32"),
)
spec = kvjax.ModelSpec(
    layers=(
        kvjax.LayerSpec(attention, kvjax.Retention("window", 8)),
        kvjax.LayerSpec(state=state),
        kvjax.LayerSpec(attention),
    ),
    context_len=128,
)
rng = np.random.default_rng(0)
embeddings = rng.normal(size=(100, HEADS, DIM)).astype(np.float32)
projection = rng.normal(size=(DIM, 3 * DIM + 2)).astype(np.float32) / DIM**0.5
conv_weight = rng.normal(size=(CHANNELS, CONV_WIDTH)).astype(np.float32)


def gated_delta_net(
    x: jax.Array, cache: kvjax.KVCache, layer: int, batch: kvjax.Batch
) -> tuple[jax.Array, kvjax.KVCache]:
    """A short convolution and then the gated delta rule, as in Qwen 3.5. Both keep a state."""
    projected = x @ projection
    qkv, a, b = (
        projected[..., :-2].reshape(len(x), CHANNELS),
        projected[..., -2],
        projected[..., -1],
    )
    qkv, cache = kvjax.causal_conv(qkv, conv_weight, cache, layer, batch, activation="silu")
    q, k, v = jnp.split(qkv.reshape(len(x), HEADS, 3 * DIM), 3, axis=-1)
    g, beta = -0.1 * jax.nn.softplus(a), jax.nn.sigmoid(b)
    return kvjax.gated_delta(q, k, v, g, beta, cache, layer, batch)


@functools.partial(jax.jit, donate_argnames="cache")
def forward(cache: kvjax.KVCache, inputs: kvjax.StepInputs) -> tuple[jax.Array, kvjax.KVCache]:
    cache, batch = cache.begin(inputs)
    x = jnp.asarray(embeddings)[batch.token_ids]
    for layer, layer_spec in enumerate(spec.layers):
        if layer_spec.state:
            out, cache = gated_delta_net(x, cache, layer, batch)
        else:
            cache = cache.write(layer, batch, x, x)
            out = kvjax.attend(x, cache, layer, batch)  # The plan knows which layer has a window.
        x += out
    return x[batch.last_token_indices], cache


def main() -> None:
    # The ops can also store states from the middle of a step, for later requests to start from.
    plan = kvjax.plan(spec, "1MiB", page_size=4, kv_dtype="float32", checkpoints_in_step=True)
    cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan)
    outputs = []
    for _ in range(2):
        seq = manager.admit(range(43))
        while seq.num_computed < seq.num_tokens:
            step = manager.prepare([seq], [manager.chunk_len(seq, 16)])
            last, cache = forward(cache, step.inputs)
            manager.commit(step)
        outputs.append(np.asarray(last)[0])
        print(f"Reused {seq.num_cached} of {seq.num_tokens} tokens. {manager}")
        manager.release(seq)
    np.testing.assert_allclose(*outputs, atol=1e-3)


if __name__ == "__main__":
    main()
