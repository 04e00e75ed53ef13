import dataclasses
import logging
import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvjax.errors import InvalidArgumentError, PlanError, UnsupportedError
from kvjax.planning import MHA, MLA, LayerSpec, ModelSpec, RecurrentState, StateTensor, plan
from kvjax.planning.limits import MAX_INDEX
from kvjax.planning.report import itemize, requests_that_fit
from kvjax.planning.sizes import parse_bytes
from tests.support.specs import (
    CHUNKED,
    CROSS,
    FULL,
    RECURRENT,
    WINDOW,
    model,
    models,
    plan_options,
)

DENSE = model(FULL, FULL)
LLAMA_8B = ModelSpec.dense(num_layers=32, num_kv_heads=8, head_dim=128, context_len=131072)
NSA = model(LayerSpec(MLA(512, 64, 128, 2048)))


def capacity(result):
    """What each arena can hand out: tokens, or states."""
    return {
        arena.name: (arena.num_pages - 1) * (1 if arena.name == "state" else result.page_size)
        for arena in result.arenas
    }


@settings(max_examples=200)
@given(
    models(),
    plan_options(memory=st.integers(0, 2**24), tp=st.sampled_from([1, 2]), pp=st.integers(1, 2)),
)
def test_any_plan_is_consistent_or_refused(spec, options):
    try:
        stages = [plan(spec, **options, pp_rank=rank) for rank in range(options["pp"])]
    except (PlanError, UnsupportedError):
        return
    for result in stages:
        assert result.total_bytes <= options["memory"]
        assert sum(item.num_bytes for item in itemize(result)) == result.total_bytes
        assert min(item.num_bytes for item in itemize(result)) >= 0
        assert result.max_total_tokens <= options.get("max_total_tokens", MAX_INDEX)
        assert result.max_running_requests <= options.get("max_running_requests", 4096)
        assert result.max_running_requests + result.num_prealloc_rows <= result.table_shape[0]
        assert min(result.max_step_tokens, *capacity(result).values()) > 0
        if "state" in capacity(result):
            num_seqs = result.max_running_requests + result.num_prealloc_rows
            assert capacity(result)["state"] >= num_seqs * (1 + result.num_draft_tokens)
        places = [route for _, route in result.stored_routes()]
        assert len(set(places)) == sum(pool.num_layers * pool.num_groups for pool in result.pools)
        for route in places:
            arena = result.arenas[result.groups[route.group].arena]
            assert route.pool in arena.pools
            assert route.index < result.pools[route.pool].num_layers
            assert result.pools[route.pool].num_pages == arena.num_pages
    first, last = stages[0], stages[-1]
    assert (capacity(first), first.buckets) == (capacity(last), last.buckets)


@settings(max_examples=100)
@given(models(), plan_options())
def test_the_stated_shortfall_is_enough(spec, options):
    with pytest.raises((PlanError, UnsupportedError)) as refusal:
        plan(spec, 1, **options)
    if stated := re.search(r"\(([\d,]+) bytes\) short", str(refusal.value)):
        assert plan(spec, 1 + parse_bytes(stated[1]), **options).max_total_tokens > 0


def test_not_one_more_page_would_fit():
    result = plan(LLAMA_8B, "10GiB", max_running_requests=64)
    assert 0 <= 10 * 2**30 - result.total_bytes < result.pools[0].page_bytes + 64 * 4


def test_mem_fraction_static_is_of_the_memory_before_the_weights():
    result = plan(LLAMA_8B, "60GiB", total_memory="80GiB", mem_fraction_static=0.875)
    assert result.budget_bytes == 50 * 2**30


def test_weights_that_fill_the_fraction_are_named_as_the_cause():
    with pytest.raises(PlanError, match=r"short.*raise mem_fraction_static"):
        plan(LLAMA_8B, "8GiB", total_memory="80GiB", mem_fraction_static=0.875)


