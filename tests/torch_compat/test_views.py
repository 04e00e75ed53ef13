"""torch's reads, writes and step changes against those of the JAX pools."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import torch

import kvjax
from kvjax import MHA, MLA, InvalidArgumentError, LayerSpec, Retention, SequenceError
from kvjax.planning.number_formats.fp4 import FP4
from kvjax.torch_compat import Lease, TorchKVCache, TorchPages, page_major_buffers
from kvjax.torch_compat.array_ops import TORCH_OPS
from tests.support import specs
from tests.support.torch_caches import DEVICE, on_host, random, same_bytes, small_plan

NSA = MLA(160, 16, index_head_dim=128, index_topk=4)
FORMATS = {
    "bf16": (MHA(2, 16, 32), "bf16"),
    "e4m3": (MHA(2, 16, 32, heavy_channel_num=4), "fp8_e4m3"),
    "e5m2": (MHA(2, 16, 32), "fp8_e5m2"),
    "fp4": (MHA(2, 16, 32), "fp4"),
    "mla-e4m3": (MLA(32, 16), "fp8_e4m3"),
    "mla-fp4": (MLA(32, 16), "fp4"),
    "nsa-packed": (NSA, "fp8_e4m3"),
    "nsa-plain": (dataclasses.replace(NSA, fp8_index=False), "bf16"),
}

begin = jax.jit(kvjax.KVCache.begin)


def assert_same_pools(views, cache):
    with Lease(jax.tree.map(jax.numpy.copy, cache)) as lease:
        for pool, layout in enumerate(cache.plan.pools):
            for buffer in layout.buffers:
                ours, theirs = (
                    on_host(each.memory.buffer(pool, buffer.name)[:, 1:])
                    for each in (views, lease.views)
                )
                assert ours.tobytes() == theirs.tobytes(), buffer.name


@pytest.mark.parametrize(("shape", "kv_dtype"), FORMATS.values(), ids=FORMATS)
def test_torch_and_jax_store_the_same_bytes_and_read_the_same_numbers(shape, kv_dtype):
    plan = small_plan(specs.model(*[LayerSpec(shape)] * 2), kv_dtype=kv_dtype)
    cache, views = kvjax.KVCache.create(plan), TorchKVCache.create(plan, device=DEVICE)
    manager = kvjax.CacheManager(plan)
    if plan.pools[0].scale_shape:
        is_latent = isinstance(shape, MLA)
        cache = cache.with_scales([1, 0.5], None if is_latent else [1, 4])
        views.scales(1).copy_(torch.tensor([0.5, 0.5 if is_latent else 4]))
    step = manager.prepare([manager.admit([1] * 9), manager.admit([2] * 5)], [9, 5])
    values = {
        name: random(16, *row, seed=seed) * 10 ** random(16, *[1] * len(row), seed=9).clamp(-3, 5)
        for seed, (name, row) in enumerate((f.name, f.shape) for f in plan.pools[0].fields.values())
    }
    for x in values.values():
        x[0], x[1] = 0, 1e6

    @jax.jit
    def through_jax(cache, inputs, given):
        cache, batch = cache.begin(inputs)
        k, extras = given.get("k", given.get("kv")), ("label", "index")
        label, index = map(given.get, extras)
        cache = cache.write(1, batch, k, given.get("v"), label=label, index_key=index)
        return cache, cache.pools[0].read(1, batch.slots[0])[0]

    cache, expected = through_jax(cache, step.inputs, jax.tree.map(on_host, values))
    slots = views.begin(step).slot_mapping["full"]
    views.write(1, torch.nn.functional.pad(slots, (0, 2), value=-1), **values)
    assert_same_pools(views, cache)
    read = views.read(1, slots, next(iter(values))).float()
    np.testing.assert_allclose(on_host(read), np.float32(expected[:14]), rtol=2**-8)
    assert read.isfinite().all()
    if "index" in values:
        index = values["index"][:14]
        error = (views.read(1, slots, "index") - index).abs().amax(1)
        assert (error <= index.abs().amax(1) / 16).all()


def test_fp4_rounds_ties_away_from_zero():
    block = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.1, -6, *[0] * 6]
    packed, scale = FP4().encode(TORCH_OPS, torch.tensor([block, [0] * 16], device=DEVICE))
    assert bytes(packed[0].tolist()).hex() == "17325476f8000000"
    assert scale.tolist() == [[127], [94]]
    with_nan = FP4().encode(TORCH_OPS, torch.tensor([torch.nan, *block[1:]], device=DEVICE))
    assert not FP4().decode(TORCH_OPS, with_nan, 16).isfinite().any()


@pytest.mark.parametrize(
    ("layers", "kv_dtype"),
    [
        ([specs.FULL, LayerSpec(specs.HEADS, Retention("window", 6))], "fp4"),
        ([LayerSpec(NSA)] * 2, "fp8_e4m3"),
    ],
    ids=["window", "nsa"],
)
def test_begin_applies_forks_and_accepted_tree_paths_as_jax_does(layers, kv_dtype):
    plan = small_plan(specs.model(*layers), kv_dtype=kv_dtype, num_draft_tokens=3)
    views, manager = TorchKVCache.create(plan, device=DEVICE), kvjax.CacheManager(plan)
    with Lease(kvjax.KVCache.create(plan)) as lease:
        for pool in range(len(plan.pools)):
            both = (page_major_buffers(each, pool) for each in (views, lease.views))
            for ours, theirs in zip(*both, strict=True):
                theirs.copy_(ours.random_(0, 100))
    cache, seen = lease.cache, set()

    def run(seqs, counts, accepted=None, **drafts):
        nonlocal cache
        step = manager.prepare(seqs, counts, **drafts)
        (cache, expected), batch = begin(cache, step.inputs), views.begin(step)
        assert_same_pools(views, cache)
        for index, group in enumerate(plan.groups):
            assert same_bytes(views.page_table(index), cache.tables[index].req_to_token)
            slots = np.asarray(expected.slots[index])[: step.num_tokens]
            assert batch.slot_mapping[group.name].tolist() == slots.tolist()
        assert batch.positions.tolist() == expected.positions.tolist()[: step.num_tokens]
        seen.update(
            kind for kind in ("copies", "moves") if getattr(step.inputs.unpack(), kind).any()
        )
        manager.commit(step, accepted)

    seqs = [manager.admit(range(1, 11))]
    run(seqs, 10)
    seqs += manager.fork(seqs[0])
    manager.append(seqs, [20, 21])
    run(seqs, 1, [[1, 2], [0]], drafts=[[3, 4, 5]] * 2, draft_parents=[[-1, -1, 1]] * 2)
    manager.append(seqs, [22, 23])
    run(seqs, 1)
    run([], [])
    assert seen == {"copies", "moves"}


def test_a_state_starts_at_zero_and_is_private_after_a_fork():
    plan = small_plan(specs.model(specs.RECURRENT, specs.FULL))
    views, manager = TorchKVCache.create(plan, device=DEVICE), kvjax.CacheManager(plan)
    states = views.pages(0, "temporal")
    states[1:] = torch.nan

    def add_tokens(seqs, count):
        batch = views.begin(manager.prepare(seqs, count))
        [slots] = batch.state_slots.values()
        states[slots] += batch.token_ids.view(len(seqs), -1).sum(1).view(-1, 1, 1, 1)
        manager.commit(batch.step)
        return states[slots, 0, 0, 0].tolist()

    seqs = [manager.admit([1, 2, 3, 4])]
    assert add_tokens(seqs, 4) == [10]
    seqs += manager.fork(seqs[0], 2)
    manager.append(seqs, [100, 200, 300])
    assert add_tokens(seqs, 1) == [110, 210, 310]
    assert add_tokens([manager.admit([1, 2, 3, 4, 5])], 1) == [15]


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8_e4m3"])
def test_pages_that_torch_stored_are_fetched_by_jax(kv_dtype, tmp_path):
    plan, prompt = small_plan(kv_dtype=kv_dtype), range(1, 14)
    views = TorchKVCache.create(plan, device=DEVICE)
    tiers = functools.partial(kvjax.Tiers, storage=tmp_path, prefetch_threshold=1)
    manager = kvjax.CacheManager(plan, weight_version="w")
    with tiers(manager, views, device_pages=TorchPages(views)) as writer:
        batch = views.begin(manager.prepare([manager.admit(prompt)], 13))
        views.write(1, batch.slot_mapping["full"], k=random(13, 2, 16), v=random(13, 2, 16))
        manager.commit(batch.step)
        assert writer.flush(views) is views
    cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan, weight_version="w")
    with tiers(manager, cache, prefetch_policy="wait_complete") as reader:
        seq = manager.admit(prompt)
        cache = reader.sync(cache, wait=True)
    assert seq.num_cached == 12
    with Lease(cache) as lease:
        pages = lease.views.begin(manager.prepare([seq], 1)).block_table["full"][0, :3]
        fetched = lease.views.pages(1, "v").float()[pages]
    assert torch.equal(fetched, views.pages(1, "v").float()[batch.block_table["full"][0, :3]])
    assert fetched.any()


def test_bad_input_is_refused_before_anything_is_written():
    plan = small_plan(specs.model(specs.FULL, specs.RECURRENT, LayerSpec(shares_kv_with=0)))
    views, k = TorchKVCache.create(plan, device=DEVICE), random(2, 2, 16)
    refusals = {
        "from 0 to 2": lambda: views.pages(3, "k"),
        "stores no keys and values": lambda: views.pages(1, "k"),
        "stores no recurrent state": lambda: views.pages(0, "temporal"),
        "and no 'kv'": lambda: views.write(0, [4, 5], k=k, kv=k),
        "and no 'index'": lambda: views.pages(0, "index"),
        "reads another layer's": lambda: views.write(2, [4, 5], k=k),
        r"v must be \[2, 2, 16\]": lambda: views.write(0, [4, 5], k=k, v=k[:1]),
        "floating-point": lambda: views.write(0, [4, 5], k=k, v=k.int()),
        "holds 68": lambda: views.write(0, [4, 68], k=k),
        "int32 or int64": lambda: views.write(0, [4.0, 5.0], k=k),
        "has no table": lambda: views.page_table(plan.routes[1]["state"].group),
        "not one of": lambda: views.page_table("other"),
        "another plan": lambda: views.begin(kvjax.CacheManager(small_plan()).prepare([], [])),
        "Say which": lambda: TorchPages(TorchKVCache.create(small_plan(tp=2))),
    }
    for message, call in refusals.items():
        with pytest.raises(InvalidArgumentError, match=message):
            call()
    assert not views.pages(0, "k").any()
    manager = kvjax.CacheManager(plan)
    manager.commit(step := manager.prepare([manager.admit([1])], 1))
    with pytest.raises(SequenceError, match="between prepare and commit"):
        views.begin(step)
