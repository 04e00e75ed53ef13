"""Recurrent states in pages of KV give what states in a pool of their own give."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import kvjax
from kvjax import MHA, MLA, LayerSpec, ModelSpec, RecurrentState, StateTensor
from kvjax.testing import assert_in_place, poison
from tests.support.pool_model import jit_as_deployed

HEADS, DIM = 2, 8
RECURRENT = LayerSpec(
    state=RecurrentState(
        (StateTensor((HEADS * 3 * DIM, 3), "auto", 0),),
        StateTensor((HEADS, DIM, DIM), "float32", 0),
    )
)
FULL, LATENT = LayerSpec(MHA(HEADS, DIM, DIM)), LayerSpec(MLA(DIM // 2, DIM // 2))
EMBEDDINGS = np.random.default_rng(0).normal(size=(32, HEADS, DIM)).astype(np.float32)


def make_plan(attention=FULL, **options):
    spec = ModelSpec((RECURRENT, attention, RECURRENT, attention), 64)
    defaults = {"page_size": 4, "max_total_tokens": 64, "max_running_requests": 2}
    return kvjax.plan(spec, **defaults | {"max_step_tokens": 32} | options)


def on_ops(x, cache, layer, batch):
    weight = np.full((HEADS * 3 * DIM, 4), 0.3, np.float32)
    y, cache = kvjax.causal_conv(jnp.tile(x, 3).reshape(len(x), -1), weight, cache, layer, batch)
    q, k, v = jnp.split(y.reshape(len(x), HEADS, -1), 3, axis=-1)
    gate = jax.nn.sigmoid(x[..., 0])
    return kvjax.gated_delta(q, k, v, -0.1 * gate, gate, cache, layer, batch)


def by_hand(x, cache, layer, batch):
    """Each tensor of the state adds up the sequence's inputs."""
    old = cache.read_state(layer, batch)
    sums = jax.ops.segment_sum(x.mean((1, 2)), batch.seq_indices, len(batch.rows))
    new = jax.tree.map(lambda tensor: (tensor.T + sums).T, old)
    out = (old.temporal.mean((1, 2, 3)) + old.conv[0].mean((1, 2)))[batch.seq_indices]
    return out[:, None, None], cache.write_state(layer, batch, new)


def model(recurrence, cache, batch):
    x = jnp.asarray(EMBEDDINGS)[batch.token_ids]
    for layer, spec in enumerate(cache.plan.layers):
        if spec.state:
            out, cache = recurrence(x, cache, layer, batch)
        elif spec == LATENT:
            cache = cache.write(layer, batch, x[:, :1])
            out = jnp.tile(kvjax.attend(x, cache, layer, batch, scale=0.3), 2)
        else:
            cache = cache.write(layer, batch, x, x)
            out = kvjax.attend(x, cache, layer, batch)
        x = jnp.tanh(x + out)
    return cache, x[batch.last_token_indices]


def forward(recurrence, cache, inputs):
    return model(recurrence, *cache.begin(inputs))


def serve(plan, recurrence, mesh=None):
    """The last outputs of prompts that push each other out, and of one that hits."""
    cache = kvjax.KVCache.create(plan, mesh=mesh)
    *idle, manager = managers = [kvjax.CacheManager(plan) for _ in range(plan.dp)]
    step = jax.jit(functools.partial(forward, recurrence), donate_argnums=0)
    cache, outputs = poison(cache, managers), []
    for first in (*range(8), 7):
        seq = manager.admit([first, *range(8, 22)])
        while seq.num_computed < seq.num_tokens:
            own = manager.prepare([seq], manager.chunk_len(seq, 6 + 10 * plan.checkpoints_in_step))
            steps = [*(each.prepare([], []) for each in idle), own]
            cache, out = step(cache, kvjax.stack_inputs(steps) if idle else own.inputs)
            manager.commit(own)
        outputs.append(np.asarray(out)[len(idle) * len(out) // plan.dp])
        manager.release(seq)
    assert seq.num_cached == 12
    assert manager.stats().groups["full"].evicted
    np.testing.assert_allclose(outputs[-1], outputs[-2], atol=0.05, equal_nan=False)
    return np.array(outputs)


@pytest.mark.parametrize(
    ("recurrence", "attention", "options"),
    [
        (on_ops, FULL, {"kv_dtype": "fp8_e4m3", "checkpoints_in_step": True}),
        (by_hand, LATENT, {"kv_dtype": "float32"}),
        (by_hand, FULL, {"draft": ModelSpec((RECURRENT, FULL), 64), "pair_keys": False}),
        (by_hand, FULL, {"tp": 2, "dp": 2}),
    ],
    ids=["fp8", "latent", "draft", "mesh"],
)
def test_outputs_are_those_of_a_fixed_split(recurrence, attention, options):
    mesh = None
    if "tp" in options:
        if jax.device_count() < 4:
            pytest.skip("needs four devices")
        mesh = jax.make_mesh((2, 2), ("dp", "tp"), (AxisType.Auto,) * 2)
    options = options | {"max_total_tokens": 24, "max_running_requests": 1}
    shared, fixed = (make_plan(attention, **options, fixed_state_pool=f) for f in (False, True))
    assert shared.shares_arena
    cache = jax.eval_shape(lambda: kvjax.KVCache.create(shared))
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)) == shared.total_bytes
    outputs = [serve(plan, recurrence, mesh) for plan in (shared, fixed)]
    np.testing.assert_allclose(*outputs, atol=1e-5)


