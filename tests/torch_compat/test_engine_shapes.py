"""The shapes and methods that SGLang, vLLM and the Ascend back ends expect."""

import types

import numpy as np
import pytest
import torch

import kvjax
from kvjax import MHA, MLA, InvalidArgumentError, LayerSpec, OutOfPagesError, UnsupportedError
from kvjax.manager import split_page_table
from kvjax.torch_compat import (
    Lease,
    Loan,
    SGLangAllocator,
    SGLangPool,
    TorchKVCache,
    TorchPages,
    attend,
    carve_states,
    page_major_buffers,
    vllm_kv_caches,
)
from tests.support import specs
from tests.support.torch_caches import DEVICE, on_host, random, small_plan

SLOTS = 68
LOC = torch.tensor([9, 4, 67])


def make_views(*layers, **options):
    return TorchKVCache.create(small_plan(specs.model(*layers), **options), device=DEVICE)


def test_sglang_buffers_are_views_that_jax_reads():
    plan = small_plan(specs.model(*[LayerSpec(MHA(2, 16, 8))] * 2), kv_dtype="bf16")
    k, v = random(3, 2, 16, dtype=torch.bfloat16), random(3, 2, 8, dtype=torch.bfloat16)
    cache = kvjax.KVCache.create(plan)
    infos = cache.pools[0].get_contiguous_buf_infos()
    with Lease(cache) as lease:
        pool = SGLangPool(lease.views)
        keys, values = pool.get_kv_buffer(1)
        pool.set_kv_buffer(types.SimpleNamespace(layer_id=1), LOC, k, v)
        assert (keys.shape, values.shape) == ((SLOTS, 2, 16), (SLOTS, 2, 8))
        assert torch.equal(keys[LOC], k)
        assert not pool.get_key_buffer(0).any()
        assert pool.get_contiguous_buf_infos() == infos
        assert pool.get_kv_size_bytes() == (2 * keys.nbytes, 2 * values.nbytes)
    assert np.array_equal(lease.cache.pools[0].read(1, LOC.numpy())[1], on_host(v))


