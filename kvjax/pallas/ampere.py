"""Ampere's asynchronous copies and tensor-core products, as operations on whole matrices.

Pallas has these only in its newest releases, and there chooses others on later cards, so they are
written in PTX. `splits` consecutive warps have the same rows of a tile, and each a
share of its columns.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from kvjax.pallas import fragments
from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.fragments import WARP_ROWS, Int, Place, thread
from kvjax.pallas.gpu_ops import MATRIX, SCALAR, THREADS, WARPS, Ref, int_type, ptx
from kvjax.pallas.padding import round_up
from kvjax.pallas.registers import first_element, scalar_of

DEPTH = 32
"""The axis that is summed over must be a multiple of this."""
COPY = ops.row_layout(8, 8)
"""Eight threads copy a row, and so the warpgroup copies 16 rows at a time."""
_COPY_ROWS = THREADS // 8
_SHARED = plgpu.RefType()
_WORDS_WIDENED_TOGETHER = 8
_ALIGNMENT = 1024
"""Of each buffer in shared memory."""

_COPY_WORD = """{{
    .reg .pred absent, wanted;
    setp.eq.b32 absent, $2, 0;
    setp.ne.b32 wanted, $3, 0;
    @wanted cp.async.{cache}.shared.global.L2::128B [$0], [$1], {size}, absent;
}}"""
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


def matrices(
    stages: int, rows: int, width: int, dtype: Any, word_bytes: int = 16
) -> jax.ShapeDtypeStruct:
    """With an odd number of words in a row, eight rows lie in eight different banks."""
    word = word_bytes // np.dtype(dtype).itemsize
    return jax.ShapeDtypeStruct((stages, rows, (width // word | 1) * word), dtype)


def all_shared(shapes: Any) -> Any:
    """Scratch in shared memory for a tree of shapes."""
    return jax.tree.map(lambda buffer: plgpu.SMEM(buffer.shape, buffer.dtype), shapes)


def shared_bytes(shapes: Any) -> int:
    """What a thread block takes for them. Mosaic puts one byte of its own before the buffers."""
    sizes = (1, *(buffer.size * buffer.dtype.itemsize for buffer in jax.tree.leaves(shapes)))
    return sum(round_up(size, _ALIGNMENT) for size in sizes)


def sync() -> None:
    """Wait for all of the thread block's warps."""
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


