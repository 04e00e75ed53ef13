import functools
import gc
import weakref

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh

import kvjax
from kvjax.errors import InvalidArgumentError, LeaseError, UnsupportedError
from kvjax.torch_compat import (
    Lease,
    Loan,
    SGLangAllocator,
    SGLangPool,
    TorchKVCache,
    from_torch,
    page_major_buffers,
    to_torch,
    vllm_kv_caches,
)
from tests.support import specs
from tests.support.torch_caches import DEVICE, needs_cpu, same_bytes, small_plan


@functools.partial(jax.jit, donate_argnums=0)
def double(cache):
    return jax.tree.map(lambda leaf: 2 * leaf, cache)


def keys(cache):
    return cache.pools[0].buffers[0]


@pytest.fixture
def cache():
    return kvjax.KVCache.create(small_plan())


def test_every_reader_sees_what_torch_wrote_or_is_refused(cache):
    """Print an array, export it, modify it in torch, and hand it back."""
    assert "7" not in repr(keys(cache))
    address = keys(cache).unsafe_buffer_pointer()
    with Lease(cache) as lease:
        lease.views.pages(0, "k").fill_(7)
    assert "7" in repr(keys(lease.cache))
    with pytest.raises(RuntimeError, match="deleted"):
        np.asarray(keys(cache))
    with pytest.raises(InvalidArgumentError, match="donated"):
        Lease(cache)
    cache = double(lease.cache)
    assert keys(cache).unsafe_buffer_pointer() == address
    assert np.asarray(keys(cache))[0, 0, 0, 0] == 14


@pytest.mark.parametrize(
    ("take", "name"),
    [
        (lambda views: views.pages(1, "v"), "'v' of layer 1"),
        (lambda views: views.page_table(), "the table 'full'"),
        (lambda views: SGLangPool(views).get_key_buffer(1), "'k' of layer 1"),
        (lambda views: vllm_kv_caches(views, {"a": 1})["a"][0], "'k' of layer 1"),
        (lambda views: page_major_buffers(views)[1], "'v' of pool"),
    ],
)
def test_a_view_that_outlives_its_lease_raises_and_names_itself(cache, take, name):
    address = keys(cache).unsafe_buffer_pointer()
    with Lease(cache) as lease:
        view = take(lease.views)
    uses = [
        lambda: view[0],
        lambda: view.fill_(1),
        lambda: view.shape,
        lambda: view.data_ptr(),
        lambda: torch.cat([torch.zeros(1), view]),
        lambda: torch.ones(1, out=view),
        lambda: from_torch(view),
    ]
    for use in uses:
        with pytest.raises(LeaseError, match=f"{name}.* has outlived its lease"):
            use()
    assert name in repr(view)
    with pytest.raises(LeaseError, match="lease has ended"):
        take(lease.views)
    assert keys(double(lease.cache)).unsafe_buffer_pointer() == address


@pytest.mark.parametrize(
    ("derive", "name"),
    [
        (lambda view: view[3], "'k' of layer 1"),
        (lambda view: view.detach(), "'k' of pool"),
        (torch.utils.dlpack.to_dlpack, "'k' of layer 1"),
    ],
)
def test_a_slice_that_outlives_the_lease_keeps_it_open(cache, derive, name):
    address = keys(cache).unsafe_buffer_pointer()
    with pytest.raises(LeaseError, match=f"made from {name}"), Lease(cache) as lease:
        kept = derive(lease.views.pages(1, "k").fill_(3))
    with pytest.raises(LeaseError, match="still holds"):
        _ = lease.cache
    del kept
    cache = double(lease.close())
    assert keys(cache).unsafe_buffer_pointer() == address
    assert np.asarray(keys(cache)).max() == 6


def test_an_error_in_the_block_is_not_hidden_by_the_views_it_keeps_alive(cache):
    def fail(page):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught, Lease(cache) as lease:
        fail(lease.views.pages(0, "k")[1])
    assert "cannot end" in caught.value.__notes__[0]
    del caught
    assert lease.close() is lease.cache


def test_a_view_serves_the_next_lease_only_if_nobody_kept_or_reshaped_it(cache):
    with Lease(cache) as first:
        identity = id(first.views.pages(0, "k"))
        first.views.pages(0, "v").transpose_(0, 1)
        kept = first.views.pages(1, "k")
    with Lease(double(first.cache)) as second:
        assert id(second.views.pages(0, "k")) == identity
        assert (
            second.views.pages(0, "v").shape == second.views.pages(1, "k").shape == (17, 4, 2, 16)
        )
        for stale in (lambda: kept[0], lambda: first.views.pages(0, "k")):
            with pytest.raises(LeaseError):
                stale()


