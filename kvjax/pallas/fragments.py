"""One thread's part in `mma.sync`: its addresses in shared memory, its operands and its sums.

All of this works on MLIR values, inside `inline_mgpu`. Lane `4 * g + t` of a warp has rows `g` and
`g + 8` of a left operand or a sum, and column `g` of a right operand. Along the other axis, it has
numbers `2 * t` and `2 * t + 1` of every eight.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from kvjax.pallas.gpu_ops import MATRIX, THREADS, WARPS, int_type, ptx
from kvjax.pallas.registers import from_numbers, numbers_of, scalar_of

WARP_ROWS = 16
"""Of one product."""


class Int:
    """An unsigned integer in each thread."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __add__(self, other: "Int | int") -> "Int":
        return Int(arith.addi(self.value, self._like(other)))

    def __mul__(self, other: "Int | int") -> "Int":
        return Int(arith.muli(self.value, self._like(other)))

    def __floordiv__(self, other: int) -> "Int":
        return Int(arith.divui(self.value, self._like(other)))

    def __mod__(self, other: int) -> "Int":
        return Int(arith.remui(self.value, self._like(other)))

    def widen(self) -> "Int":
        return Int(arith.extui(int_type(64), self.value))

    def below(self, bound: int, limit: int = 2**32) -> "Int":
        """1 or 0, for a number that is known to be less than `limit`."""
        if bound >= limit:
            return Int(self._like(1))
        is_below = arith.cmpi(arith.CmpIPredicate.ult, self.value, self._like(max(bound, 0)))
        return Int(arith.extui(self.value.type, is_below))

    def _like(self, other: "Int | int") -> Any:
        return other.value if isinstance(other, Int) else mgpu.c(other, self.value.type)


class Place:
    """A thread's own row and byte in one stage of a buffer in shared memory."""

    def __init__(self, buffer: Any, stage: Any, row: Int, byte: Int) -> None:
        kind = ir.MemRefType(buffer.type)
        _, rows, width = kind.shape
        self._row_bytes = width * mgpu.bytewidth(kind.element_type)
        first = Int(llvm.ptrtoint(int_type(32), mgpu_utils.memref_ptr(buffer)))
        row = row if stage is None else Int(scalar_of(stage)) * rows + row
        self._address = first + row * self._row_bytes + byte

    def at(self, rows: int, num_bytes: int) -> Any:
        """The address that many rows and bytes further on."""
        return (self._address + (rows * self._row_bytes + num_bytes)).value


def thread() -> Int:
    """Within its warpgroup."""
    return Int(mgpu.thread_idx()) % THREADS


def read(instruction: str, count: int, address: Any) -> list[Any]:
    i32, registers = int_type(32), ", ".join(f"${number}" for number in range(count))
    words = ptx(
        f"{instruction} {{{registers}}}, [${count}];",
        "=r," * count + "r",
        address,
        result=llvm.StructType.get_literal([i32] * count),
    )
    return [llvm.extractvalue(i32, words, [number]) for number in range(count)]


def load_tiles(address: Any, transposed: str = "") -> list[Any]:
    """Four 8 x 8 tiles. Each thread gives the address of one of their 32 rows."""
    return read(f"ldmatrix.sync.aligned.m8n8.x4{transposed}.shared.b16", 4, address)


def as_left_operand(matrix: Any) -> Callable[[int, int], list[Any]]:
    """A result's registers are laid out as the left operand of the next product needs them."""
    pairs = matrix.registers.reshape(-1, matrix.shape[1] // 16, 4)
    return lambda slab, step: [mgpu_utils.bitcast(pair, int_type(32)) for pair in pairs[slab, step]]


def accumulate(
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
    return to_matrix(sums)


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


def from_matrix(matrix: Any) -> list[list[list[Any]]]:
    """A thread's four numbers of each 16 x 8 tile, by slab of 64 rows and by tile."""
    pairs = matrix.registers.reshape(-1, matrix.shape[1] // 8, 2)
    return [[numbers_of(tile) for tile in slab] for slab in pairs]


def to_matrix(sums: list[list[list[Any]]]) -> Any:
    numbers = [number for slab in sums for tile in slab for number in tile]
    return from_numbers(numbers, (len(sums) * WARPS * WARP_ROWS, 8 * len(sums[0])), MATRIX)
