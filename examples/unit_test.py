"""Unit tests for a jitted step. Run them with `pytest examples/unit_test.py`."""

import functools

import jax
import numpy as np

import kvjax
from kvjax import testing


@functools.partial(jax.jit, donate_argnames="cache")
def step(
    cache: kvjax.KVCache, inputs: kvjax.StepInputs, x: jax.Array
) -> tuple[kvjax.KVCache, jax.Array]:
    """The code under test."""
    cache, batch = cache.begin(inputs)
    cache = cache.write(0, batch, x, 2 * x)
    return cache, kvjax.attend(x, cache, 0, batch)


X = np.random.default_rng(0).normal(size=(16, 2, 16)).astype(np.float32)


def test_it_matches_dense_attention_and_reads_no_unused_slot() -> None:
    tiny = testing.tiny_step([5, 3])  # Every slot that is not written holds NaN.
    _, out = step(tiny.cache, tiny.inputs, X)
    np.testing.assert_allclose(out, testing.dense_attention(X, X, 2 * X, lens=[5, 3]), atol=1e-5)


def test_it_copies_no_pool() -> None:
    tiny = testing.tiny_step([5, 3])
    testing.assert_in_place(step, tiny.cache, tiny.inputs, X)


def test_other_lengths_in_the_same_bucket_do_not_compile() -> None:
    tiny = testing.tiny_step([5, 3])
    cache, _ = step(tiny.cache, tiny.inputs, X)
    tiny.manager.commit(tiny.step)
    later = tiny.manager.prepare([tiny.manager.admit(range(50, 61))], [11])
    with testing.assert_no_recompile():
        step(cache, later.inputs, X)
