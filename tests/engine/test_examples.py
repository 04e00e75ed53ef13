import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_rl_rollouts_prefill_once_for_each_set_of_weights(capsys):
    runpy.run_path(str(EXAMPLES / "rl_rollouts.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert lines == [f"Round {i}: prompt tokens reused [0, 32, 32, 32]" for i in range(2)]
