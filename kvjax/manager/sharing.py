"""The traffic between sequences and the tree: reusing a prefix, and publishing one.

An attached sequence holds exactly the tree's pages up to its anchor, in every full-attention
group. So a cached page that nobody holds always lies under an idle leaf, and can be evicted.
"""

from typing import TYPE_CHECKING

import numpy as np

from kvjax.manager.lookahead import chunk_end, last_boundary
from kvjax.manager.open_steps import OpenSteps
from kvjax.manager.sequences import (
    ENCODER_HELD,
    NEVER,
    Checkpoint,
    Members,
    Sequence,
    SequenceTable,
)
from kvjax.planning.buckets import MIN_SHARED_SEQS
from kvjax.planning.plans import Plan
from kvjax.prefix.nodes import Node, PrefixKey
from kvjax.prefix.radix import RadixTree
from kvjax.prefix.reuse import keep, keep_encoder, reusable_end, supersede

if TYPE_CHECKING:
    from kvjax.manager.handover import Incoming
    from kvjax.manager.tiering import Tiering

MIN_SHARED_TOKENS = 1024
"""A shorter common prefix is not worth a pass of its own in attention."""


class Sharing:
    def __init__(
        self,
        plan: Plan,
        table: SequenceTable,
        tree: RadixTree,
        steps: OpenSteps,
        reuse: bool,
        interval: int,
    ) -> None:
        self.table, self.tree, self.steps, self.reuse = table, tree, steps, reuse
        self.page_size, self.pair_keys = plan.page_size, plan.pair_keys
        rope_len = plan.fixed_rope_len or NEVER
        self.rope_len = rope_len if rope_len < plan.context_len else NEVER
        """A sequence longer than this rotates its keys as no shorter one does."""
        self.is_causal = plan.causal
        self.interval = -(-interval // plan.page_size) * plan.page_size
        # Going on from a published state takes a second slot.
        self.can_checkpoint = bool(table.stateful) and all(
            table.ledgers[t].capacity >= 2 * table.ledgers.count(table.ledgers[t])
            for t in table.stateful
        )
        self._shared: tuple[Members | None, int] = (None, 0)
        self.tiers: Tiering | None = None
        self.incoming: dict[Sequence, Incoming] = {}
        """Pages that are set aside for KV from another process."""

    def key(self, seq: Sequence, start: int, end: int) -> PrefixKey:
        tokens, marks = self.table.tokens[seq._row], seq._identity.marks
        return PrefixKey.of(tokens, start, end, self.page_size, marks, self.pair_keys)

    def publishable(self, row: int) -> int:
        """How many of a row's tokens have both their KV in place and all of their key known."""
        table = self.table
        computed, keyed = table.computed.item(row), table.known.item(row) - self.pair_keys
        length = computed if computed < keyed else keyed
        if self.rope_len != NEVER and (seq := table.seqs[row]) is not None:
            length = min(length, seq._shareable)
        return min(length, int(table.moves[row].targets[0])) if row in table.moves else length

    # Reuse.

    def attach(self, seq: Sequence, is_new_use: bool = True) -> None:
        """Give a sequence without pages the longest reusable prefix of all but its last token."""
        tree, row = self.tree, seq._row
        seq._num_cached = seq._num_matched = seq._branch_at = 0
        seq._limited_by, seq._has_old_kv = None, False
        if not self.reuse:
            self.table.publish_at[row] = NEVER
            return
        num_tokens, identity = self.table.known.item(row), seq._identity
        seq._shareable = NEVER if num_tokens <= self.rope_len else 0
        key = self.key(seq, 0, (num_tokens - 1) // self.page_size if seq._shareable else 0)
        root = tree.root(identity.namespace)
        path = [root, *tree.walk(root, key)]
        while path[-1].pins and path[-1].end < key.end and self._catch_up(path[-1], key):
            path += tree.walk(path[-1], key)
        matched = path[-1]
        if is_new_use:
            tree.clock += 1
            seq._uses = tree.policy.observe(identity.namespace, key, matched.end, tree.clock)
            for node in path:
                node.last_used, node.uses = tree.clock, node.uses + 1
                if node.priority < identity.priority:
                    node.priority = identity.priority
        anchor = self._choose_anchor(seq, matched) if tree.lanes or identity.spans else matched
        tree.pin(anchor)
        if anchor is not matched:
            tree.settle(matched)
        seq._anchor = anchor
        self._hold_prefix(row, anchor, root)
        seq._num_cached = anchor.end * self.page_size
        seq._num_matched = matched.end * self.page_size
        self.expect_prefill(seq)
        if is_new_use and self.tiers is not None and seq._shareable:
            self.tiers.attached(seq)

    def _catch_up(self, node: Node, key: PrefixKey) -> bool:
        """Publish a sequence that has decoded what `key` has after `node`, if there is one.

        Decoded pages otherwise wait for their sequence's release, which keeps decode steps cheap.
        """
        edge, end = key.edge(node.end), node.end + 1
        for seq in self.table.running():
            if (
                seq._anchor is node
                and self.publishable(seq._row) >= end * self.page_size
                and self.key(seq, node.end, end).edge(node.end) == edge
                and self.steps.find(seq) is None
            ):
                self.publish(seq)
                return True
        return False

    def _choose_anchor(self, seq: Sequence, matched: Node) -> Node:
        """Fall back to where windows and states allow, and note what the match says of them."""
        tree = self.tree
        end, culprit = reusable_end(tree, matched)
        anchor, size = tree.node_ending_at(matched, end), self.page_size
        while (whole := last_boundary(seq._identity.spans, end * size, size) // size) < end:
            end, _ = reusable_end(tree, tree.node_ending_at(anchor, whole))
            anchor = tree.node_ending_at(anchor, end)
        if culprit is not None:
            seq._limited_by = tree.tracks[culprit].name
        if matched.children:
            matched.is_junction = True
            seq._branch_at = matched.end * self.page_size
            keep(tree, matched)
        else:
            supersede(tree, anchor)
        return anchor

    def _hold_prefix(self, row: int, anchor: Node, root: Node) -> None:
        table, tree, end = self.table, self.tree, anchor.end
        if table.encoders and all(len(root.pages[t]) for t in table.encoders):
            for t in table.encoders:
                table.ledgers[t].hold(root.pages[t])
                table.pages[t][row, : len(root.pages[t])] = root.pages[t]
            table.encoder_status[row] = ENCODER_HELD
            keep_encoder(tree, root)
        if not end:
            return
        for t in table.paged:
            table.first[t][row] = first = 0 if t in tree.full else tree.tracks[t].first_column(end)
            table.pages[t][row, first:end] = pages = tree.gather(anchor, t, first)
            table.ledgers[t].hold(pages)
        for t in table.stateful:
            table.state[t][row] = anchor.pages[t][0]
            table.ledgers[t].hold(anchor.pages[t])
        table.computed[row], table.reserved[row] = end * self.page_size, end

    def expect_prefill(self, seq: Sequence) -> None:
        """Publish after every step until the known tokens are computed."""
        if seq._anchor is not None:
            seq._prefill_end = num_tokens = self.table.known.item(seq._row)
            seq._next_checkpoint = self._next_checkpoint(num_tokens)
            self.table.publish_at[seq._row] = 0

    def _next_checkpoint(self, length: int) -> int:
        return (length // self.interval + 1) * self.interval if self.can_checkpoint else NEVER

    def note_lengths(self, members: Members, starts: np.ndarray, ends: np.ndarray) -> None:
        """Stop sharing what a step computes for sequences that have outgrown `rope_len`."""
        is_long = np.maximum(ends, self.table.known[members.rows]) > self.rope_len
        for i in np.flatnonzero(is_long).tolist():
            members.seqs[i]._shareable = min(members.seqs[i]._shareable, starts.item(i))

    def chunk_len(self, seq: Sequence, budget: int) -> int:
        start, spans = seq.num_computed, seq._identity.spans
        if not self.is_causal:
            # With causal=False, a step of several later tokens would let them see each other.
            return max(spans[0][1] - start, 1)
        return chunk_end(spans, start, start + self._state_chunk_len(seq, budget)) - start

    def _state_chunk_len(self, seq: Sequence, budget: int) -> int:
        start, known = seq.num_computed, seq.num_tokens
        end = min(start + budget, max(known, start + 1))
        if seq._anchor is None or not self.can_checkpoint or end > seq._prefill_end:
            return end - start
        # The last state that the same prompt could reuse, or, short of it, the last whole page.
        last = min(end, known - 1) // self.page_size * self.page_size
        return next((stop for stop in (seq._branch_at, last) if start < stop <= end), end) - start

    def shared_len(self, members: Members) -> int:
        """How many leading tokens all these sequences have in the same full-attention pages."""
        if self._shared[0] is not members:
            enough = len(members.seqs) >= MIN_SHARED_SEQS
            self._shared = members, self._common_prefix(members.seqs) if enough else 0
        return self._shared[1]

    def _common_prefix(self, seqs: list[Sequence]) -> int:
        common = seqs[0]._anchor
        for seq in seqs:
            node = seq._anchor
            while node is not common and node is not None and common is not None:
                if node.end >= common.end:
                    node = node.parent
                else:
                    common = common.parent
            if node is None or common is None or common.end * self.page_size < MIN_SHARED_TOKENS:
                return 0
        assert common is not None
        return common.end * self.page_size

    # Publishing.

    def after_commit(self, seq: Sequence, states: list[Checkpoint]) -> None:
        """Publish a sequence that is due. `states` are those that its step produced, in order."""
        computed = self.table.computed.item(seq._row)
        self.publish(seq)
        is_due = computed >= seq._next_checkpoint
        is_wanted = is_due or (self.can_checkpoint and computed <= seq._prefill_end)
        if is_wanted and self._checkpoint(seq, states) and is_due:
            seq._next_checkpoint = self._next_checkpoint(computed)
        is_waiting = computed < seq._prefill_end or seq._checkpoint is not None
        self.table.publish_at[seq._row] = 0 if is_waiting else seq._next_checkpoint

    def _checkpoint(self, seq: Sequence, states: list[Checkpoint]) -> bool:
        aligned = [state for state in states if state.length % self.page_size == 0]
        if aligned:
            self.drop_checkpoint(seq)
            seq._checkpoint = aligned[-1]
            for t, slot in aligned[-1].slots.items():
                self.table.ledgers[t].hold(np.array([slot]))
            self.publish(seq)
        return bool(aligned)

    def drop_checkpoint(self, seq: Sequence) -> None:
        if seq._checkpoint is not None:
            for t, slot in seq._checkpoint.slots.items():
                self.table.ledgers[t].drop(np.array([slot]))
            seq._checkpoint = None

    def publish(self, seq: Sequence) -> None:
        """Put the sequence's finished pages, and any waiting checkpoint, into the tree."""
        tree, anchor, row = self.tree, seq._anchor, seq._row
        if anchor is None:
            return
        length = self.publishable(row)
        path: list[Node] = []
        if (end := length // self.page_size) > anchor.end:
            key = self.key(seq, anchor.end, end)
            path = tree.insert(anchor, key, seq._uses, seq._identity.priority)
            for node in path:
                for t in self.table.paged:
                    self._exchange(row, t, node)
            self.move_anchor(seq, path[-1])
            anchor = path[-1]
        if seq._checkpoint is not None and seq._checkpoint.length <= length:
            node = tree.node_ending_at(anchor, seq._checkpoint.length // self.page_size)
            for t, slot in seq._checkpoint.slots.items():
                if not len(node.pages[t]):
                    tree.add_pages(node, t, np.array([slot]))
            self.drop_checkpoint(seq)
            path.append(node)
        for node in path:
            if node.is_junction:
                keep(tree, node)

    def publish_encoder(self, seq: Sequence) -> None:
        if seq._anchor is not None:
            *_, root = seq._anchor.ancestry()
            for t in self.table.encoders:
                if not len(root.pages[t]):
                    self.tree.add_pages(root, t, self.table.held(t, seq._row).copy())
            keep_encoder(self.tree, root)

    def _exchange(self, row: int, t: int, node: Node) -> None:
        """Give the node the row's pages that it lacks; swap the row's duplicates for its own."""
        table = self.table
        first, theirs = table.first[t].item(row), node.pages[t]
        mine = table.pages[t][row, first if first > node.start else node.start : node.end]
        if both := len(theirs) and min(len(mine), len(theirs)):
            differs = np.flatnonzero(mine[-both:] != theirs[-both:]) - both
            if len(differs):
                table.ledgers[t].hold(theirs[differs])
                table.ledgers[t].drop(mine[differs])
                mine[differs] = theirs[differs]
                table.synced[row] = min(table.synced[row], node.end + differs[0])
        if len(mine) > both:
            self.tree.add_pages(node, t, (mine[:-both] if both else mine).copy())

    # Letting go.

    def move_anchor(self, seq: Sequence, node: Node | None) -> None:
        old, seq._anchor = seq._anchor, node
        if node is not None:
            self.tree.pin(node)
        if old is not None:
            self.tree.unpin(old)
        if node is None or old is None or node.end < old.end:
            self._shared = (None, 0)

    def leave(self, seq: Sequence, state_is_settled: bool = True) -> None:
        """Publish what a later request could resume from, then drop all the sequence's pages."""
        table, row = self.table, seq._row
        self.stop_receiving(seq)
        if seq._anchor is not None:
            self.tree.clock += 1
            self.publish(seq)
            if self.can_checkpoint and state_is_settled and table.computed[row]:
                slots = {t: int(table.state[t][row]) for t in table.stateful}
                self._checkpoint(seq, [Checkpoint(int(table.computed[row]), slots)])
            if self.tree.lanes:
                self._keep_final(row, seq._anchor)
        self.detach(seq)
        table.drop_pages(row)

    def stop_receiving(self, seq: Sequence) -> None:
        """Give up what is on its way to the sequence, from a lower tier or another process."""
        if self.tiers is not None:
            self.tiers.leaving(seq)
        if self.incoming and seq in self.incoming:
            for ledger, pages in zip(self.table.ledgers, self.incoming.pop(seq).pages, strict=True):
                ledger.drop(pages)

    def _keep_final(self, row: int, anchor: Node) -> None:
        # Eviction may have made the tree forget pages of the window while the row held them.
        for t in self.table.sliding:
            for node in anchor.ancestry():
                if node.end <= self.table.first[t][row]:
                    break
                self._exchange(row, t, node)
        end, _ = reusable_end(self.tree, anchor)
        keep(self.tree, self.tree.node_ending_at(anchor, end))

    def detach(self, seq: Sequence) -> None:
        """Stop sharing: the sequence keeps its pages, but publishes no more."""
        self.drop_checkpoint(seq)
        self.move_anchor(seq, None)
        self.table.publish_at[seq._row] = NEVER

    def rematch(self, seq: Sequence) -> None:
        """Match again a sequence that has not run since it was attached, as the tree has grown."""
        old = seq._anchor
        assert old is not None
        self.table.drop_pages(seq._row)
        self.attach(seq, is_new_use=False)
        self.tree.unpin(old)

    def invalidate(self) -> None:
        """Empty the tree. Only sequences that have no KV yet may publish into it again."""
        unstarted = [
            seq
            for seq in self.table.running()
            if not seq.num_computed and self.steps.find(seq) is None
        ]
        for seq in self.table.running():
            seq._has_old_kv = True
        self.forget_device()
        if self.tiers is not None:
            self.tiers.weights_changed()
        for seq in unstarted:
            self.table.drop_pages(seq._row)
            self.attach(seq, is_new_use=False)

    def forget_device(self) -> None:
        for seq in self.table.running():
            self.detach(seq)
        if self.tiers is not None:
            self.tiers.forget()
        self.tree.clear()
