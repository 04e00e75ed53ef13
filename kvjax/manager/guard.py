"""Catches a second thread inside a manager, and a call that was interrupted half way."""

import functools
import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from kvjax.errors import ConcurrentUseError, InterruptedCallError, KVJaxError


class Guard:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Also taken by readers on other threads, such as a metrics scraper."""
        self.is_entered = False
        self.is_changing = False
        """A guarded method sets this before its first change, and returning clears it. If it is
        still set when the next one starts, the books are half updated."""

    def refuse_second_thread(self, method: str, owner: object) -> None:
        if not self.lock.acquire(blocking=False):
            raise ConcurrentUseError(
                f"{method}() was called while another thread is using this "
                f"{type(owner).__name__}. Use it from one thread at a time."
            )
        self.lock.release()


class Guarded:
    """An object that works on a manager's books."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard


Self = TypeVar("Self", bound=Guarded)
Args = ParamSpec("Args")
Result = TypeVar("Result")
Method = Callable[Concatenate[Self, Args], Result]


def exclusive(method: Method[Self, Args, Result]) -> Method[Self, Args, Result]:
    """Refuse to run beside another thread, or on books that an interrupt has left half updated.

    Guarded methods do not call each other.
    """

    @functools.wraps(method)
    def guarded(self: Self, /, *args: Args.args, **kwargs: Args.kwargs) -> Result:
        guard = self._guard
        if guard.is_entered:
            guard.refuse_second_thread(method.__name__, self)
        with guard.lock:
            if guard.is_changing:
                raise InterruptedCallError(
                    "An earlier call was interrupted while it was changing the manager, by Ctrl-C "
                    "for example. Call reset() on the manager, and resume its sequences."
                )
            try:
                guard.is_entered = True
                result = method(self, *args, **kwargs)
                guard.is_changing = False
                return result
            except KVJaxError:  # A refusal leaves the books whole.
                guard.is_changing = False
                raise
            finally:
                guard.is_entered = False

    return guarded


def mending(method: Method[Self, Args, Result]) -> Method[Self, Args, Result]:
    """Like `exclusive`, for a method that also works after an interrupt.

    The method clears `is_changing` itself, if the books are whole when it is done.
    """

    @functools.wraps(method)
    def guarded(self: Self, /, *args: Args.args, **kwargs: Args.kwargs) -> Result:
        guard = self._guard
        if guard.is_entered:
            guard.refuse_second_thread(method.__name__, self)
        with guard.lock:
            try:
                guard.is_entered = True
                return method(self, *args, **kwargs)
            finally:
                guard.is_entered = False

    return guarded
