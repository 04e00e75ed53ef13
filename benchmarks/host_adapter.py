"""kvjax under the replay driver that times the peers' cache managers; see `host.py`."""

import collections
import time
from typing import Any

import numpy as np

import kvjax
from kvjax.planning import plan

CAPACITY = 3_000_000
SPEC = kvjax.ModelSpec.dense(num_layers=32, num_kv_heads=8, head_dim=128, context_len=131_072)


class Kvjax:
    """The public API with its validation, int32 tokens and the default policy."""

    def __init__(self, page: int, capacity: int = CAPACITY) -> None:
        self.parts: collections.Counter[str] = collections.Counter()
        self.manager = kvjax.CacheManager(
            plan(
                SPEC,
                max_total_tokens=capacity,
                page_size=page,
                max_running_requests=256,
                platform="gpu",
            )
        )

    def native(self, tokens: np.ndarray) -> np.ndarray:
        return tokens

    def as_counts(self, counts: list[int]) -> Any:
        return counts

    def request(self, tokens: np.ndarray) -> int:
        manager = self.manager
        seq = manager.admit(tokens)
        manager.commit(manager.prepare([seq], self.as_counts([len(tokens) - seq.num_cached])))
        manager.release(seq)
        return seq.num_cached

    def start_decode(self, prompts: list[np.ndarray]) -> None:
        manager = self.manager
        self.seqs = [manager.admit(prompt) for prompt in prompts]
        for seq in self.seqs:
            manager.commit(manager.prepare([seq], [seq.num_tokens - seq.num_cached]))
        self.counts = self.as_counts([1] * len(prompts))
        self.sampled = np.full(len(prompts), 7, np.int32)
        manager.append(self.seqs, self.sampled)

    def step(self) -> tuple[np.ndarray, None]:
        step = self.manager.prepare(self.seqs, self.counts)
        # Only for the driver's check: in a deployment `cache.begin` finds the slots on the device.
        start = time.process_time_ns()
        slots = step.slots()
        self.parts["device"] += time.process_time_ns() - start
        self.manager.commit(step)
        self.manager.append(self.seqs, self.sampled)
        return slots, None

    def dense_table(self, table: None, lens: Any) -> np.ndarray:
        return self.manager.prepare(self.seqs, self.counts).page_table()


class KvjaxWithArrays(Kvjax):
    """The same, with each step's token counts in an array."""

    def as_counts(self, counts: list[int]) -> np.ndarray:
        return np.array(counts, np.int32)
