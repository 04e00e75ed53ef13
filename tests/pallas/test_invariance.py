"""With `batch_invariant`, a query's output has the same bits in every batch."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import pytest

from kvjax.pallas import KVPages, RaggedBatch, paged_attention
from kvjax.testing import dense_attention
from tests.pallas.harness import assert_same_bits, params

LENGTH, PAGE_SIZE = 700, 16
# Each sequence's (queries, keys). The last of each is the one that is compared.
BATCHES = [[(1, LENGTH)], [(1, 90), (1, 650), (1, LENGTH)], [(9, 400), (1, 30), (37, LENGTH)]]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    heads: int = 4
    dim: int = 64
    window: int | None = None
    backends: tuple[str, ...] = ("xla",)


def last_outputs(runner, case, invariant):
    """For each batch, the float32 log-sum-exp and the output of one and the same query."""
    rng, columns = np.random.default_rng(0), -(-LENGTH // PAGE_SIZE)
    k, v = rng.normal(size=(2, 3 * columns * PAGE_SIZE, 1, case.dim)).astype(jnp.bfloat16)
    queries = rng.normal(size=(50, case.heads, case.dim)).astype(jnp.bfloat16)
    expected = dense_attention(queries[-1:], k[:LENGTH], v[:LENGTH], window=case.window)[0]
    k[LENGTH : columns * PAGE_SIZE] = v[LENGTH : columns * PAGE_SIZE] = np.nan
    table, results = np.arange(3 * columns, dtype=np.int32).reshape(3, -1), []

    def keep(result):
        np.testing.assert_allclose(result[0][-1].astype("f"), expected, atol=0.01, equal_nan=False)
        results.append((result[1][-1], result[0][-1]))

    for seqs in BATCHES:
        (counts, lens), values = np.array(seqs, np.int32).T, v.copy()
        # What no query sees may have been freed.
        values[: max(LENGTH - counts[-1] + 1 - (case.window or LENGTH), 0)] = np.nan
        pages = KVPages.split(*(x.reshape(-1, PAGE_SIZE, 1, case.dim) for x in (k, values)))
        rows, starts = np.arange(len(seqs), dtype=np.int32)[::-1], np.cumsum([0, *counts])
        batch = RaggedBatch(table, rows, lens, starts.astype(np.int32), int(counts.max()))
        options = {"window": case.window, "return_lse": True, "batch_invariant": invariant}
        attend = functools.partial(paged_attention, **options)
        runner.check(keep, attend, queries[-starts[-1] :], pages, batch)
    return results


CASES = [Case("dense"), Case("window", heads=8, dim=128, window=300)]


@pytest.mark.parametrize(("runner", "case"), params(CASES, gpu_backends=("gpu", "sm80")))
def test_a_query_has_the_same_bits_alone_in_a_batch_and_in_a_chunk(runner, case):
    alone, *others = last_outputs(runner, case, invariant=True)
    for other in others:
        for actual, expected in zip(other, alone, strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize(("runner", "case"), params(CASES[1:], gpu_backends=("gpu",)))
def test_by_default_it_has_not(runner, case):
    outputs = last_outputs(runner, case, invariant=False)
    assert len({lse.tobytes() + out.tobytes() for lse, out in outputs}) > 1
