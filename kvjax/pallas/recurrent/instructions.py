"""What the recurrent GPU kernels need besides `gpu_ops` and `ampere`.

That is shared memory by row, and work within the row of a matrix that one thread holds.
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

BY_THREAD = ops.row_layout(1, 8)
"""Each thread holds one row."""


def get(
    matrix: Matrix, rows: Array, layout: Layout, width: int, *, transposed: bool = False
) -> Array:
    """`matrix[rows, :width]`, or `matrix.T[rows, :width]`. Past a row's end comes the next."""
    dtype, shape, by_row = matrix.buffer.dtype, (len(rows), width), layout.reduce(1)
    result = plgpu.ShapeDtypeStruct(shape, dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), by_row), return_type=result)
    def read(_: Any, buffer: Any, firsts: Any) -> Any:
        kind, numbers = mgpu_utils.dtype_to_ir_type(dtype), []
        for pointer, size in _runs(buffer, firsts, shape, layout, transposed):
            run = ir.VectorType.get((size,), kind)
            numbers += _numbers([llvm.load(run, pointer, alignment=size * dtype.itemsize)])
        return _matrix(numbers, shape, layout)

    return read(matrix.buffer, _firsts(matrix, rows, transposed))


def put(
    matrix: Matrix, values: Array, layout: Layout, *, transposed: bool = False, first_row: int = 0
) -> None:
    """Store `values`, or their transpose. A number for each row in `layout` becomes one row."""
    shape, by_row, size = values.shape, layout.reduce(1), values.dtype.itemsize
    rows = ops.row_numbers(len(values), layout) + first_row

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), by_row, layout if len(shape) == 2 else by_row))
    def write(_: Any, buffer: Any, firsts: Any, values: Any) -> None:
        numbers = iter(_numbers(values.registers.flat))
        for pointer, count in _runs(buffer, firsts, shape, layout, transposed):
            run = _vector(list(itertools.islice(numbers, count)))
            llvm.store(run, pointer, alignment=count * size)

    write(matrix.buffer, _firsts(matrix, rows, transposed or len(shape) == 1), values)


def regroup(matrices: Sequence[Array], order: Sequence[int], layout: Layout) -> list[Array]:
    """The same matrices side by side, with their columns in this order. A thread has whole rows."""
    shape, count = matrices[0].shape, len(matrices)
    kind = plgpu.ShapeDtypeStruct(shape, matrices[0].dtype, layout=layout)

    @plgpu.inline_mgpu(arg_types=(layout,) * count, return_type=[kind] * count)
    def move(_: Any, *matrices: Any) -> list[Any]:
        numbers = _numbers([register for each in matrices for register in each.registers.flat])
        groups = np.reshape(order, (count, -1))
        return [_matrix([numbers[index] for index in group], shape, layout) for group in groups]

    return move(*matrices)


def running_sum(values: Array) -> Array:
    """Along each row of a float32 matrix `BY_THREAD`."""
    result = plgpu.ShapeDtypeStruct(values.shape, jnp.float32, layout=BY_THREAD)

    @plgpu.inline_mgpu(arg_types=(BY_THREAD,), return_type=result)
    def add(_: Any, values: Any) -> Any:
        sums = itertools.accumulate(_numbers(values.registers.flat), arith.addf)
        return _matrix(list(sums), values.shape, BY_THREAD)

    return add(values)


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
        return _matrix(numbers, result.shape, BY_THREAD)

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
    base = mgpu_utils.memref_ptr(buffer)
    most = 1 if transposed else 16 // mgpu.bytewidth(kind.element_type)
    for register in offsets.registers.flat:
        numbers = _numbers([register])
        for offset in numbers[::most]:
            yield (
                mgpu_utils.getelementptr(base, [offset], kind.element_type),
                min(most, len(numbers)),
            )


def _numbers(registers: Any) -> list[Any]:
    return [
        vector.extract(register, [], ir.DenseI64ArrayAttr.get([index]))
        for register in registers
        for index in range(register.type.shape[0])
    ]


def _vector(numbers: Sequence[Any]) -> Any:
    return vector.from_elements(ir.VectorType.get((len(numbers),), numbers[0].type), numbers)


def _matrix(numbers: Sequence[Any], shape: tuple[int, ...], layout: Layout) -> Any:
    tiled = layout.to_mgpu()
    registers, size = np.empty(tiled.registers_shape(shape), object), tiled.vector_length
    for number, index in enumerate(np.ndindex(registers.shape)):
        registers[index] = _vector(numbers[number * size : (number + 1) * size])
    return mgpu.FragmentedArray(_registers=registers, _layout=tiled, _is_signed=None)
