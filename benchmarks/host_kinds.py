"""What windows and recurrent state cost the host beside a dense model, as the batch grows.

A request has 8,000 tokens, of which 2,000 hit, and evicts from a full pool. A decode step is
`prepare`, `commit` and `append` for every running sequence. A mixed step adds a prefill chunk of
2,048 tokens. A figure is the median of alternating rounds, in microseconds of CPU time.
"""

import argparse
import gc
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

import kvjax

LIMIT = 2.0
RUNNING = (16, 256, 1024, 4096)
PROMPT, SHARED, CHUNK, CONTEXT, SPARE_TOKENS = 8000, 2000, 2048, 2000, 400_000
CALLS = 64

FULL = kvjax.LayerSpec(kvjax.MHA(1, 64, 64))
WINDOW = kvjax.LayerSpec(kvjax.MHA(1, 64, 64), kvjax.Retention("window", 1024))
RECURRENT = kvjax.LayerSpec(state=kvjax.RecurrentState((), kvjax.StateTensor((64, 64), "float32")))
MODELS = {
    "dense": (FULL,),
    "5 window : 1 full": (*[WINDOW] * 5, FULL),
    "3 recurrent : 1 full": (*[RECURRENT] * 3, FULL),
}


class Server:
    """A manager with sequences in decode. Each kind of work returns the seconds that it took."""

    def __init__(self, layers: tuple[kvjax.LayerSpec, ...], running: int, num_steps: int) -> None:
        plan = kvjax.plan(
            kvjax.ModelSpec(layers, 65_536),
            max_total_tokens=running * (CONTEXT + 400 + num_steps) + SPARE_TOKENS,
            max_running_requests=running + 1,
            max_step_tokens=16_384,
            page_size=16,
            platform="gpu",
        )
        self.manager, self.rng = kvjax.CacheManager(plan), np.random.default_rng(0)
        lengths = CONTEXT + self.rng.integers(0, 400, running)
        self.seqs = [self._prefilled(self._prompt(length)) for length in lengths]
        self.sampled = np.full(running, 7, np.int32)
        self.manager.append(self.seqs, self.sampled)
        self.long = self.manager.admit(self._prompt(16 * CHUNK))
        self.manager.release(self.long)
        while not self.manager.stats().groups["full"].evicted:
            self.request()

    def _prompt(self, length: int) -> np.ndarray:
        return self.rng.integers(0, 150_000, length, dtype=np.int32)

    def _prefilled(self, prompt: np.ndarray) -> kvjax.Sequence:
        seq = self.manager.admit(prompt)
        self.manager.commit(self.manager.prepare([seq], [len(prompt) - seq.num_cached]))
        return seq

    def request(self) -> float:
        self.manager.release(self.long)
        prompt = self._prompt(PROMPT)
        prompt[:SHARED] = 1
        start = time.process_time()
        self.manager.release(self._prefilled(prompt))
        return time.process_time() - start

    def decode(self) -> float:
        return self._step(self.seqs, [1] * len(self.seqs))

    def mixed(self) -> float:
        if self.long.status == "released" or self.long.num_computed == self.long.num_tokens:
            self.manager.release(self.long)
            self.long = self.manager.admit(self._prompt(16 * CHUNK))
        return self._step([*self.seqs, self.long], [*[1] * len(self.seqs), CHUNK])

    def _step(self, seqs: list[kvjax.Sequence], counts: list[int]) -> float:
        start = time.process_time()
        self.manager.commit(self.manager.prepare(seqs, counts))
        self.manager.append(self.seqs, self.sampled)
        return time.process_time() - start


def measure(running: int, rounds: int) -> dict[str, dict[str, float]]:
    servers = {name: Server(layers, running, 2 * rounds * CALLS) for name, layers in MODELS.items()}
    samples: dict[str, dict[str, list[float]]] = {"request": {}, "decode": {}, "mixed": {}}
    gc.collect()
    gc.freeze()
    for _ in range(rounds):
        for work, by_model in samples.items():
            for name, server in servers.items():
                seconds = [getattr(server, work)() for _ in range(CALLS)]
                by_model.setdefault(name, []).append(1e6 * float(np.mean(seconds)))
    gc.unfreeze()
    for server in servers.values():
        server.manager.audit()
    return {
        work: {name: round(float(np.median(times)), 1) for name, times in by_model.items()}
        for work, by_model in samples.items()
    }


def run(running: list[int], rounds: int) -> dict[str, Any]:
    us = {count: measure(count, rounds) for count in running}
    ratios = {
        count: {work: round(max(row.values()) / row["dense"], 2) for work, row in table.items()}
        for count, table in us.items()
    }
    worst = max(ratio for row in ratios.values() for ratio in row.values())
    return {"us": us, "dearest_over_dense": ratios, "under_limit": worst <= LIMIT}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_kinds", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--running", type=int, nargs="+", default=RUNNING)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    text = json.dumps(run(args.running, args.rounds), indent=1)
    print(text)
    if args.json:
        args.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
