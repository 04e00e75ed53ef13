"""Attention on NVIDIA cards: Hopper's own kernel where it applies, and else the portable one."""

from types import ModuleType

from jax import Array

from kvjax.pallas import targets
from kvjax.pallas.attention import sm80, sm90
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import Attended, AttentionOptions, RaggedBatch


def unsupported(
    q: Array, pages: KVPages, batch: RaggedBatch, page_offset: Array, options: AttentionOptions
) -> str | None:
    return _kernel(pages).unsupported(q, pages, batch, page_offset, options)


def paged_attention(
    q: Array,
    pages: KVPages,
    batch: RaggedBatch,
    page_offset: Array,
    options: AttentionOptions,
    *,
    interpret: bool,
) -> Attended:
    attend = _kernel(pages).paged_attention
    return attend(q, pages, batch, page_offset, options, interpret=interpret)


def _kernel(pages: KVPages) -> ModuleType:
    return sm90 if targets.card().is_hopper and sm90.holds_heads_of(pages) else sm80
