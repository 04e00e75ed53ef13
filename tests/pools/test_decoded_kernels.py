"""Coded rows and sparse attention on each back end, beside float64.

Every byte of a pool that no token has is 255, which is NaN in all formats.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvjax import MHA, MLA
from kvjax.pallas import RaggedBatch
from kvjax.pallas.ragged import AttentionOptions
from kvjax.planning.layout import pool_layout
from kvjax.pools import decoded, rows
from kvjax.pools.decoded import LayerPages, TopK
from tests.pallas.harness import PLATFORM, assert_same_bits, params
from tests.support.pool_formats import FP4_VALUES

NSA = MLA(512, 64, index_head_dim=128, index_topk=64, packed_rows=True, fp8_index=True)
V4 = MLA(448, 64, packed_rows=True, rope_in_value=True)
DECODE, MIXED = ((1, 300), (1, 1), (1, 77)), ((40, 170), (1, 90), (3, 3))
LARGE = ((1, 20_000), (150, 5000), (70, 70))
BOTH_KERNELS = ("xla", "gpu", "sm80")


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    format: object
    kv_dtype: str
    heads: int
    seqs: tuple[tuple[int, int], ...] = MIXED
    """(queries, keys)"""
    page_size: int = 16
    lists: int = 0
    window: int | None = None
    sinks: bool = False
    top_k: TopK = TopK(50)  # noqa: RUF009
    backends: tuple[str, ...] = ("xla", "gpu")


class Problem:
    """The second of two layers, on shuffled pages, with two tokens and a sequence of padding."""

    def __init__(self, case):
        self.case, self.rng, size = case, np.random.default_rng(0), case.page_size
        queries, self.lens = np.array([*case.seqs, (0, 0)], np.int32).T
        table = np.arange(len(queries) * -(-max(self.lens) // size), dtype=np.int32)
        table = self.rng.permutation(table).reshape(len(queries), -1)
        sizes = {"num_layers": 2, "num_pages": table.size, "page_size": size}
        self.layout = pool_layout(case.format, kv_dtype=case.kv_dtype, platform="gpu", **sizes)
        self.slots = [
            (table[row, np.arange(n) // size] + table.size) * size + np.arange(n) % size
            for row, n in enumerate(self.lens)
        ]
        starts, order = np.cumsum([0, *queries], dtype=np.int32), np.arange(len(queries), dtype="i")
        self.batch = RaggedBatch(table, order, self.lens, starts, int(queries.max()))
        self.tokens = [(s, n - q + i) for s, (q, n) in enumerate(case.seqs) for i in range(q)]
        self.num_tokens = len(self.tokens) + 2

    def empty(self):
        shapes = [(self.layout.shape(each), each) for each in self.layout.buffers]
        return tuple(
            np.full((shape[0], each.page_bytes), 255, np.uint8).view(each.dtype).reshape(shape)
            for shape, each in shapes
        )

    def pages(self, buffers):
        return LayerPages(buffers, np.int32(self.layout.num_pages), self.layout)

    def draw(self, *shape, padding=0):
        """Rows of very different sizes, so that a wrong scale shows."""
        values = self.rng.normal(size=shape) * 2.0 ** self.rng.integers(-3, 2, (*shape[:-1], 1))
        values *= 2.0 ** (np.arange(shape[-1]) // 16 % 3 - 1)
        values[len(values) - padding :] = np.nan
        return values.astype(jnp.bfloat16)

    def fill(self, names):
        """The pages, and for each field what each sequence's tokens read back as."""
        slots, buffers, stored = np.concatenate(self.slots), self.empty(), []
        for name in names:
            values = self.draw(len(slots), *self.layout.fields[name].shape)
            buffers, back = _write_and_read(self.layout, buffers, name, slots, values)
            stored.append(np.split(np.asarray(back, np.float64), self.lens.cumsum()))
        return self.pages(buffers), stored

    def visible(self, position):
        return np.arange(max(position + 1 - (self.case.window or position + 1), 0), position + 1)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _write_and_read(layout, buffers, name, slots, values):
    buffers = rows.write_field(layout, buffers, name, slots, values, None)
    return buffers, rows.read_field(layout, buffers, name, slots)


