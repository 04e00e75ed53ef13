"""How the recurrent GPU kernels reach states, in place and in an order that loses none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.gpu_ops import Layout, Ref
from kvjax.pallas.recurrent.states import States, locate_in_arena


def unsupported_runs(states: States, width: int) -> str | None:
    """Why a kernel cannot take the state in runs of `width` numbers, or None."""
    size = width * jnp.dtype(states.dtype).itemsize
    if states.pages is not None and (states.piece_bytes % size or states.part_bytes % size):
        return (
            f"{width} numbers of the state in a row would cross from one page of the shared arena "
            "into another; plan with fixed_state_pool=True"
        )
    return None


def launch(
    body: Callable[..., None],
    inputs: Any,
    out: Any,
    states: States,
    **options: Any,
) -> tuple[Array, States]:
    """Run `body(inputs, out, states, *scratch)`. `out` is an array, or a new one's type."""
    count, is_new = len(states.buffers), isinstance(out, jax.ShapeDtypeStruct)

    def kernel(inputs: Any, places: States, *refs: Ref) -> None:
        body(inputs, refs[count], places.with_buffers(refs[:count]), *refs[count + 1 :])

    updated = [buffer.reshape(len(buffer), -1) for buffer in states.buffers]
    *buffers, result = ops.launch(
        kernel,
        (inputs, states.with_buffers(())),
        updated=updated if is_new else [*updated, out],
        outputs=[out] if is_new else [],
        approx_math=True,
        **options,
    )
    return result, states.with_buffers([new.reshape(states.buffers[0].shape) for new in buffers])


class Place(NamedTuple):
    """Where runs of a state's numbers lie, for one run in each row of a matrix in `layout`."""

    states: States
    layout: Layout
    rows: Array
    """Counted through all buffers; negative for none."""
    starts: Array

    def read(self, width: int) -> Array:
        """float32. A run that lies nowhere is zeros."""
        buffers, dtype = self.states.buffers, self.states.dtype
        values = ops.gather(
            buffers, self.rows, self.layout, start=self.starts, width=width, dtype=dtype
        )
        return values.astype(jnp.float32)

    def write(self, values: Array, width: int) -> None:
        buffers, stored = self.states.buffers, values.astype(self.states.dtype)
        ops.scatter(
            buffers, self.rows, stored, self.layout, start=self.starts, width=width, streams=True
        )


def locate(states: States, slot: Array, offsets: Array, layout: Layout) -> Place:
    """The runs that start at these offsets into the tensor. A negative slot or offset has none."""
    slots, first = jnp.where(offsets >= 0, offsets * 0 + slot, -1), states.start[0]
    if states.pages is None:
        return Place(states, layout, jnp.where(slots >= 0, slots + first, -1), offsets)
    size, num_rows = jnp.dtype(states.dtype).itemsize, states.buffers[0].shape[0]
    offsets, per_part = jnp.maximum(offsets, 0), jnp.int32(states.part_bytes // size)
    rows, within = locate_in_arena(
        first + lax.rem(offsets, per_part) * size,
        lambda columns: ops.gather(states.pages, slots, layout, start=columns),
        states.row_bytes,
        num_rows,
        states.num_pages,
    )
    rows = jnp.where(slots >= 0, rows + lax.div(offsets, per_part) * num_rows, -1)
    return Place(states, layout, rows, lax.div(within, jnp.int32(size)))


class Turns(NamedTuple):
    """Sequences run at once, except those whose source one of them overwrites.

    The thread block of the first of those takes them all in turn, so that the writer comes last.
    """

    is_follower: Array
    """[B]: 1 for a sequence that an earlier one's thread block takes."""
    successors: Array
    """[B]: the sequence that comes next, or -1."""


def find_turns(sources: Array, targets: Array) -> Turns:
    seqs = jnp.arange(len(sources), dtype=jnp.int32)
    is_overwritten = (sources >= 0) & (sources[:, None] == targets[None]).any(axis=1)
    together = (sources[:, None] == sources[None]) & is_overwritten[:, None]
    is_later = seqs[None] > seqs[:, None]
    successors = jnp.where(together & is_later, seqs[None], len(seqs)).min(axis=1)
    is_follower = (together & is_later.T).any(axis=1).astype(jnp.int32)
    return Turns(is_follower, jnp.where(successors < len(seqs), successors, -1))


def take_turns(turns: Turns, own: Array, run: Callable[[Array], None]) -> None:
    """Within a kernel: call `run` for each sequence that falls to the thread block of `own`."""

    def turn(seq: Array) -> Array:
        successor = turns.successors[seq]
        run(seq)
        return successor

    lax.while_loop(lambda seq: seq >= 0, turn, jnp.where(turns.is_follower[own] > 0, -1, own))
