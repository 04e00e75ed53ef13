"""fp8 scales cannot change under stored rows, whichever way torch changes them."""

import pytest
import torch

import kvjax
from kvjax import MHA, InvalidArgumentError, LayerSpec, ModelSpec, Retention
from kvjax.torch_compat import Lease, SGLangPool, TorchKVCache, TorchPages
from tests.support.torch_caches import DEVICE

LAYERS = (LayerSpec(MHA(1, 8, 8)), LayerSpec(MHA(1, 8, 8), Retention("window", 8)))
PLAN = kvjax.plan(ModelSpec(LAYERS, 32), max_total_tokens=64, page_size=4, kv_dtype="fp8_e4m3")
SLOTS, ROWS = torch.tensor([4, 5]), torch.full((2, 1, 8), 3.0)


@pytest.mark.parametrize("call", ["begin", "write", "read", "tiers"])
def test_the_next_call_undoes_a_change_through_a_view(call):
    views, manager = TorchKVCache.create(PLAN), kvjax.CacheManager(PLAN)
    (scales := views.scales(0)).fill_(0.5)
    views.write(0, SLOTS, k=ROWS, v=ROWS)
    with kvjax.Tiers(manager, views, device_pages=TorchPages(views)) as tiers:
        calls = {
            "begin": lambda: views.begin(manager.prepare([manager.admit([1])], 1)),
            "write": lambda: views.write(0, SLOTS + 2, k=ROWS, v=ROWS),
            "read": lambda: views.read(0, SLOTS, "k"),
            "tiers": lambda: tiers.sync(views),
        }
        scales[0] = 2
        with pytest.raises(InvalidArgumentError, match="have been put back"):
            calls[call]()
    assert torch.equal(views.read(0, SLOTS, "k").float(), ROWS)


def test_rows_that_another_kernel_wrote_count_too():
    views, manager = TorchKVCache.create(PLAN), kvjax.CacheManager(PLAN)
    seq = manager.admit(range(8))
    batch = views.begin(manager.prepare([seq], 4))
    views.pages(0, "v").view(torch.uint8)[batch.block_table["full"][0, 0]] = 1
    manager.commit(batch.step)
    views.scales(0).fill_(2)
    with pytest.raises(InvalidArgumentError, match="have been put back"):
        views.begin(manager.prepare([seq], 4))


def test_sglang_sets_each_layers_scale_with_its_first_rows_only():
    pool = SGLangPool(views := TorchKVCache.create(PLAN))
    for _ in range(2):
        pool.set_kv_buffer(0, SLOTS, ROWS, ROWS, 0.5, 0.5)
        pool.set_kv_buffer(1, SLOTS + 4, ROWS, ROWS, torch.tensor(2.0), torch.tensor(2.0))
    with pytest.raises(InvalidArgumentError, match="have been put back"):
        pool.set_kv_buffer(1, SLOTS + 4, 2 * ROWS, ROWS, 4.0, 2.0)
    assert views.scales(1).tolist() == [2, 2]
    assert torch.equal(views.read(1, SLOTS + 4, "k").float(), ROWS)


def test_a_lease_does_not_end_with_changed_scales():
    lease = Lease(kvjax.KVCache.create(PLAN))
    lease.views.write(0, SLOTS.to(DEVICE), k=ROWS.to(DEVICE), v=ROWS.to(DEVICE))
    lease.views.scales(0).fill_(2)
    with pytest.raises(InvalidArgumentError, match="have been put back"):
        lease.close()
    assert (lease.close().pools[0].scales == 1).all()
