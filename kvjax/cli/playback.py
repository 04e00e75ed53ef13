"""Plays requests through a real `CacheManager`, one at a time and without a device."""

import dataclasses
import time
from collections.abc import Callable, Sequence

import numpy as np

from kvjax.cli.traces import TraceRequest
from kvjax.manager import CacheManager
from kvjax.planning import ModelSpec, plan
from kvjax.tiers.placement.tiering import Policies, Tiering

_OUTPUT_TOKEN = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Setup:
    capacity: int
    policy: str
    page_size: int = 16
    host_capacity: int = 0
    block_tokens: int = 512
    with_outputs: bool = False


@dataclasses.dataclass(frozen=True)
class Outcome:
    capacity: int
    policy: str
    hit_rate: float
    hit_tokens: int
    host_hit_tokens: int
    """The part of `hit_tokens` that came from the host tier."""
    prompt_tokens: int
    num_too_long: int
    """Requests larger than the whole cache. They count as misses."""
    seconds: float


def play(
    requests: Sequence[TraceRequest], setup: Setup, advance: Callable[[], None] = lambda: None
) -> Outcome:
    started, size = time.perf_counter(), setup.page_size
    lengths = [r.input_length + r.output_length * setup.with_outputs for r in requests]
    room = setup.capacity // size * size
    spec = ModelSpec.dense(num_layers=1, num_kv_heads=1, head_dim=1, context_len=max(lengths))
    layout = plan(spec, max_total_tokens=setup.capacity, page_size=size, max_running_requests=1)
    manager = CacheManager(layout, setup.policy)
    host_pages = setup.host_capacity // size
    tiering = Tiering(manager, [host_pages], Policies()) if host_pages else None
    block_ids: dict[object, int] = {}
    for request, length in zip(requests, lengths, strict=True):
        advance()
        if length > room:
            continue
        has_tail = len(request.hash_ids) * setup.block_tokens < request.input_length
        names = [*request.hash_ids, *[object()] * has_tail]  # A tail without an id matches nothing.
        blocks = [block_ids.setdefault(each, len(block_ids)) for each in names]
        counts = [setup.block_tokens] * len(blocks)
        counts[-1] -= sum(counts) - request.input_length
        seq = manager.admit(np.array(blocks, np.int32).repeat(counts))
        if tiering is not None:
            tiering.sync()
        if length > request.input_length:
            manager.extend(seq, np.full(length - request.input_length, _OUTPUT_TOKEN, np.int32))
        manager.commit(manager.prepare([seq], length - seq.num_cached))
        manager.release(seq)
    stats, prompt_tokens = manager.stats(), sum(r.input_length for r in requests)
    return Outcome(
        capacity=setup.capacity,
        policy=setup.policy,
        hit_rate=stats.hit_tokens / prompt_tokens,
        hit_tokens=stats.hit_tokens,
        host_hit_tokens=stats.tiers.host_hit_tokens if stats.tiers else 0,
        prompt_tokens=prompt_tokens,
        num_too_long=len(requests) - stats.num_requests,
        seconds=time.perf_counter() - started,
    )
