"""Reads request traces in the Mooncake format: a JSON object per line."""

import gzip
import io
import json
import math
import reprlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from kvjax.errors import InvalidArgumentError

MAX_LINE_CHARS = 1 << 20
MAX_REQUEST_TOKENS = 1 << 24


class TraceRequest(NamedTuple):
    input_length: int
    hash_ids: list[int]
    """One id per block of the prompt. Equal ids at equal places mean equal tokens."""
    output_length: int = 0
    timestamp: float = 0


def read_trace(path: Path, block_tokens: int = 512) -> Iterator[TraceRequest]:
    """Yield the requests of a plain or gzipped file. A bad line raises, with its number."""
    number = 0
    with path.open("rb") as raw:
        try:
            with _as_text(raw) as text:
                while line := text.readline(MAX_LINE_CHARS + 1):
                    number += 1
                    if len(line) > MAX_LINE_CHARS:
                        raise ValueError(f"it is longer than {MAX_LINE_CHARS:,} characters")
                    # Joining files leaves byte-order marks in the middle.
                    if line := line.lstrip("\ufeff").strip():
                        yield _parse(line, block_tokens)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            message = f"{path} is a damaged gzip file: it breaks off after line {number}."
            raise InvalidArgumentError(message) from error
        except ValueError as error:
            raise InvalidArgumentError(f"{path}, line {number}: {error}.") from error


def _as_text(raw: io.BufferedReader) -> IO[str]:
    stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    is_utf16 = stream.peek(2).startswith((b"\xff\xfe", b"\xfe\xff"))
    return io.TextIOWrapper(stream, "utf-16" if is_utf16 else "utf-8", errors="replace")


def _parse(line: str, block_tokens: int) -> TraceRequest:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg} at column {error.colno})") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    if not isinstance(record, dict):
        raise ValueError("expected one JSON object on each line")
    for key in ("input_length", "hash_ids"):
        if key not in record:
            raise ValueError(f"{key!r} is missing")
    length = _whole(record["input_length"], "'input_length'", 1, MAX_REQUEST_TOKENS)
    if not isinstance(ids := record["hash_ids"], list):
        raise ValueError(f"'hash_ids' must be a list, not {reprlib.repr(ids)}")
    if len(ids) != -(-length // block_tokens):
        raise ValueError(
            f"{len(ids)} hash ids do not fit {length} tokens in blocks of {block_tokens}; "
            "see --block-tokens"
        )
    if set(map(type, ids)) != {int}:
        ids = [_whole(value, "a hash id", -(2**53), 2**53) for value in ids]
    timestamp, output = record.get("timestamp") or 0, record.get("output_length") or 0
    if type(timestamp) not in (int, float) or not -math.inf < timestamp < math.inf:
        raise ValueError(f"'timestamp' must be a number, not {reprlib.repr(timestamp)}")
    output = _whole(output, "'output_length'", 0, MAX_REQUEST_TOKENS - length)
    return TraceRequest(length, ids, output, timestamp)


def _whole(value: Any, what: str, low: int, high: int) -> int:
    if type(value) not in (int, float) or not low <= value <= high or value != int(value):
        raise ValueError(
            f"{what} must be a whole number from {low:,} to {high:,}, not {reprlib.repr(value)}"
        )
    return int(value)