def test_a_small_budget_is_not_spent_on_a_long_context():
    result = plan(dataclasses.replace(LLAMA_8B, context_len=10_485_760), "64MiB", page_size=1)
    assert result.max_total_tokens > 0.95 * 512
    assert result.max_running_requests <= result.max_total_tokens


def test_a_large_table_is_budgeted_and_reported(caplog):
    spec = dataclasses.replace(LLAMA_8B, context_len=10_485_760)
    with caplog.at_level(logging.WARNING, "kvjax"):
        result = plan(spec, "20GiB", page_size=1, tp=8, max_running_requests=1024)
    assert result.table_bytes > 2**30
    assert result.total_bytes <= 20 * 2**30
    assert "Request tables take" in caplog.text


def test_no_pool_outgrows_int32():
    pool = plan(model(*[LayerSpec(MHA(1, 2, 2))] * 8), "1TiB").pools[0]
    assert 0.99 * MAX_INDEX < pool.num_layers * pool.num_pages * pool.page_size <= MAX_INDEX
    with pytest.raises(PlanError, match="2,147,483,647"):
        plan(LLAMA_8B, max_total_tokens=2**27)
    with pytest.raises(PlanError, match="2,147,483,647 entries"):
        plan(LLAMA_8B, max_total_tokens=2**20, page_size=1, max_running_requests=2**16)


def test_equal_groups_share_an_arena_and_follow_the_pattern():
    result = plan(model(*[WINDOW, WINDOW, FULL] * 2), "1MiB")
    assert [group.layers for group in result.groups] == [(2, 5), (0, 3), (1, 4)]
    assert [(pool.num_layers, pool.num_groups) for pool in result.pools] == [(2, 3)]
    assert list(capacity(result)) == ["full+window"]
    assert result.bytes_per_token == 6 * 128


@pytest.mark.parametrize(
    ("layers", "options"),
    [
        ([WINDOW] * 7 + [FULL], {}),
        ([WINDOW, FULL], {"swa_full_tokens_ratio": 0.5}),
        ([WINDOW, LayerSpec(MHA(4, 16, 16))], {}),
    ],
    ids=["too many groups", "a fixed split", "other pages"],
)
def test_groups_stay_apart(layers, options):
    assert list(capacity(plan(model(*layers), "1MiB", **options))) == ["full", "window"]


def test_a_token_cap_holds_after_the_window_split():
    result = plan(model(WINDOW, FULL), "1GiB", max_total_tokens=1600, swa_full_tokens_ratio=0.8)
    assert capacity(result) == {"full": 1600, "window": 1280}


def test_a_model_of_only_windows_gets_all_the_memory():
    result = plan(model(WINDOW), "1MiB", swa_full_tokens_ratio=0.5, max_running_requests=1)
    assert capacity(result) == {"window": result.max_total_tokens}
    assert result.total_bytes > 0.99 * 2**20


def test_windows_are_sized_by_the_length_of_requests():
    spec = model(*[WINDOW] * 7, FULL, context_len=100_000)
    short, long = (plan(spec, "1GiB", request_len=length) for length in (64, 8192))
    assert capacity(short)["window"] == capacity(short)["full"] < capacity(long)["full"]
    assert capacity(long)["window"] < 0.05 * capacity(long)["full"]
    fixed = plan(spec, "1GiB", swa_full_tokens_ratio=0.8)
    assert requests_that_fit(long, 8192) > 5 * requests_that_fit(fixed, 8192)
    assert long.total_bytes > 0.999 * 2**30


def test_states_cover_the_requests_and_leave_room_for_reuse():
    spec, options = model(RECURRENT, FULL), {"max_total_tokens": 2560, "max_running_requests": 2}
    options["fixed_state_pool"] = True
    assert capacity(plan(spec, **options, reuse=False))["state"] == 2
    assert capacity(plan(spec, **options, reuse=False, num_draft_tokens=3))["state"] == 2 + 2 * 3
    assert capacity(plan(spec, **options, reuse=False, disaggregated_decode=True))["state"] == 6
    # Three for each running request, and one for each other request of 256 tokens that is cached.
    assert capacity(plan(spec, **options))["state"] == 2 * 3 + 8


