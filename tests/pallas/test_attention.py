"""Every back end against dense float64 attention, with NaN in all that must not be read."""

import pytest

from kvjax.pallas import paged_attention
from tests.pallas import gpu_cases
from tests.pallas.cases import AttentionCase as Case
from tests.pallas.cases import AttentionProblem
from tests.pallas.harness import params

DECODE = ((1, 1), (1, 16), (1, 17), (1, 300), (1, 128))
MIXED = ((1, 40), (70, 70), (0, 0), (1, 1), (9, 290), (2, 33))
SHORT = ((1, 40), (21, 21), (5, 70))
LONG = ((150, 700), (1, 650))
XLA = ("xla",)
FP8 = {"kv_dtype": "fp8_e4m3", "k_scale": 0.02, "v_scale": 0.05}
MLA = {"latent": True, "head_dim": 576, "v_head_dim": 512, "q_heads": 16}

CASES = [
    Case("decode", seqs=DECODE, as_bits=True),
    Case("mixed", seqs=MIXED),
    Case("long", seqs=LONG, page_size=64, kv_heads=1, q_heads=2),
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
    Case("shared-prefix", seqs=((1, 129), (1, 150), (1, 200)), shared_len=128),
    Case("tree", seqs=((6, 130), (1, 3), (4, 4), (20, 40)), tree=6, backends=XLA),
    Case("tree-window", seqs=((8, 50), (7, 9)), tree=8, window=3, backends=XLA),
    Case("tree-chunk", seqs=((8, 51), (7, 20)), tree=8, chunk=16, backends=XLA),
    Case("table-beyond-smem", seqs=((1, 2100), (3, 4130)), window=100, columns=1 << 16),
]


@pytest.mark.parametrize(("runner", "case"), params(CASES, gpu_cases.ATTENTION))
def test_attention_equals_dense(runner, case):
    problem = AttentionProblem(case, runner.backend)

    def attend(q, pages, batch, arrays, **choice):
        return paged_attention(q, pages, batch, **arrays, **problem.static, **choice)

    runner.check(problem.verify, attend, problem.q, problem.pages, problem.batch, problem.arrays)
