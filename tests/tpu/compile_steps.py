"""Whole steps through the real TPU compiler. `make test-tpu` runs this file; `make test` does not.

Every shape is compiled at both sizes, on one chip and on four, with the generations taking turns
so that each meets every shape. KVJAX_TPU_FULL=1 compiles each combination for all three.
"""

import functools
import itertools
import os

import jax.numpy as jnp
import pytest
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

import kvjax
from kvjax import MHA, MLA, LayerSpec, ModelSpec, RecurrentState, Retention, StateTensor
from tests.pallas import test_attention, test_kv_write, test_tables
from tests.tpu.offline import Step, compile_op

GENERATIONS = ("tpu-v5e", "tpu-v6e", "tpu-v7x")
DECODE, PREFILL = 64, 8192
SHAPES = [*itertools.product((1, 2, 3, 4, 8), (64, 128, 256)), (1, "mla")]
HEADS, LATENT = MHA(8, 128, 128), MLA(512, 64)


def make_plan(layers, platform="tpu-v6e", **options):
    options = {"max_running_requests": 256, "max_step_tokens": PREFILL, **options}
    return kvjax.plan(ModelSpec(tuple(layers), 1 << 17), "8GiB", platform=platform, **options)


def find_bucket(plan, num_tokens, kind=None):
    kind = kind or ("decode" if num_tokens == DECODE else "extend")
    return next(b for b in plan.buckets if b.kind == kind and b.num_tokens >= num_tokens)


def check_kernels(step):
    step.check()
    assert {"write_cache_indices", "write_kv", "paged_attention"} <= set(step.backends)
    assert set(step.backends.values()) == {("tpu",)}


def matrix():
    for number, (shape, kv_dtype) in enumerate(itertools.product(SHAPES, ("bf16", "fp8"))):
        for turn, size in enumerate(itertools.product((DECODE, PREFILL), (1, 4)), number):
            full = os.environ.get("KVJAX_TPU_FULL") == "1"
            for platform in GENERATIONS if full else [GENERATIONS[turn % 3]]:
                yield (*shape, kv_dtype, *size, platform)


@pytest.mark.parametrize(
    ("heads", "dim", "kv_dtype", "tokens", "chips", "platform"), list(matrix())
)
def test_shape(heads, dim, kv_dtype, tokens, chips, platform):
    shape = LATENT if dim == "mla" else MHA(heads * chips, dim, dim)
    plan = make_plan([LayerSpec(shape)] * 4, platform, kv_dtype=kv_dtype, tp=chips)
    check_kernels(Step(plan, find_bucket(plan, tokens), group=16 if dim == "mla" else 2))


@pytest.mark.parametrize("platform", ["tpu-v4", "tpu-v5p", *GENERATIONS])
def test_unrolled_layers_with_every_option(platform):
    retentions = Retention(), Retention("window", 1000), Retention("chunked", 3000)
    plan = make_plan([LayerSpec(MHA(2, 128, 128), each) for each in retentions], platform)
    options = {"group": 7, "scan": False, "soft_cap": 30.0, "sinks": True}
    check_kernels(Step(plan, find_bucket(plan, 16), **options))


@pytest.mark.parametrize(
    ("shape", "group", "options"),
    [
        (HEADS, 1, {"page_size": 1}),
        (HEADS, 4, {"page_size": 5}),
        (HEADS, 8, {"page_size": 256}),
        (HEADS, 4, {"kv_dtype": "float32"}),
        (HEADS, 4, {"kv_dtype": "fp8_e5m2"}),
        (MHA(2, 128, 128), 4, {"tp": 4}),
        (HEADS, 4, {"tp": 2, "dp": 2}),
        (MHA(32, 128, 128), 1, {}),
        (MHA(4, 192, 128), 16, {}),
        (LATENT, 128, {}),
    ],
    ids=str,
)
def test_other_shapes(shape, group, options):
    plan = make_plan([LayerSpec(shape)] * 2, "tpu-v7x", context_len=1 << 15, **options)
    check_kernels(Step(plan, find_bucket(plan, 256), group=group))


@pytest.mark.parametrize("shape", [HEADS, MHA(3, 64, 64), LATENT], ids=str)
def test_page_copies_slot_moves_and_tree_masks(shape):
    plan = make_plan([LayerSpec(shape)] * 2, num_draft_tokens=4)
    Step(plan, find_bucket(plan, 1024, "tree")).check()


