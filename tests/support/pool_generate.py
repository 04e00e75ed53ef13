"""Greedy decoding with a toy transformer, on any mesh. Run as a module, it is one host of two."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from kvjax.manager.manager import CacheManager
from kvjax.manager.step import stack_inputs
from kvjax.planning import MHA, LayerSpec
from kvjax.pools.attention import attend
from kvjax.pools.batch import fill_token_ids
from kvjax.pools.cache import KVCache
from tests.support.pool_model import small_plan
from tests.support.two_hosts import join

PROMPTS = [[1, 2, 3, 4, 5, 6], [9, 8, 7], [4, 4, 5, 1, 30]]
VOCAB, WIDTH, NUM_STEPS = 64, 64, 6


def toy_plan(dp=1, **options):
    return small_plan([LayerSpec(MHA(2, 8, 8))] * 2, dp=dp, max_running_requests=4 * dp, **options)


def forward(cache, inputs, sampled):
    rng = np.random.default_rng(0)
    embed, place, unembed = rng.normal(size=(3, VOCAB, WIDTH)).astype(np.float32)
    weights = rng.normal(size=(2, WIDTH, 12, 8)).astype(np.float32) / 6
    cache, batch = cache.begin(inputs)
    x = jnp.asarray(embed)[fill_token_ids(batch, sampled)] + jnp.asarray(place)[batch.positions]

    def layer(carry, scanned):
        (x, cache), (index, w) = carry, scanned
        q, k, v = jnp.split(jnp.einsum("tw,whd->thd", x, w, precision="highest"), [8, 10], axis=1)
        cache = cache.write(index, batch, k, v)
        return (x + attend(q, cache, index, batch).reshape(x.shape), cache), None

    (x, cache), _ = jax.lax.scan(layer, (x, cache), (jnp.arange(2), weights))
    tokens = jnp.matmul(x[batch.last_token_indices], unembed.T, precision="highest").argmax(axis=1)
    if cache.placement:
        everywhere = NamedSharding(cache.placement.mesh, PartitionSpec())
        tokens = jax.lax.with_sharding_constraint(tokens, everywhere)
    return cache, tokens


def generate(plan, mesh=None):
    """Each prompt's tokens, and the managers' fingerprints after every step.

    Steps overlap: each is dispatched before the host has seen the previous one's tokens.
    """
    cache, managers = KVCache.create(plan, mesh=mesh), [CacheManager(plan) for _ in range(plan.dp)]
    seqs = [managers[i % plan.dp].admit(prompt) for i, prompt in enumerate(PROMPTS)]
    replicas = [(manager, seqs[i :: plan.dp]) for i, manager in enumerate(managers)]
    step, fingerprints = jax.jit(forward, donate_argnums=0), []
    sampled = np.zeros(plan.dp * 4, np.int32)
    for number in range(NUM_STEPS + 1):
        steps = [
            m.prepare(own, 1 if number else [s.num_tokens for s in own]) for m, own in replicas
        ]
        previous = sampled
        cache, sampled = step(cache, stack_inputs(steps), previous)
        rows = np.asarray(previous).reshape(plan.dp, -1)
        for (manager, own), prepared, ids in zip(replicas, steps, rows, strict=True):
            manager.commit(prepared)
            if number:
                manager.append(own, ids[: len(own)])
            fingerprints.append(manager.fingerprint())
    return [seq.token_ids[-NUM_STEPS:].tolist() for seq in seqs], fingerprints


@functools.cache
def tokens_of_one_device():
    return generate(toy_plan())[0]


def main():
    join()
    # With no budget given, the hosts agree on the least memory that any of them has.
    plan = toy_plan(dp=2, tp=2, mem_fraction_static=0.5)
    mesh = jax.make_mesh((2, 2), ("tp", "dp"), (AxisType.Auto,) * 2)
    tokens, fingerprints = generate(plan, mesh)
    print(json.dumps({"tokens": tokens, "fingerprints": fingerprints, "plan": repr(plan)}))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main()
