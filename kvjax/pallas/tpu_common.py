"""What the TPU kernels share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvjax.pallas.padding import LANES, SUBLANES
from kvjax.pallas.targets import target_platform

TILE = (SUBLANES, LANES)
"""A tile of 32-bit numbers."""

MAX_SCALARS = 1 << 17
"""The int32s that a kernel may keep in SMEM, which holds twice as many."""

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
IN_SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)


class Chip(NamedTuple):
    """What one TPU device offers. The defaults are a v7x's."""

    vmem_bytes: int = 64 << 20
    """In each core."""
    cores: int = 1


def chip() -> Chip:
    """The target chip. The interpreter on another kind of device gets the default."""
    if target_platform() != "tpu":
        return Chip()
    info = pltpu.get_tpu_info()
    return Chip(info.vmem_capacity_bytes, info.num_cores)


def tpu_call(
    kernel: Callable[..., None],
    *,
    name: str,
    out_type: Any,
    interpret: bool,
    grid: tuple[Any, ...],
    aliased_input: int | None = None,
    vmem_limit_bytes: int | None = None,
    **grid_spec: Any,
) -> Callable[..., Any]:
    """A kernel whose grid is `(steps,)` or `(cores, steps)`. Each core takes its steps in order."""
    *cores, _ = grid
    # Two DMAs that share an entry of the vector clock count as ordered, and by default all do.
    interpreter = pltpu.InterpretParams(
        detect_races=True, vector_clock_size=256, num_cores_or_threads=math.prod(cores)
    )
    return pl.pallas_call(
        kernel,
        out_shape=out_type,
        grid_spec=pltpu.PrefetchScalarGridSpec(grid=grid, **grid_spec),
        input_output_aliases={} if aliased_input is None else {aliased_input: 0},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary") if cores else ("arbitrary",),
            vmem_limit_bytes=vmem_limit_bytes,
        ),
        interpret=interpreter if interpret else False,
        name=name,
    )


def output_like(like: Array, shape: tuple[int, ...], dtype: Any = None) -> Any:
    """An output's type. Inside `shard_map`, it varies over the mesh axes that `like` does."""
    return jax.eval_shape(lambda: jnp.zeros_like(like, dtype, shape=shape))


def beyond_smem(num_scalars: int) -> str | None:
    if num_scalars > MAX_SCALARS:
        return f"the batch needs {num_scalars} scalars in SMEM, and {MAX_SCALARS} is the limit"
    return None
