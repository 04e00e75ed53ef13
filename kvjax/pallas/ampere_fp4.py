"""`ampere`'s two products for fp4 keys and values, which are decoded in registers.

Shared memory holds the stored bytes. `ldmatrix` hands each thread words of eight codes, and one
word becomes four registers of a right operand. Pair `j` is the codes `j` and `j + 4`, so the
columns of each *chunk* of 32 come out of order. `put_queries` orders the queries' columns to match,
and `finish` restores the output's.

Each group of `splits` warps may have a head of its own, among those side by side in a row.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from kvjax.pallas import fragments
from kvjax.pallas.ampere import COPY, Matrix
from kvjax.pallas.fragments import WARP_ROWS, Int, Place, thread
from kvjax.pallas.gpu_ops import MATRIX, SCALAR, WARPS, Ref, int_type, ptx
from kvjax.pallas.registers import numbers_of

CHUNK = 32
SCALED = 16
"""Values that share a scale."""
SCALE_WORD_BYTES = 4
"""Those of 64 values. A head's scales need not fill a longer word."""
SHRINKS = 2.0**-62
"""Decoded values are this times their own, which saves a multiplication for each pair.

Scores stay so, and `finish` undoes it for the output. A scale from 2 ** 64 on reads as infinite.
"""
_SHARED = plgpu.RefType()

# A code's magnitude goes to the end of bfloat16's exponent and the start of its fraction, where it
# reads as its value over 2 ** 126. `low` and `high` each have the bits of two pairs, four apart.
_BITS = """{
    .reg .b32 signs, sizes, low, high, zero;
    shl.b32 signs, $4, 8;
    shl.b32 sizes, $4, 2;
    lop3.b32 low, signs, sizes, 0x88008800, 0xe4;
    shr.u32 sizes, $4, 6;
    lop3.b32 high, $4, sizes, 0x88008800, 0xe4;
    shl.b32 $0, low, 4;
    mov.b32 $1, low;
    shl.b32 $2, high, 4;
    mov.b32 $3, high;
    mov.b32 zero, 0x80008000;"""
_PAIR = """
    and.b32 ${0}, ${0}, 0x81c081c0;
    fma.rn.bf16x2 ${0}, ${0}, $5, zero;"""
_DECODE = _BITS + "".join(map(_PAIR.format, range(4))) + "}"
# Multiplies two scales by 2 ** 126 * SHRINKS.
_LIFT = """{
    .reg .b32 factor, zero;
    mov.b32 factor, 0x5f805f80;
    mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 $0, $1, factor, zero;
}"""
# The low bytes of a word's halves, or the high ones, become the exponents of two bfloat16.
_BYTES = [
    f"{shift}; and.b32 $0, $0, 0x7f807f80;" for shift in ("shl.b32 $0, $1, 7", "shr.b32 $0, $1, 1")
]
_HALF = "{{ .reg .b16 half<2>; mov.b32 {{half0, half1}}, $1; mov.b32 $0, {{half{0}, half{0}}}; }}"


class Packed(NamedTuple):
    """A block's rows of `heads` heads, as bytes."""

    codes: Matrix
    scales: Matrix
    heads: int

    @property
    def head_dim(self) -> int:
        return 2 * self.codes.width // self.heads


