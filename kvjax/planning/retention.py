"""Which of a sequence's tokens a layer still needs. Each kind of retention is one class here."""

import dataclasses
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.planning.limits import MAX_CONTEXT_LEN, check_int

Length = TypeVar("Length", int, np.ndarray)

Scope = Literal["full", "local", "state", "encoder"]

_KINDS: dict[str, type["Retention"]] = {}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Retention:
    """Which of a sequence's tokens a layer still needs.

    `full` needs all, `window` the last `num_tokens` (the query's own included), `chunked` those
    since the last multiple of `num_tokens`. `state` needs one recurrent state, taken at exactly
    the current length. `encoder` needs the whole encoder output and none of the decoder's tokens.
    """

    kind: str
    num_tokens: int

    scope: ClassVar[Scope]
    """What a group's pages hold: all tokens, recent ones, a state or an encoder's output."""
    order: ClassVar[int] = 0
    """A plan lists its groups by this. Stored pages name a group by its place in that list."""

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            _KINDS[kind] = cls

    def __new__(cls, kind: str = "full", num_tokens: int = 0) -> "Retention":
        if not isinstance(kind, str) or kind not in _KINDS:
            *others, last = _KINDS
            raise InvalidArgumentError(
                f"A retention is {', '.join(others)} or {last}, not {kind!r}."
            )
        self = object.__new__(_KINDS[kind])
        low, high = (1, MAX_CONTEXT_LEN) if self.is_local else (0, 0)
        vars(self).update(kind=kind, num_tokens=check_int("num_tokens", num_tokens, low, high))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Retention, (self.kind, self.num_tokens)

    def __repr__(self) -> str:
        return f"Retention(kind={self.kind!r}, num_tokens={self.num_tokens})"

    @property
    def is_full(self) -> bool:
        return self.scope == "full"

    @property
    def is_local(self) -> bool:
        return self.scope == "local"

    @property
    def is_state(self) -> bool:
        return self.scope == "state"

    @property
    def is_encoder(self) -> bool:
        return self.scope == "encoder"

    @property
    def is_paged(self) -> bool:
        """Whether the group's pages hold the sequence's own tokens."""
        return self.scope in ("full", "local")

    def first_needed(self, length: Length) -> Length:
        """The first position that the token at position `length` attends to."""
        return length * 0

    @property
    def window(self) -> int | None:
        """If attention looks back over a fixed number of tokens, that number."""
        return None

    @property
    def chunk(self) -> int | None:
        """If attention starts afresh at each multiple of some number of tokens, that number."""
        return None

    def pages_in_decode(self, num_tokens: int, encoder_len: int, page_size: int) -> int:
        """The pages that the planner allows a decoding sequence of this length, in one group."""
        return -(-num_tokens // page_size)


class LocalRetention(Retention):
    """The base of retentions that look back at most `num_tokens`, and so let old pages go.

    A subclass gives `first_needed`, which never falls as the length grows, and the mask that
    attention applies: `window`, `chunk` or both.
    """

    scope, order = "local", 2

    def pages_in_decode(self, num_tokens: int, encoder_len: int, page_size: int) -> int:
        # The tokens can straddle pages, and the page before them is kept for prefix reuse.
        return min(-(-num_tokens // page_size), -(-(self.num_tokens + 1) // page_size) + 2)


class _Full(Retention, kind="full"):
    scope = "full"


class _Window(LocalRetention, kind="window"):
    order = 1

    def first_needed(self, length: Length) -> Length:
        start = length - (self.num_tokens - 1)
        return start * (start > 0)

    @property
    def window(self) -> int:
        return self.num_tokens


class _Chunked(LocalRetention, kind="chunked"):
    def first_needed(self, length: Length) -> Length:
        return length - length % self.num_tokens

    @property
    def chunk(self) -> int:
        return self.num_tokens

    def pages_in_decode(self, num_tokens: int, encoder_len: int, page_size: int) -> int:
        if self.num_tokens % page_size:
            return super().pages_in_decode(num_tokens, encoder_len, page_size)
        return min(-(-num_tokens // page_size), self.num_tokens // page_size + 1)


class _State(Retention, kind="state"):
    scope, order = "state", 4

    def pages_in_decode(self, num_tokens: int, encoder_len: int, page_size: int) -> int:
        return 1


class _Encoder(Retention, kind="encoder"):
    scope, order = "encoder", 3

    def pages_in_decode(self, num_tokens: int, encoder_len: int, page_size: int) -> int:
        return -(-encoder_len // page_size)
