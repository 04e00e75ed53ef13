"""Caches that were planned for a TPU, run on whatever this machine has."""

import runpy
from pathlib import Path

import jax.numpy as jnp
import pytest

import kvjax
from kvjax import MHA, MLA, LayerSpec, RecurrentState, Retention, StateTensor
from kvjax.testing import tiny_step
from tests.pallas.harness import PLATFORM, no_tpu_races
from tests.support.pool_model import Model, small_plan

STATE = RecurrentState((StateTensor((4, 3), "bf16"),), StateTensor((2, 8, 128), "float32"))
FORMATS = {
    "float16": ([LayerSpec(MHA(2, 16, 8, 4), state=STATE)], "float16"),
    "fp4": ([LayerSpec(MHA(2, 32, 16))], "fp4"),
    "nsa": ([LayerSpec(MLA(16, 4, 8))], "fp8_e4m3"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_flattened_formats_survive_forks_and_moves(name):
    layers, kv_dtype = FORMATS[name]
    plan = small_plan(layers, num_draft_tokens=3, kv_dtype=kv_dtype, platform="tpu-v6e")
    assert any(buffer.content_shape for pool in plan.pools for buffer in pool.buffers)
    model = Model(plan)
    seqs = [model.manager.admit(range(9))]

    def run(counts):
        trees = {"drafts": [[1, 2, 3]] * len(seqs), "draft_parents": [[-1, -1, 1]] * len(seqs)}
        model.run(seqs, counts, accepted=[[1, 2]] * len(seqs), **trees)

    run([9])
    seqs += model.manager.fork(seqs[0], 1)
    for token in range(2):
        model.manager.append(seqs, [token, 10 + token])
        run([1, 1])


@pytest.mark.skipif(PLATFORM == "gpu", reason="the interpreter is slow, and CPU runs cover it")
@no_tpu_races()
def test_a_whole_cache_runs_on_the_tpu_kernels():
    layers = [LayerSpec(MHA(2, 16, 16), Retention("window", 6))] * 2
    plan = small_plan(layers, kv_dtype="fp8_e4m3", platform="tpu-v6e")
    scales = [[0.25, 2.0], [4.0, 0.5]]
    model = Model(plan, scales=scales, backend="tpu", interpret=PLATFORM != "tpu")
    seqs = [model.manager.admit(range(7)), model.manager.admit(range(20, 24))]
    model.run(seqs)
    for token in range(2):
        model.decode(seqs, [token, token + 1])


def test_jaxs_kernel_reads_the_pool_as_kvjax_does():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/jax_ragged_attention.py"))
    assert float(jnp.abs(example["ours"]).max()) > 1
    assert example["difference"] < 0.04


@pytest.mark.parametrize(
    ("layer", "options", "reason"),
    [
        (LayerSpec(MHA(2, 128, 128)), {"platform": "cpu"}, "not for a TPU"),
        (LayerSpec(MHA(2, 64, 64)), {}, "size 128"),
        (LayerSpec(MHA(3, 128, 128)), {}, "3 KV heads"),
        (LayerSpec(MHA(1, 128, 128)), {"kv_dtype": "fp8"}, "1 KV heads"),
        (LayerSpec(MLA(96, 32)), {}, "by head"),
        (LayerSpec(MHA(2, 128, 128), Retention("chunked", 16)), {}, "chunked"),
    ],
)
def test_layers_that_jaxs_kernel_would_misread_are_refused(layer, options, reason):
    spec = kvjax.ModelSpec((layer,), 64)
    tiny = tiny_step([3], spec, **{"platform": "tpu-v6e", "kv_dtype": "bf16", **options})
    with pytest.raises(kvjax.UnsupportedError, match=reason):
        kvjax.ragged_paged_attention_inputs(tiny.cache, 0, tiny.batch)
