"""The names of number formats and platforms, and the spellings that are accepted for them."""

import reprlib

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and the fp8 types)
import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.planning.number_formats.base import NumberFormat
from kvjax.planning.number_formats.floats import BF16, FLOAT16, FLOAT32, FP8_E4M3, FP8_E5M2
from kvjax.planning.number_formats.fp4 import FP4

NUMBER_FORMATS = {
    number.name: number for number in (FLOAT32, FLOAT16, BF16, FP8_E4M3, FP8_E5M2, FP4())
}
"""The formats that `kv_dtype` can name."""

UNQUANTIZED = tuple(name for name, number in NUMBER_FORMATS.items() if not number.is_quantized)

TPU_PLATFORMS = ("tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-v7x", "tpu-v8i")
PLATFORMS = ("cpu", "gpu", *TPU_PLATFORMS)
TPU_LANES = 128
TPU_SUBLANES = 8

_DTYPE_ALIASES = {
    **{name: name for name in NUMBER_FORMATS},
    **{each.kernel_dtype: name for name, each in NUMBER_FORMATS.items() if each.kernel_dtype},
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp8", "e4m3", "fp8_e4m3fn", "float8_e4m3"), "fp8_e4m3"),
    **dict.fromkeys(("e5m2",), "fp8_e5m2"),
    **dict.fromkeys(("fp4_e2m1", "e2m1", "float4_e2m1fn", "float4_e2m1fn_x2"), "fp4"),
}
_PLATFORM_ALIASES = {
    **{name: name for name in PLATFORMS},
    **{name.removeprefix("tpu-"): name for name in TPU_PLATFORMS},
    **dict.fromkeys(("cuda", "rocm"), "gpu"),
    **dict.fromkeys(("tpu7x", "tpu-v7"), "tpu-v7x"),
    "tpu8i": "tpu-v8i",
    "tpu": "tpu-v6e",
}


def canonical_dtype(dtype: object, name: str = "kv_dtype") -> str:
    """Turn a name, or a NumPy, JAX or torch dtype, into a key of `NUMBER_FORMATS`."""
    text = getattr(dtype, "__name__", None) or str(dtype)
    key = text.strip().lower().removeprefix("torch.").replace("-", "_")
    if key not in _DTYPE_ALIASES:
        raise InvalidArgumentError(
            f"{name} must be one of {', '.join(NUMBER_FORMATS)}, not {reprlib.repr(text)}."
        )
    return _DTYPE_ALIASES[key]


def number_format(kv_dtype: object) -> NumberFormat:
    """The format that `kv_dtype` names. It may also be a `NumberFormat` that is not listed."""
    if not isinstance(kv_dtype, NumberFormat):
        return NUMBER_FORMATS[canonical_dtype(kv_dtype)]
    if NUMBER_FORMATS.get(kv_dtype.name, kv_dtype) != kv_dtype:
        raise InvalidArgumentError(
            f"{kv_dtype!r} is named {kv_dtype.name!r}, like one of kvjax's own formats, so their "
            "stored pages could be mixed up. Give it another name."
        )
    return kv_dtype


def canonical_platform(platform: object) -> str:
    """Turn a platform's name into a member of `PLATFORMS`."""
    key = str(platform).strip().lower().replace("_", "-").replace(" ", "-")
    if key not in _PLATFORM_ALIASES:
        raise InvalidArgumentError(
            f"platform must be one of {', '.join(PLATFORMS)}, not {reprlib.repr(platform)}."
        )
    return _PLATFORM_ALIASES[key]


def stored_dtype(dtype: str, platform: str) -> str:
    """The type of an array that holds elements of `dtype` on a platform. Both are NumPy names."""
    # XLA on CPU widens these types to update them, which would copy the whole pool.
    if platform == "cpu" and dtype.startswith(("bfloat16", "float8")):
        return f"uint{8 * np.dtype(dtype).itemsize}"
    # TPU kernels cannot even move float16.
    return "uint16" if platform in TPU_PLATFORMS and dtype == "float16" else dtype
