"""Runs an op on a back end by the best means that this machine has."""

import contextlib
import functools
import io

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from kvjax.errors import UnsupportedError
from kvjax.pallas import backends_used
from tests.support.gpu_simulator import simulated_gpu

PLATFORM = jax.default_backend()

_TARGETS = {
    "gpu": AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda"),
    "tpu": AbstractDevice("TPU v6 lite", 1, "tpu"),
}

needs_accelerator = pytest.mark.skipif(PLATFORM == "cpu", reason="needs a GPU or a TPU")


def compiling_for(backend):
    """A context in which code is traced as if for that back end's hardware."""
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=_TARGETS[backend]))


def params(cases, gpu_cases=()):
    """(back end, case) pairs. A case's `backends` must run it; the GPU may refuse the rest."""
    pairs = [(backend, case, True) for case in cases for backend in case.backends]
    pairs += [("gpu", case, False) for case in cases if "gpu" not in case.backends]
    pairs += [("gpu", case, True) for case in gpu_cases]
    return [
        pytest.param(Runner(backend, required), case, id=f"{backend}-{case.name}")
        for backend, case, required in pairs
        if backend == "xla" or PLATFORM in (backend, "cpu")
    ]


class Runner:
    def __init__(self, backend, required=True):
        self.backend = backend
        self._required = required

    def check(self, verify, op, *args):
        """Call `verify(op(*args, backend=..., interpret=...))`, with `op` under `jit`.

        Without its hardware, a kernel is lowered for it, and verified in an interpreter.
        """
        op = functools.partial(op, backend=self.backend)
        try:
            if self.backend in ("xla", PLATFORM):
                verify(jax.device_get(jax.jit(op)(*args)))
                return
            # Lowering for CUDA is slow, so it is left to the cases that are there for the GPU.
            if self.backend == "tpu" or (self._required and jax.__version_info__ >= (0, 11)):
                self._lower(op, args)
            verify(self._interpret(op, args))
        except UnsupportedError as error:
            if self._required and (self.backend != PLATFORM or _has_kernels()):
                raise
            pytest.skip(str(error))

    def _lower(self, op, args):
        with compiling_for(self.backend):
            jitted = jax.jit(op)
            assert set(backends_used(jitted, *args).values()) == {(self.backend,)}
            platform = _TARGETS[self.backend].platform
            text = jitted.trace(*args).lower(lowering_platforms=(platform,)).as_text()
        assert {"gpu": "mosaic_gpu", "tpu": "tpu_custom_call"}[self.backend] in text

    def _interpret(self, op, args):
        with simulated_gpu() if self.backend == "gpu" else no_tpu_races():
            return jax.device_get(jax.jit(functools.partial(op, interpret=True))(*args))


def _has_kernels():
    """Whether this machine's accelerator is one that the kernels are written for."""
    capability = getattr(jax.devices()[0], "compute_capability", "9.0")
    return PLATFORM == "tpu" or (capability == "9.0" and jax.__version_info__ >= (0, 11))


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
