"""`torch_compat.attend` against a jitted `kvjax.attend`, for one decode step over the same pool.

Each is called for one layer after another without waiting, as a model would call it. `host_us` is
how long a call keeps the host busy; a call that waited for the device would show there.
"""

import argparse
import functools
import importlib.util
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

import kvjax

TARGET = 0.9
SHAPES = {"gpu": ((64, 4096), (8, 4096)), "cpu": ((4, 512),)}
NUM_LAYERS, NUM_HEADS, HEAD_DIM, CALLS = 2, 32, 128, 24


def microseconds(call: Callable[[int], Any], wait: Callable[[Any], Any]) -> tuple[float, float]:
    """For each call, in all and on the host."""
    start = time.perf_counter()
    outputs = [call(index % NUM_LAYERS) for index in range(CALLS)]
    queued = time.perf_counter()
    wait(outputs)
    return 1e6 * (time.perf_counter() - start) / CALLS, 1e6 * (queued - start) / CALLS


def measure(num_seqs: int, length: int, rounds: int) -> dict[str, Any]:
    import torch

    from kvjax.torch_compat import Lease, attend, to_torch
    from kvjax.torch_compat.dlpack import wait_for

    spec = kvjax.ModelSpec.dense(
        num_layers=NUM_LAYERS, num_kv_heads=8, head_dim=HEAD_DIM, context_len=length
    )
    plan = kvjax.plan(spec, max_total_tokens=num_seqs * length, max_running_requests=num_seqs)
    manager = kvjax.CacheManager(plan, reuse=False)
    seqs = [manager.admit(np.arange(length)) for _ in range(num_seqs)]
    with Lease(kvjax.KVCache.create(plan)) as lease:
        for layer in range(NUM_LAYERS):
            lease.views.pages(layer, "k").normal_()
            lease.views.pages(layer, "v").normal_()
        lease.views.begin(step := manager.prepare(seqs, length - 1))
        manager.commit(step)
    step = manager.prepare(seqs, 1)
    cache, batch = jax.jit(kvjax.KVCache.begin, donate_argnums=0)(lease.cache, step.inputs)
    shape = step.bucket.num_tokens, NUM_HEADS, HEAD_DIM
    q = jax.random.normal(jax.random.key(0), shape, "bfloat16")
    own_q = to_torch(q, copy=True)[:num_seqs]
    jitted = jax.jit(kvjax.attend, static_argnums=2)

    def in_jax(cache: kvjax.KVCache, layer: int) -> jax.Array:
        return jitted(q, cache, layer, batch)

    expected, times = to_torch(in_jax(cache, 1), copy=True)[:num_seqs], []
    for _ in range(rounds + 1):
        theirs = microseconds(functools.partial(in_jax, cache), jax.block_until_ready)
        with Lease(cache) as lease:
            call = functools.partial(attend, own_q, lease.views, batch=lease.views.begin(step))
            torch.testing.assert_close(call(1), expected)
            ours = microseconds(call, lambda outputs: wait_for(outputs[0].device))
        cache = lease.cache
        times.append((*ours, *theirs))
    cache.release()
    names = ("torch_us", "torch_host_us", "jax_us", "jax_host_us")
    medians = dict(zip(names, map(statistics.median, zip(*times[1:], strict=True)), strict=True))
    speed = medians["jax_us"] / medians["torch_us"]
    return {**{name: round(us, 1) for name, us in medians.items()}, "speed": round(speed, 3)}


def run(rounds: int) -> dict[str, Any]:
    if importlib.util.find_spec("torch") is None or jax.default_backend() not in SHAPES:
        return {"skipped": "It needs torch, and a CPU or GPU."}
    cases = {f"{n}x{m}": measure(n, m, rounds) for n, m in SHAPES[jax.default_backend()]}
    meets_target = next(iter(cases.values()))["speed"] >= TARGET
    return {"device": jax.devices()[0].device_kind, "cases": cases, "meets_target": meets_target}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_attend", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    text = json.dumps(run(args.rounds), indent=1)
    print(text)
    if args.json:
        args.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
