"""Takes Mosaic's arrays apart into the numbers that one thread holds, and puts them together.

All of this works on MLIR values, inside `inline_mgpu`. A register is a vector of adjacent numbers.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector


def scalar_of(array: Any) -> Any:
    """The number of an array without axes."""
    return array.registers.item()


def first_element(register: Any) -> Any:
    return _element(register, 0)


def _element(register: Any, index: int) -> Any:
    return vector.extract(register, [], ir.DenseI64ArrayAttr.get([index]))


def numbers_of(registers: Iterable[Any]) -> list[Any]:
    return [_element(each, index) for each in registers for index in range(each.type.shape[0])]


def register_of(numbers: Sequence[Any]) -> Any:
    return vector.from_elements(ir.VectorType.get((len(numbers),), numbers[0].type), numbers)


def from_registers(registers: Sequence[Any], shape: tuple[int, ...], layout: Any) -> Any:
    """An array in one of Pallas's tiled layouts. Integers are signed."""
    tiled, flat = layout.to_mgpu(), np.empty(len(registers), object)
    for index, each in enumerate(registers):
        flat[index] = each
    is_signed = isinstance(registers[0].type.element_type, ir.IntegerType) or None
    return mgpu.FragmentedArray(
        _registers=flat.reshape(tiled.registers_shape(shape)), _layout=tiled, _is_signed=is_signed
    )


def from_numbers(numbers: Sequence[Any], shape: tuple[int, ...], layout: Any) -> Any:
    size = layout.to_mgpu().vector_length
    registers = [register_of(numbers[at : at + size]) for at in range(0, len(numbers), size)]
    return from_registers(registers, shape, layout)