def on_card(*cases):
    return [dataclasses.replace(case, backends=("gpu",)) for case in cases if PLATFORM == "gpu"]


def bound(op):
    return functools.partial(op, interpret=False)


ATTENTION = [
    Case("fp4-decode", MHA(4, 128, 128), "fp4", 8, DECODE),
    Case("fp4-drafts", MHA(2, 192, 64), "fp4", 6, ((5, 200), (2, 65)), window=90, backends=()),
    Case("fp4-one-head", MHA(1, 64, 128), "fp4", 7, DECODE, 3, sinks=True, backends=()),
    Case("fp4-window", MHA(1, 128, 64), "fp4", 4, window=70, sinks=True, backends=BOTH_KERNELS),
    Case("fp4-latent", MLA(512, 64), "fp4", 4, DECODE),
    Case("nsa", NSA, "fp8_e4m3", 2),
    Case("v4-single-rows", V4, "fp8_e4m3", 4, DECODE, page_size=1),
    Case("chosen-nsa", NSA, "fp8_e4m3", 128, DECODE, lists=1, backends=("xla", "gpu", "sm80")),
    Case("chosen-v4", V4, "fp8_e4m3", 64, DECODE, page_size=32, lists=1, sinks=True),
    Case("chosen-latent", MLA(512, 64), "bf16", 16, DECODE, lists=1),
    Case("chosen-for-all-heads", MHA(2, 64, 64), "bf16", 4, lists=1, window=60),
    Case("chosen-by-kv-head", MHA(2, 128, 128), "fp4", 4, DECODE, lists=2),
    Case("chosen-by-query-head", MHA(2, 64, 64), "bf16", 4, DECODE, lists=4),
    *on_card(
        Case("fp4-large", MHA(8, 128, 128), "fp4", 32, LARGE),
        Case("fp4-chains", MHA(4, 128, 128), "fp4", 28, ((4, 3000), (3, 70), (1, 500))),
        Case("fp4-wide", MHA(2, 256, 256), "fp4", 4, ((1, 9000),) * 9),
        Case("fp4-narrow", MHA(8, 64, 64), "fp4", 64, ((1, 900),) * 20),
        Case("chosen-large", NSA, "fp8_e4m3", 128, LARGE, 64, lists=1, top_k=TopK(2048)),
    ),
]


