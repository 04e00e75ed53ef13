"""Both frameworks at work on one device. What concerns CUDA alone is skipped without it."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import kvjax
from kvjax.torch_compat import (
    Lease,
    Loan,
    SGLangPool,
    TorchKVCache,
    TorchPages,
    from_torch,
    to_torch,
    vllm_kv_caches,
)
from tests.support.torch_caches import DEVICE, ON_GPU, needs_gpu, on_host, random, small_plan

ROUNDS = 500
STREAMS = ["default", pytest.param("side", marks=needs_gpu)]


def on_stream(name):
    return torch.cuda.stream(torch.cuda.Stream()) if name == "side" else contextlib.nullcontext()


def torch_delay(cycles=500_000):
    """Keep torch's stream busy, so that whatever does not wait for it runs too early."""
    if ON_GPU:
        torch.cuda._sleep(cycles)


def jax_delay(x):
    """`x`, but late. The factor is 1, which XLA cannot know."""
    if not ON_GPU:
        return x
    seed = x.ravel()[0].astype(jnp.float32) * 0 + jnp.arange(2**22, dtype=jnp.float32)
    return x * (jnp.sort(jnp.sin(seed))[0] < 2).astype(x.dtype)


late_increment = jax.jit(lambda x: jax_delay(x) + 1)


@functools.partial(jax.jit, donate_argnums=0)
def increment_keys(cache):
    k, v = cache.pools[0].buffers
    return cache.with_buffers(0, [k + jax_delay(k[0, 0, 0, 0] * 0 + 1), v])


def addresses(cache):
    return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(cache)]


@pytest.mark.parametrize("kv_dtype", ["float32", "float16", "bf16", "fp8_e4m3", "fp8_e5m2", "fp4"])
def test_pointers_are_equal_on_both_sides(kv_dtype):
    cache = kvjax.KVCache.create(small_plan(kv_dtype=kv_dtype))
    before = addresses(cache)
    with Lease(cache) as lease:
        names = [buffer.name for buffer in cache.plan.pools[0].buffers]
        seen = [lease.views.pages(0, name).data_ptr() for name in names]
        assert seen == before[: len(names)]
        assert lease.views.page_table().data_ptr() == before[-2]
        assert lease.views.pages(0, "k").device == DEVICE
    assert addresses(lease.cache) == before
    tensor = to_torch(lease.cache.pools[0].buffers[0])
    assert tensor.data_ptr() == from_torch(tensor).unsafe_buffer_pointer() == before[0]


@pytest.mark.parametrize("stream", STREAMS)
def test_alternating_writes_under_leases_lose_nothing(stream):
    cache = kvjax.KVCache.create(small_plan())
    before = addresses(cache)
    for _ in range(ROUNDS):
        cache = increment_keys(cache)
        with Lease(cache) as lease:
            keys = [lease.views.pages(layer, "k") for layer in range(2)]
            with on_stream(stream):
                old = [each.clone() for each in keys]
                torch_delay()
                for each, value in zip(keys, old, strict=True):
                    torch.add(value, 1, out=each)
        cache = lease.cache
    assert addresses(cache) == before
    assert (np.asarray(cache.pools[0].buffers[0]) == 2 * ROUNDS).all()


@pytest.mark.parametrize("stream", STREAMS)
def test_alternating_writes_to_shared_arrays_lose_nothing(stream):
    array, alive = jnp.zeros(4096), []
    with on_stream(stream):
        for _ in range(ROUNDS):
            tensor = to_torch(late_increment(array))
            old = tensor.clone()
            torch_delay()
            array = from_torch(torch.add(old, 1, out=tensor))
            alive.append(tensor)  # Letting go waits for the device, which would hide a race.
    assert (np.asarray(array) == 2 * ROUNDS).all()


@pytest.mark.parametrize("stream", STREAMS)
def test_alternating_writes_under_loans_lose_nothing(stream):
    views = TorchKVCache.create(small_plan(), device=DEVICE)
    keys = views.pages(1, "k")
    with on_stream(stream):
        for _ in range(ROUNDS):
            torch_delay()
            keys += 1
            with Loan(views, copy=not ON_GPU) as loan:
                loan.cache = increment_keys(loan.cache)
        assert (keys == 2 * ROUNDS).all()


@needs_gpu
def test_jax_waits_for_a_stream_only_through_from_torch():
    array = late_increment(jnp.zeros(4096)).block_until_ready()
    tensor = to_torch(array)
    late_increment(array).block_until_ready()
    with on_stream("side"):
        tensor += 1
        torch.cuda.synchronize()
        torch_delay(200_000_000)
        tensor += 1
        assert (np.asarray(late_increment(array)) == 3).all()
        assert (np.asarray(late_increment(from_torch(tensor))) == 4).all()


