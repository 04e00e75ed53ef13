"""A small serving engine for Llama and Qwen, on kvjax's public API alone. Copy it and adapt."""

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
