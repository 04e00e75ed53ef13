#!/usr/bin/env bash
# Installs kvjax into a clean environment outside the checkout, from a built wheel and then from a
# git URL (that is, the last commit), and runs each command there.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${PYTHON:-python3}" -m build --outdir "$work/dist" "$root" >"$work/build.log" 2>&1 ||
  { cat "$work/build.log"; exit 1; }
"${PYTHON:-python3}" -m venv "$work/venv"
cd "$work"

for source in "$(echo dist/*.whl)" "git+file://$root"; do
  venv/bin/pip install --quiet --no-compile "$source"
  venv/bin/python - <<'CHECK'
import importlib.resources, importlib.util, json, subprocess, sys

import kvjax

assert kvjax.__file__.startswith(sys.prefix), kvjax.__file__
assert importlib.resources.files("kvjax").joinpath("py.typed").is_file()
assert importlib.util.find_spec("torch") is None


def run(*arguments):
    return json.loads(subprocess.check_output([f"{sys.prefix}/bin/kvjax", *arguments, "--json"]))


model = "HuggingFaceTB/SmolLM2-135M-Instruct"
assert run("plan", model, "--memory", "2GiB")["bytes_per_token"] == 30 * 3 * 2 * 64 * 2
assert 0 < run("replay", "--capacity", "1M", "--requests", "300")["hit_rate"] < 1
answer = run("generate", "--prompt", "What is the capital of France?", "--max-new-tokens", "12")
assert "Paris" in answer["outputs"][0]["text"], answer
CHECK
  venv/bin/pip uninstall --quiet --yes kvjax
  echo "The commands run when installed from $source"
done
