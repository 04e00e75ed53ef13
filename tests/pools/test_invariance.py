"""A plan with `batch_invariant`, through the manager."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvjax
from kvjax import MHA, IndexKeys, LayerSpec, ModelSpec, Retention, Role
from tests.support.recurrences import Delta

HEADS = MHA(2, 16, 16)
LAYERS = (
    LayerSpec(HEADS),
    LayerSpec(HEADS, Retention("window", 150)),
    LayerSpec(HEADS, extra_roles=(Role("index", IndexKeys(16, 40)),)),
)
EMBEDDINGS = np.random.default_rng(0).normal(size=(500, 2, 16)).astype(np.float32)
PROMPT = list(range(200, 500))


def make_plan(layers=LAYERS, **options):
    sizes = {"max_total_tokens": 1024, "max_running_requests": 4, "kv_dtype": "float32"}
    return kvjax.plan(ModelSpec(layers, 512), batch_invariant=True, **sizes, **options)


@functools.partial(jax.jit, donate_argnums=0)
def forward(cache, inputs):
    cache, batch = cache.begin(inputs)
    x = jnp.asarray(EMBEDDINGS)[batch.token_ids]
    for layer in range(2):
        cache = cache.write(layer, batch, x, x)
        x = kvjax.attend(x, cache, layer, batch)
    cache = cache.write(2, batch, x, x).write(2, batch, x[:, 0], role="index")
    chosen = kvjax.select_tokens(x, cache, 2, batch, weights=x[..., 0], role="index")
    return cache, kvjax.attend(x, cache, 2, batch, selected=chosen)


def test_chunks_hits_and_neighbours_change_no_bit():
    plan = make_plan()
    cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan)

    def outputs(counts, salt, beside=False):
        nonlocal cache
        seq, rows = manager.admit(PROMPT, salt=salt), []
        others = [manager.admit(range(50))] if beside else []
        for count in counts:
            step = manager.prepare([*others, seq], [3] * beside + [count])
            cache, out = forward(cache, step.inputs)
            manager.commit(step)
            rows.append(np.asarray(out)[3 * beside :][:count])
        assert seq.num_computed == len(PROMPT)
        for each in (seq, *others):
            manager.release(each)
        return np.concatenate(rows)

    whole = outputs([300], "a")
    assert np.isfinite(whole).all()
    np.testing.assert_array_equal(outputs([280, 9, 10, 1], "b", beside=True), whole)
    np.testing.assert_array_equal(outputs([11, 1], "a"), whole[288:])


def test_what_cannot_be_invariant_is_refused():
    with pytest.raises(kvjax.UnsupportedError, match="does not cover recurrent layers"):
        make_plan((*LAYERS, LayerSpec(state=Delta().state)))
    manager = kvjax.CacheManager(make_plan(LAYERS[:1], num_draft_tokens=2))
    with pytest.raises(kvjax.UnsupportedError, match="batch_invariant"):
        manager.prepare([manager.admit([1])], 1, drafts=[[2, 3]], draft_parents=[[-1, -1]])
