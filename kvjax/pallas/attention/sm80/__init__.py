"""The portable attention kernel, on instructions that every NVIDIA card since Ampere has.

`config` shapes it to the card's shared memory, `kernel` is its body, and `pallas.ampere` has the
copies (`cp.async`) and the products (`mma.sync`). `pallas.ampere_fp4` multiplies by fp4 as stored.
"""

import jax.numpy as jnp
from jax import Array

from kvjax.pallas import ampere
from kvjax.pallas.attention.mosaic.launch import launch_attention, unsupported_by_all
from kvjax.pallas.attention.sm80.config import choose_config, scratch_shapes
from kvjax.pallas.attention.sm80.kernel import kernel
from kvjax.pallas.pages import KVPages
from kvjax.pallas.ragged import Attended, AttentionOptions, RaggedBatch


def unsupported(
    q: Array, pages: KVPages, batch: RaggedBatch, page_offset: Array, options: AttentionOptions
) -> str | None:
    if reason := unsupported_by_all(q, pages, batch, page_offset, options):
        return reason
    if choose_config(q, pages, batch, options) is None:
        return (
            f"heads of {pages.head_dim} and {pages.v_head_dim} do not fit in this card's shared "
            "memory and registers"
        )
    return None


def paged_attention(
    q: Array,
    pages: KVPages,
    batch: RaggedBatch,
    page_offset: Array,
    options: AttentionOptions,
    *,
    interpret: bool,
) -> Attended:
    config, out_type = choose_config(q, pages, batch, options), q.dtype
    assert config is not None
    if q.dtype != config.dtype:
        limit = float(jnp.finfo(config.dtype).max)
        q = jnp.clip(q.astype(jnp.float32), -limit, limit).astype(config.dtype)
    return launch_attention(
        kernel,
        config,
        *(q, pages, batch, page_offset, options),
        name="paged_attention_sm80",
        out_type=out_type,
        scratch=ampere.all_shared(scratch_shapes(config)),
        warpgroups=config.warpgroups,
        interpret=interpret,
    )
