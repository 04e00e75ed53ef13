"""kvjax's attention kernels on torch's tensors."""

import functools
import threading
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
from kvjax.torch_compat.dlpack import empty_in_both
from kvjax.torch_compat.ownership import cache_structure
from kvjax.torch_compat.streams import StreamOrder
from kvjax.torch_compat.views import TorchKVCache


class _StepInJax:
    """What all the calls of one step share, since handing an array to JAX is slow."""

    def __init__(self, views: TorchKVCache, batch: TorchBatch) -> None:
        self.device = device = views.memory.arrays()[0].device
        self.inputs = jax.device_put(batch.inputs, device)
        self.record = records.to_device(views.record, record_size(views.plan.platform), device)
        self.order, self.lock = StreamOrder(device), threading.Lock()
        (self.num_tokens,), self._room = batch.positions.shape, batch.inputs.bucket.num_tokens
        self._torch_device = views.device
        self._staged: dict[Any, tuple[Tensor, jax.Array]] = {}

    def stage(
        self, name: str, tensor: Any, stream: Any, by_token: bool = False, number: int = 0
    ) -> jax.Array:
        """Copy an argument into memory that JAX sees. Rows `by_token` are padded to the bucket.

        The next call on `stream` may overwrite that memory, since the stream waits for each result.
        """
        count = self.num_tokens
        if by_token and (not isinstance(tensor, Tensor) or tensor.shape[:1] != (count,)):
            raise InvalidArgumentError(
                f"{name} must be a tensor with a row for each of the step's {count} tokens, "
                f"not {getattr(tensor, 'shape', type(tensor).__name__)}."
            )
        key = name, number, tensor.shape, tensor.dtype, stream
        if (found := self._staged.get(key)) is None:
            shape = (self._room, *tensor.shape[1:]) if by_token else tensor.shape
            whole, array = empty_in_both(shape, tensor.dtype, self._torch_device)
            if by_token and count < self._room:
                whole[count:] = 0 if whole.is_floating_point() else -1
                whole = whole[:count]
            found = self._staged[key] = whole, array
        found[0].copy_(tensor.detach() if tensor.requires_grad else tensor)
        return found[1]


_steps: weakref.WeakKeyDictionary[TorchBatch, _StepInJax] = weakref.WeakKeyDictionary()


def attend(q: Tensor, views: TorchKVCache, layer: int, batch: TorchBatch, **options: Any) -> Any:
    """`kvjax.attend` for `q [T, Hq, D]` without padding. It reads the pools where they are.

    Write the step's own tokens first. The options are those of `kvjax.attend`, with tensors for
    its arrays. Each bucket and set of options compiles once for all the layers that are alike.
    On a GPU it takes its place in torch's current stream by events.

    Raises:
        OutOfStepError: `batch` is not that of the last step that began on `views`.
    """
    _check(q, views, batch)
    plan = views.memory.jax_plan
    layer = check_int("layer", layer, 0, len(plan.routes) - 1)
    if (step := _steps.get(batch)) is None:
        step = _steps[batch] = _StepInJax(views, batch)
    with step.lock:
        stream = step.order.torch_stream()
        arrays: dict[str, Any] = {"q": step.stage("q", q, stream, by_token=True)}
        static = []
        for name, value in options.items():
            if name == "selected":
                lists, by_role = jax.tree.flatten(value)
                staged = [step.stage(name, ids, stream, True, n) for n, ids in enumerate(lists)]
                arrays[name] = jax.tree.unflatten(by_role, staged)
            elif isinstance(value, Tensor):
                arrays[name] = step.stage(name, value, stream)
            else:
                static.append((name, tuple(value) if type(value) is list else value))
        if (example := _example(plan, layer)) is None:
            static.append(("layer", layer))
        else:
            arrays["layer"] = _on_device(layer, step.device)
            static.append(("group", example))
        leaves = [*views.memory.arrays(), step.record]
        step.order.hold_jax_behind(stream)  # For the arguments, and for writes to the pools.
        result = _attend(leaves, step.inputs, arrays, plan, tuple(static))
        return jax.tree.map(lambda x: step.order.copy_rows(x, step.num_tokens, stream), result)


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
