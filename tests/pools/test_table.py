import jax
import numpy as np
import pytest

from kvjax.errors import InvalidArgumentError
from kvjax.pools.table import ReqToTokenPool
from kvjax.testing import assert_in_place


def test_prefill_then_several_decoded_tokens_after_an_encoders_slots():
    @jax.jit
    def fill(table):
        rows, encoder = [2, 0], [3, 0]
        table = table.write((2, slice(0, 3)), [70, 71, 72]).write(([1, -1], [4, 0]), [9, 9])
        before = table.get_last_loc(rows, [0, 0], encoder_lens=encoder)
        table = table.write_cache_indices([10, 20, 21], rows, [0, 0], [1, 2], encoder_lens=encoder)
        table = table.write_cache_indices([11, 12, 22], rows, [1, 2], [2, 1], encoder_lens=encoder)
        return table, table.clear(), before, table.get_last_loc(rows, [3, 3], encoder_lens=encoder)

    table, cleared, before, after = fill(ReqToTokenPool.create(3, 6))
    rows = [[20, 21, 22, 0, 0, 0], [0, 0, 0, 0, 9, 0], [70, 71, 72, 10, 11, 12]]
    assert table.req_to_token.tolist() == rows
    assert (before.tolist(), after.tolist()) == ([72, -1], [12, 22])
    assert not np.asarray(cleared.req_to_token).any()


def test_prefixes_are_written_in_place():
    def step(table):
        return table.write_cache_indices([5], [1], [2], [1], [np.array([3, 4])])

    table = ReqToTokenPool.create(2, 4)
    assert jax.jit(step)(table).req_to_token.tolist() == [[0, 0, 0, 0], [3, 4, 5, 0]]
    assert_in_place(step, table)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: table.write((3, 0), 1), "rows must lie in"),
        (lambda table: table.write((0, slice(0, 2)), [1, 2, 3]), "do not fit"),
        (lambda table: table.write(0, 0.5), "must hold integers"),
        (lambda table: table.write_cache_indices([1], [0], [6], [1]), "seq_lens must lie in"),
        (lambda table: ReqToTokenPool.create(1 << 16, 1 << 16), "past the limit"),
        (lambda table: ReqToTokenPool.create(0, 4), "size must be"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call(ReqToTokenPool.create(3, 6))
