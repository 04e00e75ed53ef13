import gc
import importlib.metadata
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Virtual devices for the sharding tests. JAX reads this when it is first imported.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# The command would otherwise keep compiled steps in the home folder.
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")
# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# There is a test process for each core, so more threads in BLAS or torch would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Most of the suite's time goes into compiling tiny programs, so optimise them less.
if not shutil.which("nvidia-smi"):
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        flags += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Tracing makes millions of objects, and each full collection visits all that have been imported.
gc.set_threshold(50_000, 20, 10)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared_data():
    """Look up a reference file that is not part of the project, or skip the test."""
    folder = os.environ.get("KVJAX_TEST_DATA")

    def find(name):
        if not folder or not Path(folder, name).exists():
            pytest.skip(f"{name} is absent: set KVJAX_TEST_DATA to a folder that holds it")
        return Path(folder, name)

    return find
