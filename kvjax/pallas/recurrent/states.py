"""What the recurrent ops need to know besides their tokens: the states, and whose they are."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.rows import Rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class States:
    """One buffer of a pool of state. A slot is one of its rows, and a negative slot is none."""

    buffer: Array
    """[slots, *shape], or with each slot flattened and padded. It may hold the numbers' bits."""
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: str = dataclasses.field(metadata={"static": True})

    @property
    def is_flat(self) -> bool:
        return self.buffer.shape[1:] != self.shape

    def read(self, slots: Array) -> Array:
        """float32 `[n, *shape]`, with zeros for negative slots."""
        stored = self._rows.take(self.buffer, (jnp.maximum(slots, 0),))
        values = lax.bitcast_convert_type(stored, self.dtype).astype(jnp.float32)
        return keep_rows(slots >= 0, values)

    def write(self, slots: Array, values: Array) -> Self:
        """Store `values [n, *shape]` in distinct slots."""
        stored = lax.bitcast_convert_type(values.astype(self.dtype), self.buffer.dtype)
        return dataclasses.replace(self, buffer=self._rows.put(self.buffer, (slots,), stored))

    @property
    def _rows(self) -> Rows:
        return Rows(self.shape if self.is_flat else None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StateBatch:
    """`B` sequences whose `T` tokens lie end to end: each one's own tokens, then its drafts.

    Padding comes last, and all its slots are negative. No slot is written twice. A sequence may
    write a slot that earlier ones read, but none that later ones do.
    """

    query_start_loc: Array
    """[B + 1]: where each sequence's tokens start, then their total."""
    sources: Array
    """[B]: the slot of each sequence's state before the step; negative for a state of zeros."""
    targets: Array
    """[B]: the slot for its state after its own tokens."""
    draft_lens: Array
    """[B]"""
    draft_targets: Array
    """[B, D]: the slot for the state after each draft."""
    draft_parents: Array
    """[B, D]: the earlier draft that each follows, or -1 for the sequence's own last token."""
    is_decode: bool = dataclasses.field(metadata={"static": True})
    """Whether token `i` is all that sequence `i` has."""

    @property
    def starts(self) -> Array:
        return self.query_start_loc[:-1]

    @property
    def draft_starts(self) -> Array:
        return self.query_start_loc[1:] - self.draft_lens

    @property
    def own_lens(self) -> Array:
        """[B]: the tokens that are no drafts."""
        return self.draft_starts - self.starts


def keep_rows(mask: Array, array: Array) -> Array:
    """`array` with zeros where `mask`, which covers its leading axes, is false."""
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, array.ndim)), array, 0)
