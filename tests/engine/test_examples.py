import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_rl_rollouts_prefill_once_for_each_set_of_weights(capsys):
    runpy.run_path(str(EXAMPLES / "rl_rollouts.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert lines == [f"Round {i}: prompt tokens reused [0, 32, 32, 32]" for i in range(2)]


def test_own_scheduler_matches_dense_attention_and_loses_no_slot(capsys):
    names = runpy.run_path(str(EXAMPLES / "own_scheduler.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[:2] == [
        "Reused [0, 0] tokens",
        "Reused [12, 0] tokens",
    ]
    assert names["allocator"].available_size() + names["radix"].evictable_size() == names["SIZE"]
    for tokens in names["answers"]:
        assert len(tokens) == 19
        for end in range(13, 19):
            q, k, v = names["QKV"][:, tokens[:end]]
            weights = np.exp(np.einsum("hd,thd->ht", q[-1], k) / 8**0.5)
            output = np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), v)
            assert tokens[end] == output.argmax()


@pytest.mark.slow
def test_a_compressed_cache_gives_the_same_after_a_hit(capsys):
    runpy.run_path(str(EXAMPLES / "compressed_cache.py"), run_name="__main__")
    assert "192 of 203 tokens were cached" in capsys.readouterr().out
