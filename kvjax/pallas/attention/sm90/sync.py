"""Shared-memory queues between a kernel's warpgroups, and the TMA copies that fill them.

Pallas's barriers take an arrival from every thread for every copy, and a paged block is many small
copies. These take one arrival a warp for a whole block.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith, llvm, nvvm

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.gpu_ops import SCALAR, WARPS, Ref, int_type, ptx
from kvjax.pallas.registers import first_element, scalar_of

TILE_ROWS = 8
"""Shared-memory matrices are tiled by this many rows, so copies move multiples of it."""
_COPY_VECTOR = """{
    .reg .pred absent;
    .reg .b64 source;
    setp.lt.s64 absent, $1, 0;
    selp.b64 source, $2, $1, absent;
    cp.async.cg.shared.global.L2::128B [$0], [source], 16, absent;
}"""
_COPY_PIECE = """{
    .reg .pred once;
    .reg .b64 policy, first;
    createpolicy.fractional.L2::evict_normal.b64 policy;
    createpolicy.fractional.L2::evict_first.b64 first;
    setp.ne.b32 once, $5, 0;
    selp.b64 policy, first, policy, once;
    cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint
        [$0], [$1, {0, 0, $2, $3}], [$4], policy;
}"""


def tiled_buffer(shape: tuple[int, ...], dtype: Any) -> Any:
    """Shared memory in the swizzled tiles that the tensor cores read."""
    return plgpu.SMEM(shape, dtype, transforms=_transforms(shape[-1], dtype))


def row_buffer(count: int, rows: int) -> Any:
    """Shared memory for `count` numbers for each row of a matrix."""
    return plgpu.SMEM((count, rows), jnp.float32)


def barrier_buffer(num_stages: int) -> Any:
    """Room for a 64-bit "full" and "empty" barrier for each stage of all of a kernel's queues."""
    return plgpu.SMEM((2 * num_stages, 2), jnp.int32)


@dataclasses.dataclass(frozen=True)
class Queue:
    """Blocks pass through `buffer [stages, rows, width]` from one warpgroup to `readers` of them.

    Both sides count the blocks and name each by its count.
    """

    buffer: Ref
    barriers: Ref
    first_stage: Any
    """How many stages the queues before this one have in `barriers`."""
    readers: int
    by_row: bool = False
    """Whether `fetch_rows` fills it."""

    def initialize(self) -> None:
        for stage in range(self.buffer.shape[0]):
            first = 2 * (self.first_stage + stage)
            init_barrier(self.barriers, first, WARPS)
            init_barrier(self.barriers, first + 1, WARPS * self.readers)

    def section(self, number: Any, stages: int) -> "Queue":
        """A queue of its own, out of that many of the stages."""
        buffer = self.buffer.at[pl.ds(number * stages, stages)]
        return dataclasses.replace(
            self, buffer=buffer, first_stage=self.first_stage + number * stages
        )

    def stage(self, count: Array, offset: Any = 0) -> Ref:
        """A block that is known to have arrived."""
        return self.buffer.at[self._locate(count)[0] + offset]

    def reserve(self, count: Array) -> Ref:
        """Wait until the block's stage is free to write."""
        stage, full, parity = self._locate(count)
        wait(self.barriers, full + 1, 1 - parity)
        return self.buffer.at[stage]

    def publish(self, count: Array) -> None:
        """Hand over a block written by ordinary stores."""
        fence_stores()
        arrive(self.barriers, self._locate(count)[1])

    def fetch(
        self, count: Array, pool: Ref, rows: Sequence[Array], column: Array, read_once: Array
    ) -> None:
        """Have a block copied from `pool`. Each warp gives the first `rows` of its own pieces.

        What is `read_once` leaves the L2 cache first, and so spares what others will read again.
        """
        self.reserve(count)
        stage, full, _ = self._locate(count)
        copy_pieces(pool, self.buffer, self.barriers, (stage, full, column, read_once), rows)

    def fetch_rows(
        self, count: Array, pool: Ref, rows: Sequence[Array], column: Array, width: int
    ) -> None:
        """Like `fetch`, for shapes that do not suit the TMA.

        Each of `rows`, which are held in `copy_layout`, fills an equal section of the columns.
        """
        target = (self._locate(count)[1], column)
        copy_rows(pool, self.reserve(count), self.barriers, target, rows, width)

    def get(self, count: Array) -> Ref:
        """Wait for a block."""
        stage, full, parity = self._locate(count)
        wait(self.barriers, full, parity)
        if self.by_row:
            fence_stores()
        return self.buffer.at[stage]

    def release(self, count: Array) -> None:
        arrive(self.barriers, self._locate(count)[1] + 1)

    def _locate(self, count: Array) -> tuple[Array, Array, Array]:
        stages = jnp.int32(self.buffer.shape[0])
        stage = lax.rem(count, stages)
        return stage, 2 * (self.first_stage + stage), lax.div(count, stages) & 1


