"""Checks on the lists of integers that callers pass in."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvjax.errors import InvalidArgumentError

Ints = Sequence[int] | np.ndarray
"""Integers as a list or a one-dimensional array. Arrays of int32 are the fast path."""

_INT32 = np.dtype(np.int32)
_MAX = 2**31 - 1


def as_int32(values: Any, what: str) -> np.ndarray:
    """Return `values` as one-dimensional, non-negative int32; the array itself if it is that."""
    if not isinstance(values, np.ndarray):
        try:
            values = np.asarray(values)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"{what} must be a flat list of integers.") from error
    is_plain = values.dtype is _INT32 and values.ndim == 1 and len(values) > 0
    if is_plain and values.item(values.argmin()) >= 0:
        return values
    if values.ndim != 1:
        found = "a single value" if values.ndim == 0 else f"shape {values.shape}"
        raise InvalidArgumentError(f"{what} must be a flat list of integers, not {found}.")
    if not len(values):
        return values.astype(np.int32)
    if values.dtype.kind not in "iu":
        raise InvalidArgumentError(f"{what} must be integers below 2**31, not {values.dtype}.")
    if values.item(values.argmin()) < 0 or int(values.max()) > _MAX:
        index = int(np.argmax((values < 0) | (values.astype(np.float64) > _MAX)))
        raise InvalidArgumentError(
            f"{what} must not be negative or above {_MAX}; entry {index} is {values[index]}."
        )
    return values.astype(np.int32, copy=False)
