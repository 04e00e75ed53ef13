"""Run every benchmark that this machine allows, and gather their results in one JSON file."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SUITES = (
    "gpu",
    "tpu",
    "engine",
    "rollouts",
    "tiers",
    "overlap",
    "lease",
    "bridge",
    "torch_attend",
    "host",
    "host_kinds",
    "formats",
)


def run_suite(name: str) -> dict[str, Any]:
    """Each suite has a process of its own, so that it finds the device's memory free."""
    print(f"== {name}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "results.json"
        status = subprocess.call([sys.executable, "-m", f"benchmarks.{name}", "--json", str(path)])
        results = json.loads(path.read_text()) if path.exists() else {}
    return {**results, "failed": f"exit status {status}"} if status else results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results.json"))
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suite {min(unknown)!r}: choose from {', '.join(SUITES)}")
    results = {}
    for name in args.suites or SUITES:
        results[name] = run_suite(name)
        args.out.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Wrote {args.out}")
    return any("failed" in result for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
