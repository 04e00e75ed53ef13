"""The pages of a sequence that moves to another process, on the side that sends and receives."""

import hashlib

import numpy as np

from kvjax.errors import InvalidArgumentError, SequenceError
from kvjax.manager.admission import with_shorter_prompt
from kvjax.manager.manager import CacheManager, books_of
from kvjax.manager.sequence import Incoming, Sequence
from kvjax.prefix.eviction import check_available, demand_by_home, make_room
from kvjax.prefix.hashes import root_digest
from kvjax.prefix.identity import encode_label
from kvjax.prefix.rules.base import Rule


def check_named(manager: CacheManager) -> None:
    """Raise unless `weight_version` tells the weights in use from all others."""
    weights = books_of(manager).weights
    if weights.is_repeated and weights.version not in (None, "", b""):
        raise InvalidArgumentError(
            f"invalidate() was given {weights.version!r:.80}, which already named the "
            "weights before it. Give it a new weight_version."
        )
    if not weights.is_named:
        raise InvalidArgumentError(
            "KV leaves this process, so the weights need a name that no others have: "
            "CacheManager(plan, weight_version=...), and a new one in each invalidate()."
        )


class Move:
    """One sequence that is about to be exported or to be given KV, which `action` says."""

    def __init__(self, manager: CacheManager, seq: Sequence, action: str) -> None:
        self.plan, self.books = manager.plan, books_of(manager)
        self.tree, self.seq = self.books.tree, self.books.rows.running_state_of(seq)
        self.books.steps.check_idle(self.seq, action)
        if self.seq.has_old_kv:
            raise SequenceError(
                f"{seq} has KV from before invalidate(). Retract and resume it first."
            )
        check_named(manager)

    def columns(self, group: int, length: int) -> range:
        """The group's columns from which a sequence of `length` computed tokens can go on."""
        return self.tree.rule_of[group].columns_at(length, self.seq.identity.encoder_len)

    def used_in_last_page(self, group: int) -> int:
        """The tokens in the group's last page if it is only partly full; otherwise 0."""
        retention, seq = self.tree.groups[group].retention, self.seq
        length = seq.identity.encoder_len if retention.is_encoder else seq.computed
        return 0 if retention.is_state else length % self.plan.page_size

    def digest(self, length: int) -> bytes:
        """Names all that the KV of the first `length` tokens depends on, besides the model."""
        plan, seq, end = self.plan, self.seq, length + self.plan.pair_keys
        if not 0 < length <= end <= seq.known or length > plan.context_len:
            raise SequenceError(
                f"The KV of {length} tokens belongs with {max(1, end)} ids, and {seq} has "
                f"{seq.known}. It must have run, and have all ids appended that it ran with."
            )
        looks_ahead = not plan.causal or seq.known > (plan.fixed_rope_len or seq.known)
        if seq.known > length + 1 and looks_ahead:
            raise SequenceError(
                f"In this model the KV of {length} tokens depends on those that follow, and {seq} "
                "has more than one further id. Hand it over once its whole prompt is computed."
            )
        marks = seq.identity.marks.items()
        parts = [mark for column, mark in marks if column * plan.page_size < length]
        parts.append(np.frombuffer(seq.ids(), np.int32, end).astype("<i4").tobytes())
        encoded = b"".join(encode_label(part, "part") for part in parts)
        return hashlib.sha256(root_digest(seq.identity.namespace) + encoded).digest()

    def outgoing(self) -> list[np.ndarray]:
        """By group, the pages for the `columns` of the sequence's computed tokens."""
        seq, fixed_len, lists = self.seq, self.plan.fixed_rope_len, []
        if fixed_len and 0 < seq.computed <= fixed_len < seq.known:
            raise SequenceError(
                f"{seq} is longer than the {fixed_len} tokens for which rope is fixed, so its KV "
                "would pass for that of a shorter one. Compute its remaining tokens first."
            )
        if seq.moves is not None:
            raise SequenceError(
                f"{seq} has accepted drafts that are not in place until its next step."
            )
        for group, rule in enumerate(self.tree.rule_of):
            pages = rule.of_group(seq.holdings.by_rule[rule.index].pages, group)
            first = len(pages) - len(self.columns(group, seq.computed))
            lists.append(rule.arena.locate(pages[first:]))
        return lists

    def reserve(self, length: int) -> list[np.ndarray]:
        """Take the pages that the sequence lacks for its first `length` tokens: all or none.

        Returns them by group. They stand for the last of the group's `columns`.
        """
        seq, tree, have = self.seq, self.tree, self.seq.computed
        if have != seq.num_cached or have % self.plan.page_size or seq.has_tail_or_moves():
            raise SequenceError(f"{seq} has already run. Only a new sequence can receive KV.")
        self.digest(length)
        if self.books.steps.have_withdrawals():
            raise SequenceError(
                "A step that has lost a sequence must be committed or cancelled first."
            )
        counts = [self._num_lacking(rule, length) * rule.width for rule in tree.rules]
        old = seq.incoming
        if old is None or (*old[:2], [len(pages) for pages in old.pages]) != (have, length, counts):
            demand = demand_by_home(tree.rules, counts)
            for arena, count in demand.items():
                check_available(tree, arena, count)
            self.books.guard.is_changing = True
            self.books.sharing.stop_receiving(seq)
            for arena, count in demand.items():
                make_room(tree, arena, count)
            taken = [rule.take(count) for rule, count in zip(tree.rules, counts, strict=True)]
            seq.incoming = old = Incoming(have, length, taken)
            self.books.guard.is_changing = False
        return [
            rule.arena.locate(rule.of_group(old.pages[rule.index], group))
            for group, rule in enumerate(tree.rule_of)
        ]

    def _num_lacking(self, rule: Rule, length: int) -> int:
        columns, have = self.columns(rule.groups.start, length), self.seq.computed
        if rule.retention.is_encoder:
            return 0 if self.seq.holdings.by_rule[rule.index].pages else len(columns)
        if length <= have or rule.retention.is_state:
            return int(length > have)
        return columns.stop - max(columns.start, have // self.plan.page_size)

    def accept(self) -> None:
        """The reserved pages have been written: they are the sequence's now, and may be shared."""
        seq, sharing = self.seq, self.books.sharing
        assert seq.incoming is not None
        self.books.guard.is_changing = True
        (have, length, pages), seq.incoming = seq.incoming, None
        seq.holdings.receive(length, seq.identity.encoder_len, pages)
        seq.start_from(seq.holdings, max(have, length))
        if length > have:
            # Ids that were sampled after the export are no part of the prompt.
            seq.identity = with_shorter_prompt(self.plan, seq.identity, length)
            if seq.known > sharing.rope_len:
                seq.shareable = min(seq.shareable, have)
            self.books.overlap.forget(seq.row)
            sharing.after_advance(seq, have)
