"""The traffic between sequences and the tree: reusing a prefix, and publishing one.

A sequence publishes after each step of its prefill. What it decodes waits for its release, which
keeps decode steps cheap, or for a request that wants it.
"""

from typing import Protocol

from kvjax.manager.lookahead import chunk_end, last_boundary
from kvjax.manager.offers import Offers, has_decoded
from kvjax.manager.open_steps import OpenSteps
from kvjax.manager.sequence import Rows, SequenceState
from kvjax.manager.stats import TierStats
from kvjax.prefix.holdings import Holdings
from kvjax.prefix.keys import PrefixKey
from kvjax.prefix.nodes import NEVER, Node
from kvjax.prefix.resuming import keep, last_resumable, stop_keeping, stop_keeping_earlier_states
from kvjax.prefix.tree import Tree


class LowerTiers(Protocol):
    """All that the manager tells or asks the host tier and storage."""

    def started(self, seq: SequenceState) -> None:
        """The sequence was admitted or resumed, and has what the device has of its prefix."""

    def leaving(self, seq: SequenceState) -> None:
        """The sequence wants no more of its prefix."""

    def weights_changed(self) -> None:
        """The tree is about to be emptied."""

    def reset(self) -> None:
        """The tree has been replaced by an empty one, and no sequence is running."""

    def stats(self) -> TierStats: ...

    def audit(self) -> None: ...


