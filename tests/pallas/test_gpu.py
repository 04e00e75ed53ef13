"""What is particular to the Mosaic GPU back end: its schedule, its refusals, and sharding."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, PartitionSpec

from kvjax.errors import UnsupportedError
from kvjax.pallas import (
    KVPages,
    RaggedBatch,
    get_last_loc,
    paged_attention,
    write_cache_indices,
    write_kv,
)
from kvjax.pallas.attention.gpu_config import choose_config
from kvjax.pallas.attention.gpu_kernel import scratch_types
from kvjax.pallas.attention.gpu_schedule import Tile, Worker, schedule
from kvjax.pallas.ragged import AttentionOptions
from tests.pallas.harness import compiling_for, needs_accelerator


def decode_problem(lens, *, head_dim=128, dtype=jnp.bfloat16, **hints):
    pool = jax.ShapeDtypeStruct((64, 16, 8, head_dim), dtype)
    table = np.zeros((len(lens), max(lens) // 16 + 1), np.int32)
    rows = np.arange(len(lens) + 1, dtype=np.int32)
    batch = RaggedBatch(table, rows[:-1], np.array(lens, np.int32), rows, 1, **hints)
    q = jax.ShapeDtypeStruct((len(lens), 32, head_dim), dtype)
    return q, jax.eval_shape(KVPages.split, pool, pool), batch


def keys_read_by_workers(lens, window=None, **hints):
    """In whole blocks, and the size of a block."""
    (q, pages, batch), options = decode_problem(lens, **hints), AttentionOptions(1.0, window=window)
    config = choose_config(jnp.zeros(q.shape, q.dtype), pages, batch, options)
    workers, tiles = jax.device_get(
        jax.jit(schedule, static_argnums=(0, 1))(config, len(lens), batch, options)
    )
    tiles, blocks = Tile(*tiles.T), []
    for index, worker in enumerate(map(Worker._make, workers)):
        begin = np.maximum(tiles.first_unit + 1, index * worker.share)
        end = np.minimum(tiles.end_unit, (index + 1) * worker.share)
        blocks.append(np.maximum(end - begin, 0)[worker.first_tile : worker.end_tile].sum())
    return np.array(blocks) * config.block, config.block


def test_one_long_sequence_among_short_ones_is_shared_by_all_workers():
    lens = [200_000, *[900] * 31]
    keys, block = keys_read_by_workers(lens)
    assert keys.sum() == sum(-(-length // block) * block for length in lens)
    assert keys.max() < 1.1 * keys.mean()


def test_every_supported_shape_gets_two_stages_that_fit_in_shared_memory():
    sizes = (8, 64, 96, 128, 192, 256)
    dims = [*itertools.product(sizes, sizes), (320, 256), (576, 128), (576, 512)]
    types = map(np.dtype, (jnp.bfloat16, jnp.float8_e4m3fn))
    for (dim, v_dim), dtype, heads, longest in itertools.product(
        dims, types, (1, 3, 8), (1, 4, 99)
    ):
        layout, heads = ("latent", 1) if dim > 256 else ("split", heads)
        pages = KVPages((), layout, dtype, 16, heads, dim, v_dim)
        q = np.broadcast_to(np.zeros((), jnp.bfloat16), (99, 4 * heads, dim))
        batch = RaggedBatch(None, None, None, None, longest)
        config = choose_config(q, pages, batch, AttentionOptions(1.0))
        buffers = jax.tree.leaves(scratch_types(config, dtype))
        kib = sum(-(-np.prod(b.shape) * np.dtype(b.dtype).itemsize // 1024) for b in buffers)
        assert (config.stages >= 2, kib <= 226) == (True, True), config


def test_a_window_costs_the_same_at_any_length():
    short, long = (keys_read_by_workers([n] * 8, window=1024)[0].sum() for n in (2048, 131072))
    assert short == long == 8 * 1024


def test_a_shared_prefix_is_read_once_for_many_sequences():
    keys, _ = keys_read_by_workers([8192 + 256] * 32, shared_len=np.int32(8192))
    assert keys.sum() == 8192 + 32 * 256


@pytest.mark.parametrize(
    ("shape", "reason"),
    [({"dtype": jnp.float32}, "not float32 over float32"), ({"head_dim": 100}, "not 100 and 100")],
)
def test_other_shapes_are_refused_by_name(shape, reason):
    with compiling_for("gpu"), pytest.raises(UnsupportedError, match=reason):
        jax.eval_shape(
            functools.partial(paged_attention, backend="gpu"), *decode_problem([5], **shape)
        )


@needs_accelerator
def test_arguments_and_results_may_be_slices_of_larger_arrays():
    def look_up(packed, table):
        return packed.at[7:71].set(get_last_loc(table, packed[3:67], packed[70:134]))

    rng = np.random.default_rng(0)
    packed, table = rng.integers(1, 9, 200, np.int32), rng.integers(0, 99, (9, 9), np.int32)
    expected = packed.copy()
    expected[7:71] = table[packed[3:67], packed[70:134] - 1]
    np.testing.assert_array_equal(jax.jit(look_up)(packed, table), expected)


def test_the_interpreter_is_refused():
    with pytest.raises(UnsupportedError, match="interpreter cannot run"):
        get_last_loc(np.zeros((2, 2), np.int32), [0], [1], backend="gpu", interpret=True)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the kernels need JAX 0.11")
def test_kernels_lower_in_a_shard_map_whose_axes_have_their_grids_names():
    def step(q, pages, batch):
        ends = get_last_loc(batch.table, batch.rows, batch.kv_lens, backend="gpu")
        table = write_cache_indices(ends, batch.rows, *[ends] * 3, None, batch.table, backend="gpu")
        pages = write_kv(pages, table[:, 0], q[:, :8], q[:, :8], backend="gpu")
        return paged_attention(q, pages, batch, backend="gpu")

    device = AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    mesh = AbstractMesh((2, 2), ("heads", "sequence"), abstract_device=device)
    specs = (PartitionSpec("heads"), PartitionSpec("heads"), PartitionSpec())
    q, pages, batch = decode_problem([5, 9])
    q = jax.ShapeDtypeStruct((4, *q.shape[1:]), q.dtype)
    with jax.sharding.use_abstract_mesh(mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * 2)):
        shard = functools.partial(jax.shard_map, step, in_specs=specs, out_specs=specs[0])
        with pytest.raises(UnsupportedError, match="check_vma=False"):
            jax.eval_shape(shard(), q, pages, batch)
        traced = jax.jit(shard(check_vma=False)).trace(q, pages, batch)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == 5
