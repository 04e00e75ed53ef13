"""What is particular to the Mosaic GPU back end: its schedule, its refusals, and sharding."""

import dataclasses
import functools
import itertools
from types import SimpleNamespace
from unittest import mock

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
    targets,
    write_cache_indices,
    write_kv,
)
from kvjax.pallas.ampere import shared_bytes
from kvjax.pallas.attention import gpu
from kvjax.pallas.attention.mosaic.codes import CodedPages
from kvjax.pallas.attention.mosaic.fp4 import Fp4
from kvjax.pallas.attention.mosaic.schedule import Tile, Worker, schedule
from kvjax.pallas.attention.sm80 import config as portable
from kvjax.pallas.attention.sm90.config import choose_config
from kvjax.pallas.attention.sm90.kernel import scratch_types
from kvjax.pallas.ragged import AttentionOptions
from tests.pallas.harness import CARDS, compiling_for, needs_accelerator
from tests.support.gpu_simulator import parts_of_worker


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
    config = choose_config(q := jnp.zeros(q.shape, q.dtype), pages, batch, options)
    workers, tiles, _ = jax.device_get(
        jax.jit(schedule, static_argnums=0)(config, q, batch, options)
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


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_every_block_is_read_once_however_the_tiles_are_laid_out(seed, invariant):
    rng, options = np.random.default_rng(seed), AttentionOptions(1.0, batch_invariant=invariant)
    q, pages, batch = decode_problem([4000] * (1, 3, 11, 16, 37, 70)[seed])
    config = choose_config(q := jnp.zeros(q.shape, q.dtype), pages, batch, options)
    lay_out = jax.jit(lambda batch: schedule(config, q, batch, options)[:2])
    for shortest in (0, 3000, 3900, 4000):
        lens = rng.integers(shortest, 4001, len(q), np.int32)
        tables = jax.device_get(lay_out(dataclasses.replace(batch, kv_lens=lens)))
        parts = [p for w in range(config.workers) for p in parts_of_worker(config, w, *tables)]
        read = [
            (p.tile.row, p.first_key + n * config.block) for p in parts for n in range(p.num_blocks)
        ]
        assert read == [(i, key) for i, n in enumerate(lens) for key in range(0, n, config.block)]
        assert {p.tile.row for p in parts} == set(range(len(q)))


@pytest.mark.parametrize(("count", "num_parts"), [(32, 32), (64, 64), (16, 32), (40, 72)])
def test_sequences_are_cut_only_where_that_saves_time(count, num_parts):
    (q, pages, batch), options = decode_problem([2048] * count), AttentionOptions(1.0)
    config = choose_config(q := jnp.zeros(q.shape, q.dtype), pages, batch, options)
    tables = jax.device_get(jax.jit(schedule, static_argnums=0)(config, q, batch, options)[:2])
    assert config.workers == 33
    parts = [p for w in range(config.workers) for p in parts_of_worker(config, w, *tables)]
    assert len(parts) == num_parts


def blocks_from_memory(seqs, cached_blocks, head_dim=128, **changes):
    """Blocks of one KV head that miss a cache, when the workers advance at one pace."""
    _, pages, batch = decode_problem([keys for _, keys in seqs], head_dim=head_dim)
    starts = np.cumsum([0, *(queries for queries, _ in seqs)], dtype=np.int32)
    batch = dataclasses.replace(batch, query_start_loc=starts, max_query_len=int(starts[-1]))
    q = np.broadcast_to(np.zeros((), jnp.bfloat16), (starts[-1], 32, head_dim))
    options = AttentionOptions(1.0)
    config = dataclasses.replace(choose_config(q, pages, batch, options), **changes)
    tables = jax.jit(schedule, static_argnums=0)(config, q, batch, options)[:2]
    reads = []
    for index in range(config.workers):
        parts = parts_of_worker(config, index, *jax.device_get(tables))
        own = [
            (p.tile.row, p.first_key // config.block + n)
            for p in parts
            for n in range(p.num_blocks)
        ]
        reads += enumerate(own)
    fetch = functools.lru_cache(cached_blocks)(lambda block: None)
    for _, block in sorted(reads):
        fetch(block)
    return fetch.cache_info().misses, len(reads)


@pytest.mark.parametrize("seqs", [[(2048, 2048)] * 8, [(2000, 30_000)]], ids=["prompts", "chunk"])
def test_in_prefill_workers_read_the_same_keys_at_about_the_same_time(seqs):
    (misses, reads), (unordered, all_reads) = (
        blocks_from_memory(seqs, 40, rereads_keys=ordered) for ordered in (True, False)
    )
    assert reads == all_reads
    assert misses < unordered / 2


def test_on_hopper_every_shape_gets_two_stages_that_fit_in_shared_memory():
    sizes = (8, 64, 96, 128, 192, 256)
    dims = [*itertools.product(sizes, sizes), (320, 256), (512, 512), (576, 128), (576, 512)]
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


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_the_portable_kernel_takes_every_models_heads_on_every_card(card):
    dims = [(n, n) for n in (16, 64, 80, 96, 128, 256, 512)] + [(192, 128), (576, 512)]
    types = map(np.dtype, (jnp.bfloat16, jnp.float8_e4m3fn))
    for (dim, v_dim), dtype, group, longest in itertools.product(dims, types, (1, 7, 128), (1, 99)):
        pages = KVPages((), "latent" if dim == 576 else "split", dtype, 16, 1, dim, v_dim)
        q = np.broadcast_to(np.zeros((), jnp.bfloat16), (99, group, dim))
        with mock.patch.object(targets, "card", return_value=card):
            config = portable.choose_config(
                q, pages, RaggedBatch(None, None, None, None, longest), AttentionOptions(1.0)
            )
        assert config is not None, (dim, dtype)
        assert shared_bytes(portable.scratch_shapes(config)) <= card.shared_bytes


def fp4_problem(kv_heads, dim, group, longest):
    layout, sizes = "latent" if dim == 576 else "split", (16, kv_heads, dim, min(dim, 512))
    pages = CodedPages((), layout, np.dtype(jnp.bfloat16), *sizes, Fp4())
    q = np.broadcast_to(np.zeros((), jnp.bfloat16), (99, kv_heads * group, dim))
    return q, pages, RaggedBatch(None, None, None, None, longest), AttentionOptions(1.0)


def test_hopper_takes_the_portable_kernel_for_fp4_decode():
    with mock.patch.object(targets, "card", return_value=targets.Card()):
        for shape in (8, 128, 4, 1), (8, 128, 4, 4), (1, 128, 8, 1), (1, 576, 32, 1):
            assert gpu._kernel(*fp4_problem(*shape)) is gpu.sm80, shape
        for shape in (8, 128, 4, 8), (8, 128, 4, 99), (1, 576, 128, 1):
            assert gpu._kernel(*fp4_problem(*shape)) is gpu.sm90, shape


@pytest.mark.parametrize("card", [targets.Card(), *CARDS.values()], ids=["H100", *CARDS])
def test_fp4_is_decoded_in_registers_for_few_queries(card):
    heads = [(count, dim) for count in (1, 2, 3, 8) for dim in (64, 128, 192, 256)] + [(1, 576)]
    for (count, dim), group, longest in itertools.product(heads, (1, 7, 16), (1, 99)):
        with mock.patch.object(targets, "card", return_value=card):
            config = portable.choose_config(*fp4_problem(count, dim, group, longest))
        assert config.unpacks == (longest == 1), config
        assert shared_bytes(portable.scratch_shapes(config)) <= card.shared_bytes


@pytest.mark.parametrize(
    ("capability", "version", "head_dim", "outcome"),
    [
        ("9.0", (0, 10, 2), 128, "kvjax_paged_attention_sm90"),
        ("9.0", (0, 11, 0), 512, "kvjax_paged_attention_sm80"),
        ("8.0", (0, 11, 0), 128, "kvjax_paged_attention_sm80"),
        ("12.0", (0, 10, 2), 128, "kvjax_paged_attention_sm80"),
        ("8.9", (0, 10, 2), 128, "needs JAX 0.11"),
        ("7.5", (0, 11, 0), 128, "from Ampere on"),
        ("gfx942", (0, 11, 0), 128, "from Ampere on"),
        ("8.0", (0, 11, 0), 2048, "do not fit"),
    ],
)
def test_each_card_gets_its_kernel_or_a_reason(capability, version, head_dim, outcome):
    device = SimpleNamespace(
        device_kind="A card",
        compute_capability=capability,
        core_count=100,
        shared_memory_per_block_optin=163 * 1024,
    )
    attend = functools.partial(paged_attention, backend="gpu")
    jax.clear_caches()
    with mock.patch.multiple(targets, _default_device=lambda: device, JAX_VERSION=version):
        try:
            found = str(jax.make_jaxpr(attend)(*decode_problem([5], head_dim=head_dim)))
        except UnsupportedError as error:
            found = str(error)
    jax.clear_caches()
    assert outcome in found


def test_a_window_costs_the_same_at_any_length():
    short, long = (keys_read_by_workers([n] * 8, window=1024)[0].sum() for n in (2048, 131072))
    assert short == long == 8 * 1024


def test_a_shared_prefix_is_read_once_for_many_sequences():
    keys, _ = keys_read_by_workers([8192 + 256] * 32, shared_len=np.int32(8192))
    assert keys.sum() == 8192 + 32 * 256


def test_each_group_reads_its_prefix_once_wherever_its_sequences_stand():
    groups = np.arange(32, dtype=np.int32) % 5
    hints = {"shared_len": np.int32([8192, 4096, 0, 1024, 8192])[groups], "shared_group": groups}
    keys, _ = keys_read_by_workers([8448] * 32, **hints)
    assert keys.sum() == 32 * 8448 - (6 * 8192 + 6 * 4096 + 5 * 1024 + 5 * 8192)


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


@needs_accelerator
def test_a_kernel_can_be_mapped():
    table, rows = np.arange(12, dtype=np.int32).reshape(3, 4), np.array([[0, 2], [1, 1]], np.int32)
    found = jax.vmap(lambda rows: get_last_loc(table, rows, rows + 1))(rows)
    np.testing.assert_array_equal(found, table[rows, rows])


def test_the_interpreter_is_refused():
    with pytest.raises(UnsupportedError, match="interpreter cannot run"):
        get_last_loc(np.zeros((2, 2), np.int32), [0], [1], backend="gpu", interpret=True)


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
