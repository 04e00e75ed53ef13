"""The KV-cache memory system of an LLM serving engine, for JAX.

The host half is imported here. Names of the device half import JAX when they are first used, so
that a scheduler process or `kvjax plan` never loads it.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from kvjax.allocators.slots import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from kvjax.allocators.swa import SWATokenToKVPoolAllocator
from kvjax.errors import (
    AuditError,
    CapacityError,
    ConcurrentUseError,
    ConfigError,
    InterruptedCallError,
    InvalidArgumentError,
    KVJaxError,
    LeaseError,
    OutOfPagesError,
    OutOfStepError,
    PlanError,
    SequenceError,
    StorageError,
    TooManySequencesError,
    UnsupportedError,
)
from kvjax.manager import CacheManager, ForwardMode, Sequence, Step, StepInputs, stack_inputs
from kvjax.manager.events import PageEvent, PageEvents
from kvjax.manager.routers import encode_vllm_events, page_hashes
from kvjax.metrics import PrometheusCollector
from kvjax.planning import (
    MHA,
    MLA,
    IndexKeys,
    LayerSpec,
    ModelSpec,
    Plan,
    RecurrentState,
    Retention,
    Role,
    StateTensor,
)
from kvjax.planning.buckets import Bucket
from kvjax.planning.hf.files import ModelFiles
from kvjax.planning.spec import ModelDigest
from kvjax.prefix.identity import Content, EncoderInput, content_digest
from kvjax.prefix.radix_cache import RadixCache

if TYPE_CHECKING:
    from kvjax.pallas import backends_used, get_last_loc, merge_attention, write_cache_indices
    from kvjax.pools.attention import attend
    from kvjax.pools.batch import Batch, compute_position, fill_token_ids
    from kvjax.pools.cache import KVCache
    from kvjax.pools.compression import compress
    from kvjax.pools.device import plan
    from kvjax.pools.loops import advance
    from kvjax.pools.mamba import LayerState, MambaPool
    from kvjax.pools.mha import DoubleSparseTokenToKVPool, MHATokenToKVPool
    from kvjax.pools.mla import MLATokenToKVPool, NSATokenToKVPool
    from kvjax.pools.ragged_inputs import ragged_paged_attention_inputs
    from kvjax.pools.recurrent import causal_conv, gated_delta, ssd
    from kvjax.pools.selection import select_tokens
    from kvjax.pools.table import ReqToTokenPool
    from kvjax.tiers import Tiers

__version__ = "0.1.0"

__all__ = [
    "MHA",
    "MLA",
    "AuditError",
    "Batch",
    "Bucket",
    "CacheManager",
    "CapacityError",
    "ConcurrentUseError",
    "ConfigError",
    "Content",
    "DoubleSparseTokenToKVPool",
    "EncoderInput",
    "ForwardMode",
    "IndexKeys",
    "InterruptedCallError",
    "InvalidArgumentError",
    "KVCache",
    "KVJaxError",
    "LayerSpec",
    "LayerState",
    "LeaseError",
    "MHATokenToKVPool",
    "MLATokenToKVPool",
    "MambaPool",
    "ModelDigest",
    "ModelFiles",
    "ModelSpec",
    "NSATokenToKVPool",
    "OutOfPagesError",
    "OutOfStepError",
    "PageEvent",
    "PageEvents",
    "PagedTokenToKVPoolAllocator",
    "Plan",
    "PlanError",
    "PrometheusCollector",
    "RadixCache",
    "RecurrentState",
    "ReqToTokenPool",
    "Retention",
    "Role",
    "SWATokenToKVPoolAllocator",
    "Sequence",
    "SequenceError",
    "StateTensor",
    "Step",
    "StepInputs",
    "StorageError",
    "Tiers",
    "TokenToKVPoolAllocator",
    "TooManySequencesError",
    "UnsupportedError",
    "advance",
    "attend",
    "backends_used",
    "causal_conv",
    "compress",
    "compute_position",
    "content_digest",
    "encode_vllm_events",
    "fill_token_ids",
    "gated_delta",
    "get_last_loc",
    "merge_attention",
    "page_hashes",
    "plan",
    "ragged_paged_attention_inputs",
    "select_tokens",
    "ssd",
    "stack_inputs",
    "write_cache_indices",
]

_DEVICE_HALF = {
    "kvjax.pallas": ("backends_used", "get_last_loc", "merge_attention", "write_cache_indices"),
    "kvjax.pools.attention": ("attend",),
    "kvjax.pools.batch": ("Batch", "compute_position", "fill_token_ids"),
    "kvjax.pools.cache": ("KVCache",),
    "kvjax.pools.compression": ("compress",),
    "kvjax.pools.device": ("plan",),
    "kvjax.pools.loops": ("advance",),
    "kvjax.pools.mamba": ("LayerState", "MambaPool"),
    "kvjax.pools.mha": ("DoubleSparseTokenToKVPool", "MHATokenToKVPool"),
    "kvjax.pools.mla": ("MLATokenToKVPool", "NSATokenToKVPool"),
    "kvjax.pools.ragged_inputs": ("ragged_paged_attention_inputs",),
    "kvjax.pools.recurrent": ("causal_conv", "gated_delta", "ssd"),
    "kvjax.pools.selection": ("select_tokens",),
    "kvjax.pools.table": ("ReqToTokenPool",),
    "kvjax.tiers": ("Tiers",),
}

logging.getLogger("kvjax").addHandler(logging.NullHandler())

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> Any:
        for module, names in _DEVICE_HALF.items():
            if name in names:
                value = globals()[name] = getattr(importlib.import_module(module), name)
                return value
        raise AttributeError(f"module 'kvjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
