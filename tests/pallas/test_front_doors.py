"""Choosing a back end, refusing bad input, and staying in place."""

import dataclasses
import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.pallas import (
    KVPages,
    RaggedBatch,
    backends,
    backends_used,
    get_last_loc,
    paged_attention,
    write_cache_indices,
    write_kv,
)
from kvjax.pallas.attention.xla import blockwise_attention
from kvjax.pallas.ragged import AttentionOptions
from tests.pallas.harness import PLATFORM, compiling_for
from tests.pallas.reference import DTYPES, make_pages

K = np.zeros((4, 8, 2, 16), np.float32)
PAGES, LATENT = KVPages.split(K, K), KVPages.latent(K[:, :, :1], v_head_dim=8)
TABLE = np.zeros((2, 3), np.int32)
Q, NEW = np.zeros((3, 4, 16), np.float32), K[0, :3]
BATCH = RaggedBatch(TABLE, np.array([0, 1]), np.array([5, 9]), np.array([0, 2, 3]), 2)
MASK = np.ones((3, 2), bool)


def attend(q=Q, pages=PAGES, batch=None, **options):
    return paged_attention(q, pages, dataclasses.replace(BATCH, **batch or {}), **options)


def write_table(values=(1, 2), rows=(0,), prefix=(1,), seq=(3,), extend=(2,), prefixes=None):
    return write_cache_indices(values, rows, prefix, seq, extend, prefixes, TABLE)


