"""The device that the code being traced is compiled for."""

import dataclasses
import re
from typing import Any

import jax

from kvjax.pallas.compat import JAX_VERSION


@dataclasses.dataclass(frozen=True)
class Card:
    """An NVIDIA GPU. The defaults are an H100's."""

    capability: tuple[int, ...] = (9, 0)
    multiprocessors: int = 132
    shared_bytes: int = 227 * 1024
    """The most shared memory that one thread block may have."""

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)


def target_platform() -> str:
    """One of "cpu", "gpu" and "tpu"."""
    kind = device_kind().lower()
    return "cpu" if kind == "cpu" else "tpu" if kind.startswith("tpu") else "gpu"


def device_kind() -> str:
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    return (abstract or _default_device()).device_kind


def card() -> Card:
    """The target card. For one that is not present, JAX generates Hopper's code."""
    device = _present_device()
    if not hasattr(device, "compute_capability"):
        return Card()
    capability = tuple(map(int, device.compute_capability.split(".")))
    return Card(capability, device.core_count, device.shared_memory_per_block_optin)


def unsupported_card() -> str | None:
    """Why the Mosaic GPU kernels cannot run on the target, which is a GPU, or None."""
    kind, device = device_kind(), _present_device()
    if device is None:
        is_hopper = re.search(r"\bG?H\d+", kind)
        return None if is_hopper else f"without the card, JAX compiles for Hopper, not for {kind!r}"
    if not re.fullmatch(r"\d+\.\d+", device.compute_capability) or card().capability < (8, 0):
        return f"the Mosaic GPU kernels need an NVIDIA card from Ampere on, not {kind!r}"
    if card().capability < (9, 0) and JAX_VERSION < (0, 11):
        return f"on {kind!r}, Mosaic GPU needs JAX 0.11 or later, not {jax.__version__}"
    return None


def _default_device() -> Any:
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def _present_device() -> Any:
    """A device of the target's kind, or None when compiling for absent hardware."""
    device = _default_device()
    return device if device.device_kind == device_kind() else None
