"""Rows that go from global memory straight into the tensor cores' registers.

A thread loads 16 adjacent bytes, where a product wants it to hold pairs that lie 8 columns apart.
But a dot product ignores the order of its terms. So each thread keeps what it loaded, which
shuffles the columns, and both sides of the product are shuffled alike.
"""

import functools
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from kvjax.pallas.gpu_ops import MATRIX, Layout, int_type
from kvjax.pallas.registers import from_registers, numbers_of

ROWS = 64
"""A matrix has a multiple of these."""

# Two bytes are sign-extended and moved under bfloat16's exponent, whose bias is 120 higher. NaN
# becomes 480, but a key that has one also has it as its scale.
_WIDEN = """{
    .reg .b32 bits, factor, zero;
    prmt.b32 bits, $1, 0, $2;
    shl.b32 bits, bits, 4;
    and.b32 bits, bits, 0x87f087f0;
    mov.b32 factor, 0x7b807b80;
    mov.b32 zero, 0x80008000;
    fma.rn.bf16x2 $0, bits, factor, zero;
}"""
_HALVES = 0x9180, 0xB3A2


@functools.cache
def word_layout(words: int) -> Layout:
    """The rows of `MATRIX`, of which each thread has this many adjacent 32-bit words."""
    tiles = (ROWS, 4 * words), (16, 4 * words), (8, 4 * words), (words,)
    return plgpu.Layout.TILED(plgpu.Tiling(tiles), (-7,), (-3, -2), -1)


def from_words(words: Array, layout: Layout, is_fp8: bool) -> Array:
    """bfloat16 in `MATRIX`, from int32 that hold bfloat16 or e4m3.

    The order of the columns depends only on how many adjacent numbers a thread has in `layout`.
    """
    shape = len(words), words.shape[1] * (4 if is_fp8 else 2)
    result = plgpu.ShapeDtypeStruct(shape, jnp.bfloat16, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def convert(_: Any, words: Any) -> Any:
        i32, pair = int_type(32), ir.VectorType.get((2,), ir.BF16Type.get())
        loaded = words.registers.reshape(shape[0] // ROWS, -1, 2)
        registers = np.empty((len(loaded), shape[1] // 8, 2), object)
        for slab, half in np.ndindex(len(loaded), 2):
            own = numbers_of(loaded[slab, :, half])
            if is_fp8:
                own = [
                    llvm.inline_asm(i32, [word, mgpu.c(selector, i32)], _WIDEN, "=r,r,n")
                    for word in own
                    for selector in _HALVES
                ]
            for tile, word in enumerate(own):
                registers[slab, tile, half] = mgpu_utils.bitcast(word, pair)
        return from_registers(list(registers.flat), shape, MATRIX)

    return convert(words)