def init_barrier(barriers: Ref, index: int, arrivals: int) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def initialize(_: Any, barriers: Any) -> None:
        i32 = int_type(32)
        pointer = _barrier(barriers, mgpu.c(index, i32)).get_ptr()
        nvvm.mbarrier_init(pointer, mgpu.c(arrivals, i32), predicate=mgpu.single_thread_predicate())

    initialize(barriers)


def wait(barriers: Ref, index: Array, parity: Array) -> None:
    """Wait for the phase of that parity to complete. On a new barrier, parity 1 already has."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, SCALAR))
    def spin(_: Any, barriers: Any, index: Any, parity: Any) -> None:
        _barrier(barriers, scalar_of(index)).wait_parity(
            arith.trunci(int_type(1), scalar_of(parity))
        )

    spin(barriers, index, parity)


def arrive(barriers: Ref, index: Array) -> None:
    """Arrive once for each warp."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
    def signal(_: Any, barriers: Any, index: Any) -> None:
        ptx(
            "{ .reg .pred p; bar.warp.sync 0xffffffff; elect.sync _|p, 0xffffffff; "
            "@p mbarrier.arrive.shared::cta.b64 _, [$0]; }",
            "r",
            llvm.ptrtoint(int_type(32), _barrier(barriers, scalar_of(index)).get_ptr()),
        )

    signal(barriers, index)