STATE = RecurrentState((StateTensor((8192, 3), "bf16", 0),), StateTensor((32, 128, 128), "f32", 0))
FORMATS = {
    "float16": ([LayerSpec(HEADS)] * 2, "float16"),
    "fp4": ([LayerSpec(HEADS)] * 2, "fp4"),
    "fp4-mla": ([LayerSpec(LATENT)] * 2, "fp4"),
    "nsa": ([LayerSpec(MLA(512, 64, 128, 2048))] * 2, "fp8"),
    "labels": ([LayerSpec(MHA(8, 128, 128, 16))] * 2, "bf16"),
    "state": ([LayerSpec(MHA(4, 256, 256)), *[LayerSpec(state=STATE)] * 2], "bf16"),
}


@pytest.mark.parametrize(("tokens", "kind", "chips"), [(DECODE, "decode", 4), (PREFILL, "wide", 1)])
@pytest.mark.parametrize("name", FORMATS)
def test_formats_without_a_kernel_stay_in_place(name, tokens, kind, chips):
    layers, kv_dtype = FORMATS[name]
    plan = make_plan(layers, kv_dtype=kv_dtype, tp=chips, max_running_requests=64)
    Step(plan, find_bucket(plan, tokens, kind), scan=name != "state").check()


def gated_delta_net(cache, layer, batch, x):
    qkv = jnp.tile(x, 8192 // x.shape[1])
    qkv, cache = kvjax.causal_conv(qkv, jnp.ones((8192, 4)), cache, layer, batch, activation="silu")
    q, k, v = jnp.split(qkv.reshape(len(x), 16, 512), [128, 256], axis=-1)
    v = v.reshape(len(x), 32, 128)
    out, cache = kvjax.gated_delta(q, k, v, -abs(v[..., 0]), v[..., 1], cache, layer, batch)
    return cache, x + out.reshape(len(x), -1, x.shape[1]).sum(1)


@pytest.mark.parametrize(("tokens", "kind", "chips"), [(DECODE, "decode", 4), (1024, "tree", 1)])
def test_a_hybrid_step_on_the_recurrent_ops(tokens, kind, chips):
    plan = make_plan(FORMATS["state"][0], tp=chips, max_running_requests=64, num_draft_tokens=2)
    step = Step(plan, find_bucket(plan, tokens, kind), scan=False, recur=gated_delta_net)
    step.check()
    assert step.backends["gated_delta"] == ("tpu",)


@pytest.mark.parametrize(
    ("heads", "kv_dtype"),
    [*itertools.product((1, 2, 4, 8, 16), ["bf16"]), *itertools.product((2, 4, 8), ["fp8"])],
)
def test_jaxs_kernel_takes_the_pool_without_a_copy(heads, kv_dtype):
    def attend(q, cache, layer, batch):
        inputs = kvjax.ragged_paged_attention_inputs(cache, layer, batch)
        return ragged_paged_attention(
            q, *inputs, num_kv_pages_per_block=8, num_queries_per_block=16
        )

    plan = make_plan([LayerSpec(MHA(heads, 128, 128))] * 2, kv_dtype=kv_dtype, context_len=8192)
    step = Step(plan, find_bucket(plan, DECODE), attend=attend)
    step.check()
    assert "paged_attention" not in step.backends


class CompileOnly:
    """Stands in for the kernel suite's runner."""

    backend = "tpu"

    def check(self, verify, op, *args):
        assert "tpu_custom_call" in compile_op(functools.partial(op, backend="tpu"), *args)


@pytest.mark.parametrize(
    ("test", "case"),
    [
        pytest.param(test, case, id=f"{test.__name__}-{case.name}")
        for test, cases in (
            (test_attention.test_attention_equals_dense, test_attention.CASES),
            (test_kv_write.test_write_changes_its_slots_and_nothing_else, test_kv_write.CASES),
            (test_tables.test_write_cache_indices, test_tables.CASES),
            (test_tables.test_get_last_loc, test_tables.CASES[-4:]),
        )
        for case in cases
        if "tpu" in case.backends
    ],
)
def test_what_the_interpreter_ran_also_compiles(test, case):
    test(CompileOnly(), case)


def test_the_check_notices_a_copy():
    def attend(q, cache, layer, batch):
        pool = cache.pools[0].buffers[0]
        return q * pool.swapaxes(0, 4).reshape(-1)[batch.positions][:, None, None]

    plan = make_plan([LayerSpec(HEADS)] * 2, max_total_tokens=1 << 18)
    with pytest.raises(AssertionError):
        Step(plan, find_bucket(plan, DECODE), attend=attend).check()
