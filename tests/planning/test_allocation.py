"""What a plan promises is what the device half allocates and the host half can use."""

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import kvjax
from kvjax.errors import PlanError, UnsupportedError
from kvjax.planning import ModelSpec, plan
from kvjax.planning.report import requests_that_fit
from tests.support.specs import CHUNKED, FULL, RECURRENT, WINDOW, model, models, plan_options


def bytes_by_device(cache):
    held = {}
    for leaf in jax.tree.leaves(cache):
        for shard in leaf.addressable_shards:
            held[shard.device] = held.get(shard.device, 0) + shard.data.nbytes
    return list(held.values())


@settings(max_examples=40)
@given(models(), plan_options(memory=st.integers(2**18, 2**22)))
def test_planned_bytes_are_allocated_and_within_the_budget(spec, options):
    try:
        result = plan(spec, **options)
    except (PlanError, UnsupportedError):
        assume(False)
    assert bytes_by_device(kvjax.KVCache.create(result)) == [result.total_bytes]
    assert result.total_bytes <= options["memory"]


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("platform", ["cpu", "tpu-v6e"])
@pytest.mark.parametrize("num_kv_heads", [8, 2])
def test_padding_and_replication_over_eight_devices_are_planned(platform, num_kv_heads):
    spec = ModelSpec.dense(num_layers=2, num_kv_heads=num_kv_heads, head_dim=128, context_len=512)
    result = plan(spec, "1MiB", kv_dtype="fp8", tp=8, platform=platform)
    cache = kvjax.KVCache.create(result, mesh=jax.make_mesh((8,), ("tp",)))
    assert bytes_by_device(cache) == [result.total_bytes] * 8
    assert result.total_bytes <= 2**20
    assert result.bytes_per_token == 2 * 256
    # A TPU packs four fp8 rows together, and one head has only two.
    assert result.pools[0].page_bytes == 16 * 2 * 256 * (1 if platform == "cpu" else 2)


@pytest.mark.parametrize("page_size", [1, 5, 16])
@pytest.mark.parametrize(
    "layers",
    [
        (FULL,),
        (WINDOW,),
        (WINDOW, FULL),
        (CHUNKED, CHUNKED, FULL),
        (*[WINDOW] * 7, FULL),
        (RECURRENT, FULL),
    ],
    ids=["full", "window", "shared", "chunked", "apart", "state"],
)
def test_the_requests_said_to_fit_do_run(layers, page_size):
    length = 100
    result = plan(model(*layers), "256KiB", page_size=page_size, request_len=length)
    manager = kvjax.CacheManager(result)
    count = requests_that_fit(result, length)
    seqs = [manager.admit([first]) for first in range(count)]
    for _ in range(length):
        manager.commit(manager.prepare(seqs, 1))
        manager.append(seqs, np.ones(count, np.int32))
    manager.audit()
    assert count > 1
    assert [seq.num_computed for seq in seqs] == [length] * count
