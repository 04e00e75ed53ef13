"""Each pool of keys and values on its own, without a plan or a manager."""

import ctypes
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kvjax.errors import InvalidArgumentError, KVJaxError, UnsupportedError
from kvjax.pallas import RaggedBatch, backends_used
from kvjax.pools.mha import DoubleSparseTokenToKVPool, MHATokenToKVPool
from kvjax.pools.mla import MLATokenToKVPool, NSATokenToKVPool
from kvjax.testing import assert_in_place, dense_attention
from tests.support.pool_formats import E4M3, fp4_bytes, fp8_blocks, nsa_bytes, through, through_nsa
from tests.support.pool_model import jit_as_deployed

SHAPE = {"page_size": 4, "layer_num": 2, "start_layer": 5}
MHA = functools.partial(MHATokenToKVPool.create, head_num=2, head_dim=32, v_head_dim=16, **SHAPE)
MLA = functools.partial(MLATokenToKVPool.create, kv_lora_rank=16, qk_rope_head_dim=16, **SHAPE)
NSA = functools.partial(NSATokenToKVPool.create, kv_lora_rank=16, qk_rope_head_dim=16, **SHAPE)
LABELS = functools.partial(DoubleSparseTokenToKVPool.create, heavy_channel_num=4, **MHA.keywords)

# Each with the format's own error: the most that attention over unit normals may be off by.
POOLS = {
    "mha float32": (MHA, {"dtype": jnp.float32}, 1e-5),
    "mha bf16": (MHA, {"dtype": "bf16"}, 0.02),
    "mha e5m2 tpu": (MHA, {"dtype": "fp8_e5m2", "platform": "tpu-v5e"}, 0.4),
    "mha fp4": (MHA, {"dtype": "fp4"}, 0.7),
    "mla float16 tpu": (MLA, {"dtype": "float16", "platform": "tpu-v6e"}, 0.003),
    "mla fp4": (MLA, {"dtype": "fp4"}, 0.7),
    "nsa e4m3": (NSA, {"dtype": "fp8_e4m3"}, 0.2),
    "labels e4m3": (LABELS, {"dtype": "fp8_e4m3"}, 0.2),
}
# A sequence of 6 tokens in the last page and the first, then a padding row.
LOC = np.array([16, 17, 18, 19, 4, 5, -1])
BATCH = RaggedBatch(np.array([[4, 1]], np.int32), np.array([0]), np.array([6]), np.array([0, 6]), 7)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


Q, K, V, ROW = normal(7, 4, 32), normal(7, 2, 32), normal(7, 2, 16), normal(7, 1, 32)
INDEX_KEY = normal(7, 128)


def store(pool, layer, loc):
    if isinstance(pool, MHATokenToKVPool):
        return pool.set_kv_buffer(layer, loc, K, V)
    if isinstance(pool, DoubleSparseTokenToKVPool):
        return pool.set_kv_buffer(layer, loc, K, V, K[..., :4])
    pool = pool.set_mla_kv_buffer(layer, loc, ROW[..., :16], ROW[..., 16:])
    return pool.set_index_key(layer, loc, INDEX_KEY) if isinstance(pool, NSATokenToKVPool) else pool


@pytest.mark.parametrize("name", POOLS)
def test_round_trip_attention_moves_and_host_copies(name):
    create, options, tolerance = POOLS[name]
    pool = create(16, **options)

    @jax.jit
    def use(pool):
        pool = store(pool, 6, LOC)
        moved = pool.move_kv_cache([17, 18, 16, 9, -1], [16, 17, 18, 4, 5]).move_pages(
            [3, 1], [1, 4]
        )
        return (
            pool,
            moved,
            pool.get_kv_buffer(6),
            pool.attend(Q, 6, BATCH, scale=Q.shape[2] ** -0.5),
        )

    pool, moved, (keys, values), out = use(pool)
    k, v = (K, V) if create in (MHA, LABELS) else (ROW, ROW[..., :16])
    stored = through_nsa(k, 16) if create is NSA else through(k, pool.layout.kv_dtype)
    stored_v = stored[..., :16] if k is ROW else through(v, pool.layout.kv_dtype)
    for got, rows in ((keys, stored), (values, stored_v)):
        expected = np.zeros((20, *rows.shape[1:]))
        expected[LOC[:6]] = rows[:6]
        np.testing.assert_allclose(np.asarray(got, np.float64), expected, rtol=1e-6)
    np.testing.assert_allclose(out, dense_attention(Q, k, v, lens=[6]), atol=tolerance)

    sources = np.arange(20)
    sources[[17, 18, 16, 9]] = 16, 17, 18, 4
    sources[12:16], sources[4:8] = sources[4:8].copy(), sources[16:20]
    copy, after = pool.get_cpu_copy(sources), moved.get_cpu_copy(np.arange(20))
    loaded = jax.jit(lambda pool, copy: pool.load_cpu_copy(copy, np.arange(20)))(pool, copy)
    for buffer, ours, theirs in zip(
        pool.layout.buffers, loaded.buffers, moved.buffers, strict=True
    ):
        assert copy[buffer.name].tobytes() == after[buffer.name].tobytes()
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()
        assert copy[buffer.name][1].view("u1").any()
        assert not copy[buffer.name][0].view("u1").any()
    assert pool.get_kv_size_bytes() == sum(leaf.nbytes for leaf in jax.tree.leaves(pool))


