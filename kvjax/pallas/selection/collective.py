"""What all threads of a block do together, through int32 buffers in shared memory.

Each thread has one row of every array, and buffers are addressed by flat index.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.gpu_ops import SCALAR, THREADS, Ref, int_type
from kvjax.pallas.registers import from_numbers, numbers_of, scalar_of

LAYOUT = ops.row_layout(1, 4)
_BY_THREAD = LAYOUT.reduce(1)

# A predicated atomic would cost a branch. Unsigned, those of a warp that meet are added as one.
_COUNT = """{
    .reg .b32 address;
    min.u32 address, $2, $1;
    mad.lo.s32 address, address, 4, $0;
    red.shared.add.u32 [address], 1;
}"""
_PUT_PAIR = """{
    .reg .pred p; .reg .b32 address;
    setp.lt.u32 p, $2, $1;
    mad.lo.s32 address, $2, 8, $0;
    @p st.shared.v2.b32 [address], {$3, $4};
}"""
_ORDER_PAIRS = """{
    .reg .pred p; .reg .b32 first, second; .reg .b64 a, b;
    setp.lt.u32 p, $3, $1;
    mad.lo.s32 first, $2, 8, $0;
    mad.lo.s32 second, $3, 8, $0;
    @p ld.shared.b64 a, [first];
    @p ld.shared.b64 b, [second];
    setp.gt.and.s64 p, a, b, p;
    @p st.shared.b64 [first], b;
    @p st.shared.b64 [second], a;
}"""
_ADD_IN_WARP = (
    "{ .reg .pred p; .reg .b32 other; mov.b32 $0, $1;"
    + "".join(
        f"shfl.sync.up.b32 other|p, $0, {1 << step}, 0, -1; @p add.s32 $0, $0, other;"
        for step in range(5)
    )
    + """
    mov.u32 other, %laneid;
    setp.eq.u32 p, other, 31;
    mov.u32 other, %tid.x;
    shr.u32 other, other, 5;
    mad.lo.s32 other, other, 4, $2;
    @p st.shared.b32 [other], $0;
}"""
)
_ADD_WARPS = """{
    .reg .pred p; .reg .b32 lane, warp, address, sum;
    mov.u32 lane, %laneid;
    mov.u32 warp, %tid.x;
    shr.u32 warp, warp, 5;
    mad.lo.s32 address, lane, 4, $2;
    setp.lt.u32 p, lane, $3;
    mov.b32 sum, 0;
    @p ld.shared.b32 sum, [address];
    redux.sync.add.s32 $1, sum, -1;
    setp.lt.u32 p, lane, warp;
    selp.b32 sum, sum, 0, p;
    redux.sync.add.s32 $0, sum, -1;
}"""


def add_up(exchange: Ref, by_thread: Sequence[Array]) -> list[tuple[Array, Array]]:
    """For each array: the sum over the threads before each, and the sum over all, a scalar.

    `exchange` is `[arrays or more, warps]`. All threads wait for each other.
    """
    count, num_warps = len(by_thread), exchange.shape[1]
    kinds = [
        plgpu.ShapeDtypeStruct((THREADS,), jnp.int32, layout=_BY_THREAD),
        plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR),
    ]

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), *[_BY_THREAD] * count), return_type=kinds * count
    )
    def add(_: Any, buffer: Any, *arrays: Any) -> list[Any]:
        i32, results = int_type(32), []
        rows = [llvm.add(_address(buffer), mgpu.c(4 * num_warps * i, i32), 0) for i in range(count)]
        within = [
            ops.ptx(_ADD_IN_WARP, "=&r,r,r", *numbers_of(array.registers.flat), row, result=i32)
            for array, row in zip(arrays, rows, strict=True)
        ]
        ops.ptx("bar.sync 0;")
        for array, row, own in zip(arrays, rows, within, strict=True):
            pair = llvm.StructType.get_literal([i32] * 2)
            sums = ops.ptx(_ADD_WARPS, "=&r,=&r,r,n", row, mgpu.c(num_warps, i32), result=pair)
            earlier, total = (llvm.extractvalue(i32, sums, [i]) for i in range(2))
            up_to_own = from_numbers([llvm.add(earlier, own, 0)], (THREADS,), _BY_THREAD)
            results.append(up_to_own - array)
            results.append(mgpu.FragmentedArray.splat(total, (), is_signed=True))
        ops.ptx("bar.sync 0;")
        return results

    results = add(exchange, *by_thread)
    return list(zip(results[::2], results[1::2], strict=True))


def count(histogram: Ref, bins: Array) -> None:
    """Add 1 to each of these bins, atomically. The last bin also counts those out of range."""
    _for_each(_COUNT, histogram, jnp.int32(math.prod(histogram.shape) - 1), bins)


def put_pairs(pairs: Ref, end: Array, places: Array, lows: Array, highs: Array) -> None:
    """Store 64-bit numbers by their halves, at those of the `places` from 0 up to `end`."""
    _for_each(_PUT_PAIR, pairs, end, places, lows, highs)


def order_pairs(pairs: Ref, end: Array, firsts: Array, seconds: Array) -> None:
    """Put the lesser of two signed 64-bit numbers first, if both places are before `end`."""
    _for_each(_ORDER_PAIRS, pairs, end, firsts, seconds)


def _for_each(code: str, buffer: Ref, scalar: Array, *arrays: Array) -> None:
    layout = LAYOUT if arrays[0].ndim == 2 else _BY_THREAD

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR, *[layout] * len(arrays)))
    def emit(_: Any, buffer: Any, scalar: Any, *arrays: Any) -> None:
        shared = _address(buffer), scalar_of(scalar)
        for own in zip(*(numbers_of(each.registers.flat) for each in arrays), strict=True):
            ops.ptx(code, "r,r" + ",r" * len(own), *shared, *own)

    emit(buffer, scalar, *arrays)


def _address(buffer: Any) -> Any:
    return llvm.ptrtoint(int_type(32), mgpu_utils.memref_ptr(buffer))
