"""Time the GPU kernels beside their peers.

Peers come from the installed `fla`, `vllm` and `sglang` packages, or from the environment:
  KVJAX_FA3      the path of vLLM 0.35's _vllm_fa3_C.abi3.so
  KVJAX_FLASHMLA the path of its _flashmla_C.abi3.so
  KVJAX_VLLM     the `vllm` folder of that wheel, unzipped
  KVJAX_SGLANG   the `sglang` folder of an unzipped SGLang 0.5.9 wheel
  KVJAX_TRACE    Mooncake's conversation_trace.jsonl, for the batches of real lengths
  KVJAX_PROFILE  if set, results include each kernel's own time
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _obstacle() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "The GPU benchmarks need torch."
    import jax
    import torch

    if not torch.cuda.is_available() or jax.default_backend() != "gpu":
        return "The GPU benchmarks need a card that both JAX and torch can use."
    from kvjax.pallas.targets import unsupported_card

    return unsupported_card()


def _run(pattern: str) -> dict[str, Any]:
    import torch

    from benchmarks.gpu.cases import all_cases
    from benchmarks.gpu.runner import run_cases

    cases = [case for case in all_cases() if re.search(pattern, f"{case.group}: {case.name}")]
    results = {}
    for result in run_cases(cases):
        print(
            f"{result['group']}: {result['name']}:", result.get("us") or result["error"], flush=True
        )
        results[result["group"], result["name"]] = result
    return {
        "device": torch.cuda.get_device_name(),
        "versions": {name: importlib.metadata.version(name) for name in ("jax", "torch", "triton")},
        "cases": [results[case.group, case.name] for case in cases],
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--only", default="", help="a regular expression for 'group: name'")
    args = parser.parse_args()
    if reason := _obstacle():
        print(reason)
    results = {"skipped": reason} if reason else _run(args.only)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    return any("error" in case for case in results.get("cases", ()))


if __name__ == "__main__":
    sys.exit(main())
