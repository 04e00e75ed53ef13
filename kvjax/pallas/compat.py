"""What differs between the supported versions of JAX."""

from typing import Any

import jax

JAX_VERSION: tuple[int, ...] = jax.__version_info__


GPU_READ_ONLY: dict[str, Any] = {"write": False} if JAX_VERSION >= (0, 12) else {}
"""Arguments of `plgpu.RefType` for a kernel's input, which inline code may no longer write."""
