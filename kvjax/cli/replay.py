"""`kvjax replay`: what hit rate some traffic would get, by capacity and eviction policy."""

import collections
import dataclasses
import itertools
import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from kvjax.cli.playback import Outcome, Setup, play
from kvjax.cli.traces import TraceRequest, read_trace
from kvjax.cli.workloads import WORKLOADS, generate_trace
from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.planning import ModelSpec, Plan, plan
from kvjax.planning.report import request_bytes
from kvjax.planning.sizes import format_bytes, parse_count
from kvjax.prefix.policies import DEFAULT_POLICY, POLICY_NAMES, check_policy

GENERATED_REQUESTS = 4000
MAX_PAGES = 1 << 28


def replay(
    trace: Annotated[
        Path | None,
        typer.Argument(help="A Mooncake-format .jsonl or .jsonl.gz. Default: generated traffic."),
    ] = None,
    capacity: Annotated[
        list[str] | None,
        typer.Option(help="Tokens of cache, such as 3M. Repeat it, or list several: 1M,3M,10M."),
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(help=f"One or more of {', '.join(POLICY_NAMES)}; or all."),
    ] = None,
    host_capacity: Annotated[str, typer.Option(help="Tokens in a host tier below it.")] = "0",
    page_size: Annotated[int, typer.Option(min=1, help="Tokens per page.")] = 16,
    block_tokens: Annotated[
        int, typer.Option(min=1, max=1 << 16, help="Tokens per hash id.")
    ] = 512,
    with_outputs: Annotated[
        bool, typer.Option("--with-outputs", help="Let output tokens take up room too.")
    ] = False,
    by_timestamp: Annotated[
        bool, typer.Option("--by-timestamp", help="Sort by timestamp, not by line.")
    ] = False,
    requests: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
    workload: Annotated[
        str | None, typer.Option(help=f"The generated traffic: {', '.join(WORKLOADS)}.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For generated traffic.")] = 0,
    model: Annotated[
        str | None, typer.Option(help="Also show each capacity as memory for this model.")
    ] = None,
    kv_dtype: Annotated[str, typer.Option(help="With --model.")] = "bf16",
    plot: Annotated[
        Path | None, typer.Option(help="Draw hit rate against memory to this image file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Replay traffic through the cache manager, and report the share of prompt tokens reused."""
    capacities = [_tokens(size, "--capacity", page_size) for size in _split(capacity or ["1M,3M"])]
    policies = _policies(_split(policy or [DEFAULT_POLICY]))
    has_host = parse_count(host_capacity, "--host-capacity") > 0
    host_tokens = _tokens(host_capacity, "--host-capacity", page_size) if has_host else 0
    layout = _plan(model, kv_dtype) if model else None
    figure = _new_figure(plot) if plot else None
    traffic = _load(trace, workload, seed, block_tokens, requests)
    if by_timestamp:
        traffic = _by_timestamp(traffic)
    token_bytes = _bytes_per_token(layout, traffic) if layout else None
    setups = [
        Setup(size, name, page_size, host_tokens, block_tokens, with_outputs)
        for size, name in itertools.product(capacities, policies)
    ]
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Replaying", total=len(setups) * len(traffic))
        outcomes = [play(traffic, setup, lambda: progress.advance(task)) for setup in setups]
    if figure is not None:
        _draw(figure, outcomes, token_bytes)
        figure.savefig(plot, dpi=150)
    if as_json:
        runs = [dataclasses.asdict(outcome) for outcome in outcomes]
        print(json.dumps({**runs[0], "num_requests": len(traffic), "runs": runs}))
    else:
        Console().print(_table(outcomes, len(traffic), token_bytes))


def _split(values: list[str]) -> list[str]:
    """Commas separate values, except in a number written like 3,000,000."""
    grouped = re.compile(r"\s*\d{1,3}(,\d{3})+\s*")
    parts = ([value] if grouped.fullmatch(value) else value.split(",") for value in values)
    return list(dict.fromkeys(part.strip() for part in itertools.chain(*parts)))


def _tokens(size: str, flag: str, page_size: int) -> int:
    count = parse_count(size, flag)
    if not 1 <= count // page_size <= MAX_PAGES:
        raise InvalidArgumentError(
            f"{flag} {size} must come to between 1 and {MAX_PAGES:,} pages of {page_size} tokens."
        )
    return count


def _policies(names: list[str]) -> list[str]:
    return list(POLICY_NAMES) if "all" in names else [check_policy(name) for name in names]


def _plan(model: str, kv_dtype: str) -> Plan:
    spec = ModelSpec.from_hf(model)
    return plan(spec, max_total_tokens=spec.context_len, kv_dtype=kv_dtype)


def _bytes_per_token(layout: Plan, traffic: list[TraceRequest]) -> int:
    """A request keeps one window or state however long it is, so the price depends on lengths."""
    size = layout.page_size
    lengths = collections.Counter(-(-request.input_length // size) * size for request in traffic)
    total = sum(count * request_bytes(layout, length) for length, count in lengths.items())
    return total // sum(lengths.elements())


def _load(
    trace: Path | None, workload: str | None, seed: int, block_tokens: int, limit: int | None
) -> list[TraceRequest]:
    if trace is None:
        if (workload := workload or "mixed") not in WORKLOADS:
            choices = ", ".join(WORKLOADS)
            raise InvalidArgumentError(f"Unknown workload {workload!r}. Choose from {choices}.")
        stream = generate_trace(workload, seed, block_tokens)
        return list(itertools.islice(stream, limit or GENERATED_REQUESTS))
    if workload is not None:
        raise InvalidArgumentError("Give a trace or --workload, not both.")
    traffic = list(itertools.islice(read_trace(trace, block_tokens), limit))
    if not traffic:
        raise InvalidArgumentError(f"{trace} holds no requests.")
    return traffic


def _by_timestamp(traffic: list[TraceRequest]) -> list[TraceRequest]:
    times = [request.timestamp for request in traffic]
    if None in times:
        raise InvalidArgumentError(
            f"--by-timestamp cannot place request {times.index(None) + 1}, which has no timestamp."
        )
    return sorted(traffic, key=lambda request: request.timestamp or 0)


def _table(outcomes: list[Outcome], num_requests: int, token_bytes: int | None) -> Table:
    title = f"Hit rate: {num_requests:,} requests, {outcomes[0].prompt_tokens:,} prompt tokens"
    table = Table(title=title, box=box.SIMPLE, min_width=len(title))
    for heading in ("Capacity", *dict.fromkeys(outcome.policy for outcome in outcomes)):
        table.add_column(heading, justify="right")
    for capacity, row in itertools.groupby(outcomes, lambda outcome: outcome.capacity):
        memory = f" ({format_bytes(capacity * token_bytes)})" if token_bytes else ""
        table.add_row(f"{capacity:,}{memory}", *(f"{outcome.hit_rate:.1%}" for outcome in row))
    if too_long := max(outcome.num_too_long for outcome in outcomes):
        table.caption = f"Missed as too long: up to {too_long:,} requests"
    return table


def _new_figure(path: Path) -> Any:
    """Made before the replay, so that a bad option does not waste one."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UnsupportedError("--plot needs matplotlib: pip install matplotlib.") from error
    figure = Figure(figsize=(6, 4), layout="constrained")
    formats = figure.canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats or not path.parent.is_dir():
        raise InvalidArgumentError(
            f"--plot {path} must be in a folder that exists, and end in .png, .svg or .pdf."
        )
    return figure


def _draw(figure: Any, outcomes: list[Outcome], token_bytes: int | None) -> None:
    axes = figure.subplots()
    unit = token_bytes / 2**30 if token_bytes else 1e-6
    for name in dict.fromkeys(outcome.policy for outcome in outcomes):
        points = sorted((o.capacity * unit, 100 * o.hit_rate) for o in outcomes if o.policy == name)
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.set_xlabel("Cache memory (GiB)" if token_bytes else "Cache memory (million tokens)")
    axes.set(ylabel="Prompt tokens reused (%)", xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
