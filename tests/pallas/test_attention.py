"""Every back end against dense float64 attention, with NaN in all that must not be read."""

import numpy as np
import pytest

from kvjax.pallas import KVPages, RaggedBatch, paged_attention
from tests.pallas import gpu_cases
from tests.pallas.cases import AttentionCase as Case
from tests.pallas.cases import AttentionProblem
from tests.pallas.harness import params, params_on
from tests.pallas.reference import DTYPES

DECODE = ((1, 1), (1, 16), (1, 17), (1, 300), (1, 128))
MIXED = ((1, 40), (70, 70), (0, 0), (1, 1), (9, 290), (2, 33))
SHORT = ((1, 40), (21, 21), (5, 70))
LONG = ((150, 700), (1, 650))
XLA = ("xla",)
FP8 = {"kv_dtype": "fp8_e4m3", "k_scale": 0.02, "v_scale": 0.05}
FP8_BY_HEAD = {"kv_dtype": "fp8_e4m3", "k_scale": (0.02, 0.5), "v_scale": (0.25, 0.01)}
MLA = {"latent": True, "head_dim": 576, "v_head_dim": 512, "q_heads": 16}

CASES = [
    Case("decode", seqs=DECODE, as_bits=True),
    Case("mixed", seqs=MIXED),
    Case("long", seqs=LONG, page_size=64, kv_heads=1, q_heads=2),
    Case("long-decode", seqs=((1, 11_000), (1, 30)), head_dim=16, page_size=64, backends=XLA),
    Case("no-padding", seqs=((16, 16), (16, 48)), pad_seqs=0, pad_tokens=0, max_query_len=16),
    Case("idle", seqs=((0, 0),), max_query_len=3),
    Case("float32", seqs=MIXED, dtype="float32", head_dim=64, kv_heads=3, q_heads=9),
    Case("float32-over-bf16", seqs=SHORT, dtype="float32", kv_dtype="bf16", packed=True),
    Case("float16", seqs=SHORT, dtype="float16", backends=XLA),
    Case("head-64", seqs=SHORT, head_dim=64, kv_heads=3, q_heads=6, packed=True),
    Case("head-256", seqs=SHORT, head_dim=256, kv_heads=1, q_heads=3),
    Case("narrower-values", seqs=SHORT, head_dim=192, v_head_dim=128, q_heads=2, packed=True),
    Case("eight-heads", seqs=DECODE[:3], kv_heads=8, q_heads=16),
    Case("page-1", seqs=((1, 9), (6, 14)), page_size=1, head_dim=32),
    Case("page-5", seqs=SHORT, page_size=5, head_dim=24, v_head_dim=40, dtype="float32"),
    Case("window-decode", seqs=DECODE, window=20),
    Case("window", seqs=LONG, page_size=32, window=100, kv_heads=1, q_heads=2),
    Case("window-1", seqs=SHORT, window=1, backends=XLA),
    Case("chunk", seqs=MIXED, chunk=48),
    Case(
        "cap-sinks-scale", seqs=SHORT, kv_heads=4, q_heads=8, soft_cap=3.0, sinks=True, scale=0.11
    ),
    Case("sinks-window-decode", seqs=DECODE, sinks=True, window=128, head_dim=64, q_heads=16),
    Case("cross", seqs=((1, 50), (20, 7), (3, 0), (4, 200)), causal=False),
    Case("fp8", seqs=SHORT, kv_heads=3, q_heads=6, as_bits=True, packed=True, **FP8),
    Case("fp8-decode", seqs=DECODE, **FP8),
    Case("fp8-e5m2", seqs=SHORT, kv_dtype="fp8_e5m2", k_scale=0.5, head_dim=64, kv_heads=1),
    Case("mla-decode", seqs=DECODE, scale=0.05, **MLA),
    Case("mla-fp8", seqs=SHORT, kv_dtype="fp8_e4m3", k_scale=0.02, packed=True, **MLA),
    Case("mla-page-1", seqs=SHORT, page_size=1, packed=True, backends=XLA, **MLA),
    Case("stopped-in-a-loop", seqs=((1, 40), (1, 0), (1, 9))),
    Case("shared-prefix", seqs=((1, 129), (1, 150), (1, 200)), shared_len=128),
    Case("tree", seqs=((6, 130), (1, 3), (4, 4), (20, 40)), tree=6, backends=XLA),
    Case("tree-window", seqs=((8, 50), (7, 9)), tree=8, window=3, backends=XLA),
    Case("tree-chunk", seqs=((8, 51), (7, 20)), tree=8, chunk=16, backends=XLA),
    Case("alibi-lse", seqs=MIXED, alibi=True, lse=True, soft_cap=8.0, sinks=True),
    Case("alibi-decode", seqs=((1, 300), (1, 280)), alibi=True, shared_len=272),
    Case("alibi-tree", seqs=((8, 50), (7, 9)), tree=8, alibi=True, backends=XLA),
    Case("lse-cross", seqs=((1, 50), (3, 0), (4, 200)), causal=False, lse=True),
    Case("spans", seqs=((150, 170), (1, 9), (9, 9)), spans=((2, 7), (20, 140)), window=64),
    Case("spans-tree", seqs=((20, 40),), spans=((2, 9),), tree=6, backends=XLA),
    Case("scales-by-head", seqs=SHORT, scale=0.07, traced_scale=True, **FP8_BY_HEAD),
    Case("table-beyond-smem", seqs=((1, 2100), (3, 4130)), window=100, columns=1 << 16),
]


@pytest.mark.parametrize(
    ("runner", "case"),
    [
        *params(CASES, gpu_cases.ATTENTION, ("gpu", "sm80")),
        *params_on("A100", gpu_cases.BY_CARD),
        *params_on("RTX5090", gpu_cases.BY_CARD),
    ],
)
def test_attention_equals_dense(runner, case):
    problem = AttentionProblem(case, runner.backend)

    def attend(q, pages, batch, arrays, **choice):
        return paged_attention(q, pages, batch, **arrays, **problem.static, **choice)

    runner.check(problem.verify, attend, problem.q, problem.pages, problem.batch, problem.arrays)


@pytest.mark.parametrize(("runner", "case"), params([Case("", seqs=SHORT)], (), ("gpu", "sm80")))
def test_a_nan_query_gives_nan_and_spoils_no_other(runner, case):
    problem = AttentionProblem(case, runner.backend)
    problem.q[[0, 5], :, 3] = problem.expected[[0, 5]] = np.nan

    def verify(out):
        np.testing.assert_allclose(np.float64(out), problem.expected, atol=0.02, rtol=0.02)

    def attend(q, pages, batch, arrays, **choice):
        return paged_attention(q, pages, batch, **arrays, **choice)

    runner.check(verify, attend, problem.q, problem.pages, problem.batch, problem.arrays)


@pytest.mark.parametrize("kind", ["fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize(
    ("runner", "case"), params([Case("", seqs=(), backends=XLA)], (), ("gpu", "sm80"))
)
def test_every_fp8_number_is_read_exactly(runner, case, kind):
    """A single key has weight 1, so the output is its value."""
    v = np.arange(256, dtype=np.uint8).view(DTYPES[kind]).reshape(1, 1, 1, 256)
    batch = RaggedBatch(*map(np.int32, ([[0]], [0], [1], [0, 1])), 1)

    def verify(out):
        np.testing.assert_array_equal(np.float32(out).ravel(), np.float32(v).ravel())

    q, pages = np.zeros((1, 1, 256), np.float16), KVPages.split(np.zeros_like(v), v)
    runner.check(verify, paged_attention, q, pages, batch)