@pytest.mark.parametrize(("runner", "case"), params(ATTENTION))
def test_attention(runner, case):
    problem = Problem(case)
    heads, rng, count = problem.layout.heads, problem.rng, case.top_k.count
    pages, stored = problem.fill(heads.field_names)
    q = problem.draw(problem.num_tokens, case.heads, heads.key_dim, padding=2)
    sinks = rng.normal(size=case.heads).astype("f") if case.sinks else None
    options = AttentionOptions(heads.key_dim**-0.5, window=case.window, sinks=sinks)
    # Lists have gaps, and keys that the token may not see.
    lists = np.full((len(q), max(case.lists, 1), count), -1, np.int32)
    expected = np.zeros((len(q), case.heads, heads.value_dim))
    for token, (seq, position) in enumerate(problem.tokens):
        for own in lists[token]:
            own[:] = np.maximum(rng.permutation(max(position + 9, count))[:count] - 4, -1)
        shares = np.split(np.arange(case.heads), max(case.lists, heads.num_heads))
        for share in shares:
            keys, head = problem.visible(position), share[0] * heads.num_heads // case.heads
            if case.lists:
                keys = np.intersect1d(keys, lists[token, share[0] * case.lists // case.heads])
            k, v = stored[0][seq][keys, head], stored[-1][seq][keys, head, : heads.value_dim]
            weights = np.exp(q[token, share].astype(np.float64) @ k.T * options.scale)
            total = weights.sum(axis=1) + (np.exp(sinks[share]) if case.sinks else 0)
            expected[token, share] = weights @ v / np.maximum(total, 1e-300)[:, None]

    def verify(out):
        errors, sizes = (np.linalg.norm(x, axis=(1, 2)) for x in (out - expected, expected))
        assert np.all(errors <= 0.015 * sizes), errors / sizes

    if case.lists:
        arguments = q, pages, problem.batch, lists, options
        runner.check(verify, bound(decoded.selected_attention), *arguments)
    else:
        runner.check(verify, bound(decoded.coded_attention), q, pages, problem.batch, options)


@pytest.mark.parametrize(("runner", "case"), params([Case("", MHA(4, 128, 128), "fp4", 4, ())]))
def test_fp4_values_are_read_exactly_at_every_scale_below_2_to_the_64(runner, case):
    """A single key has weight 1, so the output is its value."""
    problem = Problem(dataclasses.replace(case, seqs=((1, 1),) * 4))
    layout, slots, buffers = problem.layout, np.concatenate(problem.slots), problem.empty()
    v = problem.rng.choice([*FP4_VALUES, *-FP4_VALUES], (128, 16))
    v[:, 5] = 6
    v = (v * 2.0 ** np.resize(np.arange(-33, 64), (128, 1))).reshape(4, 4, 128).astype(jnp.bfloat16)
    for name in layout.heads.field_names:
        buffers, _ = _write_and_read(layout, buffers, name, slots, v)

    def verify(out):
        np.testing.assert_array_equal(np.float32(out[:4]), np.float32(v))

    q = np.zeros((problem.num_tokens, 4, 128), jnp.bfloat16)
    arguments = q, problem.pages(buffers), problem.batch, AttentionOptions(1.0)
    runner.check(verify, bound(decoded.coded_attention), *arguments)


WRITES = [
    Case("fp4", MHA(2, 128, 48), "fp4", 0),
    Case("fp4-latent", MLA(512, 64), "fp4", 0),
    Case("nsa", NSA, "fp8_e4m3", 0),
]


def add_hard_blocks(rows, rng):
    """Each fp4 value and midpoint and their float32 neighbours, at all scales, and non-numbers."""
    blocks = rows.reshape(-1, 16)[: rows.size // 32]
    steps = np.float32(rng.integers(-24, 25, blocks.shape) / 4)
    steps[:, 0] = 6
    steps *= 1 + rng.integers(-1, 2, blocks.shape, np.int8) * np.float32(2.0**-23)
    blocks[:] = np.ldexp(steps, rng.integers(-45, 126, (len(blocks), 1)))
    blocks[0], blocks[1], blocks[2:5, 3] = 0, -0.0, (np.inf, -np.inf, np.nan)


@pytest.mark.parametrize(("runner", "case"), params(WRITES))
def test_a_write_stores_the_bytes_of_its_format(runner, case):
    problem = Problem(case)
    layout, slots = problem.layout, np.int32([*problem.slots[1], -1, -1])
    expected, kv = problem.empty(), []
    for name in layout.heads.field_names:
        kv.append(problem.draw(len(slots), *layout.fields[name].shape, padding=2))
        if case.kv_dtype == "fp4":
            kv[-1] = kv[-1].astype(np.float32 if name == "v" else jnp.bfloat16)
            add_hard_blocks(kv[-1], problem.rng)
        expected = _write_and_read(layout, expected, name, slots, kv[-1])[0]

    def verify(buffers):
        for actual, wanted in zip(buffers, jax.device_get(expected), strict=True):
            assert_same_bits(actual, wanted)

    runner.check(
        verify, bound(decoded.write_coded), problem.pages(problem.empty()), slots, kv, None
    )
