"""The KV write for TPU, where XLA's scatter would copy the pool.

The kernel moves rows from HBM to HBM by DMA: a page at a time where a step fills a whole page,
and otherwise one by one. A row is a token, or for MLA the tokens that share 32-bit words.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvjax.pallas.pages import KVPages, pad_axis
from kvjax.pallas.tpu_common import IN_HBM, beyond_smem, tpu_call, unsupported_pages

_ROWS_IN_FLIGHT = 512


def unsupported(
    pages: KVPages,
    slots: Array,
    k: Array,
    v: Array | None,
    k_scale: Array | None,
    v_scale: Array | None,
) -> str | None:
    return unsupported_pages(pages) or beyond_smem(2 * len(slots))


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
    slots = jnp.where(slots < pages.num_pages * pages.page_size, slots, -1)
    if pages.layout == "packed_latent":
        slots, rows = _merge_words(pages, slots, rows)
    return pages.with_buffers(_scatter_rows(pool, slots, rows, interpret))


def _merge_words(pages: KVPages, slots: Array, tokens: Array) -> tuple[Array, Array]:
    """The `[pack, W]` rows that the tokens fall in, each once, with their neighbours kept.

    A DMA cannot address part of a 32-bit word, and MLA's layout packs several tokens into one.
    """
    (pool,) = pages.buffers
    page, word, place = pages.locate(slots)
    beyond = pool.shape[0] * pool.shape[1]
    targets = jnp.where(slots < 0, beyond, page * pool.shape[1] + word)
    targets, row = jnp.unique(targets, return_inverse=True, size=len(slots), fill_value=beyond)
    source = jnp.full((len(slots), pages.pack), -1).at[row, place].set(jnp.arange(len(slots)))
    old = pool.at[jnp.divmod(targets, pool.shape[1])].get(mode="clip")
    merged = jnp.where(source[..., None] < 0, old, tokens.at[source].get(mode="clip"))
    return jnp.where(targets < beyond, targets, -1), merged


def _scatter_rows(pool: Array, targets: Array, rows: Array, interpret: bool) -> Array:
    """Put `rows[i]` in `pool[divmod(targets[i], rows per page)]`, skipping negative targets."""
    count, page_rows = len(rows), pool.shape[1]
    breaks = jnp.cumsum(jnp.diff(targets, prepend=targets[:1]) != 1)
    breaks_ahead = pad_axis(breaks[page_rows - 1 :], 0, count, -1)
    fills_page = (targets >= 0) & (targets % page_rows == 0) & (breaks_ahead == breaks)
    return tpu_call(
        _kernel,
        name="write_kv",
        like=pool,
        out_shape=pool.shape,
        interpret=interpret,
        aliased_input=3,
        num_scalar_prefetch=2,
        grid=(1,),
        in_specs=[IN_HBM, IN_HBM],
        out_specs=IN_HBM,
        scratch_shapes=[pltpu.SemaphoreType.DMA((2,))],
    )(targets, fills_page.astype(jnp.int32), rows, pool)


def _kernel(
    targets_ref: Any, fills_page_ref: Any, rows_ref: Any, _: Any, pool_ref: Any, semaphores: Any
) -> None:
    count, page_rows = rows_ref.shape[0], pool_ref.shape[1]

    def visit(index: Array, *, wait: bool) -> Array:
        """Start or await the copy that begins at row `index`, and give the next such row."""
        target, whole = targets_ref[index], fills_page_ref[index] == 1

        def copy(size: int, semaphore: Any) -> None:
            place = pool_ref.at[lax.div(target, page_rows), pl.ds(lax.rem(target, page_rows), size)]
            dma = pltpu.make_async_copy(rows_ref.at[pl.ds(index, size)], place, semaphore)
            dma.wait() if wait else dma.start()

        if count >= page_rows:
            pl.when(whole)(lambda: copy(page_rows, semaphores.at[0]))
        pl.when(~whole & (target >= 0))(lambda: copy(1, semaphores.at[1]))
        return index + jnp.where(whole, page_rows, 1)

    def copy_some(first: Array) -> Array:
        end = jnp.minimum(first + _ROWS_IN_FLIGHT, count)
        lax.while_loop(lambda i: i < end, functools.partial(visit, wait=False), first)
        return lax.while_loop(lambda i: i < end, functools.partial(visit, wait=True), first)

    lax.while_loop(lambda first: first < count, copy_some, jnp.int32(0))
