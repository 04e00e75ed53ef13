"""What the recurrent ops need to know besides their tokens: the states, and whose they are."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas.padding import pad_axis, round_up
from kvjax.pallas.rows import Rows
from kvjax.planning.stripes import piece_bytes


def _static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class States:
    """One tensor of one layer's state, in every slot. A negative slot is none.

    In a pool of state, a slot is one row of one buffer. In an arena that is shared with KV, the
    tensor's bytes are cut into equal consecutive parts, one for each buffer. There a slot's bytes
    run through all layers of its first page, then of its second, and so on.
    """

    buffers: tuple[Array, ...]
    """`[layers * pages, ...]`. In a pool of state, a row is the tensor, perhaps flattened and
    padded, and it may hold the numbers' bits. In an arena, they are alike and of any type."""
    start: Array
    """int32 `[1]`. In a pool of state, the row of slot 0. In an arena, the byte of each slot at
    which each part starts: a multiple of `piece_bytes`."""
    shape: tuple[int, ...] = _static()
    dtype: str = _static()
    pages: Array | None = None
    """In an arena, int32 `[slots, n]`: each slot's pages."""
    num_pages: int = _static(default=0)
    """In an arena, how many rows of a buffer one layer has."""

    @property
    def is_flat(self) -> bool:
        return self.pages is not None or self.buffers[0].shape[1:] != self.shape

    @property
    def row_bytes(self) -> int:
        return math.prod(self.buffers[0].shape[1:]) * self.buffers[0].dtype.itemsize

    @property
    def piece_bytes(self) -> int:
        """In an arena, the unit in which a part is laid out. No piece crosses a row's end."""
        return piece_bytes(self.row_bytes)

    @property
    def part_bytes(self) -> int:
        """How many of the tensor's bytes each buffer has. The last may have fewer."""
        return -(-math.prod(self.shape) // len(self.buffers)) * jnp.dtype(self.dtype).itemsize

    @property
    def padded_bytes(self) -> int:
        """In an arena, what a part takes: whole pieces."""
        return round_up(self.part_bytes, self.piece_bytes)

    def with_buffers(self, buffers: Sequence[Array]) -> Self:
        return dataclasses.replace(self, buffers=tuple(buffers))

    def read(self, slots: Array) -> Array:
        """float32 `[n, *shape]`, with zeros for negative slots."""
        return keep_rows(slots >= 0, self.take(slots).astype(jnp.float32))

    def take(self, slots: Array) -> Array:
        """`[n, *shape]` in the state's own type. What a negative slot gives is undefined."""
        slots = jnp.maximum(slots, 0)
        if self.pages is None:
            # XLA makes a slice of one row, and may take that late, from a copy of the buffer.
            rows = pad_axis(slots + self.start, 0, max(len(slots), 2))
            stored = self._rows.take(self.buffers[0], (rows,))[: len(slots)]
            return lax.bitcast_convert_type(stored, self.dtype)
        index, size = self._pieces(slots), self.part_bytes // jnp.dtype(self.dtype).itemsize
        parts = [Rows().take(self._by_piece(buffer), index) for buffer in self.buffers]
        parts = [part.reshape(len(slots), -1).view(self.dtype)[:, :size] for part in parts]
        return jnp.hstack(parts)[:, : math.prod(self.shape)].reshape(len(slots), *self.shape)

    def write(self, slots: Array, values: Array) -> Self:
        """Store `values [n, *shape]` in distinct slots."""
        values, kind = values.astype(self.dtype), self.buffers[0].dtype
        if self.pages is None:
            rows, stored = jnp.where(slots < 0, -1, slots + self.start), values.view(kind)
            return self.with_buffers([self._rows.put(self.buffers[0], (rows,), stored)])
        rows, pieces = self._pieces(jnp.maximum(slots, 0))
        index = jnp.where(slots[:, None] < 0, -1, rows).ravel(), pieces.ravel()
        count, itemsize = len(self.buffers), values.dtype.itemsize
        flat = pad_axis(lax.collapse(values, 1), 1, count * self.part_bytes // itemsize)
        written = []
        for buffer, part in zip(self.buffers, jnp.split(flat, count, axis=1), strict=True):
            part = pad_axis(part, 1, self.padded_bytes // itemsize).view(kind)
            new = Rows().put(self._by_piece(buffer), index, part.reshape(rows.size, -1))
            written.append(new.reshape(buffer.shape))
        return self.with_buffers(written)

    @property
    def _rows(self) -> Rows:
        return Rows(self.shape if self.is_flat else None)

    def _by_piece(self, buffer: Array) -> Array:
        return buffer.reshape(len(buffer), self.row_bytes // self.piece_bytes, -1)

    def _pieces(self, slots: Array) -> tuple[Array, Array]:
        """`[n, pieces]`: the row of each piece of a part, and which piece of that row it is."""
        assert self.pages is not None
        size, pages = self.piece_bytes, self.pages[slots]
        offsets = self.start + jnp.arange(0, self.padded_bytes, size, jnp.int32)
        offsets = jnp.broadcast_to(offsets, (len(slots), len(offsets)))
        rows, within = locate_in_arena(
            offsets,
            lambda columns: jnp.take_along_axis(pages, columns, axis=1, mode="clip"),
            self.row_bytes,
            len(self.buffers[0]),
            self.num_pages,
        )
        return rows, within // size


def locate_in_arena(
    offsets: Array, page_at: Callable[[Array], Array], row_bytes: int, num_rows: int, num_pages: int
) -> tuple[Array, Array]:
    """For bytes of a slot, their row of a buffer and their byte in it. Kernels call it too."""
    size, num_layers = jnp.int32(row_bytes), jnp.int32(num_rows // num_pages)
    number = lax.div(offsets, size)
    rows = lax.rem(number, num_layers) * num_pages + page_at(lax.div(number, num_layers))
    return rows, lax.rem(offsets, size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StateBatch:
    """`B` sequences whose `T` tokens lie end to end: each one's own tokens, then its drafts.

    Padding comes last, and all its slots are negative. No slot is written twice. A slot that
    sequences read may be written only as the target of the last of them.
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
    checkpoint_lens: Array
    """[B, C], ascending: after how many of its own tokens, but not none or all, a state is kept."""
    checkpoint_targets: Array
    """[B, C]: the slots for those states. Where one is negative, its length is ignored."""
    taint: Array
    """float32 [1]: 0, or NaN if all outputs but padding's must be NaN."""
    is_decode: bool = _static()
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
