"""The lower tiers on a GPU: copy speed against torch, and the time to a first token.

    python -m benchmarks.tiers [--json FILE] [--folder DIR] [--no-model]

Copies are timed through `Tiers.sync`, bookkeeping included and without staging, for pages that are
shuffled on the device and on the host. The model has Llama-3-8B's shape and random weights.
"""

import argparse
import dataclasses
import functools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import kvjax
from benchmarks.shapes import LLAMA_8B
from kvjax.engine import Engine, Sampling, random_model
from kvjax.manager.manager import books_of
from kvjax.prefix.eviction import make_room, num_available
from kvjax.tiers import DirectoryStorage

FULL = LLAMA_8B | {"max_position_embeddings": 32768}
TINY = FULL | {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 64}
TINY |= {"num_hidden_layers": 2}
REPEATS = 15
rng = np.random.default_rng(0)


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def evict_device(manager: kvjax.CacheManager) -> None:
    """Leave the pages that no sequence uses free, in a random order."""
    tree = books_of(manager).tree
    for arena in tree.arenas:
        make_room(tree, arena, num_available(tree, arena))
        arena.free.assign(rng.permutation(arena.free.peek()))


def pretend_to_prefill(manager: kvjax.CacheManager, prompt: np.ndarray) -> kvjax.Sequence:
    seq = manager.admit(prompt)
    while seq.num_computed < len(prompt) - 1:
        manager.commit(manager.prepare([seq], min(512, len(prompt) - 1 - seq.num_computed)))
    manager.step_log.restart()  # Or the cache would notice that these steps never ran.
    return seq


def torch_rates(num_bytes: int) -> dict[str, float]:
    import torch

    device = torch.empty(num_bytes, dtype=torch.uint8, device="cuda")
    host = torch.empty(num_bytes, dtype=torch.uint8, pin_memory=True)

    def rate(target: Any, source: Any) -> float:
        def copy() -> None:
            target.copy_(source, non_blocking=True)
            torch.cuda.synchronize()

        return num_bytes / statistics.median(seconds(copy) for _ in range(REPEATS)) / 1e9

    return {"offload": rate(host, device), "load": rate(device, host)}


class Copies:
    """Offloads prefixes and loads them back. No model runs."""

    def __init__(self, plan: kvjax.Plan) -> None:
        plan = dataclasses.replace(plan, staging_bytes=0)
        self.manager, self.cache = kvjax.CacheManager(plan), kvjax.KVCache.create(plan)
        self.tiers = kvjax.Tiers(self.manager, self.cache, host_ratio=1)
        self.cache = self.tiers.warm_up(self.cache)
        for ledger in self.tiers._tiering.index.ledgers:
            ledger.free.assign(rng.permutation(ledger.free.peek()))

    def sync(self) -> tuple[float, float]:
        """Seconds until `sync` returns, and until its copies have ended."""
        jax.block_until_ready(jax.live_arrays())
        start = time.perf_counter()
        self.cache = self.tiers.sync(self.cache)
        returned = time.perf_counter()
        jax.block_until_ready(jax.live_arrays())
        return returned - start, time.perf_counter() - start

    def round_trip(self, num_tokens: int) -> dict[str, tuple[float, float]]:
        manager, prompt = self.manager, rng.integers(0, 500, num_tokens + 1, np.int32)
        evict_device(manager)
        manager.release(pretend_to_prefill(manager, prompt))
        times = {"offload": self.sync()}
        evict_device(manager)
        seq = manager.admit(prompt)
        times["load"] = self.sync()
        assert seq.num_cached == num_tokens
        manager.release(seq)
        return times

    def measure(self, num_tokens: int, with_torch: bool) -> dict[str, Any]:
        num_bytes = num_tokens * self.manager.plan.bytes_per_token
        trips = [self.round_trip(num_tokens) for _ in range(REPEATS)]
        peer = torch_rates(num_bytes) if with_torch else {}
        results: dict[str, Any] = {"bytes": num_bytes}
        for way in ("offload", "load"):
            returned, ended = np.median([trip[way] for trip in trips], axis=0)
            rate = num_bytes / ended / 1e9
            results[way] = {"gb_per_s": rate, "sync_returns_ms": returned * 1e3}
            if peer:
                results[way] |= {"torch_gb_per_s": peer[way], "ratio": rate / peer[way]}
        return results


