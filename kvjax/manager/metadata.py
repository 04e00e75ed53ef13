"""Batch metadata for attention kernels that are not kvjax's own, on the host."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from kvjax.allocators.slots import bounded_ints
from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.planning.limits import MAX_INDEX, MAX_PAGE_SIZE, MAX_RUNNING_REQUESTS, check_int


def pad_query_start_loc(
    query_start_loc: ArrayLike,
    num_tokens_padded: int,
    num_reqs_padded: int | None = None,
    *,
    decode_query_len: int = 1,
) -> np.ndarray:
    """Add dummy requests so that the last one ends at `num_tokens_padded`.

    The result has one entry more than there are requests, dummies included. A uniform batch, where
    each of `num_reqs_padded` requests has `decode_query_len` tokens, gets dummies of that length.
    A mixed batch gets one dummy, which takes all the padding.
    """
    starts = bounded_ints(query_start_loc, "query_start_loc", 0, MAX_INDEX)
    if not len(starts) or starts[0] or (np.diff(starts) < 0).any():
        raise InvalidArgumentError("query_start_loc must start at 0 and never fall.")
    num_reqs = len(starts) - 1
    num_tokens = check_int("num_tokens_padded", num_tokens_padded, int(starts[-1]), MAX_INDEX)
    query_len = check_int("decode_query_len", decode_query_len, 1, MAX_INDEX)
    wanted = num_reqs if num_reqs_padded is None else num_reqs_padded
    wanted = check_int("num_reqs_padded", wanted, num_reqs, MAX_RUNNING_REQUESTS)
    # The totals alone do not make a batch uniform: the real requests must be so too.
    if num_tokens == wanted * query_len and (np.diff(starts) == query_len).all():
        return np.arange(wanted + 1, dtype=np.int32) * query_len
    if wanted != num_reqs:
        raise InvalidArgumentError(
            f"{num_tokens} tokens are not {wanted} requests of {query_len} each, so the batch is "
            f"mixed, and num_reqs_padded must be its {num_reqs} requests."
        )
    return np.append(starts, num_tokens).astype(np.int32)


def kernel_block_size(
    page_size: int,
    head_dim: int,
    supported: Sequence[int] | None = None,
    *,
    max_block_elements: int = 16384,
) -> int:
    """The block size at which a kernel can read pages of `page_size` tokens.

    It divides the page, and `block * head_dim` is at most `max_block_elements`. It is the first
    such size in `supported`, or else the page itself. None stands for any size, largest first.
    """
    page_size = check_int("page_size", page_size, 1, MAX_PAGE_SIZE)
    limit = check_int("max_block_elements", max_block_elements, 1, MAX_INDEX)
    largest = limit // check_int("head_dim", head_dim, 1, MAX_INDEX)
    sizes = range(page_size, 0, -1) if supported is None else supported
    for size in [*bounded_ints(sizes, "supported", 1, MAX_INDEX).tolist(), page_size]:
        if size <= largest and page_size % size == 0:
            return size
    raise UnsupportedError(
        f"No supported block size divides a page of {page_size} tokens and stays within {limit} "
        f"elements at head_dim={head_dim}. Choose a page_size that is a multiple of a supported "
        f"size of at most {largest}."
    )


def split_page_table(page_table: ArrayLike, page_size: int, block_size: int) -> np.ndarray:
    """Turn page ids `[..., n]` into block ids `[..., n * c]`, where `c = page_size / block_size`.

    Page `p` becomes blocks `p * c` to `p * c + c - 1` of the pool reshaped to that block size.
    """
    page_size = check_int("page_size", page_size, 1, MAX_PAGE_SIZE)
    count, rest = divmod(page_size, check_int("block_size", block_size, 1, page_size))
    if rest:
        raise InvalidArgumentError(f"block_size={block_size} must divide page_size={page_size}.")
    pages = bounded_ints(np.ravel(page_table), "page_table", 0, (MAX_INDEX + 1) // count - 1)
    blocks = (pages[:, None] * count + np.arange(count)).astype(np.int32)
    shape = np.shape(page_table)
    return blocks.reshape(*shape[:-1], math.prod(shape[-1:]) * count)


def decoder_columns(positions: ArrayLike, encoder_lens: ArrayLike) -> np.ndarray:
    """The columns of decoder positions, in token-level rows that hold the encoder's slots first.

    Given the lengths before a decode step, these are the columns to write. They are also the
    prefix lengths to pass to `get_last_loc` and `alloc_extend`.
    """
    own = bounded_ints(positions, "positions", 0, MAX_INDEX // 2)
    offsets = bounded_ints(encoder_lens, "encoder_lens", 0, MAX_INDEX // 2)
    if len(own) != len(offsets):
        raise InvalidArgumentError(f"Got {len(own)} positions for {len(offsets)} encoder_lens.")
    return (own + offsets).astype(np.int32)
