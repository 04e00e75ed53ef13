"""Attention for Hopper cards, on the copy engine (TMA) and warpgroup products (`wgmma`).

`config` shapes the kernel, `kernel`, `consumer` and `queries` are its body, and `sync` has the
queues between its warpgroups.
"""

from jax import Array

from kvjax.pallas.attention.mosaic.launch import launch_attention, unsupported_by_all
from kvjax.pallas.attention.sm90.config import MAX_COLUMNS, choose_config
from kvjax.pallas.attention.sm90.kernel import kernel, scratch_types
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import Attended, AttentionOptions, RaggedBatch

_MAX_LATENT_DIM = 576

unsupported = unsupported_by_all


def holds_heads_of(pages: KVPages) -> bool:
    """Whether two stages of these heads fit in shared memory, and their output in registers."""
    if max(pages.head_dim, pages.v_head_dim) <= MAX_COLUMNS:
        return True
    return pages.is_latent and pages.head_dim <= _MAX_LATENT_DIM and pages.v_head_dim % 128 == 0


def paged_attention(
    q: Array,
    pages: KVPages,
    batch: RaggedBatch,
    page_offset: Array,
    options: AttentionOptions,
    *,
    interpret: bool,
) -> Attended:
    config = choose_config(q, pages, batch, options)
    return launch_attention(
        kernel,
        config,
        *(q, pages, batch, page_offset, options),
        name="paged_attention_sm90",
        out_type=q.dtype,
        scratch=scratch_types(config, pages.dtype),
        warpgroups=config.consumers + config.loaders,
        interpret=interpret,
    )
