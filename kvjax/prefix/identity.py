"""Everything besides the token ids that decides whether two prefixes have the same KV.

Identities are compared as bytes, never as hashes. Every part is written with its type and its
length, so that two different identities cannot have the same encoding.
"""

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.planning.limits import check_int

Label = str | bytes | int | None
"""A salt, an adapter id, a weight version or a digest. `"1"`, `b"1"` and `1` all differ."""


@dataclasses.dataclass(frozen=True)
class Content:
    """The image or audio that the placeholder tokens at `[start, end)` stand for."""

    start: int
    end: int
    digest: str | bytes
    is_image: bool = True
    """Some models attend both ways inside an image or a video frame, but not inside audio."""


@dataclasses.dataclass(frozen=True)
class EncoderInput:
    """The encoder output that an encoder-decoder request attends to."""

    num_tokens: int
    digest: str | bytes


class Identity(NamedTuple):
    """What a request was admitted with, besides its tokens."""

    namespace: bytes
    content: tuple[Content, ...]
    marks: dict[int, bytes]
    encoder_len: int
    priority: int
    spans: tuple[tuple[int, int], ...] = ()
    """The ranges of tokens that attend both ways: each image, or a prompt that is not causal."""


def content_digest(*arrays: Any) -> bytes:
    """A SHA-256 of arrays with their shapes and dtypes: of pixels, audio or adapter weights."""
    digest = hashlib.sha256()
    for value in arrays:
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
        if array.dtype.hasobject:
            raise InvalidArgumentError(
                f"content_digest takes arrays or bytes, not {type(value).__name__}."
            )
        digest.update(encode_label(f"{array.dtype}{array.shape}", "dtype"))
        digest.update(array.tobytes())
    return digest.digest()


def encode_label(label: Label, what: str) -> bytes:
    if label is None:
        return b"-"
    if isinstance(label, bytes):
        tag, data = b"b", label
    elif isinstance(label, str):
        tag, data = b"s", label.encode("utf-8", "surrogatepass")
    elif isinstance(label, int | np.integer) and not isinstance(label, bool):
        tag, data = b"i", b"%x" % int(label)
    else:
        raise InvalidArgumentError(f"{what} must be str, bytes or int, not {type(label).__name__}.")
    return tag + len(data).to_bytes(8, "little") + data


def namespace(salt: Label, adapter: Label, encoder: EncoderInput | None) -> bytes:
    """Name the tree of prefixes that a request may share."""
    name = encode_label(salt, "salt") + encode_label(adapter, "adapter")
    if encoder is None:
        return name
    if not isinstance(encoder, EncoderInput):
        raise InvalidArgumentError(f"encoder must be an EncoderInput, not {encoder!r}.")
    num_tokens = check_int("EncoderInput.num_tokens", encoder.num_tokens, 1)
    return name + encode_label(num_tokens, "num_tokens") + _encode_digest(encoder.digest)


def adapter_of(name: bytes) -> Label:
    """The adapter that a `namespace` was made with."""
    for _ in ("salt", "adapter"):
        tag, size = name[:1], int.from_bytes(name[1:9], "little")
        data, name = (b"", name[1:]) if tag == b"-" else (name[9 : 9 + size], name[9 + size :])
    if tag == b"s":
        return data.decode("utf-8", "surrogatepass")
    return int(data, 16) if tag == b"i" else data if tag == b"b" else None


def check_content(content: Iterable[Content], start: int, end: int) -> list[Content]:
    """Check that each item is a non-empty range within the tokens `[start, end)`."""
    if not hasattr(content, "__iter__"):
        raise InvalidArgumentError("content must be a list of Content.")
    checked = []
    for item in content:
        if not isinstance(item, Content):
            raise InvalidArgumentError(f"content must hold Content, not {type(item).__name__}.")
        first, last = check_int("Content.start", item.start), check_int("Content.end", item.end)
        if not start <= first < last <= end:
            raise InvalidArgumentError(
                f"Content range [{first}, {last}) is empty or outside the tokens [{start}, {end})."
            )
        _encode_digest(item.digest)
        checked.append(Content(first, last, item.digest, bool(item.is_image)))
    return checked


def page_marks(content: Iterable[Content], page_size: int, lookahead: int) -> dict[int, bytes]:
    """Map each page in which some content starts to that content's encoding, in page order.

    With `lookahead`, KV depends on that many later tokens, so the content starts that much sooner.
    """
    marks: dict[int, bytes] = {}
    for start, end, digest in sorted((c.start, c.end, _encode_digest(c.digest)) for c in content):
        column = max(start - lookahead, 0) // page_size
        span = encode_label(start, "start") + encode_label(end, "end")
        marks[column] = marks.get(column, b"") + span + digest
    return marks


def _encode_digest(digest: str | bytes) -> bytes:
    if not isinstance(digest, str | bytes) or not digest:
        raise InvalidArgumentError("A digest must be a non-empty str or bytes; see content_digest.")
    return encode_label(digest, "digest")
