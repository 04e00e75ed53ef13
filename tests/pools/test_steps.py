"""A model's step as JAX sees it: in place, under scan and Flax, and refusing bad input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.manager.inputs import StepInputs
from kvjax.pallas import backends_used
from kvjax.planning import MHA, MLA, LayerSpec, ModelSpec, RecurrentState, Retention, StateTensor
from kvjax.pools import device
from kvjax.pools.attention import attend
from kvjax.pools.cache import KVCache
from kvjax.pools.selection import select_tokens
from kvjax.testing import assert_in_place, dense_attention, tiny_step
from tests.support.pool_model import jit_as_deployed

FULL, WINDOW = LayerSpec(MHA(2, 16, 16)), LayerSpec(MHA(2, 16, 16), Retention("window", 3))
STATE = RecurrentState((StateTensor((16, 4), "bf16"),), StateTensor((4, 4), "float32"))
HYBRID = ModelSpec(
    (FULL, WINDOW, FULL, WINDOW, LayerSpec(shares_kv_with=2), LayerSpec(state=STATE), LayerSpec()),
    64,
)
X = np.random.default_rng(0).normal(size=(16, 2, 16)).astype(np.float32)

WIDE = LayerSpec(MHA(2, 64, 64))
"""Heads that an accelerator's kernels take."""


def large_step(cache, inputs, x, scan):
    cache, batch = cache.begin(inputs)

    def layer(carry, index):
        cache, x = carry
        if isinstance(cache.plan.pools[0].format, MLA):
            cache = cache.write(index, batch, x[:, :1], index_key=x[:, 0])
            selected = select_tokens(x, cache, index, batch, weights=x[..., 0])
            return (
                cache,
                x.at[..., :32].add(attend(x, cache, index, batch, scale=0.1, selected=selected)),
            ), None
        cache = cache.write(index, batch, x, x)
        return (cache, x + attend(x, cache, index, batch)), None

    if scan:
        return jax.lax.scan(layer, (cache, x), jnp.arange(2))[0]
    for index in range(2):
        cache, x = layer((cache, x), index)[0]
        if "state" in cache.plan.routes[index]:
            state = cache.read_state(index, batch)
            new = jax.tree.map(lambda old, x=x: old + x.sum().astype(old.dtype), state)
            drafts = jax.tree.map(lambda y: y[:, None].repeat(batch.bucket.num_drafts, 1), new)
            cache, x = (
                cache.write_state(index, batch, new, drafts=drafts),
                x + state.temporal.sum().astype(x.dtype),
            )
    return cache, x


@pytest.mark.parametrize(
    ("layer", "kv_dtype", "kind", "scan"),
    [
        *((WIDE, "bf16", kind, True) for kind in ("decode", "extend", "wide", "tree")),
        (WIDE, "float32", "shared_decode", False),
        (WIDE, "fp8_e4m3", "extend", False),
        (WIDE, "fp4", "wide", True),
        (LayerSpec(MLA(32, 32, 64, 4)), "fp8_e4m3", "decode", False),
        (LayerSpec(WIDE.attention, state=STATE), "bf16", "wide", False),
    ],
)
def test_no_step_copies_a_pool(layer, kv_dtype, kind, scan):
    plan = device.plan(
        ModelSpec((layer,) * 2, 1 << 19),
        kv_dtype=kv_dtype,
        max_total_tokens=1 << 21,
        max_running_requests=256,
        max_step_tokens=8192,
        max_mamba_cache_size=1 << 20 if layer.state else None,
        num_draft_tokens=2,
        platform="gpu" if kind == "shared_decode" else None,
    )
    bucket = max((b for b in plan.buckets if b.kind == kind), key=lambda b: b.num_tokens)
    cache = jax.eval_shape(lambda: KVCache.create(plan))
    x = jax.ShapeDtypeStruct((bucket.num_tokens, 2, 64), jnp.bfloat16)
    step = jit_as_deployed(functools.partial(large_step, scan=scan))
    assert_in_place(step, cache, StepInputs.empty(bucket), x)


@pytest.fixture(scope="module")
def hybrid():
    return tiny_step([5, 3], HYBRID, num_draft_tokens=2)


def test_a_traced_layer_works_within_its_group_and_is_loud_outside_it(hybrid):
    @jax.jit
    def run(cache, batch):
        def layer(cache, index):
            x = X * (index + 1)
            cache = cache.write(index, batch, x, x, group="full")
            return cache, attend(X, cache, index, batch, group=0)

        cache, outs = jax.lax.scan(layer, cache, jnp.array([0, 1, 2, 4, 7, -1]))
        return outs, attend(X, cache, 0, batch, window=2)

    outs, narrowed = jax.device_get(run(hybrid.cache, hybrid.batch))
    for out, factor in zip(outs[[0, 2, 3]], (1, 3, 3), strict=True):
        np.testing.assert_allclose(
            out, dense_attention(X, *[X * factor] * 2, lens=[5, 3]), atol=1e-5
        )
    assert np.isnan(outs[[1, 4, 5], :8]).all()
    assert not outs[:, 8:].any()
    np.testing.assert_allclose(narrowed, dense_attention(X, X, X, lens=[5, 3], window=2), atol=1e-5)


