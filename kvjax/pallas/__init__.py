"""Kernels on plain arrays. Each op has one front door, an XLA reference and Pallas back ends."""

from kvjax.pallas.attention import paged_attention
from kvjax.pallas.attention.partial import merge_attention
from kvjax.pallas.backends import Backend, backends_used
from kvjax.pallas.cache_indices import write_cache_indices
from kvjax.pallas.kv_write import write_kv
from kvjax.pallas.last_loc import get_last_loc
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import RaggedBatch

__all__ = [
    "Backend",
    "KVPages",
    "RaggedBatch",
    "backends_used",
    "get_last_loc",
    "merge_attention",
    "paged_attention",
    "write_cache_indices",
    "write_kv",
]
