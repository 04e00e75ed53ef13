"""Running the kernels on arrays that lie on a mesh with explicit axes, as `jax.make_mesh` gives.

A kernel sees one device's arrays, so it runs inside `shard_map`. Heads are independent of each
other, which makes them the one thing that a pool may be split by.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from kvjax.errors import InvalidArgumentError
from kvjax.pallas.pages import KVPages

WHOLE = PartitionSpec()


def check_whole(name: str, array: Any) -> None:
    """Refuse an array that is too large to gather on every device in every call."""
    if any(_axes(array)):
        raise InvalidArgumentError(
            f"{name} is split over the mesh as {jax.typeof(array).sharding.spec}, and the kernels "
            "need all of it on each device. Call them inside your own jax.shard_map."
        )


def heads_axis(pages: KVPages, q: Any = None) -> Any:
    """The mesh axis that heads are split over, or None. One KV head serves any split of `q`."""
    axes = {_axes(buffer) for buffer in pages.buffers}
    heads = next(iter(axes))[2] if pages.layout == "split" else None
    if heads is None:
        for buffer in pages.buffers:
            check_whole("The pool", buffer)
        return _axes(q)[1] if q is not None and pages.num_kv_heads == 1 else None
    if axes != {(None, None, heads, None)}:
        raise InvalidArgumentError(
            f"Keys and values must both be split by heads alone, not as {sorted(axes, key=str)}. "
            "For another split, call the kernels inside your own jax.shard_map."
        )
    return heads


def pool_specs(pages: KVPages) -> KVPages:
    return jax.tree.map(lambda buffer: PartitionSpec(*_axes(buffer)), pages)


def by_head(arrays: Any, axis: Any) -> Any:
    """Specs for arrays that are scalars, or have a number for each head."""
    return jax.tree.map(lambda array: PartitionSpec(axis) if array.size > 1 else WHOLE, arrays)


def on_each_device(op: Callable[..., Any], args: tuple[Any, ...], specs: Any, out: Any) -> Any:
    """`op(*args)`. On an explicit mesh, each device runs it on its part, as `specs` lay out."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(args))
    mesh = next((each for each in meshes if each.explicit_axes), None)
    if mesh is None or mesh.manual_axes:
        return op(*args)

    def place(spec: PartitionSpec, arrays: Any) -> Any:
        return jax.sharding.reshard(arrays, NamedSharding(mesh, spec))

    def local(*args: Any) -> Any:
        result = op(*(_with_own_heads(arg) if isinstance(arg, KVPages) else arg for arg in args))
        return out.with_buffers(*result.buffers) if isinstance(out, KVPages) else result

    placed = jax.tree.map(place, specs, args, is_leaf=lambda x: isinstance(x, PartitionSpec))
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=out, check_vma=False)(*placed)


def _with_own_heads(pages: KVPages) -> KVPages:
    if pages.layout != "split":
        return pages
    return dataclasses.replace(pages, num_kv_heads=pages.buffers[0].shape[2])


def _axes(array: Any) -> tuple[Any, ...]:
    """The explicit mesh axis, or None, of each of the array's axes."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))