def test_the_router_writes_each_layer_at_its_own_groups_slots():
    window = LayerSpec(specs.HEADS, retention=kvjax.Retention("window", 8))
    views, x = make_views(specs.FULL, window, specs.RECURRENT), random(3, 2, 16)
    router = SGLangPool(views).layer_router
    assert router.sub_pools() == (("full", (0,), None), ("window", (1,), 8))
    assert (router.routes_to("window"), router.routes_to("swa")) == (True, False)
    loc = types.SimpleNamespace(loc=LOC, full_loc=None, window_locs={})
    loc.window_locs["window"] = LOC // 4 + 4
    for layer, slots in enumerate((LOC, LOC // 4 + 4)):
        router.layer(layer).store(layer, loc, x, -x)
        assert torch.equal(router.read(layer).value()[slots], -x)
    loc.window_locs = None
    with pytest.raises(InvalidArgumentError, match="group='window'"):
        router.layer(1).store(1, loc, x, x)
    with pytest.raises(InvalidArgumentError, match="keeps no keys"):
        router.layer(2)


def test_fp8_scales_saturate_and_become_the_layers():
    views = make_views(specs.FULL, specs.FULL, kv_dtype="fp8_e4m3")
    pool, x = SGLangPool(views), torch.full((3, 2, 16), 1000.0, device=DEVICE)
    pool.set_kv_buffer(1, LOC, x, x, 1.0, torch.tensor(4.0, device=DEVICE))
    assert [each.float()[9, 0, 0] for each in pool.get_kv_buffer(1)] == [448, 256]
    assert views.read(1, LOC, "v").max() == 1024
    assert (x == 1000).all()
    for k_scale, v_scale, cache_v in ((2.0, 0.0, x), (2.0, 2.0, None)):
        with pytest.raises(InvalidArgumentError):
            pool.set_kv_buffer(1, LOC, x, cache_v, k_scale, v_scale)
    assert [views.scales(layer).tolist() for layer in (0, 1)] == [[1, 1], [1, 4]]


@pytest.mark.parametrize("kv_dtype", ["float32", "fp4"])
def test_mla_keys_are_rows_and_values_their_latents(kv_dtype):
    pool = SGLangPool(make_views(LayerSpec(MLA(32, 16)), kv_dtype=kv_dtype))
    latent, rope = (random(3, 1, width).round().clamp(-4, 4) for width in (32, 16))
    pool.set_mla_kv_buffer(0, LOC, latent, rope)
    keys, values = pool.get_kv_buffer(0)
    assert torch.equal(keys[LOC].float(), torch.cat([latent, rope], -1))
    assert torch.equal(values[LOC].float(), latent)
    assert (keys.data_ptr() == values.data_ptr()) == (kv_dtype != "fp4")
    pool.set_kv_buffer(0, LOC, -keys[LOC], values[LOC])
    got = pool.get_mla_kv_buffer(0, LOC, torch.float16)
    assert all(map(torch.equal, got, (-latent.half(), -rope.half())))


def test_an_index_page_holds_all_keys_and_then_all_scales():
    views = make_views(LayerSpec(MLA(512, 64, 128, 8)), kv_dtype="fp8_e4m3")
    pool, scale = SGLangPool(views), torch.tensor([0.5, 2.0, 8.0], device=DEVICE)
    key = random(3, 128).to(torch.float8_e4m3fn)
    pool.set_index_k_scale_buffer(0, LOC, key, scale)
    page = pool.get_index_k_with_scale_buffer(0)[2]
    assert torch.equal(page[128:256], key[0].view(torch.uint8))
    assert page[4 * 128 :].view(torch.float32).tolist() == [0, 0.5, 0, 0]
    pages = torch.tensor([[1, 2], [2, 0]])
    keys, scales = pool.get_index_k_scale_buffer(0, torch.tensor([6, 2]), pages, 8, 6)
    assert torch.equal(keys[[5, 0, 7]], key.view(torch.uint8)[[0, 1, 0]])
    assert scales.view(torch.float32).flatten().tolist() == [2, 0, 0, 0, 0, 0.5, 0, 0.5]
    assert pool.get_kv_size_bytes() == sum(each.total_bytes for each in views.plan.pools)
    assert torch.equal(views.read(0, LOC, "index"), key.float() * scale[:, None])
    assert [each.shape[-1] for each in pool.get_kv_buffer(0)] == [656, 512]


def test_moves_read_before_they_write_in_every_layer_and_buffer():
    views = make_views(*[LayerSpec(MHA(2, 16, 16, heavy_channel_num=4))] * 2, specs.RECURRENT)
    pool = SGLangPool(views)
    buffers = [get(i) for i in (0, 1) for get in (pool.get_value_buffer, pool.get_label_buffer)]
    before = [each.normal_().clone() for each in buffers]
    pool.move_kv_cache(LOC.roll(1), LOC)
    for old, new in zip(before, buffers, strict=True):
        old[LOC.roll(1)] = old[LOC]
        assert torch.equal(old, new)
    state = pool.mamba2_layer_cache(2)
    state.temporal[1] = state.conv[0][1] = 5
    pool.move_kv_cache([2, -1], [1, 1], group=views.plan.routes[2]["state"].group)
    assert state.temporal[:3].flatten(1).amax(1).tolist() == [0, 5, 5]
    assert state.conv[0][2].min() == 5


@pytest.mark.parametrize("page_size", [1, 4])
def test_the_token_table_follows_prefill_decode_reuse_and_release(page_size):
    views = make_views(specs.FULL, page_size=page_size, num_draft_tokens=2)
    manager, pool = kvjax.CacheManager(views.plan), SGLangPool(views)
    allocator = SGLangAllocator(manager, views)
    table = allocator.req_to_token

    def run(allocation, **accepted):
        slots, rows, batch = allocation
        x = batch.token_ids.float()[:, None, None].expand(-1, 2, 16)
        pool.set_kv_buffer(0, slots, x, x)
        manager.commit(batch.step, **accepted)
        for row, seq in zip(rows, batch.step.seqs, strict=True):
            stored = pool.get_key_buffer(0)[table[row, : seq.num_tokens], 0, 0]
            assert stored.tolist() == seq.token_ids.tolist()

    seqs = [manager.admit(range(1, 11)), manager.admit([7, 8, 9])]
    run(allocator.alloc_for_extend(seqs))
    seqs += manager.fork(seqs[0])
    for token in range(20, 23):
        manager.append(seqs, [token, token + 10, token + 20])
        run(allocator.alloc_for_decode(seqs))
    manager.append(seqs, [1, 2, 3])
    verify = allocator.alloc_for_decode(seqs, 3)
    assert len(verify.out_cache_loc.unique()) == 9
    run(verify, accepted=[0, 0, 0])
    too_long = manager.admit([99] * 60)
    with pytest.raises(OutOfPagesError):
        allocator.alloc_for_extend([too_long])
    for seq in (*seqs, too_long, too_long):
        allocator.release_kv_cache(seq)
    again = manager.admit([*range(1, 9), 50])
    assert again.num_cached == 8
    run(allocator.alloc_for_extend([again]))
    manager.audit()


def test_vllm_tensors_by_layer_name():
    both = LayerSpec(specs.HEADS, state=specs.STATE)
    views = make_views(specs.FULL, LayerSpec(shares_kv_with=0), both, LayerSpec(MLA(32, 16)))
    names = {"a": 0, "shared": 1, "mixer": (2, "state"), "b": (2, "attention"), "mla": 3}
    caches = vllm_kv_caches(views, names, block_size=2)
    assert [each.shape for each in caches["a"]] == [(34, 2, 2, 16)] * 2
    assert caches["mla"].shape == (34, 2, 48)
    assert [each.shape[1:] for each in caches["mixer"]] == [(24, 3), (4, 4, 4)]
    assert caches["shared"][1].data_ptr() == caches["a"][1].data_ptr() != caches["b"][1].data_ptr()

    manager = kvjax.CacheManager(views.plan)
    step = manager.prepare([manager.admit([1] * 3), manager.admit([2] * 7)], [3, 7])
    batch, group = (
        views.begin(step),
        views.plan.groups[views.plan.routes[0]["attention"].group].name,
    )
    assert batch.query_start_loc.tolist() == [0, 3, 10]
    caches["a"][1].flatten(0, 1)[batch.slot_mapping[group]] = (v := random(10, 2, 16))
    blocks = split_page_table(on_host(batch.block_table[group]), 4, 2)[1].tolist()
    stacked = vllm_kv_caches(views, {"a": 0}, block_size=2, stacked=True)["a"]
    assert torch.equal(stacked[1, blocks].flatten(0, 1)[:7], v[3:])
    with pytest.raises(InvalidArgumentError, match=r"Give \(layer, role\)"):
        vllm_kv_caches(views, {"both": 2})
    with pytest.raises(InvalidArgumentError, match="must divide"):
        vllm_kv_caches(views, names, block_size=3)


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8_e4m3"])
def test_joined_keys_and_values_attend_and_are_stored_like_any_others(kv_dtype, tmp_path):
    spec = specs.model(*[LayerSpec(MHA(2, 64, 32))] * 2)
    plan, outputs = small_plan(spec, kv_dtype=kv_dtype), []
    k, v, q = (random(9, 2, n, seed=i, dtype=torch.bfloat16) for i, n in enumerate((64, 32, 64)))
    for joined_kv, cached in ((True, 0), (False, 8), (True, 8)):
        views = TorchKVCache.create(plan, device=DEVICE, joined_kv=joined_kv)
        manager = kvjax.CacheManager(plan, weight_version="v")
        options = {"prefetch_policy": "wait_complete", "prefetch_threshold": 1, "load_threshold": 1}
        with kvjax.Tiers(
            manager, views, storage=tmp_path, device_pages=TorchPages(views), **options
        ) as tiers:
            seq = manager.admit(range(9))
            tiers.sync(views, wait=True)
            assert seq.num_cached == cached
            batch = views.begin(manager.prepare([seq], 9 - cached))
            views.write(1, batch.slot_mapping["full"], k=k[cached:], v=v[cached:])
            outputs.append(attend(q[cached:], views, 1, batch)[-1])
            manager.commit(batch.step)
            tiers.flush(views)
    torch.testing.assert_close(outputs[1:], outputs[:1] * 2, atol=0.02, rtol=0)
    both = vllm_kv_caches(views, {"a": 1}, block_size=2)["a"]
    assert both.shape == (34, 2, 2, 96)
    halves = [views.pages(1, name).flatten(0, 1).float() for name in "kv"]
    assert torch.equal(both.float().transpose(1, 2).flatten(0, 1), torch.cat(halves, -1))
    with pytest.raises(UnsupportedError, match="joined_kv"):
        Loan(views)


def test_states_must_have_arrays_of_their_own():
    with pytest.raises(UnsupportedError, match="fixed_state_pool=True"):
        make_views(specs.FULL, specs.RECURRENT, fixed_state_pool=False)


def test_page_major_buffers():
    views, x = make_views(specs.FULL, specs.FULL), random(3, 2, 16)
    views.write(1, LOC, k=x, v=-x)
    stacked = page_major_buffers(views, stacked=True)
    assert stacked.shape == (2, 2, 17, 4, 2, 16)
    assert torch.equal(stacked[:, 1, 2, 1], torch.stack([x[0], -x[0]]))
    with Lease(kvjax.KVCache.create(views.plan)) as lease:
        with pytest.raises(UnsupportedError, match="one allocation") as caught:
            page_major_buffers(lease.views, stacked=True)
        del caught
    views = make_views(LayerSpec(MLA(32, 16, 8, 4, fp8_index=False)))
    latent, rope, index = page_major_buffers(views)
    assert [each.shape for each in (latent, rope, index)] == [(1, 17, 4, 1, n) for n in (32, 16, 8)]
    rope[0, 2, 1] = 1
    assert views.read(0, LOC[:1], "kv").flatten().tolist() == [0] * 32 + [1] * 16


def test_states_are_carved_one_whole_state_after_another():
    raw, dtypes = torch.zeros(100, dtype=torch.int8, device=DEVICE), [torch.bfloat16, torch.float32]
    conv, temporal = carve_states(raw, 4, [(3,), (2, 2)], dtypes)
    assert (conv.shape, temporal.shape) == ((4, 3), (4, 2, 2))
    assert [conv.dtype, temporal.dtype] == dtypes
    assert [conv.data_ptr(), temporal.data_ptr()] == [raw.data_ptr(), raw.data_ptr() + 24]
    for message, num_blocks in {"take 110 bytes": 5, "start at byte 18": 3}.items():
        with pytest.raises(InvalidArgumentError, match=message):
            carve_states(raw, num_blocks, [(3,), (2, 2)], dtypes)
