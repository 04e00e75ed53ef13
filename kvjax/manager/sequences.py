"""A sequence's handle, and the arrays that hold the state of all running sequences."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kvjax.errors import SequenceError, TooManySequencesError
from kvjax.manager.lookahead import Span
from kvjax.manager.order import StepLog
from kvjax.manager.overlap import Overlap
from kvjax.manager.spans import Spans
from kvjax.prefix.identity import Content
from kvjax.prefix.nodes import Node, Track

NEVER = np.iinfo(np.intp).max
ONE = np.array(1, np.intp)
"""NumPy adds this in half the time that it takes to add a Python integer."""
ENCODER_ABSENT, ENCODER_HELD, ENCODER_READY = range(3)
"""A sequence's encoder pages are not there yet, there, or also in the device's table."""


class Identity(NamedTuple):
    """What a request was admitted with, besides its tokens."""

    namespace: bytes
    content: tuple[Content, ...]
    marks: dict[int, bytes]
    encoder_len: int
    priority: int
    spans: tuple[Span, ...] = ()
    """The tokens that attend both ways: each image, or a prompt that is not causal."""


class Checkpoint(NamedTuple):
    """Recurrent state that waits for its token ids, so that it can be published."""

    length: int
    slots: dict[int, int]


class Moves(NamedTuple):
    """Positions whose KV the sequence's next step moves, after a path of a tree was accepted."""

    sources: np.ndarray
    targets: np.ndarray


class Sequence:
    """One request in a `CacheManager`. It owns its pages until it is released."""

    __slots__ = (
        "_anchor",
        "_branch_at",
        "_checkpoint",
        "_has_old_kv",
        "_id",
        "_identity",
        "_limited_by",
        "_next_checkpoint",
        "_num_cached",
        "_num_matched",
        "_prefill_end",
        "_released",
        "_row",
        "_shareable",
        "_table",
        "_tokens",
        "_uses",
    )

    def __init__(self, table: "SequenceTable", tokens: np.ndarray, identity: Identity) -> None:
        table.num_created += 1
        self._id = table.num_created
        self._table = table
        self._identity = identity
        self._tokens = tokens  # Read only while the sequence has no row.
        self._row = -1
        self._released = False
        self._has_old_kv = False  # Whether some of its KV is from before `invalidate`.
        # The tree node at which its shared prefix ends; None if it neither shares nor publishes.
        self._anchor: Node | None = None
        self._checkpoint: Checkpoint | None = None
        self._limited_by: str | None = None
        self._shareable = NEVER  # KV past this many tokens has a rope that others would not.
        self._uses: float = 0
        self._num_cached = self._num_matched = 0
        self._prefill_end = self._branch_at = self._next_checkpoint = 0

    @property
    def num_cached(self) -> int:
        """Tokens whose KV was reused when the sequence was admitted, resumed or forked."""
        return self._num_cached

    @property
    def num_matched(self) -> int:
        """Tokens that matched a known prefix then. See `limited_by` if fewer were reused."""
        return self._num_matched

    @property
    def limited_by(self) -> str | None:
        """The group that lacked the window or state needed to reuse all matched tokens."""
        return self._limited_by

    @property
    def num_computed(self) -> int:
        """Tokens whose KV is committed. The next step continues from here."""
        return int(self._table.computed[self._row]) if self._row >= 0 else 0

    @property
    def num_tokens(self) -> int:
        """Token ids known so far: the prompt and all that was appended."""
        return int(self._table.known[self._row]) if self._row >= 0 else len(self._tokens)

    @property
    def token_ids(self) -> np.ndarray:
        """A copy of the known ids."""
        return (self._table.token_ids(self._row) if self._row >= 0 else self._tokens).copy()

    @property
    def encoder_cached(self) -> bool:
        """Whether the encoder's keys and values are stored, so that it need not run."""
        return self._row >= 0 and bool(self._table.encoder_status[self._row] != ENCODER_ABSENT)

    @property
    def status(self) -> str:
        """`"running"`, `"retracted"` or `"released"`."""
        return "running" if self._row >= 0 else "released" if self._released else "retracted"

    def __repr__(self) -> str:
        return (
            f"Sequence({self._id}, {self.status}, "
            f"{self.num_computed} of {self.num_tokens} tokens computed)"
        )


