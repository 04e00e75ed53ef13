import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvjax.allocators.slots import PagedTokenToKVPoolAllocator
from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.manager.forward_mode import ForwardMode
from kvjax.manager.metadata import (
    decoder_columns,
    kernel_block_size,
    pad_query_start_loc,
    split_page_table,
)


@pytest.mark.parametrize(
    ("starts", "num_tokens", "num_reqs", "query_len", "expected"),
    [
        ([0, 1, 2], 4, 4, 1, [0, 1, 2, 3, 4]),
        ([0, 3, 6], 12, 4, 3, [0, 3, 6, 9, 12]),
        ([0, 1, 2], 2, None, 1, [0, 1, 2]),
        ([0], 2, 2, 1, [0, 1, 2]),
        ([0, 3, 5], 8, 2, 1, [0, 3, 5, 8]),
        ([0, 3, 5], 8, None, 4, [0, 3, 5, 8]),
        ([0, 3, 5], 5, None, 1, [0, 3, 5, 5]),
    ],
)
def test_query_start_loc_padding(starts, num_tokens, num_reqs, query_len, expected):
    padded = pad_query_start_loc(starts, num_tokens, num_reqs, decode_query_len=query_len)
    assert (padded.tolist(), padded.dtype) == (expected, np.int32)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (pad_query_start_loc, ([0, 3, 5], 8, 4), "mixed"),
        (pad_query_start_loc, ([0, 3, 4], 4, 4), "mixed"),
        (pad_query_start_loc, ([0, 3, 5], 4), "num_tokens_padded"),
        (pad_query_start_loc, ([0, 1, 2], 2, 1), "num_reqs_padded"),
        (pad_query_start_loc, ([1, 2], 4), "start at 0"),
        (pad_query_start_loc, ([0, 2, 1], 4), "never fall"),
        (pad_query_start_loc, ([], 4), "start at 0"),
        (kernel_block_size, (16, 0), "head_dim"),
        (kernel_block_size, (16, 64, [0]), "supported"),
        (split_page_table, ([1], 16, 5), "must divide"),
        (split_page_table, ([-1], 16, 4), "page_table"),
        (split_page_table, ([2**29], 16, 4), "page_table"),
        (decoder_columns, ([1, 2], [3]), "2 positions for 1"),
    ],
)
def test_bad_arguments(function, args, message):
    with pytest.raises(InvalidArgumentError, match=message):
        function(*args)


@pytest.mark.parametrize(
    ("page_size", "head_dim", "supported", "expected"),
    [
        (256, 128, [128, 64], 128),
        (256, 256, [128, 64], 64),
        (192, 128, [128, 64], 64),
        (48, 128, [128, 64], 48),
        (384, 100, None, 128),
    ],
)
def test_kernel_block_size(page_size, head_dim, supported, expected):
    assert kernel_block_size(page_size, head_dim, supported) == expected


def test_the_fallback_to_whole_pages_keeps_the_limit():
    with pytest.raises(UnsupportedError, match="at most 64"):
        kernel_block_size(256, 256, [128])


@given(st.integers(1, 4), st.integers(1, 4), st.lists(st.integers(0, 5), max_size=5))
def test_split_blocks_address_the_same_slots(block_size, count, pages):
    table = np.array([pages, pages[::-1]], np.int32)
    pool = np.arange(6 * count * block_size)
    blocks = split_page_table(table, count * block_size, block_size)
    assert blocks.shape == (2, len(pages) * count)
    by_block = pool.reshape(-1, block_size)[blocks]
    np.testing.assert_array_equal(by_block.ravel(), pool.reshape(6, -1)[table].ravel())


def test_paged_decode_continues_after_the_encoders_slots():
    allocator = PagedTokenToKVPoolAllocator(32, 4)
    row = allocator.alloc_extend([0], [5 + 2], [-1]).tolist()
    for seq_len in (2, 3):
        column = decoder_columns([seq_len], [5])
        assert column.tolist() == [len(row)]
        row += allocator.alloc_decode(column + 1, [row[column[0] - 1]]).tolist()
    assert row == list(range(4, 13))


MODES = "EXTEND DECODE MIXED IDLE TARGET_VERIFY DRAFT_EXTEND DRAFT_EXTEND_V2 PREBUILT SPLIT_PREFILL"


def test_forward_modes():
    def where(method, **options):
        return {int(mode) for mode in ForwardMode if getattr(mode, method)(**options)}

    values = {name: value for value, name in enumerate([*MODES.split(), "DLLM_EXTEND"], 1)}
    assert values == dict(ForwardMode.__members__)
    assert where("is_extend") == where("is_prefill") == {1, 3, 5, 6, 9, 10}
    assert where("is_extend", include_draft_extend_v2=True) == {1, 3, 5, 6, 7, 9, 10}
    assert where("is_cuda_graph") == {2, 4, 5, 10}
    assert where("is_decode_or_idle") == {2, 4}
    assert where("is_extend_without_speculative") == {1, 3, 9, 10}
    for name, value in list(values.items())[1:]:
        assert where(f"is_{name.lower()}") == {value}
