"""The hooks that others have put on a model's modules.

What a hook computes cannot be read from it, and may depend on anything. So KV is shared only under
hooks that are seen to leave their module's inputs and outputs alone.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as torch_module

from kvjax.torch_compat.hf.fingerprint import version
from kvjax.torch_compat.hf.overrides import Override


class HookActedError(Exception):
    """Ends a forward pass in which a hook changed something. It never reaches the user."""

    def __init__(self, codes: set[Any]) -> None:
        self.codes = codes


class Hooks:
    """The hooks at the time of one call. Those of `root` itself run outside the bridge."""

    def __init__(self, root: Module, modules: Iterable[Module]) -> None:
        self._before: dict[Module, set[Any]] = {}
        self._after: dict[Module, set[Any]] = {}
        self._adapted: list[Module] = []
        self.adapter_names: list[str] | None = None
        """Each row's adapter, if PEFT was given `adapter_names`. It hands them out by hooks."""
        self.has_unobservable = bool(
            torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
        )
        """Whether code runs whose effect cannot be watched: a global hook or a replaced method."""
        for module in modules:
            if module is not root:
                self._read(module)
        self.codes: set[Any] = set().union(*self._before.values(), *self._after.values())
        """The hooks' code, by which one is recognised when it is registered again."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Make this thread's forward passes raise `HookActedError` if a hook changes anything."""
        with contextlib.ExitStack() as stack:
            for module, codes in self._before.items():
                register = functools.partial(module.register_forward_pre_hook, with_kwargs=True)
                _surround(stack, register, codes)
            for module, codes in self._after.items():
                _surround(stack, module.register_forward_hook, codes)
            yield

    @contextlib.contextmanager
    def for_row(self, row: int) -> Iterator[None]:
        """Give PEFT's layers one row's adapter, for a pass in which that row runs alone."""

        def choose(args: tuple, kwargs: dict[str, Any]) -> Any:
            assert self.adapter_names is not None
            return args, {**kwargs, "adapter_names": [self.adapter_names[row]]}

        with contextlib.ExitStack() as stack:
            for module in self._adapted:
                hook = _in_this_thread(stack, choose)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def _read(self, module: Module) -> None:
        for hook in list(module._forward_pre_hooks.values()):
            if _package(hook) == "peft" and "adapter_names" in getattr(hook, "keywords", ()):
                self.adapter_names = list(hook.keywords["adapter_names"])  # type: ignore[attr-defined]
                self._adapted.append(module)
            elif _is_foreign(hook):
                self._before.setdefault(module, set()).add(_code(hook))
        for hook in list(module._forward_hooks.values()):
            if _is_foreign(hook):
                self._after.setdefault(module, set()).add(_code(hook))
        kind: type = type(module)
        for name in vars(module).keys() & _method_names(kind):
            self.has_unobservable |= not _is_original(module, name)


def _surround(stack: contextlib.ExitStack, register: Callable[..., Any], codes: set[Any]) -> None:
    """Compare what the first of a module's hooks is given with what the last one leaves."""
    noted: list[list[tuple[Any, Any]]] = []

    def note(*values: Any) -> None:
        noted.append([(leaf, _contents(leaf)) for leaf in _leaves(values)])

    def compare(*values: Any) -> None:
        before, after = noted.pop(), list(_leaves(values))
        if len(before) != len(after) or any(
            leaf is not old or _contents(leaf) != contents
            for (old, contents), leaf in zip(before, after, strict=True)
        ):
            raise HookActedError(codes)

    stack.enter_context(register(_in_this_thread(stack, note), prepend=True))
    stack.enter_context(register(_in_this_thread(stack, compare)))


def _in_this_thread(stack: contextlib.ExitStack, action: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that does nothing in other threads, or once `stack` is closed."""
    threads = {threading.get_ident()}
    stack.callback(threads.clear)
    return lambda _, *values: action(*values) if threading.get_ident() in threads else None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _contents(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return None
    # The version also shows a write to columns that this pass does not have.
    return version(leaf), _Bytes(leaf)


class _Bytes:
    """A copy of a tensor that stays on its device, and equals another even where both are NaN."""

    def __init__(self, tensor: Tensor) -> None:
        copy = tensor.detach().new_empty(tensor.numel())
        copy.view(tensor.shape).copy_(tensor.detach())
        self._data = copy.view(torch.uint8)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bytes) and torch.equal(self._data, other._data)


def _function(hook: Any) -> Any:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return hook


def _code(hook: Any) -> Any:
    function = _function(hook)
    return getattr(function, "__code__", type(function))


def _package(hook: Any) -> str:
    return str(getattr(_function(hook), "__module__", "")).partition(".")[0]


def _is_foreign(hook: Any) -> bool:
    """transformers' own hooks only record outputs, and kvjax's are those of this file."""
    return _package(hook) not in ("transformers", "kvjax")


@functools.cache
def _method_names(kind: type) -> set[str]:
    return {name for name, _ in inspect.getmembers_static(kind, inspect.isfunction)}


def _is_original(module: Module, name: str) -> bool:
    """Whether a method that was set on a module is its class's, bar wrappers known to be inert."""
    method = vars(module).get(name)
    if isinstance(method, Override):
        method = method.original
    if name == "forward" and _package(vars(module).get("_hf_hook")) == "accelerate":
        method = vars(module).get("_old_forward")  # accelerate moves tensors between devices.
    is_own = getattr(method, "__self__", None) is module
    return is_own and getattr(method, "__func__", None) is getattr(type(module), name)
