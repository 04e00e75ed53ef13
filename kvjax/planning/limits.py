"""The stated limits of planning, each far above real use, and the check that enforces them."""

import operator
import reprlib

from kvjax.errors import InvalidArgumentError

MAX_CONFIG_BYTES = 16 * 2**20
MAX_CONFIG_DEPTH = 32
MAX_LAYERS = 4096
MAX_WIDTH = 2**20
"""Heads, head sizes and the axes of a recurrent state."""
MAX_CONTEXT_LEN = 2**27
MAX_RUNNING_REQUESTS = 2**16
MAX_PAGE_SIZE = 2**16
MAX_DRAFT_TOKENS = 1024
MAX_DEVICES = 2**16
MAX_BYTES = 2**60
MAX_INDEX = 2**31 - 1
"""Slots and request-table entries are addressed with int32."""


def check_int(name: str, value: object, low: int = 0, high: int | None = None) -> int:
    """Return `value` as a Python int, or raise unless it is an integer in `[low, high]`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = None
    if number is None or number < low or (high is not None and number > high):
        shown = "a far larger number" if number and abs(number) > 10**40 else reprlib.repr(value)
        wanted = f"of at least {low:,}" if high is None else f"from {low:,} to {high:,}"
        raise InvalidArgumentError(f"{name} must be an integer {wanted}, not {shown}.")
    return number
