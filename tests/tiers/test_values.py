import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from kvjax.errors import StorageError
from kvjax.tiers.values import HEADER_BYTES, decode_value, encode_value

KEY = bytes(range(32))
PARTS = [np.array([[1, 2], [3, 4]], "<u2").T, np.array([1.0], "<f4")]
PAYLOAD = bytes.fromhex("0100 0300 0200 0400 0000803f")
VALUE = bytes(encode_value(KEY, PARTS))


def test_the_bytes_are_as_documented():
    fields = b"KVJX" + (1).to_bytes(4, "little") + (12).to_bytes(8, "little") + KEY
    assert fields + xxhash.xxh3_128_digest(fields + PAYLOAD) + PAYLOAD == VALUE
    assert len(VALUE) == HEADER_BYTES + 12 == 76
    assert decode_value(KEY, VALUE, 12) == PAYLOAD


def test_every_flipped_bit_and_every_truncation_is_caught():
    for at in range(len(VALUE)):
        flips = [VALUE[:at] + bytes([VALUE[at] ^ 1 << bit]) + VALUE[at + 1 :] for bit in range(8)]
        for damaged in [*flips, VALUE[:at]]:
            with pytest.raises(StorageError):
                decode_value(KEY, damaged, 12)


@pytest.mark.parametrize(
    ("key", "value", "size", "reason"),
    [
        (bytes(32), VALUE, 12, "another key"),
        (KEY, VALUE, 16, "16 were expected"),
        (KEY, VALUE[:4] + b"\2" + VALUE[5:], 12, "format 2"),
        (KEY, b"x" * 76, 12, "not written by kvjax"),
    ],
)
def test_refusals_say_why(key, value, size, reason):
    with pytest.raises(StorageError, match=reason):
        decode_value(key, value, size)


@given(st.integers(0, 76), st.integers(0, 76), st.binary(max_size=100))
def test_a_spliced_value_is_refused_or_is_the_original(start, end, noise):
    value = VALUE[:start] + noise + VALUE[end:]
    try:
        decode_value(KEY, value, 12)
    except StorageError:
        assert value != VALUE
    else:
        assert value == VALUE