def copy_rows(
    source: Ref,
    rows: Array,
    columns: tuple[Array, int],
    target: Matrix,
    *,
    first_row: Array | int = 0,
    word_bytes: int = 16,
) -> None:
    """Start copying the (first, count) `columns` of `source[rows]`, with `rows` held in `COPY`.

    Rows out of range, and the target's further columns, become zeros. The columns are of the
    target's type, and may run on into the next rows. They are whole words, of 16 bytes or of 4.
    The target is filled from its `first_row` on.
    """
    (first_column, width), size = columns, target.buffer.dtype.itemsize
    num_rows, stride = ops.as_matrix(source.shape)
    real_words, words = width * size // word_bytes, target.width * size // word_bytes
    copy = _COPY_WORD.format(cache="cg" if word_bytes == 16 else "ca", size=word_bytes)

    @plgpu.inline_mgpu(arg_types=(ops.INPUT, COPY.reduce(1), SCALAR, _SHARED, SCALAR))
    def start(_: Any, memory: Any, rows: Any, first_column: Any, buffer: Any, top: Any) -> None:
        i64, word = int_type(64), thread() % 8
        first = Int(llvm.ptrtoint(i64, mgpu_utils.memref_ptr(memory)))
        first += (Int(scalar_of(first_column)) * size + word * word_bytes).widen()
        place = Place(buffer, None, Int(scalar_of(top)) + thread() // 8, word * word_bytes)
        for number, register in enumerate(rows.registers.flat):
            row = Int(first_element(register))
            address = first + row.widen() * (stride * source.dtype.itemsize)
            for step in range(0, words, 8):
                is_real = row.below(num_rows) * word.below(real_words - step, limit=8)
                operands = (address + step * word_bytes, is_real, word.below(words - step, limit=8))
                to = place.at(number * _COPY_ROWS, step * word_bytes)
                ptx(copy, "r,l,r,r", to, *(operand.value for operand in operands))

    top = target.stage * target.buffer.shape[1] + first_row
    start(source, rows, first_column, target.buffer, top)


def widen(source: Matrix, target: Matrix) -> None:
    """Convert fp8 to float16, exactly. The width is a multiple of 64."""
    kind, num_rows = np.dtype(source.buffer.dtype).name, source.buffer.shape[1]
    pieces = list(itertools.product(range(0, num_rows, _COPY_ROWS), range(0, source.width, 64)))

    @plgpu.inline_mgpu(arg_types=(_SHARED, SCALAR, _SHARED, SCALAR))
    def convert(_: Any, *matrices: Any) -> None:
        i32, row, column = int_type(32), thread() // 8, thread() % 8 * 8
        narrow = Place(matrices[0], matrices[1], row, column)
        wide = Place(matrices[2], matrices[3], row, column * 2)
        for first in range(0, len(pieces), _WORDS_WIDENED_TOGETHER):
            some = pieces[first : first + _WORDS_WIDENED_TOGETHER]
            loaded = [fragments.read("ld.shared.v2.b32", 2, narrow.at(*piece)) for piece in some]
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
        lane, warp = thread() % 32, thread() // 32
        row = warp // splits * WARP_ROWS + lane % 16
        place = Place(query, query_stage, row, lane // 16 * 16)

        def left(slab: int, step: int) -> list[Any]:
            return fragments.load_tiles(place.at(slab * WARPS * WARP_ROWS, step * 32))

        zeros = [[[mgpu.c(0, ir.F32Type.get())] * 4] * (shape[1] // 8) for _ in slabs]
        right = _right_operands(key, stage, splits, keys.width, shape[1], transposed=True)
        return fragments.accumulate(zeros, left, right, dtype)

    return multiply(queries.buffer, queries.stage, keys.buffer, keys.stage)


def add_product(
    total: Array, weights: Array, values: Matrix, splits: int = 1, *, transposed: bool = False
) -> Array:
    """`total` plus each warp's rows of `weights` times its share of `values`, or its transpose."""
    result = plgpu.ShapeDtypeStruct(total.shape, jnp.float32, layout=MATRIX)
    columns, dtype = total.shape[1], weights.dtype

    @plgpu.inline_mgpu(arg_types=(MATRIX, MATRIX, _SHARED, SCALAR), return_type=result)
    def multiply(_: Any, total: Any, weights: Any, buffer: Any, stage: Any) -> Any:
        left, depth = fragments.as_left_operand(weights), weights.shape[1]
        right = _right_operands(buffer, stage, splits, depth, columns, transposed=transposed)
        return fragments.accumulate(fragments.from_matrix(total), left, right, dtype)

    return multiply(total, weights, values.buffer, values.stage)


def any_above(matrix: Array, limits: Array) -> Array:
    """Whether any number of this warp's is above its row's limit.

    Warps may differ, so a branch on the result must hold no barrier.
    """
    result = plgpu.ShapeDtypeStruct((), jnp.int32, layout=SCALAR)

    @plgpu.inline_mgpu(arg_types=(MATRIX, MATRIX.reduce(1)), return_type=result)
    def vote(_: Any, matrix: Any, limits: Any) -> Any:
        above, own_limits = [], map(first_element, limits.registers.flat)
        for tiles, half in itertools.product(fragments.from_matrix(matrix), (0, 2)):
            numbers = [number for tile in tiles for number in tile[half : half + 2]]
            most = functools.reduce(arith.maxnumf, numbers)
            above.append(arith.cmpf(arith.CmpFPredicate.OGT, most, next(own_limits)))
        own = arith.extui(int_type(32), functools.reduce(arith.ori, above))
        return ops.vote(own)

    return vote(matrix, limits) != 0


def put_scores(buffer: Ref, scores: Array, splits: int) -> None:
    """Store each warp's share of its rows' scores."""

    @plgpu.inline_mgpu(arg_types=(_SHARED, MATRIX))
    def put(_: Any, buffer: Any, scores: Any) -> None:
        place = _score_place(buffer, splits, thread() // 32 % splits * scores.shape[1])
        for tile, numbers in enumerate(fragments.from_matrix(scores)[0]):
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
            words = fragments.read("ld.shared.v2.b32", 2, place.at(row, 32 * tile))
            return [arith.bitcast(ir.F32Type.get(), word) for word in words]

        return fragments.to_matrix(
            [[pair(0, tile) + pair(8, tile) for tile in range(num_keys // 8)]]
        )

    return get(buffer)


def _score_place(buffer: Any, splits: int, first_key: "Int | int") -> Place:
    lane, warp = thread() % 32, thread() // 32
    row = warp // splits * WARP_ROWS + lane // 4
    return Place(buffer, None, row, (lane % 4 * 2 + first_key) * 4)


def _right_operands(
    buffer: Any, stage: Any, splits: int, depth: int, width: int, *, transposed: bool
) -> Iterator[tuple[int, int, list[Any]]]:
    """Load a warp's `[depth, width]` share of a matrix, as (step, tile, its 16 x 8 numbers).

    One load brings two tiles, so that consecutive products do not wait for each other's sums. With
    an odd number of tiles, it brings two steps of one tile.
    """
    lane, num_tiles = thread() % 32, width // 8
    steps, tiles = (2, 1) if num_tiles % 2 else (1, 2)
    down = lane // 8 % 2 * 8 + lane // 16 * (16 * (steps - 1))
    across = thread() // 32 % splits * width + lane // 16 * (8 * (tiles - 1))
    row, column = (across, down) if transposed else (down, across)
    place = Place(buffer, stage, row + lane % 8, column * 2)
    for step, tile in itertools.product(range(0, depth // 16, steps), range(0, num_tiles, tiles)):
        if transposed:
            words = fragments.load_tiles(place.at(8 * tile, 32 * step))
        else:
            words = fragments.load_tiles(place.at(16 * step, 16 * tile), ".trans")
        yield step, tile, words[:2]
        yield step + steps - 1, tile + tiles - 1, words[2:]