def test_views_keep_the_memory_of_a_lease_that_is_never_ended_and_no_other(cache):
    lease = Lease(cache)
    view, array = lease.views.pages(0, "k"), weakref.ref(keys(lease._cache))
    del lease
    gc.collect()
    assert array().unsafe_buffer_pointer() == view.data_ptr()
    del view
    array = [array, weakref.ref(keys(Lease(kvjax.KVCache.create(small_plan())).close()))]
    gc.collect()
    assert [ref() for ref in array] == [None, None]


def test_views_work_in_and_out_of_inference_mode(cache):
    with Lease(cache) as lease:
        with torch.inference_mode():
            view = lease.views.pages(0, "k").add_(1)
        view += 1
        with torch.inference_mode():
            lease.close()
    assert np.asarray(keys(lease.cache)).max() == 2


def test_an_allocator_at_page_size_1_does_not_hold_the_lease():
    plan = small_plan(page_size=1)
    manager = kvjax.CacheManager(plan)
    with Lease(kvjax.KVCache.create(plan)) as lease:
        allocator = SGLangAllocator(manager, lease.views)
        slots, rows, _ = allocator.alloc_for_extend([manager.admit([5, 6, 7])])
    assert (
        np.asarray(lease.cache.tables[0].req_to_token)[rows.item(), :3].tolist() == slots.tolist()
    )


def test_a_raw_view_of_the_pool_refuses_the_lease_before_anything_changes(cache):
    tensor = to_torch(keys(cache))
    with pytest.raises(LeaseError, match="to_torch"):
        Lease(cache)
    del tensor
    assert Lease(cache).close().plan is cache.plan


@needs_cpu
def test_a_copy_that_a_numpy_view_forces_is_reported(cache, caplog):
    view = np.asarray(keys(cache))
    with Lease(cache) as lease:
        lease.views.pages(0, "k").fill_(1)
    assert "XLA copied" in caplog.text
    assert (view.max(), np.asarray(keys(lease.cache)).max()) == (0, 1)


def test_a_sharded_cache_is_leased_shard_by_shard():
    plan = small_plan(tp=2, dp=2, platform="cpu")
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("dp", "tp"))
    cache = kvjax.KVCache.create(plan, mesh=mesh)
    addresses = {s.device: s.data.unsafe_buffer_pointer() for s in keys(cache).addressable_shards}
    with Lease(cache) as lease:
        with pytest.raises(InvalidArgumentError, match=r"lease\.shards"):
            _ = lease.views
        for device, views in lease.shards.items():
            assert views.pages(0, "k").fill_(device.id).data_ptr() == addresses[device]
    assert keys(lease.cache).sharding == keys(cache).sharding
    by_replica = np.asarray(keys(lease.cache)).reshape(2, -1, 4, 2, 16)
    assert by_replica[:, 0, 0, :, 0].tolist() == [[0, 1], [2, 3]]


def test_what_cannot_be_leased_is_refused(cache):
    with pytest.raises(InvalidArgumentError, match="must be a KVCache"):
        Lease(keys(cache))
    with pytest.raises(InvalidArgumentError, match="outside jit"):
        jax.eval_shape(Lease, cache)
    plan = small_plan(platform="tpu-v6e")
    for share in (lambda: Lease(kvjax.KVCache.create(plan)), lambda: TorchKVCache.create(plan)):
        with pytest.raises(UnsupportedError, match="packed layout"):
            share()


def test_jax_reads_a_cache_that_torch_owns_in_place():
    plan = small_plan(specs.model(specs.FULL, specs.RECURRENT, specs.CROSS), kv_dtype="fp8_e4m3")
    views = TorchKVCache.create(plan, device=DEVICE)
    state = views.pages(1, "temporal").normal_()
    views.scales(0).fill_(3)
    with Loan(views) as loan:
        assert sum(leaf.nbytes for leaf in jax.tree.leaves(loan.cache)) == plan.total_bytes
        lent = loan.cache.pools[plan.routes[1]["state"].pool].buffers[-1]
        assert lent.unsafe_buffer_pointer() == state.data_ptr()
        assert same_bytes(state, lent)
        assert np.asarray(loan.cache.pools[0].scales)[0].tolist() == [3, 3]
        with pytest.raises(LeaseError, match="on loan"):
            views.pages(0, "k")
    assert lent.is_deleted()
    assert views.pages(1, "temporal") is state


def test_a_loan_refuses_writes_that_torch_would_not_see():
    views = TorchKVCache.create(small_plan(), device=DEVICE)
    view = views.pages(0, "k").fill_(1)
    undonated = jax.jit(double.__wrapped__)
    with pytest.raises(LeaseError, match="wrote to a copy of 'k'"), Loan(views) as loan:
        loan.cache = undonated(loan.cache)
    assert view.max() == 1
    with Loan(views, copy=True) as loan:
        loan.cache = undonated(loan.cache)
    assert view.min() == 2
    with pytest.raises(LeaseError, match="was donated"), Loan(views) as loan:
        loan.cache.release()
    assert views.pages(0, "k").min() == 2
