"""`kvjax plan`: where a model's cache memory goes, without allocating any."""

import json
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from kvjax.errors import PlanError, UnsupportedError
from kvjax.planning import ModelSpec, Plan
from kvjax.planning.dtypes import NUMBER_FORMATS
from kvjax.planning.report import itemize, requests_that_fit
from kvjax.planning.sizes import format_bytes, parse_count
from kvjax.planning.sizing import TYPICAL_LEN
from kvjax.pools import device

COMPARED_DTYPES = ("float32", "bf16", "fp8_e4m3", "fp4")
_PARALLEL, _HYBRID, _SPECIAL = "Parallelism", "Windows and state", "Speculation and sparsity"


def _option(text: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, metavar=metavar)


def _count(text: str, panel: str | None = None) -> Any:
    return _option(text, panel, "COUNT")


def plan(
    model: Annotated[str, typer.Argument(help="A hub id, a folder or a config.json.")],
    memory: Annotated[
        str | None, _option("Per device, such as 60GiB. Default: what is free here.", None, "SIZE")
    ] = None,
    kv_dtype: Annotated[
        str, _option("float32, float16, bf16, fp8_e4m3, fp8_e5m2, fp4 or auto.")
    ] = "bf16",
    page_size: Annotated[int | None, _option("Tokens per page; usually 16.")] = None,
    platform: Annotated[
        str | None, _option("cpu, gpu, or a TPU: tpu-v4, -v5e, -v5p, -v6e, -v7x or -v8i.")
    ] = None,
    request_len: Annotated[
        str | None, _count("Size for requests of this length, and say how many fit.")
    ] = None,
    context_len: Annotated[str | None, _count("The longest sequence.")] = None,
    max_running_requests: Annotated[str | None, _count("Rows of the request table.")] = None,
    max_total_tokens: Annotated[str | None, _count("A cap on the tokens held.")] = None,
    max_step_tokens: Annotated[str | None, _count("The most tokens in one step.")] = None,
    mem_fraction_static: Annotated[
        float | None, _option("The share of --total-memory for weights and cache.")
    ] = None,
    total_memory: Annotated[
        str | None, _option("Free memory before the weights load.", None, "SIZE")
    ] = None,
    staging_memory: Annotated[
        str | None, _option("Keep this much of the budget for the tiers' copies.", None, "SIZE")
    ] = None,
    revision: Annotated[str | None, _option("A branch, tag or commit on the hub.")] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Show kv dtypes side by side.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    tp: Annotated[int, _option("Devices that split one replica's heads.", _PARALLEL)] = 1,
    dp: Annotated[int, _option("Data-parallel replicas.", _PARALLEL)] = 1,
    pp: Annotated[int, _option("Pipeline stages.", _PARALLEL)] = 1,
    pp_rank: Annotated[
        int | None, _option("The stage to show. Default: the fullest.", _PARALLEL)
    ] = None,
    disaggregated_decode: Annotated[
        bool, _option("Add rows for requests whose KV is still arriving.", _PARALLEL)
    ] = False,
    reuse: Annotated[bool, _option("Leave room for cached windows and states.", _HYBRID)] = True,
    swa_full_tokens_ratio: Annotated[
        float | None, _option("Window tokens per full-attention token.", _HYBRID)
    ] = None,
    max_window_tokens: Annotated[str | None, _count("Tokens per window group.", _HYBRID)] = None,
    mamba_full_memory_ratio: Annotated[
        float | None, _option("Bytes of state per byte of KV.", _HYBRID)
    ] = None,
    max_mamba_cache_size: Annotated[str | None, _count("Recurrent states.", _HYBRID)] = None,
    states_per_request: Annotated[int | None, _option("Default: 3 with reuse.", _HYBRID)] = None,
    fixed_state_pool: Annotated[
        bool, _option("Keep recurrent state apart from KV, even without a size.", _HYBRID)
    ] = False,
    max_encoder_len: Annotated[str | None, _count("The longest encoder output.", _HYBRID)] = None,
    num_draft_tokens: Annotated[int, _option("Drafts per sequence and step.", _SPECIAL)] = 0,
    draft: Annotated[
        str | None, _option("A draft model, or mtp for the model's own layers.", _SPECIAL)
    ] = None,
    heavy_channel_num: Annotated[int, _option("Double sparsity's label width.", _SPECIAL)] = 0,
) -> None:
    """Show where a model's cache memory goes. Needs no accelerator, and reads only the config."""
    options: dict[str, Any] = dict(locals())
    for name in ("model", "revision", "compare", "as_json"):
        del options[name]
    spec = ModelSpec.from_hf(model, revision=revision)
    if draft not in (None, "mtp"):
        options["draft"] = ModelSpec.from_hf(draft)
    if platform is None and (memory or max_total_tokens):
        options["platform"] = "gpu"
    result = _fullest_stage(spec, options)
    length = min(TYPICAL_LEN, result.context_len)
    if request_len is not None:
        length = parse_count(request_len)
    summary = _summarize(result, length)
    if compare:
        names = dict.fromkeys((*COMPARED_DTYPES, result.kv_dtype))
        summary["compare"] = {name: _try_dtype(spec, options, name, length) for name in names}
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
    else:
        _print(model, summary)


