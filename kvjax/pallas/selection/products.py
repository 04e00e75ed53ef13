"""Keys in registers times queries in shared memory, by the best instruction that the card has.

The queries lie in groups of `heads` rows, and a product takes one group.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kvjax.pallas import ampere, gpu_rows
from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.ampere import Matrix
from kvjax.pallas.attention.sm90 import sync
from kvjax.pallas.gpu_ops import MATRIX, Ref
from kvjax.pallas.selection.operands import ROWS


@dataclasses.dataclass(frozen=True)
class WarpProducts:
    """`mma.sync`, which all cards have."""

    heads: int
    width: int

    def buffer(self, rows: int) -> Any:
        shape = ampere.matrices(rows // self.heads, self.heads, self.width, jnp.bfloat16)
        return ampere.all_shared(shape)

    def put(self, buffer: Ref, slab: Array, queries: Array) -> None:
        gpu_rows.put(Matrix(buffer, slab * (ROWS // self.heads), self.width), queries, MATRIX)

    def multiply(self, keys: Array, buffer: Ref, group: Array) -> Array:
        zeros = ops.full((len(keys), self.heads), 0, MATRIX)
        return ampere.add_product(zeros, keys, Matrix(buffer, group, self.width), transposed=True)


@dataclasses.dataclass(frozen=True)
class WarpgroupProducts:
    """Hopper's `wgmma`."""

    heads: int
    width: int

    def buffer(self, rows: int) -> Any:
        return sync.tiled_buffer((rows, self.width), jnp.bfloat16)

    def put(self, buffer: Ref, slab: Array, queries: Array) -> None:
        buffer[pl.ds(slab * ROWS, ROWS)] = queries
        sync.fence_stores()

    def multiply(self, keys: Array, buffer: Ref, group: Array) -> Array:
        def multiply(total: Ref) -> Array:
            queries = buffer.at[pl.ds(group * self.heads, self.heads)]
            plgpu.wgmma(total, keys, queries.transpose((1, 0)))
            return total[...]

        return pl.run_scoped(multiply, plgpu.ACC((len(keys), self.heads), jnp.float32))


Products = WarpProducts | WarpgroupProducts
