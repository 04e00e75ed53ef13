"""Catches two threads inside one manager."""

import functools
import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from kvjax.errors import ConcurrentUseError


class Guard:
    def __init__(self) -> None:
        self.user = threading.RLock()
        """Never waited for: a second thread that wants it has broken the contract."""
        self.state = threading.RLock()
        """Also taken by readers on other threads, such as a metrics scraper."""


class Guarded(Protocol):
    _guard: Guard


Self = TypeVar("Self", bound=Guarded)
Args = ParamSpec("Args")
Result = TypeVar("Result")


def exclusive(
    method: Callable[Concatenate[Self, Args], Result],
) -> Callable[Concatenate[Self, Args], Result]:
    """Refuse, instead of waiting, when another thread is in a guarded method of the object."""

    @functools.wraps(method)
    def guarded(self: Self, /, *args: Args.args, **kwargs: Args.kwargs) -> Result:
        guard = self._guard
        if not guard.user.acquire(False):
            raise ConcurrentUseError(
                f"{method.__name__}() was called while another thread is using this "
                f"{type(self).__name__}. Use it from one thread at a time."
            )
        try:
            with guard.state:
                return method(self, *args, **kwargs)
        finally:
            guard.user.release()

    return guarded
