import subprocess
import sys
from pathlib import Path


def test_decoding_in_another_process_gives_the_same_tokens():
    example = Path(__file__).parents[2] / "examples" / "prefill_decode.py"
    received, *runs = subprocess.check_output([sys.executable, example], text=True).splitlines()
    assert received == "Received the KV of 49 tokens"
    apart, together = (line.split(":")[1].strip() for line in runs)
    assert apart == together
    assert len(set(apart.strip("[]").split(", "))) > 4
