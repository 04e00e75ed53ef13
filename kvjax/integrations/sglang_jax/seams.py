"""Where kvjax goes into sglang-jax, which has no plug-in interface."""

import functools
import hashlib
import importlib.util
from pathlib import Path
from typing import Any

from kvjax.errors import UnsupportedError

COMMIT = "cddbf6f1cc33cbdd453bd8f36ff7051cf46ca176"
"""The commit of sgl-project/sglang-jax that this fits."""

_SEAMS = {
    "entrypoints/engine.py": "a4f63fb49ac3",
    "layers/attention/flashattention_backend.py": "c63445a6a75f",
    "layers/radix_attention.py": "1ee6007e8ad5",
    "mem_cache/allocator.py": "fe0774236014",
    "mem_cache/base_prefix_cache.py": "272f4ca80cfe",
    "mem_cache/memory_pool.py": "47b926b367a8",
    "mem_cache/radix_cache.py": "68f376e18345",
    "mem_cache/registry.py": "936ddc2bade6",
    "model_executor/model_runner.py": "e87118a214f0",
    "model_executor/model_runner_kv_cache_mixin.py": "8211254d06cd",
}
"""The files that are patched, subclassed or read by layout, each with the start of its SHA-256."""


@functools.cache
def install() -> None:
    """Make every sglang-jax engine that starts from now on use kvjax, also in its own processes.

    Raises:
        UnsupportedError: sglang-jax is missing, or differs from `COMMIT` where kvjax goes in.
    """
    _check_seams()
    from sgl_jax.srt.entrypoints import engine
    from sgl_jax.srt.mem_cache import registry
    from sgl_jax.srt.model_executor.model_runner import ModelRunner

    from kvjax.integrations.sglang_jax import allocator, attention, tree

    make_pools, make_tree = ModelRunner._init_pools, registry.default_radix_cache_factory

    def make_backend(runner: Any) -> Any:
        _check_supported(runner)
        return attention.for_runner(runner)

    def make_pools_and_allocator(runner: Any, *args: Any, **kwargs: Any) -> None:
        make_pools(runner, *args, **kwargs)
        runner.token_to_kv_pool_allocator = allocator.in_place_of(runner.token_to_kv_pool_allocator)

    ModelRunner._get_attention_backend = make_backend
    ModelRunner._init_pools = make_pools_and_allocator
    registry.default_radix_cache_factory = lambda context: tree.in_place_of(make_tree(context))
    engine.run_scheduler_process = _run_scheduler


def _run_scheduler(*args: Any) -> None:
    """The scheduler's process is spawned, so it starts without the patches."""
    from sgl_jax.srt.managers.scheduler import run_scheduler_process

    install()
    run_scheduler_process(*args)


def _check_seams() -> None:
    spec = importlib.util.find_spec("sgl_jax")
    if spec is None or not spec.submodule_search_locations:
        raise UnsupportedError(f"sglang-jax is not installed. Install its commit {COMMIT[:7]}.")
    folder = Path(spec.submodule_search_locations[0]) / "srt"
    for name, expected in _SEAMS.items():
        path = folder / name
        found = hashlib.sha256(path.read_text("utf-8").encode()) if path.is_file() else None
        if found is None or not found.hexdigest().startswith(expected):
            raise UnsupportedError(
                f"This sglang-jax has another {name} than its commit {COMMIT[:7]}, which kvjax "
                "fits. Install that commit."
            )


def _check_supported(runner: Any) -> None:
    options = runner.server_args
    obstacles = {
        "MLA": runner.use_mla_backend,
        "recurrent layers": runner.linear_recurrent_config is not None,
        "speculative_algorithm": options.speculative_algorithm,
        "enable_unified_radix_tree": options.enable_unified_radix_tree,
        "schedule_policy='dfs-weight'": options.schedule_policy == "dfs-weight",
    }
    if found := [name for name, applies in obstacles.items() if applies]:
        raise UnsupportedError(f"sglang-jax on kvjax does not run with {' or '.join(found)}.")
