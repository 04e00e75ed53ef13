"""Catches compilation where there should be none."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@contextlib.contextmanager
def assert_no_recompile() -> Iterator[None]:
    """Fail, naming the functions, if JAX compiles anything inside the block, on any thread.

    An eager operation on a new shape counts, since it stalls a serving loop just the same.
    """
    compiled: list[str] = []

    def record(event: str, duration_secs: float, **details: Any) -> None:
        if event == _COMPILE_EVENT:
            compiled.append(str(details.get("fun_name", "an unnamed function")))

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
    if compiled:
        raise AssertionError(
            f"JAX compiled {', '.join(compiled)}. Warm up with StepInputs.empty(bucket) for each "
            "of plan.buckets, and keep other arguments' shapes and types fixed. "
            "jax.config.update('jax_explain_cache_misses', True) says what differed."
        )
