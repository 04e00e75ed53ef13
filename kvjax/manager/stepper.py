"""Prepares steps, and commits them."""

import itertools
from typing import Any

import numpy as np

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.manager import checkpoints
from kvjax.manager.buckets import BucketIndex, Needs
from kvjax.manager.drafts import PerSequence, read_accepted, read_drafts
from kvjax.manager.guard import Guard
from kvjax.manager.inputs import StepInputs
from kvjax.manager.loops import read_sampled
from kvjax.manager.overlap import Overlap
from kvjax.manager.sequence import Members
from kvjax.manager.shared_prefixes import NOTHING_SHARED, find_shared_prefixes
from kvjax.manager.sharing import Sharing
from kvjax.manager.upload import pack
from kvjax.manager.work import Chunk, Work
from kvjax.prefix.eviction import check_available, make_room
from kvjax.prefix.nodes import NEVER
from kvjax.prefix.tokens import Ints


class Stepper:
    def __init__(self, sharing: Sharing, overlap: Overlap, guard: Guard) -> None:
        self.sharing, self.overlap, self.guard = sharing, overlap, guard
        self.tree, self.rows, self.open = sharing.tree, sharing.rows, sharing.steps
        self.plan, self.buckets = self.rows.plan, BucketIndex(self.rows.plan)
        self._page_size = np.array(self.plan.page_size, np.int64)
        self._slide_offset = np.array(sharing.lag % self.plan.page_size, np.int64)

    def prepare(
        self,
        members: Members,
        num_tokens: Ints | int,
        drafts: PerSequence | None,
        draft_parents: PerSequence | None,
        num_steps: list[int] | None = None,
    ) -> tuple[Work, StepInputs, Needs]:
        plan, tree, size = self.plan, self.tree, len(members.rows)
        if size > plan.max_running_requests:
            raise InvalidArgumentError(
                f"A step of {size} sequences exceeds "
                f"max_running_requests={plan.max_running_requests}."
            )
        checked, replaced, newest_open = None, [], 0
        if drafts is not None or draft_parents is not None:
            checked = read_drafts(drafts, draft_parents, size, plan.num_draft_tokens)
            if not plan.allows_trees and any(each.is_tree for each in checked or ()):
                raise UnsupportedError(
                    "This plan is batch_invariant, or its model pools or chooses neighbouring "
                    "tokens together, so its drafts cannot branch. Leave out draft_parents."
                )
        if self.open.works:
            replaced = self.open.overlapping(members.rows)
            newest_open = max((w.number for w in self.open.works if w not in replaced), default=0)
        work = Work(self.rows, members, num_tokens, checked, self.overlap, newest_open, num_steps)

        short = []
        for arena, count in work.count_wanted(tree).items():
            if count > arena.free.num_free and count > arena.num_free:
                returned = sum(old.count_held(tree)[arena] for old in replaced) if replaced else 0
                check_available(tree, arena, count, returned)
                short.append((arena, count))
        # By default the limit is the pool's size, and the shortfall above is the better answer.
        if work.num_tokens > plan.max_step_tokens:
            raise InvalidArgumentError(
                f"A step of {work.num_tokens} tokens exceeds "
                f"max_step_tokens={plan.max_step_tokens}. Prefill in smaller chunks."
            )

        self.guard.is_changing = True
        for old in replaced:
            self.open.cancel(old)
        for arena, count in short:
            make_room(tree, arena, count)
        work.take_pages(tree)
        for chunk in work.chunks if self.sharing.rope_len != NEVER else ():
            if max(chunk.reserved_end, self.rows.known[chunk.seq.row]) > self.sharing.rope_len:
                chunk.seq.shareable = min(chunk.seq.shareable, chunk.start)
        if self.sharing.checkpoints_in_step and work.chunks:
            checkpoints.reserve(tree, work.chunks)
        if tree.states:
            work.find_unsent_slots(tree)
        stamp: tuple[int, ...] = ()
        if size:
            stamp, work.number = self.open.log.stamp(), self.open.log.number
            self.open.works.append(work)
        shared = NOTHING_SHARED
        if work.num_tokens == size and self.buckets.has_shared_decode:
            if members.shared is None:
                members.shared = find_shared_prefixes(self.rows, members.rows)
            shared = members.shared
        return work, *pack(work, tree, self.rows, self.buckets, shared, stamp)

    def commit(self, work: Work, accepted: PerSequence | None, sampled: Any) -> None:
        paths, num_drafts, new_ids = None, 0, read_sampled(sampled, work.num_steps)
        if accepted is not None or work.drafts is not None:
            num_drafts = self.plan.num_draft_tokens
            paths = read_accepted(accepted, work.drafts, len(work.rows), num_drafts)
        self.guard.is_changing = True
        self.open.close(work, "committed")
        for _, slots, sent in work.sent_slots:
            slots.mark_sent(sent)
        if work.steady is not None:
            self._commit_steady(work, *work.steady)
        for chunk in work.chunks:
            if new_ids is not None:
                chunk.seq.extend(new_ids[chunk.index])
                chunk.base = chunk.start + len(new_ids[chunk.index]) // 4
            self._commit_chunk(chunk, paths[chunk.index] if paths else None)
        log = self.open.log
        log.commit(work.number)
        if work.number == log.newest_commit or not work.number:
            rows = work.rows if work.vectors is None else work.vectors.rows
            self.overlap.commit(rows, work.number, num_drafts)
            for i in work.withdrawn:  # Its row may have another sequence by now.
                self.overlap.forget(work.rows[i])
        if self.sharing.awaiting_ids:
            self.sharing.ids_arrived()

    def _commit_steady(self, work: Work, index: np.ndarray, ends: np.ndarray) -> None:
        rows, sharing, size = self.rows, self.sharing, self.plan.page_size
        rows.vectors.computed[index] = ends
        growing, steady_until = [work.rows[i] for i in work.growing], rows.steady_until
        last_start = self.plan.context_len - size
        for row in growing:
            steady_until[row] = steady_until[row] + size if steady_until[row] < last_start else 0
        for rule in self.tree.paged:
            lists, pages, width = rows.page_lists[rule.index], work.grown[rule.index], rule.width
            for j, row in enumerate(growing):
                lists[row] += pages[j * width : (j + 1) * width]
        if work.renewing:
            self._commit_states(work, [work.rows[i] for i in work.renewing])

        if sharing.can_checkpoint:
            for row in index[ends >= rows.vectors.next_checkpoint[index]].tolist():
                sharing.after_advance(rows.states[row], NEVER)
        if self.tree.local:
            sliding = (ends % self._page_size == self._slide_offset).nonzero()[0]
            holdings = [rows.states[row].holdings for row in index[sliding].tolist()]
            for local in self.tree.local:
                firsts = local.first_column((ends[sliding] - sharing.lag) // self._page_size)
                for each, first in zip(holdings, firsts.tolist(), strict=True):
                    local.slide(each.by_rule[local.index], each.locked, first)

    def _commit_states(self, work: Work, renewing: list[int]) -> None:
        """These steady rows have started a page, and written their state to a new slot."""
        rows, group = self.rows, 0
        seqs = [rows.states[row] for row in renewing]
        saves = [row not in rows.state_is_shared for row in renewing]
        for rule in self.tree.states:
            fresh = work.grown[rule.index]
            rule.move_on([seq.holdings.by_rule[rule.index] for seq in seqs], fresh, saves)
            for j in range(rule.width):
                rows.state_slots[group][renewing], group = fresh[j :: rule.width], group + 1
        rows.state_is_shared.difference_update(renewing)
        for seq in itertools.compress(seqs, saves):
            seq.checkpoint_len = rows.computed[seq.row] - 1

    def _commit_chunk(self, chunk: Chunk, path: list[int] | None) -> None:
        seq, sharing, base, size = chunk.seq, self.sharing, chunk.base, self.plan.page_size
        holdings, length, checkpoint_len = seq.holdings, base, 0
        if path:
            chunk.final_state, length = 1 + path[-1], base + len(path)
        if self.tree.states and (checkpoint_len := sharing.checkpoint_len(seq, base, length)):
            chunk.saved_state = 1 + [-1, *(path or ())][checkpoint_len - base]
        holdings.commit(chunk, chunk.fresh)
        seq.advance(base)
        if path:
            seq.accept(path, chunk.drafts.ids)
        if chunk.num_columns * size >= length + size:  # Rejected drafts may have filled a page.
            holdings.trim(holdings.anchor.end, seq.num_columns())
        sharing.after_commit(seq, chunk.start, checkpoint_len)
        if sharing.checkpoints_in_step:
            checkpoints.publish(self.tree, chunk)
        if self.tree.local:
            length -= sharing.lag
            holdings.slide((min(length, seq.moves.targets[0]) if seq.moves else length) // size)
