"""The names of number formats and platforms, and the spellings that are accepted for them."""

import reprlib

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and the fp8 types)
import numpy as np

from kvjax.errors import InvalidArgumentError

NUMPY_NAMES = {
    "float32": "float32",
    "float16": "float16",
    "bf16": "bfloat16",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    "fp4": "float4_e2m1fn",
}
"""Each kv dtype, and NumPy's name for one of its elements."""

UNQUANTIZED = ("float32", "float16", "bf16")

TPU_PLATFORMS = ("tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-v7x")
PLATFORMS = ("cpu", "gpu", *TPU_PLATFORMS)
TPU_LANES = 128
TPU_SUBLANES = 8

_DTYPE_ALIASES = {
    **{name: name for name in NUMPY_NAMES},
    **{numpy_name: name for name, numpy_name in NUMPY_NAMES.items()},
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp8", "e4m3", "fp8_e4m3fn", "float8_e4m3"), "fp8_e4m3"),
    **dict.fromkeys(("e5m2",), "fp8_e5m2"),
    **dict.fromkeys(("fp4_e2m1", "e2m1", "float4_e2m1fn_x2"), "fp4"),
}
_PLATFORM_ALIASES = {
    **{name: name for name in PLATFORMS},
    **{name.removeprefix("tpu-"): name for name in TPU_PLATFORMS},
    **dict.fromkeys(("cuda", "rocm"), "gpu"),
    **dict.fromkeys(("tpu7x", "tpu-v7"), "tpu-v7x"),
    "tpu": "tpu-v6e",
}


def canonical_dtype(dtype: object, name: str = "kv_dtype") -> str:
    """Turn a name, or a NumPy, JAX or torch dtype, into a key of `NUMPY_NAMES`."""
    text = getattr(dtype, "__name__", None) or str(dtype)
    key = text.strip().lower().removeprefix("torch.").replace("-", "_")
    if key not in _DTYPE_ALIASES:
        raise InvalidArgumentError(
            f"{name} must be one of {', '.join(NUMPY_NAMES)}, not {reprlib.repr(text)}."
        )
    return _DTYPE_ALIASES[key]


def canonical_platform(platform: object) -> str:
    """Turn a platform's name into a member of `PLATFORMS`."""
    key = str(platform).strip().lower().replace("_", "-").replace(" ", "-")
    if key not in _PLATFORM_ALIASES:
        raise InvalidArgumentError(
            f"platform must be one of {', '.join(PLATFORMS)}, not {reprlib.repr(platform)}."
        )
    return _PLATFORM_ALIASES[key]


def stored_dtype(kv_dtype: str, platform: str) -> str:
    """The NumPy name of the type in which a buffer holds elements of `kv_dtype`."""
    name = NUMPY_NAMES[kv_dtype]
    # XLA on CPU widens these types to update them, which would copy the whole pool.
    if platform == "cpu" and kv_dtype in ("bf16", "fp8_e4m3", "fp8_e5m2"):
        return f"uint{8 * np.dtype(name).itemsize}"
    # TPU kernels cannot even move float16.
    return "uint16" if platform in TPU_PLATFORMS and kv_dtype == "float16" else name
