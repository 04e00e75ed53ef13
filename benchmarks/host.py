"""The cost of the host half: beside SGLang's cache manager, as it scales, and in memory.

The comparison needs a replay driver that is not part of this project. Set KVJAX_PEER_DRIVER to
the script, and KVJAX_PEER_PYTHON to an interpreter that can run its `sglang-1.0.1` adapter and
import this checkout. It prints a JSON line per workload: A is a request, B a decode step.
"""

import argparse
import gc
import json
import os
import platform
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.host_adapter import Kvjax

PAGE = 16
CONTENDERS = {
    "sglang": "sglang-1.0.1",
    "kvjax": "benchmarks.host_adapter:Kvjax",
    "kvjax_with_arrays": "benchmarks.host_adapter:KvjaxWithArrays",
}


def beside_sglang(rounds: int) -> dict[str, Any]:
    """Host µs: the driver's mean CPU time, less what a deployment does on the device."""
    if not (driver := os.environ.get("KVJAX_PEER_DRIVER")):
        return {"skipped": "KVJAX_PEER_DRIVER is not set"}
    python = os.environ.get("KVJAX_PEER_PYTHON", sys.executable)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    times: dict[str, dict[str, list[float]]] = {"A": {}, "B": {}}
    for _ in range(rounds):
        for name, adapter in CONTENDERS.items():
            command = [python, driver, adapter, "--pages", str(PAGE)]
            for line in subprocess.check_output(command, env=environment).splitlines():
                run = json.loads(line)
                host_us = run["mean_us"] - run.get("device_us", 0)
                times[run["workload"]].setdefault(name, []).append(host_us)
    results = {}
    for workload, label in (("A", "request"), ("B", "decode_step")):
        medians = {name: statistics.median(runs) for name, runs in times[workload].items()}
        speedups = {
            name: medians["sglang"] / us for name, us in medians.items() if name != "sglang"
        }
        results[label] = {"us": medians, "speedup": speedups}
    return results


def evicting(num_leaves: int) -> Callable[[], object]:
    """A one-page request in a full pool of one-page leaves, so that each evicts one of them."""
    peer, rng = Kvjax(PAGE, num_leaves * PAGE), np.random.default_rng(0)
    prompts = iter(rng.integers(0, 150_000, (num_leaves + 20_000, PAGE), dtype=np.int32))
    for _ in range(num_leaves):
        peer.request(next(prompts))
    assert peer.manager.stats().groups["full"].free == 0
    return lambda: peer.request(next(prompts))


def decoding(context: int) -> Callable[[], object]:
    peer, rng = Kvjax(PAGE, 256 * (context + 4096)), np.random.default_rng(0)
    lens = context + rng.integers(0, 400, 256)
    peer.start_decode([rng.integers(0, 150_000, n, dtype=np.int32) for n in lens])
    manager = peer.manager

    def step() -> None:
        manager.commit(manager.prepare(peer.seqs, peer.counts))
        manager.append(peer.seqs, peer.sampled)

    return step


def scaling(make: Callable[[int], Callable[[], object]], sizes: list[int]) -> dict[str, Any]:
    """Median µs over alternating rounds, and the largest growth from one size to the next."""
    calls, samples = [make(size) for size in sizes], [[] for _ in sizes]
    gc.collect()
    gc.freeze()
    for _ in range(9):
        for call, times in zip(calls, samples, strict=True):
            start = time.process_time()
            for _ in range(256):
                call()
            times.append((time.process_time() - start) / 256 * 1e6)
    gc.unfreeze()
    medians = [statistics.median(times) for times in samples]
    growth = max(np.divide(medians[1:], medians[:-1]))
    return {"us": dict(zip(sizes, medians, strict=True)), "growth": float(growth)}


def bytes_per_cached_token(capacity: int = 3_000_000) -> float:
    """All that the manager has allocated, once prompts have filled its pool three times over."""
    rng = np.random.default_rng(0)
    tracemalloc.start()
    peer, served = Kvjax(PAGE, capacity), 0
    while served < 3 * capacity:
        length = min(int(rng.lognormal(8.7, 1.1)) + 2, 131_072)
        peer.request(rng.integers(0, 150_000, length, dtype=np.int32))
        served += length
    allocated, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return allocated / (peer.manager.stats().groups["full"].evictable * PAGE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    results = {
        "python": platform.python_version(),
        "numpy": np.__version__,
        "beside_sglang": beside_sglang(arguments.rounds),
        "evicting_request_by_leaves": scaling(evicting, [1_000, 10_000, 100_000]),
        "decode_step_by_context": scaling(decoding, [4_000, 40_000]),
        "bytes_per_cached_token": bytes_per_cached_token(),
    }
    print(json.dumps(results, indent=2))
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
