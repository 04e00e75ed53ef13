"""The host half's one entry point."""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np

from kvjax.errors import InvalidArgumentError, OutOfPagesError, SequenceError
from kvjax.manager import branching
from kvjax.manager.admission import Admission
from kvjax.manager.audit import audit
from kvjax.manager.books import Books, Weights
from kvjax.manager.drafts import PerSequence
from kvjax.manager.guard import Guard, Guarded, exclusive, mending
from kvjax.manager.lookahead import last_boundary
from kvjax.manager.loops import read_num_steps
from kvjax.manager.open_steps import OpenSteps
from kvjax.manager.order import StepLog
from kvjax.manager.overlap import Overlap
from kvjax.manager.sequence import Members, Rows, Sequence, SequenceState, as_list, check_distinct
from kvjax.manager.sharing import Sharing
from kvjax.manager.stats import Counters, Stats, snapshot
from kvjax.manager.step import Step, closed_error, work_of
from kvjax.manager.stepper import Stepper
from kvjax.planning.limits import check_int
from kvjax.planning.plans import Plan
from kvjax.prefix.arenas import make_arenas
from kvjax.prefix.identity import Content, EncoderInput, Label, encode_label
from kvjax.prefix.nodes import NEVER
from kvjax.prefix.policies import DEFAULT_POLICY, make_policy
from kvjax.prefix.printing import format_tree
from kvjax.prefix.tokens import Ints, as_int32
from kvjax.prefix.tree import Tree

logger = logging.getLogger("kvjax.manager")


