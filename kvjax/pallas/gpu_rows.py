"""What Mosaic GPU kernels need besides `gpu_ops` and `ampere`.

That is shared memory by row or by element, and work within the numbers that one thread holds.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.ampere import Matrix
from kvjax.pallas.gpu_ops import THREADS, Layout, int_type
from kvjax.pallas.registers import from_numbers, from_registers, numbers_of, register_of

BY_THREAD = ops.row_layout(1, 8)
"""Each thread holds one row."""

_STORE = """{
    .reg .pred p; .reg .b64 address;
    setp.ge.s32 p, $1, 0;
    mad.wide.s32 address, $1, 4, $0;
    @p st.global.b32 [address], $2;
}"""
# Two codes go to the halves of a word. A multiplication copies each to bfloat16's sign and to the
# end of its exponent, where it reads as its value over 2 ** 126.
_FP4_PAIR = """
    prmt.b32 {pair}, low, high, {selector};
    mul.lo.u32 {pair}, {pair}, 0x1040;
    and.b32 {pair}, {pair}, 0x81c081c0;
    fma.rn.bf16x2 {pair}, {pair}, large, zero;
    fma.rn.bf16x2 {pair}, {pair}, scale, zero;"""
_FP4 = (
    """{
    .reg .b32 low, high, scale, large, zero;
    and.b32 low, $4, 0x0f0f0f0f;
    shr.u32 high, $4, 4;
    and.b32 high, high, 0x0f0f0f0f;
    prmt.b32 scale, $5, 0, $6;
    shl.b32 scale, scale, 7;
    mov.b32 large, 0x7e807e80;
    mov.b32 zero, 0x80008000;"""
    + "".join(_FP4_PAIR.format(pair=f"${i}", selector=0x8480 + 0x0101 * i) for i in range(4))
    + "}"
)


def get(
    matrix: Matrix, rows: Array, layout: Layout, width: int, *, transposed: bool = False
) -> Array:
    """`matrix[rows, :width]`, or `matrix.T[rows, :width]`. Past a row's end comes the next."""
    dtype, shape, by_row = matrix.buffer.dtype, (len(rows), width), layout.reduce(1)
    result = plgpu.ShapeDtypeStruct(shape, dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), by_row), return_type=result)
    def read(_: Any, buffer: Any, firsts: Any) -> Any:
        # LLVM has no fp8, so numbers pass through it as integers.
        bits, numbers = int_type(8 * dtype.itemsize), []
        for pointer, size in _runs(buffer, firsts, shape, layout, transposed):
            run = ir.VectorType.get((size,), bits)
            numbers += numbers_of([llvm.load(run, pointer, alignment=size * dtype.itemsize)])
        kind, is_signed = mgpu_utils.dtype_to_ir_type(dtype), mgpu_utils.is_signed(dtype)
        return from_numbers(numbers, shape, layout).bitcast(kind, output_is_signed=is_signed)

    return read(matrix.buffer, _firsts(matrix, rows, transposed))


def put(
    matrix: Matrix,
    values: Array,
    layout: Layout,
    *,
    transposed: bool = False,
    corner: tuple[int, int] = (0, 0),
) -> None:
    """Store `values` from the (row, column) `corner` on, in the matrix or its transpose.

    A number for each row in `layout` becomes one row.
    """
    shape, by_row, size = values.shape, layout.reduce(1), values.dtype.itemsize
    rows = ops.row_numbers(len(values), layout) + corner[0]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), by_row, layout if len(shape) == 2 else by_row))
    def write(_: Any, buffer: Any, firsts: Any, values: Any) -> None:
        numbers = iter(numbers_of(values.registers.flat))
        for pointer, count in _runs(buffer, firsts, shape, layout, transposed):
            run = register_of(list(itertools.islice(numbers, count)))
            llvm.store(run, pointer, alignment=count * size)

    write(matrix.buffer, _firsts(matrix, rows, transposed or len(shape) == 1) + corner[1], values)


def regroup(matrices: Sequence[Array], order: Sequence[int], layout: Layout) -> list[Array]:
    """The same matrices side by side, with their columns in this order. A thread has whole rows."""
    shape, count = matrices[0].shape, len(matrices)
    kind = plgpu.ShapeDtypeStruct(shape, matrices[0].dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * count, return_type=[kind] * count)
    def move(_: Any, *matrices: Any) -> list[Any]:
        numbers = numbers_of([register for each in matrices for register in each.registers.flat])
        groups = np.reshape(order, (count, -1))
        return [
            from_numbers([numbers[index] for index in group], shape, layout) for group in groups
        ]

    return move(*matrices)


def running_sum(values: Array, layout: Layout = BY_THREAD) -> Array:
    """Along each row. A thread has whole rows."""
    result = plgpu.ShapeDtypeStruct(values.shape, values.dtype, layout=layout)
    plus = arith.addi if values.dtype == jnp.int32 else arith.addf

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def add(_: Any, values: Any) -> Any:
        sums = itertools.accumulate(numbers_of(values.registers.flat), plus)
        return from_numbers(list(sums), values.shape, layout)

    return add(values)


