"""One token for each state. A state's rows are independent, so a thread block takes a few.

They go from their source slot through registers to their target, and cross memory once each way.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.gpu_ops import Ref
from kvjax.pallas.padding import round_up
from kvjax.pallas.recurrent import gpu_states
from kvjax.pallas.recurrent.linear import NORM_EPS
from kvjax.pallas.recurrent.linear.phases import Moves, Work
from kvjax.pallas.recurrent.states import States

_LAYOUT = ops.row_layout(8, 4)
_PASS_ROWS, _PASS_COLUMNS = 16, 32
_BLOCK_NUMBERS = 4096


def advance(
    work: Work, moves: Moves, out: Array | None, states: States, *, interpret: bool
) -> tuple[Array, States]:
    num_heads, value_dim, key_dim = states.shape
    size = round_up(min(_BLOCK_NUMBERS // key_dim, value_dim), _PASS_ROWS)
    v = work.tokens.v
    return gpu_states.launch(
        functools.partial(_kernel, size, out is None),
        (work, moves, gpu_states.find_turns(moves.sources, moves.targets)),
        jax.ShapeDtypeStruct(v.shape, v.dtype) if out is None else out,
        states,
        name="advance_states",
        # Memory is faster when the thread blocks that run together have different sequences.
        grid={"head": num_heads, "seq": len(moves.tokens), "rows": -(-value_dim // size)},
        interpret=interpret,
    )


def _kernel(
    size: int,
    fills_out: bool,
    inputs: tuple[Work, Moves, gpu_states.Turns],
    out: Ref,
    states: States,
) -> None:
    (work, moves, turns), (num_heads, value_dim, key_dim) = inputs, states.shape
    tokens, head = work.tokens, lax.axis_index("head")
    lanes, first_row = ops.row_numbers(_PASS_ROWS, _LAYOUT), lax.axis_index("rows") * size
    passes = [first_row + row + lanes for row in range(0, size, _PASS_ROWS)]

    def spread(by_row: Array) -> Array:
        return ops.spread(by_row, round_up(key_dim, _PASS_COLUMNS), _LAYOUT)

    def at(ref: Ref, token: Array, rows: Array) -> Array:
        """For each row of the state, the row of `ref [T, heads, ...]` that serves it."""
        own = token * ref.shape[1] + lax.div(head, jnp.int32(num_heads // ref.shape[1]))
        return jnp.where(rows < value_dim, rows * 0 + own, -1)

    def locate(slot: Array, rows: Array) -> gpu_states.Place:
        offsets = jnp.where(rows < value_dim, (head * value_dim + rows) * key_dim, -1)
        return gpu_states.locate(states, slot, offsets, _LAYOUT)

    def run(seq: Array, token: Array, source: Array, target: Array) -> None:
        def load(ref: Ref, rows: Array = lanes, start: Any = 0, width: int | None = None) -> Array:
            values = ops.gather(ref, at(ref, token, rows), _LAYOUT, start=start, width=width)
            return values.astype(jnp.float32)

        taint = work.taint[0]
        skip = None if work.skip is None else work.skip[head].astype(jnp.float32)
        # All loads come before any store, so that their latencies overlap.
        sources, targets = ([locate(slot, rows) for rows in passes] for slot in (source, target))
        q, k = (load(ref, width=key_dim) for ref in (tokens.q, tokens.k))
        g = load(tokens.g, width=key_dim if tokens.is_per_channel else None)
        beta, values = load(tokens.beta), [load(tokens.v, rows, rows) for rows in passes]
        olds = [place.read(key_dim) for place in sources]

        decay = jnp.exp(g) if tokens.is_per_channel else spread(jnp.exp(g))
        q_factor, k_factor = (
            lax.rsqrt((x * x).sum(axis=1) + NORM_EPS) if tokens.normalize else 1.0 for x in (q, k)
        )
        for rows, old, v, place in zip(passes, olds, values, targets, strict=True):
            state = old * decay
            u = v - (state * k).sum(axis=1) * k_factor if tokens.is_delta else v
            state += spread(u * (beta + taint) * k_factor) * k
            place.write(state, key_dim)
            o = (state * q).sum(axis=1) * (q_factor * tokens.scale)
            o = o if skip is None else o + v * skip
            o = jnp.where(token < 0, 0.0, o).astype(out.dtype)
            ops.scatter(out, at(out, seq if fills_out else token, rows), o, _LAYOUT, start=rows)

    def run_if_needed(seq: Array) -> None:
        token, source, target = (column[seq] for column in moves)
        is_needed = fills_out or (token >= 0) | (target >= 0)
        pl.when(is_needed)(lambda: run(seq, token, source, target))

    gpu_states.take_turns(turns, lax.axis_index("seq"), run_if_needed)
