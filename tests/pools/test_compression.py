"""Compressed roles and index keys: what they store, and what they refuse."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import kvjax
from kvjax import MHA, MLA, IndexKeys, InvalidArgumentError, LayerSpec, ModelSpec, Retention, Role
from kvjax.planning.number_formats.fp8_powers import FP8PowerRow
from kvjax.pools.array_ops import JAX_OPS
from kvjax.testing import tiny_step
from kvjax.tiers import Handover
from tests.pallas.harness import strict_promotion

HEADS = MHA(2, 8, 8)
SUMS = Role("sums", HEADS, tokens_per_row=4, input_dim=16, overlap_tokens=2)
INDEX = Role("index", IndexKeys(8, 8), tokens_per_row=4, input_dim=8)
LAYER = LayerSpec(HEADS, extra_roles=(SUMS, INDEX))


def make_plan(*layers, **options):
    sizes = {"max_total_tokens": 256, "max_running_requests": 2, "kv_dtype": "float32"}
    return kvjax.plan(ModelSpec(layers or (LAYER,), 64), **sizes | options)


def summed(inputs, positions):
    values = inputs.sum(axis=1).reshape(-1, 2, 8)
    return jnp.zeros_like(values), values + positions[:, None, None].astype(jnp.float32)


@jax.jit
def mean_of_rows(cache, inputs):
    """Each token's input is its id. With keys of zeros, attention is the mean of the rows."""
    cache, batch = cache.begin(inputs)
    x = jnp.broadcast_to(batch.token_ids[:, None], (len(batch.positions), 16)).astype(jnp.float32)

    def layer(cache, index):
        cache = kvjax.compress(x, summed, cache, index, batch, role="sums")
        return cache, kvjax.attend(x.reshape(-1, 2, 8), cache, index, batch, role="sums")[:, 0, 0]

    return jax.lax.scan(layer, cache, jnp.arange(len(cache.plan.layers)))


