"""Each helper passes what is right and fails what is wrong."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import kvjax
from kvjax.testing import (
    assert_in_place,
    assert_no_recompile,
    dense_attention,
    poison,
    tiny_step,
)

X = np.random.default_rng(0).normal(size=(16, 2, 16)).astype(np.float32)


@pytest.fixture(scope="module")
def tiny():
    return tiny_step([5, 3])


def write(cache, batch):
    return cache.write(0, batch, X, X)


class TestUnderChex(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_write_lands_in_the_batchs_slots(self):
        cache, batch, *_ = tiny_step([5, 3])
        assert_in_place(write, cache, batch)
        cache = self.variant(write)(cache, batch)
        keys = np.asarray(cache.pools[0].buffers[0]).reshape(-1, 2, 16)
        np.testing.assert_array_equal(keys[batch.slots[0][:8]], X[:8])
        assert np.isfinite(keys).all(axis=(1, 2)).sum() == 8


@pytest.mark.parametrize(("index", "name"), [(0, "k"), (1, "v")])
def test_the_buffer_that_would_be_copied_is_named(tiny, index, name):
    def stale_read(cache, batch):
        def body(_, cache):
            return write(cache, batch)

        new = jax.lax.fori_loop(0, batch.num_seqs, body, cache)
        after = new.pools[0].buffers[index][1, 0, 0, 0].astype(jnp.int32)
        return new, cache.pools[0].buffers[index][after]

    with pytest.raises(
        AssertionError, match=f"copy '{name}' of pool 'full' at cache.pools"
    ) as info:
        assert_in_place(jax.jit(stale_read, donate_argnums=0), tiny.cache, tiny.batch)
    assert str(info.value).count(" of pool ") == 1


def test_a_cache_that_is_not_donated_or_not_returned_is_named(tiny):
    with pytest.raises(AssertionError, match=r"'k' of pool 'full'.*not donated"):
        assert_in_place(jax.jit(write), tiny.cache, tiny.batch)
    with pytest.raises(AssertionError, match="does not hand back"):
        assert_in_place(
            lambda cache, batch: write(cache, batch).tables, tiny.cache, batch=tiny.batch
        )
    with pytest.raises(kvjax.InvalidArgumentError, match="None of the arguments"):
        assert_in_place(jnp.sin, X)


def test_a_step_under_flaxs_jit_is_judged_by_its_own_donation(tiny):
    def step(model, cache, batch):
        return cache.write(0, batch, X, X * model.scale[...])

    model = nnx.RMSNorm(16, rngs=nnx.Rngs(0))
    assert_in_place(nnx.jit(step, donate_argnames="cache"), model, tiny.cache, tiny.batch)
    with pytest.raises(AssertionError, match="not donated"):
        assert_in_place(nnx.jit(step), model, tiny.cache, tiny.batch)


def test_large_activations_are_not_mistaken_for_a_copy(tiny):
    def step(cache, batch, x):
        return write(cache, batch), jnp.tanh(x @ x.T) @ x

    x = jax.ShapeDtypeStruct((4096, 8), jnp.float32)
    assert_in_place(jax.jit(step, donate_argnums=0), tiny.cache, tiny.batch, x)


def test_a_new_shape_is_reported_by_its_functions_name():
    @jax.jit
    def double(x):
        return 2 * x

    double(X)
    with assert_no_recompile():
        double(X + 1)
    with pytest.raises(AssertionError, match=r"compiled .*double"), assert_no_recompile():
        double(X[:3])


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8_e4m3", "fp8_e5m2", "fp4"])
def test_poison_is_nan_in_every_format_and_spares_pages_in_use(kv_dtype):
    plan = kvjax.plan(
        kvjax.ModelSpec.dense(num_layers=2, num_kv_heads=1, head_dim=16, context_len=16),
        max_total_tokens=16,
        page_size=4,
        kv_dtype=kv_dtype,
    )
    manager = kvjax.CacheManager(plan)
    slots = manager.prepare([manager.admit(range(8))], 8).slots()
    pool = poison(kvjax.KVCache.create(plan), manager).pools[0]
    finite = np.isfinite(np.asarray(jax.jit(lambda pool: pool.get_value_buffer(1))(pool), "f4"))
    assert np.flatnonzero(finite.any(axis=(1, 2))).tolist() == sorted(slots)


def test_dense_attention_on_cases_worked_by_hand():
    zeros, v = np.zeros((4, 1, 1)), np.array([1.0, 2, 4, 8]).reshape(4, 1, 1)

    def run(q=zeros, k=zeros, **options):
        return dense_attention(q, k, v, **options).ravel().tolist()

    assert run() == pytest.approx([1, 3 / 2, 7 / 3, 15 / 4])
    assert run(zeros[:1], window=2) == [6]
    assert run(chunk=3) == pytest.approx([1, 3 / 2, 7 / 3, 8])
    assert run(lens=[1, 2], causal=False) == [1, 3, 3, 0]
    assert run(zeros[:1], sinks=[np.log(4.0)]) == pytest.approx([15 / 8])
    assert run(zeros[:2], mask=np.array([[False] * 4, [True, False, False, True]])) == [0, 4.5]
    q, k = zeros[:1] + 1, np.array([0.0, 0, 0, 1]).reshape(4, 1, 1)
    assert run(q, k, scale=np.log(3)) == pytest.approx([31 / 6])
    assert run(q, k, scale=1e6, soft_cap=np.log(3)) == pytest.approx([31 / 6])


def test_dense_attention_agrees_with_jax_on_grouped_heads():
    q, k, v = np.tile(X, (1, 2, 1)) * np.arange(1, 5, dtype="f4")[:, None], X[::-1], X / 2
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(lambda: jax.nn.dot_product_attention(q, k, v, is_causal=True))()
    np.testing.assert_allclose(dense_attention(q, k, v), expected, atol=1e-5)
