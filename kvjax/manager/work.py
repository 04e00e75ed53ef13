"""What one step does, checked before anything changes, and the fresh pages that it owns.

Steady sequences that run one token (see `Rows.steady_until`) are handled together, as vectors.
Every other sequence is a `Chunk`, in plain Python. Preparing a step changes no sequence: each takes
its fresh pages when the step is committed, so to drop a step is only to free them.
"""

import collections
import itertools
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvjax.allocators.free_list import Pages
from kvjax.allocators.state_slots import StateSlots
from kvjax.errors import InvalidArgumentError
from kvjax.manager import lookahead
from kvjax.manager.drafts import NO_DRAFTS, Drafts
from kvjax.manager.overlap import NO_SOURCE, Overlap
from kvjax.manager.sequence import ONE, Members, Rows, SequenceState
from kvjax.planning.limits import check_int
from kvjax.prefix.arenas import Arena
from kvjax.prefix.eviction import demand_by_home
from kvjax.prefix.nodes import NO_PAGES
from kvjax.prefix.rules.base import Rule, Write
from kvjax.prefix.tokens import as_int32
from kvjax.prefix.tree import Tree


class Chunk(Write):
    """A sequence that computes its positions `[start, end)`. From `base` on they are drafts.

    In a loop, that is its first step, and the later ones may go on to `reserved_end`.
    """

    __slots__ = (
        "base",
        "checkpoint_slots",
        "checkpoints",
        "drafts",
        "end",
        "fresh",
        "index",
        "placeholder",
        "reserved_end",
        "seq",
        "start",
        "wanted",
    )

    def __init__(
        self, index: int, seq: SequenceState, count: int, drafts: Drafts, num_steps: int
    ) -> None:
        self.index, self.seq, self.drafts, self.placeholder = index, seq, drafts, NO_SOURCE
        rows, holdings = seq.rows, seq.holdings
        self.start, self.num_drafts = rows.computed[seq.row], len(drafts.parents)
        self.base = self.start + count
        self.end = self.base + self.num_drafts
        self.reserved_end = self.end + num_steps - 1
        have, needed = seq.num_columns(), -(-self.reserved_end // rows.page_size)
        self.num_columns = needed if needed > have else have
        self.fresh_from = first = (
            have if holdings.locked is holdings.anchor else holdings.anchor.end
        )
        self.send_from = first if first < holdings.stale_from else holdings.stale_from
        self.encoder_len = seq.identity.encoder_len
        self.taken_over, self.final_state, self.saved_state = None, 0, None
        self.wanted: list[int] = []
        self.fresh: list[Pages] = []
        """By rule, as is `wanted`."""
        self.checkpoints: list[int] = []
        """The lengths between `start` and `base` at which the step stores states too."""
        self.checkpoint_slots: dict[int, Pages] = {}
        """By state rule."""

    def add_checkpoint(self, length: int, slots: dict[int, Pages]) -> None:
        self.checkpoints.append(length)
        for rule, own in slots.items():
            self.checkpoint_slots[rule] = self.checkpoint_slots.get(rule, NO_PAGES) + own

    def owned(self, rule: int) -> Pages:
        """The pages that the step has taken for it."""
        return self.fresh[rule] + self.checkpoint_slots.get(rule, NO_PAGES)

    def has_image(self) -> bool:
        """Whether some of its tokens attend to later ones, in a model that is otherwise causal."""
        spans = self.seq.identity.spans
        has_span = any(self.start <= first < last - 1 < self.end for first, last in spans)
        return has_span and self.seq.rows.plan.causal


class Vectors:
    """All of a step's sequences, each taken for a steady one. Chunks overwrite their entries."""

    __slots__ = ("ends", "ids", "lens", "rows")
    rows: np.ndarray
    lens: np.ndarray
    ends: np.ndarray
    ids: np.ndarray


class Work:
    """One step, as the manager sees it. Constructing it checks it, and changes nothing.

    Args:
        num_tokens: As given to `CacheManager.prepare`.
        newest_open: The number of the newest step that stays uncommitted beside this one.
        num_steps: If it is a loop, the steps that are reserved for each sequence.
    """

    number = 0
    status = "prepared"
    vectors: Vectors | None = None
    steady: tuple[np.ndarray, np.ndarray] | None = None
    """The rows of the steady sequences, and their lengths after the step."""
    growing: Sequence[int] = ()
    """The indices of the steady sequences that start a new page."""
    renewing: Sequence[int] = ()
    """Those of them that also move to a new state slot, and so leave a checkpoint behind."""
    withdrawn: frozenset[int] = frozenset()
    """The indices of the sequences that have been released or retracted since."""
    sent_slots: Sequence[tuple[int, StateSlots, dict[int, int]]] = ()
    """The slots whose pages it uploads, after their state group's number and their free list."""

    def __init__(
        self,
        rows: Rows,
        members: Members,
        num_tokens: Any,
        drafts: list[Drafts] | None,
        overlap: Overlap,
        newest_open: int,
        num_steps: list[int] | None,
    ) -> None:
        self.rows, self.drafts, self.num_steps = members.rows, drafts, num_steps
        counts, self.num_tokens = _read_counts(num_tokens, len(members.rows))
        lens = counts
        if drafts is not None:
            lens = [count + len(own.parents) for count, own in zip(counts, drafts, strict=True)]
            self.num_tokens = sum(lens)
        others: Sequence[int] = range(len(lens))
        if 1 in lens and num_steps is None:
            others = self._find_steady(rows, members, lens, overlap, newest_open)
            if rows.saves_every_page:
                self.renewing = self.growing
            elif shared := rows.state_is_shared:
                self.renewing = [i for i in self.growing if self.rows[i] in shared]
        self.chunks: list[Chunk] = []
        self.grown: list[Pages] = []
        """By rule: the fresh pages of the steady sequences that `takers` lists."""
        has_tails = False
        for i in others:
            seq = rows.states[self.rows[i]]
            own = drafts[i] if drafts else NO_DRAFTS
            chunk = Chunk(i, seq, counts[i], own, num_steps[i] if num_steps else 1)
            self.chunks.append(chunk)
            _check_chunk(chunk, overlap, newest_open)
            has_tails |= seq.holdings.locked is not seq.holdings.anchor
        if has_tails:
            self._choose_keepers()

    def _find_steady(
        self, rows: Rows, members: Members, lens: list[int], overlap: Overlap, newest_open: int
    ) -> Sequence[int]:
        """Fill in the vectors, and return the indices of the other sequences."""
        self.vectors = own = Vectors()
        own.rows = index = members.vectors()[0]
        numbers = rows.vectors
        starts, own.ids, own.lens = numbers.computed[index], numbers.last_id[index], ONE
        limits, known = numbers.steady_until[index], numbers.known[index]
        if self.num_tokens > len(lens):
            own.lens = np.frombuffer(array("q", lens), np.int64)
            limits *= own.lens == ONE
        own.ends = ends = starts + own.lens
        if known.tobytes() != ends.tobytes():
            is_fit = known == ends
            if np.count_nonzero(is_late := known == starts):
                placeholders = overlap.placeholders(index, newest_open)
                own.ids = np.where(is_late, placeholders, own.ids)
                is_fit |= is_late & (placeholders != NO_SOURCE)
            limits *= is_fit  # Any other case, errors included, is left to the chunks.
        self.steady, at_limit = (index, ends), (ends > limits).nonzero()[0]
        indices, lengths = at_limit.tolist(), limits[at_limit].tolist()
        if 0 not in lengths:
            self.growing = indices
            return ()
        self.growing = list(itertools.compress(indices, lengths))
        others = [i for i, length in zip(indices, lengths, strict=True) if not length]
        is_steady = np.ones(len(lens), np.bool_)
        is_steady[others] = False
        self._narrow_steady(is_steady)
        return others

    def appends_at_commit(self, index: int) -> bool:
        """Whether committing adds ids to that sequence: accepted drafts, or a loop's samples."""
        return bool(self.num_steps or (self.drafts and self.drafts[index].ids))

    def _narrow_steady(self, mask: np.ndarray) -> None:
        assert self.steady is not None
        rows, ends = self.steady[0][mask], self.steady[1][mask]
        self.steady = (rows, ends) if len(rows) else None

    def _choose_keepers(self) -> None:
        """If all who borrow a private tail write in this step, the last one needs no copy."""
        writers: collections.Counter[object] = collections.Counter()
        for chunk in self.chunks:
            tail, anchor = chunk.seq.holdings.locked, chunk.seq.holdings.anchor
            if tail.is_private and tail.parent is anchor:
                writers[tail] += 1
                if writers[tail] == tail.locks:
                    chunk.taken_over, chunk.fresh_from = tail, tail.end

    # Its pages.

    def takers(self, rule: Rule) -> Sequence[int]:
        """The steady sequences that take a fresh page in each of the rule's groups."""
        return self.growing if rule.is_paged else self.renewing if rule.retention.is_state else ()

    def count_wanted(self, tree: Tree) -> dict[Arena, int]:
        """The fresh pages, by home."""
        demand: dict[Arena, int] = {}
        for rule in tree.rules:
            total = len(self.takers(rule)) * rule.width
            for chunk in self.chunks:
                count = rule.num_wanted(chunk.seq.holdings.by_rule[rule.index], chunk)
                chunk.wanted.append(count)
                total += count
            demand[rule.home] = demand.get(rule.home, 0) + total * rule.span
        return demand

    def take_pages(self, tree: Tree) -> None:
        """Take what `count_wanted` has counted. It must be free."""
        for rule in tree.rules:
            count = len(self.takers(rule)) * rule.width
            self.grown.append(rule.take(count) if count else NO_PAGES)
            for chunk in self.chunks:
                count = chunk.wanted[rule.index]
                chunk.fresh.append(rule.take(count) if count else NO_PAGES)

    def find_unsent_slots(self, tree: Tree) -> None:
        # A group whose states span pages is alone in its arena, and so in its rule.
        for number, state in enumerate(tree.states):
            if (slots := state.arena.slots) is not None and slots.unsent:
                read = (chunk.seq.holdings.by_rule[state.index].pages for chunk in self.chunks)
                used = itertools.chain(self.fresh_pages(state.index), *read)
                self.sent_slots = [*self.sent_slots, (number, slots, slots.unsent_among(used))]

    def fresh_pages(self, rule: int) -> Pages:
        return sum((chunk.owned(rule) for chunk in self.chunks), self.grown[rule])

    def count_held(self, tree: Tree) -> dict[Arena, int]:
        return demand_by_home(tree.rules, (len(self.fresh_pages(r.index)) for r in tree.rules))

    def free_pages(self, tree: Tree) -> None:
        for rule in reversed(tree.rules):
            rule.give(self.fresh_pages(rule.index))

    def index_of(self, seq: SequenceState) -> int | None:
        """The sequence's place in the step, unless it has none or has been withdrawn."""
        if seq.row in self.rows and (index := self.rows.index(seq.row)) not in self.withdrawn:
            return index
        return None

    def withdraw(self, tree: Tree, index: int) -> None:
        """Take a sequence out, and free its fresh pages. The others can still commit."""
        self.withdrawn |= {index}
        for chunk in self.chunks:
            if chunk.index == index:
                self.chunks.remove(chunk)
                for rule in tree.rules:
                    rule.give(chunk.owned(rule.index))
                return
        assert self.steady is not None
        self._narrow_steady(self.steady[0] != self.rows[index])
        for rule in tree.rules:
            if index in (takers := self.takers(rule)):
                first = takers.index(index) * rule.width
                rule.give(self.grown[rule.index][first : first + rule.width])
                del self.grown[rule.index][first : first + rule.width]
        self.growing = [i for i in self.growing if i != index]
        self.renewing = [i for i in self.renewing if i != index]

    def updates_state_in_place(self, tree: Tree) -> bool:
        num_steady = 0 if self.steady is None else len(self.steady[0])
        return any(
            num_steady > len(self.renewing)
            or any(c.wanted[rule.index] == c.num_drafts * rule.width for c in self.chunks)
            for rule in tree.states
        )


def _check_chunk(chunk: Chunk, overlap: Overlap, newest_open: int) -> None:
    seq = chunk.seq
    known, context_len = seq.rows.known[seq.row], seq.rows.plan.context_len
    if chunk.base > known and (count := chunk.base - chunk.start) > 1:
        raise InvalidArgumentError(
            f"{seq} cannot run {count} more tokens: their ids are not known. "
            "Only a step of one token may run ahead of append()."
        )
    if chunk.num_drafts and (chunk.base < known or (chunk.base > known and chunk.drafts.ids)):
        raise InvalidArgumentError(
            f"Drafts must follow the last known token of {seq}. Run all its tokens in this step, "
            "and pass a count in place of ids while an id is outstanding."
        )
    if chunk.end > context_len:
        raise InvalidArgumentError(
            f"{seq} would grow to {chunk.end} tokens, past context_len={context_len}."
        )
    if spans := seq.identity.spans:
        lookahead.check_chunk(seq, spans, chunk.base)
        if chunk.start < spans[0][1] < chunk.end and not seq.rows.plan.causal:
            raise InvalidArgumentError(
                f"The prompt of {seq} would attend to the tokens after it. Run its "
                f"{spans[0][1]} tokens alone, as chunk_len() says."
            )
    if chunk.base > known or chunk.num_drafts:
        chunk.placeholder = overlap.placeholder(seq.row, newest_open)
    if chunk.base > known:
        overlap.check(seq, chunk.start - known, chunk.placeholder)


def _read_counts(num_tokens: Any, num_seqs: int) -> tuple[list[int], int]:
    """Each sequence's number of tokens as a positive Python integer, and their total."""
    counts = num_tokens
    if type(counts) is not list:
        if isinstance(counts, int | np.integer):
            count = check_int("num_tokens", counts, 1)
            return [count] * num_seqs, count * num_seqs
        is_flat = type(counts) is np.ndarray and counts.ndim == 1 and counts.dtype.kind in "iu"
        counts = counts.tolist() if is_flat else []
    # Checking a list with built-in functions takes a tenth of the time of converting it.
    if 0 < len(counts) == num_seqs and type(counts[0]) is int:
        try:
            if counts.count(1) == num_seqs:
                return counts, num_seqs
            total = sum(counts)
        except (TypeError, ValueError):
            total = None
        if type(total) is int and total < 2**31 and min(counts) > 0:
            return counts, total
    counts = as_int32(num_tokens, "num_tokens").tolist()
    if len(counts) != num_seqs:
        raise InvalidArgumentError(f"Got {len(counts)} token counts for {num_seqs} sequences.")
    if 0 in counts:
        raise InvalidArgumentError(
            f"num_tokens[{counts.index(0)}] is 0. Leave a sequence without work out of the step."
        )
    return counts, sum(counts)
