"""RL rollouts: many samples from one prefill, and new weights between rounds."""

import jax
import numpy as np

import kvjax
from kvjax.engine import Engine, Llama, Request, Sampling, random_model

CONFIG = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
PROMPT = list(range(10, 43))


def train(model: Llama, rollouts: list[Request]) -> Llama:
    """Stands in for a trainer: it changes the output head by how the rollouts were rewarded."""
    tokens = np.array([rollout.token_ids for rollout in rollouts])
    rewards = (tokens % 2 == 0).mean(axis=1)
    credit = np.zeros(CONFIG["vocab_size"], np.float32)
    np.add.at(credit, tokens, (rewards - rewards.mean())[:, None])
    model = jax.tree.map(lambda weight: weight, model)  # A copy that shares the arrays.
    model.head.weight[...] += 0.1 * credit[:, None].astype(model.dtype)
    return model


model = random_model(CONFIG)
plan = kvjax.plan(
    model.config.spec,
    kv_dtype=model.dtype,
    page_size=4,
    max_total_tokens=96,
    max_running_requests=4,
    max_step_tokens=16,
)
engine = Engine(model, kvjax.KVCache.create(plan), kvjax.CacheManager(plan))

for iteration in range(2):
    # The samples share the prompt's pages. Each owns only its tail.
    rollouts = engine.generate([PROMPT], Sampling(n=4, temperature=1.0, max_new_tokens=12, seed=0))
    print(f"Round {iteration}: prompt tokens reused {[r.cached_tokens for r in rollouts]}")

    # Lend the pool's memory to the trainer, then take it back.
    engine.cache.release()
    model = train(model, rollouts)
    engine.cache = kvjax.KVCache.create(plan)
    engine.manager.reset()

    # KV from the old weights is never reused. This alone is enough if the pool stays allocated.
    engine.update_weights(model, version=f"step {iteration + 1}")

engine.manager.audit()
