"""Time the TPU kernels beside XLA and JAX's ragged_paged_attention, and check their results."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from kvjax.pallas import KVPages, RaggedBatch, paged_attention, write_kv

HEADS, KV_HEADS, DIM, PAGE_SIZE = 32, 8, 128, 64
CASES = {
    "decode 8 x 16k": [(1, 16384)] * 8,
    "decode 64 x 4k": [(1, 4096)] * 64,
    "decode 256 x 1k": [(1, 1024)] * 256,
    "prefill 4 x 2k": [(2048, 2048)] * 4,
    "512 over 16k": [(512, 16896)],
    "mixed": [(1024, 3072), *[(1, 2048)] * 64],
}
"""Each sequence's queries and keys."""

Step = Callable[..., tuple[KVPages, Array]]


def normal(seed: int, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def random_pages(num_pages: int) -> KVPages:
    pool = normal(0, num_pages, PAGE_SIZE, KV_HEADS, 2, DIM)
    return KVPages.packed(pool, num_kv_heads=KV_HEADS, head_dim=DIM, v_head_dim=DIM)


def compare(steps: dict[str, Step], num_pages: int, args: Any, calls: int) -> dict[str, float]:
    """Microseconds a call, queued back to back. Every result must agree with the first."""
    timings, expected = {}, None
    for name, step in steps.items():
        jitted, rounds = jax.jit(step, donate_argnums=0), []
        pages, out = jitted(random_pages(num_pages), *args)
        expected = np.float32(out) if expected is None else expected
        np.testing.assert_allclose(np.float32(out), expected, atol=0.03, rtol=0.03, err_msg=name)
        for _ in range(3):
            start = time.perf_counter()
            for _ in range(calls):
                pages, out = jitted(pages, *args)
            jax.block_until_ready((pages, out))
            rounds.append((time.perf_counter() - start) / calls * 1e6)
        timings[name] = statistics.median(rounds)
    return timings


def time_attention(seqs: list[tuple[int, int]], dry_run: bool) -> dict[str, float]:
    query_lens, kv_lens = np.array(seqs, np.int32).T
    columns = -(-kv_lens.max() // PAGE_SIZE)
    page_ids = np.random.default_rng(0).permutation(len(seqs) * columns).astype(np.int32)
    page_ids = page_ids.reshape(len(seqs), columns)
    table = np.pad(page_ids, ((0, -len(seqs) % 8), (0, -columns % 128)))
    starts = np.pad(query_lens.cumsum(dtype=np.int32), (1, 0))
    batch = RaggedBatch(table, np.arange(len(seqs)), kv_lens, starts, int(query_lens.max()))

    def ours(pages: KVPages, q: Array, batch: RaggedBatch, **choice: Any) -> tuple[KVPages, Array]:
        return pages, paged_attention(q, pages, batch, **choice)

    def theirs(pages: KVPages, q: Array, batch: RaggedBatch) -> tuple[KVPages, Array]:
        fused = jax.lax.collapse(pages.buffers[0], 2, 4)
        lengths = batch.kv_lens, page_ids, batch.query_start_loc, np.int32([len(seqs)])
        return pages, ragged_paged_attention(q, fused, *lengths, sm_scale=DIM**-0.5)

    steps: dict[str, Step] = {
        "xla": partial(ours, backend="xla"),
        "kvjax": partial(ours, backend="tpu", interpret=dry_run),
    }
    if not dry_run:  # JAX's kernel does not run in the interpreter.
        steps["jax"] = theirs
    args = 2 * normal(1, starts[-1], HEADS, DIM), jax.device_put(batch)
    return compare(steps, page_ids.size, args, 1 if dry_run else 20)


def time_write(num_tokens: int, dry_run: bool) -> dict[str, float]:
    num_pages = 16 * num_tokens // PAGE_SIZE
    page_ids = np.random.default_rng(0).permutation(num_pages)[: num_tokens // PAGE_SIZE]
    slots = jnp.asarray((page_ids[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel())

    def ours(pages: KVPages, k: Array, v: Array) -> tuple[KVPages, Array]:
        pages = write_kv(pages, slots, k, v, backend="tpu", interpret=dry_run)
        return pages, pages.buffers[0][page_ids[-1]]

    def scatter(pages: KVPages, k: Array, v: Array) -> tuple[KVPages, Array]:
        rows = pages.buffers[0].at[pages.locate(slots)]
        pool = rows.set(jnp.stack([k, v], axis=2), unique_indices=True)
        return pages.with_buffers(pool), pool[page_ids[-1]]

    args = [normal(seed, num_tokens, KV_HEADS, DIM) for seed in (1, 2)]
    return compare({"xla": scatter, "kvjax": ours}, num_pages, args, 1 if dry_run else 20)


def run(dry_run: bool) -> dict[str, Any]:
    cases = {"dry run": [(1, 70), (1, 9)]} if dry_run else CASES
    timers = {name: partial(time_attention, seqs) for name, seqs in cases.items()}
    timers["write"] = partial(time_write, PAGE_SIZE if dry_run else 8192)
    results = {}
    for name, timer in timers.items():
        times = results[name] = timer(dry_run)
        ratios = [
            f"{us / times['kvjax']:.2f}x {who}" for who, us in times.items() if who != "kvjax"
        ]
        print(f"{name:16} {times['kvjax']:10.0f} us, speed {', '.join(ratios)}", flush=True)
    return {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "microseconds": results}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tpu", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--dry-run", action="store_true", help="tiny cases in the interpreter")
    args = parser.parse_args()
    if args.dry_run or jax.default_backend() == "tpu":
        results = run(args.dry_run)
    else:
        results = {"skipped": "needs a TPU"}
        print("Skipped: needs a TPU.")
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
