"""Reads which KV cache a quantised checkpoint was calibrated for."""

from collections.abc import Mapping

from kvjax.planning.hf.config import Config


def declared_kv_dtype(config: Config) -> str:
    """The kv dtype, or words for a format that kvjax does not have. Empty if none is declared."""
    section = config.section("quantization_config", "compression_config")
    for each in (section, section.section("quantization")):
        name, scheme = each.find("kv_cache_scheme", "kv_cache_quant_algo")
        if isinstance(scheme, Mapping) and scheme:
            fields = each.section(name)
            return _name(fields.keyword("type", default="int"), fields.size("num_bits", default=8))
        if scheme and (word := each.keyword(name)) != "none":
            return "fp8_e4m3" if word == "fp8" else f"{word!r}"
    return ""


def _name(kind: str, num_bits: int) -> str:
    """Checkpoints' 4-bit floats are NVFP4, which is not kvjax's fp4."""
    return "fp8_e4m3" if (kind, num_bits) == ("float", 8) else f"{num_bits}-bit {kind}"
