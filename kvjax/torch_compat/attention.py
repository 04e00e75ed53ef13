"""kvjax's attention kernels on torch's tensors."""

import functools
import weakref
from typing import Any

import jax
import torch
from torch import Tensor

from kvjax.errors import InvalidArgumentError, OutOfStepError, UnsupportedError
from kvjax.manager import StepInputs
from kvjax.planning.buckets import record_size
from kvjax.planning.limits import check_int
from kvjax.planning.plans import Plan
from kvjax.pools import attention, records
from kvjax.pools.begin import describe_step
from kvjax.pools.checks import check_type
from kvjax.torch_compat.batch import TorchBatch
from kvjax.torch_compat.dlpack import argument_from_torch, results_to_torch
from kvjax.torch_compat.ownership import cache_structure
from kvjax.torch_compat.views import TorchKVCache

_uploaded: weakref.WeakKeyDictionary[TorchBatch, tuple[StepInputs, jax.Array]] = (
    weakref.WeakKeyDictionary()
)
"""Each step's inputs and record on the device, for all its layers."""


def attend(q: Tensor, views: TorchKVCache, layer: int, batch: TorchBatch, **options: Any) -> Any:
    """`kvjax.attend` for `q [T, Hq, D]` without padding. It reads the pools where they are.

    Write the step's own tokens first. The options are those of `kvjax.attend`, with tensors for
    its arrays. Each bucket and set of options compiles once for all the layers that are alike.
    On a GPU it is ordered with torch's current stream by events.

    Raises:
        OutOfStepError: `batch` is not that of the last step that began on `views`.
    """
    _check(q, views, batch)
    plan, room = views.memory.jax_plan, batch.inputs.bucket.num_tokens
    (count,) = batch.positions.shape
    layer = check_int("layer", layer, 0, len(plan.routes) - 1)

    def padded(name: str, rows: Any, fill: int) -> jax.Array:
        if not isinstance(rows, Tensor) or rows.shape[:1] != (count,):
            raise InvalidArgumentError(
                f"{name} must be a tensor with a row for each of the step's {count} tokens, "
                f"not {getattr(rows, 'shape', type(rows).__name__)}."
            )
        if count < room:
            rows = torch.nn.functional.pad(
                rows, (0, 0) * (rows.ndim - 1) + (0, room - count), value=fill
            )
        return shared(rows)

    def shared(tensor: Tensor) -> jax.Array:
        return argument_from_torch(tensor.to(views.device))

    selected = jax.tree.map(lambda ids: padded("selected", ids, -1), options.pop("selected", None))
    arrays = {k: shared(v) for k, v in options.items() if isinstance(v, Tensor)}
    static = [
        (k, tuple(v) if type(v) is list else v) for k, v in options.items() if k not in arrays
    ]
    # Taking the queries makes JAX wait for torch's stream, and so for the writes to the pools.
    arrays |= {"q": padded("q", q, 0), "selected": selected}
    leaves = views.memory.arrays()
    device = leaves[0].device
    if batch not in _uploaded:
        record = records.to_device(views.record, record_size(plan.platform), device)
        _uploaded[batch] = jax.device_put(batch.inputs, device), record
    inputs, record = _uploaded[batch]
    if (example := _example(plan, layer)) is None:
        static.append(("layer", layer))
    else:
        arrays["layer"], static = _on_device(layer, device), [*static, ("group", example)]
    results, shape = jax.tree.flatten(
        _attend([*leaves, record], inputs, arrays, plan, tuple(static))
    )
    return jax.tree.unflatten(shape, results_to_torch(results, count))


@functools.cache
def _on_device(number: int, device: jax.Device) -> jax.Array:
    return jax.device_put(number, device)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _attend(
    leaves: list[jax.Array], inputs: StepInputs, arrays: dict[str, Any], plan: Plan, static: Any
) -> Any:
    cache = jax.tree.unflatten(cache_structure(plan), leaves)
    batch = describe_step(plan, cache.tables, cache.record, inputs.unpack(), inputs.bucket)
    return attention.attend(cache=cache, batch=batch, **arrays, **dict(static))


@functools.lru_cache(maxsize=1024)
def _example(plan: Plan, layer: int) -> int | None:
    """The first of the layers that share this one's groups, if one program can serve them all."""
    places = [{(at.group, at.pool) for at in routes.values()} for routes in plan.routes]
    peers = [each for each, own in enumerate(places) if own & places[layer]]
    kinds = {(plan.layers[each], frozenset(places[each])) for each in peers}
    return peers[0] if len(kinds) == 1 else None


def _check(q: Tensor, views: TorchKVCache, batch: TorchBatch) -> None:
    check_type("views", views, TorchKVCache, "TorchKVCache.create or Lease.views")
    check_type("batch", batch, TorchBatch, "views.begin")
    views.check()
    if batch.record is not views.record:
        raise OutOfStepError("This batch is not that of the last step that began on these views.")
    if getattr(q, "requires_grad", False) and torch.is_grad_enabled():
        raise UnsupportedError("attend has no derivative. Call it under torch.no_grad().")
    if views.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError("attend runs on JAX's stream, so a CUDA graph cannot capture it.")
