"""The planner beside the sizes that SGLang 0.5.9 computes, corrected where those are wrong."""

import json

import pytest

from kvjax.errors import PlanError
from kvjax.planning import ModelSpec, plan
from kvjax.planning.options import PlanOptions
from kvjax.planning.planner import Planner
from kvjax.planning.report import itemize

NUM_CASES = 54
# The reference budgets draft states for requests that it then does not allow.
WASTEFUL = "qwen3next-tp4-mtp-extra-buffer"
# The reference leaves its draft pool, which is addressed by window slots, out of the budget.
WINDOW_DRAFT = "mimo-tp8-dp2-fp8-mtp"


@pytest.fixture(scope="module")
def cases(shared_data):
    data = json.loads(shared_data("sizing_cases.json").read_text())
    assert len(data["cases"]) == NUM_CASES
    return [
        {**case, "settings": data["default_settings"] | case["settings"]} for case in data["cases"]
    ]


def named(cases, name):
    return next(case for case in cases if case["name"] == name)


def options_for(case):
    given = case["settings"]
    dp = given["dp_size"] if given["enable_dp_attention"] else 1
    drafts = given["speculative_num_draft_tokens"] or 0
    num_states = given["max_mamba_cache_size"]
    return {
        "memory": given["free_bytes"],
        "total_memory": given["total_bytes"],
        "mem_fraction_static": given["mem_fraction_static"],
        "platform": "gpu",
        "kv_dtype": given["kv_dtype"],
        "page_size": given["page_size"],
        "tp": given["tp_size"] // dp,
        "dp": dp,
        "pp": given["pp_size"],
        "context_len": given["context_length"],
        "max_running_requests": given["max_running_requests"],
        "max_total_tokens": given["max_total_tokens"],
        "swa_full_tokens_ratio": given["swa_full_tokens_ratio"] if given["hybrid_swa"] else 1,
        "mamba_full_memory_ratio": None if num_states else given["mamba_full_memory_ratio"],
        "max_mamba_cache_size": num_states,
        "states_per_request": (4 if drafts else 5) if given["enable_mamba_extra_buffer"] else None,
        "reuse": not given["disable_radix_cache"],
        "num_draft_tokens": drafts,
        "draft": "mtp" if given["with_mtp_draft_worker"] else None,
        "disaggregated_decode": given["disaggregation_mode"] == "decode",
        "heavy_channel_num": given["ds_heavy_channel_num"] * given["enable_double_sparsity"],
        "nsa_packed_rows": given["nsa_backend"] != "trtllm",
        "nsa_fp8_index": given["attention_backend"] != "ascend",
    }


def without_overheads(spec, options):
    """The counts if reserved pages, fp8 scales and tables were free, as the reference has it."""
    planner = Planner(spec, PlanOptions.parse(options, spec))
    counts = planner.counts(planner.options.budget_bytes)
    return counts, dict(zip(planner.scopes, counts.units, strict=True))


@pytest.mark.parametrize("index", range(NUM_CASES))
def test_case(cases, index):
    case = cases[index]
    spec, options = ModelSpec.from_hf(case["config"]), options_for(case)
    expected = case["expected"] | case.get("corrected", {})
    if "error" in expected:
        with pytest.raises(PlanError, match="short"):
            plan(spec, **options)
        return
    if case["name"] == WINDOW_DRAFT:
        options["draft"] = None
    counts, units = without_overheads(spec, options)
    for rank, stage in enumerate(expected.get("stages", [expected])):
        result = plan(spec, **options, pp_rank=rank)
        assert result.bytes_per_token == stage["cell_size_bytes"]
        assert result.state_bytes_per_request == stage.get("mamba_bytes_per_req", 0)
        assert result.context_len == stage["context_len"]
        assert result.num_prealloc_rows == stage.get("pre_alloc_size", 0)
        assert result.total_bytes <= result.budget_bytes == case["budget_bytes"]
        assert sum(item.num_bytes for item in itemize(result)) == result.total_bytes
        if "layer_range" in stage:
            owned = sorted({layer for layer, _ in result.stored_routes()})
            assert owned == list(range(*stage["layer_range"]))
        if options["page_size"] == 1 and result.max_total_tokens >= result.context_len:
            assert result.table_shape[1] == stage["req_to_token_shape"][1]
        if case["name"] != WASTEFUL:
            check_counts(stage, counts, units, options)
            check_cost_of_overheads(result, counts.num_tokens)


def check_counts(stage, counts, units, options):
    assert counts.num_tokens == stage["max_total_num_tokens"]
    assert counts.num_requests == stage["max_num_reqs"]
    if "swa_max_total_num_tokens" in stage:
        assert units.get("full", 0) == stage["full_max_total_num_tokens"]
        assert units["local"] == stage["swa_max_total_num_tokens"]
    if "max_mamba_cache_size" in stage:
        extra = stage.get("pre_alloc_size", 0) + stage["max_num_reqs"] * options["num_draft_tokens"]
        assert units["state"] == stage["max_mamba_cache_size"] + extra


def check_cost_of_overheads(result, reference_tokens):
    """The real plan gives up tokens for its overheads, and no more."""
    overhead = sum(item.num_bytes for item in itemize(result) if item.name in ("reserved", "table"))
    lost = 1 - result.max_total_tokens / reference_tokens
    assert -0.01 < lost <= overhead / result.budget_bytes + 0.01
    assert result.table_bytes <= result.budget_bytes / 20


def test_draft_states_are_budgeted_only_for_requests_that_can_run(cases):
    case = named(cases, WASTEFUL)
    result = plan(ModelSpec.from_hf(case["config"]), **options_for(case))
    assert result.max_running_requests > case["expected"]["max_num_reqs"]
    assert result.max_total_tokens > case["expected"]["max_total_num_tokens"]
    assert result.total_bytes > 0.999 * result.budget_bytes


def test_a_window_draft_is_budgeted_with_the_window_group(cases):
    case = named(cases, WINDOW_DRAFT)
    result = plan(ModelSpec.from_hf(case["config"]), **options_for(case))
    route = result.routes[-1]["attention"]
    draft, window = result.pools[route.pool], result.arenas[result.groups[route.group].arena]
    assert result.groups[route.group].retention.kind == "window"
    assert draft.page_bytes == 64 * case["expected"]["draft"]["cell_size_bytes"]
    assert draft.num_pages == window.num_pages
    assert 0.999 * result.budget_bytes < result.total_bytes <= result.budget_bytes