def put_queries(buffer: Ref, queries: Array) -> None:
    """Store `queries`, held in `COPY`, with their columns in the order of decoded keys."""

    @plgpu.inline_mgpu(arg_types=(_SHARED, COPY))
    def put(_: Any, buffer: Any, queries: Any) -> None:
        place = Place(buffer, None, thread() // 8, thread() % 8 // 4 * 64 + thread() % 4 * 4)
        registers = queries.registers.reshape(-1, queries.shape[1] // 64)
        for down, across in itertools.product(*map(range, registers.shape)):
            four = vector.bitcast(ir.VectorType.get((4,), int_type(32)), registers[down, across])
            words = numbers_of([four])
            for j in range(4):
                selector = mgpu.c(0x7632 if j % 2 else 0x5410, int_type(32))
                pair = _permute(words[j // 2], words[j // 2 + 2], selector)
                to = place.at(16 * down, 128 * across + 16 * j)
                ptx("st.shared.b32 [$0], $1;", "r,r", to, pair)

    put(buffer, queries)


def multiply_keys(queries: Ref, keys: Packed, splits: int) -> Array:
    """Each warp's queries times its share of its head's keys, transposed.

    Where a warp has fewer than 16 queries, they repeat.
    """
    num_keys, rows = keys.codes.buffer.shape[1] // splits, queries.shape[1] * splits // WARPS
    result = plgpu.ShapeDtypeStruct((WARPS * WARP_ROWS, num_keys), jnp.float32, layout=MATRIX)

    def operands(codes: Any, scales: Any, stage: Any) -> Iterator[tuple[int, int, list[Any]]]:
        lane, warp = thread() % 32, thread() // 32
        first, head = warp % splits * num_keys, warp // splits % keys.heads
        byte = head * (keys.head_dim // 2) + lane // 16 * 16
        codes = Place(codes, stage, first + lane % 16, byte)
        scales = Place(scales, stage, first + lane // 4, head * (keys.head_dim // SCALED))
        # A word has the scales of two chunks. This takes the thread's own of each.
        selector, zero = lane // 2 % 2 * 0x0101 + 0x4240, mgpu.c(0, int_type(32))
        for span, key in itertools.product(range(keys.head_dim // 64), range(0, num_keys, 16)):
            words = fragments.load_tiles(codes.at(key, 32 * span))
            loaded = [_load(scales.at(row, 4 * span)) for row in (key, key + 8)]
            exponents = [Int(_permute(each, zero, selector.value)) for each in loaded]
            both = [_compute(_LIFT, (each * 128).value) for each in exponents]
            for chunk in range(2):
                own = [_compute(_HALF.format(chunk), each) for each in both]
                pairs = list(map(_decode, words[2 * chunk : 2 * chunk + 2], own))
                for step, tile in itertools.product(range(2), range(2)):
                    operand = pairs[tile][2 * step : 2 * step + 2]
                    yield 4 * span + 2 * chunk + step, key // 8 + tile, operand

    @plgpu.inline_mgpu(arg_types=(_SHARED, _SHARED, _SHARED, SCALAR), return_type=result)
    def multiply(_: Any, queries: Any, *block: Any) -> Any:
        row = thread() // 32 // splits * rows + thread() % rows
        place = Place(queries, None, row, thread() % 32 // 16 * 16)

        def left(slab: int, step: int) -> list[Any]:
            return fragments.load_tiles(place.at(0, step * 32))

        zeros = [[[mgpu.c(0, ir.F32Type.get())] * 4] * (num_keys // 8)]
        return fragments.accumulate(zeros, left, operands(*block), jnp.bfloat16)

    return multiply(queries, keys.codes.buffer, keys.scales.buffer, keys.codes.stage)


def add_product(total: Array, weights: Array, values: Packed, splits: int) -> Array:
    """`total` plus each warp's rows of `weights` times its share of its head's values."""
    result = plgpu.ShapeDtypeStruct(total.shape, jnp.float32, layout=MATRIX)
    depth, chunks = weights.shape[1], total.shape[1] // CHUNK
    together = 1 if chunks % 2 else 2

    def operands(codes: Any, scales: Any, stage: Any) -> Iterator[tuple[int, int, list[Any]]]:
        lane, warp = thread() % 32, thread() // 32
        first = warp // splits % values.heads * (values.head_dim // CHUNK) + warp % splits * chunks
        codes = Place(codes, stage, lane, first * 16)
        scales = Place(scales, stage, lane % 4 * 2, first * 2)
        # A register has two keys. This takes the thread's own scales from both keys' words.
        selector = lane // 16 * 0x1111 + 0x6420
        for key, span in itertools.product(range(0, depth, 32), range(0, chunks, together)):
            rows = [row + i for row in range(key, key + 32, 8) for i in range(2)]
            loaded = [_load(scales.at(row, 2 * span), 16 * together) for row in rows]
            exponents = [_permute(loaded[i], loaded[i + 1], selector.value) for i in range(0, 8, 2)]
            for chunk in range(span, span + together):
                words = fragments.load_tiles(codes.at(key, 16 * chunk), ".trans")
                own = [_compute(_LIFT, _compute(_BYTES[chunk - span], each)) for each in exponents]
                pairs = list(map(_decode, words, own))
                for step, j in itertools.product(range(2), range(4)):
                    yield (
                        key // 16 + step,
                        4 * chunk + j,
                        [pairs[2 * step + i][j] for i in range(2)],
                    )

    @plgpu.inline_mgpu(arg_types=(MATRIX, MATRIX, _SHARED, _SHARED, SCALAR), return_type=result)
    def multiply(_: Any, total: Any, weights: Any, *block: Any) -> Any:
        sums, left = fragments.from_matrix(total), fragments.as_left_operand(weights)
        return fragments.accumulate(sums, left, operands(*block), jnp.bfloat16)

    return multiply(total, weights, values.codes.buffer, values.scales.buffer, values.codes.stage)


def finish(total: Array) -> Array:
    """The sum that `add_product` has built, with its columns in order.

    Of each chunk, thread `t` of a row has the eight columns of tile `t`, so the four transpose.
    """
    result = plgpu.ShapeDtypeStruct(total.shape, jnp.float32, layout=MATRIX)

    def transpose(numbers: list[Any]) -> list[Any]:
        for bit in (1, 2):
            is_first = arith.trunci(int_type(1), (thread() // bit % 2).below(1).value)
            for low in (0, 3 - bit):
                kept = numbers[low], numbers[low + bit]
                sent = arith.select(is_first, kept[1], kept[0])
                got = mgpu_utils.shfl_bfly(sent, bit)
                numbers[low] = arith.select(is_first, kept[0], got)
                numbers[low + bit] = arith.select(is_first, got, kept[1])
        return numbers

    @plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)
    def reorder(_: Any, total: Any) -> Any:
        (tiles,) = fragments.from_matrix(total)
        ordered: list[list[Any]] = []
        for first in range(0, len(tiles), 4):
            places = [
                transpose([tiles[first + c % 4][2 * half + c // 4] for c in range(odd, 8, 2)])
                for half, odd in itertools.product(range(2), range(2))
            ]
            ordered += map(list, zip(*places, strict=True))
        return fragments.to_matrix([ordered])

    return reorder(total) * (1 / SHRINKS)


def _decode(word: Any, scales: Any) -> list[Any]:
    """Four pairs of bfloat16. The halves of `scales` are for the halves of the word."""
    i32 = int_type(32)
    kind = llvm.StructType.get_literal([i32] * 4)
    pairs: Any = llvm.inline_asm(kind, [word, scales], _DECODE, "=&r," * 4 + "r,r")
    return [llvm.extractvalue(i32, pairs, [j]) for j in range(4)]


def _compute(code: str, *words: Any) -> Any:
    return llvm.inline_asm(int_type(32), list(words), code, "=r" + ",r" * len(words))


def _permute(low: Any, high: Any, selector: Any) -> Any:
    return _compute("prmt.b32 $0, $1, $2, $3;", low, high, selector)


def _load(address: Any, bits: int = 32) -> Any:
    return ptx(f"ld.shared.u{bits} $0, [$1];", "=r,r", address, result=int_type(32))