class Sharing:
    def __init__(
        self, tree: Tree, rows: Rows, steps: OpenSteps, reuse: bool, checkpoint_interval: int
    ) -> None:
        self.tree, self.rows, self.steps, self.reuse = tree, rows, steps, reuse
        self.page_size = size = tree.page_size
        self.lag = 1 + rows.plan.pair_keys if reuse else 0
        """A sequence keeps the window of the last page boundary that is this many tokens back,
        since the ids up to there are sure to be known, and so it can be published."""
        # Going on from a cached state takes a second slot.
        self.can_checkpoint = bool(tree.states) and all(
            rule.arena.free.capacity >= 2 * rule.width for rule in tree.states
        )
        self.checkpoints_in_step = self.can_checkpoint and rows.plan.checkpoints_in_step
        rope_len = rows.plan.fixed_rope_len or NEVER
        self.rope_len = rope_len if rope_len < rows.plan.context_len else NEVER
        """A sequence longer than this rotates its keys as no shorter one does."""
        self._is_causal = rows.plan.causal
        self._interval = -(-checkpoint_interval // size) * size
        self.tiers: LowerTiers | None = None
        self.forget_sequences()

    def forget_sequences(self) -> None:
        self.awaiting_ids: dict[SequenceState, None] = {}
        """Sequences with a checkpoint that is due for the tree, once its token ids have arrived."""
        self._offers = Offers(self.page_size)

    # Reuse.

    def attach(self, seq: SequenceState, is_new_use: bool = True) -> None:
        """Give a sequence the longest reusable prefix of all but its last token."""
        tree, identity, size = self.tree, seq.identity, self.page_size
        seq.publishes, seq.has_old_kv, seq.limited_by, seq.branch_at = self.reuse, False, None, 0
        if not self.reuse:
            root = tree.add_private(None, 0)
            seq.start_from(Holdings(tree, root, root), 0)
            seq.num_cached = seq.num_matched = 0
            return
        known, root = seq.known, tree.root(identity.namespace)
        seq.shareable = self.rope_len if known <= self.rope_len else 0
        key = seq.reusable_key()
        path = [root, *tree.walk(root, key)]
        while path[-1].locks and self._publish_decoded(path[-1], key, seq.ids()):
            path += tree.walk(path[-1], key)
        anchor = matched = path[-1]
        if is_new_use:
            tree.clock += 1
            seq.uses = tree.policy.observe(identity.namespace, key, matched.end, tree.clock)
            for node in path:
                node.last_used, node.uses = tree.clock, node.uses + 1
                if node.priority < identity.priority:
                    node.priority = identity.priority
        end, culprit = matched.end, None
        if tree.partial:
            end, culprit = last_resumable(tree, matched, end)
        while (
            identity.spans
            and (whole := last_boundary(identity.spans, end * size, size)) < end * size
        ):
            end, _ = last_resumable(tree, matched, whole // size)
        if end < matched.end:
            anchor = tree.node_ending_at(matched, end)
        if culprit is not None:
            seq.limited_by = tree.groups[culprit.groups.start].name
        seq.start_from(Holdings(tree, root, anchor), end * size)
        seq.num_cached, seq.num_matched = end * size, matched.end * size
        if tree.partial and matched.num_device_children:
            matched.is_branch, seq.branch_at = True, matched.end * size
            keep(tree, matched)
        elif tree.partial:
            stop_keeping(tree, anchor)
            if self.checkpoints_in_step:
                stop_keeping_earlier_states(tree, anchor)
        if anchor is not matched:
            tree.prune(matched)
        self.expect_prefill(seq)
        if is_new_use and self.tiers is not None and seq.shareable:
            self.tiers.started(seq)

    def match_again(self, seq: SequenceState) -> None:
        """Attach anew a sequence that has not run since it was attached."""
        old = seq.holdings
        self._offers.discard(seq)
        self.attach(seq, is_new_use=False)
        old.release()
        self.rows.forget_batches()

    def _publish_decoded(self, node: Node, key: PrefixKey, ids: bytes) -> bool:
        """Publish a sequence that has decoded what `key` has after `node`, if there is one."""
        for other in self._offers.candidates(node, ids) if node.end < key.end else ():
            is_wanted = not self.steps.is_busy(other) and has_decoded(other, key)
            if is_wanted:
                self.publish(other)
                other.update_steady()
            self._offers.discard(other)
            self._offers.add(other)  # More of its ids may be known by now.
            if is_wanted:
                return True
        return False

    def expect_prefill(self, seq: SequenceState) -> None:
        """Publish after every step until the known tokens are computed."""
        if seq.publishes:
            seq.prefill_end = known = self.rows.known[seq.row]
            if self.can_checkpoint:
                self.rows.next_checkpoint[seq.row] = (known // self._interval + 1) * self._interval

    def chunk_len(self, seq: SequenceState, budget: int) -> int:
        start, known, spans = seq.computed, seq.known, seq.identity.spans
        if not self._is_causal:
            # With causal=False, a step of several later tokens would let them see each other.
            return max(spans[0][1] - start, 1)
        end = min(start + budget, max(known, start + 1))
        must_stop = self.can_checkpoint and not self.checkpoints_in_step
        if must_stop and seq.publishes and end <= seq.prefill_end:
            # The last state that the same prompt could reuse, or, short of it, the last whole page.
            last = min(end, known - 1) // self.page_size * self.page_size
            stops = [stop for stop in (seq.branch_at, seq.expected_branch) if start < stop <= end]
            end = min(stops, default=last if start < last else end)
        return chunk_end(spans, start, end) - start

    # Publishing.

    def checkpoint_len(self, seq: SequenceState, first: int, last: int) -> int:
        """Which of the lengths `first .. last`, whose states a step has produced, to save; or 0."""
        if not (self.can_checkpoint and seq.publishes):
            return 0
        length = last - last % self.page_size
        is_wanted = last >= self.rows.next_checkpoint[seq.row] or last <= seq.prefill_end
        is_wanted |= self.rows.saves_every_page
        return length if is_wanted and first <= length <= seq.shareable else 0

    def after_commit(self, seq: SequenceState, start: int, checkpoint_len: int) -> None:
        """A step has taken the sequence on from `start`, and may have saved its states."""
        is_prefill, waiting = start < seq.prefill_end, self.awaiting_ids
        if checkpoint_len:
            seq.checkpoint_len, computed, due = (
                checkpoint_len,
                seq.computed,
                self.rows.next_checkpoint,
            )
            if is_prefill or computed >= due[seq.row]:
                waiting[seq] = None
            if computed >= due[seq.row]:
                due[seq.row] = (computed // self._interval + 1) * self._interval
        if is_prefill or seq in waiting:
            self.publish(seq)
        if seq.publishes:
            self._offers.add(seq)
        if waiting and not 0 < seq.checkpoint_len <= seq.shareable:
            waiting.pop(seq, None)
        seq.update_steady()

    def after_advance(self, seq: SequenceState, start: int) -> None:
        """Like `after_commit`, where the only state that could be saved is the current one."""
        if checkpoint_len := self.checkpoint_len(seq, seq.computed, seq.computed):
            seq.holdings.save_states()
        elif seq.computed > seq.shareable:
            self.rows.next_checkpoint[seq.row] = NEVER
        self.after_commit(seq, start, checkpoint_len)

    def ids_arrived(self) -> None:
        """Publish the checkpoints that have had to wait for token ids."""
        for seq in [seq for seq in self.awaiting_ids if not self.steps.is_busy(seq)]:
            self.after_commit(seq, NEVER, 0)

    def publish(self, seq: SequenceState) -> None:
        """Put the sequence's finished pages, and any saved states, into the tree."""
        holdings = seq.holdings
        if not seq.publishes or holdings.locked is not holdings.anchor:
            return
        length, path, old_end = seq.num_final(), [], holdings.anchor.end
        if length > seq.shareable:
            length = seq.shareable
        if (end := length // self.page_size) > holdings.anchor.end:
            self._offers.discard(seq)
            path = holdings.publish(
                seq.key(holdings.anchor.end, end), seq.uses, seq.identity.priority
            )
        if old_end < (column := seq.expected_branch // self.page_size) <= end:
            path.append(self.tree.node_ending_at(holdings.anchor, column))
            path[-1].is_branch = True
        if 0 < seq.checkpoint_len <= length:
            path.append(holdings.publish_saved_states(seq.checkpoint_len // self.page_size))
            seq.checkpoint_len = 0
        for node in path:
            if node.is_branch:
                keep(self.tree, node)

    # Letting go.

    def stop_waiting(self, seq: SequenceState) -> None:
        """Give up the sequence's saved states, and the offer of its unpublished pages."""
        self._offers.discard(seq)
        self.awaiting_ids.pop(seq, None)
        if seq.checkpoint_len:
            seq.holdings.drop_saved_states()
            seq.checkpoint_len = 0

    def stop_receiving(self, seq: SequenceState) -> None:
        """Give up what is on its way to the sequence, from a lower tier or another process."""
        if self.tiers is not None:
            self.tiers.leaving(seq)
        if seq.incoming is not None:
            for rule, pages in zip(self.tree.rules, seq.incoming.pages, strict=True):
                rule.give(pages)
            seq.incoming = None

    def leave(self, seq: SequenceState, is_state_current: bool = True) -> None:
        """Publish what a later request could resume from, then give up all the sequence's pages."""
        tree, holdings = self.tree, seq.holdings
        if self.tiers is not None or seq.incoming is not None:
            self.stop_receiving(seq)
        if seq.publishes:
            tree.clock += 1
            self.publish(seq)
            if self.can_checkpoint and is_state_current and not seq.computed % self.page_size:
                holdings.save_states()
                seq.checkpoint_len = seq.computed
                self.publish(seq)
            if tree.partial:
                end, _ = last_resumable(tree, holdings.anchor, holdings.anchor.end)
                keep(tree, tree.node_ending_at(holdings.anchor, end))
        self.stop_waiting(seq)
        holdings.release()

    def invalidate(self) -> None:
        """Empty the tree. Only sequences that have no KV yet may publish into it again."""
        if self.tiers is not None:
            self.tiers.weights_changed()
        self.tree.forget()
        for seq in self.rows.running():
            self.stop_waiting(seq)
            seq.publishes, seq.has_old_kv, seq.prefill_end = False, True, 0
            self.rows.next_checkpoint[seq.row] = NEVER
            if not seq.computed and not self.steps.is_busy(seq):
                self.match_again(seq)
