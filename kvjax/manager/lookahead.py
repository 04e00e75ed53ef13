"""Spans of tokens that attend to each other both ways: images, and the prompt of a prefix LM.

The KV of a span's first token depends on its last, so a span is computed in one step, and reused
or kept whole or not at all.
"""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.prefix.identity import Content, content_digest, page_marks

Span = tuple[int, int]
"""The tokens `[start, end)`."""


def image_spans(content: Iterable[Content]) -> list[Content]:
    """Each run of images that touch, in order. Models cannot tell such images apart."""
    runs: list[tuple[int, int, list[Content]]] = []
    for item in sorted((each for each in content if each.is_image), key=lambda each: each.start):
        start, end, items = (
            runs.pop() if runs and item.start <= runs[-1][1] else (item.start, 0, [])
        )
        runs.append((start, max(end, item.end), [*items, item]))
    return [
        Content(start, end, content_digest(*page_marks(items, 1, 0).values()))
        for start, end, items in runs
    ]


def cut_images(content: Iterable[Content], length: int) -> list[Content]:
    return [
        dataclasses.replace(item, end=min(item.end, length)) if item.is_image else item
        for item in content
    ]


def last_boundary(spans: Sequence[Span], length: int, stride: int = 1) -> int:
    """The largest multiple of `stride` up to `length` that does not lie inside a span."""
    length -= length % stride
    for start, end in reversed(spans):
        if start < length < end:
            length = start - start % stride
    return length


def chunk_end(spans: Sequence[Span], start: int, end: int) -> int:
    """Move a chunk's end out of a span: to its start, or to its end if the chunk starts with it."""
    for first, last in spans:
        if first < end < last:
            return first if first > start else last
    return end


def check_fits(spans: Iterable[Span], max_step_tokens: int) -> None:
    for start, end in spans:
        if end - start > max_step_tokens:
            raise InvalidArgumentError(
                f"The tokens [{start}, {end}) attend to each other both ways, so they must run in "
                f"one step, and max_step_tokens={max_step_tokens}. Plan with a larger one."
            )


def check_chunk(seq: object, spans: Sequence[Span], end: int) -> None:
    for first, last in spans:
        if first < end < last:
            raise InvalidArgumentError(
                f"The step would stop at token {end} of {seq}, but the tokens [{first}, {last}) "
                "attend to each other both ways and must run together. Take the length from "
                "chunk_len()."
            )


def span_ends(spans: Iterable[Span], start: int, end: int) -> np.ndarray:
    """For each of the tokens `[start, end)`, the end of its span; 0 if it is alone or in none."""
    ends = np.zeros(end - start, np.int32)
    for first, last in spans:
        if start <= first < last - 1 < end:
            ends[first - start : last - start] = last
    return ends