def test_tokens_are_not_rationed_beside_large_states():
    large = LayerSpec(state=RecurrentState((), StateTensor((1024, 1024), "float32")))
    result = plan(model(large, FULL), "1GiB")
    assert requests_that_fit(result, result.context_len) == result.max_running_requests > 80


def test_too_few_states_lower_the_requests_and_say_so(caplog):
    with caplog.at_level(logging.WARNING, "kvjax"):
        result = plan(
            model(RECURRENT, FULL), "1MiB", max_mamba_cache_size=7, max_running_requests=9
        )
    assert result.max_running_requests == 2
    assert "only 2 of the 9" in caplog.text


def test_planning_twice_divides_states_between_replicas_once():
    options = {"memory": "1MiB", "max_mamba_cache_size": 12, "dp": 2}
    first, second = (plan(model(RECURRENT, FULL), **options) for _ in range(2))
    assert first == second
    assert capacity(first)["state"] == 6


def test_a_model_of_only_state_spends_its_memory_on_states():
    result = plan(model(RECURRENT), "1MiB", mamba_full_memory_ratio=0.9)
    assert (result.bytes_per_token, result.table_bytes) == (0, 0)
    assert result.state_bytes_per_request == 24 * 3 * 2 + 64 * 4
    assert result.total_bytes > 0.99 * 2**20


def test_exact_sizes():
    sizes = {"max_window_tokens": 48, "max_encoder_tokens": 96, "max_mamba_cache_size": 5}
    result = plan(model(CROSS, CHUNKED, RECURRENT), max_total_tokens=70, **sizes)
    assert capacity(result) == {"full": 64, "chunked": 48, "encoder": 96, "state": 5}
    assert result.max_step_tokens == 48


def test_a_sharing_layer_reads_its_source_and_costs_nothing():
    result = plan(model(WINDOW, FULL, LayerSpec(shares_kv_with=0), LayerSpec()), "1MiB")
    source, _, reader, empty = result.routes
    assert reader["attention"] == dataclasses.replace(source["attention"], owner=False)
    assert not empty
    assert result.total_bytes == plan(model(WINDOW, FULL), "1MiB").total_bytes


def test_a_draft_has_its_own_pool_in_the_arena_of_the_target():
    result = plan(DENSE, "1MiB", draft=model(LayerSpec(MHA(1, 16, 16))))
    assert [arena.pools for arena in result.arenas] == [(0, 1)]
    assert result.groups[0].layers == (0, 1, 2)
    assert (result.routes[2]["attention"].pool, result.pair_keys) == (1, True)
    assert result.bytes_per_token == 2 * 128 + 64


def test_pipeline_stages_hold_their_own_layers_and_agree():
    spec = model(FULL, FULL, WINDOW, RECURRENT, FULL)
    first, second = (plan(spec, "1MiB", pp=2, pp_rank=rank) for rank in (0, 1))
    assert [group.layers for group in first.groups] == [(0, 1), (), ()]
    assert [group.layers for group in second.groups] == [(4,), (2,), (3,)]
    assert capacity(first) == capacity(second)
    assert first.table_shape == second.table_shape


