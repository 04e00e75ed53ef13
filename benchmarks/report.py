"""Rewrite the GPU table and the chart of docs/performance.md from `make bench`'s results."""

import argparse
import collections
import json
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

_PEERS = (
    "SGLang Triton",
    "FlashAttention-3",
    "FlashMLA",
    "fla-core",
    "vLLM Triton",
    "torch",
    "its floor",
    "kvjax, bf16",
)
_TITLES = {
    "decode": "Decode",
    "shared": "Shared prefixes,",
    "prefill": "Prefill",
    "options": "",
    "invariant": "batch_invariant, decode",
    "mla": "MLA",
    "wide": "Heads of 512, decode",
    "portable decode": "Portable kernel, decode",
    "portable prefill": "Portable kernel, prefill",
    "portable": "Portable kernel,",
    "fallback": "XLA back end, decode",
    "recurrent": "",
    "sparse": "",
    "write": "KV write",
    "index": "",
}
_TABLE = re.compile(r"(?<=<!-- gpu table -->\n).*(?=<!-- end of gpu table -->)", re.DOTALL)


class Row(NamedTuple):
    work: str
    peer: str
    ours: list[float]
    theirs: list[float]

    @property
    def ratios(self) -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]


def make_rows(cases: list[dict[str, Any]]) -> list[Row]:
    """A row for each case and peer. Decode cases of one batch, or one kernel, share a row."""
    pairs = collections.defaultdict(list)
    decodes = [case for case in cases if case["group"] == "decode" and "us" in case]
    bytes_per_us = max((case["bytes"] / case["us"]["kvjax"] for case in decodes), default=0)
    for case in cases:
        times, is_decode = case.get("us", {}), case["group"] == "decode"
        name = case["name"].split(",")[0] if is_decode else case["name"]
        name = "" if case["group"] == "portable decode" else name
        work = f"{_TITLES[case['group']]} {name}".strip()
        work = work if case["group"] in ("index", "invariant") else work[0].upper() + work[1:]
        if case["group"] == "invariant" and times:
            pairs[work, "kvjax, default"].append((times["kvjax invariant"], times["kvjax"]))
            continue
        for peer in filter(times.__contains__, _PEERS):
            for label in (work, "Decode, all cases") if is_decode else (work,):
                pairs[label, peer].append((times["kvjax"], times[peer]))
        if case["group"] in ("wide", "shared") and times and bytes_per_us:
            floor = f"its bytes at {bytes_per_us / 1e6:.1f} TB/s"
            pairs[work, floor].append((times["kvjax"], case["bytes"] / bytes_per_us))
        if "kvjax fp8" in times:
            label = "Decode, 256 MB or more" if is_decode else work
            pairs[f"{label}, fp8 pool", "kvjax, bf16"].append((times["kvjax fp8"], times["kvjax"]))
    rows = [Row(*key, *map(list, zip(*both, strict=True))) for key, both in pairs.items()]
    return sorted(rows, key=lambda row: (not row.work.startswith("Decode"), "Decode," in row.work))


def make_table(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    lines = [
        f"{results['device']}; {versions}.",
        "",
        "| Work | kvjax, µs | Peer | Peer, µs | Speed |",
        "|---|--:|---|--:|--:|",
    ]
    for row in make_rows(results["cases"]):
        speed = f"{statistics.geometric_mean(row.ratios):.2f}x"
        if len(row.ours) > 1:
            speed += f" ({min(row.ratios):.2f} to {max(row.ratios):.2f})"
        lines.append(
            f"| {row.work} | {_span(row.ours)} | {row.peer} | {_span(row.theirs)} | {speed} |"
        )
    return "\n".join(lines) + "\n"


def _span(times: list[float]) -> str:
    ends = (f"{us:,.{1 if us < 100 else 0}f}" for us in (min(times), max(times)))
    return " to ".join(dict.fromkeys(ends))


def draw_chart(results: dict[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = make_rows(results["cases"])[::-1]
    speeds = [statistics.geometric_mean(row.ratios) for row in rows]
    figure = Figure(figsize=(9, 0.8 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab0" if round(speed, 2) >= 1 else "#c8552b" for speed in speeds]
    labels = [f"{row.work} / {row.peer}" for row in rows]
    bars = axes.barh(labels, [speed - 1 for speed in speeds], left=1, color=colours)
    axes.bar_label(bars, [f"{speed:.2f}x" for speed in speeds], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(speeds) / 2, max(speeds) * 2), ylim=(-0.7, len(rows) - 0.3))
    axes.set_xlabel(f"kvjax's speed over the peer's, {results['device']}", fontsize=9)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kvjax"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=Path("benchmark-results.json"))
    parser.add_argument("--page", type=Path, default=Path("docs/performance.md"))
    args = parser.parse_args()
    results = json.loads(args.results.read_text()).get("gpu", {})
    if "cases" not in results:
        parser.error(f"{args.results} has no GPU results: run `make bench` on an H100 or H200")
    args.page.write_text(_TABLE.sub(lambda _: make_table(results), args.page.read_text()))
    draw_chart(results, args.page.with_suffix(".svg"))


if __name__ == "__main__":
    main()
