"""Pools of more than 2^31 elements, where a 32-bit offset would wrap."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvjax.pallas import KVPages, RaggedBatch, paged_attention, write_kv
from tests.pallas.harness import PLATFORM, needs_accelerator
from tests.pallas.reference import DTYPES, dense_attention

PAGE_SIZE, HEADS, DIM = 16, 8, 128
NUM_PAGES = 2**31 // (PAGE_SIZE * HEADS * DIM) + 64


def allocate():
    if PLATFORM == "tpu":
        kv = jnp.zeros((NUM_PAGES, PAGE_SIZE, HEADS, 2, DIM), jnp.bfloat16)
        return KVPages.packed(kv, num_kv_heads=HEADS, head_dim=DIM, v_head_dim=DIM)
    shape = (NUM_PAGES, PAGE_SIZE, HEADS, DIM)
    return KVPages.split(jnp.zeros(shape, jnp.bfloat16), jnp.zeros(shape, jnp.bfloat16))


@needs_accelerator
@pytest.mark.parametrize("backend", ["xla", None], ids=["xla", "default"])
def test_the_last_pages_are_written_and_attended(backend):
    rng, length, offset = np.random.default_rng(0), 60, NUM_PAGES - 8
    q, k, v = (
        rng.standard_normal((length, heads, DIM)).astype(DTYPES["bf16"])
        for heads in (4 * HEADS, HEADS, HEADS)
    )
    table = np.array([[7, 2, 5, 1]], np.int32)
    slots = ((offset + table[0, :, None]) * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[:length]
    write = jax.jit(functools.partial(write_kv, backend=backend), donate_argnums=0)
    pages = write(allocate(), slots, k, v)

    # A write and a read that wrapped alike would agree, so look for the data where it belongs.
    end = jax.tree.map(lambda buffer: buffer[offset:], pages)
    np.testing.assert_array_equal(end.read(slots - offset * PAGE_SIZE)[0], k)
    expected = dense_attention(q, k, v, np.tri(length, dtype=bool), scale=DIM**-0.5)
    for count in (1, length):
        batch = RaggedBatch(table, [0], [length], [0, count], count)
        out = paged_attention(q[-count:], pages, batch, page_offset=offset, backend=backend)
        np.testing.assert_allclose(np.float64(out), expected[-count:], atol=2e-2, rtol=2e-2)
