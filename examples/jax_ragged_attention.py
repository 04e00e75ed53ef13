"""Keep JAX's own TPU attention kernel, and let kvjax manage its pages.

Without a TPU this runs the kernel's reference implementation on the same arrays.
"""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as rpa

import kvjax

LAYERS, HEADS, KV_HEADS, DIM = 2, 8, 2, 128
ON_TPU = jax.default_backend() == "tpu"
attention = rpa.ragged_paged_attention if ON_TPU else rpa.ref_ragged_paged_attention


def forward(
    cache: kvjax.KVCache, inputs: kvjax.StepInputs, q: jax.Array, k: jax.Array, v: jax.Array
) -> tuple[kvjax.KVCache, jax.Array, jax.Array]:
    cache, batch = cache.begin(inputs)
    for layer in range(LAYERS):
        cache = cache.write(layer, batch, k[layer], v[layer])
        pages_and_lengths = kvjax.ragged_paged_attention_inputs(cache, layer, batch)
        theirs = attention(q, *pages_and_lengths, sm_scale=DIM**-0.5)
    return cache, theirs, kvjax.attend(q, cache, LAYERS - 1, batch)


spec = kvjax.ModelSpec.dense(
    num_layers=LAYERS, num_kv_heads=KV_HEADS, head_dim=DIM, context_len=1024
)
plan = kvjax.plan(spec, max_total_tokens=1024, platform=None if ON_TPU else "tpu-v6e")
cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan)
step = manager.prepare([manager.admit(range(40)), manager.admit(range(100, 120))], [40, 20])

tokens = step.bucket.num_tokens
q = jax.random.normal(jax.random.key(0), (tokens, HEADS, DIM), jnp.bfloat16)
k, v = jax.random.normal(jax.random.key(1), (2, LAYERS, tokens, KV_HEADS, DIM), jnp.bfloat16)
# The reference loops over the sequences in Python, so it cannot be jitted.
run = jax.jit(forward, donate_argnames="cache") if ON_TPU else forward
cache, theirs, ours = run(cache, step.inputs, q, k, v)
manager.commit(step)

difference = float(jnp.abs(theirs[:60] - ours[:60]).max())
print(f"Largest difference from kvjax.attend: {difference:.4f}")
