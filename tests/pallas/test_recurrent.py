"""Every back end of the recurrent ops against float64, token by token, with NaN in all padding."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvjax.pallas.padding import round_up
from kvjax.pallas.recurrent.states import StateBatch, States
from kvjax.planning.dtypes import stored_dtype
from tests.pallas.harness import PLATFORM, params
from tests.support.recurrences import VOCAB, Conv, Delta, Ssd

NUM_SLOTS = 24


@dataclasses.dataclass(frozen=True)
class Seq:
    length: int
    source: int
    target: int
    checkpoints: tuple[tuple[int, int], ...] = ()
    """(length, slot)"""
    drafts: tuple[tuple[int, int], ...] = ()
    """(parent, slot)"""


# In each, three sequences start from slot 4, and the last of them overwrites it.
STEPS = {
    "decode": [Seq(1, 4, 5), Seq(1, -1, 1), Seq(1, 2, 2), Seq(1, 4, 6), Seq(1, 3, 7), Seq(1, 4, 4)],
    "mixed": [
        Seq(2, 4, 5, drafts=((-1, 8), (-1, 9), (0, 10))),
        Seq(150, -1, 1, checkpoints=((1, 11), (80, 12))),
        Seq(1, 4, 6, drafts=((-1, 13),)),
        Seq(64, 2, 2, checkpoints=((0, -1), (63, 14))),
        Seq(1, 3, 3),
        Seq(5, 4, 4, checkpoints=((2, 15), (9, -1))),
    ],
}


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    op: Any
    step: str
    arena: tuple[int, str] | None = None
    """How many buffers the states share with KV, and their type."""
    backends: tuple[str, ...] = ("xla", "gpu")
    tainted: bool = False


def _cases():
    bf16, whole = {"dtype": "bfloat16"}, {"key_heads": 1, "heads": 2, "key_dim": 128}
    narrow, every = {"state_dtype": "bfloat16", **bf16}, ("xla", "gpu", "tpu")
    ops = [
        ("conv", Conv(1040, **narrow), (2, "bfloat16")),
        ("conv-inputs-first", Conv(12, 5, False, bias=False, activation=None), (1, "uint8")),
        ("delta", Delta(value_dim=128, **whole, **bf16), (2, "bfloat16")),
        ("delta-strong-decay", Delta(2, 2, 96, 24, True, normalize=False, scale=0.7, **bf16), None),
        ("kda", Delta(2, 2, 128, 64, True, per_channel=True, **bf16), (1, "float8_e4m3fn")),
        ("ssd", Ssd(value_dim=64, **whole, **narrow), None),
    ]
    for name, op, arena in ops:
        for step in STEPS:
            backends = every if name == "ssd" else every[:2]
            yield Case(f"{name}-{step}", op, step, arena, backends)
    yield Case("conv-two-taps", Conv(width=2), "mixed")
    yield Case("delta-alike-keys", Delta(1, 1, 64, 8, alike_keys=True, **bf16), "mixed")
    yield Case("delta-float32", Delta(value_dim=8, **whole), "mixed", backends=every)
    yield Case("kda-narrow", Delta(1, 2, 32, 16, per_channel=True, **narrow), "mixed")
    yield Case("ssd-strong-decay", Ssd(1, 16, 32, 8, True, skip=False, **bf16), "mixed")
    for name, op, _ in ops[::2]:
        yield Case(f"{name}-tainted", op, "mixed", tainted=True)
    if PLATFORM == "gpu":
        published = {
            "qwen": Delta(16, 48, 128, 128, **bf16),
            "kimi": Delta(32, 32, 128, 128, per_channel=True, **bf16),
            "nemotron": Ssd(8, 64, 128, 64, **bf16),
            "olmo": Delta(6, 6, 96, 192, **bf16),
            "falcon": Ssd(1, 8, 256, 128, **bf16),
        }
        for name, op in published.items():
            yield from (Case(f"{name}-{step}", op, step, backends=("gpu",)) for step in STEPS)


def make_batch(seqs, is_decode, tainted):
    def table(field, part, width):
        rows = [[pair[part] for pair in getattr(seq, field)] for seq in seqs] + [[], []]
        return np.array([row + [-1] * (width - len(row)) for row in rows], np.int32)

    def column(values, padding):
        return np.array([*values, padding, padding], np.int32)

    drafts, checkpoints = (0, 0) if is_decode else (3, 2)
    lens = column((seq.length + len(seq.drafts) for seq in seqs), 0)
    return StateBatch(
        np.pad(lens.cumsum(dtype=np.int32), (1, 0)),
        column((seq.source for seq in seqs), -1),
        column((seq.target for seq in seqs), -1),
        column((len(seq.drafts) for seq in seqs), 0),
        *(table("drafts", part, drafts) for part in (1, 0)),
        *(table("checkpoints", part, checkpoints) for part in (0, 1)),
        np.array([np.nan if tainted else 0], np.float32),
        is_decode,
    )


class Memory:
    """States among other data. It finds their bytes by `States`' description, not by its code."""

    def __init__(self, shape, dtype, arena, rng):
        self.shape, self.dtype = shape, jnp.dtype(dtype)
        size = math.prod(shape) * self.dtype.itemsize
        if arena is None:
            rows = np.arange(NUM_SLOTS)[:, None] + NUM_SLOTS
            self.places = rows * size + np.arange(size)
            buffers = np.full((1, 3 * NUM_SLOTS, *shape), np.nan, self.dtype)
            self.states = States(buffers, np.array([NUM_SLOTS], np.int32), shape, dtype)
            return
        (count, kind), row, layers, start = arena, 3072, 3, 2048
        kind = stored_dtype(kind, PLATFORM)
        width = round_up(start + size // count, row * layers) // (row * layers)
        num_pages = NUM_SLOTS * width + 1
        pages = rng.permutation(num_pages)[1:].reshape(NUM_SLOTS, width).astype(np.int32)
        part, offsets = np.divmod(np.arange(size), size // count)
        number, within = np.divmod(offsets + start, row)
        rows = (part * layers + number % layers) * num_pages + pages[:, number // layers]
        self.places = rows * row + within
        buffers = np.full((count, layers * num_pages, 4, row // 4), 255, np.uint8).view(kind)
        self.states = States(buffers, np.array([start], np.int32), shape, dtype, pages, num_pages)

    def put(self, slot, state):
        stored = np.ascontiguousarray(state, self.dtype)
        self.states.buffers.view(np.uint8).ravel()[self.places[slot]] = stored.view(
            np.uint8
        ).ravel()

    def get(self, buffers, slot):
        stored = np.asarray(buffers).view(np.uint8).ravel()[self.places[slot]]
        return stored.view(self.dtype).reshape(self.shape).astype(np.float64)


def reference(op, seqs, by_token, weights, before):
    """The outputs, and the new state of each slot that is written."""
    tokens, rows, after = zip(*by_token, strict=True), [], {}

    def advance(state):
        state, row = op.advance(state, *(x.astype(np.float64) for x in (*next(tokens), *weights)))
        rows.append(row)
        return state

    for seq in seqs:
        states = [before.get(seq.source, op.start())]
        for _ in range(seq.length):
            states.append(advance(states[-1]))
        after |= {slot: states[length] for length, slot in seq.checkpoints if slot >= 0}
        after[seq.target], states = states[-1], states[-1:]
        for parent, slot in seq.drafts:
            after[slot] = advance(states[parent + 1])
            states.append(after[slot])
    return np.array(rows), after


def assert_close(actual, expected, tolerance):
    """Each token's or state's error, beside its own size or the typical one."""
    errors, sizes = (
        np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in (actual - expected, expected)
    )
    np.testing.assert_array_less(errors, tolerance * np.maximum(sizes, sizes.mean()))


@pytest.mark.parametrize(("runner", "case"), params(list(_cases())))
def test_outputs_and_states(runner, case):
    op, seqs, rng = case.op, STEPS[case.step], np.random.default_rng(0)
    batch = make_batch(seqs, case.step == "decode", case.tainted)
    tables, weights = jax.tree.map(lambda x: x.astype(jnp.dtype(op.dtype)), op.draw(rng))
    ids = rng.integers(0, VOCAB, batch.query_start_loc[-1])
    by_token = [np.concatenate([table[ids], np.full_like(table[:2], np.nan)]) for table in tables]
    turn = (lambda x: x) if getattr(op, "channels_first", True) else np.transpose
    memory = Memory(turn(op.start()).shape, op.state_dtype, case.arena, rng)
    for slot in (2, 3, 4):
        memory.put(slot, rng.normal(size=memory.shape))
    before = {slot: turn(memory.get(memory.states.buffers, slot)) for slot in (2, 3, 4)}
    rows, after = reference(op, seqs, by_token, weights, before)
    tolerance = 1e-5 if op.dtype == op.state_dtype == "float32" else 1.5e-2
    if getattr(op, "alike_keys", False):
        tolerance *= 3  # Updates that reflect the state do not damp the rounding of earlier ones.

    def verify(result):
        out, buffers = np.asarray(result[0], np.float64), np.stack(result[1].buffers)
        assert result[0].dtype == op.dtype
        assert not out[len(rows) :].any()
        if case.tainted:
            assert np.isnan(out[: len(rows)]).all()
            return
        assert_close(out[: len(rows)], rows, tolerance)
        states = np.array([turn(memory.get(buffers, slot)) for slot in after])
        assert_close(states, np.array(list(after.values())), tolerance)
        # A part's last piece is its own to the end.
        changed = buffers.view(np.uint8).ravel() != memory.states.buffers.view(np.uint8).ravel()
        unit = memory.states.piece_bytes if case.arena else 1
        assert np.isin(np.flatnonzero(changed) // unit, memory.places[list(after)] // unit).all()

    states = memory.states.with_buffers(list(memory.states.buffers))
    run = functools.partial(op.run, interpret=False)
    runner.check(verify, run, [*by_token, *weights], states, batch)