def drop_page_cache(folder: str) -> None:
    os.sync()
    for path in Path(folder).rglob("*.kv"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_files(folder: str, num_threads: int = 8) -> None:
    with ThreadPoolExecutor(num_threads) as threads:
        sum(threads.map(lambda path: len(path.read_bytes()), Path(folder).rglob("*.kv")))


def folder_rates(plan: kvjax.Plan, num_tokens: int, folder: str) -> dict[str, float]:
    """GB/s between the device and a folder, beside plain reads of its files. Checks the bits."""
    manager, cache = kvjax.CacheManager(plan, weight_version="bits"), kvjax.KVCache.create(plan)
    noise = jax.jit(lambda b: jax.random.bits(jax.random.key(0), b.shape, "uint16").view(b.dtype))
    cache = cache.with_buffers(0, [noise(b) for b in cache.pools[0].buffers])
    prompt, layout = rng.integers(0, 500, num_tokens + 1, np.int32), plan.pools[0]

    @jax.jit
    def sums(cache: kvjax.KVCache, pages: np.ndarray) -> jax.Array:
        shape = (layout.num_layers, layout.num_pages, -1)
        rows = [b.view("uint16").reshape(shape).sum(-1, "uint32") for b in cache.pools[0].buffers]
        return jax.numpy.stack(rows)[:, :, pages]

    options: dict[str, Any] = {"storage": folder, "prefetch_policy": "wait_complete"}
    with kvjax.Tiers(manager, cache, host_ratio=1, **options) as tiers:
        cache, seq = tiers.warm_up(cache), pretend_to_prefill(manager, prompt)
        expected = np.asarray(sums(cache, manager.page_table(seq, 0)))
        start = time.perf_counter()
        cache = tiers.flush(cache)
        times = {"write": time.perf_counter() - start}
        loads = []
        for _ in range(6):
            manager.reset()
            evict_device(manager)
            start, seq = time.perf_counter(), manager.admit(prompt)
            cache = jax.block_until_ready(tiers.sync(cache, wait=True))
            loads.append(time.perf_counter() - start)
            assert np.array_equal(sums(cache, manager.page_table(seq, 0)), expected)
            manager.release(seq)
    times |= {"first_load": loads[0], "load": statistics.median(loads[1:])}
    times["plain_read"] = min(
        statistics.median(seconds(functools.partial(read_files, folder, count)) for _ in range(5))
        for count in (8, 16)
    )
    store, keys = DirectoryStorage(folder), [path.stem for path in Path(folder).rglob("*.kv")]
    times["only_lookups"] = seconds(lambda: store.batch_exists(keys))
    times["only_gets_on_one_thread"] = seconds(
        lambda: sum(map(len, filter(None, map(store.get, keys))))
    )
    drop_page_cache(folder)
    times["plain_read_from_disk"] = seconds(lambda: read_files(folder))
    return {name: num_tokens * plan.bytes_per_token / took / 1e9 for name, took in times.items()}


def first_token(model: Any, plan: kvjax.Plan, num_tokens: int, folder: str) -> dict[str, float]:
    """Milliseconds from submitting a prompt whose first `num_tokens` are in each place."""
    prompt, tokens = rng.integers(0, 500, num_tokens + 16).tolist(), set()
    manager = kvjax.CacheManager(plan, weight_version="benchmark")
    engine = Engine(model, kvjax.KVCache.create(plan), manager)

    def run(cached: int, before: Callable[[], Any], repeats: int = 3) -> float:
        times = []
        for _ in range(repeats):
            before()
            jax.block_until_ready(jax.live_arrays())
            start = time.perf_counter()
            (request,) = engine.generate([prompt], Sampling(max_new_tokens=1))
            times.append(time.perf_counter() - start)
            assert request.cached_tokens == cached
            if cached:
                tokens.add((*request.token_ids, *request.logprobs))
        return statistics.median(times) * 1e3

    results = {"recomputed": run(0, manager.reset), "device": run(num_tokens, lambda: None)}
    with kvjax.Tiers(manager, engine.cache, host_ratio=1.25) as engine.tiers:
        engine.cache = engine.tiers.flush(engine.tiers.warm_up(engine.cache))
        results["host"] = run(num_tokens, lambda: evict_device(manager), 5)
    options: dict[str, Any] = {"storage": folder, "prefetch_policy": "wait_complete"}
    with kvjax.Tiers(manager, engine.cache, host_ratio=1.25, **options) as engine.tiers:
        engine.cache = engine.tiers.flush(engine.tiers.warm_up(engine.cache))
        results["page_cache"] = run(num_tokens, manager.reset)
        results["disk"] = run(num_tokens, lambda: (manager.reset(), drop_page_cache(folder)), 1)
    assert len(tokens) == 1, "a prefix gave other output after it came back"
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    parser.add_argument("--no-model", action="store_true", help="leave out the first tokens")
    parser.add_argument("--tiny", action="store_true", help="a dry run, on any device")
    args = parser.parse_args()
    results: dict[str, Any] = {"device": jax.devices()[0].device_kind}
    if jax.default_backend() != "gpu" and not args.tiny:
        results = {"skipped": "needs a GPU"}
    else:
        config, prefix = (TINY, 512) if args.tiny else (FULL, 16384)
        plan = kvjax.plan(
            kvjax.ModelSpec.from_hf(config),
            max_total_tokens=prefix + 1024,
            max_running_requests=4,
            max_step_tokens=max(512, prefix // 2),
        )
        copies = Copies(plan)
        results["copies"] = [
            copies.measure(n, not args.tiny) for n in (prefix // 8, prefix // 4, prefix)
        ]
        copies.tiers.close()
        print(json.dumps(results), flush=True)
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            results["folder_gb_per_s"] = folder_rates(plan, prefix // 2, folder)
        if not args.no_model:
            with tempfile.TemporaryDirectory(dir=args.folder) as folder:
                model = random_model(config, dtype="bfloat16")
                results["first_token_ms"] = first_token(model, plan, prefix, folder)
    print(json.dumps(results, indent=1))
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