@pytest.mark.parametrize(("tp", "heads", "channels"), [(1, 2, 24), (2, 1, 16), (4, 1, 12)])
def test_heads_and_state_groups_are_split_or_replicated(tp, heads, channels):
    result = plan(model(FULL, LayerSpec(MLA(32, 16)), RECURRENT), "1MiB", tp=tp)
    attention, latent, state = (pool.format for pool in result.pools)
    assert (attention.num_kv_heads, latent) == (heads, MLA(32, 16))
    assert (state.conv[0].shape, state.temporal.shape) == ((channels, 3), (4 // tp, 4, 4))


def test_a_plan_is_a_value():
    result = plan(DENSE, np.int64(2**20), page_size=np.int32(8), max_total_tokens="1k")
    assert {result, pickle.loads(pickle.dumps(result))} == {result}
    assert result != plan(DENSE, 2**20, page_size=8, max_total_tokens=1000, kv_dtype="float16")
    assert repr(result).startswith("Plan(1,000 tokens in pages of 8")


def test_the_model_id_names_target_and_draft():
    target = dataclasses.replace(DENSE, name="big", revision="a1")
    draft = dataclasses.replace(DENSE, name="small", revision="b2")
    assert plan(target, "1MiB", draft=draft).model_id == "big@a1+small@b2"


def test_auto_is_the_dtype_of_the_weights():
    spec = dataclasses.replace(DENSE, dtype="float16")
    assert plan(spec, "1MiB", kv_dtype="auto").kv_dtype == "float16"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": None}, "memory, max_total_tokens or both"),
        ({"memory": -1}, "memory must be a size"),
        ({"page_size": 0}, "page_size must be an integer from 1"),
        ({"page_size": 16.0}, "page_size must be an integer"),
        ({"page_size": True}, "page_size must be an integer"),
        ({"pagesize": 8}, "Did you mean page_size"),
        ({"kv_dtype": "int8"}, "kv_dtype must be one of"),
        ({"platform": "npu"}, "platform must be one of"),
        ({"context_len": 2**40}, "context_len must be an integer from 1 to 134,217,728"),
        ({"max_running_requests": 10**6}, "from 1 to 65,536"),
        ({"max_total_tokens": 8}, "less than one page"),
        ({"swa_full_tokens_ratio": 1.5}, "at most 1"),
        ({"swa_full_tokens_ratio": float("nan")}, "above 0"),
        ({"swa_full_tokens_ratio": 0.5, "max_window_tokens": 64}, "not both"),
        ({"total_memory": "2MiB"}, "mem_fraction_static"),
        ({"total_memory": 1, "mem_fraction_static": 0.9}, "cannot be less than memory"),
        ({"pp": 2, "pp_rank": 2}, "pp_rank must be below"),
        ({"draft": "org/model"}, "draft must be a ModelSpec"),
        ({"reuse": "no"}, "True or False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        plan(DENSE, **{"memory": "1MiB", **options})


@pytest.mark.parametrize(
    ("spec", "options", "error", "message"),
    [
        ("org/model", {}, InvalidArgumentError, "ModelSpec.from_hf"),
        (model(LayerSpec()), {}, PlanError, "needs no cache"),
        (model(LayerSpec(MHA(3, 16, 16))), {"tp": 2}, PlanError, "3 KV heads cannot be split"),
        (model(RECURRENT), {"tp": 8}, PlanError, "state heads"),
        (DENSE, {"pp": 3}, PlanError, "2 layers cannot fill"),
        (model(FULL, LayerSpec(shares_kv_with=0)), {"pp": 2}, PlanError, "earlier pipeline stage"),
        (DENSE, {"draft": "mtp"}, PlanError, "declares none"),
        (model(RECURRENT, FULL), {"max_mamba_cache_size": 1, "dp": 2}, PlanError, "has no page"),
        (model(RECURRENT, FULL), {"max_mamba_cache_size": "1M"}, PlanError, "lower max_mamba"),
        (model(CROSS), {"max_encoder_tokens": 32}, PlanError, "max_encoder_tokens"),
        (NSA, {"kv_dtype": "fp4"}, UnsupportedError, "NSA"),
        (NSA, {"kv_dtype": "fp8_e5m2"}, UnsupportedError, "NSA"),
        (NSA, {"heavy_channel_num": 8}, UnsupportedError, "MLA"),
        (DENSE, {"heavy_channel_num": 8, "kv_dtype": "fp4"}, UnsupportedError, "Double sparsity"),
        (model(LayerSpec(MHA(1, 72, 72))), {"kv_dtype": "fp4"}, UnsupportedError, "size 72"),
    ],
)
def test_refusals(spec, options, error, message):
    with pytest.raises(error, match=message):
        plan(spec, "1MiB", **options)
