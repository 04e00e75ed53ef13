"""What a number format must say, and the array functions with which it can say it."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

Array = Any
"""A JAX array or a torch tensor."""


class ArrayOps(abc.ABC):
    """JAX's or torch's array functions, so that an encoder is written once and imports neither.

    Types go by their NumPy names. Besides the methods below, it has every function that
    `jax.numpy` and `torch` spell alike, such as `abs`, `amax`, `clip`, `round`, `where`, `stack`
    and `concatenate`. The two libraries name the axis differently, so pass it by position.
    """

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def has_dtype(self, x: Array, dtype: str) -> bool:
        return x.dtype == getattr(self._module, dtype)

    @abc.abstractmethod
    def cast(self, x: Array, dtype: str) -> Array:
        """The nearest numbers of another type."""

    @abc.abstractmethod
    def view(self, x: Array, dtype: str) -> Array:
        """The same bytes as another type. The last axis grows or shrinks to hold them."""

    @abc.abstractmethod
    def divide(self, a: Array, b: Array) -> Array:
        """`a / b` for float32 arrays without negative values, to the same bits on every device."""


class RowPart(NamedTuple):
    """One of the arrays that an encoded row consists of. A pool keeps each in its own buffer."""

    width: int
    dtype: str
    """A NumPy name."""
    suffix: str = ""
    """Ends the buffer's name: nothing for the values, and such as "_scale" for their scales."""
    sections: tuple[int, ...] = ()
    """Widths that add up to `width`. If given, a page holds the first section of all of its rows,
    then the second section of all of them, and so on."""


class NumberFormat(abc.ABC):
    """How rows of numbers, which lie along the last axis, are stored.

    The planner, the JAX pools, the torch views and the tiers know a format only by this interface.
    Make a subclass a frozen dataclass, so that plans which use it compare equal. An instance can
    be passed wherever a `kv_dtype` is taken.
    """

    name: str
    """It is part of storage keys, so a format whose bytes change needs a new name."""
    is_quantized: bool = True
    """If so, what is too sensitive for this format, such as recurrent state, is kept in bf16."""
    has_layer_scale: bool = False
    """Whether rows are divided by a scale of their layer's before they are encoded."""
    kernel_dtype: str | None = None
    """The type of a row that is just an array of floats, which the kernels read and write
    themselves. Without one, attention decodes the pages as it goes, through XLA."""
    view_dtype: str | None = None
    """The type with which a stored row starts, if torch engines' own kernels take such rows.
    Without one, `SGLangPool` gives them decoded copies."""
    unsupported_fields: tuple[str, ...] = ()
    """Fields, such as "label" or "index", that a layer in this format cannot have."""

    @abc.abstractmethod
    def parts(self, width: int) -> tuple[RowPart, ...]:
        """What a row of `width` numbers is stored as. Raises `UnsupportedError` if it cannot be."""

    @abc.abstractmethod
    def encode(self, xp: ArrayOps, rows: Array) -> Sequence[Array]:
        """`rows [..., width]` of any float type, as an array `[..., part.width]` for each part."""

    @abc.abstractmethod
    def decode(self, xp: ArrayOps, parts: Sequence[Array], width: int) -> Array:
        """The numbers `[..., width]` that the result of `encode` stands for."""


def split_blocks(x: Array, size: int) -> Array:
    """`[..., n]` as `[..., n / size, size]`."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def join_blocks(x: Array) -> Array:
    """The inverse of `split_blocks`."""
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])
