"""Two JAX processes that talk to each other on loopback alone."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax

from tests.support.ports import reserved_port


def run_hosts(module, *arguments, num_devices=1):
    """Run `python -m module` twice. Each calls `join`, and prints JSON as its last line."""
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(num_devices)}
    with reserved_port() as port:
        hosts = [
            subprocess.Popen(
                [sys.executable, "-m", module, f"127.0.0.1:{port}", str(process), *arguments],
                cwd=Path(__file__).parents[2],
                env=env | {"PYTHONHASHSEED": str(process + 1)},
                stdout=subprocess.PIPE,
            )
            for process in range(2)
        ]
        try:
            outputs = [host.communicate(timeout=600)[0] for host in hosts]
        finally:
            for host in hosts:
                host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def join():
    """Connect to the other host. Returns the arguments that `run_hosts` was given."""
    address, process, *arguments = sys.argv[1:]
    # Left alone, the collectives would listen on whatever address the host's name has.
    bindings = jax._src.lib._jax
    bindings.make_gloo_tcp_collectives = functools.partial(
        bindings.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=300,
    )
    return arguments
