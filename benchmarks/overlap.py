"""What the host tier costs a running engine, with Qwen3-0.6B's shape and random weights.

Saving: 64 prompts of 4,000 tokens with answers of 32, with the default host tier and without one.
The clock stops when the last page has reached the host.

Loading: 48 such requests decode, or 12, while another arrives whose first 16k tokens are on the
host. The clock runs from its arrival until just after its first token. The peer is as many steps
with that prefix on the device. Each figure is a median, and the two sides take turns.

The pool just holds this work. Staging has what a default plan keeps for it on this device.
"""

import argparse
import functools
import json
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import kvjax
from benchmarks.quiet import wait_for_other_threads
from benchmarks.shapes import QWEN_600M, TINY
from benchmarks.tiers import evict_device
from kvjax.engine import Engine, Llama, Request, Sampling, random_model

ANSWER, LONGEST_DECODE, SETTLING_STEPS = 32, 768, 3


class Overlap:
    """Two engines that take turns on one cache: one has the default host tier, and one none."""

    def __init__(self, model: Llama, num_prompts: int, prompt_len: int, prefix_len: int) -> None:
        rng, vocab = np.random.default_rng(0), model.config.vocab_size
        self.prompts = rng.integers(0, vocab, (num_prompts, prompt_len))
        self.prefix_len, self.long_prompt = prefix_len, rng.integers(0, vocab, prefix_len + 16)
        for_loading = num_prompts * 3 // 4 * (prompt_len + LONGEST_DECODE) + prefix_len
        sized = functools.partial(
            kvjax.plan,
            model.config.spec,
            kv_dtype=model.dtype,
            context_len=prefix_len + LONGEST_DECODE,
            max_running_requests=num_prompts,
        )
        self.plan = plan = sized(
            max_total_tokens=max(num_prompts * (prompt_len + ANSWER), for_loading) + 1024,
            staging_memory=sized().staging_bytes,
        )
        cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan)
        self.tiers = kvjax.Tiers(manager, cache)
        cache = self.tiers.warm_up(cache)
        self.tiered = self._current = Engine(model, cache, manager, tiers=self.tiers)
        self.plain = Engine(model, cache, kvjax.CacheManager(plan))

    def _start(self, engine: Engine) -> None:
        engine.cache, self._current = jax.block_until_ready(self._current.cache), engine
        engine.manager.reset()

    def time_batch(self, engine: Engine) -> float:
        self._start(engine)
        start = time.perf_counter()
        engine.generate(self.prompts, Sampling(max_new_tokens=ANSWER))
        if engine.tiers:
            engine.cache = engine.tiers.flush(engine.cache)
        jax.block_until_ready(engine.cache)
        return time.perf_counter() - start

    def saving(self, repeats: int) -> dict[str, float]:
        before = self.tiered.manager.stats().tiers
        times = [list(map(self.time_batch, (self.plain, self.tiered))) for _ in range(repeats)]
        after = self.tiered.manager.stats().tiers
        num_pages = (after.offloaded_pages - before.offloaded_pages) / repeats
        assert num_pages * self.plan.page_size >= self.prompts.size, "Pages were left out."
        without, with_tier = np.median(times, axis=0)
        return {
            "saved_gb": num_pages * self.plan.page_size * self.plan.bytes_per_token / 1e9,
            "without_s": without,
            "with_s": with_tier,
            "ratio": without / with_tier,
        }

    def _arrive(self, num_steps: int | None = None) -> tuple[float, int, Request]:
        """The seconds and steps from submitting the long prompt until just after its token."""
        engine = self.tiered
        for _ in range(SETTLING_STEPS):
            engine.step()
        start, first = time.perf_counter(), engine.stats.steps
        (request,) = engine.submit(self.long_prompt, Sampling(max_new_tokens=1))
        while request.finish_reason is None:
            engine.step()
        for _ in range(num_steps - engine.stats.steps + first if num_steps else 1):
            engine.step()
        assert request.cached_tokens == self.prefix_len
        return time.perf_counter() - start, engine.stats.steps - first, request

    def loading(self, num_decoding: int, repeats: int) -> dict[str, float]:
        self._start(engine := self.tiered)
        engine.generate([self.long_prompt], Sampling(max_new_tokens=1))
        sampling = Sampling(max_new_tokens=LONGEST_DECODE)
        decoders = [engine.submit(prompt, sampling)[0] for prompt in self.prompts[:num_decoding]]
        while not all(request.token_ids for request in decoders):
            engine.step()
        engine.cache, trials = self.tiers.flush(engine.cache), []
        for _ in range(repeats):
            evict_device(engine.manager)
            from_host, num_steps, loaded = self._arrive()
            on_device, _, resident = self._arrive(num_steps)
            assert abs(loaded.logprobs[0] - resident.logprobs[0]) < 0.05
            trials.append((on_device / from_host, from_host, on_device, num_steps))
        assert not any(request.finish_reason for request in decoders), "The decodes ended early."
        for request in decoders:
            engine.cancel(request)
        while engine.busy:
            engine.step()
        names = "ratio", "from_host_s", "on_device_s", "steps"
        return dict(zip(names, map(statistics.median, zip(*trials, strict=True)), strict=True))

    def warm_up(self) -> None:
        self.measure(1, 1)
        wait_for_other_threads()

    def measure(self, saves: int = 3, loads: int = 7) -> dict[str, Any]:
        counts = len(self.prompts) * 3 // 4, len(self.prompts) * 3 // 16
        results = {"saving": self.saving(saves)}
        return results | {f"loading beside {n}": self.loading(n, loads) for n in counts}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--prompts", type=int, default=64, help="fewer need less than 36 GB")
    parser.add_argument("--tiny", action="store_true", help="a dry run, on any device")
    args = parser.parse_args()
    results: dict[str, Any] = {"skipped": "needs a GPU"}
    if args.tiny or jax.default_backend() == "gpu":
        config, lengths = (QWEN_600M | TINY, (32, 256)) if args.tiny else (QWEN_600M, (4000, 16384))
        overlap = Overlap(random_model(config), args.prompts, *lengths)
        with overlap.tiers:
            overlap.warm_up()
            results = overlap.measure()
        results["staging_bytes"] = overlap.plan.staging_bytes
        results["device"] = jax.devices()[0].device_kind
    print(json.dumps(results, indent=1))
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
