"""What the TPU kernels share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvjax.pallas.padding import LANES, SUBLANES

TILE = (SUBLANES, LANES)
"""A tile of 32-bit numbers."""

MAX_SCALARS = 1 << 17
"""The int32s that a kernel may keep in SMEM, which holds twice as many."""

# Two DMAs that share an entry of the vector clock count as ordered, and by default all do.
_INTERPRETER = pltpu.InterpretParams(detect_races=True, vector_clock_size=256)

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
IN_SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)


def tpu_call(
    kernel: Callable[..., None],
    *,
    name: str,
    like: Array,
    out_shape: tuple[int, ...],
    interpret: bool,
    aliased_input: int | None = None,
    vmem_limit_bytes: int | None = None,
    **grid_spec: Any,
) -> Callable[..., Array]:
    """A kernel whose grid runs in order, and whose output has `like`'s type.

    Inside `shard_map`, the output also varies over the mesh axes that `like` does.
    """
    out = jax.eval_shape(lambda: jnp.zeros_like(like, shape=out_shape))
    return pl.pallas_call(
        kernel,
        out_shape=out,
        grid_spec=pltpu.PrefetchScalarGridSpec(**grid_spec),
        input_output_aliases={} if aliased_input is None else {aliased_input: 0},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",), vmem_limit_bytes=vmem_limit_bytes
        ),
        interpret=_INTERPRETER if interpret else False,
        name=name,
    )


def beyond_smem(num_scalars: int) -> str | None:
    if num_scalars > MAX_SCALARS:
        return f"the batch needs {num_scalars} scalars in SMEM, and {MAX_SCALARS} is the limit"
    return None
