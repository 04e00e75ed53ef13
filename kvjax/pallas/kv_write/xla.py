"""The KV write as a scatter."""

import jax.numpy as jnp
from jax import Array

from kvjax.pallas.pages import KVPages


def write_kv(
    pages: KVPages,
    slots: Array,
    k: Array,
    v: Array | None,
    k_scale: Array | None,
    v_scale: Array | None,
) -> KVPages:
    page, *within = pages.locate(slots)
    # Negative indices wrap, and a scatter is several times faster if its indices are unique,
    # so each padding token goes to a page of its own past the end.
    page = jnp.where(slots < 0, pages.num_pages + jnp.arange(len(slots)), page)
    return pages.with_buffers(
        *(
            buffer.at[page, *within].set(rows, mode="drop", unique_indices=True)
            for buffer, rows in zip(
                pages.buffers, pages.encode(k, v, k_scale, v_scale), strict=True
            )
        )
    )
