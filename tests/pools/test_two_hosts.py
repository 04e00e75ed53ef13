import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.pool_generate import generate, toy_plan


def test_two_processes_give_the_tokens_of_one_device_and_decide_alike():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.support.pool_generate", address, str(process)],
            cwd=Path(__file__).parents[2],
            env=env | {"PYTHONHASHSEED": str(process + 1)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for process in range(2)
    ]
    try:
        outputs = [host.communicate(timeout=600)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    assert first["tokens"] == generate(toy_plan())[0]
    assert len(set(first["fingerprints"])) == len(first["fingerprints"])