BAD_CALLS = {
    r"q must have shape \[any, any, 16\]": lambda: attend(Q[..., :8]),
    "q must hold floating-point": lambda: attend(Q.astype(int)),
    "q must have 16 or 32 bits": lambda: attend(Q.astype(DTYPES["fp8_e4m3"])),
    "no multiple of the 2 KV heads": lambda: attend(Q[:, :3]),
    "must be a KVPages": lambda: attend(pages=K),
    "must be a RaggedBatch": lambda: paged_attention(Q, PAGES, TABLE),
    "table must be int32": lambda: attend(batch={"table": TABLE.astype(np.int64)}),
    r"rows must lie in \[0, 1\]": lambda: attend(batch={"rows": [0, 2]}),
    r"kv_lens must lie in \[0, 24\]": lambda: attend(batch={"kv_lens": [5, 25]}),
    "kv_lens must count": lambda: attend(batch={"kv_lens": [1, 9]}),
    "steps of at most max_query_len=1": lambda: attend(batch={"max_query_len": 1}),
    "must come last": lambda: attend(batch={"max_query_len": 1, "query_start_loc": [0, 0, 1]}),
    "go together": lambda: attend(batch={"tree_mask": MASK}),
    "must hold booleans": lambda: attend(batch={"tree_mask": 1 * MASK, "q_positions": [0, 1, 2]}),
    "window must be a Python int above 0": lambda: attend(window=0),
    "chunk must be a Python int": lambda: attend(chunk=2.5),
    "soft_cap must be a Python float above 0": lambda: attend(soft_cap=float("nan")),
    "need causal": lambda: attend(window=4, causal=False),
    r"sinks must have shape \[4\]": lambda: attend(sinks=np.zeros(2)),
    "k_scale must be positive": lambda: attend(k_scale=0),
    "one scale": lambda: attend(pages=LATENT, v_scale=2.0),
    "page_offset must lie": lambda: attend(page_offset=4),
    "backend must be": lambda: attend(backend="triton"),
    "slots must lie": lambda: write_kv(PAGES, [0, 1, 32], NEW, NEW),
    "slots must hold integers": lambda: write_kv(PAGES, [0.0, 1.0, 2.0], NEW, NEW),
    "names a slot twice": lambda: write_kv(PAGES, [1, -1, 1], NEW, NEW),
    r"k must have shape \[2, 2, 16\]": lambda: write_kv(PAGES, [0, 1], NEW, NEW),
    "pass v too": lambda: write_kv(PAGES, [0, 1, 2], NEW),
    "store k alone": lambda: write_kv(LATENT, [0, 1, 2], NEW[:, :1], NEW[:, :1]),
    "they must agree": lambda: KVPages.split(K, K.astype(np.float16)),
    "pass the type": lambda: KVPages.split(K.view(np.uint16), K.view(np.uint16)),
    "cannot hold float16": lambda: KVPages.split(K, K, dtype=np.float16),
    "v_head_dim must lie": lambda: KVPages.latent(K[:, :, :1], v_head_dim=17),
    r"kv must have shape \[any, any, 2, 1, 128\]": lambda: KVPages.packed(
        K[..., None, :], num_kv_heads=2, head_dim=16, v_head_dim=16
    ),
    r"prefix_lens must lie in \[0, 3\]": lambda: get_last_loc(TABLE, [0], [4]),
    "must be an array": lambda: get_last_loc(TABLE, [0, [1]], [1, 1]),
    "seq_lens must equal": lambda: write_table(seq=[2]),
    "out_cache_loc has 1 entries": lambda: write_table(values=[1]),
    "names a row twice": lambda: write_table([1, 2], [0, 0], [0, 1], [1, 2], [1, 1]),
    "2 prefix tensors for 1": lambda: write_table(prefixes=[[1], [2]]),
    "shorter than": lambda: write_table(prefixes=[[]]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_refused_with_its_cause(message):
    with pytest.raises(InvalidArgumentError, match=message):
        BAD_CALLS[message]()


def test_empty_batches_do_nothing():
    assert get_last_loc(TABLE, [], []).shape == (0,)
    np.testing.assert_array_equal(write_table([], [], [], [], [], []), TABLE)
    assert write_kv(PAGES, [], NEW[:0], NEW[:0]) is PAGES
    assert attend(Q[:0], batch={"query_start_loc": [0, 0, 0]}).shape == (0, 4, 16)


@pytest.mark.parametrize("backend", sorted({"gpu", "tpu"} - {PLATFORM}))
def test_a_named_back_end_raises_without_its_hardware(backend):
    with pytest.raises(UnsupportedError, match="interpret=True was not given"):
        attend(backend=backend)


def test_a_named_back_end_raises_for_what_it_cannot_do():
    with pytest.raises(UnsupportedError, match="does not have the TPU layout"):
        attend(backend="tpu", interpret=True)


def test_the_default_is_the_kernel_and_a_fallback_warns_once(caplog):
    backends._warn_once.cache_clear()

    @jax.jit
    def step(packed):
        layers = jax.lax.map(lambda q: attend(q, packed), jnp.stack([Q, Q]))
        return layers, attend(), attend(window=2), write_kv(packed, [0, 1, 2], NEW, NEW)

    with compiling_for("tpu"), caplog.at_level(logging.WARNING, "kvjax"):
        # The second time, the step's trace is cached.
        used = [backends_used(step, make_pages(K, K, packed=True)) for _ in range(2)]
    assert used == [{"paged_attention": ("tpu", "xla"), "write_kv": ("tpu",)}] * 2
    (record,) = caplog.records
    assert "paged_attention runs through XLA" in record.message
    assert "TPU layout" in record.message


@pytest.mark.skipif(PLATFORM != "cpu", reason="the storage types are the CPU's")
@pytest.mark.parametrize(("dtype", "stored"), [("bf16", "uint16"), ("fp8_e4m3", "uint8")])
def test_temporaries_grow_with_neither_the_pool_nor_the_table(dtype, stored):
    def step(pages, batch, slots, q):
        pages = write_kv(pages, slots, q[:, :2], q[:, 2:])
        return pages, paged_attention(q, pages, batch)

    def temporaries(num_pages):
        buffer = jax.ShapeDtypeStruct((num_pages, 16, 2, 64), stored)
        pages = KVPages.split(buffer, buffer, dtype=DTYPES[dtype])
        batch = dataclasses.replace(
            BATCH, table=jax.ShapeDtypeStruct((2, num_pages), np.int32), max_query_len=64
        )
        q = jax.ShapeDtypeStruct((64, 4, 64), jnp.bfloat16)
        lowered = jax.jit(step, donate_argnums=0).lower(pages, batch, np.arange(64), q)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(1 << 21) == temporaries(1 << 8) < 1 << 20


@pytest.mark.skipif(PLATFORM != "cpu", reason="accelerators read larger blocks, several at once")
def test_pages_read_follow_the_lengths_and_the_window():
    counts = []

    def read(page_ids):
        jax.debug.callback(lambda ids: counts.append(ids.size), page_ids)
        return KVPages.split(jnp.asarray(K), jnp.asarray(K)).read_pages(page_ids)

    @functools.partial(jax.jit, static_argnums=1)
    def run(kv_lens, window):
        batch = RaggedBatch(
            np.zeros((3, 1 << 14), np.int32), np.arange(3), kv_lens, np.arange(4), 1
        )
        return blockwise_attention(
            jnp.asarray(Q), read, batch, AttentionOptions(1.0, window=window)
        )

    def tokens_read(kv_lens, window=None):
        counts.clear()
        jax.block_until_ready(run(np.array(kv_lens), window))
        jax.effects_barrier()
        return 8 * sum(counts)

    assert tokens_read([2048, 128, 128]) == 2048 + 128 + 128
    assert tokens_read([100_000] * 3, window=256) <= 3 * (256 + 128)
