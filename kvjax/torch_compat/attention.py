"""kvjax's attention kernels on torch's tensors."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor

from kvjax.errors import InvalidArgumentError, OutOfStepError, UnsupportedError
from kvjax.manager import StepInputs
from kvjax.planning.buckets import Bucket, record_size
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
    """What all the calls of one step share, since a call's time on the host bounds its speed."""

    def __init__(self, views: TorchKVCache, batch: TorchBatch) -> None:
        self._plan, self._bucket = views.memory.jax_plan, batch.inputs.bucket
        self._device = device = views.memory.arrays()[0].device
        self.packed = jax.device_put(batch.inputs.packed, device)
        self.record = records.to_device(views.record, record_size(views.plan.platform), device)
        self.order, self.lock = StreamOrder(device), threading.Lock()
        (self.num_tokens,), self._torch_device = batch.positions.shape, views.device
        self._examples = _examples(self._plan)
        self._staged: dict[Any, tuple[Tensor, jax.Array]] = {}
        self._programs: dict[Any, Callable[..., Any]] = {}

    def stage(
        self, name: str, tensor: Any, stream: Any, by_token: bool = False, number: int = 0
    ) -> jax.Array:
        """Copy an argument into memory that JAX sees. Rows `by_token` are padded to the bucket.

        The next call on `stream` may overwrite that memory, since the stream waits for each result.
        """
        count, room = self.num_tokens, self._bucket.num_tokens
        if by_token and (not isinstance(tensor, Tensor) or tensor.shape[:1] != (count,)):
            raise InvalidArgumentError(
                f"{name} must be a tensor with a row for each of the step's {count} tokens, "
                f"not {getattr(tensor, 'shape', type(tensor).__name__)}."
            )
        key = name, number, tensor.shape, tensor.dtype, stream
        if (found := self._staged.get(key)) is None:
            shape = (room, *tensor.shape[1:]) if by_token else tensor.shape
            whole, array = empty_in_both(shape, tensor.dtype, self._torch_device)
            if by_token and count < room:
                whole[count:] = 0 if whole.is_floating_point() else -1
                whole = whole[:count]
            found = self._staged[key] = whole, array
        found[0].copy_(tensor.detach() if tensor.requires_grad else tensor)
        return found[1]

    def program(self, layer: int, arrays: dict[str, Any], static: list[Any]) -> Callable[..., Any]:
        """The jitted function for these options. The layer joins `arrays`, if it can be traced."""
        if (example := self._examples[layer]) is None:
            key = (*static, ("layer", layer))
        else:
            key, arrays["layer"] = (*static, ("group", example)), _on_device(layer, self._device)
        if (found := self._programs.get(key)) is None:
            found = self._programs[key] = _program(self._plan, self._bucket, key)
        return found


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
    layer = check_int("layer", layer, 0, len(views.plan.routes) - 1)
    if (step := _steps.get(batch)) is None:
        step = _steps[batch] = _StepInJax(views, batch)
    with step.lock:
        order, count = step.order, step.num_tokens
        stream = order.torch_stream()
        arrays: dict[str, Any] = {"q": step.stage("q", q, stream, by_token=True)}
        static = []
        for name, value in options.items():
            if name == "selected":
                lists, by_role = jax.tree.flatten(value)
                staged = [step.stage(name, ids, stream, True, n) for n, ids in enumerate(lists)]
                arrays[name] = jax.tree.unflatten(by_role, staged)
            elif isinstance(value, Tensor):
                arrays[name] = step.stage(name, value, stream)
            elif hasattr(value, "shape") and type(value).__hash__ is None:
                raise InvalidArgumentError(f"{name} must be a tensor, not {type(value).__name__}.")
            else:
                static.append((name, tuple(value) if type(value) is list else value))
        program = step.program(layer, arrays, static)
        order.hold_jax_behind(stream)  # For the arguments, and for writes to the pools.
        result = program(views.memory.arrays(), step.record, step.packed, arrays)
        if isinstance(result, (tuple, list)):
            return tuple(order.copy_rows(each, count, stream) for each in result)
        return order.copy_rows(result, count, stream)


@functools.cache
def _on_device(number: int, device: jax.Device) -> jax.Array:
    return jax.device_put(number, device)


@functools.lru_cache(maxsize=4096)
def _program(plan: Plan, bucket: Bucket, static: Any) -> Callable[..., Any]:
    """These are not static arguments of one function, since JAX would compare them in each call."""

    def torch_attend(leaves: Any, record: jax.Array, packed: jax.Array, arrays: Any) -> Any:
        cache = jax.tree.unflatten(cache_structure(plan), [*leaves, record])
        fields = StepInputs(packed, bucket).unpack()
        batch = describe_step(plan, cache.tables, cache.record, fields, bucket)
        return attention.attend(cache=cache, batch=batch, **arrays, **dict(static))

    return jax.jit(torch_attend)


@functools.lru_cache(maxsize=64)
def _examples(plan: Plan) -> list[int | None]:
    """By layer, the first of those that share its groups, if one program can serve them all."""
    places = [frozenset((at.group, at.pool) for at in routes.values()) for routes in plan.routes]

    def example(layer: int) -> int | None:
        peers = [each for each, own in enumerate(places) if own & places[layer]]
        kinds = {(plan.layers[each], places[each]) for each in peers}
        return peers[0] if len(kinds) == 1 else None

    return list(map(example, range(len(places))))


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