class Members(NamedTuple):
    """Distinct running sequences of one table, and their rows."""

    seqs: list[Sequence]
    rows: np.ndarray


class SequenceTable:
    """A struct of arrays with a row per running sequence, which is also its row on the device.

    For each paged track `t`, row `r` holds the pages `pages[t][r, first[t][r] : reserved[r]]`.
    """

    def __init__(self, tracks: tuple[Track, ...], num_rows: int, page_size: int) -> None:
        kinds = [track.retention.kind for track in tracks]
        self.ledgers = [track.ledger for track in tracks]
        self.page_size = page_size
        self.stateful = [t for t, kind in enumerate(kinds) if kind == "state"]
        self.encoders = [t for t, kind in enumerate(kinds) if kind == "encoder"]
        self.sliding = [t for t, kind in enumerate(kinds) if kind in ("window", "chunked")]
        self.paged = [t for t, kind in enumerate(kinds) if kind not in ("state", "encoder")]
        self.tables = [t for t, kind in enumerate(kinds) if kind != "state"]

        self.seqs: list[Sequence | None] = [None] * num_rows
        self.free_rows = list(range(num_rows))[::-1]
        self.indices = np.arange(num_rows)
        self.num_created = 0
        self.scalars = np.zeros((8 + len(tracks), num_rows), np.intp)
        self.publish_at, self.last_index, self.encoder_len, self.known = self.scalars[:4]
        # From here on they describe the row's pages, and are 0 if it has none.
        self.computed, self.reserved, self.synced, self.encoder_status = self.scalars[4:8]
        """`synced` counts the leading columns that the device's tables are known to have."""
        self.first = {t: self.scalars[8 + t] for t in self.paged}
        self.state = {t: self.scalars[8 + t] for t in self.stateful}
        # These two grow with use: rows times the model's context can be far more than is needed.
        self.tokens = np.zeros((1, 0), np.int32)
        self.flat_tokens, self._width = self.tokens.reshape(-1), np.array(0, np.intp)
        self.pages = {t: np.zeros((1, 0), np.intp) for t in self.tables}
        self.shared_tails: set[int] = set()
        """Rows whose next write may fall in a page that others have too."""
        self.moves: dict[int, Moves] = {}
        self.log, self.overlap = StepLog(), Overlap(num_rows)
        self._members: Members | None = None

    def running(self) -> Iterator[Sequence]:
        return (seq for seq in self.seqs if seq is not None)

    def token_ids(self, row: int) -> np.ndarray:
        return self.tokens[row, : self.known.item(row)]

    def token_cells(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Indices into `flat_tokens`, which NumPy reads and writes faster than two dimensions."""
        return rows * self._width + positions

    def held(self, t: int, row: int) -> np.ndarray:
        """A view of the pages that the row holds in track `t`."""
        if t in self.first:
            return self.pages[t][row, self.first[t].item(row) : self.reserved.item(row)]
        if t in self.state:
            return self.state[t][row : row + bool(self.state[t][row])]
        if self.encoder_status[row] == ENCODER_ABSENT:
            return self.pages[t][row, :0]
        return self.pages[t][row, : -(-self.encoder_len[row] // self.page_size)]

    # Rows.

    def check_rows(self, count: int) -> None:
        if count > len(self.free_rows):
            raise TooManySequencesError(
                f"{len(self.seqs) - len(self.free_rows)} sequences are running, and {count} more "
                f"would exceed max_running_requests={len(self.seqs)}. Release or retract one."
            )

    def seat(self, seq: Sequence, tokens: np.ndarray) -> int:
        """Give the sequence a row with its tokens and no pages."""
        known, encoder_len = len(tokens), seq._identity.encoder_len
        self.grow((known if known > encoder_len else encoder_len) + 1, self.free_rows[-1] + 1)
        seq._row = row = self.free_rows.pop()
        self.seqs[row] = seq
        self.scalars[:, row] = self.overlap.last_step[row] = 0
        self.tokens[row, :known] = tokens
        self.known[row], self.encoder_len[row] = known, encoder_len
        return row

    def drop_pages(self, row: int) -> None:
        for t, ledger in enumerate(self.ledgers):
            ledger.drop(self.held(t, row))
        self.scalars[4:, row] = 0
        self.shared_tails.discard(row)
        self.moves.pop(row, None)

    def unseat(self, seq: Sequence) -> None:
        """Take back the row of a sequence that holds no pages."""
        row = seq._row
        seq._tokens, seq._row = self.token_ids(row).copy(), -1
        self.seqs[row] = self._members = None
        self.free_rows.append(row)

    def shrink(self, rows: np.ndarray, columns: np.ndarray) -> None:
        """Give back each row's pages from its entry of `columns` on."""
        spans = Spans(rows, columns, self.reserved[rows])
        if spans.total:
            for t in self.paged:
                self.ledgers[t].drop_each(self.pages[t][spans.index])
            self.reserved[rows] = columns
            self.synced[rows] = np.minimum(self.synced[rows], columns)

    def grow(self, num_tokens: int, num_rows: int = 1) -> None:
        height, width = self.tokens.shape
        if num_tokens <= width and num_rows <= height:
            return
        if num_rows > height:
            height = min(max(num_rows, 2 * height), len(self.seqs))
        if num_tokens > width:
            # Odd, so that a column's entries do not all compete for one set of the CPU's cache.
            width = (num_tokens + num_tokens // 2) | 1023
        columns = -(-width // self.page_size) | 1
        tokens = np.zeros((height, width), np.int32)
        pages = {t: np.zeros((height, columns), np.intp) for t in self.tables}
        for seq in self.running():
            row = seq._row
            tokens[row, : self.known[row]] = self.token_ids(row)
            used = max(self.reserved[row], -(-self.encoder_len[row] // self.page_size))
            for t, old in self.pages.items():
                pages[t][row, :used] = old[row, :used]
        self.tokens, self.pages = tokens, pages
        self.flat_tokens, self._width = tokens.reshape(-1), np.array(width, np.intp)

    # Checks on what callers pass in.

    def check_own(self, seq: Sequence) -> None:
        if not isinstance(seq, Sequence):
            raise SequenceError(f"Expected a Sequence from admit(), not {type(seq).__name__}.")
        if seq._table is not self:
            raise SequenceError(f"{seq} belongs to another CacheManager.")

    def check_running(self, seq: Sequence) -> int:
        self.check_own(seq)
        if seq._row < 0:
            remedy = "Admit its tokens again" if seq._released else "Resume it first"
            raise SequenceError(f"{seq} was {seq.status}. {remedy}.")
        return seq._row

    def members(self, seqs: list[Sequence]) -> Members:
        """Check a step's sequences. The answer is remembered, as a batch seldom changes."""
        try:
            if self._members is not None and seqs == self._members.seqs:
                return self._members
        except ValueError:  # An array in place of a sequence has no truth value.
            pass
        rows = [seq._row if type(seq) is Sequence and seq._table is self else -1 for seq in seqs]
        if -1 in rows:
            self.check_running(seqs[rows.index(-1)])
        check_distinct(seqs)
        self._members = Members(list(seqs), np.array(rows, np.intp))
        return self._members


def as_list(seqs: Iterable[Sequence]) -> list[Sequence]:
    if type(seqs) is list:
        return seqs
    if not isinstance(seqs, Iterable):
        raise SequenceError(f"Expected a list of sequences, not {type(seqs).__name__}.")
    return list(seqs)


def check_distinct(seqs: list[Sequence]) -> None:
    if len(seqs) > 1 and len(set(seqs)) < len(seqs):
        twice = next(seq for index, seq in enumerate(seqs) if seq in seqs[:index])
        raise SequenceError(f"{twice} is listed twice.")
