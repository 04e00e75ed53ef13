"""What a lease costs, for pools of very different sizes.

One lease is: take it, get a layer's K and V and the request table as tensors, end it, and get the
cache back. `kept_views_us` is the same where the caller still holds K and V at the end, so that
they are expired. The peer is bare DLPack on the same three arrays, which neither guards nor waits.
"""

import argparse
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

import kvjax

LIMIT_MICROSECONDS = 200
SIZES = {"cpu": ("16MiB", "128MiB", "1GiB"), "gpu": ("16MiB", "1GiB", "16GiB")}
SPEC = kvjax.ModelSpec.dense(num_layers=32, num_kv_heads=8, head_dim=128, context_len=8192)


def microseconds(action: Callable[[], object], repeats: int) -> list[float]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(1e6 * (time.perf_counter() - start))
    return times


def measure(memory: str, repeats: int) -> dict[str, Any]:
    import torch

    from kvjax.torch_compat import Lease

    cache = kvjax.KVCache.create(kvjax.plan(SPEC, memory=memory, max_running_requests=8))

    def lease(keep_views: bool = False) -> None:
        nonlocal cache
        with Lease(cache) as held:
            tensors = [held.views.pages(0, "k"), held.views.pages(0, "v"), held.views.page_table()]
            del tensors[2 * keep_views :]
        cache = held.cache

    actions = {
        "lease_us": lease,
        "kept_views_us": lambda: lease(keep_views=True),
        "bare_dlpack_us": lambda: [torch.from_dlpack(leaf) for leaf in jax.tree.leaves(cache)],
    }
    address = cache.pools[0].buffers[0].unsafe_buffer_pointer()
    times = {
        name: microseconds(action, repeats)[repeats // 5 :] for name, action in actions.items()
    }
    if cache.pools[0].buffers[0].unsafe_buffer_pointer() != address:
        raise RuntimeError("The pool has moved.")
    cache.release()
    medians = {name: round(statistics.median(each), 1) for name, each in times.items()}
    return {"pool_bytes": cache.plan.total_bytes, **medians}


def run(repeats: int) -> dict[str, Any]:
    if importlib.util.find_spec("torch") is None or jax.default_backend() not in SIZES:
        return {"skipped": "A lease needs torch, and a CPU or GPU."}
    pools = {memory: measure(memory, repeats) for memory in SIZES[jax.default_backend()]}
    costs = [pool["lease_us"] for pool in pools.values()]
    return {
        "device": jax.devices()[0].device_kind,
        "pools": pools,
        "largest_over_smallest": round(costs[-1] / costs[0], 2),
        "under_limit": max(costs) < LIMIT_MICROSECONDS,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lease", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--repeats", type=int, default=1000)
    args = parser.parse_args()
    text = json.dumps(run(args.repeats), indent=1)
    print(text)
    if args.json:
        args.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