def store_each(ref: ops.Ref, indices: Array, values: Array, layout: Layout) -> None:
    """Put each int32 at its own flat index in global memory. Negative ones are skipped."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    def write(_: Any, memory: Any, *matrices: Any) -> None:
        base = llvm.ptrtoint(int_type(64), mgpu_utils.memref_ptr(memory))
        for pair in zip(*(numbers_of(each.registers.flat) for each in matrices), strict=True):
            ops.ptx(_STORE, "l,r,r", base, *pair)

    write(ref, indices, values)


def decode_fp4(words: Array, exponents: Array, layout: Layout, decoded: Layout) -> Array:
    """bfloat16 rows of 64 from their eight words, and from one word of four exponents each.

    Each of four threads has two adjacent words of a row.
    """
    shape = (len(words), 64)
    result = plgpu.ShapeDtypeStruct(shape, jnp.bfloat16, layout=decoded)

    @plgpu.inline_mgpu(arg_types=(layout, decoded.reduce(1)), return_type=result)
    def decode(_: Any, words: Any, exponents: Any) -> Any:
        i32, eight, registers = int_type(32), ir.VectorType.get((8,), ir.BF16Type.get()), []
        lane = arith.remui(mgpu.thread_idx(), mgpu.c(4, i32))
        # This puts the thread's own exponent in the low byte of both halves, and 0 in the others.
        selector = arith.addi(arith.muli(lane, mgpu.c(0x0101, i32)), mgpu.c(0x4040, i32))
        for pair, four in zip(
            words.registers.flat, numbers_of(exponents.registers.flat), strict=True
        ):
            for word in numbers_of([pair]):
                kind = llvm.StructType.get_literal([i32] * 4)
                pairs: Any = llvm.inline_asm(
                    kind, [word, four, selector], _FP4, "=&r," * 4 + "r,r,r"
                )
                parts = [llvm.extractvalue(i32, pairs, [i]) for i in range(4)]
                registers.append(vector.bitcast(eight, register_of(parts)))
        return from_registers(registers, shape, decoded)

    return decode(words, exponents)


def invert(lower: Matrix) -> Array:
    """The inverse of the identity plus what a square float32 matrix has below its diagonal.

    It is the first rows of a result `BY_THREAD`. Each thread finds its row by substitution, for
    which all read the same numbers.
    """
    size, row_bytes = lower.width, 4 * lower.buffer.shape[2]
    code = [".reg .pred p; .reg .u32 row; .reg .f32 y, a<4>; mov.u32 row, %tid.x;"]
    code += [f"setp.eq.u32 p, row, {i}; selp.f32 ${i}, 1.0, 0.0, p;" for i in range(size)]
    code.append(f"setp.ge.u32 p, row, {size}; @p bra.uni DONE;")
    for i in reversed(range(1, size)):
        code.append(f"neg.f32 y, ${i};")
        for j in range(i):
            if j % 4 == 0:
                code.append(
                    f"ld.shared.v4.f32 {{a0, a1, a2, a3}}, [${size}+{i * row_bytes + 4 * j}];"
                )
            code.append(f"fma.rn.f32 ${j}, y, a{j % 4}, ${j};")
    result = plgpu.ShapeDtypeStruct((THREADS, size), jnp.float32, layout=BY_THREAD)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
    def solve(_: Any, buffer: Any) -> Any:
        f32, address = ir.F32Type.get(), llvm.ptrtoint(int_type(32), mgpu_utils.memref_ptr(buffer))
        row = ops.ptx(
            "\n".join(["{", *code, "DONE:", "}"]),
            "=&f," * size + "r",
            address,
            result=llvm.StructType.get_literal([f32] * size),
        )
        numbers = [llvm.extractvalue(f32, row, [i]) for i in range(size)]
        return from_numbers(numbers, result.shape, BY_THREAD)

    return solve(lower.buffer)


def _firsts(matrix: Matrix, rows: Array, transposed: bool) -> Array:
    """Where in the buffer each of these rows starts."""
    _, num_rows, stride = matrix.buffer.shape
    return matrix.stage * (num_rows * stride) + (rows if transposed else rows * stride)


def _runs(
    buffer: Any, firsts: Any, shape: tuple[int, ...], layout: Layout, transposed: bool
) -> Iterator[tuple[Any, int]]:
    """A thread's numbers in order, as (pointer, how many lie side by side there)."""
    kind, offsets = ir.MemRefType(buffer.type), firsts
    if len(shape) == 2:
        tiled = layout.to_mgpu()
        columns = mgpu.FragmentedArray.broadcasted_iota(
            int_type(32), shape, 1, tiled, is_signed=True
        )
        step = kind.shape[2] if transposed else 1
        offsets = firsts.broadcast_in_dim(shape, (0,), tiled) + columns * step
    base, bits = mgpu_utils.memref_ptr(buffer), int_type(mgpu.bitwidth(kind.element_type))
    most = 1 if transposed else 16 // mgpu.bytewidth(kind.element_type)
    for register in offsets.registers.flat:
        numbers = numbers_of([register])
        for offset in numbers[::most]:
            yield (
                mgpu_utils.getelementptr(base, [offset], bits),
                min(most, len(numbers)),
            )
