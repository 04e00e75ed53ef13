"""Reads Hugging Face configs."""

from kvjax.planning.hf.model import read_model

__all__ = ["read_model"]
