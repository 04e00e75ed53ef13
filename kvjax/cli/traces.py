"""Reads request traces in the Mooncake format: a JSON object per line, or an array of them."""

import gzip
import io
import json
import math
import re
import reprlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from kvjax.errors import InvalidArgumentError

MAX_LINE_CHARS = 1 << 20
MAX_ARRAY_CHARS = 1 << 27
MAX_REQUEST_TOKENS = 1 << 24
_FORMAT = (
    "A trace is in Mooncake's format, one request on each line, such as "
    '{"input_length": 600, "hash_ids": [0, 1]}.'
)
_COMMENTS = ("#", "//", "```")
_QUOTED_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


class TraceRequest(NamedTuple):
    input_length: int
    hash_ids: list[int]
    """One id per block of the prompt. Equal ids at equal places mean equal tokens.
    A last block that is not full may have none."""
    output_length: int = 0
    timestamp: float | None = None


def read_trace(path: Path, block_tokens: int = 512) -> Iterator[TraceRequest]:
    """Yield the requests of a plain or gzipped file. A bad one raises, with its place."""
    hint = f" {_FORMAT}"
    with path.open("rb") as raw:
        try:
            for place, record in _records(_as_text(raw)):
                try:
                    yield _request(record, block_tokens)
                    hint = ""
                except ValueError as error:
                    raise ValueError(f"{place}: {error}") from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InvalidArgumentError(f"{path} is a damaged gzip file: {error}.") from error
        except ValueError as error:
            raise InvalidArgumentError(f"{path}, {error}.{hint}") from error


def _as_text(raw: io.BufferedReader) -> IO[str]:
    stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="replace")


def _records(text: IO[str]) -> Iterator[tuple[str, Any]]:
    """The value on each line, or the items of a file that is one array, each with its place."""
    is_first = True
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS + 1), ""), 1):
        # Joining files leaves byte-order marks in the middle.
        content = line.lstrip("\ufeff").lstrip()
        if is_first and content.startswith("["):
            content += text.read(MAX_ARRAY_CHARS)
            if len(content) > MAX_ARRAY_CHARS:
                raise ValueError(
                    f"line {number}: the array is longer than {MAX_ARRAY_CHARS:,} characters; "
                    "save one object on each line"
                )
            for index, record in enumerate(_parse(content, number), 1):
                yield f"item {index}", record
        elif len(line) > MAX_LINE_CHARS:
            raise ValueError(f"line {number}: it is longer than {MAX_LINE_CHARS:,} characters")
        elif content and not content.startswith(_COMMENTS):
            is_first = False
            yield f"line {number}", _parse(content.rstrip(), number)


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line, cause = first_line + error.lineno - 1, f"{error.msg} at column {error.colno}"
        raise ValueError(f"line {line}: it is not JSON ({cause})") from error
    except RecursionError as error:
        raise ValueError(f"line {first_line}: it is nested too deeply") from error
    except ValueError as error:
        raise ValueError(f"line {first_line}: {error}") from error


def _request(record: Any, block_tokens: int) -> TraceRequest:
    if not isinstance(record, dict):
        raise ValueError("expected one JSON object for each request")
    for key in ("input_length", "hash_ids"):
        if key not in record:
            raise ValueError(f"{key!r} is missing")
    length = _whole(_unquoted(record["input_length"]), "'input_length'", 1, MAX_REQUEST_TOKENS)
    if not isinstance(ids := record["hash_ids"], list):
        raise ValueError(f"'hash_ids' must be a list, not {reprlib.repr(ids)}")
    if len(ids) not in (length // block_tokens, -(-length // block_tokens)):
        raise ValueError(
            f"{len(ids)} hash ids do not fit {length} tokens in blocks of {block_tokens}; "
            "see --block-tokens"
        )
    if set(map(type, ids)) - {int}:
        # A float above 2**53 has lost digits, so different ids could read as one.
        ids = [
            value if type(value) is int else _whole(value, "a hash id", -(2**53), 2**53)
            for value in map(_unquoted, ids)
        ]
    timestamp, output = _optional(record, "timestamp"), _optional(record, "output_length") or 0
    is_number = type(timestamp) in (int, float) and -math.inf < timestamp < math.inf
    if not (is_number or timestamp is None):
        raise ValueError(f"'timestamp' must be a number, not {reprlib.repr(timestamp)}")
    output = _whole(output, "'output_length'", 0, MAX_REQUEST_TOKENS - length)
    return TraceRequest(length, ids, output, timestamp)


def _optional(record: dict[str, Any], key: str) -> Any:
    """A field's value, or None if it is left out, empty or NaN, as exports write a gap."""
    value = _unquoted(record.get(key))
    return None if value == "" or (type(value) is float and math.isnan(value)) else value


def _unquoted(value: Any) -> Any:
    """The number in a string, since many exports quote theirs. Anything else stays as it is."""
    if isinstance(value, str) and _QUOTED_NUMBER.fullmatch(value):
        return float(value) if "." in value else int(value)
    return value


def _whole(value: Any, what: str, low: int, high: int) -> int:
    if type(value) not in (int, float) or not low <= value <= high or value != int(value):
        raise ValueError(
            f"{what} must be a whole number from {low:,} to {high:,}, not {reprlib.repr(value)}"
        )
    return int(value)