class CacheManager(Guarded):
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
            state is cached, besides the end of its last page. It is rounded up to whole pages.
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
        super().__init__(guard := Guard())
        self._plan, self._weights = plan, Weights(weight_version)
        self._tree = tree = Tree(
            plan.groups,
            lambda: make_arenas(plan.arenas),
            make_policy(policy, plan.page_size, plan.max_total_tokens),
            plan.page_size,
            plan.pair_keys,
        )
        self._rows = rows = Rows(plan, guard.lock, reuse)
        self._open, self._overlap = OpenSteps(tree, StepLog()), Overlap(len(rows.states))
        self._sharing = Sharing(tree, rows, self._open, reuse, interval)
        self._stepper = Stepper(self._sharing, self._overlap, guard)
        self._admission = Admission(plan, tree, self._sharing.lag, reuse)
        self._counters = Counters()
        self._books = Books(
            guard,
            tree,
            rows,
            self._open,
            self._sharing,
            self._overlap,
            self._counters,
            self._weights,
        )

    @property
    def plan(self) -> Plan:
        return self._plan

    @property
    def reuse(self) -> bool:
        return self._sharing.reuse

    @property
    def weight_version(self) -> Label:
        return self._weights.version

    @property
    def step_log(self) -> StepLog:
        """The steps that the cache must have run. `KVCache.check` and the tiers read it."""
        return self._open.log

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
        max_cached: int | None = None,
    ) -> Sequence:
        """Start a sequence, and pin the longest reusable prefix of all but its last token.

        Args:
            salt: Requests with different salts share nothing; give each tenant one.
            adapter: Identifies adapter *weights*, such as their `content_digest`. Two sets of
                weights must never have the same value, so a display name will not do.
            content: The images or audio behind placeholder tokens.
            encoder: The encoder output, for an encoder-decoder model.
            priority: Under the `priority` policy, lower values are evicted first.
            max_cached: Reuse at most this many tokens, from any tier and after `resume` too, so
                that the others are run and give logits.

        Raises:
            TooManySequencesError: `max_running_requests` sequences are running.
        """
        ids = as_int32(prompt_ids, "Token ids")
        identity = self._admission.identity(len(ids), salt, adapter, content, encoder, priority)
        self._admission.check_length(len(ids), identity)
        most = NEVER if max_cached is None else check_int("max_cached", max_cached)
        self._find_rows(1)
        seq = Sequence(state := SequenceState(self._rows, ids.tobytes(), identity, most))
        self._start(seq, state)
        self._counters.num_requests += 1
        self._counters.prompt_tokens += len(ids)
        self._counters.count_hit(state)
        return seq

    def check_prompt(self, prompt_ids: Ints) -> None:
        """Raise what `admit` would for ids that are malformed or can never fit. Takes nothing."""
        self._admission.check_prompt(len(as_int32(prompt_ids, "Token ids")))

    @exclusive
    def append(self, seqs: Iterable[Sequence], token_ids: Ints) -> None:
        """Add one id to each sequence. It may arrive after the step that used it was committed."""
        rows, seqs, ids = self._rows, as_list(seqs), as_int32(token_ids, "Token ids")
        if len(ids) != len(seqs):
            raise InvalidArgumentError(f"Got {len(ids)} token ids for {len(seqs)} sequences.")
        try:
            members = rows.members(seqs)
        except SequenceError:
            # A sequence may have been retracted while its token was on the way.
            states = [self._with_room(seq, 1) for seq in seqs]
            check_distinct(seqs)
            self._books.guard.is_changing = True
            for i, state in enumerate(states):
                state.extend(ids[i : i + 1].tobytes())
        else:
            known = rows.vectors.known[members.vectors()[0]]
            is_long = bool(seqs) and known.item(known.argmax()) > self._plan.context_len
            if is_long or (self._open.works and self._open.may_append()):
                for seq in seqs:
                    self._with_room(seq, 1)
            self._books.guard.is_changing = True
            rows.append(members, known, ids)
        if self._sharing.awaiting_ids:
            self._sharing.ids_arrived()

    @exclusive
    def extend(self, seq: Sequence, token_ids: Ints, *, content: Iterable[Content] = ()) -> None:
        """Add several ids to one sequence. `content` counts from the sequence's start."""
        ids = as_int32(token_ids, "Token ids")
        state = self._with_room(seq, len(ids))
        start, end, sharing = state.known, state.known + len(ids), self._sharing
        identity = self._admission.with_content(state.identity, content, start, end)
        has_run = state.computed != state.num_cached or self._open.is_busy(state)
        is_unstarted = state.row >= 0 and not has_run
        is_prompt = is_unstarted and not state.computed and identity.spans == ((0, start),)
        if is_prompt and not self._plan.causal:
            identity = self._admission.with_prompt(identity, end)
        self._books.guard.is_changing = True
        state.identity = identity
        state.extend(ids.tobytes())
        if state.row >= 0 and end - state.computed > 1:
            if end > sharing.rope_len and is_unstarted and state.publishes:
                sharing.match_again(state)  # Its hit was rotated for a shorter sequence.
            sharing.expect_prefill(state)
        if sharing.awaiting_ids:
            sharing.ids_arrived()

    def _with_room(self, seq: Sequence, count: int) -> SequenceState:
        """The state of a sequence that can take `count` more ids."""
        state = self._rows.state_of(seq)
        if state.is_released:
            self._rows.running_state_of(seq)
        self._open.check_no_ids_due(state)
        # The last token sampled needs no KV, so it may lie one past the context.
        if state.known + count > self._plan.context_len + 1:
            raise InvalidArgumentError(
                f"{seq} has no room for {count} more within context_len={self._plan.context_len}."
            )
        return state

    @mending
    def release(self, seq: Sequence) -> None:
        """End a sequence. Its committed pages stay cached. Releasing it again does nothing."""
        state, guard = self._rows.state_of(seq), self._books.guard
        if state.row >= 0 and not guard.is_changing:  # After an interrupt, `reset` frees the row.
            guard.is_changing = True
            self._stop(state)
            guard.is_changing = False
        state.is_released = True

    @exclusive
    def retract(self, seq: Sequence) -> None:
        """Give up a sequence's pages and row to make room, but keep its tokens for `resume`."""
        state = self._rows.running_state_of(seq)
        self._books.guard.is_changing = True
        self._stop(state)
        self._counters.num_retractions += 1
        logger.debug("Retracted %s", seq)

    @exclusive
    def resume(self, seq: Sequence) -> None:
        """Admit a retracted sequence again. `seq.num_computed` says how much was still cached."""
        state = self._rows.state_of(seq)
        if state.status != "retracted":
            raise SequenceError(f"Only a retracted sequence can be resumed, not {seq}.")
        self._admission.check_length(state.known, state.identity)
        self._find_rows(1)
        self._start(seq, state)

    def _find_rows(self, count: int) -> None:
        """The last check of a call that starts sequences. Its changes begin here."""
        rows, self._books.guard.is_changing = self._rows, True
        if rows.dropped or not rows.has_room(count):
            rows.forget_batches()  # They may be all that still refers to a sequence.
            self._release_dropped()
            rows.check_room(count)

    def _start(self, seq: Sequence, state: SequenceState) -> None:
        state.start_running(seq)
        self._overlap.forget(state.row)
        self._sharing.attach(state)

    def _stop(self, state: SequenceState) -> None:
        # An uncommitted step may or may not have overwritten the recurrent state.
        was_in_step = bool(self._open.works) and self._open.withdraw(state)
        self._sharing.leave(state, is_state_current=not was_in_step)
        state.stop_running()

    def _release_dropped(self) -> None:
        """Release the running sequences that nobody refers to any more."""
        # Hosts collect garbage at different times, so where there may be several, none may act.
        is_alone = self._plan.tp == self._plan.pp == 1
        for state in self._rows.take_dropped():
            outcome = "it is released now" if is_alone else "it keeps its row until reset()"
            logger.warning("%s was dropped without release(); %s", state, outcome)
            if is_alone:
                self._stop(state)
                state.is_released = True
            else:
                self._rows.num_abandoned += 1

    @exclusive
    def fork(self, seq: Sequence, n: int = 1) -> list[Sequence]:
        """Return `n` new sequences that continue from where `seq` is. `seq` goes on as well.

        They share all its pages. Each gets its own last page and state in its next step.
        """
        state = self._rows.running_state_of(seq)
        self._open.check_idle(state, "forked")
        count = check_int("n", n)
        if state.computed > state.known:
            raise SequenceError(f"Append the outstanding token ids of {seq} before forking it.")
        self._find_rows(count)
        return [branching.fork(self._sharing, self._overlap, state) for _ in range(count)]

    @exclusive
    def truncate(self, seq: Sequence, num_tokens: int) -> None:
        """Keep only the first `num_tokens` ids.

        Where the window or state for that length is gone, the sequence falls back to the longest
        cached prefix. Either way, `seq.num_computed` says where its next step starts.
        """
        state = self._rows.running_state_of(seq)
        self._open.check_idle(state, "truncated")
        length = check_int("num_tokens", num_tokens, 1)
        if length > state.known:
            raise InvalidArgumentError(f"{seq} cannot be truncated to {length} tokens.")
        self._books.guard.is_changing = True
        branching.truncate(self._sharing, self._overlap, state, length)

    @exclusive
    def expect_branch(self, seq: Sequence, num_tokens: int) -> None:
        """Say that other prompts will share just the first `num_tokens` of `seq`.

        When its prefill passes their last whole page, it keeps the states and windows there.
        """
        state = self._rows.running_state_of(seq)
        length = check_int("num_tokens", num_tokens, 0, state.known)
        state.expected_branch = last_boundary(state.identity.spans, length, self._plan.page_size)

    # Steps.

    @exclusive
    def chunk_len(self, seq: Sequence, budget: int) -> int:
        """How many tokens `seq` should run next: at least 1, and at most `budget`.

        That is all it has left, except that with recurrent layers a chunk stops where a state is
        worth caching, unless the plan has `checkpoints_in_step`.

        Tokens that attend to each other both ways, such as an image's, are never split: a chunk
        stops before them, or if it starts with them takes them all, even beyond `budget`.
        """
        state = self._rows.running_state_of(seq)
        return self._sharing.chunk_len(state, check_int("budget", budget, 1))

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
        return self._prepare(self._rows.members(as_list(seqs)), num_tokens, drafts, draft_parents)

    @exclusive
    def prepare_loop(self, seqs: Iterable[Sequence], num_steps: Ints | int) -> Step:
        """Reserve up to `num_steps` decode steps for each sequence, to run in one jitted call.

        `kvjax.advance` goes from each to the next, and `commit` takes the ids that were sampled.
        """
        members = self._rows.members(as_list(seqs))
        reserved = read_num_steps(self._rows, members.rows, num_steps)
        return self._prepare(members, 1, None, None, reserved)

    def _prepare(self, members: Members, *arguments: Any) -> Step:
        if self._rows.dropped:
            self._books.guard.is_changing = True
            self._release_dropped()
            self._books.guard.is_changing = False
        try:
            prepared = self._stepper.prepare(members, *arguments)
        except OutOfPagesError:
            self._rows.forget_batches()  # They may be all that still refers to a sequence.
            raise
        return Step(self._stepper, members.seqs, *prepared)

    @exclusive
    def commit(
        self, step: Step, accepted: PerSequence | None = None, *, sampled: Any = None
    ) -> None:
        """Record that the step has been dispatched: its KV now exists and may be shared.

        Args:
            accepted: After drafts, for each sequence the number accepted, or the accepted path as
                draft indices. Their ids are appended if `prepare` was given them.
            sampled: After a loop, its last batch's `sampled`. Those ids are appended.
        """
        work = work_of(step, self._stepper)
        if work.status != "prepared":
            raise closed_error(step, work.status)
        self._stepper.commit(work, accepted, sampled)
        self._counters.num_steps += 1

    @exclusive
    def cancel(self, step: Step) -> None:
        """Give back the pages of a step that will not run. Cancelling it again does nothing."""
        work = work_of(step, self._stepper)
        if work.status == "committed":
            raise closed_error(step, work.status)
        self._books.guard.is_changing = True
        self._open.cancel(work, may_have_run=step.begun_in_torch)

    # The whole cache.

    @exclusive
    def invalidate(self, weight_version: Label = None) -> None:
        """Forget every cached prefix, because the weights have changed. Nothing is reallocated.

        Running sequences go on with the KV that they have, but publish none of it; retract and
        resume one to recompute it.
        """
        encode_label(weight_version, "weight_version")
        self._books.guard.is_changing = True
        self._weights.is_repeated = weight_version == self._weights.version
        self._weights.version = weight_version
        self._sharing.invalidate()
        logger.info("Invalidated the prefix cache")

    @mending
    def reset(self) -> None:
        """Forget all that was on the device, after `KVCache.release`. Sequences are retracted.

        It also mends a manager in which a call was interrupted.
        """
        self._books.guard.is_changing = True
        self._counters.num_retractions += sum(not seq.is_released for seq in self._rows.running())
        self._open.forget_all()
        self._open.log.restart()
        self._rows.unseat_all()
        self._sharing.forget_sequences()
        self._tree.reset()
        if self._sharing.tiers is not None:
            self._sharing.tiers.reset()
        self._books.guard.is_changing = False

    @exclusive
    def audit(self) -> None:
        """Raise `AuditError`, naming the owner, if a page is lost or doubly owned."""
        audit(self._tree, list(self._rows.running()), self._open.works)
        if self._sharing.tiers is not None:
            self._sharing.tiers.audit()

    def stats(self) -> Stats:
        """Take a snapshot. Unlike the other methods, this one may be called from any thread."""
        with self._books.guard.lock:
            tiers = None if self._sharing.tiers is None else self._sharing.tiers.stats()
            return snapshot(self._tree, self._rows.num_running, self._counters, tiers)

    @exclusive
    def fingerprint(self) -> int:
        """A 63-bit hash of the manager's state, equal on hosts that have decided alike."""
        return self._books.fingerprint()

    @exclusive
    def format_tree(self, max_nodes: int = 200) -> str:
        """Draw the prefix tree. It shows lengths and pages per group, never token ids."""
        return format_tree(self._tree, max_nodes)

    @exclusive
    def free_pages(self, arena: int) -> np.ndarray:
        """The free pages of `plan.arenas[arena]`."""
        return self._tree.arenas[arena].free_pages()

    @exclusive
    def page_table(self, seq: Sequence, group: int) -> np.ndarray:
        """The pages that `seq` has in a full-attention or encoder group, until its next step."""
        index = check_int("group", group, 0, len(self._plan.groups) - 1)
        holdings, rule = self._rows.running_state_of(seq).holdings, self._tree.rule_of[index]
        if rule.retention.is_local or rule.retention.is_state:
            raise InvalidArgumentError(f"Group {index} keeps a window or a state, not all tokens.")
        return rule.of_group(holdings.by_rule[rule.index].pages, index).astype(np.int32)

    def __repr__(self) -> str:
        stats = self.stats()
        groups = "; ".join(
            f"{name}: {group.pinned} pinned, {group.evictable} evictable, {group.free} free"
            for name, group in stats.groups.items()
        )
        return f"CacheManager({stats.num_running} running; {groups})"


def books_of(manager: CacheManager) -> Books:
    return manager._books
