"""Times JAX and torch alike: the card's time for queued steps of many calls each.

The stream is held by a sleeping kernel while the steps are queued, and the clock runs from its end
to theirs. So gaps between kernels count, and the host's time to queue them is reported apart.
"""

import collections
import dataclasses
import math
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

_ROUNDS = 3
_ROUND_SECONDS = 0.02
_L2_EVICTING_BYTES = 256 << 20
_MAX_QUEUED_CALLS = 300
"""Beyond about a thousand queued kernels, the driver makes the host wait."""
_MAX_QUEUED_STEPS = 24
"""And beyond 32 queued steps, JAX does."""


@dataclasses.dataclass
class Contender:
    name: str
    """Contenders of one name are settings of one peer, and the fastest counts."""
    step: Callable[[], Any]
    """Queues the calls and returns at once."""
    result: Callable[[Any], Any]
    """From what `step` returned, the last call's result as torch tensors."""
    is_torch: bool = False


def graphed(name: str, step: Callable[[], Any]) -> Contender:
    """A torch step as a CUDA graph, which takes Python out of its time."""
    step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    # The graph does not keep its inputs alive, so hold on to the function that does.
    return Contender(name, graph.replay, lambda _, step=step: result, is_torch=True)


def to_jax(tensors: Any) -> Any:
    """The same memory, so that all contenders read the same addresses."""
    torch.cuda.synchronize()
    return jax.tree.map(jnp.from_dlpack, tensors)


def measure(
    contenders: list[Contender], calls: int, check: Callable[[str, Any], None]
) -> dict[str, Any]:
    """Microseconds a call: medians of rounds in which the contenders take turns."""
    samples: list[list[_Sample]] = []
    for contender in contenders:
        _sample(contender, 1, 0)
        samples.append([_sample(contender, 1, 0.003)[0]])
    for number in range(_ROUNDS):
        for contender, earlier in zip(contenders, samples, strict=True):
            most = max(min(_MAX_QUEUED_CALLS // calls, _MAX_QUEUED_STEPS), 1)
            count = min(math.ceil(_ROUND_SECONDS / earlier[-1].device), most)
            hold = min(2 * count * earlier[-1].host + 0.003, 0.05)
            sample, returned = _sample(contender, count, hold)
            earlier.append(sample)
            if number == _ROUNDS - 1:
                check(contender.name, contender.result(returned))
    results: dict[str, Any] = {"us": {}, "host_us": {}}
    for contender, (_, *rounds) in zip(contenders, samples, strict=True):
        device, host = (statistics.median(each) / calls * 1e6 for each in zip(*rounds, strict=True))
        if device < results["us"].get(contender.name, math.inf):
            results["us"][contender.name] = round(device, 2)
            results["host_us"][contender.name] = round(host, 2)
    if os.environ.get("KVJAX_PROFILE"):
        results["kernel_us"] = {each.name: _profile(each, calls) for each in contenders}
    return results


def warm_up() -> None:
    """The first use of each library is slow."""
    probe = torch.randn(64, 64, device="cuda")
    idle = Contender("", lambda: (probe @ probe).logsumexp(0).cpu().numpy(), lambda _: None)
    _sample(idle, 1, 0)
    if os.environ.get("KVJAX_PROFILE"):
        _profile(idle, 1)


class _Sample(NamedTuple):
    """Seconds a step."""

    device: float
    host: float


def _sample(contender: Contender, count: int, hold_seconds: float) -> tuple[_Sample, Any]:
    _evict_l2()
    start = time.perf_counter()
    is_over, wait = (_hold_torch if contender.is_torch else _hold_jax)(hold_seconds)
    queuing = time.perf_counter()
    for _ in range(count):
        returned = contender.step()
    host = time.perf_counter() - queuing
    if not is_over():
        wait()
        start = time.perf_counter()
    elif hold_seconds:
        # The hold ended unseen, as it does when a step makes the host wait: XLA's loops do. A clock
        # that started before it would count the hold, so time these steps without one.
        jax.block_until_ready(returned)
        return _sample(contender, count, 0)
    jax.block_until_ready(jax.tree.leaves(returned)[-1:])
    torch.cuda.synchronize()
    return _Sample((time.perf_counter() - start) / count, host / count), returned


def _evict_l2() -> None:
    """So that no contender finds what the one before it left in the cache."""
    torch.empty(_L2_EVICTING_BYTES, dtype=torch.uint8, device="cuda").max().item()


def _hold_torch(seconds: float) -> tuple[Callable[[], bool], Callable[[], Any]]:
    torch.cuda._sleep(int(seconds * 2e9))
    event = torch.cuda.Event()
    event.record()
    return event.query, event.synchronize


def _hold_jax(seconds: float) -> tuple[Callable[[], bool], Callable[[], Any]]:
    done = _sleep(np.array([seconds * 1e5], np.int32))
    return done.is_ready, done.block_until_ready


@jax.jit
def _sleep(naps: jax.Array) -> jax.Array:
    def body(naps: Any, done: Any) -> None:
        jax.lax.fori_loop(0, naps[0], lambda *_: pl.delay(16_000), None)
        done[0] = naps[0]

    params = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
    return plgpu.kernel(body, out_type=jax.typeof(naps), compiler_params=params)(naps)


def _profile(contender: Contender, calls: int) -> dict[str, float]:
    """Each kernel's own time for one call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        jax.block_until_ready(contender.step())
        torch.cuda.synchronize()
    totals: dict[str, float] = collections.defaultdict(float)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            totals[event.name[:60]] += event.device_time / calls
    return {name: round(total, 2) for name, total in totals.items()}
