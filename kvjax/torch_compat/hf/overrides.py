"""Puts a function around a method of one module, in a way that copies of the module do not keep."""

import copy
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch


class Override:
    """Stands in for `module.<name>`, and calls `handler(module, original, args, kwargs)`.

    Several bridges can share one whose handler has no state, and it keeps none of them alive.
    """

    def __init__(self, module: torch.nn.Module, name: str, handler: Callable[..., Any]) -> None:
        self._module, self._name, self.handler = module, name, handler
        self._users: set[object] = set()
        self._was_set = name in vars(module)
        self.original = getattr(module, name)
        # `generate` chooses its arguments by the signature.
        self.__signature__ = inspect.signature(self.original)
        self.__name__, self.__doc__ = name, self.original.__doc__

    @classmethod
    def install(
        cls, module: torch.nn.Module, name: str, handler: Callable[..., Any]
    ) -> Callable[[], None]:
        """Returns a function that undoes this, and that a finalizer may call."""
        override, user = vars(module).get(name), object()
        if not isinstance(override, cls):
            override = cls(module, name, handler)
        override.handler = handler
        override._users.add(user)
        setattr(module, name, override)
        ref = weakref.ref(override)  # A finalizer must not keep the module alive.

        def undo() -> None:
            if (alive := ref()) is not None:
                alive._remove(user)

        return undo

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.handler(self._module, self.original, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A deep copy or a pickle of the module gets the method that was there before."""
        if self._was_set:
            return copy.copy, (self.original,)
        return getattr, (self._module, self._name)

    def _remove(self, user: object) -> None:
        self._users.discard(user)
        # If another library has wrapped it since, it stays, and passes every call on.
        if self._users or vars(self._module).get(self._name) is not self:
            return
        if self._was_set:
            setattr(self._module, self._name, self.original)
        else:
            delattr(self._module, self._name)
