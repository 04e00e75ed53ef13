"""Joins the lower tiers to a manager, as its `LowerTiers`. It plans copies, and moves no bytes.

A sequence gets pages only from the device's tree, and a page enters that only after its copy has
succeeded on every rank. So a tier that fails or is late costs a miss, never a wrong token.
"""

import dataclasses
import logging
from collections.abc import Callable
from collections.abc import Sequence as ListOf
from typing import get_args

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.manager.manager import CacheManager, books_of
from kvjax.manager.sequence import SequenceState
from kvjax.manager.stats import TierStats
from kvjax.planning.limits import check_int
from kvjax.tiers.placement.host_index import HostIndex
from kvjax.tiers.placement.loading import Load
from kvjax.tiers.placement.moving import check_named
from kvjax.tiers.placement.offload import Offloader
from kvjax.tiers.placement.read_ahead import ReadAhead
from kvjax.tiers.placement.remote import Fetch, Remote
from kvjax.tiers.placement.survey import Prefix
from kvjax.tiers.placement.transfers import Agree, Copier, PrefetchPolicy, Stage, Store, WritePolicy

logger = logging.getLogger("kvjax.tiers")


@dataclasses.dataclass(frozen=True)
class Policies:
    """See `Tiers` for what each one means."""

    write_policy: WritePolicy = "write_through"
    prefetch_policy: PrefetchPolicy = "timeout"
    load_threshold: int = 10
    prefetch_threshold: int = 256

    def __post_init__(self) -> None:
        for name, kind in (("write_policy", WritePolicy), ("prefetch_policy", PrefetchPolicy)):
            if getattr(self, name) not in (choices := get_args(kind)):
                raise InvalidArgumentError(
                    f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}."
                )
        check_int("load_threshold", self.load_threshold)
        check_int("prefetch_threshold", self.prefetch_threshold)


@dataclasses.dataclass(eq=False)
class _Request:
    """A sequence that has not run yet, and so can still take a longer prefix."""

    is_admission: bool
    """Resuming does not count towards the hit rate."""
    fetch: Fetch | None = None
    is_following: bool = False
    """Whether `fetch` is another request's."""


def check_manager(manager: CacheManager, has_store: bool) -> None:
    if not manager.reuse:
        raise InvalidArgumentError("Lower tiers hold prefixes, so the manager needs reuse=True.")
    if books_of(manager).sharing.tiers is not None:
        raise InvalidArgumentError("This manager already has lower tiers. Close them first.")
    if has_store:
        check_named(manager)


