"""sglang-jax's attention back end, on kvjax's write and attention kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P
from sgl_jax.srt.layers.attention.flashattention_backend import FlashAttention
from sgl_jax.srt.layers.radix_attention import AttentionType

from kvjax.errors import UnsupportedError
from kvjax.pallas import KVPages, RaggedBatch, paged_attention, write_kv
from kvjax.pallas.ragged import find_segments

_TOKENS, _POOL, _SEQS = P("data", "tensor"), P("data", None, "tensor", None, None), P("data")


def for_runner(runner: Any) -> "Attention":
    config = runner.model_config
    heads = runner.num_attn_heads, runner.num_kv_heads, config.head_dim
    backend = Attention(*heads, page_size=runner.page_size, mesh=runner.mesh)
    backend.context_len = config.context_len
    return backend


class Attention(FlashAttention):
    """The base class makes each step's metadata, in arrays that the next step does not reuse."""

    context_len: int

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        layer: Any,
        forward_batch: Any,
        token_to_kv_pool: Any,
        causal: int = 1,
        attention_sink: Any = None,
    ) -> tuple[Array, Array]:
        """The output `[T, Hq * Dv]`, and the layer's pool with this step's tokens."""
        step, window = self.forward_metadata, layer.sliding_window_size
        if step.custom_mask is not None or layer.xai_temperature_len > 0:
            raise UnsupportedError("kvjax has neither custom masks nor xAI's temperature.")
        window = window if window and window > 0 else None
        has_own_pool = window and step.swa_page_indices is not None
        run = functools.partial(
            _write_and_attend,
            context_len=self.context_len,
            is_decode=forward_batch.forward_mode.is_decode(),
            scale=layer.head_dim**-0.5 if layer.scaling is None else layer.scaling,
            causal=bool(causal) and layer.attn_type != AttentionType.ENCODER_ONLY,
            window=window,
            soft_cap=layer.logit_cap,
        )
        out, pool = jax.shard_map(
            run,
            in_specs=(_TOKENS, _POOL, _SEQS, _SEQS, _SEQS, P("tensor")),
            out_specs=(_TOKENS, _POOL),
            check_vma=False,
        )(
            [x.reshape(len(x), -1, layer.head_dim) if x.ndim == 2 else x for x in (q, k, v)],
            token_to_kv_pool.get_fused_kv_buffer(layer.layer_id),
            step.swa_page_indices if has_own_pool else step.page_indices,
            step.seq_lens,
            step.cu_q_lens,
            None if attention_sink is None else attention_sink[...],
        )
        return out.reshape(len(q), -1), pool


def _write_and_attend(
    qkv: list[Array],
    pool: Array,
    page_ids: Array,
    seq_lens: Array,
    query_starts: Array,
    sinks: Array | None,
    *,
    context_len: int,
    is_decode: bool,
    **options: Any,
) -> tuple[Array, Array]:
    """One device's part. `page_ids` has each sequence's pages, one sequence after another."""
    page_size, width = pool.shape[1], pool.shape[-1]
    # The pool's heads are padded to 128.
    q, k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, width - x.shape[-1]))) for x in qkv)
    pages = KVPages.packed(pool, num_kv_heads=k.shape[1], head_dim=width, v_head_dim=width)
    counts, columns = -(-seq_lens // page_size), jnp.arange(-(-context_len // page_size))
    table = page_ids.at[(jnp.cumsum(counts) - counts)[:, None] + columns].get(mode="clip")
    # In decode, sglang-jax gives the padding sequences a query too.
    query_lens = jnp.where(seq_lens > 0, jnp.diff(query_starts), 0)
    seq, offset, is_real = find_segments(query_lens, len(q))
    column, place = jnp.divmod((seq_lens - query_lens)[seq] + offset, page_size)
    pages = write_kv(pages, jnp.where(is_real, table[seq, column] * page_size + place, -1), k, v)
    starts, rows = jnp.pad(jnp.cumsum(query_lens), (1, 0)), jnp.arange(len(seq_lens))
    batch = RaggedBatch(table, rows, seq_lens, starts, max_query_len=1 if is_decode else len(q))
    out = paged_attention(q, pages, batch, sinks=sinks, **options)
    return out[..., : qkv[2].shape[-1]], pages.buffers[0]
