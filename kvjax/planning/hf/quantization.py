"""Reads which KV cache a quantised checkpoint was calibrated for."""

import reprlib
from collections.abc import Mapping

from kvjax.planning.hf.config import Config


def declared_kv_dtype(config: Config) -> str:
    """The kv dtype, or words for a format that kvjax does not have. Empty if none is declared.

    Only `kv_dtype="auto"` depends on it, so nothing here makes a config unreadable.
    """
    outer = config.find("quantization_config", "compression_config")[1]
    if not isinstance(outer, Mapping):
        return ""
    sections = (each for each in (outer, outer.get("quantization")) if isinstance(each, Mapping))
    given = (
        each.get(name) for each in sections for name in ("kv_cache_scheme", "kv_cache_quant_algo")
    )
    scheme = next(filter(None, given), "none")
    if isinstance(scheme, Mapping):
        # Checkpoints' 4-bit floats are NVFP4, which is not kvjax's fp4.
        scheme = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}"
    known = {"none": "", "fp8": "fp8_e4m3", "float8": "fp8_e4m3"}
    return known.get(str(scheme).lower(), reprlib.repr(scheme))