class Tiering:
    """Attaches a host tier, and perhaps storage, to a manager. Call `sync` before each step.

    Args:
        host_pages: The host's capacity for each arena.
        copier: Moves bytes between the device and the host. The default only says it has.
        stage: Lets large loads come ahead while other sequences run.
    """

    def __init__(
        self,
        manager: CacheManager,
        host_pages: ListOf[int],
        policies: Policies = Policies(),
        *,
        copier: Copier = lambda offloads, loads: True,
        store: Store | None = None,
        stage: Stage | None = None,
        agree: Agree = lambda values: values,
    ) -> None:
        check_manager(manager, store is not None)
        self.manager, self.books, self.policies = manager, books_of(manager), policies
        self._capacities, self._copier, self._agree = host_pages, copier, agree
        self._store, self._stage, self._stats = store, stage or Stage(), TierStats()
        self._requests: dict[SequenceState, _Request] = {}
        self._newest = self.books.rows.num_created
        """Sequences up to this number have been seen before, so they are being resumed."""
        self._num_errors_seen = 0
        self._start_empty()
        self.books.sharing.tiers = self

    def _start_empty(self) -> None:
        tree, plan, policies = self.books.tree, self.manager.plan, self.policies
        policy, threshold = policies.write_policy, max(1, policies.prefetch_threshold)
        self.index = HostIndex(tree, self._capacities, policy == "write_back", self._stats)
        self.offloader = offloader = Offloader(plan, self.index, policy, self._copier, self._agree)
        self._ahead = ReadAhead(plan, self.index, self._stage, self._agree)
        self.remote: Remote | None = None
        if self._store is not None:
            self.remote = offloader.remote = Remote(
                self.index,
                self._store,
                self._agree,
                policies.prefetch_policy,
                threshold,
                offloader.save_again,
            )
            self.remote.is_enabled = self.books.weights.is_named
        tree.listeners += [self.index, offloader]

    def _stop(self) -> None:
        """Drop all that is on its way, and stop following the tree. Storage keeps what it has."""
        listeners = self.books.tree.listeners
        listeners[:] = [each for each in listeners if not isinstance(each, HostIndex | Offloader)]
        self._stage.drop_read()
        self._stage.finish()
        if self._store is not None:
            self._store.cancel_all()
            self._store.rebind()
        for request in self._requests.values():
            request.fetch = None
        self._stats.pending_pages = 0

    # For the loop that runs the steps.

    def sync(self, is_waiting: bool = False) -> None:
        """While the caller `is_waiting`, no step runs, so no copy gains by being put off."""
        self.books.guard.is_changing = True
        self._ahead.poll()
        if self.remote is not None:
            self.remote.poll()
        may_put_off = self.offloader.unsaved and not is_waiting
        self.offloader.save_due(self._stage.room_to_save() if may_put_off else None)
        for seq, request in list(self._requests.items()):
            if not self.books.steps.have_withdrawals():
                self._advance(seq, request, is_waiting)
            elif is_waiting:
                self._ahead.discard(seq)  # It cannot be loaded yet, so waiting would never end.
        self._revoke_failed_saves()
        self.offloader.evict_ahead(self.books.rows)
        self._ahead.issue()
        if self.remote is not None:
            self.remote.issue()
        self.books.guard.is_changing = False

    def _revoke_failed_saves(self) -> None:
        """Forget host pages that never arrived, so that their prefix is saved when it next runs.

        Ranks ask each other only after an error, which the first use of such a page is.
        """
        num_errors = self._stats.copy_errors + self._stats.storage_errors
        if num_errors == self._num_errors_seen:
            return
        self._num_errors_seen, failed = num_errors, self._stage.take_failed_saves()
        if self._agree(np.array([not failed], np.int32))[0]:
            return
        self._stats.copy_errors += 1
        for arena, ledger in enumerate(self.index.arenas):
            is_whole = np.ones(ledger.capacity + 1, np.int32)
            is_whole[failed.get(arena, [])] = 0
            self.index.revoke(arena, np.flatnonzero(self._agree(is_whole) == 0))

    def is_loading(self, seq: SequenceState) -> bool:
        request = self._requests.get(seq)
        if request is None or self.policies.prefetch_policy == "best_effort":
            return False
        if seq in self._ahead:
            return True
        return request.fetch is not None and not request.fetch.is_over

    def any_loading(self) -> bool:
        return any(map(self.is_loading, self._requests))

    def any_unwritten(self) -> bool:
        """Whether more calls to `sync` would write more to storage."""
        return self.remote is not None and self.remote.is_writing

    def finish_writes(self, wait: Callable[[], None]) -> None:
        """Write out what has reached the host, without the device and the other ranks.

        Only `detach` may follow. `wait` sleeps until a call to the store may have ended.
        """
        assert self.remote is not None
        # A rank may be here alone, after an exception. No later decision depends on the outcome.
        self.remote.agree = lambda values: values
        # After an interrupt the tree is not to be trusted, but the queued pages are whole.
        self.remote.is_enabled &= not self.books.guard.is_changing
        for request in self._requests.values():
            self._end_fetch(request)
        self._drain(self.remote, wait)

    def finish_started_writes(self, wait: Callable[[], None]) -> None:
        """Likewise, but with the other ranks, and anything may follow."""
        assert self.remote is not None
        self.books.guard.is_changing = True
        self._drain(self.remote, wait)
        self.books.guard.is_changing = False

    @staticmethod
    def _drain(remote: Remote, wait: Callable[[], None]) -> None:
        while remote.is_writing:
            remote.issue()
            wait()
            remote.poll()

    def count_unsaved(self) -> int:
        """Pages that are meant for storage, but have not left the device."""
        is_storing = self.remote is not None and self.remote.is_enabled
        is_storing &= not self.books.guard.is_changing
        return self.offloader.count_unsaved() if is_storing else 0

    def detach(self) -> None:
        guard = self.books.guard
        was_interrupted, guard.is_changing = guard.is_changing, True
        self._stop()
        self.books.sharing.tiers = None
        if not was_interrupted:  # Otherwise `reset` replaces the tree.
            self.index.clear()
        guard.is_changing = was_interrupted

    # For the manager.

    def started(self, seq: SequenceState) -> None:
        self.offloader.used_again(seq.holdings.anchor)
        # With a single state slot, a sequence could not go on from a cached state.
        if self.books.sharing.can_checkpoint or not self.books.tree.states:
            self._requests[seq] = _Request(is_admission=seq.number > self._newest)

    def leaving(self, seq: SequenceState) -> None:
        self._newest = self.books.rows.num_created
        if (request := self._requests.pop(seq, None)) is not None:
            self._end_fetch(request)
            self._ahead.discard(seq)
            if self.remote is not None and seq.publishes:
                self.remote.reused(self._prefix(seq))

    def weights_changed(self) -> None:
        if self._store is not None and not self.books.weights.is_named:
            logger.warning("Storage is off until invalidate() is given a new weight_version")
        self._stop()
        self.index.clear()
        self._start_empty()

    def reset(self) -> None:
        self._stop()
        self._requests, self._newest = {}, self.books.rows.num_created
        self._start_empty()

    def stats(self) -> TierStats:
        return dataclasses.replace(
            self._stats,
            host_capacity={ledger.name: ledger.capacity for ledger in self.index.arenas},
            host_used={ledger.name: ledger.num_used for ledger in self.index.arenas},
        )

    def audit(self) -> None:
        for_storage = self.remote.holdings() if self.remote is not None else ()
        self.index.audit([*for_storage, *self._ahead.holdings()])

    # Bringing a prefix back.

    def _advance(self, seq: SequenceState, request: _Request, is_waiting: bool) -> None:
        fetch = request.fetch
        if self._has_started(seq):
            self.leaving(seq)
        elif fetch is None or fetch.is_over:
            if not self._load_in_time(seq, request, is_waiting):
                return
            start = seq.holdings.anchor.end
            # A hit that is longer than the host tier passes through it, one part after another.
            streams = fetch is not None and fetch.is_partial and start > fetch.start
            goes_on = fetch is None or request.is_following or streams
            self._end_fetch(request)
            if self.remote is not None and goes_on:
                request.fetch, request.is_following = self.remote.begin(
                    self._prefix(seq), start, fetch
                )
            if request.fetch is None:
                self.leaving(seq)
        elif fetch.has_news and not self.is_loading(seq):
            fetch.has_news = False
            self._load(seq, request, self._plan_load(seq))

    def _has_started(self, seq: SequenceState) -> bool:
        shared = seq.holdings.anchor.end * self.books.tree.page_size
        if not (seq.publishes and seq.shareable) or not shared == seq.computed == seq.num_cached:
            return True
        return seq.computed >= seq.known or self.books.steps.is_busy(seq)

    def _end_fetch(self, request: _Request) -> None:
        if self.remote is not None and request.fetch is not None and not request.is_following:
            self.remote.end(request.fetch)
        request.fetch = None

    def _prefix(self, seq: SequenceState) -> Prefix:
        identity, size = seq.identity, self.books.tree.page_size
        key = seq.reusable_key()
        return Prefix(identity.namespace, key, -(-identity.encoder_len // size), identity.spans)

    def _load_in_time(self, seq: SequenceState, request: _Request, is_waiting: bool) -> bool:
        """Load now, or part by part beside the others' steps. Returns whether that is over."""
        ahead = self._ahead
        may_wait = not is_waiting and self.policies.prefetch_policy != "best_effort"
        if seq in ahead:
            if (end := ahead.arrived_until(seq)) is None and may_wait:
                return False
            ahead.discard(seq)
            if may_wait:
                # A part that brings nothing would be asked for again and again.
                may_wait = self._load(seq, request, self._plan_load(seq, end))
        load = self._plan_load(seq)
        if load and may_wait and self._others_run() and ahead.add(seq, load):
            return False
        self._load(seq, request, load)
        return True

    def _others_run(self) -> bool:
        return any(seq not in self._requests for seq in self.books.rows.running())

    def _plan_load(self, seq: SequenceState, end: int | None = None) -> Load | None:
        """The longest prefix that the host completes and the device can hold, if it is worth it."""
        prefix = self._prefix(seq)
        if end is not None and end < prefix.key.end:
            prefix = prefix._replace(key=prefix.key.until(end))
        load = Load(self.offloader, prefix)
        adds_encoder = load.has_encoder and not seq.holdings.has_encoder()
        least = 0 if adds_encoder else max(1, self.policies.load_threshold * load.must_copy)
        return load if self._gain(seq, load) >= least else None

    def _gain(self, seq: SequenceState, load: Load) -> int:
        return load.end * self.books.tree.page_size - seq.num_cached

    def _load(self, seq: SequenceState, request: _Request, load: Load | None) -> bool:
        """Returns whether the sequence's prefix has grown."""
        if load is None:
            return False
        gain, before = self._gain(seq, load), seq.num_cached

        def attach() -> None:
            self.books.counters.count_hit(seq, -request.is_admission)
            self.books.sharing.match_again(seq)
            self.books.counters.count_hit(seq, request.is_admission)

        if not load.run(seq.uses, seq.identity.priority, attach):
            return False
        if load.must_copy and request.fetch is not None:
            self._stats.storage_hit_tokens += gain
        elif load.must_copy:
            self._stats.host_hit_tokens += gain
        return seq.num_cached > before
