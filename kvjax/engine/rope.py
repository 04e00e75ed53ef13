"""Rotary position embeddings, with the scalings that the Llama family uses."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import kvjax


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """Radians per token, for each pair of channels. Any channels after those stay as they are."""
    gain: float = 1.0

    @classmethod
    def from_hf(cls, config: Mapping[str, Any], head_dim: int, *, partial: bool = False) -> "Rope":
        """With `partial`, the family follows `partial_rotary_factor`."""
        options = _options(config)
        kind = options.get("rope_type", options.get("type", "default"))
        if kind not in ("default", "linear", "llama3", "yarn"):
            raise kvjax.UnsupportedError(
                f"The engine knows the rope scalings linear, llama3 and yarn, not {kind!r}."
            )
        share = options.get("partial_rotary_factor", 1)
        if share != 1 and not partial:
            raise kvjax.UnsupportedError("This family rotates whole heads: partial_rotary_factor.")
        width = int(head_dim * float(share))
        if not 0 < width <= head_dim or width % 2:
            raise kvjax.ConfigError(
                f"partial_rotary_factor must select an even number of a head's {head_dim} channels."
            )
        theta = float(options.setdefault("rope_theta", 10_000))
        if kind == "yarn" and "factor" not in options:
            options["factor"] = options["max_position_embeddings"] / _trained_len(options)
        factor = 1.0 if kind == "default" else float(options["factor"])
        if not (theta > 1 and factor > 0):
            raise kvjax.ConfigError("rope_theta must be above 1, and a rope factor above 0.")
        base = theta ** -(np.arange(0, width, 2) / width)
        if kind == "default":
            return cls(tuple(base.tolist()))
        # Every scaling slows the low frequencies by `factor`, and keeps some of the high ones.
        kept = 0.0 if kind == "linear" else _KEPT[kind](options, base)
        frequencies = base * (kept + (1 - kept) / factor)
        return cls(tuple(frequencies.tolist()), _yarn_gain(options) if kind == "yarn" else 1.0)

    def angles(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Cosines and sines, `[tokens, 1, pairs]`."""
        angles = positions[:, None, None] * np.array(self.frequencies, np.float32)
        return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)


def rotate(x: jax.Array, angles: tuple[jax.Array, jax.Array]) -> jax.Array:
    cos, sin = angles
    a, b, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)


def _options(config: Mapping[str, Any]) -> dict[str, Any]:
    """The rope's section of a config, joined with the top-level fields that belong to it."""
    section = config.get("rope_scaling") or config.get("rope_parameters") or {}
    options = {key: value for key, value in dict(section).items() if value is not None}
    for key in ("rope_theta", "partial_rotary_factor"):
        if config.get(key) is not None:
            options.setdefault(key, config[key])
    # For the lengths, it is the top level that wins.
    for key in ("max_position_embeddings", "original_max_position_embeddings"):
        if config.get(key) is not None:
            options[key] = config[key]
    return options


def _trained_len(options: Mapping[str, Any]) -> float:
    return options.get("original_max_position_embeddings") or options["max_position_embeddings"]


def _llama3_kept(options: Mapping[str, Any], base: np.ndarray) -> np.ndarray:
    turns = base * _trained_len(options) / math.tau
    return np.interp(turns, [options["low_freq_factor"], options["high_freq_factor"]], [0, 1])


def _yarn_kept(options: Mapping[str, Any], base: np.ndarray) -> np.ndarray:
    # The pairs that turn `beta_fast` and `beta_slow` times within the trained length.
    turns = np.array([options.get("beta_fast") or 32, options.get("beta_slow") or 1])
    wavelengths = _trained_len(options) / (turns * math.tau)
    first, last = len(base) * np.log(wavelengths) / math.log(options["rope_theta"])
    if options.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(base) - 1)
    return np.interp(np.arange(len(base)), [first, max(last, first + 1e-3)], [1, 0])


def _yarn_gain(options: Mapping[str, Any]) -> float:
    if "attention_factor" in options:
        return float(options["attention_factor"])
    growth = 0.1 * math.log(max(options["factor"], 1))
    if options.get("mscale") and options.get("mscale_all_dim"):
        return (1 + growth * options["mscale"]) / (1 + growth * options["mscale_all_dim"])
    return 1 + growth


_KEPT = {"llama3": _llama3_kept, "yarn": _yarn_kept}
