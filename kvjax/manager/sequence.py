"""A sequence: its state, the handle that callers hold, and the rows of those that are running."""

import struct
import weakref
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kvjax.allocators.free_list import Pages
from kvjax.errors import SequenceError, TooManySequencesError
from kvjax.planning.plans import Plan, states_held
from kvjax.prefix.holdings import Holdings
from kvjax.prefix.identity import Identity
from kvjax.prefix.keys import PrefixKey
from kvjax.prefix.nodes import NEVER
from kvjax.prefix.rules.whole import StateRule

RECENT_IDS = 256
"""Ids that are appended to a whole batch wait in a row of this many, a power of two."""
ONE = np.array(1, np.int64)
"""NumPy adds this in half the time that it takes to add a Python integer."""
_ROW_WIDTH = RECENT_IDS + 16
"""With a power of two, all rows would compete for a few sets of the CPU's cache."""
_INT32 = struct.Struct("i")
_LAST_CELL = np.array(RECENT_IDS - 1, np.int64)


class Moves(NamedTuple):
    """Positions whose KV the sequence's next step moves, after a path of a tree was accepted."""

    sources: list[int]
    targets: list[int]


class Incoming(NamedTuple):
    """Pages that are set aside for the KV that another process sends."""

    num_computed: int
    """What the sequence had of its own at the time."""
    length: int
    pages: list[Pages]
    """By rule: the last pages of `Rule.columns_at(length)`."""


