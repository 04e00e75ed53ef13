import subprocess
import sys
from pathlib import Path

import pytest


def test_decoding_in_another_process_gives_the_same_tokens():
    example = Path(__file__).parents[2] / "examples" / "prefill_decode.py"
    received, *runs = subprocess.check_output([sys.executable, example], text=True).splitlines()
    assert received == "Received the KV of 49 tokens"
    apart, together = (line.split(":")[1].strip().rsplit(" ", 1) for line in runs)
    assert apart[0] == together[0]
    # Random weights may repeat one token whatever the KV, but not with the same logit.
    assert float(apart[1]) == pytest.approx(float(together[1]), abs=1e-3)