def _fullest_stage(spec: ModelSpec, options: dict[str, Any]) -> Plan:
    first = device.plan(spec, **{**options, "pp_rank": options["pp_rank"] or 0})
    later = range(1, first.pp) if options["pp_rank"] is None else ()
    stages = [first, *(device.plan(spec, **{**options, "pp_rank": rank}) for rank in later)]
    return max(stages, key=lambda stage: stage.total_bytes)


def _try_dtype(spec: ModelSpec, options: dict[str, Any], name: str, length: int) -> dict[str, Any]:
    try:
        return _summarize(_fullest_stage(spec, {**options, "kv_dtype": name}), length)
    except (PlanError, UnsupportedError) as error:
        return {"error": str(error)}


def _summarize(plan: Plan, length: int) -> dict[str, Any]:
    copied = (
        "bytes_per_token state_bytes_per_request max_total_tokens max_running_requests total_bytes "
        "budget_bytes context_len page_size kv_dtype platform tp dp pp pp_rank"
    )
    staging = plan.staging_bytes or 0
    taken = plan.total_bytes + staging
    return {
        **{name: getattr(plan, name) for name in copied.split()},
        "declared_kv_dtype": plan.specs[0].declared_kv_dtype or None,
        "staging_bytes": staging,
        "unused_bytes": (plan.budget_bytes or taken) - taken,
        "request_len": length,
        "requests_that_fit": requests_that_fit(plan, length),
        "items": [item._asdict() for item in itemize(plan)],
    }


def _print(model: str, summary: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    splits = [f"{name}={summary[name]}" for name in ("tp", "dp", "pp") if summary[name] > 1]
    splits += [f"stage {summary['pp_rank']}"] * (summary["pp"] > 1)
    setting = [summary["platform"], summary["kv_dtype"], f"pages of {summary['page_size']}"]
    console.print(f"{model} ({', '.join(setting + splits)})", style="bold", soft_wrap=True)
    console.print(_items_table(summary))
    columns = summary.get("compare", {summary["kv_dtype"]: summary})
    console.print(_capacity_table(columns, summary))
    if declared := summary["declared_kv_dtype"]:
        is_ours = declared in NUMBER_FORMATS
        remedy = "--kv-dtype auto follows it" if is_ours else "kvjax does not have that format"
        console.print(
            f"The checkpoint declares a KV cache in {declared}; {remedy}.", soft_wrap=True
        )
    for name, column in columns.items():
        if "error" in column:
            console.print(f"{name}: {column['error']}", soft_wrap=True)


def _items_table(summary: dict[str, Any]) -> Table:
    table = Table("Per device", "", box=box.SIMPLE)
    table.add_column("Size", justify="right", no_wrap=True)
    for item in summary["items"]:
        table.add_row(item["name"], item["detail"], format_bytes(item["num_bytes"]))
    exact = f"{summary['total_bytes']:,} bytes"
    table.add_row("total", exact, format_bytes(summary["total_bytes"]), style="bold")
    if summary["staging_bytes"]:
        table.add_row("staging", "for the tiers' copies", format_bytes(summary["staging_bytes"]))
    if summary["budget_bytes"] is not None:
        budget = f"of {format_bytes(summary['budget_bytes'])}"
        table.add_row("unused", budget, format_bytes(summary["unused_bytes"]))
    return table


def _capacity_table(columns: dict[str, dict[str, Any]], summary: dict[str, Any]) -> Table:
    table = Table("", box=box.SIMPLE)
    for name in columns:
        table.add_column(name, justify="right", no_wrap=True)
    labels = {
        "bytes_per_token": "Bytes per token",
        "state_bytes_per_request": "Bytes per state",
        "max_total_tokens": "Tokens",
        "max_running_requests": "Running requests, at most",
        "requests_that_fit": f"Requests of {summary['request_len']:,} tokens",
        "context_len": "Context",
    }
    for key, label in labels.items():
        if summary[key] or key == "requests_that_fit":
            table.add_row(label, *(f"{c[key]:,}" if key in c else "-" for c in columns.values()))
    return table
