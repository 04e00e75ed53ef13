import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytest.importorskip("transformers")
pytestmark = pytest.mark.hub


def run(name, capsys):
    """The examples themselves compare their tokens with those of transformers' own cache."""
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def test_smollm2_gives_the_same_tokens_through_the_bridge(capsys):
    output = run("transformers_reuse.py", capsys)
    assert re.findall(r"Reused (\d+)", output) == ["0", "16"]
    assert "Paris" in output


@pytest.mark.slow
def test_each_framework_decodes_what_the_other_prefilled(capsys):
    output = run("torch_and_jax.py", capsys)
    assert re.findall(r"decoded (\w+)", output) == ["in_jax", "in_torch"]
    assert "blue" in output
