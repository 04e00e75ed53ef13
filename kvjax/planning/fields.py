"""Fields, the named things that a layer stores for each token or state."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.planning.number_formats.base import Array, ArrayOps, NumberFormat, RowPart


@dataclasses.dataclass(frozen=True)
class Field:
    """Such as "k", "index" or "conv0". One slot of a pool holds one row of each of its fields."""

    name: str
    shape: tuple[int, ...]
    """Of one row, as numbers."""
    number: NumberFormat
    shard_axis: int | None = None
    """The axis of `shape` along which tensor-parallel devices differ."""
    scale_column: int = 0
    """Which of a layer's two scales applies, if `number` has them: 0 for keys, 1 for values."""

    @functools.cached_property
    def parts(self) -> dict[str, RowPart]:
        """What a row is stored as, by the name of the buffer that holds it."""
        parts = self.number.parts(self._width)
        if len({part.suffix for part in parts}) < len(parts):
            raise InvalidArgumentError(
                f"Each part of the number format {self.number.name!r} needs a suffix of its own, "
                f"which names its buffer: {parts}."
            )
        return {self.name + part.suffix: part for part in parts}

    def part_shape(self, part: RowPart) -> tuple[int, ...]:
        return (*self.shape[:-1], part.width)

    def part_bytes(self, part: RowPart) -> int:
        return math.prod(self.part_shape(part)) * np.dtype(part.dtype).itemsize

    def encode(self, xp: ArrayOps, rows: Array, scales: Array | None) -> dict[str, Array]:
        """`rows [n, *shape]` as `[n, *part_shape]` for each buffer, given the layer's scales."""
        if scales is not None and self.number.has_layer_scale:
            rows = xp.cast(rows, "float32") / scales[self.scale_column]
        encoded = self.number.encode(xp, rows if self.shape else rows[:, None])
        for part, array in zip(self.parts.values(), encoded, strict=True):
            if array.shape[1:] != self.part_shape(part) or not xp.has_dtype(array, part.dtype):
                raise InvalidArgumentError(
                    f"The number format {self.number.name!r} declares {part}, but encodes "
                    f"{self.name!r} as {array.dtype}{list(array.shape)}."
                )
        return dict(zip(self.parts, encoded, strict=True))

    def decode(self, xp: ArrayOps, parts: Sequence[Array], scales: Array | None) -> Array:
        """The inverse of `encode`, for any leading axes. Without `scales`, none is applied."""
        rows = self.number.decode(xp, parts, self._width)
        rows = rows if self.shape else rows[..., 0]
        if scales is None or not self.number.has_layer_scale:
            return rows
        return xp.cast(rows, "float32") * scales[self.scale_column]

    @property
    def _width(self) -> int:
        return self.shape[-1] if self.shape else 1


class Heads(NamedTuple):
    """The keys and values that attention finds in a pool's fields."""

    num_heads: int
    key_dim: int
    value_dim: int
    key_field: str
    value_field: str
    """The value is the first `value_dim` numbers of this field's row."""

    @property
    def is_latent(self) -> bool:
        """Whether one row is both key and value, as in MLA."""
        return self.key_field == self.value_field

    @property
    def field_names(self) -> tuple[str, ...]:
        return (self.key_field,) if self.is_latent else (self.key_field, self.value_field)
