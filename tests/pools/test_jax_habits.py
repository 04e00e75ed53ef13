"""A step under strict promotion and `jax.export`, and the options that `attend` passes on."""

import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvjax
from kvjax import MHA, MLA, LayerSpec, RecurrentState, Retention, StateTensor
from kvjax.pallas import KVPages, RaggedBatch, paged_attention
from tests.pallas.harness import strict_promotion
from tests.pallas.reference import dense_attention
from tests.support.pool_formats import through
from tests.support.pool_model import Model, forward, small_plan

STATE = RecurrentState((StateTensor((4, 3), "bf16"),), StateTensor((2, 8), "float32"))
WINDOW = LayerSpec(MHA(2, 16, 16, 4), Retention("window", 6))
FORMATS = {
    "fp8_e4m3": [WINDOW, LayerSpec(MLA(16, 4, 8)), LayerSpec(MLA(16, 16), state=STATE)],
    "fp4": [LayerSpec(MHA(2, 16, 16))],
    "bf16": [LayerSpec(MHA(2, 16, 16), Retention("chunked", 8), cross_attention=MHA(2, 16, 16))],
}
needs_two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")


@pytest.mark.parametrize("platform", ["cpu", "tpu-v6e"])
@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_every_kind_of_step_traces_under_strict_promotion(kv_dtype, platform):
    options = {"kv_dtype": kv_dtype, "platform": platform, "num_draft_tokens": 3}
    plan = small_plan(FORMATS[kv_dtype], max_encoder_len=8 * (kv_dtype == "bf16"), **options)
    model = Model(plan)

    def step(cache, inputs, data):
        for x in data.values():
            if "added" in x:  # The model's own sums must not promote either.
                for name in ("added", "drafts"):
                    x[name] = x[name]._replace(conv=(x[name].conv[0].astype(jnp.bfloat16),))
        return forward(cache, inputs, data, {"soft_cap": 5.0}, "bfloat16")

    for bucket in {bucket.kind: bucket for bucket in plan.buckets}.values():
        inputs, data = model.empty(bucket)
        with strict_promotion():
            cache, *_ = jax.eval_shape(step, model.cache, inputs, data)
        assert jax.tree.structure(cache) == jax.tree.structure(model.cache)


@pytest.mark.parametrize(
    ("kv_dtype", "tp"), [("fp8_e4m3", 1), pytest.param("fp4", 2, marks=needs_two_devices)]
)
def test_an_exported_step_gives_the_same_results_after_storing_and_loading(kv_dtype, tp):
    mesh = {"mesh": jax.sharding.Mesh(jax.devices()[:2], ("tp",))} if tp > 1 else {}
    plan = small_plan(FORMATS[kv_dtype], kv_dtype=kv_dtype, tp=tp)
    cache, manager = kvjax.KVCache.create(plan, backend="xla", **mesh), kvjax.CacheManager(plan)
    inputs = manager.prepare([manager.admit(range(5))], 5).inputs
    x = np.random.default_rng(0).normal(size=(inputs.bucket.num_tokens, 2, 16)).astype("f")

    @jax.jit
    def step(cache, inputs):
        cache, batch = cache.begin(inputs)
        cache = cache.write(0, batch, x, x, **({"label": x[..., :4]} if tp == 1 else {}))
        return cache, batch, kvjax.attend(x, cache, 0, batch)

    loaded = jax.export.deserialize(jax.export.export(step)(cache, inputs).serialize())
    results, expected = loaded.call(cache, inputs), step(cache, inputs)
    assert results[0].plan == plan
    assert np.abs(expected[2]).max() > 1
    jax.tree.map(np.testing.assert_array_equal, results, expected)


def test_pages_and_batches_can_be_the_arguments_of_an_export():
    pool = np.ones((2, 4, 1, 8), jnp.bfloat16)
    batch = RaggedBatch(*map(np.int32, ([[1]], [0], [3], [0, 1])), 1)
    args = pool[0, :1], KVPages.split(pool, pool), batch
    attend = jax.jit(functools.partial(paged_attention, backend="xla"))
    loaded = jax.export.deserialize(jax.export.export(attend)(*args).serialize())
    np.testing.assert_array_equal(np.float32(loaded.call(*args)), np.ones((1, 1, 8)))


@pytest.mark.parametrize(
    ("kv_dtype", "selects", "tp"),
    [
        ("fp4", False, 1),
        ("float32", True, 1),
        pytest.param("float32", False, 2, marks=needs_two_devices),
    ],
)
def test_alibi_a_traced_scale_and_the_log_sum_exp_hold_on_every_path(kv_dtype, selects, tp):
    mesh = {"mesh": jax.sharding.Mesh(jax.devices()[:2], ("tp",))} if tp > 1 else {}
    plan = small_plan([LayerSpec(MHA(2, 16, 16))], kv_dtype=kv_dtype, tp=tp)
    manager, rng = kvjax.CacheManager(plan), np.random.default_rng(0)
    inputs = manager.prepare([manager.admit(range(7))], 7).inputs
    q, k, v = (rng.normal(size=(inputs.bucket.num_tokens, n, 16)).astype("f") for n in (4, 2, 2))
    slopes, chosen = np.float32([1, 0.5, 0.25, 0.125]), [5, 0, 2]
    selected = np.tile(chosen, (len(q), 1)) if selects else None

    @jax.jit
    def step(cache, scale):
        cache, batch = cache.begin(inputs)
        options = {"scale": scale, "alibi_slopes": slopes, "selected": selected}
        return kvjax.attend(q, cache.write(0, batch, k, v), 0, batch, return_lse=True, **options)

    out, lse = jax.device_get(step(kvjax.KVCache.create(plan, **mesh), 0.4))
    distances = np.arange(7)[:, None] - np.arange(7)
    visible = (distances >= 0) & np.isin(np.arange(7), chosen if selects else range(7))
    stored = (through(x[:7], kv_dtype) for x in (k, v))
    bias = -slopes[:, None, None] * distances
    expected = dense_attention(q[:7], *stored, visible, scale=0.4, bias=bias, lse=True)
    np.testing.assert_allclose(out[:7], expected[0], atol=1e-5)
    np.testing.assert_allclose(lse[:7], expected[1], atol=1e-5)
    assert np.all(lse[7:] == -np.inf)


def test_unabsorbed_mla_prefill_equals_absorbed_attention():
    with jax.default_matmul_precision("highest"):
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples/mla_prefill.py"))
    assert float(jnp.abs(example["expected"]).max()) > 0.5
    assert example["difference"] < 1e-4
