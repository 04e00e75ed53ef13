"""Full attention, a sliding window and a recurrent layer in one cache, with prefix reuse."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import kvjax

HEADS, DIM = 2, 8
attention = kvjax.MHA(HEADS, DIM, DIM)
state = kvjax.RecurrentState(conv=(), temporal=kvjax.StateTensor((HEADS, DIM, DIM), "float32"))
spec = kvjax.ModelSpec(
    layers=(
        kvjax.LayerSpec(attention, kvjax.Retention("window", 8)),
        kvjax.LayerSpec(state=state),
        kvjax.LayerSpec(attention),
    ),
    context_len=128,
)
embeddings = np.random.default_rng(0).normal(size=(100, HEADS, DIM)).astype(np.float32)


def linear_attention(
    x: jax.Array, cache: kvjax.KVCache, layer: int, batch: kvjax.Batch
) -> tuple[jax.Array, kvjax.KVCache]:
    """Each token decays its sequence's state, adds to it, and reads it."""

    def add_token(states: jax.Array, token: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        seq, x = token
        new = 0.9 * states[seq] + x[:, :, None] * x[:, None, :] / DIM
        # Padding tokens have sequence -1 and must leave every state alone.
        states = states.at[seq].set(new, mode="drop", wrap_negative_indices=False)
        return states, jnp.einsum("hk,hkv->hv", x, new)

    before = cache.read_state(layer, batch).temporal
    after, out = jax.lax.scan(add_token, before, (batch.seq_indices, jnp.tanh(x)))
    return out, cache.write_state(layer, batch, kvjax.LayerState(conv=(), temporal=after))


@functools.partial(jax.jit, donate_argnames="cache")
def forward(cache: kvjax.KVCache, inputs: kvjax.StepInputs) -> tuple[jax.Array, kvjax.KVCache]:
    cache, batch = cache.begin(inputs)
    x = jnp.asarray(embeddings)[batch.token_ids]
    for layer, layer_spec in enumerate(spec.layers):
        if layer_spec.state:
            out, cache = linear_attention(x, cache, layer, batch)
        else:
            cache = cache.write(layer, batch, x, x)
            out = kvjax.attend(x, cache, layer, batch)  # The plan knows which layer has a window.
        x += out
    return x[batch.last_token_indices], cache


def main() -> None:
    plan = kvjax.plan(spec, "1MiB", page_size=4, kv_dtype="float32", max_running_requests=4)
    cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan)
    outputs = []
    for _ in range(2):
        seq = manager.admit(range(43))
        while seq.num_computed < seq.num_tokens:
            # chunk_len stops where the recurrent state can be kept for later requests.
            step = manager.prepare([seq], [manager.chunk_len(seq, 16)])
            last, cache = forward(cache, step.inputs)
            manager.commit(step)
        outputs.append(np.asarray(last)[0])
        print(f"Reused {seq.num_cached} of {seq.num_tokens} tokens. {manager}")
        manager.release(seq)
    np.testing.assert_allclose(*outputs, atol=1e-3)


if __name__ == "__main__":
    main()
