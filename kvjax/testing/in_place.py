"""Checks that a step updates its pools where they lie."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

from kvjax.errors import InvalidArgumentError
from kvjax.planning.limits import MAX_INDEX
from kvjax.planning.sizes import format_bytes
from kvjax.pools.base import Pool
from kvjax.pools.table import ReqToTokenPool
from kvjax.testing.hlo import copied_arguments

_MIN_GROWTH, _MAX_GROWTH = 2**22, 2**28

Holder = Pool | ReqToTokenPool


def assert_in_place(step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Fail, naming the buffer, if `step(*args, **kwargs)` would copy a pool or a request table.

    The step is compiled and not run, so nothing is donated. A cache of any size will do: when it
    is too small to tell a copy from an activation, the step is compiled again for a larger one.

    Args:
        step: must return the caches or pools that it takes. If it is not jitted, it is compiled
            with those arguments donated.
    """
    buffers = dict(_buffers((args, kwargs)))
    if not buffers:
        raise InvalidArgumentError("None of the arguments holds a KVCache or a pool.")
    if not hasattr(step, "lower"):
        step, args, kwargs = _donating(step, args, kwargs)
    temporary_bytes, _ = _compile(step, args, kwargs)
    layer_bytes = [_device_bytes(array) // layers for array, layers in buffers.values()]
    if temporary_bytes < min(layer_bytes):
        return
    growth = min(max(2 * temporary_bytes, _MIN_GROWTH), _MAX_GROWTH)
    args, kwargs = jax.tree.map(lambda x: _grow(x, growth), (args, kwargs), is_leaf=_is_holder)
    larger_bytes, compiled = _compile(step, args, kwargs)
    grown = dict(_buffers((args, kwargs)))
    added = min(_device_bytes(array) // layers for array, layers in grown.values())
    if larger_bytes - temporary_bytes < min(added, growth) // 4:
        return
    smallest = min(math.prod(_device_shape(array)) // layers for array, layers in grown.values())
    copies = copied_arguments(compiled.as_text(), smallest // 2)
    culprits = [f"{_describe(name, grown)} (in a {op})" for name, op in copies.items()]
    raise AssertionError(
        f"XLA would copy {', '.join(culprits) or 'one of ' + ', '.join(grown)}: temporaries go "
        f"from {format_bytes(temporary_bytes)} to {format_bytes(larger_bytes)} as the pools grow. "
        "Look for a read of a whole layer, of a cache that a write has replaced, or a read that "
        "the next write does not depend on."
    )


def _donating(step: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """`step` jitted, taking the arguments with pools in them and closing over the others."""
    given = {**dict(enumerate(args)), **kwargs}
    holders = [key for key, value in given.items() if any(_buffers(value))]

    def call(*arguments: Any) -> Any:
        values = given | dict(zip(holders, arguments, strict=True))
        return step(*(values[i] for i in range(len(args))), **{key: values[key] for key in kwargs})

    return jax.jit(call, donate_argnums=range(len(holders))), [given[key] for key in holders], {}


def _compile(step: Any, args: Any, kwargs: Any) -> tuple[int, Any]:
    lowered = step.lower(*args, **kwargs)
    infos = dict(_buffers(lowered.args_info))
    if kept := [name for name, (info, _) in infos.items() if not info.donated]:
        raise AssertionError(
            f"XLA would copy {', '.join(kept)}: not donated. Use jax.jit(donate_argnames=...)."
        )
    compiled = lowered.compile()
    memory, buffers = compiled.memory_analysis(), dict(_buffers((args, kwargs)))
    if memory.alias_size_in_bytes < sum(_device_bytes(array) for array, _ in buffers.values()):
        raise AssertionError(
            f"The step does not hand back all of {', '.join(buffers)} in the same memory. "
            "Return the cache, with its shapes, types and sharding unchanged."
        )
    return memory.temp_size_in_bytes, compiled


def _is_holder(node: Any) -> bool:
    return isinstance(node, Holder)


def _buffers(tree: Any) -> Iterator[tuple[str, tuple[Any, int]]]:
    """Each pool buffer and table: a name, the array, and how many layers lie in it."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_holder):
        where = f"argument{jax.tree_util.keystr(path[1:])}"
        if isinstance(node, ReqToTokenPool):
            yield f"the table at {where}.req_to_token", (node.req_to_token, 1)
        elif isinstance(node, Pool):
            for index, buffer in enumerate(node.layout.buffers if node.buffers else ()):
                name = f"{buffer.name!r} of pool {node.layout.name!r} at {where}.buffers[{index}]"
                yield name, (node.buffers[index], node.layer_num)


def _describe(parameter: str, buffers: dict[str, Any]) -> str:
    """The compiler knows a buffer as, say, `cache.pools[0].buffers[1]`; add our name for it."""
    path = parameter[parameter.find(".") :]
    names = {name.split(" at ")[0] for name in buffers if name.endswith(path)}
    return f"{names.pop()} at {parameter}" if len(names) == 1 else parameter


def _device_shape(array: Any) -> tuple[int, ...]:
    sharding = getattr(array, "sharding", None)
    return sharding.shard_shape(array.shape) if sharding else array.shape


def _device_bytes(array: Any) -> int:
    return math.prod(_device_shape(array)) * array.dtype.itemsize


def _grow(node: Any, num_bytes: int) -> Any:
    """A stand-in without memory, in which each layer of each buffer is `num_bytes` larger."""
    if isinstance(node, ReqToTokenPool):
        rows, columns = _device_shape(node.req_to_token)
        more = 8 * -(-num_bytes // (8 * 4 * columns))
        return dataclasses.replace(node, req_to_token=_stretch(node.req_to_token, rows + more))
    if not isinstance(node, Pool) or not node.buffers:
        return node
    layout = node.layout
    more = -(-num_bytes // min(buffer.page_bytes for buffer in layout.buffers))
    num_pages = min(layout.num_pages + more, MAX_INDEX // (layout.num_layers * layout.page_size))
    buffers = tuple(_stretch(array, layout.num_layers * num_pages) for array in node.buffers)
    layout = dataclasses.replace(layout, num_pages=num_pages)
    return dataclasses.replace(node, buffers=buffers, layout=layout)


def _stretch(array: Any, device_rows: int) -> Any:
    shape = (array.shape[0] // _device_shape(array)[0] * device_rows, *array.shape[1:])
    return jax.ShapeDtypeStruct(shape, array.dtype, sharding=getattr(array, "sharding", None))
