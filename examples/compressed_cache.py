"""A layer in the manner of DeepSeek-V4: a short window, and the best of its pooled entries."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import kvjax

DIM, INDEX_DIM, HEADS, RATIO = 64, 32, 4, 4

row = kvjax.MLA(DIM, 0)
keys = kvjax.IndexKeys(INDEX_DIM, top_k=8, selects="entries")
layer = kvjax.LayerSpec(
    row,
    kvjax.Retention("window", 16),
    softmax_scale=DIM**-0.5,
    extra_roles=(
        kvjax.Role("entries", row, tokens_per_row=RATIO, input_dim=2 * DIM),
        kvjax.Role("index", keys, tokens_per_row=RATIO, input_dim=INDEX_DIM),
    ),
)
plan = kvjax.plan(kvjax.ModelSpec((layer,), context_len=1024), "8MiB", kv_dtype="float32")
cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan)


def pool_entries(inputs: jax.Array, positions: jax.Array) -> jax.Array:
    values, logits = jnp.split(inputs, 2, axis=-1)
    return (values * jax.nn.softmax(logits, axis=1)).sum(axis=1, keepdims=True)


def pool_keys(inputs: jax.Array, positions: jax.Array) -> jax.Array:
    return inputs.mean(axis=1)


@functools.partial(jax.jit, donate_argnames="cache")
def forward(
    embedding: jax.Array, cache: kvjax.KVCache, inputs: kvjax.StepInputs
) -> tuple[jax.Array, kvjax.KVCache]:
    cache, batch = cache.begin(inputs)
    x = embedding[batch.token_ids]  # It stands in for all of the model's projections.
    cache = cache.write(0, batch, x[:, :1])
    cache = kvjax.compress(
        x[:, :2].reshape(len(x), -1), pool_entries, cache, 0, batch, role="entries"
    )
    cache = kvjax.compress(x[:, 2, :INDEX_DIM], pool_keys, cache, 0, batch, role="index")
    best = kvjax.select_tokens(x[..., :INDEX_DIM], cache, 0, batch, weights=x[..., 0], role="index")
    out = kvjax.attend(
        x, cache, 0, batch, role=("attention", "entries"), selected={"entries": best}
    )
    return out[batch.last_token_indices], cache


embedding = jax.random.normal(jax.random.key(0), (1000, HEADS, DIM))
prompt, results = np.arange(203), []
for _ in range(2):
    seq = manager.admit(prompt)
    step = manager.prepare([seq], [len(prompt) - seq.num_cached])
    out, cache = forward(embedding, cache, step.inputs)
    manager.commit(step)
    manager.release(seq)
    results.append(out[0])
    print(f"{seq.num_cached} of {len(prompt)} tokens were cached")
np.testing.assert_allclose(*results, atol=1e-5)
assert seq.num_cached == 192
