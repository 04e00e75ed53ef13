"""Imports point one way, the host half never loads JAX, and only the bridge loads torch."""

import ast
import collections
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "kvjax"
LAYERS = [
    "__main__",
    "cli",
    "integrations",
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


def module_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def find_circle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def import_graph(sources):
    """Each module's imports from the others, wherever in the file they stand."""
    graph = {}
    for name, path in sources.items():
        # `from a import b` names the module `a.b` if there is one, and otherwise a member of `a`.
        names = [(".".join(parts), ".".join(parts[:-1])) for parts in imports(path)]
        graph[name] = {whole if whole in sources else package for whole, package in names}
        graph[name] &= sources.keys()
    return graph


def test_no_files_import_each_other_in_a_circle():
    sources = {module_of(path): path for path in PACKAGE.rglob("*.py")}
    assert find_circle(import_graph(sources)) is None


def test_a_circle_through_type_checking_or_a_function_is_found(tmp_path):
    (a := tmp_path / "a.py").write_text("if TYPE_CHECKING:\n    from p.b import B\n")
    (b := tmp_path / "b.py").write_text("def f():\n    from p import a\n")
    assert set(find_circle(import_graph({"p.a": a, "p.b": b}))) == {"p.a", "p.b"}


def private_names(tree):
    """The names with one leading underscore that a file defines, and those that it uses."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("kvjax"):
            used.update(alias.name for alias in node.names)
    return [{name for name in names if re.match(r"_[^_]", name)} for names in (defined, used)]


def test_no_file_uses_the_private_names_of_another():
    names = {path: private_names(ast.parse(path.read_text())) for path in SOURCES}
    ours = set().union(*(defined for defined, _ in names.values()))
    ours -= {*dir(collections.namedtuple("Any", [])), "_buffers"}  # The last is a torch module's.
    found = {module_of(path): (used - own) & ours for path, (own, used) in names.items()}
    assert {module: each for module, each in found.items() if each} == {}


def test_the_tiers_decide_without_jax():
    for path in (PACKAGE / "tiers" / "placement").glob("*.py"):
        for parts in imports(path):
            is_host_half = parts[1:2] and parts[1] in HOST_HALF
            assert parts[0] != "kvjax" or is_host_half or parts[1:3] == ["tiers", "placement"], path
