"""The KV write for TPU: the DMA kernel of `rows_tpu`, a page at a time where a step fills one.

MLA's layout packs several tokens into each 32-bit word, and a DMA cannot address part of one, so
there the words are read, merged and written back.
"""

from jax import Array

from kvjax.pallas.pages import KVPages, unsupported_on_tpu
from kvjax.pallas.rows import Rows


def unsupported(
    pages: KVPages,
    slots: Array,
    k: Array,
    v: Array | None,
    k_scale: Array | None,
    v_scale: Array | None,
) -> str | None:
    return unsupported_on_tpu(pages)


def write_kv(
    pages: KVPages,
    slots: Array,
    k: Array,
    v: Array | None,
    k_scale: Array | None,
    v_scale: Array | None,
    *,
    interpret: bool,
) -> KVPages:
    (pool,), (rows,) = pages.buffers, pages.encode(k, v, k_scale, v_scale)
    return pages.with_buffers(Rows(interpret=interpret).put(pool, pages.locate(slots), rows))
