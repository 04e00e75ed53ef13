"""The engine in steady decode, beside its bare jitted step and the floor that bandwidth sets.

The model has Llama-3.1-8B's or Qwen3.5-9B's shape, and random weights. Nothing is prefilled: the
pool is filled with random values, and the prompts' steps only hand out their shuffled pages.
The floor reads the weights and the KV, and reads and writes each recurrent state.
"""

import argparse
import functools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import kvjax
from benchmarks.shapes import LLAMA_8B, QWEN_9B, TINY
from kvjax.engine import Engine, Llama, Sampling, random_model
from kvjax.engine.runner import forward

MODELS = {"llama": LLAMA_8B, "qwen": QWEN_9B}
STATES = 6
"""For each sequence: the three that decode takes, and room for its prompt's to stay cached."""
PAGE_SIZE, WARM_STEPS, ROUNDS, ROUND_STEPS = 16, 4, 4, 22
NUM_STEPS = WARM_STEPS + ROUNDS * ROUND_STEPS + 4


def pretend_prefill(engine: Engine, prompts: np.ndarray) -> None:
    """Cache the prompts a page at a time, in random turns, so that their pages are scattered."""
    manager, rng = engine.manager, np.random.default_rng(0)
    seqs = [manager.admit(prompt) for prompt in prompts]
    begin = jax.jit(lambda cache, inputs: cache.begin(inputs)[0], donate_argnums=0)
    for _ in range(prompts.shape[1] // PAGE_SIZE):
        step = manager.prepare([seqs[i] for i in rng.permutation(len(seqs))], PAGE_SIZE)
        engine.cache = begin(engine.cache, step.inputs)
        manager.commit(step)
    for seq in seqs:
        manager.release(seq)


def random_cache(plan: kvjax.Plan) -> kvjax.KVCache:
    def noise(key: jax.Array, old: jax.Array) -> jax.Array:
        block = jax.random.normal(key, (1021, *old.shape[1:]), old.dtype)
        return jax.lax.optimization_barrier(block)[jnp.arange(len(old)) % len(block)]

    cache, fill = kvjax.KVCache.create(plan), jax.jit(noise, donate_argnums=1, keep_unused=True)
    buffers = [fill(jax.random.key(i), old) for i, old in enumerate(cache.pools[0].buffers)]
    return cache.with_buffers(0, tuple(buffers))


def seconds_per_step(step: Callable[[], Any]) -> float:
    """The median round. `step` dispatches a step, and then waits for the one before it."""
    for _ in range(WARM_STEPS):
        step()
    marks = [time.perf_counter()]
    for _ in range(ROUNDS):
        for _ in range(ROUND_STEPS):
            step()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks))) / ROUND_STEPS


def time_engine(engine: Engine, prompts: np.ndarray) -> tuple[float, list[list[int]]]:
    sampling = Sampling(max_new_tokens=NUM_STEPS)
    requests = [request for prompt in prompts for request in engine.submit(prompt, sampling)]
    seconds = seconds_per_step(engine.step)
    while engine.busy:
        engine.step()
    assert engine.stats.steps == NUM_STEPS, "Every step must have run the whole batch."
    assert np.isfinite([request.logprobs for request in requests]).all()
    return seconds, [request.token_ids for request in requests]


def time_bare(model: Llama, engine: Engine, prompts: np.ndarray) -> tuple[float, list[list[int]]]:
    """The same steps, prepared and uploaded beforehand, with no token read until the end."""
    manager, steps = engine.manager, []
    seqs = [manager.admit(prompt) for prompt in prompts]
    assert all(seq.num_cached == prompts.shape[1] - 1 for seq in seqs), "A prompt was evicted."
    for index in range(NUM_STEPS):
        step = manager.prepare(seqs, 1)
        manager.commit(step)
        if index:
            manager.append(seqs, [0] * len(seqs))
        steps.append(jax.device_put(step.inputs))
    weights, structure = jax.tree.flatten(model)
    chosen = [jnp.zeros(len(seqs), jnp.int32)]

    def run() -> jax.Array:
        inputs = steps[len(chosen) - 1]
        engine.cache, choice, _ = forward(structure, weights, engine.cache, inputs, chosen[-1])
        chosen.append(choice.last)
        chosen[-2].block_until_ready()
        return choice.last

    seconds = seconds_per_step(run)
    if os.environ.get("KVJAX_PROFILE"):
        from benchmarks.gpu.timing import Contender, _profile

        print(json.dumps(_profile(Contender("step", run, id), 1), indent=1))
    return seconds, np.transpose(jax.device_get(chosen[1:])).tolist()