def expected_means(ids):
    rows = [sum(ids[max(start - 2, 0) : start + 4]) + start for start in range(0, len(ids) - 3, 4)]
    return [np.mean(rows[: (i + 1) // 4] or 0) for i in range(len(ids))]


def test_a_row_is_made_of_its_tokens_and_their_overlap_and_seen_from_its_last_on():
    plan, ids = make_plan(LAYER, LAYER, page_size=8), list(range(30, 3, -1))
    manager, cache = kvjax.CacheManager(plan), kvjax.KVCache.create(plan)
    seq = manager.admit(ids)
    for start, end in ((0, 3), (3, 4), (4, 17), (17, 27)):
        step = manager.prepare([seq], end - start)
        with strict_promotion():
            cache, out = mean_of_rows(cache, step.inputs)
        manager.commit(step)
        np.testing.assert_allclose(out[1, : end - start], expected_means(ids)[start:end], rtol=1e-6)
    manager.truncate(seq, 26)
    manager.extend(seq, [90, 91])
    cache, out = mean_of_rows(cache, manager.prepare([seq], 28 - seq.num_computed).inputs)
    np.testing.assert_allclose(
        out[0, 27 - seq.num_computed], expected_means([*ids[:26], 90, 91])[-1]
    )


def test_replicas_compress_their_own_tokens():
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    plan, prompts = make_plan(tp=2, dp=2), [list(range(9)), list(range(20, 33))]
    mesh = jax.make_mesh((2, 2), ("dp", "tp"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    managers = [kvjax.CacheManager(plan) for _ in prompts]
    steps = [m.prepare([m.admit(ids)], len(ids)) for m, ids in zip(managers, prompts, strict=True)]
    _, out = mean_of_rows(kvjax.KVCache.create(plan, mesh=mesh), kvjax.stack_inputs(steps))
    for own, ids in zip(np.asarray(out).reshape(2, -1), prompts, strict=True):
        np.testing.assert_allclose(own[: len(ids)], expected_means(ids), rtol=1e-6)


def test_an_export_has_no_rows_past_its_length():
    plan, exports = make_plan(), []
    for earlier in (5, 6):
        manager, cache = kvjax.CacheManager(plan, weight_version="v"), kvjax.KVCache.create(plan)
        seq = manager.admit([1] * 6 + [earlier] * 9)
        cache, _ = mean_of_rows(cache, (step := manager.prepare([seq], 15)).inputs)
        manager.commit(step)
        manager.truncate(seq, 6)
        exports.append(Handover(manager, cache).export(cache, seq))
    assert exports[0] == exports[1]


def test_the_default_page_holds_whole_rows_and_bytes_are_as_planned():
    heavy = LayerSpec(HEADS, extra_roles=(Role("sums", HEADS, tokens_per_row=24, input_dim=1),))
    plan = make_plan(LAYER, heavy)
    assert plan.page_size == 48
    assert [group.name for group in plan.groups] == ["full", "window", "chunked0", "chunked1"]
    assert plan.bytes_per_token == 2 * 128 + 128 // 4 + 32 // 4 + 6
    cache = kvjax.KVCache.create(plan)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(cache)) == plan.total_bytes
    with pytest.raises(kvjax.PlanError, match="every 24 tokens, so page_size must be a multiple"):
        make_plan(heavy, page_size=16)
    with pytest.raises(InvalidArgumentError, match="layers 0 and 1 store role 'sums' differently"):
        mean_of_rows(cache, kvjax.StepInputs.empty(plan.buckets[0]))


@pytest.mark.parametrize("role", [SUMS, Role("index", IndexKeys(8, 8, block_size=4))])
def test_drafts_cannot_branch(role):
    plan = make_plan(LayerSpec(HEADS, extra_roles=(role,)), num_draft_tokens=2)
    manager = kvjax.CacheManager(plan)
    seq = manager.admit([1, 2])
    assert all(bucket.kind != "tree" for bucket in plan.buckets)
    with pytest.raises(kvjax.UnsupportedError, match="cannot branch"):
        manager.prepare([seq], 2, drafts=[[3, 4]], draft_parents=[[-1, -1]])
    manager.commit(manager.prepare([seq], 2, drafts=[[3, 4]], draft_parents=[[-1, 0]]), [2])
    assert seq.num_computed == 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Role("a", HEADS, tokens_per_row=4), "input_dim"),
        (lambda: Role("a", HEADS, input_dim=4), "input_dim"),
        (lambda: Role("a", HEADS, overlap_tokens=4), "overlap_tokens"),
        (lambda: dataclasses.replace(SUMS, retention=Retention("window", 8)), "keep all tokens"),
        (lambda: LayerSpec(HEADS, Retention("window", 8), extra_roles=(INDEX,)), "select from"),
        (lambda: LayerSpec(extra_roles=(SUMS, Role("sums_inputs", HEADS))), "is taken"),
        (lambda: LayerSpec(extra_roles=(SUMS, Role("i", IndexKeys(8, 8, "sums")))), "whole rows"),
        (
            lambda: LayerSpec(HEADS, extra_roles=(Role("i", IndexKeys(8, 6, block_size=4)),)),
            "top_k",
        ),
        (lambda: IndexKeys(8, 8, block_size=4, local_blocks=3), "local_blocks"),
    ],
)
def test_impossible_specs_are_refused(make, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make()


def test_calls_that_do_not_suit_the_role_are_refused():
    step = tiny_step([5], ModelSpec((LAYER,), 64))
    at, x = (step.cache, 0, step.batch), jnp.zeros((len(step.batch.positions), 2, 8))
    flat, weights = x.reshape(len(x), -1), x[..., 0]
    calls = {
        "use kvjax.compress": lambda: step.cache.write(0, step.batch, x, x, role="sums"),
        "use write": lambda: kvjax.compress(flat, summed, *at, role="attention"),
        "x must": lambda: kvjax.compress(x, summed, *at, role="sums"),
        "pass v": lambda: kvjax.compress(flat, lambda *a: summed(*a)[0], *at, role="sums"),
        "no keys and values": lambda: kvjax.attend(x, *at, role="index"),
        "take no window": lambda: kvjax.attend(x, *at, role="sums", window=2),
        "distinct roles": lambda: kvjax.attend(x, *at, role=("sums", "sums")),
        "is a dict": lambda: kvjax.attend(x, *at, role=("attention", "sums"), selected=weights),
        "weights": lambda: kvjax.select_tokens(x, *at, role="index"),
        "multiple of 4": lambda: kvjax.select_tokens(
            x, *at, role="index", weights=weights, top_k=6
        ),
        r"its roles are .*'index'": lambda: kvjax.select_tokens(x, *at, weights=weights),
    }
    for message, call in calls.items():
        with pytest.raises(InvalidArgumentError, match=message):
            call()


def test_deepseek_v4s_packed_page():
    rows = np.random.default_rng(0).normal(size=(4, 1, 512)).astype(np.float32)
    rows[0, 0, :64], rows[1, 0, :64], rows[2, 0, 64:128] = (
        0,
        448 / 8,
        np.nextafter(56, 57, dtype="f"),
    )
    blocks = rows[:, 0, :448].reshape(4, 7, 64).astype(np.float64)
    exponents = np.ceil(np.log2(np.maximum(np.abs(blocks).max(-1), 1e-4) / 448))
    values = (blocks / 2 ** exponents[..., None]).astype(ml_dtypes.float8_e4m3fn)
    rope = rows[:, 0, 448:].astype(ml_dtypes.bfloat16)
    page = np.hstack([values.reshape(4, -1).view(np.uint8), rope.view(np.uint8)]).tobytes()
    page += np.pad(exponents + 127, [(0, 0), (0, 1)]).astype(np.uint8).tobytes()

    layer = LayerSpec(MLA(448, 64, rope_in_value=True))
    plan = make_plan(layer, kv_dtype="fp8_e4m3", page_size=4)
    pool = kvjax.KVCache.create(plan).pools[0].set_kv_buffer(0, np.arange(4, 8), rows)
    assert plan.bytes_per_token == 584
    assert np.asarray(pool.buffers[0][1]).tobytes() == page
    decoded = (values.astype(np.float64) * 2 ** exponents[..., None]).reshape(4, -1)
    for read in pool.read(0, np.arange(4, 8)):
        np.testing.assert_array_equal(
            np.float64(read[:, 0]), np.hstack([decoded, np.float64(rope)])
        )


def test_torch_packs_the_same_bytes():
    torch = pytest.importorskip("torch")
    from kvjax.torch_compat.array_ops import TORCH_OPS

    rows, number = np.random.default_rng(0).normal(size=(9, 1, 144)).astype("f"), FP8PowerRow(128)
    (ours,), (theirs,) = number.encode(JAX_OPS, rows), number.encode(TORCH_OPS, torch.tensor(rows))
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(
        np.float32(number.decode(JAX_OPS, [ours], 144)),
        number.decode(TORCH_OPS, [theirs], 144).float(),
    )
