"""Argument checks that the front doors share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kvjax.errors import InvalidArgumentError

Shape = tuple[int | None, ...]
"""An expected shape, in which None stands for any size."""

_INT32 = np.iinfo(np.int32)


def check_shape(name: str, array: Any, shape: Shape) -> None:
    if len(array.shape) != len(shape) or any(
        wanted not in (None, size) for wanted, size in zip(shape, array.shape, strict=True)
    ):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise InvalidArgumentError(f"{name} must have shape [{expected}], not {list(array.shape)}.")


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise InvalidArgumentError(f"{name} must be an array: {error}") from None


def as_indices(
    name: str, value: Any, shape: Shape, *, low: int = _INT32.min, high: int = _INT32.max
) -> Any:
    """`value` as int32. Host data must lie in `[low, high]`; device data is not read back."""
    array = _as_array(name, value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise InvalidArgumentError(f"{name} must hold integers, not {array.dtype}.")
    check_shape(name, array, shape)
    if isinstance(array, np.ndarray) and array.size and (array.min() < low or array.max() > high):
        raise InvalidArgumentError(
            f"{name} must lie in [{low}, {high}], but spans [{array.min()}, {array.max()}]."
        )
    return array if array.dtype == np.int32 else array.astype(np.int32)


def as_floats(name: str, value: Any, shape: Shape) -> Any:
    array = _as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise InvalidArgumentError(f"{name} must hold floating-point numbers, not {array.dtype}.")
    check_shape(name, array, shape)
    return array


def as_mask(name: str, value: Any, shape: Shape) -> Any:
    array = _as_array(name, value)
    if array.dtype != np.bool_:
        raise InvalidArgumentError(f"{name} must hold booleans, not {array.dtype}.")
    check_shape(name, array, shape)
    return array


def as_scale(name: str, value: Any, num_heads: int | None = None) -> Any:
    """A quantisation scale as float32, or None. Given `num_heads`, each head may have its own."""
    if value is None:
        return None
    array = _as_array(name, float(value) if isinstance(value, int) else value)
    array = as_floats(name, array, (num_heads,) if num_heads and array.ndim else ())
    if isinstance(array, np.ndarray) and not np.all((array > 0) & (array < np.inf)):
        raise InvalidArgumentError(f"{name} must be positive and finite, not {value}.")
    return array.astype(np.float32)


def as_table(name: str, value: Any) -> Any:
    """A request table. It is never converted, since that would copy it."""
    array = _as_array(name, value)
    if array.dtype != np.int32:
        raise InvalidArgumentError(f"{name} must be int32, not {array.dtype}.")
    check_shape(name, array, (None, None))
    if not array.size:
        raise InvalidArgumentError(f"{name} must have at least one row and one column.")
    return array
