"""Runs an op on a back end by the best means that this machine has."""

import contextlib
import dataclasses
import functools
import io
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from kvjax.errors import UnsupportedError
from kvjax.pallas import backends_used, targets
from tests.support.gpu_simulator import SMALL_HOPPER, simulated_gpu

PLATFORM = jax.default_backend()

_TARGETS = {
    "gpu": AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda"),
    "tpu": AbstractDevice("TPU v6 lite", 1, "tpu"),
}

CARDS = {
    "A100": targets.Card((8, 0), 108, 163 * 1024),
    "L4": targets.Card((8, 9), 58, 99 * 1024),
    "B200": targets.Card((10, 0), 148, 227 * 1024),
    "RTX5090": targets.Card((12, 0), 170, 99 * 1024),
}
_SIMULATED = {"gpu": SMALL_HOPPER, "sm80": dataclasses.replace(CARDS["L4"], multiprocessors=6)}

needs_accelerator = pytest.mark.skipif(PLATFORM == "cpu", reason="needs a GPU or a TPU")


def compiling_for(backend):
    """A context in which code is traced as if for that back end's hardware."""
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=_TARGETS[backend]))


@contextlib.contextmanager
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@contextlib.contextmanager
def as_if_on(card):
    """Traces that were cached for another card are dropped, before and after."""
    if card is None:
        yield
        return
    jax.clear_caches()
    try:
        with mock.patch.object(targets, "card", return_value=card):
            yield
    finally:
        jax.clear_caches()


def params_on(name, cases):
    """Cases for the default GPU back end, shaped for one of `CARDS`. This card must have room."""
    card = CARDS[name]
    if PLATFORM == "cpu":
        runner, wanted = Runner("gpu", False, dataclasses.replace(card, multiprocessors=6)), cases
    else:
        fits = PLATFORM == "gpu" and card.shared_bytes <= targets.card().shared_bytes
        has_kernels = card.capability >= (9, 0) or jax.__version_info__ >= (0, 11)
        runner, wanted = Runner("gpu", True, card), cases if fits and has_kernels else ()
    return [pytest.param(runner, case, id=f"{name}-{case.name}") for case in wanted]


def params(cases, gpu_cases=(), gpu_backends=("gpu",)):
    """(back end, case) pairs. A case's `backends` must run it; a GPU may refuse the rest."""
    pairs = [(backend, case, True) for case in cases for backend in case.backends]
    for backend in gpu_backends:
        pairs += [(backend, case, False) for case in cases if backend not in case.backends]
        pairs += [(backend, case, True) for case in gpu_cases]
    return [
        pytest.param(Runner(backend, required), case, id=f"{backend}-{case.name}")
        for backend, case, required in pairs
        if backend == "xla" or PLATFORM in (_platform(backend), "cpu")
    ]


def _platform(backend):
    return "gpu" if backend == "sm80" else backend


class Runner:
    def __init__(self, backend, required=True, card=None):
        """With a `card`, the kernels take the shapes that they would have on that one."""
        self.backend, self._platform = backend, _platform(backend)
        self._required, self._card = required, card

    def check(self, verify, op, *args):
        """Call `verify(op(*args, backend=..., interpret=...))`, with `op` under `jit`.

        Without its hardware, a kernel is lowered for it, and verified in an interpreter.
        """
        op = functools.partial(op, backend=self.backend)
        try:
            if self._platform in ("xla", PLATFORM):
                with strict_promotion(), as_if_on(self._card):
                    result = jax.jit(op)(*args)
                verify(jax.device_get(result))
                return
            # Lowering for CUDA is slow, so it is left to the cases that are there for the GPU.
            if self._required:
                self._lower(op, args)
            verify(self._interpret(op, args))
        except UnsupportedError as error:
            card_is_too_old = self._platform == PLATFORM == "gpu" and targets.unsupported_card()
            if self._required and not card_is_too_old:
                raise
            pytest.skip(str(error))

    def _lower(self, op, args):
        with compiling_for(self._platform), strict_promotion():
            jitted = jax.jit(op)
            assert set(backends_used(jitted, *args).values()) == {(self.backend,)}
            platform = _TARGETS[self._platform].platform
            text = jitted.trace(*args).lower(lowering_platforms=(platform,)).as_text()
        assert {"gpu": "mosaic_gpu", "tpu": "tpu_custom_call"}[self._platform] in text

    def _interpret(self, op, args):
        card = self._card or _SIMULATED.get(self.backend)
        simulation = no_tpu_races() if self.backend == "tpu" else simulated_gpu(card)
        with simulation, as_if_on(self._card):
            return jax.device_get(jax.jit(functools.partial(op, interpret=True))(*args))


@contextlib.contextmanager
def no_tpu_races():
    """The newest TPU interpreter raises on a race, but older ones only print it."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        yield
    assert "RACE DETECTED" not in printed.getvalue(), printed.getvalue()


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    bits = f"uint{8 * expected.dtype.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))
