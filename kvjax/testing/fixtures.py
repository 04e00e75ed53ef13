"""Small caches to test with, and NaN wherever a correct step never looks."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvjax.errors import InvalidArgumentError
from kvjax.manager.inputs import StepInputs
from kvjax.manager.manager import CacheManager
from kvjax.manager.step import Step
from kvjax.pallas.checks import as_indices
from kvjax.planning import ModelSpec
from kvjax.pools import device
from kvjax.pools.array_ops import reinterpret
from kvjax.pools.batch import Batch
from kvjax.pools.cache import KVCache
from kvjax.pools.checks import check_alive, check_type
from kvjax.prefix.identity import EncoderInput

_ROOM_TO_GROW = 32
"""Tokens that each of `tiny_step`'s sequences can go on for."""


class TinyStep(NamedTuple):
    cache: KVCache
    """Already begun, so it goes with `batch`. Beginning it again with `inputs` is harmless."""
    batch: Batch
    inputs: StepInputs
    step: Step
    """Prepared and not committed. Commit it to go on with `step.seqs`."""
    manager: CacheManager


def tiny_step(
    lens: Sequence[int] = (5, 3),
    spec: ModelSpec | None = None,
    *,
    num_layers: int = 2,
    num_kv_heads: int = 2,
    head_dim: int = 16,
    **plan_options: Any,
) -> TinyStep:
    """A poisoned cache, and the first step of sequences with `lens` tokens each.

    Args:
        spec: the model. By default a dense one of the sizes given.
        plan_options: for `kvjax.plan`. The defaults are float32 in pages of 4, with room for a few
            more tokens and sequences.
    """
    counts = np.asarray(as_indices("lens", lens, (None,), low=1)).tolist()
    longest, num_seqs = max(counts, default=0) + _ROOM_TO_GROW, len(counts) + 2
    spec = spec or ModelSpec.dense(
        num_layers=num_layers, num_kv_heads=num_kv_heads, head_dim=head_dim, context_len=longest
    )
    check_type("spec", spec, ModelSpec, "ModelSpec.from_hf")
    page_size = plan_options.setdefault("page_size", 4)
    defaults = {
        "kv_dtype": "float32",
        "context_len": min(longest, spec.context_len),
        "max_running_requests": num_seqs,
        "max_total_tokens": num_seqs * (longest + page_size),
        "max_step_tokens": max(sum(counts), _ROOM_TO_GROW),
    }
    plan = device.plan(spec, **defaults | plan_options)
    # A test of one step may attend with causal=False, which a plan that reuses prefixes refuses.
    reuse, plan = plan.reuse and plan.causal, dataclasses.replace(plan, reuse=False)
    manager = CacheManager(plan, reuse=reuse)
    cache = poison(KVCache.create(plan), manager)
    seqs = []
    for number, count in enumerate(counts):
        encoder = EncoderInput(plan.max_encoder_len, str(number)) if plan.max_encoder_len else None
        seqs.append(manager.admit(np.arange(count) + number, encoder=encoder))
    step = manager.prepare(seqs, counts)
    cache, batch = _begin(cache, step.inputs)
    return TinyStep(cache, batch, step.inputs, step, manager)


_begin = jax.jit(KVCache.begin, donate_argnums=0)


def poison(cache: KVCache, manager: CacheManager | Sequence[CacheManager]) -> KVCache:
    """A copy of the cache with NaN in the reserved page and every free one, in any format.

    Call it before `prepare`: the pages that a step then takes keep NaN in their unwritten tails.
    For data-parallel replicas, pass their managers in order.
    """
    check_type("cache", cache, KVCache, "KVCache.create")
    check_alive("cache", cache)
    managers = list(manager) if isinstance(manager, Sequence) else [manager]
    plan, replicas = cache.plan, cache.plan.dp if cache.placement else 1
    if [getattr(each, "plan", None) for each in managers] != [plan] * replicas:
        raise InvalidArgumentError(f"poison needs {replicas} manager(s) with the cache's plan.")
    for index, arena in enumerate(plan.arenas):
        unused = np.zeros((replicas, 1, arena.num_pages), bool)
        for replica, each in enumerate(managers):
            unused[replica, 0, [0, *each.free_pages(index)]] = True
        for pool in () if arena.stripes else arena.pools:
            rows = unused.repeat(plan.pools[pool].num_layers, axis=1).reshape(-1)
            old = cache.pools[pool].buffers
            new = [jax.device_put(_set_all_bits(array, rows), array.sharding) for array in old]
            cache = cache.with_buffers(pool, new)
    return cache


@jax.jit
def _set_all_bits(buffer: Array, rows: Array) -> Array:
    """All bits set is NaN in every float type, and as an fp4 block's scale."""
    bits = reinterpret(buffer, f"uint{8 * buffer.dtype.itemsize}")
    chosen = jnp.expand_dims(rows, range(1, buffer.ndim))
    return reinterpret(jnp.where(chosen, ~jnp.zeros((), bits.dtype), bits), buffer.dtype)