class SequenceState:
    """All that the manager knows of one sequence."""

    __slots__ = (
        "_ids",
        "_later_ids",
        "branch_at",
        "checkpoint_len",
        "expected_branch",
        "handle",
        "has_old_kv",
        "holdings",
        "identity",
        "incoming",
        "is_released",
        "limited_by",
        "max_cached",
        "moves",
        "num_cached",
        "num_matched",
        "number",
        "prefill_end",
        "publishes",
        "row",
        "rows",
        "shareable",
        "uses",
    )
    holdings: Holdings
    handle: "weakref.ref[Sequence]"
    """These two are set while the sequence is running."""

    def __init__(self, rows: "Rows", ids: bytes, identity: Identity, max_cached: int) -> None:
        rows.num_created += 1
        self.rows, self.number, self.identity = rows, rows.num_created, identity
        self._ids, self._later_ids = ids, bytearray()
        """int32. Ids that are added later join the others only when all are needed."""
        self.row, self.is_released, self.max_cached = -1, False, max_cached
        self.moves: Moves | None = None
        self.incoming: Incoming | None = None
        self.limited_by: str | None = None
        self.num_cached = self.num_matched = 0
        self.publishes = False
        """Whether what it computes may enter the tree."""
        self.has_old_kv = False
        """Whether some of its KV is from before `invalidate`."""
        self.shareable = NEVER
        """KV past this many tokens is rotated as that of a shorter sequence would not be."""
        self.uses: float = 0
        """What the eviction policy credits its new nodes with."""
        self.prefill_end = 0
        """Up to this length, it publishes after every step."""
        self.branch_at = self.expected_branch = 0
        """The lengths at which its prompt left a known prefix, and another is said to; or 0."""
        self.checkpoint_len = 0
        """The length of the saved states that are not in the tree yet, or 0."""

    @property
    def computed(self) -> int:
        return self.rows.computed[self.row] if self.row >= 0 else 0

    @property
    def known(self) -> int:
        return self.rows.known[self.row] if self.row >= 0 else len(self._ids) // 4

    @property
    def status(self) -> str:
        return "released" if self.is_released else "running" if self.row >= 0 else "retracted"

    def __repr__(self) -> str:
        return (
            f"Sequence({self.number}, {self.status}, "
            f"{self.computed} of {self.known} tokens computed)"
        )

    # Token ids.

    def ids(self) -> bytes:
        """All the known ids, as int32."""
        if self.row >= 0 and 4 * self.rows.known[self.row] > len(self._ids):
            self.collect_recent_ids()
            self._ids, self._later_ids = self._ids + self._later_ids, bytearray()
        return self._ids

    def collect_recent_ids(self) -> None:
        stored = (len(self._ids) + len(self._later_ids)) // 4
        if (count := self.rows.known[self.row] - stored) > 0:
            cell = stored % RECENT_IDS
            self._later_ids += self.rows.recent_ids[self.row, cell : cell + count].data

    def extend(self, ids: bytes) -> None:
        if self.row < 0:
            self._ids += ids
        elif ids:
            self.collect_recent_ids()
            self._later_ids += ids
            self.rows.known[self.row] += len(ids) // 4
            self.rows.last_id[self.row] = _last_id(ids)

    def cut(self, num_tokens: int) -> None:
        """Keep only the first ids."""
        ids = self.ids()[: 4 * num_tokens]
        self.rows.known[self.row], self._ids = num_tokens, ids
        self.rows.last_id[self.row] = _last_id(ids)

    def key(self, start: int, end: int) -> PrefixKey:
        """A key that has at least the columns `[start, end)`."""
        size, marks = self.rows.page_size, self.identity.marks
        if self.rows.pair_keys:
            return PrefixKey.of_pairs(self.ids(), start, end, size, marks)
        return PrefixKey(self.ids(), 0, end, 4 * size, marks)

    def reusable_key(self) -> PrefixKey:
        """The key of all that it may reuse. Its last token must run, to give logits."""
        length = self.rows.known[self.row] - 1 if self.shareable else 0
        return self.key(0, min(length, self.max_cached) // self.rows.page_size)

    # Its row.

    def start_running(self, handle: "Sequence") -> None:
        """Take a row, without any pages yet."""
        # The callback can run on any thread and between any two lines, so it only leaves a note.
        self.handle = weakref.ref(handle, self.rows.dropped.append)
        self.row = self.rows.seat(self, len(self._ids) // 4, _last_id(self._ids))

    def stop_running(self) -> None:
        self.ids()  # Some may still be in the row.
        self.holdings = self.handle = None  # type: ignore[assignment]
        row, self.row, self.moves, self.incoming = self.row, -1, None, None
        self.rows.unseat(row)

    # Its KV.

    def start_from(self, holdings: Holdings, length: int, moves: Moves | None = None) -> None:
        """Go on from `length` tokens that no step of its own has computed."""
        self.holdings, self.moves, self.checkpoint_len = holdings, moves, 0
        self.rows.computed[self.row], self.rows.steady_until[self.row] = length, 0
        for rule in holdings.tree.paged:
            self.rows.page_lists[rule.index][self.row] = holdings.by_rule[rule.index].pages

    def inherit(self, parent: "SequenceState") -> None:
        """Share with others as the sequence that this one was forked from would."""
        self.publishes, self.uses, self.branch_at = parent.publishes, parent.uses, parent.branch_at
        self.prefill_end, checkpoints = parent.prefill_end, self.rows.next_checkpoint
        checkpoints[self.row] = checkpoints[parent.row]
        self.has_old_kv, self.shareable = parent.has_old_kv, parent.shareable

    def has_tail_or_moves(self) -> bool:
        """Whether its next step must first copy pages or move slots."""
        return self.moves is not None or self.holdings.locked is not self.holdings.anchor

    def num_columns(self) -> int:
        """The columns that cover its computed tokens and the sources of its waiting moves."""
        length = self.rows.computed[self.row]
        if self.moves is not None:
            length = max(length, self.moves.sources[-1] + 1)
        return -(-length // self.rows.page_size)

    def num_final(self) -> int:
        """How many of its tokens have both their KV in place and all of their key known."""
        rows = self.rows
        computed, keyed = rows.computed[self.row], rows.known[self.row] - rows.pair_keys
        length = computed if computed < keyed else keyed
        return min(length, self.moves.targets[0]) if self.moves else length

    def accept(self, path: list[int], draft_ids: list[int] | None) -> None:
        """Go on through the drafts of an accepted path, which a step has just computed."""
        base, displaced = self.computed, [i for i, draft in enumerate(path) if draft > i]
        self.rows.computed[self.row] = base + len(path)
        if displaced and self.holdings.tree.paged:
            self.moves = Moves([base + path[i] for i in displaced], [base + i for i in displaced])
            # With these pages in its upload, the next step can tell its slots from that alone.
            self.holdings.resend_from(self.moves.targets[0] // self.rows.page_size)
        if draft_ids:
            self.extend(array("i", [draft_ids[draft] for draft in path]).tobytes())

    def advance(self, length: int) -> None:
        """A step has done the sequence's moves, and computed its tokens up to `length`."""
        self.rows.computed[self.row], self.moves = length, None

    def rewind(self, length: int) -> None:
        """Keep the KV of `length` tokens. The windows and states must allow it."""
        moves = self.moves
        count = sum(target < length for target in moves.targets) if moves else 0
        kept = Moves(moves.sources[:count], moves.targets[:count]) if moves and count else None
        self.moves = kept
        self.rows.computed[self.row], self.rows.steady_until[self.row] = length, 0
        self.holdings.trim(self.num_final() // self.rows.page_size, self.num_columns())

    def update_steady(self) -> None:
        """Work out whether its next one-token steps can be run as part of a vector."""
        rows, row, holdings = self.rows, self.row, self.holdings
        tree, computed, rows.steady_until[row] = holdings.tree, rows.computed[row], 0
        if self.moves is not None or computed < self.prefill_end or not holdings.is_in_place():
            return
        if tree.states:
            held = [holdings.by_rule[rule.index] for rule in tree.states]
            if not any(map(StateRule.is_shared, held)):
                rows.state_is_shared.discard(row)
            elif computed % rows.page_size:
                return
            else:
                rows.state_is_shared.add(row)
            rows.state_slots[:, row] = [slot for each in held for slot in each.pages]
        length = computed + -computed % rows.page_size
        rows.steady_until[row] = length if length < rows.plan.context_len else 0


class Sequence:
    """One request in a `CacheManager`. It keeps its pages until it is released."""

    __slots__ = ("__weakref__", "_state")

    def __init__(self, state: SequenceState) -> None:
        self._state = state

    def __deepcopy__(self, memo: object) -> "Sequence":
        return self

    def __copy__(self) -> "Sequence":
        return self

    @property
    def num_cached(self) -> int:
        """Tokens whose KV was reused when the sequence was admitted, resumed or forked."""
        return self._state.num_cached

    @property
    def num_matched(self) -> int:
        """Tokens that matched a known prefix then. See `limited_by` if fewer were reused."""
        return self._state.num_matched

    @property
    def limited_by(self) -> str | None:
        """The group that lacked the window or state needed to reuse all matched tokens."""
        return self._state.limited_by

    @property
    def num_computed(self) -> int:
        """Tokens whose KV is committed. The next step continues from here."""
        return self._state.computed

    @property
    def num_tokens(self) -> int:
        """Token ids known so far: the prompt and all that was appended."""
        return self._state.known

    @property
    def token_ids(self) -> np.ndarray:
        """A copy of the known ids."""
        with self._state.rows.lock:
            return np.frombuffer(self._state.ids(), np.int32).copy()

    @property
    def encoder_cached(self) -> bool:
        """Whether the encoder's keys and values are stored, so that it need not run."""
        return self._state.row >= 0 and self._state.holdings.has_encoder()

    @property
    def status(self) -> str:
        """`"running"`, `"retracted"` or `"released"`."""
        return self._state.status

    def __repr__(self) -> str:
        return repr(self._state)


class Members:
    """Distinct running sequences of one manager, and their rows."""

    __slots__ = ("_vectors", "rows", "seqs", "shared")

    def __init__(self, seqs: list[Sequence], rows: list[int]) -> None:
        self.seqs, self.rows = seqs, rows
        self.shared: np.ndarray | None = None
        """What `find_shared_prefixes` has said of them, once it has been asked."""
        self._vectors: tuple[np.ndarray, np.ndarray] | None = None

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows as an array, and where each starts in the flattened `Rows.recent_ids`."""
        if self._vectors is None:
            rows = np.frombuffer(array("q", self.rows), np.int64)
            self._vectors = rows, rows * _ROW_WIDTH
        return self._vectors


class RowVectors(NamedTuple):
    computed: Any
    known: Any
    last_id: Any
    steady_until: Any
    next_checkpoint: Any
    encoder_len: Any


class Rows:
    """The numbers of the running sequences that a decode step needs, each kind as one array.

    A sequence's row here is also its row on the device. Each number is an `array`, which Python
    indexes quickly, and `vectors` has a NumPy view of each.
    """

    def __init__(self, plan: Plan, lock: Any, reuse: bool) -> None:
        self.plan, self.lock, self.num_created = plan, lock, 0
        self.page_size, self.pair_keys = plan.page_size, plan.pair_keys
        count = plan.max_running_requests + plan.num_prealloc_rows
        codes = ("i" if name == "last_id" else "q" for name in RowVectors._fields)
        numbers = RowVectors(*(array(code, [0]) * count for code in codes))
        self.vectors = RowVectors(*map(np.asarray, numbers))
        self.computed, self.known, self.last_id = numbers[:3]
        self.steady_until = numbers.steady_until
        """A *steady* sequence can run one token at a time in its own pages, up to this length,
        and then needs only another page. It is 0 for any other, and in the context's last page."""
        self.next_checkpoint = numbers.next_checkpoint
        """The length from which the first state that ends a page is cached."""
        self.encoder_len = numbers.encoder_len
        num_states = sum(group.retention.is_state for group in plan.groups)
        self.state_slots = np.zeros((num_states, count), np.int32)
        """By state group and row: the slot of a steady sequence."""
        self.state_is_shared: set[int] = set()
        """Steady rows that end on a checkpoint, and so take a new state slot with their page."""
        arenas = [plan.arenas[g.arena] for g in plan.groups if g.retention.is_state]
        room = min((arena.num_pages - 1 for arena in arenas), default=0)
        self.saves_every_page = reuse and room >= states_held(reuse, plan.num_draft_tokens) * count
        """Whether a sequence keeps the state of its last page boundary until it passes the next."""
        self.page_lists: list[list[Any]] = [[None] * count for _ in plan.groups]
        """By rule and row: the sequence's list of pages, if the rule is a paged one."""
        self.recent_ids = np.zeros((count, _ROW_WIDTH), np.int32)
        """By row and position modulo `RECENT_IDS`. `SequenceState.ids` collects them."""
        self._flat_ids = self.recent_ids.reshape(-1)
        self.states: list[Any] = [None] * count
        """The `SequenceState` in each row that is in use."""
        self.dropped: list[object] = []
        """The weak references of running sequences whose handles are gone."""
        self.num_abandoned = 0
        """How many of those the manager has had to leave running."""
        self._free = list(range(count))[::-1]
        self._batches: list[Members] = []

    def running(self) -> Iterator[SequenceState]:
        return (state for state in self.states if state is not None)

    @property
    def num_running(self) -> int:
        return len(self.states) - len(self._free)

    def has_room(self, count: int) -> bool:
        return count <= len(self._free)

    def check_room(self, count: int) -> None:
        if count > len(self._free):
            note = f" {self.num_abandoned} were dropped without release(), and need reset()."
            note = note if self.num_abandoned else ""
            raise TooManySequencesError(
                f"{self.num_running} sequences are running, and {count} more would exceed "
                f"max_running_requests={len(self.states)}. Release or retract one.{note}"
            )

    def seat(self, state: SequenceState, known: int, last_id: int) -> int:
        row = self._free.pop()
        self.known[row], self.last_id[row] = known, last_id
        self.encoder_len[row], self.next_checkpoint[row] = state.identity.encoder_len, NEVER
        self.states[row] = state
        return row

    def unseat(self, row: int) -> None:
        self.states[row] = None
        for lists in self.page_lists:
            lists[row] = None
        self._free.append(row)
        self._batches = []

    def unseat_all(self) -> None:
        """Leave no sequence running, whatever an interrupt has left half done."""
        for state in self.running():
            if state.row >= 0:
                state.stop_running()
        self.states[:] = [None] * len(self.states)
        self._free, self._batches = list(range(len(self.states)))[::-1], []
        self.num_abandoned = 0

    def take_dropped(self) -> list[SequenceState]:
        """The running sequences that nobody has referred to since the last call."""
        gone = {id(self.dropped.pop()) for _ in range(len(self.dropped))}
        return [seq for seq in self.running() if id(seq.handle) in gone] if gone else []

    def append(self, members: Members, known: np.ndarray, ids: np.ndarray) -> None:
        """Add one id to each of the sequences, which have `known` ids now."""
        (rows, starts), cells = members.vectors(), known & _LAST_CELL
        self._flat_ids[starts + cells] = self.vectors.last_id[rows] = ids
        self.vectors.known[rows] = known + ONE
        for i in (cells == _LAST_CELL).nonzero()[0].tolist():
            self.states[members.rows[i]].collect_recent_ids()

    # Checks on what callers pass in.

    def state_of(self, seq: Sequence) -> SequenceState:
        if type(seq) is not Sequence:
            raise SequenceError(f"Expected a Sequence from admit(), not {type(seq).__name__}.")
        if seq._state.rows is not self:
            raise SequenceError(f"{seq} belongs to another CacheManager.")
        return seq._state

    def running_state_of(self, seq: Sequence) -> SequenceState:
        state = self.state_of(seq)
        if state.row < 0:
            remedy = "Admit its tokens again" if state.is_released else "Resume it first"
            raise SequenceError(f"{seq} was {state.status}. {remedy}.")
        return state

    def members(self, seqs: list[Sequence]) -> Members:
        """Check a step's sequences. The last two answers are kept, as a batch seldom changes."""
        try:
            for members in self._batches:
                if seqs == members.seqs:
                    return members
        except (ValueError, RuntimeError):  # An array in place of a sequence has no truth value.
            pass
        rows = []
        for seq in seqs:
            if type(seq) is not Sequence or (state := seq._state).rows is not self or state.row < 0:
                state = self.running_state_of(seq)  # It raises, and says why.
            rows.append(state.row)
        if len(rows) > 1:
            check_distinct(seqs)
        self._batches = [members := Members(seqs[:], rows), *self._batches[:1]]
        return members

    def forget_batches(self) -> None:
        """Drop what `members` has kept: the handles, and what the sequences had in common."""
        self._batches = []


def _last_id(ids: bytes) -> int:
    return _INT32.unpack_from(ids, -4)[0]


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