@needs_gpu
def test_memory_is_not_reused_under_a_queued_kernel():
    ones = jax.jit(lambda value: jnp.full(2**20, value))
    for _ in range(3):
        with on_stream("side"):
            tensor = to_torch(ones(1.0))
            torch_delay(50_000_000)
            total = tensor.sum()
            del tensor
            others = [ones(0.0) for _ in range(4)]
            assert total.item() == 2**20
        result = late_increment(from_torch(torch.ones(2**20, device=DEVICE)))
        others = [torch.zeros(2**20, device=DEVICE) for _ in others]
        assert (np.asarray(result) == 2).all()


def captured(action):
    if not ON_GPU:
        return action
    action()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        action()
    return graph.replay


def test_a_cuda_graph_goes_on_working_across_forks_and_tier_copies():
    plan = small_plan(kv_dtype="fp8_e4m3", max_total_tokens=32)
    views, manager = TorchKVCache.create(plan, device=DEVICE), kvjax.CacheManager(plan)
    slot = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    row = torch.zeros(1, 2, 16, device=DEVICE)
    replay = captured(lambda: SGLangPool(views).set_kv_buffer(1, slot, row, row))

    def run(seq):
        tiers.sync(views)
        while seq.num_computed < seq.num_tokens:
            batch = views.begin(manager.prepare([seq], 1))
            slot.copy_(batch.slot_mapping["full"])
            row.copy_(batch.token_ids)
            replay()
            manager.commit(batch.step)
        held = views.pages(1, "k").float()[batch.block_table["full"][0]]
        assert held[..., 0, 0].flatten()[: seq.num_tokens].tolist() == seq.token_ids.tolist()
        tiers.sync(views)

    with kvjax.Tiers(
        manager, views, host_ratio=4, load_threshold=1, device_pages=TorchPages(views)
    ) as tiers:
        first = manager.admit(range(1, 11))
        run(first)
        for token, seq in enumerate([*manager.fork(first), first]):
            manager.append([seq], [12 + token])
            run(seq)
            manager.release(seq)
        for prompt in ([2] * 32, range(1, 11)):
            run(seq := manager.admit(prompt))
            manager.release(seq)
        assert seq.num_cached == 8


@functools.partial(jax.jit, donate_argnums=0)
def forward(cache, inputs, q, k, v):
    cache, batch = cache.begin(inputs)
    cache = cache.write(1, batch, k, v)
    return cache, kvjax.attend(q, cache, 1, batch)


def flash_attention_3(q, k, v, batch):
    from benchmarks.gpu import peers

    ops = peers.flash_attention()
    if ops is None:
        pytest.skip("set KVJAX_FA3 to the path of vLLM's _vllm_fa3_C.abi3.so")
    return ops.fwd(
        *(q, k, v, None, None, None, None, batch.query_start_loc, None, None, None),
        *(batch.seq_lens, batch.max_query_len, batch.max_seq_len, batch.block_table["full"]),
        *[None] * 8,
        *(q.shape[-1] ** -0.5, True, -1, -1, 0.0, True, None, 0, None, 0, None, 1, 0, None),
    )[0]


def torch_attention(q, k, v, batch):
    outs = []
    queries = q.float().split(batch.query_start_loc.diff().tolist())
    for own, pages, length in zip(queries, batch.block_table["full"], batch.seq_lens, strict=True):
        keys, values = (x[pages].flatten(0, 1)[:length].float().transpose(0, 1) for x in (k, v))
        mask = torch.ones(len(own), length, dtype=torch.bool, device=DEVICE).tril(length - len(own))
        out = torch.nn.functional.scaled_dot_product_attention(
            own.transpose(0, 1), keys, values, mask, enable_gqa=True
        )
        outs.append(out.transpose(0, 1))
    return torch.cat(outs)


@pytest.mark.parametrize(
    "attention", [pytest.param(flash_attention_3, marks=needs_gpu), torch_attention]
)
def test_a_torch_kernel_on_the_pool_and_block_table_agrees_with_attend(attention):
    spec = kvjax.ModelSpec.dense(num_layers=2, num_kv_heads=2, head_dim=128, context_len=512)
    plan = small_plan(spec, kv_dtype="bf16", page_size=16, max_total_tokens=1024)
    cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan)

    seqs = [manager.admit(np.full(length, length)) for length in (200, 77, 150)]
    for seed, counts in enumerate([[130, 75, 33], [69, 1, 116], [1, 1, 1]]):
        step = manager.prepare(seqs, counts)
        q, k, v = (
            random(step.bucket.num_tokens, heads, 128, seed=3 * seed + i, dtype=torch.bfloat16)
            for i, heads in enumerate((8, 2, 2))
        )
        cache, expected = forward(cache, step.inputs, *map(on_host, (q, k, v)))
        expected = np.asarray(expected, np.float32)[: step.num_tokens]
        with Lease(cache) as lease:
            batch = lease.views.begin(step)
            pages = vllm_kv_caches(lease.views, {"attn": 1})["attn"]
            out = on_host(attention(q[: step.num_tokens], *pages, batch).float())
        cache = lease.cache
        manager.commit(step)
        error = np.linalg.norm(out - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        print(f"{attention.__name__}, {counts}: worst relative error {error.max():.2e}")
        assert error.max() < 0.02
