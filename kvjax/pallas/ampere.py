"""Ampere's asynchronous copies and tensor-core products, as operations on whole matrices.

Pallas has these only in its newest releases, and there chooses others on later cards, so they are
written in PTX. `splits` consecutive warps have the same rows of a tile, and each a
share of its columns.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.gpu_ops import MATRIX, SCALAR, THREADS, WARPS, Ref, int_type, ptx
from kvjax.pallas.padding import round_up

WARP_ROWS = 16
"""Of one product."""
DEPTH = 32
"""The axis that is summed over must be a multiple of this."""
COPY = ops.row_layout(8, 8)
"""Eight threads copy a row, and so the warpgroup copies 16 rows at a time."""
_COPY_ROWS = THREADS // 8
_SHARED = plgpu.RefType()
_WORDS_WIDENED_TOGETHER = 8
_ALIGNMENT = 1024
"""Of each buffer in shared memory."""

_COPY_WORD = """{
    .reg .pred absent, wanted;
    setp.eq.b32 absent, $2, 0;
    setp.ne.b32 wanted, $3, 0;
    @wanted cp.async.cg.shared.global.L2::128B [$0], [$1], 16, absent;
}"""
# Two fp8 numbers, chosen by the selector $2, become two float16. An A100 has no instruction for it.
_WIDEN = {
    # Each byte is sign-extended and moved under float16's exponent, whose bias is 8 higher. Adding
    # one to the last place carries into the exponent's top bit only for NaN, which so stays NaN.
    "float8_e4m3fn": """{
        .reg .b32 bits, carry, factor;
        prmt.b32 bits, $1, 0, $2;
        shl.b32 bits, bits, 7;
        and.b32 bits, bits, 0xbf80bf80;
        add.u32 carry, bits, 0x00800080;
        and.b32 carry, carry, 0x40004000;
        or.b32 bits, bits, carry;
        mov.b32 factor, 0x5c005c00;
        mul.rn.f16x2 $0, bits, factor;
    }""",
    # It is the upper half of a float16.
    "float8_e5m2": "prmt.b32 $0, $1, 0, $2;",
}
_SELECTORS = {"float8_e4m3fn": (0x9180, 0xB3A2), "float8_e5m2": (0x1404, 0x3424)}


class Matrix(NamedTuple):
    """`buffer[stage, :, :width]`, in shared memory."""

    buffer: Ref
    stage: Array
    width: int


def matrices(stages: int, rows: int, width: int, dtype: Any) -> jax.ShapeDtypeStruct:
    """With an odd number of 16-byte words in a row, eight rows lie in eight different banks."""
    word = 16 // np.dtype(dtype).itemsize
    return jax.ShapeDtypeStruct((stages, rows, (width // word | 1) * word), dtype)


def all_shared(shapes: Any) -> Any:
    """Scratch in shared memory for a tree of shapes."""
    return jax.tree.map(lambda buffer: plgpu.SMEM(buffer.shape, buffer.dtype), shapes)


def shared_bytes(shapes: Any) -> int:
    """What a thread block takes for them. Mosaic puts one byte of its own before the buffers."""
    sizes = (1, *(buffer.size * buffer.dtype.itemsize for buffer in jax.tree.leaves(shapes)))
    return sum(round_up(size, _ALIGNMENT) for size in sizes)


def sync() -> None:
    """Wait for all four warps."""
    ops.emit("bar.sync 0;")


def end_copy_group() -> None:
    ops.emit("cp.async.commit_group;")


def wait_for_copies(pending: int) -> None:
    """Wait for this thread's copies, but for its last `pending` groups."""
    ops.emit(f"cp.async.wait_group {pending};")


def finish_copies() -> None:
    """Wait for all threads' copies."""
    end_copy_group()
    wait_for_copies(0)
    sync()


