"""Every back end's two table ops against NumPy."""

import functools

import numpy as np
import pytest

from kvjax.pallas import get_last_loc, write_cache_indices
from tests.pallas import gpu_cases
from tests.pallas.cases import TableCase as Case
from tests.pallas.harness import assert_same_bits, params

RUNS = ((0, 5), (127, 2), (3, 0), (100, 156), (255, 1), (0, 0))

CASES = [
    Case("extend", runs=RUNS),
    Case("prefix-list", runs=RUNS, prefixes="list"),
    Case("prefix-array", runs=((0, 1), (130, 3), (9, 0)), prefixes="array"),
    Case("decode", shape=(40, 128), runs=tuple((3 * i, 1) for i in range(37))),
    Case("idle", runs=((0, 0), (7, 0))),
    Case("odd-table", shape=(5, 141), runs=((0, 141), (139, 2), (1, 1), (141, 0), (20, 9))),
    Case("long-rows", shape=(8, 4096), runs=((1000, 2500), (4095, 1), (1, 1023))),
    Case("table-beyond-smem", shape=(8, 1 << 16), runs=((65000, 536), (0, 3))),
]


def make_problem(case):
    rng = np.random.default_rng(0)
    table = rng.integers(1 << 30, size=case.shape, dtype=np.int32)
    starts, counts = np.array(case.runs, np.int32).T
    rows = rng.permutation(len(table))[: len(starts)].astype(np.int32)
    rows[counts == 0] = rows[0]  # Padding may repeat a real row.
    return rng, table, rows, starts, counts


@pytest.mark.parametrize(("runner", "case"), params(CASES, gpu_cases.CACHE_INDICES))
def test_write_cache_indices(runner, case):
    rng, table, rows, starts, counts = make_problem(case)
    values = rng.integers(1 << 30, size=counts.sum() + 11, dtype=np.int32)
    padded = rng.integers(1 << 30, size=(len(rows), starts.max() + 1), dtype=np.int32)
    as_list = [prefix[:start] for prefix, start in zip(padded, starts, strict=True)]
    prefixes = {"list": as_list, "array": padded, None: None}[case.prefixes]

    expected = table.copy()
    for index, new in enumerate(np.split(values, counts.cumsum())[:-1]):
        expected[rows[index], starts[index] : starts[index] + len(new)] = new
        if case.prefixes and len(new):
            expected[rows[index], : starts[index]] = as_list[index]

    verify = functools.partial(assert_same_bits, expected=expected)
    args = (values, rows, starts, starts + counts, counts, prefixes, table)
    runner.check(verify, write_cache_indices, *args)


@pytest.mark.parametrize(
    ("runner", "case"), params([case for case in CASES if not case.prefixes], gpu_cases.LAST_LOC)
)
def test_get_last_loc(runner, case):
    _, table, rows, lens, _ = make_problem(case)
    expected = np.where(lens > 0, table[rows, lens - 1], -1)
    verify = functools.partial(assert_same_bits, expected=expected)
    runner.check(verify, get_last_loc, table, rows, lens)