def test_a_loop_equals_single_steps():
    plan = make_plan(kv_dtype="float32", max_decode_steps=6)

    @functools.partial(jax.jit, donate_argnums=0)
    def run(cache, inputs):
        def turn(carry, _):
            cache, out = model(by_hand, *carry)
            ones = jnp.ones_like(carry[1].rows)
            return (cache, kvjax.advance(cache, carry[1], ones)), out[0]

        cache, batch = cache.begin(inputs)
        if batch.sampled is None:
            cache, out = model(by_hand, cache, batch)
            return cache, out[:1]
        return jax.lax.scan(turn, (cache, batch), length=6)

    manager = kvjax.CacheManager(plan)
    looped, stepped = manager.admit([5]), manager.admit([5, 1, 1, 1, 1, 1])
    (cache, batch), outs = run(
        kvjax.KVCache.create(plan), (s := manager.prepare_loop([looped], 6)).inputs
    )
    manager.commit(s, sampled=batch.sampled)
    for expected in outs:
        cache, out = run(cache, (step := manager.prepare([stepped], 1)).inputs)
        manager.commit(step)
        np.testing.assert_allclose(out[0], expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(("recurrence", "kind"), [(on_ops, "decode"), (by_hand, "wide")])
def test_no_step_copies_the_arena(recurrence, kind):
    plan = make_plan(max_total_tokens=1 << 20, checkpoints_in_step=recurrence is on_ops)
    bucket = next(bucket for bucket in plan.buckets if bucket.kind == kind)
    cache = jax.eval_shape(lambda: kvjax.KVCache.create(plan))
    step = jit_as_deployed(functools.partial(forward, recurrence))
    assert_in_place(step, cache, kvjax.StepInputs.empty(bucket))


@pytest.mark.slow
def test_one_prompts_temporaries_do_not_grow_with_max_running_requests():
    def temporary_bytes(count):
        plan = make_plan(
            max_running_requests=count, max_total_tokens=4096, checkpoints_in_step=True
        )
        manager, cache = (
            kvjax.CacheManager(plan),
            jax.eval_shape(lambda: kvjax.KVCache.create(plan)),
        )
        inputs = manager.prepare([manager.admit(range(30))], 30).inputs
        lowered = jit_as_deployed(functools.partial(forward, on_ops)).lower(cache, inputs)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(256) <= temporary_bytes(8)


def test_what_needs_arrays_of_states_names_the_option():
    plan = make_plan()
    cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan)
    for call in (
        lambda: cache.pools[-1].read(0, np.array([1])),
        cache.pools[-1].get_contiguous_buf_infos,
        lambda: kvjax.Tiers(manager, cache, device_pages=object()),
    ):
        with pytest.raises(kvjax.KVJaxError, match="fixed_state_pool=True"):
            call()


def test_write_state_refuses_a_plan_with_checkpoints_inside_steps():
    plan = make_plan(checkpoints_in_step=True)
    cache, inputs = kvjax.KVCache.create(plan), kvjax.StepInputs.empty(plan.buckets[0])
    with pytest.raises(kvjax.UnsupportedError, match="Plan without checkpoints_in_step"):
        jax.eval_shape(functools.partial(forward, by_hand), cache, inputs)
