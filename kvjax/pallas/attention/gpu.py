"""Attention on NVIDIA cards: Hopper's own kernel where it is the faster, else the portable one."""

from types import ModuleType

from jax import Array

from kvjax.pallas import targets
from kvjax.pallas.ampere import WARP_ROWS
from kvjax.pallas.attention import sm80, sm90
from kvjax.pallas.attention.sm80.config import choose_config
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import Attended, AttentionOptions, RaggedBatch


def unsupported(
    q: Array, pages: KVPages, batch: RaggedBatch, page_offset: Array, options: AttentionOptions
) -> str | None:
    return _kernel(q, pages, batch, options).unsupported(q, pages, batch, page_offset, options)


def paged_attention(
    q: Array,
    pages: KVPages,
    batch: RaggedBatch,
    page_offset: Array,
    options: AttentionOptions,
    *,
    interpret: bool,
) -> Attended:
    attend = _kernel(q, pages, batch, options).paged_attention
    return attend(q, pages, batch, page_offset, options, interpret=interpret)


def _kernel(q: Array, pages: KVPages, batch: RaggedBatch, options: AttentionOptions) -> ModuleType:
    if not targets.card().is_hopper or not sm90.holds_heads_of(pages):
        return sm80
    portable = choose_config(q, pages, batch, options)
    if portable is None or not portable.unpacks:
        return sm90
    # fp4 decodes faster in registers, unless two warps decode each value. Latent rows gain even so.
    return sm80 if portable.tile_rows == portable.kv_heads * WARP_ROWS or pages.is_latent else sm90
