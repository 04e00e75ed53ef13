"""Choosing and calling the back end of an op.

An op is a package with the modules `xla`, `gpu` and `tpu`. Each has a function of the op's name.
The Pallas modules give it a keyword `interpret`, and also have `unsupported(*same arguments)`,
which returns the reason or None; where ops differ in that, each has its own `unsupported_NAME`.
They may have `slower_than_xla(*same arguments)`.

`gpu` picks the best kernel for the card. The back end "sm80" asks for the one that runs on every
card, which is the module `sm80`, or `gpu` where an op has no other.
"""

import functools
import importlib
import importlib.util
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NoReturn, get_args

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, subjaxprs

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.pallas.targets import device_kind, target_platform, unsupported_card

Backend = Literal["xla", "gpu", "sm80", "tpu"]

_log = logging.getLogger("kvjax.pallas")
_TRACE_PREFIX = "kvjax__"


def check_backend(backend: Any) -> None:
    if backend not in (None, *get_args(Backend)):
        raise InvalidArgumentError(
            f"backend must be 'xla', 'gpu', 'sm80', 'tpu' or None, not {backend!r}."
        )


def _platform_of(backend: str) -> str:
    return "gpu" if backend == "sm80" else backend


def _missing_hardware(backend: str) -> str | None:
    if target_platform() != _platform_of(backend):
        return f"the device is {device_kind()!r}, and interpret=True was not given"
    return unsupported_card() if _platform_of(backend) == "gpu" else None


@functools.cache
def _warn_once(op: str, reason: str) -> None:
    _log.warning("%s runs through XLA, which is slower: %s.", op, reason)


@jax.custom_jvp
def _identity(x: Any) -> Any:
    return x


@_identity.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise UnsupportedError(
        "The cache has no derivatives: it stores bits, and what earlier steps wrote has no "
        "history. Train without it, or apply jax.lax.stop_gradient to the arrays that go in."
    )


def no_derivative(tree: Any) -> Any:
    """The same arrays, which raise if differentiated. Through a cast to bits JAX would give 0."""
    return jax.tree.map(lambda x: _identity(x) if _may_have_derivative(x) else x, tree)


def _may_have_derivative(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.floating)


class Op:
    """Dispatches the validated arguments of one op."""

    def __init__(self, package: str, name: str) -> None:
        self._package = package
        self._name = name
        self._jitted = functools.cache(self._jit)

    def __call__(self, *args: Any, backend: Backend | None, interpret: bool) -> Any:
        with jax.named_scope(f"kvjax.{self._name}"):
            return self._jitted(self._select(args, backend, interpret), interpret)(*args)

    def _module_name(self, backend: str) -> str | None:
        names = (f"{self._package}.{name}" for name in (backend, _platform_of(backend)))
        return next((name for name in names if importlib.util.find_spec(name)), None)

    def _module(self, backend: str) -> ModuleType:
        # Imported on first use, so that nobody pays for another platform's Pallas.
        return importlib.import_module(str(self._module_name(backend)))

    def _obstacle(self, args: tuple[Any, ...], backend: str, interpret: bool) -> str | None:
        if self._module_name(backend) is None:
            return "it has no kernel for this platform"
        if not interpret and (missing := _missing_hardware(backend)):
            return missing
        module = self._module(backend)
        return (getattr(module, f"unsupported_{self._name}", None) or module.unsupported)(*args)

    def _select(self, args: tuple[Any, ...], backend: str | None, interpret: bool) -> str:
        check_backend(backend)
        choice = backend or target_platform()
        if choice in ("xla", "cpu"):
            return "xla"
        reason = self._obstacle(args, choice, interpret)
        if backend is not None:
            if reason:
                raise UnsupportedError(
                    f"The {backend!r} back end cannot run {self._name}: {reason}. "
                    "Use backend='xla', or leave the choice to kvjax."
                )
            return backend
        if reason:
            _warn_once(self._name, reason)
            return "xla"
        slower = getattr(self._module(choice), "slower_than_xla", None)
        return "xla" if slower and slower(*args) else choice

    def _jit(self, backend: str, interpret: bool) -> Callable[..., Any]:
        """Under its own `jit`, a kernel is traced and lowered once for all of a model's layers."""
        kernel = getattr(self._module(backend), self._name)

        def call(*args: Any) -> Any:
            args = no_derivative(args)
            return kernel(*args) if backend == "xla" else kernel(*args, interpret=interpret)

        call.__name__ = f"{_TRACE_PREFIX}{self._name}__{backend}"
        return jax.jit(call)


def backends_used(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, tuple[str, ...]]:
    """Trace `fn(*args, **kwargs)` and list the back ends that each op in it runs on.

    `fn` may be one op or a whole model step, jitted or not. Nothing runs and nothing is donated.
    The result looks like `{"write_kv": ("gpu",), "paged_attention": ("gpu", "xla")}`.
    """
    jitted: Any = fn if hasattr(fn, "trace") else jax.jit(fn)
    found: dict[str, set[str]] = {}
    pending: list[Jaxpr] = [jitted.trace(*args, **kwargs).jaxpr.jaxpr]
    while pending:
        jaxpr = pending.pop()
        for equation in jaxpr.eqns:
            name = str(equation.params.get("name"))
            if name.startswith(_TRACE_PREFIX):
                _, op, backend = name.split("__")
                found.setdefault(op, set()).add(backend)
        pending.extend(subjaxprs(jaxpr))
    return {op: tuple(sorted(backends)) for op, backends in sorted(found.items())}
