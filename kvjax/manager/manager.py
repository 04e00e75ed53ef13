"""The host half's one entry point."""

import contextlib
import logging
from collections.abc import Iterable

import numpy as np
import xxhash

from kvjax.allocators.ledger import PageLedger
from kvjax.errors import InvalidArgumentError, SequenceError
from kvjax.manager import branching
from kvjax.manager.admission import Admission
from kvjax.manager.audit import audit
from kvjax.manager.guard import Guard, exclusive
from kvjax.manager.open_steps import OpenSteps
from kvjax.manager.order import StepLog
from kvjax.manager.packing import BucketIndex, pack
from kvjax.manager.reservation import Reservation
from kvjax.manager.sequences import NEVER, ONE, Sequence, SequenceTable, as_list, check_distinct
from kvjax.manager.settlement import settle
from kvjax.manager.sharing import Sharing
from kvjax.manager.shortcuts import Shortcuts
from kvjax.manager.stats import Counters, Stats, snapshot
from kvjax.manager.steps import Step
from kvjax.manager.work import PerSequence, check_accepted, check_work
from kvjax.planning.limits import check_int
from kvjax.planning.plans import Plan
from kvjax.prefix.identity import Content, EncoderInput, Label, encode_label
from kvjax.prefix.nodes import Track
from kvjax.prefix.policies import DEFAULT_POLICY, make_policy
from kvjax.prefix.printing import format_tree
from kvjax.prefix.radix import RadixTree
from kvjax.prefix.tokens import Ints, as_int32

logger = logging.getLogger("kvjax.manager")

_NOTHING_TO_REPLACE = contextlib.nullcontext()


