"""Sequences, admission, steps and release. Never imports JAX."""

from kvjax.manager.forward_mode import ForwardMode
from kvjax.manager.inputs import StepInputs
from kvjax.manager.manager import CacheManager
from kvjax.manager.metadata import (
    decoder_columns,
    kernel_block_size,
    pad_query_start_loc,
    split_page_table,
)
from kvjax.manager.sequence import Sequence
from kvjax.manager.stats import GroupStats, Stats
from kvjax.manager.step import Step, stack_inputs

__all__ = [
    "CacheManager",
    "ForwardMode",
    "GroupStats",
    "Sequence",
    "Stats",
    "Step",
    "StepInputs",
    "decoder_columns",
    "kernel_block_size",
    "pad_query_start_loc",
    "split_page_table",
    "stack_inputs",
]
