import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvjax.errors import InvalidArgumentError
from kvjax.planning.sizes import format_bytes, parse_bytes, parse_count


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, 60 * 2**30) for text in ("60GiB", "60 gib", "60Gi", "60g", " 60G\n")),
        *((text, 60 * 10**9) for text in ("60GB", "60 gb", "60\N{NO-BREAK SPACE}GB", "6e10", 6e10)),
        *((text, 1536) for text in ("1.5KiB", "1,536", "1_536 bytes", "1536B", np.int64(1536))),
        (".5m", 2**19),
        ("0.1GiB", 107_374_182),
    ],
)
def test_bytes(text, expected):
    assert parse_bytes(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("3M", 3_000_000), ("1.5k", 1500), ("128Ki", 131_072), ("100,000", 100_000), (7, 7)],
)
def test_counts(text, expected):
    assert parse_count(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "GiB",
        "-1g",
        "1,5GiB",
        "60 gigs",
        "80%",
        "1e99",
        "9" * 99,
        True,
        None,
        float("nan"),
        1e30,
    ],
)
def test_bad_sizes_name_the_argument(text):
    with pytest.raises(InvalidArgumentError, match=r"^host_memory must be"):
        parse_bytes(text, "host_memory")


@pytest.mark.parametrize("text", ["1.5", "3GB", -1])
def test_bad_counts(text):
    with pytest.raises(InvalidArgumentError, match="whole number"):
        parse_count(text)


@given(st.integers(0, 2**59))
def test_a_printed_size_reads_back(size):
    assert parse_bytes(format_bytes(size)) == pytest.approx(size, rel=0.005)


@given(st.text("0123456789.,_e+- kmgGiBb\N{ARABIC-INDIC DIGIT THREE}\N{SUPERSCRIPT TWO}"))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(InvalidArgumentError):
        assert parse_bytes(text) >= 0
