"""The kernels under JAX's own tools: explicit meshes, and results that are merged afterwards."""

import jax
import numpy as np
import pytest

from kvjax.errors import InvalidArgumentError
from kvjax.pallas import (
    KVPages,
    RaggedBatch,
    get_last_loc,
    merge_attention,
    paged_attention,
    write_cache_indices,
    write_kv,
)
from tests.pallas.cases import AttentionCase, AttentionProblem
from tests.pallas.reference import dense_attention

needs_two_devices = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
HEADS, SEQS = jax.P(None, "tp"), ((1, 40), (5, 21))


@pytest.fixture
def mesh():
    with jax.set_mesh(jax.make_mesh((2,), ("tp",), (jax.sharding.AxisType.Explicit,))):
        yield


@needs_two_devices
@pytest.mark.usefixtures("mesh")
@pytest.mark.parametrize(
    ("options", "pool"),
    [
        ({"kv_dtype": "fp8_e4m3", "k_scale": (0.02, 0.5), "v_scale": 0.1}, jax.P(None, None, "tp")),
        ({"latent": True, "v_head_dim": 64}, jax.P()),
    ],
    ids=["split", "latent"],
)
def test_attention_runs_on_heads_that_a_mesh_splits(options, pool):
    case = AttentionCase("", seqs=SEQS, sinks=True, alibi=True, lse=True, **options)
    problem = AttentionProblem(case)
    q, pages = jax.device_put(problem.q, HEADS), jax.device_put(problem.pages, pool)
    attend = jax.jit(lambda *args: paged_attention(*args, **problem.arrays, **problem.static))
    out, lse = attend(q, pages, problem.batch)
    assert out.sharding.spec[:2] == lse.sharding.spec[:2] == (None, "tp")
    problem.verify(jax.device_get((out, lse)))
    assert "all-gather" not in attend.lower(q, pages, problem.batch).compile().as_text()


@needs_two_devices
@pytest.mark.usefixtures("mesh")
def test_writes_and_tables_run_on_a_mesh():
    new = np.arange(24, dtype=np.float32).reshape(3, 2, 4)
    pool = jax.device_put(np.zeros((2, 4, 2, 4), np.float32), jax.P(None, None, "tp"))
    pages = jax.jit(write_kv)(KVPages.split(pool, pool), np.array([6, 1, -1]), new, -new)
    assert pages.num_kv_heads == 2
    assert pages.buffers[1].sharding.is_equivalent_to(pool.sharding, 4)
    np.testing.assert_array_equal(
        np.reshape(jax.device_get(pages.buffers[1]), (8, 2, 4))[[6, 1]], -new[:2]
    )

    table = jax.device_put(np.zeros((2, 4), np.int32), jax.P())
    table = write_cache_indices([7, 8], [1], [1], [3], [2], None, table)
    np.testing.assert_array_equal(get_last_loc(table, [1, 1], [2, 3]), [7, 8])


@needs_two_devices
@pytest.mark.usefixtures("mesh")
def test_a_pool_or_table_that_is_split_otherwise_is_refused():
    pool = jax.device_put(np.zeros((2, 4, 2, 4), np.float32), jax.P("tp"))
    new = np.zeros((1, 2, 4), np.float32)
    with pytest.raises(InvalidArgumentError, match="shard_map"):
        write_kv(KVPages.split(pool, pool), [0], new, new)
    with pytest.raises(InvalidArgumentError, match="shard_map"):
        get_last_loc(jax.device_put(np.zeros((2, 4), np.int32), jax.P("tp")), [0], [1])


def test_merged_parts_equal_attention_over_all_their_keys():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((n, 2, 16), np.float32) for n in (3, 12, 12))
    pages, sinks = KVPages.split(*(x.reshape(3, 4, 2, 16) for x in (k, v))), np.float32([1, 2])

    def attend(table, length, **options):
        batch = RaggedBatch(np.int32([table]), [0], [length], [0, 3], 3)
        return paged_attention(q, pages, batch, return_lse=True, **options)

    prefix, own = attend([0, 1], 8, causal=False, sinks=sinks), attend([2], 4)
    empty = attend([0], 0, causal=False)
    merged = merge_attention([prefix, empty, own])
    visible = np.tri(12, dtype=bool)[-3:]
    expected = dense_attention(q, k, v, visible, scale=0.25, sinks=sinks, lse=True)
    for actual, wanted in zip(merged, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)

    out, lse = merge_attention([empty, (np.full_like(q, np.nan), empty[1])])
    assert np.all(out == 0)
    assert np.all(lse == -np.inf)
    with pytest.raises(InvalidArgumentError, match="return_lse=True"):
        merge_attention([prefix[0], own[0]])
