"""A small serving engine for Llama and Qwen, on kvjax's public API alone. Copy it and adapt."""

try:
    from flax import nnx  # noqa: F401
except (ImportError, AttributeError) as error:  # Flax reaches into JAX, whose insides change.
    raise ImportError(
        f"The engine needs Flax, which does not import ({error}). Install one that fits this JAX."
    ) from error

from kvjax.engine.engine import Engine
from kvjax.engine.model import Llama
from kvjax.engine.requests import Request, Sampling
from kvjax.engine.tokenizer import Tokenizer
from kvjax.engine.weights import load_model, random_model, weight_version

__all__ = [
    "Engine",
    "Llama",
    "Request",
    "Sampling",
    "Tokenizer",
    "load_model",
    "random_model",
    "weight_version",
]
