"""SGLang 1.0.1's and vLLM 0.35's own code over kvjax's views. See `support/real_engines.py`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.torch_caches import ON_GPU


@pytest.mark.parametrize(
    ("package", "backends"), [("sglang", ["native", "triton"]), ("vllm", ["triton"])]
)
def test_its_writes_and_attention_agree_with_attend(package, backends):
    variable = f"KVJAX_TEST_{package.upper()}"
    if not (folder := os.environ.get(variable)):
        pytest.skip(f"{variable} does not name the {package} folder of an unzipped wheel")
    command = [sys.executable, "-m", "tests.support.real_engines", package, folder]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout.splitlines()[-1])
    print(package, errors)
    assert list(errors) == backends
    assert max(errors.values()) < (1e-2 if ON_GPU else 1e-5)
