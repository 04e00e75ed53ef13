"""The recurrent ops' TPU kernel: in the interpreter against the reference, and lowered."""

import jax
import pytest

import kvjax
from tests.pallas.harness import PLATFORM, compiling_for, no_tpu_races
from tests.pools.test_recurrent import admit, decode
from tests.support.recurrences import Bench, Conv, Delta, Ssd

pytestmark = pytest.mark.skipif(PLATFORM == "gpu", reason="needs a CPU or a TPU")

TILES = {"key_dim": 128, "value_dim": 16}


@pytest.mark.parametrize(
    "op",
    [
        Delta(key_heads=6, heads=18, key_dim=128, value_dim=8, strong_decay=True),
        Delta(per_channel=True, dtype="bfloat16", state_dtype="bf16", **TILES),
        Ssd(**TILES),
    ],
    ids=["delta-in-blocks", "kda-bf16", "ssd"],
)
def test_prefill_forks_drafts_and_decode(op):
    bench = Bench(op, backend="tpu", interpret=PLATFORM == "cpu", max_step_tokens=16)
    manager, seqs = bench.manager, admit(bench, 6, 1)
    with no_tpu_races():
        bench.run(seqs, [6, 1])
        seqs += manager.fork(seqs[0])  # It overwrites the state that the first one starts from.
        trees = {"drafts": [[], [1, 2, 3], [4]], "parents": [[], [-1, 0, 0], [-1]]}
        decode(bench, seqs, **trees, accepted=[[], [0, 1], [0]])
        assert decode(bench, seqs).bucket.is_decode


@pytest.mark.parametrize(
    ("op", "backend"),
    [
        (Delta(key_heads=16, heads=48, key_dim=128, value_dim=128, dtype="bfloat16"), "tpu"),
        (Delta(32, 32, 128, 128, per_channel=True, state_dtype="bf16"), "tpu"),
        (Ssd(key_heads=8, heads=64, key_dim=128, value_dim=64, dtype="bfloat16"), "tpu"),
        (Delta(key_dim=96, value_dim=192), "xla"),
        (Conv(8192, dtype="bfloat16", state_dtype="bf16"), "xla"),
    ],
    ids=["qwen3.5", "kimi", "nemotron", "olmo", "conv"],
)
def test_published_shapes_lower_for_a_tpu(op, backend):
    bench = Bench(op, platform="tpu-v6e", max_running_requests=2, max_mamba_cache_size=8)
    for bucket in {bucket.kind: bucket for bucket in bench.plan.buckets}.values():
        if bucket.kind in ("decode", "tree"):
            args = bench.cache, kvjax.StepInputs.empty(bucket)
            with compiling_for("tpu"):
                step = jax.jit(bench.forward)
                used = kvjax.backends_used(step, *args)
                text = step.trace(*args).lower(lowering_platforms=("tpu",)).as_text()
            (name,) = used.keys() & {"causal_conv", "gated_delta", "ssd"}
            assert used[name] == (backend,)
            assert ("advance_states" in text) == (backend == "tpu")


@pytest.mark.parametrize(
    ("op", "message"),
    [(Delta(), "6 x 8, not whole tiles"), (Ssd(state_dtype="float16", **TILES), "float16")],
)
def test_what_the_kernel_cannot_run_is_refused_by_name(op, message):
    bench = Bench(op, backend="tpu", interpret=True, max_step_tokens=16)
    with pytest.raises(kvjax.UnsupportedError, match=message):
        bench.run(admit(bench, 1), [1])
