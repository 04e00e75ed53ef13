"""torch's views know on the host whether they are in step, and share that with JAX."""

import jax
import pytest

import kvjax
from kvjax import MHA, LayerSpec, ModelSpec, OutOfStepError, RecurrentState, StateTensor
from kvjax.torch_compat import Lease, Loan, TorchKVCache, TorchPages
from tests.support.torch_caches import DEVICE

STATE = LayerSpec(state=RecurrentState((StateTensor((1,), "float32"),), None))
SPEC = ModelSpec((LayerSpec(MHA(1, 8, 8)), STATE), 32)
PLAN = kvjax.plan(
    SPEC, max_total_tokens=64, page_size=4, max_running_requests=4, fixed_state_pool=True
)
begin = jax.jit(lambda cache, inputs: cache.begin(inputs)[0], donate_argnums=0)


@pytest.fixture
def started():
    views, manager = TorchKVCache.create(PLAN, device=DEVICE), kvjax.CacheManager(PLAN)
    seq = manager.admit(range(30))
    manager.commit(views.begin(manager.prepare([seq], 5)).step)
    return views, manager, seq


def test_new_views_need_a_reset(started):
    _, manager, seq = started
    views = TorchKVCache.create(PLAN)
    with pytest.raises(OutOfStepError, match="manager was not reset"):
        views.begin(manager.prepare([seq], 1))
    assert not views.page_table("full").any()
    manager.reset()
    manager.resume(seq)
    assert views.begin(manager.prepare([seq], 1)).positions.tolist() == [0]


def test_a_skipped_step_stops_later_steps_and_the_tiers(started):
    views, manager, seq = started
    manager.commit(manager.prepare([seq], 3))
    with pytest.raises(OutOfStepError, match="was skipped"):
        views.begin(manager.prepare([seq], 1))
    with kvjax.Tiers(manager, views, device_pages=TorchPages(views)) as tiers:
        with pytest.raises(OutOfStepError, match="was skipped"):
            tiers.sync(views)
        assert manager.stats().tiers.offloaded_pages == 0


def test_steps_out_of_order_and_a_second_manager_are_refused(started):
    views, manager, seq = started
    first, second = manager.prepare([seq], 1), manager.prepare([manager.admit([7])], 1)
    views.begin(second)
    with pytest.raises(OutOfStepError, match="out of order"):
        views.begin(first)
    other = kvjax.CacheManager(PLAN)
    views.begin(other.prepare([other.admit([8])], 1))
    with pytest.raises(OutOfStepError, match="second manager"):
        views.check(manager)


def test_a_recurrent_step_begins_once_unless_it_is_cancelled(started):
    views, manager, seq = started
    step = views.begin(manager.prepare([seq], 1)).step
    with pytest.raises(OutOfStepError, match="state twice"):
        views.begin(step)
    manager.cancel(step)
    views.begin(manager.prepare([seq], 1))
    with pytest.raises(OutOfStepError, match="state twice"):
        views.begin(manager.prepare([seq], 1))


def test_the_record_follows_a_lease():
    cache, manager = kvjax.KVCache.create(PLAN), kvjax.CacheManager(PLAN)
    seq = manager.admit(range(30))
    for _ in range(2):
        with Lease(cache) as lease:
            manager.commit(lease.views.begin(manager.prepare([seq], 2)).step)
        cache = begin(lease.cache, (step := manager.prepare([seq], 2)).inputs)
        manager.commit(step)
        cache.check(manager)
    manager.commit(manager.prepare([seq], 2))
    cache = begin(cache, manager.prepare([seq], 2).inputs)
    with pytest.raises(OutOfStepError, match="was skipped"):
        Lease(cache)


def test_the_record_follows_a_loan(started):
    views, manager, seq = started
    with Loan(views, copy=True) as loan:
        loan.cache = begin(loan.cache, (step := manager.prepare([seq], 2)).inputs)
        manager.commit(step)
    manager.commit(views.begin(manager.prepare([seq], 2)).step)
    manager.commit(manager.prepare([seq], 2))
    with pytest.raises(OutOfStepError, match="was skipped"), Loan(views, copy=True) as loan:
        loan.cache = begin(loan.cache, manager.prepare([seq], 2).inputs)
