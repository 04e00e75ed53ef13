"""Selection on each back end, beside float64."""

import contextlib
import dataclasses
import itertools

import numpy as np
import pytest

from kvjax import MHA, IndexKeys
from kvjax.pallas.ragged import AttentionOptions
from kvjax.pallas.selection.best import best_keys
from kvjax.pools import decoded
from kvjax.pools.decoded import TopK
from tests.pallas.harness import PLATFORM, params, params_on
from tests.pools.test_decoded_kernels import DECODE, LARGE, NSA, Case, Problem, bound, on_card
from tests.support.gpu_simulator import simulated_gpu

SUMS = [
    Case("fp8", NSA, "fp8_e4m3", 20),
    Case("unordered", NSA, "fp8_e4m3", 16, ((1, 4500), (1, 3)), 64, top_k=TopK(600, ordered=False)),
    Case("bf16-window", IndexKeys(48, 8), "bf16", 4, window=70, top_k=TopK(9)),
    Case("many-heads", IndexKeys(80, 8, fp8=True), "bf16", 70, ((3, 130), (1, 70))),
    *on_card(
        Case("large", NSA, "fp8_e4m3", 64, LARGE, 64, top_k=TopK(2048)),
        Case("wide", IndexKeys(256, 8), "bf16", 8, LARGE, top_k=TopK(512, ordered=False)),
    ),
]
BY_HEAD = [
    Case("blocks", IndexKeys(64, 8), "bf16", 3, ((5, 170), (1, 9)), window=99, top_k=TopK(5, 8, 2)),
    Case("labels", MHA(2, 64, 64, 8), "bf16", 4, DECODE),
    Case("labels-scored-by-xla", MHA(2, 64, 64, 8), "float16", 4, ((2, 2100), (1, 9))),
]


@pytest.mark.parametrize(("runner", "case"), params(SUMS) + params_on("A100", SUMS[:1]))
def test_selection(runner, case):
    problem = Problem(case)
    pages, (keys,) = problem.fill(["index"])
    q = problem.draw(problem.num_tokens, case.heads, keys[0].shape[1], padding=2)
    weights = problem.rng.normal(size=q.shape[:2]).astype("f")
    # The first token's scores all tie, and half of the second's do.
    weights[0], weights[1, 1:], weights[1, 0] = 0, 0, -1

    def verify(chosen):
        assert (chosen[len(problem.tokens) :] == -1).all()
        for token, (seq, position) in enumerate(problem.tokens):
            scores = weights[token] @ np.maximum(q[token].astype(np.float64) @ keys[seq].T, 0)
            visible = problem.visible(position)
            best = visible[np.argsort(-scores[visible], kind="stable")[: case.top_k.count]]
            own, rest = np.split(chosen[token, 0], [len(best)])
            assert (rest == -1).all()
            assert len(np.intersect1d(own, visible)) == len(own)
            found = scores[own] if case.top_k.ordered else np.sort(scores[own])[::-1]
            np.testing.assert_allclose(found, scores[best], atol=1e-5 * np.abs(scores).max())
            assert token > 1 or set(own[scores[own] == 0]) == set(best[scores[best] == 0])

    arguments = (
        q,
        pages,
        problem.batch,
        weights,
        case.top_k,
        AttentionOptions(1.0, window=case.window),
    )
    runner.check(verify, bound(decoded.select_tokens), *arguments)


@pytest.mark.parametrize(("runner", "case"), params(BY_HEAD))
def test_each_head_selects_for_itself(runner, case):
    problem, (count, size, local) = Problem(case), dataclasses.astuple(case.top_k)[:3]
    pages, (keys,) = problem.fill(["label" if isinstance(case.format, MHA) else "index"])
    q = problem.draw(problem.num_tokens, case.heads, keys[0].shape[-1], padding=2)

    def verify(chosen):
        assert (chosen[len(problem.tokens) :] == -1).all()
        for (token, (seq, position)), head in itertools.product(
            enumerate(problem.tokens), range(case.heads)
        ):
            visible = problem.visible(position)
            own = keys[seq][visible].reshape(len(visible), -1, q.shape[2])
            own = own[:, head * own.shape[1] // case.heads]
            scores = np.full(position // size + 1, -np.inf)
            np.maximum.at(scores, visible // size, own @ q[token, head].astype(np.float64))
            scores[len(scores) - local :] = np.inf
            best = np.argsort(-scores, kind="stable")[: min(count, (scores > -np.inf).sum())]
            assert chosen[token, head].tolist() == [*best, *[-1] * (count - len(best))]

    arguments = q, pages, problem.batch, None, case.top_k, AttentionOptions(1.0, window=case.window)
    runner.check(verify, bound(decoded.select_tokens), *arguments)


@pytest.mark.parametrize(("runner", "case"), params(SUMS[:1]))
def test_sequences_may_share_a_row_of_the_table(runner, case):
    problem = Problem(dataclasses.replace(case, seqs=((20, 600), (20, 30))))
    batch = dataclasses.replace(problem.batch, rows=np.zeros(3, np.int32))
    pages, (keys,) = problem.fill(["index"])
    # With 39 tokens, a thread block has the last of one sequence and the first of the next.
    batch = dataclasses.replace(batch, query_start_loc=np.int32([0, 19, 39, 39]))
    q, weights = problem.draw(39, 1, 128), np.ones((39, 1), np.float32)

    def verify(chosen):
        scores = keys[0] @ q[18, 0].astype(np.float64)
        assert set(chosen[18, 0]) == set(np.argsort(-scores)[: case.top_k.count])

    arguments = q, pages, batch, weights, case.top_k, AttentionOptions(1.0)
    runner.check(verify, bound(decoded.select_tokens), *arguments)


@pytest.mark.skipif(PLATFORM == "tpu", reason="a GPU's kernel")
@pytest.mark.parametrize("ordered", [True, False])
def test_the_best_keys_are_exact_and_ties_go_to_the_first(ordered):
    rng, count, length = np.random.default_rng(0), 300, 33_001 if PLATFORM == "gpu" else 8201
    scores = rng.normal(size=(8, length)).astype("f")
    scores[1] = 1 + rng.integers(0, 200, length) * 2.0**-23  # Only the last digit differs.
    scores[2] = rng.choice([-0.0, 0.0, -1.0], length)
    scores[3] = rng.choice([np.inf, -np.inf, 1e-30, -3e38], length, p=[0.01, 0.97, 0.01, 0.01])
    scores[4] = -np.abs(scores[4])
    scores[0, ::20] = 8 + rng.integers(0, 256, len(scores[0, ::20])) * 2.0**-20  # The last bin.
    ranges = [(0, length), (3, length - 5), (9, length), (0, 5000), (4099, 8000)]
    firsts, ends = np.int32([*ranges, (5, 5 + count), (70, 77), (0, 0)]).T
    with contextlib.nullcontext() if PLATFORM == "gpu" else simulated_gpu():
        chosen = np.asarray(
            best_keys(scores, firsts, ends, count, ordered=ordered, interpret=False)
        )
    for own, row, first, end in zip(chosen, scores, firsts, ends, strict=True):
        best = first + np.argsort(-row[first:end], kind="stable")[:count]
        assert (own[len(best) :] == -1).all()
        arrange = list if ordered else sorted
        assert arrange(own[: len(best)]) == arrange(best)
