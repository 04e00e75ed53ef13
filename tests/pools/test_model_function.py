"""`attend` computes what the spec says of the model, and refuses what it cannot get right."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvjax
from kvjax import (
    MHA,
    MLA,
    Content,
    InvalidArgumentError,
    LayerSpec,
    ModelSpec,
    RecurrentState,
    Retention,
    StateTensor,
    UnsupportedError,
    attend,
)
from kvjax.testing import dense_attention, poison, tiny_step
from tests.support.gpu_simulator import simulated_gpu

HEADS = MHA(2, 16, 16)
LAYERS = (
    LayerSpec(HEADS, bidirectional_images=True),
    LayerSpec(HEADS, Retention("window", 6), bidirectional_images=True),
    LayerSpec(HEADS),
)
IMAGES = [Content(3, 75, "cat"), Content(77, 81, "dog")]
EMBEDDING = np.random.default_rng(0).normal(size=(100, 2, 16)).astype(np.float32)
OPTIONS = {"max_total_tokens": 512, "page_size": 4, "max_running_requests": 2}


def image_plan(**options):
    return kvjax.plan(ModelSpec(LAYERS, 96), max_step_tokens=96, **OPTIONS | options)


@jax.jit
def forward(cache, inputs):
    cache, batch = cache.begin(inputs)
    x, outputs = jnp.asarray(EMBEDDING)[batch.token_ids], []
    for layer in range(3):
        cache = cache.write(layer, batch, x, x)
        outputs.append(attend(x / 4, cache, layer, batch))
    everything = jnp.broadcast_to(jnp.arange(96), (len(x), 96))
    return cache, [*outputs, attend(x / 4, cache, 1, batch, selected=everything)]


def expected(layer, length):
    i, j = np.arange(length)[:, None], np.arange(length)
    mask = j <= i
    for image in IMAGES if LAYERS[layer].bidirectional_images else ():
        mask[image.start : image.end, image.start : image.end] = True
    if layer == 1:
        mask &= j > i - 6
    x = EMBEDDING[:length]
    return dense_attention(x / 4, x, x, causal=False, mask=mask)


def test_images_attend_both_ways_beside_a_sequence_that_verifies_a_tree():
    plan = image_plan(kv_dtype="float32", num_draft_tokens=2)
    manager = kvjax.CacheManager(plan)
    cache = poison(kvjax.KVCache.create(plan), manager)
    seq = manager.admit(range(84), content=IMAGES)
    for count in (76, 8):
        start, other = seq.num_computed, manager.admit([90, 91])
        drafts = {"drafts": [[92, 93], []], "draft_parents": [[-1, -1], []]}
        step = manager.prepare([other, seq], [2, count], **drafts)
        cache, outputs = forward(cache, step.inputs)
        manager.commit(step, [0, 0])
        manager.release(other)
        for layer, out in zip((0, 1, 2, 1), outputs, strict=True):
            wanted = expected(layer, 84)[start : start + count]
            np.testing.assert_allclose(out[4 : 4 + count], wanted, atol=1e-5)
        x = EMBEDDING[[90, 91, 93]]
        np.testing.assert_allclose(outputs[0][3:4], dense_attention(x[2:] / 4, x, x), atol=1e-5)


@pytest.mark.parametrize(("backend", "platform"), [("gpu", "gpu"), ("tpu", "tpu-v6e")])
def test_the_kernels_attend_both_ways_inside_an_image(backend, platform):
    if jax.default_backend() not in ("cpu", backend):
        pytest.skip("CPU runs cover the interpreters")
    plan = image_plan(platform=platform)
    manager, interpret = kvjax.CacheManager(plan), jax.default_backend() != backend
    inputs = manager.prepare([manager.admit(range(84), content=IMAGES)], 84).inputs
    x = jnp.asarray(EMBEDDING[: inputs.bucket.num_tokens], jnp.bfloat16)

    @jax.jit
    def step(cache):
        cache, batch = cache.begin(inputs)
        return attend(x / 4, cache.write(0, batch, x, x), 0, batch, backend=backend)

    with simulated_gpu() if interpret else contextlib.nullcontext():
        out = np.float32(step(kvjax.KVCache.create(plan, backend="xla", interpret=interpret)))
    np.testing.assert_allclose(out[:84], expected(0, 84), atol=0.03)


def test_a_traced_layer_needs_a_group_whose_layers_attend_alike():
    tiny = tiny_step(spec=ModelSpec((LayerSpec(HEADS), LayerSpec(HEADS, softmax_scale=0.5)), 64))
    with pytest.raises(InvalidArgumentError, match="differ in softmax_scale"):
        jax.eval_shape(lambda i: attend(EMBEDDING[:16], tiny.cache, i, tiny.batch), 0)


def test_mla_takes_its_scale_from_the_spec_or_asks_for_it():
    layers = (LayerSpec(MLA(12, 4), softmax_scale=0.7), LayerSpec(MLA(12, 4)))
    tiny, rows = tiny_step([9], ModelSpec(layers, 64)), EMBEDDING[:16, :1]
    cache = tiny.cache.write(0, tiny.batch, rows)
    for given, used in ((None, 0.7), (0.1, 0.1)):
        wanted = dense_attention(rows, rows, rows[..., :12], lens=[9], scale=used)
        out = attend(rows, cache, 0, tiny.batch, scale=given)
        np.testing.assert_allclose(out, wanted, atol=1e-5)
    with pytest.raises(InvalidArgumentError, match="MLA's scale"):
        attend(rows, cache, 1, tiny.batch)


def test_attention_that_is_not_causal_needs_a_plan_that_shares_nothing():
    spec = ModelSpec((LayerSpec(HEADS),), 64)

    def trace(plan):
        def step(cache, inputs):
            cache, batch = cache.begin(inputs)
            return attend(EMBEDDING[:16], cache, 0, batch, causal=False)

        manager = kvjax.CacheManager(plan)
        inputs = manager.prepare([manager.admit(range(9))], 9).inputs
        jax.eval_shape(step, kvjax.KVCache.create(plan), inputs)
        return manager

    with pytest.raises(InvalidArgumentError, match="this plan reuses prefixes"):
        trace(kvjax.plan(spec, **OPTIONS))
    assert not trace(kvjax.plan(spec, reuse=False, **OPTIONS)).reuse
    assert not trace(kvjax.plan(dataclasses.replace(spec, causal=False), **OPTIONS)).reuse


@pytest.mark.parametrize("kv_dtype", ["float32", "bf16", "fp4"])
@pytest.mark.parametrize("through", ["q", "k", "v", "state"])
def test_derivatives_are_refused(kv_dtype, through):
    state = LayerSpec(state=RecurrentState((StateTensor((16,), "bf16"),), None))
    tiny = tiny_step(spec=ModelSpec((LayerSpec(HEADS), state), 64), kv_dtype=kv_dtype)
    batch = tiny.batch

    def loss(x, stop=lambda x: x):
        q, k, v, s = (stop(x) if n == through else EMBEDDING[:16] for n in ("q", "k", "v", "state"))
        new = kvjax.LayerState((s[: batch.bucket.num_seqs, 0],))
        cache = tiny.cache.write(0, batch, k, v).write_state(1, batch, new)
        return (attend(q, cache, 0, batch) * x).sum() + cache.read_state(1, batch).conv[0].sum()

    x = EMBEDDING[:16]
    for derivative in (jax.grad(jax.jit(loss)), lambda x: jax.jvp(loss, (x,), (x,))):
        with pytest.raises(UnsupportedError, match="no derivatives"):
            jax.eval_shape(derivative, x)
    assert jax.eval_shape(jax.grad(lambda x: loss(x, jax.lax.stop_gradient)), x).shape == x.shape


def test_scales_change_only_for_layers_without_rows():
    tiny, x = tiny_step(kv_dtype="fp8_e4m3"), EMBEDDING[:16]
    cache = tiny.cache.with_scales(0.5).write(0, tiny.batch, x, x)
    cache = cache.with_scales(0.5).with_scales([0.5, 2.0])
    for holder in (cache, cache.pools[0]):
        with pytest.raises(InvalidArgumentError, match="cannot change"):
            holder.with_scales([0.5, 2.0], [1.0, 2.0])
    rescale = jax.jit(kvjax.KVCache.with_scales)
    rescale(cache, np.array([0.5, 3.0])).check()
    late = rescale(cache, np.array([1.0, 2.0]))
    assert np.isnan(jax.jit(attend, static_argnums=2)(x, late, 0, tiny.batch)[:8]).all()
    with pytest.raises(kvjax.OutOfStepError, match="scales were changed"):
        late.check()


def test_stored_pages_are_bound_to_the_scales_of_the_first_step(tmp_path):
    spec = ModelSpec((LayerSpec(HEADS),), 64, "scaled")
    plan = kvjax.plan(spec, kv_dtype="fp8_e4m3", **OPTIONS)
    begin = jax.jit(lambda cache, inputs: cache.begin(inputs)[0])

    def serve(at_lookup, at_step):
        cache = kvjax.KVCache.create(plan).with_scales(at_lookup)
        manager = kvjax.CacheManager(plan, weight_version="v1")
        options = {"load_threshold": 1, "prefetch_threshold": 1}
        with kvjax.Tiers(manager, cache, storage=tmp_path, **options) as tiers:
            seq = manager.admit(range(9))
            cache = tiers.sync(cache, wait=True).with_scales(at_step)
            step = manager.prepare([seq], 9 - seq.num_cached)
            cache = begin(cache, step.inputs)
            manager.commit(step)
            tiers.flush(cache)
        return seq.num_cached

    assert [serve(1.0, 0.5), serve(1.0, 1.0), serve(0.5, 0.5)] == [0, 0, 8]
