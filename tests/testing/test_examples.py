import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "reuse"), [("flax_attention", "Reused 12 of 14"), ("hybrid_model", "Reused 40 of 43")]
)
def test_the_second_request_reuses_the_first(name, reuse, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-1].startswith(reuse)


def test_the_example_tests_pass():
    names = runpy.run_path(str(EXAMPLES / "unit_test.py"))
    tests = [test for name, test in names.items() if name.startswith("test_")]
    assert len(tests) == 3
    for test in tests:
        test()
