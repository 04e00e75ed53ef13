"""SGLang 1.0.1's and vLLM 0.35's own code over kvjax's views. See `support/real_engines.py`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kvjax
from tests.support.simulation import Simulation, tiny_plan
from tests.support.torch_caches import ON_GPU


def run(module, package, *arguments):
    variable = f"KVJAX_TEST_{package.upper()}"
    if not (folder := os.environ.get(variable)):
        pytest.skip(f"{variable} does not name the {package} folder of an unzipped wheel")
    command = [sys.executable, "-m", f"tests.support.{module}", package, folder, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("package", "backends"), [("sglang", ["native", "triton"]), ("vllm", ["triton"])]
)
def test_its_writes_and_attention_agree_with_attend(package, backends):
    errors = run("real_engines", package)
    print(package, errors)
    assert list(errors) == backends
    assert max(errors.values()) < (1e-2 if ON_GPU else 1e-5)


def test_vllms_own_classes_decode_the_events():
    sim = Simulation(tiny_plan(num_pages=3))
    events = kvjax.PageEvents(sim.manager)
    drained = events.drain()[:1]
    for tokens in [1, 2, 3, 4, 5], list(range(1, 10)), [9] * 5:
        sim.serve(tokens, adapter="sql")
        drained += events.drain()
    message = kvjax.encode_vllm_events(drained, data_parallel_rank=3)
    rank, decoded = run("vllm_events", "vllm", message.hex())
    first, second = (int(h, 16) % 2**64 for h in kvjax.page_hashes(range(1, 10), 4, adapter="sql"))
    kinds = ["AllBlocksCleared", "BlockStored", "BlockStored", "BlockRemoved"]
    assert (rank, [kind for kind, _ in decoded[:4]]) == (3, kinds)
    stored = {"block_hashes": [second], "parent_block_hash": first, "token_ids": [5, 6, 7, 8]}
    assert decoded[2][1].items() >= (stored | {"lora_name": "sql", "medium": "GPU"}).items()
    assert decoded[3][1]["block_hashes"] == [second]
