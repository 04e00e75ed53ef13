"""The KV write as a scatter."""

from jax import Array

from kvjax.pallas.pages import KVPages
from kvjax.pallas.rows import Rows


def write_kv(
    pages: KVPages,
    slots: Array,
    k: Array,
    v: Array | None,
    k_scale: Array | None,
    v_scale: Array | None,
) -> KVPages:
    index, encoded = pages.locate(slots), pages.encode(k, v, k_scale, v_scale)
    pairs = zip(pages.buffers, encoded, strict=True)
    return pages.with_buffers(*(Rows().put(buffer, index, rows) for buffer, rows in pairs))