@pytest.mark.parametrize("name", POOLS)
def test_reading_and_then_writing_is_in_place(name):
    create, options, _ = POOLS[name]

    def step(pool, loc):
        seen = sum(part.astype(jnp.float32).sum() for part in pool.read(6, loc))
        loc += seen.astype(jnp.int32)
        return store(pool, 6, loc).move_kv_cache(loc, loc[::-1]).move_pages(loc, loc[::-1]), seen

    # In the device's own layout: XLA on CPU would widen a TPU's fp8 to update it.
    pool = jax.eval_shape(lambda: create(1 << 18, dtype=options["dtype"]))
    assert_in_place(jit_as_deployed(step), pool, LOC)


def test_fp4_bytes_lie_where_they_are_documented():
    copy = jax.jit(store, static_argnums=1)(MHA(16, dtype="fp4"), 5, LOC).get_cpu_copy(LOC[:6])
    for name, values in (("k", K), ("v", V)):
        packed, scales = fp4_bytes(values[:6])
        np.testing.assert_array_equal(copy[name][0], packed)
        np.testing.assert_array_equal(copy[f"{name}_scale"][0], scales)


def test_nsa_pages_are_laid_out_as_documented():
    pool = NSATokenToKVPool.create(
        128, page_size=64, dtype="fp8_e4m3", layer_num=1, kv_lora_rank=512, qk_rope_head_dim=64
    )
    loc, rows = np.array([128, 129, 191]), normal(3, 1, 576)
    keys, scales = fp8_blocks(INDEX_KEY[:3])

    @jax.jit
    def fill(pool):
        pool = pool.set_kv_buffer(0, loc, rows).set_index_key(0, loc[:1], INDEX_KEY[:1])
        pool = pool.set_index_k_scale_buffer(0, loc[1:], keys[1:], scales[1:, 0])
        return pool.buffers, pool.get_index_k_scale_buffer(0, 66, [1, 2])

    (kv, index), (got_keys, got_scales) = jax.device_get(fill(pool))
    np.testing.assert_array_equal(kv[2, [0, 1, 63]], nsa_bytes(rows, 512))
    page = np.zeros(132 * 64, np.uint8)
    for token, key, scale in zip([0, 1, 63], keys, scales, strict=True):
        page[128 * token :][:128], page[128 * 64 + 4 * token :][:4] = (
            key.view("u1"),
            scale.view("u1"),
        )
    np.testing.assert_array_equal(index, [0 * page, 0 * page, page])
    np.testing.assert_array_equal(got_keys[64:], keys[:2].view("u1"))
    np.testing.assert_array_equal(got_scales[64:].view(np.float32), scales[:2])


def test_top_k_spans_blocks_and_finds_the_best_of_a_long_sequence():
    length, pool = 700, NSA(704, dtype="float32", index_head_dim=8, fp8_index=False)
    pages = np.random.default_rng(0).permutation(176).astype(np.int32) + 1
    loc = (pages[:, None] * 4 + np.arange(4)).reshape(-1)[:length]
    keys, q, weights = normal(length, 8), normal(2, 3, 8), np.abs(normal(2, 3))
    batch = RaggedBatch(pages[None], np.array([0]), np.array([length]), np.array([0, 2]), 2)

    @jax.jit
    def select(pool):
        return pool.set_index_key(5, loc, keys).select_tokens(q, 5, batch, weights=weights, top_k=9)

    scores = np.einsum("th,thn->tn", weights, np.maximum(q @ keys.T, 0))
    scores[0, -1] = -np.inf
    np.testing.assert_array_equal(select(pool), np.argsort(-scores)[:, :9])


@pytest.mark.parametrize(("dtype", "largest"), [("fp8_e4m3", 448), ("fp8_e5m2", 57344)])
def test_fp8_saturates_and_applies_each_layers_scales(dtype, largest):
    pool = LABELS(16, dtype=dtype).with_scales([1, 4], [1, 0.5])
    k = jnp.full((2, 2, 32), 1e6) * jnp.array([1.0, -1.0])[:, None, None]

    @jax.jit
    def use(pool, layer):
        pool = pool.set_kv_buffer(layer, [18, 19], k, k[..., :16], k[..., :4])
        return *pool.read(layer, [18, 19]), pool.get_label_buffer(layer)[18:]

    for layer, scales in ((5, (1, 1, 1)), (6, (4, 0.5, 4))):
        for got, scale in zip(use(pool, layer), scales, strict=True):
            assert np.asarray(got)[:, 0, 0].tolist() == [largest * scale, -largest * scale]
    with pytest.raises(InvalidArgumentError, match="other fp8 scales"):
        LABELS(16, dtype=dtype).load_cpu_copy(pool.get_cpu_copy([4]), [4])


