"""Undoes what Ctrl-C does to JAX when it arrives inside a jitted call."""

import contextlib
import traceback
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def clean_interrupts() -> Iterator[None]:
    """Let Ctrl-C out as a `KeyboardInterrupt` that holds no memory and slows no later call."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        _clean_up(interrupt)
        raise
    except ValueError as error:
        # JAX wraps whatever is raised while it compares a call's static arguments.
        if not isinstance(error.__cause__, KeyboardInterrupt):
            raise
        _clean_up(error)
        raise error.__cause__ from None


def _clean_up(error: BaseException) -> None:
    # JAX never caches a program whose lowering was broken off, so it would compile in every step.
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_code.co_name == "cache_miss" for frame, _ in frames):
        jax.clear_caches()
    # A notebook keeps the traceback, whose frames may hold a step's result: a whole cache.
    traceback.clear_frames(error.__traceback__)