def copy_rows(source: Ref, rows: Array, columns: tuple[Array, int], target: Matrix) -> None:
    """Start copying the (first, count) `columns` of `source[rows]`, with `rows` held in `COPY`.

    Rows out of range, and the target's further columns, become zeros. The columns are of the
    target's type, and may run on into the next rows.
    """
    (first_column, width), size = columns, target.buffer.dtype.itemsize
    num_rows, stride = ops.as_matrix(source.shape)
    real_words, words = width * size // 16, target.width * size // 16

    @plgpu.inline_mgpu(arg_types=(ops.INPUT, COPY.reduce(1), SCALAR, _SHARED, SCALAR))
    def start(_: Any, memory: Any, rows: Any, first_column: Any, buffer: Any, stage: Any) -> None:
        i64, word = int_type(64), _thread() % 8
        first = _Int(llvm.ptrtoint(i64, mgpu_utils.memref_ptr(memory)))
        first += (_scalar(first_column) * size + word * 16).widen()
        place = _Place(buffer, stage, _thread() // 8, word * 16)
        for number, register in enumerate(rows.registers.flat):
            row = _Int(ops.first_element(register))
            address = first + row.widen() * (stride * source.dtype.itemsize)
            for step in range(0, words, 8):
                is_real = row.below(num_rows) * word.below(real_words - step, limit=8)
                operands = (address + step * 16, is_real, word.below(words - step, limit=8))
                to = place.at(number * _COPY_ROWS, step * 16)
                ptx(_COPY_WORD, "r,l,r,r", to, *(operand.value for operand in operands))

    start(source, rows, first_column, target.buffer, target.stage)


def widen(source: Matrix, target: Matrix) -> None:
    """Convert fp8 to float16, exactly. The width is a multiple of 64."""
    kind, num_rows = np.dtype(source.buffer.dtype).name, source.buffer.shape[1]
    pieces = list(itertools.product(range(0, num_rows, _COPY_ROWS), range(0, source.width, 64)))

    @plgpu.inline_mgpu(arg_types=(_SHARED, SCALAR, _SHARED, SCALAR))
    def convert(_: Any, *matrices: Any) -> None:
        i32, row, column = int_type(32), _thread() // 8, _thread() % 8 * 8
        narrow = _Place(matrices[0], matrices[1], row, column)
        wide = _Place(matrices[2], matrices[3], row, column * 2)
        for first in range(0, len(pieces), _WORDS_WIDENED_TOGETHER):
            some = pieces[first : first + _WORDS_WIDENED_TOGETHER]
            loaded = [_read("ld.shared.v2.b32", 2, narrow.at(*piece)) for piece in some]
            for (down, across), words in zip(some, loaded, strict=True):
                pairs = [
                    llvm.inline_asm(i32, [word, mgpu.c(selector, i32)], _WIDEN[kind], "=r,r,n")
                    for word in words
                    for selector in _SELECTORS[kind]
                ]
                to = wide.at(down, 2 * across)
                ptx("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", "r,r,r,r,r", to, *pairs)

    convert(source.buffer, source.stage, target.buffer, target.stage)


def multiply_keys(queries: Matrix, keys: Matrix, splits: int = 1) -> Array:
    """Each warp's rows of the queries times its share of the keys, transposed."""
    shape = queries.buffer.shape[1] * splits, keys.buffer.shape[1] // splits
    result = plgpu.ShapeDtypeStruct(shape, jnp.float32, layout=MATRIX)
    slabs, dtype = range(shape[0] // (WARPS * WARP_ROWS)), keys.buffer.dtype

    @plgpu.inline_mgpu(arg_types=(_SHARED, SCALAR, _SHARED, SCALAR), return_type=result)
    def multiply(_: Any, query: Any, query_stage: Any, key: Any, stage: Any) -> Any:
        lane, warp = _thread() % 32, _thread() // 32
        row = warp // splits * WARP_ROWS + lane % 16
        place = _Place(query, query_stage, row, lane // 16 * 16)

        def left(slab: int, step: int) -> list[Any]:
            return _load_tiles(place.at(slab * WARPS * WARP_ROWS, step * 32))

        zeros = [[[mgpu.c(0, ir.F32Type.get())] * 4] * (shape[1] // 8) for _ in slabs]
        right = _right_operands(key, stage, splits, keys.width, shape[1], transposed=True)
        return _multiply(zeros, left, right, dtype)

    return multiply(queries.buffer, queries.stage, keys.buffer, keys.stage)


def add_product(
    total: Array, weights: Array, values: Matrix, splits: int = 1, *, transposed: bool = False
) -> Array:
    """`total` plus each warp's rows of `weights` times its share of `values`, or its transpose."""
    result = plgpu.ShapeDtypeStruct(total.shape, jnp.float32, layout=MATRIX)
    columns, dtype = total.shape[1], weights.dtype

    @plgpu.inline_mgpu(arg_types=(MATRIX, MATRIX, _SHARED, SCALAR), return_type=result)
    def multiply(_: Any, total: Any, weights: Any, buffer: Any, stage: Any) -> Any:
        # A result's registers are laid out as the left operand of the next product needs them.
        depth = weights.shape[1]
        pairs = weights.registers.reshape(-1, depth // 16, 4)

        def left(slab: int, step: int) -> list[Any]:
            return [mgpu_utils.bitcast(pair, int_type(32)) for pair in pairs[slab, step]]

        right = _right_operands(buffer, stage, splits, depth, columns, transposed=transposed)
        return _multiply(_from_matrix(total), left, right, dtype)

    return multiply(total, weights, values.buffer, values.stage)


def put_scores(buffer: Ref, scores: Array, splits: int) -> None:
    """Store each warp's share of its rows' scores."""

    @plgpu.inline_mgpu(arg_types=(_SHARED, MATRIX))
    def put(_: Any, buffer: Any, scores: Any) -> None:
        place = _score_place(buffer, splits, _thread() // 32 % splits * scores.shape[1])
        for tile, numbers in enumerate(_from_matrix(scores)[0]):
            for half in range(2):
                to, pair = place.at(8 * half, 32 * tile), numbers[2 * half : 2 * half + 2]
                ptx("st.shared.v2.f32 [$0], {$1, $2};", "r,f,f", to, *pair)

    put(buffer, scores)


def get_scores(buffer: Ref, num_keys: int, splits: int) -> Array:
    """All the scores of each warp's rows."""
    result = plgpu.ShapeDtypeStruct((WARPS * WARP_ROWS, num_keys), jnp.float32, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(_SHARED,), return_type=result)
    def get(_: Any, buffer: Any) -> Any:
        place = _score_place(buffer, splits, 0)

        def pair(row: int, tile: int) -> list[Any]:
            words = _read("ld.shared.v2.b32", 2, place.at(row, 32 * tile))
            return [arith.bitcast(ir.F32Type.get(), word) for word in words]

        return _to_matrix([[pair(0, tile) + pair(8, tile) for tile in range(num_keys // 8)]])

    return get(buffer)


class _Int:
    """An unsigned integer in each thread."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __add__(self, other: "_Int | int") -> "_Int":
        return _Int(arith.addi(self.value, self._like(other)))

    def __mul__(self, other: "_Int | int") -> "_Int":
        return _Int(arith.muli(self.value, self._like(other)))

    def __floordiv__(self, other: int) -> "_Int":
        return _Int(arith.divui(self.value, self._like(other)))

    def __mod__(self, other: int) -> "_Int":
        return _Int(arith.remui(self.value, self._like(other)))

    def widen(self) -> "_Int":
        return _Int(arith.extui(int_type(64), self.value))

    def below(self, bound: int, limit: int = 2**32) -> "_Int":
        """1 or 0, for a number that is known to be less than `limit`."""
        if bound >= limit:
            return _Int(self._like(1))
        is_below = arith.cmpi(arith.CmpIPredicate.ult, self.value, self._like(max(bound, 0)))
        return _Int(arith.extui(self.value.type, is_below))

    def _like(self, other: "_Int | int") -> Any:
        return other.value if isinstance(other, _Int) else mgpu.c(other, self.value.type)


class _Place:
    """A thread's own row and byte in one stage of a buffer in shared memory."""

    def __init__(self, buffer: Any, stage: Any, row: _Int, byte: _Int) -> None:
        kind = ir.MemRefType(buffer.type)
        _, rows, width = kind.shape
        self._row_bytes = width * mgpu.bytewidth(kind.element_type)
        first = _Int(llvm.ptrtoint(int_type(32), mgpu_utils.memref_ptr(buffer)))
        row = row if stage is None else _scalar(stage) * rows + row
        self._address = first + row * self._row_bytes + byte

    def at(self, rows: int, num_bytes: int) -> Any:
        """The address that many rows and bytes further on."""
        return (self._address + (rows * self._row_bytes + num_bytes)).value


def _thread() -> _Int:
    return _Int(mgpu.thread_idx())


def _scalar(array: Any) -> _Int:
    return _Int(array.registers.item())


def _score_place(buffer: Any, splits: int, first_key: "_Int | int") -> _Place:
    lane, warp = _thread() % 32, _thread() // 32
    row = warp // splits * WARP_ROWS + lane // 4
    return _Place(buffer, None, row, (lane % 4 * 2 + first_key) * 4)


def _read(instruction: str, count: int, address: Any) -> list[Any]:
    i32, registers = int_type(32), ", ".join(f"${number}" for number in range(count))
    words = ptx(
        f"{instruction} {{{registers}}}, [${count}];",
        "=r," * count + "r",
        address,
        result=llvm.StructType.get_literal([i32] * count),
    )
    return [llvm.extractvalue(i32, words, [number]) for number in range(count)]


def _load_tiles(address: Any, transposed: str = "") -> list[Any]:
    """Four 8 x 8 tiles. Each thread gives the address of one of their 32 rows."""
    return _read(f"ldmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16", 4, address)


def _right_operands(
    buffer: Any, stage: Any, splits: int, depth: int, width: int, *, transposed: bool
) -> Iterator[tuple[int, int, list[Any]]]:
    """Load a warp's `[depth, width]` share of a matrix, as (step, tile, its 16 x 8 numbers).

    One load brings two tiles, so that consecutive products do not wait for each other's sums. With
    an odd number of tiles, it brings two steps of one tile.
    """
    lane, num_tiles = _thread() % 32, width // 8
    steps, tiles = (2, 1) if num_tiles % 2 else (1, 2)
    down = lane // 8 % 2 * 8 + lane // 16 * (16 * (steps - 1))
    across = _thread() // 32 % splits * width + lane // 16 * (8 * (tiles - 1))
    row, column = (across, down) if transposed else (down, across)
    place = _Place(buffer, stage, row + lane % 8, column * 2)
    for step, tile in itertools.product(range(0, depth // 16, steps), range(0, num_tiles, tiles)):
        if transposed:
            words = _load_tiles(place.at(8 * tile, 32 * step))
        else:
            words = _load_tiles(place.at(16 * step, 16 * tile), ".trans")
        yield step, tile, words[:2]
        yield step + steps - 1, tile + tiles - 1, words[2:]


def _multiply(
    sums: list[list[list[Any]]],
    left: Callable[[int, int], list[Any]],
    right: Iterator[tuple[int, int, list[Any]]],
    dtype: Any,
) -> Any:
    """Add a product to `sums`. `left(slab, step)` gives 16 x 16 numbers of the left operand."""
    left = functools.cache(left)
    for step, tile, words in right:
        for slab, tiles in enumerate(sums):
            tiles[tile] = _mma(tiles[tile], left(slab, step), words, dtype)
    return _to_matrix(sums)


def _mma(total: list[Any], left: list[Any], right: list[Any], dtype: Any) -> list[Any]:
    """`total [16, 8]` plus `left [16, 16]` times `right [16, 8]`."""
    f32, kind = ir.F32Type.get(), "bf16" if dtype == jnp.bfloat16 else "f16"
    sums = ptx(
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
        *left,
        *right,
        *total,
        result=llvm.StructType.get_literal([f32] * 4),
    )
    return [llvm.extractvalue(f32, sums, [number]) for number in range(4)]


def _from_matrix(matrix: Any) -> list[list[list[Any]]]:
    """A thread's four numbers of each 16 x 8 tile, by slab of 64 rows and by tile."""
    pairs = matrix.registers.reshape(-1, matrix.shape[1] // 8, 2)

    def numbers(pair: Any) -> list[Any]:
        return [vector.extract(pair, [], ir.DenseI64ArrayAttr.get([i])) for i in range(2)]

    return [[numbers(upper) + numbers(lower) for upper, lower in slab] for slab in pairs]


def _to_matrix(sums: list[list[list[Any]]]) -> Any:
    layout, pair = MATRIX.to_mgpu(), ir.VectorType.get((2,), ir.F32Type.get())
    registers = np.empty((len(sums), len(sums[0]), 2), object)
    for slab, tile, half in np.ndindex(registers.shape):
        numbers = sums[slab][tile][2 * half : 2 * half + 2]
        registers[slab, tile, half] = vector.from_elements(pair, numbers)
    shape = layout.registers_shape((len(sums) * WARPS * WARP_ROWS, 8 * len(sums[0])))
    return mgpu.FragmentedArray(
        _registers=registers.reshape(shape), _layout=layout, _is_signed=None
    )