def test_traced_ids_out_of_range_touch_no_other_layer():
    @jax.jit
    def use(pool, layer, loc):
        pool = pool.set_kv_buffer(layer, loc, K[:2], V[:2])
        return pool.buffers[0], pool.read(layer, loc)[0]

    pool = MHA(16, dtype="float32")
    assert not np.asarray(use(pool, 5, np.array([20, 39]))[0]).any()
    for layer in (4, 7):
        stored, read = use(pool, layer, np.array([4, 5]))
        assert not np.asarray(stored).any()
        assert np.isnan(read).all()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the addresses from the host")
def test_buffer_descriptions_point_at_each_layers_pages_and_survive_a_step():
    pool = NSA(16, dtype="fp8_e4m3")
    infos = pool.get_contiguous_buf_infos()
    pool = jax.jit(store, static_argnums=1, donate_argnums=0)(pool, 6, LOC)
    assert pool.get_contiguous_buf_infos() == infos
    assert infos.page_bytes == [4 * 52] * 2 + [4 * 132] * 2
    assert sum(infos.lengths) == pool.get_kv_size_bytes()
    page = ctypes.string_at(infos.addresses[1] + 4 * infos.page_bytes[1], infos.page_bytes[1])
    assert page == nsa_bytes(ROW[:4], 16).tobytes()


@pytest.mark.slow
def test_the_last_page_of_a_buffer_past_two_billion_elements():
    shape = {"page_size": 16, "layer_num": 2, "kv_lora_rank": 1024, "qk_rope_head_dim": 0}
    pool = MLATokenToKVPool.create(1 << 20, dtype="fp8_e4m3", **shape)
    assert pool.buffers[0].size > 2**31
    last, row = pool.size + 15, normal(1, 1, 1024)

    @functools.partial(jax.jit, donate_argnums=0)
    def use(pool, loc):
        pool = pool.set_kv_buffer(1, loc, row).move_kv_cache(loc - 1, loc)
        return pool, pool.read(1, loc - 1)[0]

    np.testing.assert_array_equal(use(pool, np.array([last]))[1], row.astype(E4M3).astype("f4"))
    with pytest.raises(KVJaxError, match="int32"):
        MLATokenToKVPool.create(1 << 30, dtype="fp8_e4m3", **shape)


def test_a_back_end_can_be_asked_about_and_asked_for():
    def step(pool):
        return store(pool, 5, LOC).attend(Q, 5, BATCH)

    tpu = MHA(16, dtype="float32", platform="tpu-v6e", backend="tpu", interpret=True)
    assert backends_used(step, tpu) == {"paged_attention": ("tpu",), "write_kv": ("tpu",)}
    assert set(backends_used(step, MHA(16, dtype="fp4")).values()) == {("xla",)}
    with pytest.raises(UnsupportedError, match="'gpu' back end cannot run write_coded"):
        jax.eval_shape(step, MHA(16, dtype="fp4", backend="gpu"))


BAD_CALLS = {
    "no multiple of page_size": lambda pool: MHA(18, dtype="bf16"),
    "kv_dtype must be one of": lambda pool: MHA(16, dtype="int8"),
    "backend must be": lambda pool: MHA(16, dtype="bf16", backend="cuda"),
    "Layer 0 is outside layers 5 to 6": lambda pool: pool.set_kv_buffer(0, LOC, K, V),
    r"loc must lie in .*19\]": lambda pool: pool.set_kv_buffer(5, LOC + 1, K, V),
    "loc must hold integers": lambda pool: pool.set_kv_buffer(5, LOC / 1, K, V),
    "holds 4 more than once": lambda pool: pool.set_kv_buffer(5, [4] * 7, K, V),
    r"v must have shape \[7, 2, 16\]": lambda pool: pool.set_kv_buffer(5, LOC, K, K),
    "k must hold floating": lambda pool: pool.set_kv_buffer(5, LOC, K.astype(int), V),
    "holds 3 more than once": lambda pool: pool.move_pages([3, 3], [1, 2]),
    r"sources must lie in .*4\]": lambda pool: pool.move_pages([3], [5]),
    "need a copy of": lambda pool: pool.load_cpu_copy({"k": K}, [4]),
    "no per-layer scales": lambda pool: pool.with_scales(2.0),
    "positive and finite": lambda pool: MHA(16, dtype="fp8").with_scales([1.0, 0.0]),
    "leave out v_scale": lambda pool: MLA(16, dtype="fp8").with_scales(1.0, 2.0),
    "buffers are": lambda pool: pool.with_buffers(pool.buffers[::-1]),
    "selected must be": lambda pool: pool.attend(Q, 5, BATCH, selected=np.zeros((7, 3, 2), int)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_refused(message):
    with pytest.raises(InvalidArgumentError, match=message):
        BAD_CALLS[message](MHA(16, dtype="float32"))
