"""Imports point one way, the host half never loads JAX, and only the bridge loads torch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "kvjax"
LAYERS = [
    "__main__",
    "cli",
    "engine",
    "testing",
    "torch_compat",
    "metrics",
    "tiers",
    "pools",
    "pallas",
    "manager",
    "prefix",
    "allocators",
    "planning",
    "errors",
]
HOST_HALF = LAYERS[LAYERS.index("manager") :]
SOURCES = sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"})


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down_the_list():
    for path in SOURCES:
        allowed = LAYERS[LAYERS.index(layer_of(path)) :]
        for parts in imports(path):
            if parts[0] == "kvjax":
                # The top level re-exports everything from `tiers` down.
                target = parts[1] if parts[1:] and parts[1] in LAYERS else "metrics"
                assert target in allowed, f"{path} imports {'.'.join(parts)}"


@pytest.mark.parametrize(
    ("libraries", "barred"),
    [
        ({"jax", "jaxlib", "flax", "chex"}, HOST_HALF),
        ({"torch", "transformers"}, set(LAYERS) - {"torch_compat"}),
    ],
    ids=["jax", "torch"],
)
def test_frameworks_stay_in_their_packages(libraries, barred):
    for path in SOURCES:
        if layer_of(path) in barred:
            assert not libraries & {parts[0] for parts in imports(path)}, path


def test_a_scheduler_process_loads_neither_jax_nor_torch():
    script = """
import sys, kvjax
spec = kvjax.ModelSpec.dense(num_layers=2, num_kv_heads=2, head_dim=64, context_len=512)
manager = kvjax.CacheManager(kvjax.plan(spec, memory="8MiB", platform="gpu"))
manager.commit(manager.prepare([manager.admit([1, 2, 3])], [3]))
print(sorted({"jax", "torch"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
