"""A cache takes the steps of its own plan, and of no plan that merely has the same sizes."""

import dataclasses

import pytest

import kvjax
from kvjax import MHA, LayerSpec, ModelSpec, Retention

WINDOW = LayerSpec(MHA(1, 8, 8), Retention("window", 32))
FULL = LayerSpec(MHA(1, 8, 8))


def plan(first=WINDOW, causal=True, **options):
    sizes = {"max_total_tokens": 128, "max_window_tokens": 128, "max_running_requests": 4}
    spec = ModelSpec((first, FULL), 64, causal=causal)
    return kvjax.plan(spec, page_size=4, **sizes, **options)


def begin(cache_plan, manager_plan):
    manager = kvjax.CacheManager(manager_plan)
    step = manager.prepare([manager.admit(range(10))], 10)
    return kvjax.KVCache.create(cache_plan).begin(step.inputs)


@pytest.mark.parametrize(
    "changes",
    [
        {"first": dataclasses.replace(WINDOW, retention=Retention("window", 4))},
        {"first": dataclasses.replace(WINDOW, retention=Retention("chunked", 32))},
        {"first": dataclasses.replace(WINDOW, bidirectional_images=True)},
        {"causal": False},
        {"pair_keys": True},
    ],
)
def test_a_step_of_another_plan_is_refused(changes):
    ours, other = plan(), plan(**changes)
    assert (ours.table_shape, ours.total_bytes) == (other.table_shape, other.total_bytes)
    with pytest.raises(kvjax.InvalidArgumentError, match="another plan"):
        begin(ours, other)


def test_one_manager_serves_every_pipeline_stage():
    _, batch = begin(plan(pp=2, pp_rank=1), plan(pp=2, pp_rank=0))
    assert batch.positions[:10].tolist() == list(range(10))