def bandwidths(cache: kvjax.KVCache, batch: int, context: int) -> dict[str, float]:
    """Bytes a second of the kernels that read fastest."""
    pool, total = cache.pools[0].buffers[0], jax.jit(lambda x: x.reshape(len(x), -1).max(axis=1))
    results = [total(pool)]
    seconds = seconds_per_step(
        lambda: results.append(total(pool)) or results.pop(0).block_until_ready()
    )
    found = {"XLA reduction": pool.nbytes / seconds}
    if jax.default_backend() == "gpu":
        from benchmarks.gpu.attention import AttentionCase

        case = AttentionCase("decode", "engine", ((1, context),) * batch)
        times = case.run(case.compile())["us"]
        found |= {f"{name} attention": case.bytes_read / us * 1e6 for name, us in times.items()}
    return found


def run(config: dict[str, Any], batch: int, context: int, scan: bool | None) -> dict[str, Any]:
    model = random_model(config, scan=scan)
    # One token past a whole page, and such that the mean length of the steps is `context`.
    prompt_len = (context - NUM_STEPS // 2) // PAGE_SIZE * PAGE_SIZE + 1
    prompts = np.random.default_rng(0).integers(0, config["vocab_size"], (batch, prompt_len))
    sized = functools.partial(
        kvjax.plan,
        model.config.spec,
        kv_dtype=model.dtype,
        max_running_requests=batch,
        max_step_tokens=batch * PAGE_SIZE,
        checkpoints_in_step=True,
    )
    plan = sized(max_total_tokens=batch * (prompt_len + NUM_STEPS + 2 * PAGE_SIZE))
    if state_bytes := plan.state_bytes_per_request:
        own_bytes = (context + NUM_STEPS) * plan.bytes_per_token + STATES * state_bytes
        plan = sized(int(1.05 * batch * own_bytes))
    engine = Engine(model, random_cache(plan), kvjax.CacheManager(plan))
    pretend_prefill(engine, prompts)
    engine_seconds, tokens = time_engine(engine, prompts)
    bare_seconds, bare_tokens = time_bare(model, engine, prompts)
    rates = bandwidths(engine.cache, batch, context)
    weight_bytes = sum(w.nbytes for w in jax.tree.leaves(model)) - model.embedding.weight.nbytes
    mean_len = prompt_len + WARM_STEPS + (ROUNDS * ROUND_STEPS - 1) / 2
    bytes_read = weight_bytes + batch * (mean_len * plan.bytes_per_token + 2 * state_bytes)
    floor_seconds = bytes_read / max(rates.values())
    return {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "case": f"{batch} x {context}",
        "layers": "scanned" if len(model.blocks) == 1 else "unrolled",
        "backends": engine.backends(),
        "same_tokens": [row[: len(bare_tokens[0])] for row in tokens] == bare_tokens,
        "bytes_read": round(bytes_read),
        "terabytes_per_second": {name: round(rate / 1e12, 3) for name, rate in rates.items()},
        "ms": {
            name: round(seconds * 1e3, 3)
            for name, seconds in zip(
                ("engine", "bare", "floor"),
                (engine_seconds, bare_seconds, floor_seconds),
                strict=True,
            )
        },
        "tokens_per_second": round(batch / engine_seconds),
        "rate_over_bare": round(bare_seconds / engine_seconds, 3),
        "rate_over_floor": round(floor_seconds / engine_seconds, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument(
        "--scan", action=argparse.BooleanOptionalAction, help="default: the engine's"
    )
    parser.add_argument("--model", choices=list(MODELS), default="llama")
    parser.add_argument("--tiny", action="store_true", help="try it out at a size for any machine")
    args = parser.parse_args()
    # Memory that is taken piece by piece fragments, and the two 16 GiB buffers no longer fit.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    if args.tiny:
        results = run(MODELS[args.model] | TINY, 4, 96, args.scan)
    elif (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0) < 54e9:
        results = {"skipped": "needs an accelerator with 54 GB for JAX"}
    else:
        results = run(MODELS[args.model], 64, 4096, args.scan)
    print(json.dumps(results, indent=1))
    if args.json:
        args.json.write_text(json.dumps(results))
    if not results.get("same_tokens", True):
        raise SystemExit("The engine and the bare step chose different tokens.")


if __name__ == "__main__":
    main()