def copy_pieces(
    pool: Ref, buffer: Ref, barriers: Ref, target: tuple[Array, ...], rows: Sequence[Array]
) -> None:
    """Start each warp's copies into its quarter of a stage. Rows past the pool's end are zeros."""
    stage, barrier, column, read_once = target
    _, block_rows, width = buffer.shape
    tiling, swizzle = transforms = _transforms(width, buffer.dtype)
    tile_columns, row_bytes = tiling.tiling[1], width * buffer.dtype.itemsize
    piece = block_rows // (WARPS * len(rows))
    box = (piece // TILE_ROWS, width // tile_columns, *tiling.tiling)
    refs = (ops.INPUT, plgpu.RefType(transforms), plgpu.RefType())

    @plgpu.inline_mgpu(arg_types=(*refs, *[SCALAR] * (4 + len(rows))))
    def start(context: Any, pool: Any, buffer: Any, barriers: Any, *scalars: Any) -> None:
        offset, barrier, read_once, tile_column, *tile_rows = map(scalar_of, scalars)
        full, i32 = _barrier(barriers, barrier), int_type(32)
        # The context's own `async_copy` takes no cache policy.
        tiles = (mgpu.TileTransform(tiling.tiling),)
        descriptor = context._get_tma_desc(pool, tiles, None, box, swizzle.swizzle, None)
        first = arith.addi(llvm.ptrtoint(i32, mgpu_utils.memref_ptr(buffer)), offset)
        with mgpu.when(mgpu.single_thread_predicate(mgpu.ThreadSubset.WARP)):
            full.arrive_expect_tx(block_rows // WARPS * row_bytes)
            for number, tile_row in enumerate(tile_rows):
                address = arith.addi(first, mgpu.c(number * piece * row_bytes, i32))
                operands = (address, descriptor, tile_column, tile_row)
                ptx(
                    _COPY_PIECE,
                    "r,l,r,r,r,r",
                    *operands,
                    llvm.ptrtoint(i32, full.get_ptr()),
                    read_once,
                )

    offset = (stage * block_rows + warp_index() * (block_rows // WARPS)) * row_bytes
    tile_rows = [lax.div(row, jnp.int32(TILE_ROWS)) for row in rows]
    scalars = (
        offset,
        barrier,
        read_once.astype(jnp.int32),
        lax.div(column, jnp.int32(tile_columns)),
    )
    start(pool, buffer, barriers, *scalars, *tile_rows)


def copy_layout(dtype: Any, width: int) -> ops.Layout:
    """16 bytes a thread, in runs of 64 elements, or of 32 if the width has no others."""
    elements = 16 // np.dtype(dtype).itemsize
    return ops.row_layout(math.gcd(width, 64) // elements, elements)


def copy_rows(
    pool: Ref,
    block: Ref,
    barriers: Ref,
    target: tuple[Array, ...],
    rows: Sequence[Array],
    width: int,
) -> None:
    """Start each thread's copies, and arrive. Rows out of range and spare columns are zeros."""
    barrier, column = target
    shape = block.shape[0], block.shape[1] // len(rows)
    layout, transforms = (
        copy_layout(block.dtype, shape[1]),
        _transforms(block.shape[1], block.dtype),
    )
    by_row = layout.reduce(1)

    @plgpu.inline_mgpu(arg_types=(ops.INPUT, plgpu.RefType(transforms), by_row, by_row))
    def start(_: Any, pool: Any, section: Any, rows: Any, column: Any) -> None:
        sources = ops.element_addresses([pool], rows, column, shape, layout, width)
        fallback = llvm.ptrtoint(int_type(64), mgpu_utils.memref_ptr(pool))
        swizzle = transforms[1].swizzle
        for get, *_, to in sources.transfer_tiled(section, swizzle, sources.layout, shape, False):
            source = first_element(get(sources.registers))
            ptx(_COPY_VECTOR, "r,l,l", llvm.ptrtoint(int_type(32), to), source, fallback)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
    def hold(_: Any, barriers: Any, barrier: Any) -> None:
        """Keep the phase open until the thread's copies are done. This is no arrival."""
        pointer = llvm.ptrtoint(int_type(32), _barrier(barriers, scalar_of(barrier)).get_ptr())
        ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", "r", pointer)

    for number, own in enumerate(rows):
        start(pool, block.at[:, pl.ds(number * shape[1], shape[1])], own, own * 0 + column)
    hold(barriers, barrier)
    arrive(barriers, barrier)


def warp_index() -> Array:
    """0 to 3. Scalars computed from it differ between warps."""

    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR))
    def read(_: Any) -> Any:
        index = arith.remui(mgpu.warp_idx(), mgpu.c(WARPS, int_type(32)))
        return mgpu.FragmentedArray.splat(index, (), is_signed=True)

    return read()


def any_in_warp(by_row: Array) -> Array:
    """Whether a condition holds for any of the warp's rows of a `MATRIX`."""
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(ops.MATRIX.reduce(1),), return_type=result)
    def vote(_: Any, by_row: Any) -> Any:
        own = functools.reduce(arith.ori, map(first_element, by_row.registers.flat))
        return ops.vote(own)

    return vote(by_row.astype(jnp.int32)) != 0


def fence_stores() -> None:
    """Make this thread's stores to shared memory visible to the tensor cores and the TMA."""
    ops.emit("fence.proxy.async.shared::cta;")


def sync_block() -> None:
    """Wait for all warpgroups. Barriers initialized before this may be used after it."""
    ops.emit("fence.mbarrier_init.release.cluster; bar.sync 0;")


def sync_warpgroup() -> None:
    plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def _transforms(width: int, dtype: Any) -> tuple[Any, Any]:
    itemsize = np.dtype(dtype).itemsize
    swizzle = 64 if width * itemsize % 128 else 128
    return plgpu.TilingTransform((TILE_ROWS, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)


def _barrier(barriers: Any, index: Any) -> Any:
    return mgpu.BarrierRef(mgpu_utils.memref_ptr(barriers), index, index, 1)
