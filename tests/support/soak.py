"""`make soak`: random operations on a hybrid model with all tiers and injected faults.

Every step checks the contents of all that it reads, the books are audited every few operations,
and memory must stay flat. The operations are shared out among the write policies, and between
states that have a pool of their own and states that span pages of KV.
"""

import argparse
import collections
import functools
import gc
import logging
import multiprocessing
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import psutil

from kvjax.tiers import DirectoryStorage
from tests.support.simulation import crowded_plan, tiny_plan
from tests.support.tiered_ops import TieredOps

POLICIES = (
    {"write_policy": "write_through", "prefetch_policy": "timeout"},
    {"write_policy": "write_back", "prefetch_policy": "best_effort"},
    {"write_policy": "write_through_selective", "prefetch_policy": "wait_complete"},
)
AUDIT_EVERY, NUM_SAMPLES = 20, 8
MAX_NEW_OBJECTS, MAX_NEW_BYTES = 10_000, 16 << 20
"""Room for what the tree and the queues happen to hold when memory is sampled."""


class SoakOps(TieredOps):
    # A restart would hide a leak.
    WEIGHTS = tuple(
        (name, {"op_restart": 0, "op_invalidate": 0.05, "op_reset": 0.1}.get(name, weight))
        for name, weight in TieredOps.WEIGHTS
    )


def memory():
    gc.collect()
    return sys.getallocatedblocks(), psutil.Process().memory_info().rss


def soak_one(policies, num_ops, seed, folder):
    """Returns how often each notable outcome happened."""
    options = {"page_size": 2, "num_pages": 40, "num_draft_tokens": 4}
    options["checkpoints_in_step"] = seed % 4 in (1, 2)
    plan = crowded_plan("mixed, spanning", **options) if seed % 2 else tiny_plan("mixed", **options)
    tiers = policies | {"storage": DirectoryStorage(folder, max_size=300 * 4096), "host_ratio": 1}
    sim = SoakOps(plan, tiers, fault_rate=0.02, fault_seed=seed, checkpoint_interval=4)
    sim.prefill(first := sim.admit([0]))
    sim.handover.export(sim.device, first.seq)  # It compiles, which later would look like a leak.
    sim.release(first)
    rng, samples = random.Random(seed), []
    for done in range(1, num_ops + 1):
        sim.random_op(rng)
        if done % AUDIT_EVERY == 0:
            sim.check()
        if done % (num_ops // NUM_SAMPLES) == 0:
            samples.append(memory())
            objects, rss = samples[-1]
            name = policies["write_policy"]
            print(f"{name}: {done:,} operations, {objects:,} objects, {rss >> 20} MiB", flush=True)
    # The first quarter fills the pools and Python's own caches.
    objects, rss = (last - first for first, last in zip(samples[1], samples[-1], strict=True))
    assert objects < MAX_NEW_OBJECTS, f"memory grew by {objects} objects"
    assert rss < MAX_NEW_BYTES, f"memory grew by {rss} bytes"
    sim.drain()
    return sim.seen


def soak_share(index, num_ops, seed):
    logging.disable(logging.WARNING)  # a handler that keeps its records would look like a leak
    gc.freeze()  # or each sample would walk all that earlier tests have left
    try:
        with tempfile.TemporaryDirectory() as folder:
            return soak_one(POLICIES[index % len(POLICIES)], num_ops, seed + index, folder)
    finally:
        gc.unfreeze()
        logging.disable(logging.NOTSET)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shares", type=int, default=3, help="processes, each with one manager")
    args = parser.parse_args()
    if not 0 < args.shares <= args.ops // 500:
        parser.error("each share needs at least 500 operations")
    run = functools.partial(soak_share, num_ops=-(-args.ops // args.shares), seed=args.seed)
    with ProcessPoolExecutor(args.shares, multiprocessing.get_context("spawn")) as processes:
        seen = sum(processes.map(run, range(args.shares)), collections.Counter())
    print("Passed:", ", ".join(f"{count:,} {name}" for name, count in sorted(seen.items())))


if __name__ == "__main__":
    main()
