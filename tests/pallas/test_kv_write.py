"""Every back end's KV write against NumPy, bit for bit over the whole pool."""

import numpy as np
import pytest

from kvjax.pallas import write_kv
from tests.pallas import gpu_cases
from tests.pallas.cases import WriteCase as Case
from tests.pallas.harness import assert_same_bits, params, params_on
from tests.pallas.reference import DTYPES, quantize

XLA = ("xla",)
# Powers of two, so that dividing by a scale and multiplying by its reciprocal agree.
FP8 = {"kv_dtype": "fp8_e4m3", "k_scale": 0.25, "v_scale": 2.0}
MLA = {"latent": True, "head_dim": 576, "v_head_dim": 512}

CASES = [
    Case("bf16", as_bits=True),
    Case("one-token", num_tokens=1),
    Case("prefill", num_tokens=150, num_pages=12, in_runs=True, kv_heads=8),
    Case("float32", dtype="float32", head_dim=64, kv_heads=3, packed=True),
    Case("float16", dtype="float16", backends=XLA),
    Case("float32-into-bf16", dtype="float32", kv_dtype="bf16", head_dim=256, kv_heads=1),
    Case("narrower-values", head_dim=192, v_head_dim=128, packed=True),
    Case("page-1", page_size=1, num_pages=40, head_dim=24),
    Case("fp8", kv_heads=3, as_bits=True, packed=True, **FP8),
    Case("fp8-unscaled", kv_dtype="fp8_e4m3"),
    Case("fp8-e5m2", kv_dtype="fp8_e5m2", k_scale=2.0**-8, head_dim=64, kv_heads=1),
    Case("fp8-by-head", kv_dtype="fp8_e4m3", k_scale=(0.25, 4.0), v_scale=(2.0, 0.5)),
    Case("mla", **MLA),
    Case("mla-prefill", in_runs=True, num_tokens=37, packed=True, **MLA),
    Case("mla-fp8", kv_dtype="fp8_e4m3", k_scale=0.5, num_tokens=50, packed=True, **MLA),
    Case("mla-page-5", page_size=5, num_pages=8, packed=True, **MLA),
]


@pytest.mark.parametrize(
    ("runner", "case"), params(CASES, gpu_cases.WRITE) + params_on("A100", gpu_cases.WRITE[1:2])
)
def test_write_changes_its_slots_and_nothing_else(runner, case):
    rng = np.random.default_rng(0)
    num_slots, count = case.num_pages * case.page_size, case.num_tokens
    slots = np.arange(num_slots - count, num_slots) if case.in_runs else rng.permutation(num_slots)
    slots = slots[:count].astype(np.int32)
    k, v = (x.astype(DTYPES[case.dtype]) for x in case.random_kv(rng, count))
    k[0, 0, :2], v[0, 0, :2] = (1000, -1000), (-1000, 1000)  # Beyond e4m3's 448.
    padding = (np.arange(count) % 7 == 3) | (np.arange(count) > 0.9 * count)
    slots[padding], k[padding], v[padding] = -1, np.nan, np.nan

    stored = [quantize(x, case.stored_dtype) for x in case.random_kv(rng, num_slots)]
    before = case.pages(*(x.copy() for x in stored), runner.backend)
    for pool, new, scale in zip(stored, (k, v), (case.k_scale, case.v_scale), strict=True):
        pool[slots[~padding]] = quantize(new[~padding], case.stored_dtype, scale)
    after = case.pages(*stored, runner.backend)

    def verify(pages):
        for actual, expected in zip(pages.buffers, after.buffers, strict=True):
            assert_same_bits(actual, expected)

    def write(pages, slots, k, v, scales, **choice):
        return write_kv(pages, slots, k, v, **scales, **choice)

    runner.check(verify, write, before, slots, k, None if case.latent else v, case.scales)
