"""The convolution in Mosaic GPU. A thread slides a window over a few adjacent channels.

One kernel treats the step's tokens as a single sequence, which is right for all but each
sequence's first few and its drafts. A second does those, and the states. Decode needs only that.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from kvjax.pallas import gpu_ops as ops
from kvjax.pallas import gpu_rows
from kvjax.pallas.gpu_ops import THREADS, Ref
from kvjax.pallas.recurrent import gpu_states
from kvjax.pallas.recurrent.conv import Taps
from kvjax.pallas.recurrent.states import StateBatch, States

_MAX_TAPS = 8
"""The window and the weights are in registers."""
_BLOCK_TOKENS = 16

Window = list[Array]
"""float32 inputs, oldest first."""


class _Inputs(NamedTuple):
    x: Ref
    taps: Taps
    batch: StateBatch
    turns: gpu_states.Turns


def unsupported(x: Array, taps: Taps, states: States, batch: StateBatch) -> str | None:
    if x.shape[1] % 2:
        return f"it needs an even number of channels, not {x.shape[1]}"
    if taps.weight.shape[1] > _MAX_TAPS:
        return f"it takes at most {_MAX_TAPS} taps, not {taps.weight.shape[1]}"
    if any(array.dtype.itemsize not in (2, 4) for array in jax.tree.leaves((x, taps))):
        return "it needs numbers of 16 or 32 bits"
    reason = gpu_states.unsupported_runs(states, _thread_channels(x, taps, states))
    return reason or ops.unsupported_types(x, taps, states, batch)


def causal_conv(
    x: Array, taps: Taps, states: States, batch: StateBatch, *, interpret: bool
) -> tuple[Array, States]:
    width = _thread_channels(x, taps, states)
    blocks = {"channels": -(-x.shape[1] // (THREADS * width))}
    taps = jax.tree.map(lambda weights: weights.reshape(x.shape[1] // width, -1), taps)
    turns = gpu_states.find_turns(batch.sources, batch.targets)
    inputs = _Inputs(x, taps, jax.tree.map(lambda x: x if x.size else None, batch), turns)
    out: Any = jax.ShapeDtypeStruct(x.shape, x.dtype)
    if not batch.is_decode:
        (out,) = ops.launch(
            functools.partial(_convolve_tokens, width),
            (inputs,),
            outputs=[out],
            name="convolve_tokens",
            grid={"tokens": -(-len(x) // _BLOCK_TOKENS), **blocks},
            approx_math=True,
            interpret=interpret,
        )
    return gpu_states.launch(
        functools.partial(_convolve_states, width),
        *(inputs, out, states),
        name="convolve_states",
        grid={"seq": len(batch.sources), **blocks},
        interpret=interpret,
    )


def _thread_channels(x: Array, taps: Taps, states: States) -> int:
    types = [jnp.dtype(states.dtype), *(array.dtype for array in jax.tree.leaves((x, taps)))]
    return math.gcd(x.shape[1], 16 // max(each.itemsize for each in types))


def _convolve_tokens(width: int, inputs: _Inputs, out: Ref) -> None:
    channels, first = _Channels(width, inputs, out), lax.axis_index("tokens") * _BLOCK_TOKENS
    bounds, kept = inputs.batch.query_start_loc, channels.num_kept
    total = bounds[bounds.shape[0] - 1]
    # All loads come before any store, so that their latencies overlap.
    rows = [channels.load(first + row) for row in range(-kept, _BLOCK_TOKENS)]
    for row in range(_BLOCK_TOKENS):
        window = [each.astype(jnp.float32) for each in rows[row : row + kept + 1]]
        channels.emit(first + row, window, first + row < total)


def _convolve_states(width: int, inputs: _Inputs, out: Ref, states: States) -> None:
    channels, batch = _Channels(width, inputs, out), inputs.batch

    def slide(window: Window, first: Array, end: Array, *, emits: bool) -> Window:
        """Take in the tokens from `first` to `end`. Without outputs, only the last few matter."""

        def shift(token: Array, window: Window) -> Window:
            window = [*window, channels.load(token).astype(jnp.float32)]
            if emits:
                channels.emit(token, window, True)
            return window[1:]

        first = first if emits else jnp.maximum(first, end - channels.num_kept)
        return lax.fori_loop(first, end, shift, window)

    def decode(seq: Array) -> None:
        is_real = batch.query_start_loc[seq + 1] > batch.query_start_loc[seq]
        source, target, x = batch.sources[seq], batch.targets[seq], channels.load(seq)
        window = [*channels.read(states, source), x.astype(jnp.float32)]
        channels.emit(seq, window, is_real)
        channels.write(states, target, window[1:])

    def extend(seq: Array) -> None:
        start, num_drafts = batch.query_start_loc[seq], batch.draft_lens[seq]
        end, target = batch.query_start_loc[seq + 1] - num_drafts, batch.targets[seq]
        old = channels.read(states, batch.sources[seq])

        def keep_checkpoint(number: Array, _: None) -> None:
            slot, length = batch.checkpoint_targets[seq, number], batch.checkpoint_lens[seq, number]
            pl.when(slot >= 0)(
                lambda: channels.write(states, slot, slide(old, start, start + length, emits=False))
            )

        def run_draft(number: Array, _: None) -> None:
            parent = batch.draft_parents[seq, number]
            source = jnp.where(parent < 0, target, batch.draft_targets[seq, jnp.maximum(parent, 0)])
            new = slide(channels.read(states, source), end + number, end + number + 1, emits=True)
            channels.write(states, batch.draft_targets[seq, number], new)

        middle = jnp.minimum(start + channels.num_kept, end)
        window = slide(slide(old, start, middle, emits=True), middle, end, emits=False)
        channels.write(states, target, window)
        if batch.checkpoint_targets is not None:
            count = jnp.int32(batch.checkpoint_targets.shape[1])
            lax.fori_loop(jnp.int32(0), count, keep_checkpoint, None)
        if batch.draft_targets is not None:
            lax.fori_loop(jnp.int32(0), num_drafts, run_draft, None)

    run = decode if batch.is_decode else extend
    gpu_states.take_turns(inputs.turns, lax.axis_index("seq"), run)


class _Channels:
    """A thread block's channels: their weights, and their part of the inputs and the states."""

    def __init__(self, width: int, inputs: _Inputs, out: Ref) -> None:
        self._width, self._x, self._out, self._taps = width, inputs.x, out, inputs.taps
        self._layout = layout = ops.row_layout(1, width)
        groups = lax.axis_index("channels") * THREADS + ops.row_numbers(THREADS, layout)
        self._first, self._is_real = groups * width, groups * width < out.shape[1]
        self.num_kept = inputs.taps.weight.shape[1] // width - 1

        def floats(ref: Ref, number: int) -> Array:
            values = ops.gather(ref, groups, layout, start=number * width, width=width)
            return values.astype(jnp.float32)

        weights = [floats(self._taps.weight, number) for number in range(self.num_kept + 1)]
        self._weights = self._transpose(weights, width)
        self._bias = ops.full((THREADS, width), inputs.batch.taint[0], layout)
        if self._taps.bias is not None:
            self._bias += floats(self._taps.bias, 0)

    def load(self, token: Array) -> Array:
        return ops.gather(
            self._x, self._rows(token), self._layout, start=self._first, width=self._width
        )

    def emit(self, token: Array, window: Window, is_real: Array | bool) -> None:
        y = sum((x * weight for x, weight in zip(window, self._weights, strict=True)), self._bias)
        if self._taps.silu:
            y = y / (1 + jnp.exp(-y))
        y = jnp.where(is_real, y, 0.0).astype(self._out.dtype)
        ops.scatter(self._out, self._rows(token), y, self._layout, start=self._first)

    def read(self, states: States, slot: Array) -> Window:
        runs = [place.read(self._width) for place in self._locate(states, slot)]
        return self._transpose(runs, self._width) if self._taps.channels_first else runs

    def write(self, states: States, slot: Array, window: Window) -> None:
        runs = self._transpose(window, len(window)) if self._taps.channels_first else window
        for place, run in zip(self._locate(states, slot), runs, strict=True):
            place.write(run, self._width)

    def _rows(self, token: Array) -> Array:
        return jnp.where(self._is_real, self._first * 0 + token, -1)

    def _locate(self, states: States, slot: Array) -> list[gpu_states.Place]:
        """Where in a state each of a thread's runs lies."""
        first, step = self._first, self._out.shape[1]
        if self._taps.channels_first:
            first, step = first * self.num_kept, self._width
        offsets = (jnp.where(self._is_real, first + n * step, -1) for n in range(self.num_kept))
        return [gpu_states.locate(states, slot, each, self._layout) for each in offsets]

    def _transpose(self, runs: list[Array], num_rows: int) -> list[Array]:
        """Take each thread's numbers as a matrix of that many rows, and transpose it."""
        order = np.arange(len(runs) * self._width).reshape(num_rows, -1).T.ravel()
        return gpu_rows.regroup(runs, order.tolist(), self._layout)
