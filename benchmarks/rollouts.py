"""Whole jobs beside nano-vllm, with Qwen3-0.6B's shape, random weights and a temperature of 0.6.

    KVJAX_NANO_VLLM=path/to/its/clone KVJAX_FA3=... python -m benchmarks.rollouts

batch: 256 requests, with prompts and answers of 100 to 1,024 tokens.
groups: 32 prompts of 4,000 tokens, with 8 samples of 512 tokens each.

Each engine has a process, and a pool that holds a whole job; together they take about 76 GB. They
start at the same time, without compilation caches, and `start` is the time from there to the end
of a first batch. Then they take turns, on new prompts for each run. nano-vllm has no top-p.
"""

import argparse
import json
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.quiet import wait_for_other_threads
from benchmarks.shapes import QWEN_600M, TINY

TEMPERATURE, CONTEXT_LEN = 0.6, 4608


class Job(NamedTuple):
    prompts: list[list[int]]
    answer_lens: list[int]
    samples: int = 1
    top_p: float = 1.0


class Size(NamedTuple):
    config: dict[str, Any]
    requests: int = 256
    longest: int = 1024
    group_prompt: int = 4000
    group_answer: int = 512

    def batch(self, seed: int, top_p: float = 1.0) -> Job:
        shape = (2, self.requests)
        lens = np.random.default_rng(0).integers(
            self.longest * 100 // 1024, self.longest + 1, shape
        )
        return Job(self._prompts(seed, lens[0].tolist()), lens[1].tolist(), top_p=top_p)

    def groups(self, seed: int, answer_len: int | None = None) -> Job:
        count = self.requests // 8
        prompts = self._prompts(seed, [self.group_prompt] * count)
        return Job(prompts, [answer_len or self.group_answer] * count, samples=8)

    def pool_tokens(self, page_size: int) -> int:
        """Room for the groups, which is also the most that the batch holds at one time."""
        shared = (self.group_prompt - 1) // page_size
        own = -(-(self.group_prompt + self.group_answer) // page_size) - shared
        return (self.requests // 8 * shared + (self.requests + 1) * own) * page_size

    def _prompts(self, seed: int, lens: list[int]) -> list[list[int]]:
        rng = np.random.default_rng(seed)
        return [rng.integers(0, self.config["vocab_size"], length).tolist() for length in lens]


Generate = Callable[[Job], list[list[int]]]


def start_kvjax(size: Size) -> Generate:
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.43")  # Of a card of 80 GB.
    import kvjax
    from kvjax.engine import Engine, Sampling, random_model

    model = random_model(size.config)
    plan = kvjax.plan(
        model.config.spec,
        kv_dtype=model.dtype,
        context_len=CONTEXT_LEN,
        max_total_tokens=size.pool_tokens(16),
        max_running_requests=size.requests,
    )
    engine = Engine(model, kvjax.KVCache.create(plan), kvjax.CacheManager(plan))

    def generate(job: Job) -> list[list[int]]:
        options: dict[str, Any] = {"temperature": TEMPERATURE, "top_p": job.top_p, "n": job.samples}
        requests = []
        for prompt, length in zip(job.prompts, job.answer_lens, strict=True):
            requests += engine.submit(prompt, Sampling(max_new_tokens=length, **options))
        while engine.busy:
            engine.step()
        return [request.token_ids for request in requests]

    return generate


def start_peer(size: Size) -> Generate:
    from benchmarks import nano_vllm

    generate = nano_vllm.start(size.config, size.requests, CONTEXT_LEN, size.pool_tokens(256))
    # Every prompt's first sample comes first, or the others would not find its prefix cached.
    return lambda job: generate(
        job.prompts * job.samples, job.answer_lens * job.samples, TEMPERATURE
    )


def serve(start: Callable[[Size], Generate], size: Size, pipe: Connection) -> None:
    """Answer each job with its seconds and the moment at which it ended."""
    generate = start(size)
    while job := pipe.recv():
        began = time.monotonic()
        answers = generate(job)
        ended = time.monotonic()
        assert sorted(map(len, answers)) == sorted(job.answer_lens * job.samples)
        wait_for_other_threads()
        pipe.send((ended - began, ended))


class Side:
    def __init__(self, start: Callable[[Size], Generate], size: Size) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.began = time.monotonic()
        self.process = context.Process(target=serve, args=(start, size, theirs))
        self.process.start()
        theirs.close()

    def seconds(self, job: Job) -> float:
        self.pipe.send(job)
        return self.pipe.recv()[0]


def run(size: Size, with_peer: bool, wait_for_card: Callable[[], Any] = lambda: None) -> dict:
    starts = {"kvjax": start_kvjax} | ({"nano-vllm": start_peer} if with_peer else {})
    sides = {name: Side(start, size) for name, start in starts.items()}
    results: dict[str, Any] = {}

    def report(name: str, seconds: dict[str, float], job: Job | None = None) -> None:
        results[name] = row = {f"{side}_s": round(value, 2) for side, value in seconds.items()}
        if job is not None:
            num_tokens = sum(job.answer_lens) * job.samples
            row |= {f"{side}_tokens_per_s": round(num_tokens / s) for side, s in seconds.items()}
        if with_peer:
            row["ratio"] = round(seconds["nano-vllm"] / seconds["kvjax"], 3)
        print(name, row, flush=True)

    try:
        # The short jobs compile what the first batch has not.
        short = size.batch(2, 0.95)
        short = short._replace(answer_lens=[1 + length // 8 for length in short.answer_lens])
        warming = {"kvjax": [short, size.groups(3, 32)], "nano-vllm": [size.groups(3, 8)]}
        in_parallel(sides, {name: [size.batch(1), *warming[name]] for name in sides}, report)
        wait_for_card()
        job = size.batch(4)
        report("batch", seconds := {name: side.seconds(job) for name, side in sides.items()}, job)
        job = size.batch(5, 0.95)
        report("batch, top_p 0.95", seconds | {"kvjax": sides["kvjax"].seconds(job)}, job)
        job = size.groups(6)
        report("groups", {name: side.seconds(job) for name, side in sides.items()}, job)
    finally:
        for side in sides.values():
            side.process.kill()
    return results


def in_parallel(sides: dict[str, Side], jobs: dict[str, list[Job]], report: Callable) -> None:
    """Run each side's jobs, and report when the first ones ended."""

    def drive(name: str) -> float:
        ends = []
        for job in jobs[name]:
            sides[name].pipe.send(job)
            ends.append(sides[name].pipe.recv()[1])
        return ends[0] - sides[name].began

    with ThreadPoolExecutor() as threads:
        report("start", dict(zip(sides, threads.map(drive, sides), strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rollouts", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--tiny", action="store_true", help="a dry run, on any device")
    args = parser.parse_args()
    with_peer = "KVJAX_NANO_VLLM" in os.environ
    if args.tiny:
        results = run(Size(QWEN_600M | TINY, 8, 32, 64, 8), with_peer)
    elif with_peer:
        results = run(Size(QWEN_600M), with_peer)
    else:
        results = {"skipped": "needs KVJAX_NANO_VLLM, and a Hopper card"}
    print(json.dumps(results, indent=1))
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