class CacheManager:
    """Decides which pages hold what. It never touches the device, and never imports JAX.

    Every method completes or changes nothing, and the same calls always give the same decisions.
    Run steps on the device in the order in which they were prepared. Use a manager from one thread
    at a time; a second thread gets `ConcurrentUseError`.

    Args:
        plan: The plan that the `KVCache` was created from.
        policy: The order in which cached prefixes are evicted.
        reuse: Whether prefixes are cached at all. By default, as planned.
        weight_version: Names the weights, for storage that outlives this process.
        checkpoint_interval: Decoded tokens between the points at which a sequence's recurrent
            state is cached. It is rounded up to whole pages.
    """

    def __init__(
        self,
        plan: Plan,
        policy: str = DEFAULT_POLICY,
        *,
        reuse: bool | None = None,
        weight_version: Label = None,
        checkpoint_interval: int = 256,
    ) -> None:
        if not isinstance(plan, Plan):
            raise InvalidArgumentError(f"Expected a Plan from kvjax.plan, not {type(plan)}.")
        interval = check_int("checkpoint_interval", checkpoint_interval, 1)
        encode_label(weight_version, "weight_version")
        if reuse and not plan.causal:
            raise InvalidArgumentError(
                "This model's prompts attend to later tokens, so no prefix of one can be reused. "
                "Leave out reuse=True."
            )
        reuse = plan.reuse and plan.causal if reuse is None else bool(reuse)
        ledgers = [PageLedger(arena.name, arena.num_pages) for arena in plan.arenas]
        tracks = tuple(
            Track(group.name, group.retention, ledgers[group.arena], plan.page_size)
            for group in plan.groups
        )
        self._plan, self._weight_version = plan, weight_version
        self._is_version_repeated = False
        num_rows = plan.max_running_requests + plan.num_prealloc_rows
        key_bytes = plan.page_size * (8 if plan.pair_keys else 4)
        self._tree = RadixTree(
            tracks, make_policy(policy, plan.page_size, plan.max_total_tokens), key_bytes
        )
        self._table = SequenceTable(tracks, num_rows, plan.page_size)
        self._open = OpenSteps(self._table)
        self._sharing = Sharing(plan, self._table, self._tree, self._open, reuse, interval)
        self._admission = Admission(plan)
        self._buckets = BucketIndex(plan)
        self._counters = Counters()
        is_dense = [track.retention.kind for track in tracks] == ["full"]
        is_dense &= (
            plan.causal and not plan.bidirectional_images and self._sharing.rope_len == NEVER
        )
        self._shortcuts = Shortcuts(self._sharing, self._buckets) if is_dense else None
        self._guard = Guard()

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def reuse(self) -> bool:
        return self._sharing.reuse

    @property
    def weight_version(self) -> Label:
        return self._weight_version

    @property
    def step_log(self) -> StepLog:
        """The steps that the cache must have run. `KVCache.check` and the tiers read it."""
        return self._table.log

    # Sequences.

    @exclusive
    def admit(
        self,
        prompt_ids: Ints,
        salt: Label = None,
        adapter: Label = None,
        *,
        content: Iterable[Content] = (),
        encoder: EncoderInput | None = None,
        priority: int = 0,
    ) -> Sequence:
        """Start a sequence, and pin the longest reusable prefix of all but its last token.

        Args:
            salt: Requests with different salts share nothing; give each tenant one.
            adapter: Identifies adapter *weights*, such as their `content_digest`. Two sets of
                weights must never have the same value, so a display name will not do.
            content: The images or audio behind placeholder tokens.
            encoder: The encoder output, for an encoder-decoder model.
            priority: Under the `priority` policy, lower values are evicted first.

        Raises:
            TooManySequencesError: `max_running_requests` sequences are running.
        """
        tokens = as_int32(prompt_ids, "Token ids")
        identity = self._admission.identity(len(tokens), salt, adapter, content, encoder, priority)
        self._admission.check_length(len(tokens), identity.encoder_len)
        self._table.check_rows(1)
        seq = Sequence(self._table, tokens, identity)
        self._table.seat(seq, tokens)
        self._sharing.attach(seq)
        self._counters.num_requests += 1
        self._counters.prompt_tokens += len(tokens)
        self._counters.count_hit(seq)
        return seq

    def check_prompt(self, prompt_ids: Ints) -> None:
        """Raise what `admit` would for ids that are malformed or can never fit. Takes nothing."""
        self._admission.check_length(len(as_int32(prompt_ids, "Token ids")), 0)

    @exclusive
    def append(self, seqs: Iterable[Sequence], token_ids: Ints) -> None:
        """Add one id to each sequence. It may arrive after the step that used it was committed."""
        table, seqs = self._table, as_list(seqs)
        ids = as_int32(token_ids, "Token ids")
        if len(ids) != len(seqs):
            raise InvalidArgumentError(f"Got {len(ids)} token ids for {len(seqs)} sequences.")
        try:
            rows = table.members(seqs).rows
        except SequenceError:
            # A sequence may have been retracted while its token was on the way.
            for seq in seqs:
                self._check_room(seq, 1)
            check_distinct(seqs)
            for i, seq in enumerate(seqs):
                self.extend(seq, ids[i : i + 1])
            return
        if seqs:
            known = table.known[rows]
            longest = known.item(known.argmax())
            if longest > self._plan.context_len or (self._open.steps and self._open.have_drafts()):
                for seq in seqs:
                    self._check_room(seq, 1)
            table.grow(longest + 1)
            table.flat_tokens[table.token_cells(rows, known)] = ids
            table.known[rows] = known + ONE

    @exclusive
    def extend(self, seq: Sequence, token_ids: Ints, *, content: Iterable[Content] = ()) -> None:
        """Add several ids to one sequence. `content` counts from the sequence's start."""
        table, ids = self._table, as_int32(token_ids, "Token ids")
        start = self._check_room(seq, len(ids))
        end = start + len(ids)
        identity = self._admission.with_content(seq._identity, content, start, end)
        is_unstarted = (
            seq._row >= 0 and seq.num_computed == seq.num_cached and not self._open.find(seq)
        )
        if not self._plan.causal and is_unstarted and not seq.num_computed:
            identity = (
                self._admission.with_prompt(identity, end)
                if identity.spans == ((0, start),)
                else identity
            )
        seq._identity = identity
        if seq._row < 0:
            seq._tokens = np.concatenate([seq._tokens, ids])
            return
        table.grow(end)
        table.tokens[seq._row, start:end] = ids
        table.known[seq._row] = end
        if end - seq.num_computed > 1:
            if end > self._sharing.rope_len and is_unstarted and seq._anchor is not None:
                self._sharing.rematch(seq)  # Its hit was rotated for a shorter sequence.
            self._sharing.expect_prefill(seq)

    def _check_room(self, seq: Sequence, count: int) -> int:
        self._table.check_own(seq)
        if seq._released:
            self._table.check_running(seq)
        self._open.check_no_draft_ids(seq)
        # The last token sampled needs no KV, so it may lie one past the context.
        if (num_tokens := seq.num_tokens) + count > self._plan.context_len + 1:
            raise InvalidArgumentError(
                f"{seq} has no room for {count} more within context_len={self._plan.context_len}."
            )
        return num_tokens

    @exclusive
    def release(self, seq: Sequence) -> None:
        """End a sequence. Its committed pages stay cached. Releasing it again does nothing."""
        self._table.check_own(seq)
        if seq._row >= 0:
            self._vacate(seq)
        seq._released = True

    @exclusive
    def retract(self, seq: Sequence) -> None:
        """Give up a sequence's pages and row to make room, but keep its tokens for `resume`."""
        self._table.check_running(seq)
        self._vacate(seq)
        self._counters.num_retractions += 1
        logger.debug("Retracted %s", seq)

    @exclusive
    def resume(self, seq: Sequence) -> None:
        """Admit a retracted sequence again. `seq.num_computed` says how much was still cached."""
        self._table.check_own(seq)
        if seq.status != "retracted":
            raise SequenceError(f"Only a retracted sequence can be resumed, not {seq}.")
        self._admission.check_length(seq.num_tokens, seq._identity.encoder_len)
        self._table.check_rows(1)
        self._table.seat(seq, seq._tokens)
        self._sharing.attach(seq)

    def _vacate(self, seq: Sequence) -> None:
        # An uncommitted step may or may not have overwritten the recurrent state.
        was_in_step = bool(self._open.steps) and self._open.withdraw(seq)
        self._sharing.leave(seq, state_is_settled=not was_in_step)
        self._table.unseat(seq)

    @exclusive
    def fork(self, seq: Sequence, n: int = 1) -> list[Sequence]:
        """Return `n` new sequences that continue from where `seq` is. `seq` goes on as well.

        They share all its pages. Each gets its own last page and state in its next step.
        """
        self._open.check_idle(seq, "forked")
        count = check_int("n", n)
        if seq.num_computed > seq.num_tokens:
            raise SequenceError(f"Append the outstanding token ids of {seq} before forking it.")
        self._table.check_rows(count)
        self._sharing.publish(seq)
        return [branching.fork(self._sharing, seq) for _ in range(count)]

    @exclusive
    def truncate(self, seq: Sequence, num_tokens: int) -> None:
        """Keep only the first `num_tokens` ids.

        Where the window or state for that length is gone, the sequence falls back to the longest
        cached prefix. Either way, `seq.num_computed` says where its next step starts.
        """
        self._open.check_idle(seq, "truncated")
        length = check_int("num_tokens", num_tokens, 1)
        if length > seq.num_tokens:
            raise InvalidArgumentError(f"{seq} cannot be truncated to {length} tokens.")
        branching.truncate(self._plan, self._sharing, seq, length)

    # Steps.

    @exclusive
    def chunk_len(self, seq: Sequence, budget: int) -> int:
        """How many tokens `seq` should run next: at least 1, and at most `budget`.

        That is all it has left, except that with recurrent layers a chunk stops on a page boundary
        or where the prompt left a known prefix, since only a step's last state can be kept.

        Tokens that attend to each other both ways, such as an image's, are never split: a chunk
        stops before them, or if it starts with them takes them all, even beyond `budget`.
        """
        self._table.check_running(seq)
        return self._sharing.chunk_len(seq, check_int("budget", budget, 1))

    @exclusive
    def page_table(self, seq: Sequence, group: int) -> np.ndarray:
        """The pages that `seq` holds in a full-attention or encoder group, until its next step."""
        index = check_int("group", group, 0, len(self._plan.groups) - 1)
        if self._plan.groups[index].retention.kind not in ("full", "encoder"):
            raise InvalidArgumentError(f"Group {index} keeps a window or a state, not all tokens.")
        return self._table.held(index, self._table.check_running(seq)).astype(np.int32)

    @exclusive
    def prepare(
        self,
        seqs: Iterable[Sequence],
        num_tokens: Ints | int,
        *,
        drafts: PerSequence | None = None,
        draft_parents: PerSequence | None = None,
    ) -> Step:
        """Reserve pages for each sequence's next `num_tokens`, evicting only what is short.

        An uncommitted step that has any of these sequences counts as dropped, and is cancelled.

        Args:
            drafts: For each sequence, the speculative ids that follow its tokens, or just how many
                if the ids are on the device.
            draft_parents: Makes the drafts trees: for each draft, its parent's index or -1.

        Raises:
            OutOfPagesError: Some group is short of `error.shortfall` pages.
            SequenceError: A token's id is neither appended nor among the previous step's samples.
        """
        table, seqs = self._table, as_list(seqs)
        if self._shortcuts and drafts is draft_parents is None and not self._open.steps:
            step = self._shortcuts.prepare(seqs, num_tokens)
            if step is not None:
                return self._open.add(step)
        members = table.members(seqs)
        work = check_work(self._plan, table, members, num_tokens, drafts, draft_parents)
        with self._open.replacing(members) if self._open.steps else _NOTHING_TO_REPLACE:
            was_in_previous = self._open.check_ids(work)
            reservation = Reservation.take(self._plan, table, self._tree, work)
        if self._sharing.rope_len != NEVER:
            self._sharing.note_lengths(members, work.starts, work.ends)
        may_share = self._buckets.has_shared_decode and work.num_tokens == len(members.seqs)
        shared_len = self._sharing.shared_len(members) if may_share else 0
        inputs, needs = pack(reservation, self._buckets, shared_len, was_in_previous)
        return self._open.add(Step(self._buckets, table, inputs, needs, reservation))

    @exclusive
    def commit(self, step: Step, accepted: PerSequence | None = None) -> None:
        """Record that the step has been dispatched: its KV now exists and may be shared.

        Args:
            accepted: After drafts, for each sequence the number accepted, or the accepted path as
                draft indices. Their ids are appended if `prepare` was given them.
        """
        self._open.check_prepared(step)
        log, number = self._table.log, step.number
        if accepted is None and not isinstance(step._booking, Reservation):
            step._booking.settle(number)
        else:
            work = step._reservation.work
            settle(self._sharing, step._reservation, check_accepted(work, accepted), number)
        log.commit(number)
        if number in (0, log.newest_commit):
            num_drafts = 0 if accepted is None else self._plan.num_draft_tokens
            self._table.overlap.commit(number, num_drafts)
        self._open.close(step, "committed")
        self._counters.num_steps += 1

    @exclusive
    def cancel(self, step: Step) -> None:
        """Give back the pages of a step that will not run. Cancelling it again does nothing."""
        self._open.cancel(step)

    # The whole cache.

    @exclusive
    def invalidate(self, weight_version: Label = None) -> None:
        """Forget every cached prefix, because the weights have changed. Nothing is reallocated.

        Running sequences go on with the KV that they have, but publish none of it; retract and
        resume one to recompute it.
        """
        encode_label(weight_version, "weight_version")
        self._is_version_repeated = weight_version == self._weight_version
        self._weight_version = weight_version
        self._sharing.invalidate()
        logger.info("Invalidated the prefix cache")

    @exclusive
    def reset(self) -> None:
        """Forget all that was on the device, after `KVCache.release`. Sequences are retracted."""
        self._open.cancel_all()
        self._table.log.restart()
        self._sharing.forget_device()
        for seq in list(self._table.running()):
            self.retract(seq)

    @exclusive
    def audit(self) -> None:
        """Raise `AuditError`, naming the owner, if a page is lost or doubly owned."""
        audit(self._table, self._tree, self._open.steps, self._sharing)

    def free_pages(self, arena: int) -> np.ndarray:
        """The pages of one of `plan.arenas` that nothing holds or caches."""
        group = [each.arena for each in self._plan.groups].index(arena)
        return self._table.ledgers[group].free.peek().copy()

    def stats(self) -> Stats:
        """Take a snapshot. Unlike the other methods, this one may be called from any thread."""
        with self._guard.state:
            return snapshot(self._table, self._tree, self._counters, self._sharing.tiers)

    @exclusive
    def fingerprint(self) -> int:
        """A 63-bit hash of the manager's state, equal on hosts that have decided alike."""
        table, tree = self._table, self._tree
        digest = xxhash.xxh3_64(table.scalars.tobytes())
        for ledger in dict.fromkeys(table.ledgers):
            digest.update(ledger.free.peek().tobytes())
        for seq in table.running():
            digest.update(seq._identity.namespace + table.token_ids(seq._row).tobytes())
        digest.update(repr((tree.clock, tree.num_created, tree.num_cached)).encode())
        return digest.intdigest() >> 1

    @exclusive
    def format_tree(self, max_nodes: int = 200) -> str:
        """Draw the prefix tree. It shows lengths and pages per group, never token ids."""
        return format_tree(self._tree, self._plan.page_size, max_nodes)

    def __repr__(self) -> str:
        stats = self.stats()
        groups = "; ".join(
            f"{name}: {group.pinned} pinned, {group.evictable} evictable, {group.free} free"
            for name, group in stats.groups.items()
        )
        return f"CacheManager({stats.num_running} running; {groups})"