def test_flax_can_donate_the_cache_and_the_old_one_is_refused():
    class Attention(nnx.Module):
        def __init__(self):
            self.gain = nnx.Param(jnp.float32(2))

        @nnx.jit(donate_argnames="cache")
        def __call__(self, cache, batch):
            cache = cache.write(1, batch, X, X * self.gain[...])
            return cache, attend(X, cache, 1, batch, causal=False)

    old, batch, inputs, *_ = tiny_step([5, 3])
    cache, out = Attention()(old, batch)
    expected = dense_attention(X, X, 2 * X, lens=[5, 3], causal=False)
    np.testing.assert_allclose(out, expected, atol=1e-5)
    cache.release()
    for gone in (old, cache):
        with pytest.raises(InvalidArgumentError, match="donated to a jitted call, or released"):
            gone.begin(inputs)
        with pytest.raises(InvalidArgumentError, match="donated to a jitted call, or released"):
            attend(X, gone, 0, batch)


def test_back_ends_by_name_run_or_raise():
    _, _, inputs, _, manager = tiny_step([5, 3], platform="tpu-v6e")

    def step(cache, backend=None):
        cache, batch = cache.begin(inputs)
        return attend(X, cache.write(0, batch, X, X), 0, batch, backend=backend)

    cache = KVCache.create(manager.plan, backend="tpu", interpret=True)
    used = backends_used(functools.partial(step, backend="xla"), cache)
    assert used.pop("paged_attention") == ("xla",)
    assert used == {"write_cache_indices": ("tpu",), "write_kv": ("tpu",)}
    if jax.default_backend() != "tpu":
        with pytest.raises(UnsupportedError, match="'tpu' back end cannot run"):
            jax.eval_shape(step, KVCache.create(manager.plan, backend="tpu"))


def traced(layer):
    return jnp.int32(layer) + 0


BAD_CALLS = {
    r"k must have shape \[16, 2, 16\]": lambda c, b: c.write(0, b, X[:8], X[:8]),
    r"v must have shape \[16, 2, 16\]": lambda c, b: c.write(0, b, X, X[:, :1]),
    "k must hold floating": lambda c, b: c.write(0, b, X.astype(np.int32), X),
    "stores k, v: pass v": lambda c, b: c.write(0, b, X),
    "leave out label": lambda c, b: c.write(0, b, X, X, label=X),
    "Layer 7 is outside layers 0 to 6": lambda c, b: c.write(7, b, X, X),
    "Layer -1 is outside": lambda c, b: attend(X, c, -1, b),
    "layer must hold integers": lambda c, b: attend(X, c, 0.0, b),
    "Layer 6 stores no keys and values": lambda c, b: attend(X, c, 6, b),
    "Layer 0 stores no recurrent state": lambda c, b: c.read_state(0, b),
    "stores no cross-attention": lambda c, b: attend(X, c, 0, b, cross=True),
    "reads another layer's": lambda c, b: c.write(4, b, X, X),
    "Pass group= with a traced layer": lambda c, b: attend(X, c, traced(0), b),
    "is in group 'window', not in 'full'": lambda c, b: attend(X, c, 1, b, group="full"),
    r"q must have shape \[16, any, any\]": lambda c, b: attend(X[:4], c, 0, b),
    "no multiple of the 2 KV heads": lambda c, b: attend(X[:, :1], c, 0, b),
    "keeps only 3 tokens": lambda c, b: attend(X, c, 1, b, window=4),
    "need causal attention": lambda c, b: attend(X, c, 1, b, causal=False),
    "needs a role with index keys": lambda c, b: select_tokens(X, c, 0, b, top_k=2),
    "Pass the state after each as drafts": lambda c, b: c.write_state(5, b, c.read_state(5, b)),
    "batch must be a Batch": lambda c, b: c.write(0, StepInputs.empty(b.bucket), X, X),
    "cache must be a KVCache": lambda c, b: attend(X, (c, b), 0, b),
    "inputs must be a StepInputs": lambda c, b: c.begin(b),
    "packed must have shape": lambda c, b: c.begin(StepInputs(np.zeros(3, np.int32), b.bucket)),
    "call it outside jit": lambda c, b: c.release(),
    "no per-layer scales": lambda c, b: c.with_scales(1.0),
    "plan must be a Plan": lambda c, b: KVCache.create(HYBRID),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_refused_while_tracing(hybrid, message):
    with pytest.raises(InvalidArgumentError, match=message):
        jax.eval_shape(BAD_CALLS[message], hybrid.cache, hybrid.batch)


@pytest.mark.parametrize("change", [{"max_total_tokens": 512}, {"page_size": 8}])
def test_a_step_from_another_plan_is_refused(change):
    spec = ModelSpec((FULL,), 64)
    ours = device.plan(spec, **(options := {"max_total_tokens": 256, "max_running_requests": 2}))
    theirs = device.plan(spec, **options | change)
    cache = jax.eval_shape(lambda: KVCache.create(ours))
    with pytest.raises(InvalidArgumentError, match="another plan"):
        jax.eval_shape(KVCache.begin, cache, StepInputs.empty(theirs.buckets[0]))
