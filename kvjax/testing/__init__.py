"""Helpers for unit tests of jitted steps. They need no accelerator and no test framework."""

from kvjax.testing.compilation import assert_no_recompile
from kvjax.testing.fixtures import TinyStep, poison, tiny_step
from kvjax.testing.in_place import assert_in_place
from kvjax.testing.reference import dense_attention

__all__ = [
    "TinyStep",
    "assert_in_place",
    "assert_no_recompile",
    "dense_attention",
    "poison",
    "tiny_step",
]
