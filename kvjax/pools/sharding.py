"""How a cache lies on a mesh, and how an op that sees one device's part runs on all of them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from kvjax.errors import InvalidArgumentError
from kvjax.pools.checks import is_traced


@dataclasses.dataclass(frozen=True)
class Split:
    """How an array is divided, whatever the mesh calls its axes."""

    replicas: bool = True
    """Whether axis 0 holds the data-parallel replicas one after another."""
    tensor_axis: int | None = None


WHOLE = Split(replicas=False)
PER_REPLICA = Split()
PER_HEAD = Split(tensor_axis=1)


@dataclasses.dataclass(frozen=True)
class Placement:
    """A mesh and the roles of its axes. The cache is replicated along any other axis."""

    mesh: Mesh
    tp_axis: str | None
    dp_axis: str | None

    @classmethod
    def create(cls, mesh: Mesh, *, tp: int, dp: int, tp_axis: str, dp_axis: str) -> "Placement":
        if not isinstance(mesh, Mesh):
            raise InvalidArgumentError(f"mesh must be a jax.sharding.Mesh; got {mesh!r}.")
        if tp_axis == dp_axis:
            raise InvalidArgumentError(f"tp_axis and dp_axis are both {tp_axis!r}.")
        for role, name, size in (("tp", tp_axis, tp), ("dp", dp_axis, dp)):
            if mesh.shape.get(name, 1) != size:
                raise InvalidArgumentError(
                    f"The plan needs a mesh axis {name!r} of size {size}, and the mesh has "
                    f"{dict(mesh.shape)}. Change the plan's {role}, or name the axis with "
                    f"{role}_axis."
                )
        return cls(mesh, tp_axis if tp > 1 else None, dp_axis if dp > 1 else None)

    def spec(self, split: Split) -> PartitionSpec:
        """The spec of an array, less the axes that an enclosing `shard_map` has taken."""
        dp_axis, tp_axis = self._open_axes()
        names: list[Any] = [dp_axis if split.replicas else None]
        if split.tensor_axis == 0:
            names = [tuple(name for name in (*names, tp_axis) if name) or None]
        elif split.tensor_axis is not None:
            names += [*[None] * (split.tensor_axis - 1), tp_axis]
        # JAX drops trailing Nones from a result's spec, and compiles again for a spec that differs.
        while names and names[-1] is None:
            names.pop()
        return PartitionSpec(*names)

    def _open_axes(self) -> tuple[str | None, ...]:
        manual = jax.sharding.get_abstract_mesh().manual_axes
        return tuple(None if name in manual else name for name in (self.dp_axis, self.tp_axis))


def num_shards(placement: Placement | None) -> tuple[int, int]:
    """How many replicas and tensor shards the arrays hold as seen from here."""
    if placement is None:
        return 1, 1
    dp, tp = (placement.mesh.shape[name] if name else 1 for name in placement._open_axes())
    return dp, tp


def global_shape(
    shape: Sequence[int], split: Split, placement: Placement | None
) -> tuple[int, ...]:
    """The shape of the array of which each device holds `shape`."""
    dp, tp = num_shards(placement)
    sizes = list(shape)
    if split.replicas:
        sizes[0] *= dp
    if split.tensor_axis is not None:
        sizes[split.tensor_axis] *= tp
    return tuple(sizes)


def allocate(
    shape: Sequence[int],
    dtype: Any,
    split: Split,
    where: Placement | jax.Device | None,
    fill: float = 0,
) -> jax.Array:
    """A filled array of which each device makes only its own `shape`."""
    if isinstance(where, Placement):
        sharding = NamedSharding(where.mesh, where.spec(split))
        return _filler(global_shape(shape, split, where), dtype, fill, sharding)()
    if where is not None:
        with jax.default_device(where):
            return jax.device_put(_filler(tuple(shape), dtype, fill, None)(), where)
    array = _filler(tuple(shape), dtype, fill, None)()
    # A step's results are committed to their device if any argument is. Starting out that way
    # keeps the second call from compiling again. Nothing is copied.
    return array if is_traced(array) else jax.device_put(array, array.sharding)


@functools.lru_cache(maxsize=256)
def _filler(shape: tuple[int, ...], dtype: Any, fill: float, sharding: Any) -> Callable[[], Any]:
    return jax.jit(lambda: jnp.full(shape, fill, dtype), out_shardings=sharding)


def run_sharded(
    fn: Callable[..., Any], placement: Placement | None, args: Any, splits: Any, out_splits: Any
) -> Any:
    """Call `fn` on each device's part of `args`. The splits are pytree prefixes of `Split`s."""
    if placement is None:
        return fn(*args)
    context = jax.sharding.get_abstract_mesh()
    axes = set(placement.mesh.axis_names) - set(context.manual_axes)
    if not axes:
        return fn(*args)
    mesh = context if context.manual_axes else placement.mesh
    in_specs, out_specs = jax.tree.map(placement.spec, (splits, out_splits))
    if AxisType.Explicit in mesh.axis_types:
        args = jax.tree.map(lambda spec, arg: _reshard(arg, mesh, spec), in_specs, args)
    return jax.shard_map(
        fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=axes, check_vma=False
    )(*args)


def _reshard(tree: Any, mesh: Any, spec: PartitionSpec) -> Any:
    """On explicit axes, `shard_map` wants its arguments already split as it will split them."""
    names = [name if name in mesh.explicit_axes else None for name in spec]
    sharding = NamedSharding(mesh, PartitionSpec(*names))
    return jax.tree.map(lambda leaf: jax.sharding.reshard(leaf, sharding), tree)
