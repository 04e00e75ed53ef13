"""The formats that store each number as one float."""

import dataclasses
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from kvjax.planning.number_formats.base import Array, ArrayOps, NumberFormat, RowPart


@dataclasses.dataclass(frozen=True)
class Float(NumberFormat):
    """A float type. Those of 8 bits have a scale for each layer, and saturate."""

    name: str
    dtype: str
    unsupported_fields: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        is_fp8 = np.dtype(self.dtype).itemsize == 1
        vars(self).update(is_quantized=is_fp8, has_layer_scale=is_fp8)
        vars(self).update(kernel_dtype=self.dtype, view_dtype=self.dtype)

    def parts(self, width: int) -> tuple[RowPart, ...]:
        return (RowPart(width, self.dtype),)

    def encode(self, xp: ArrayOps, rows: Array) -> Sequence[Array]:
        if self.is_quantized and not xp.has_dtype(rows, self.dtype):
            # A plain cast would turn a number that is too large into NaN or infinity.
            limit = float(ml_dtypes.finfo(self.dtype).max)
            rows = xp.clip(xp.cast(rows, "float32"), -limit, limit)
        return (xp.cast(rows, self.dtype),)

    def decode(self, xp: ArrayOps, parts: Sequence[Array], width: int) -> Array:
        return parts[0]


FLOAT32 = Float("float32", "float32")
FLOAT16 = Float("float16", "float16")
BF16 = Float("bf16", "bfloat16")
FP8_E4M3 = Float("fp8_e4m3", "float8_e4m3fn")
FP8_E5M2 = Float("fp8_e5m2", "float8_e5m2", unsupported_fields=("index",))
