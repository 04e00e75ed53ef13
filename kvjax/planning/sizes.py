"""Byte sizes and token counts, read as people type them and printed for people."""

import numbers
import re
import reprlib
from fractions import Fraction

from kvjax.errors import InvalidArgumentError
from kvjax.planning.limits import MAX_BYTES

_QUANTITY = re.compile(
    r"""\s* (?P<number> (?: \d{1,3} (?:,\d{3})+ | \d+ (?:_\d+)* ) (?:\.\d*)? | \.\d+ )
        (?P<exponent> e[+-]?\d{1,2} )?
        \s* (?: (?P<prefix>[kmgtp]) (?P<binary>i)? )? (?P<unit>[a-z]*) \s*""",
    re.VERBOSE,
)


def parse_bytes(size: int | float | str, name: str = "memory") -> int:
    """Read `60GiB`, `60 GB`, `60g` or a number of bytes.

    `KB`, `MB`, `GB` and `TB` are powers of 1,000. `GiB`, `Gi` and a bare `g` are powers of 1,024.
    """
    example = "a size such as 60GiB, 60 GB, 512m or a number of bytes"
    number, power, binary, unit = _split(size, name, example, ("", "b", "byte", "bytes"))
    return _bounded(number * (1024 if binary or not unit else 1000) ** power, name)


def parse_count(count: int | float | str, name: str = "count") -> int:
    """Read `3M`, `128k`, `100,000` or `128Ki`. `k` and `M` are decimal; `Ki` and `Mi` binary."""
    example = "a whole number such as 4096, 128k or 3M"
    number, power, binary, _ = _split(count, name, example, ("",))
    value = number * (1024 if binary else 1000) ** power
    if value.denominator != 1:
        raise InvalidArgumentError(f"{name} must be {example}, not {count!r}.")
    return _bounded(value, name)


def format_bytes(num_bytes: int) -> str:
    """Print a size in the largest binary unit that keeps it at 1 or more."""
    for power, prefix in ((5, "P"), (4, "T"), (3, "G"), (2, "M"), (1, "K")):
        if abs(num_bytes) >= 1024**power:
            return f"{num_bytes / 1024**power:.2f} {prefix}iB"
    return f"{num_bytes} B"


def _split(
    value: object, name: str, example: str, units: tuple[str, ...]
) -> tuple[Fraction, int, bool, str]:
    """Return the number, the power of its prefix, whether that is binary, and the unit."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        value = str(value) if abs(value) <= MAX_BYTES else str(MAX_BYTES + 1)  # type: ignore[operator]
    is_text = isinstance(value, str) and len(value) <= 64
    match = _QUANTITY.fullmatch(str(value).lower()) if is_text else None
    if match is None or match["unit"] not in units:
        raise InvalidArgumentError(f"{name} must be {example}, not {reprlib.repr(value)}.")
    number = Fraction(re.sub("[,_]", "", match["number"]) + (match["exponent"] or ""))
    power = " kmgtp".index(match["prefix"] or " ")
    return number, power, bool(match["binary"]), match["unit"]


def _bounded(value: Fraction, name: str) -> int:
    if value > MAX_BYTES:
        raise InvalidArgumentError(f"{name} must be finite and at most 2**60.")
    return int(value)
