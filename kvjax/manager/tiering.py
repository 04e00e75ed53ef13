"""The bookkeeping of the lower tiers. It emits copy plans, moves no bytes, and needs no JAX.

A sequence gets pages only from the device's tree, and a page enters that only after its copy has
succeeded on every rank. So a tier that fails or is late costs a miss, never a wrong token.
"""

import dataclasses
import logging
from collections.abc import Callable
from collections.abc import Sequence as ListOf
from typing import TYPE_CHECKING, get_args

import numpy as np

from kvjax.allocators.ledger import PageLedger
from kvjax.errors import InvalidArgumentError
from kvjax.manager.audit import audit_host
from kvjax.manager.handover import check_named
from kvjax.manager.offload import Offloader
from kvjax.manager.remote import Fetch, Remote
from kvjax.manager.sequences import Sequence
from kvjax.manager.transfers import (
    Agree,
    Copier,
    Copy,
    PrefetchPolicy,
    Store,
    TierStats,
    WritePolicy,
)
from kvjax.planning.limits import check_int
from kvjax.prefix.host import HostIndex
from kvjax.prefix.survey import Prefix, Survey

if TYPE_CHECKING:
    from kvjax.manager.manager import CacheManager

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


def check_manager(manager: "CacheManager", has_store: bool) -> None:
    if not manager._sharing.reuse:
        raise InvalidArgumentError("Lower tiers hold prefixes, so the manager needs reuse=True.")
    if manager._sharing.tiers is not None:
        raise InvalidArgumentError("This manager already has lower tiers. Close them first.")
    if has_store:
        check_named(manager)


class Tiering:
    """Attaches a host tier, and perhaps storage, to a manager. Call `sync` before each step.

    Args:
        host_pages: The host's capacity for each arena.
        copier: Moves bytes between the device and the host. The default only says it has.
    """

    def __init__(
        self,
        manager: "CacheManager",
        host_pages: ListOf[int],
        policies: Policies = Policies(),
        *,
        copier: Copier = lambda offloads, loads: True,
        store: Store | None = None,
        agree: Agree = lambda values: values,
    ) -> None:
        check_manager(manager, store is not None)
        self.manager, self.sharing, self.policies = manager, manager._sharing, policies
        plan, self._stats = manager.plan, TierStats()
        ledgers = [
            PageLedger(f"host {arena.name}", count + 1)
            for arena, count in zip(plan.arenas, host_pages, strict=True)
        ]
        self._ledgers = dict(zip((arena.name for arena in plan.arenas), ledgers, strict=True))
        by_track = [ledgers[group.arena] for group in plan.groups]
        self.index = HostIndex(self.sharing.tree, by_track, policies.write_policy == "write_back")
        self.offloader = Offloader(
            plan, self.index, policies.write_policy, copier, agree, self._stats
        )
        if store is not None:
            waiting, threshold = policies.prefetch_policy, max(1, policies.prefetch_threshold)
            self.offloader.remote = Remote(
                self.index, store, agree, self._stats, waiting, threshold
            )
            self.offloader.remote.save_again = self.offloader.save_again
        self.remote = self.offloader.remote
        self._requests: dict[Sequence, _Request] = {}
        self._version, self._newest = manager.weight_version, self.sharing.table.num_created
        self.sharing.tiers = self

    # For the loop that runs the steps.

    def sync(self) -> None:
        if self.remote is not None:
            self.remote.poll()
        self.offloader.save_due()
        # A step that has lost a sequence may yet run, and write to pages that are free by now.
        if all(step._reservation.live is None for step in self.manager._open.steps):
            for seq, request in list(self._requests.items()):
                self._advance(seq, request)
        self.offloader.evict_ahead(self.sharing.table)
        if self.remote is not None:
            self.remote.issue()

    def is_loading(self, seq: Sequence) -> bool:
        request = self._requests.get(seq)
        if request is None or self.policies.prefetch_policy == "best_effort":
            return False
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
        for request in self._requests.values():
            self._end_fetch(request)
        while self.remote.is_writing:
            self.remote.issue()
            wait()
            self.remote.poll()

    def count_unsaved(self) -> int:
        """Pages that are meant for storage, but have not left the device."""
        is_storing = self.remote is not None and self.remote.is_enabled
        return self.offloader.count_unsaved() if is_storing else 0

    def detach(self) -> None:
        self.forget()
        self.index.detach()
        self.sharing.tiers = None

    # For the manager.

    def attached(self, seq: Sequence) -> None:
        assert seq._anchor is not None
        self.offloader.used_again(seq._anchor)
        # With a single state slot, a sequence could not go on from a cached state.
        if self.sharing.can_checkpoint or not self.sharing.table.stateful:
            self._requests[seq] = _Request(is_admission=seq._id > self._newest)

    def leaving(self, seq: Sequence) -> None:
        self._newest = self.sharing.table.num_created
        if (request := self._requests.pop(seq, None)) is not None:
            self._end_fetch(request)
            if self.remote is not None:
                self.remote.reused(self._prefix(seq))

    def forget(self) -> None:
        """Drop all that the host holds and all that is on its way. Storage keeps what it has."""
        for request in self._requests.values():
            self._end_fetch(request)
        if self.remote is not None:
            self.remote.abandon_writes()
            self.remote.store.rebind()
        self.index.clear()

    def weights_changed(self) -> None:
        old, self._version = self._version, self.manager.weight_version
        if self.remote is not None:
            self.remote.is_enabled = self._version not in (None, "", b"", old)
            if not self.remote.is_enabled:
                logger.warning("Storage is off until invalidate() is given a new weight_version")

    def stats(self) -> TierStats:
        ledgers = self._ledgers.items()
        return dataclasses.replace(
            self._stats,
            host_capacity={name: ledger.capacity for name, ledger in ledgers},
            host_used={name: ledger.capacity - len(ledger.free) for name, ledger in ledgers},
            host_evicted_pages=self.index.num_evicted,
        )

    def audit(self) -> None:
        audit_host(self.index, self.remote.holdings() if self.remote is not None else ())

    # Bringing a prefix back.

    def _advance(self, seq: Sequence, request: _Request) -> None:
        fetch = request.fetch
        if self._has_started(seq):
            self.leaving(seq)
        elif fetch is None or (fetch.is_over and request.is_following):
            self._load(seq, request)
            if self.remote is not None:
                start = seq.num_cached // self.sharing.page_size
                request.fetch, request.is_following = self.remote.begin(
                    self._prefix(seq), start, may_follow=fetch is None
                )
            if request.fetch is None:
                self.leaving(seq)
        elif fetch.is_over or (fetch.has_news and not self.is_loading(seq)):
            fetch.has_news = False
            self._load(seq, request)
            if fetch.is_over:
                self.leaving(seq)

    def _has_started(self, seq: Sequence) -> bool:
        anchor, size = seq._anchor, self.sharing.page_size
        if anchor is None or not anchor.end * size == seq.num_computed == seq.num_cached:
            return True
        return seq.num_computed >= seq.num_tokens or self.manager._open.find(seq) is not None

    def _end_fetch(self, request: _Request) -> None:
        if self.remote is not None and request.fetch is not None and not request.is_following:
            self.remote.end(request.fetch)
        request.fetch = None

    def _prefix(self, seq: Sequence) -> Prefix:
        identity, size = seq._identity, self.sharing.page_size
        key = self.sharing.key(seq, 0, (seq.num_tokens - 1) // size)
        key.data = memoryview(key.data.tobytes())  # A fetch outlasts this call.
        return Prefix(identity.namespace, key, -(-identity.encoder_len // size), identity.spans)

    def _load(self, seq: Sequence, request: _Request) -> None:
        """Give the sequence the longest prefix that the host completes and the device can hold."""
        ledgers, prefix = self.sharing.table.ledgers, self._prefix(seq)
        survey = Survey(self.index, prefix)
        costs = [ledger.holders[p] == 0 for ledger, p in zip(ledgers, survey.device, strict=True)]
        end, needed = survey.choose(survey.in_memory(), costs, ledgers)
        missing = [columns[survey.device[t][columns] == 0] for t, columns in enumerate(needed)]
        gain, must_copy = end * self.sharing.page_size - seq.num_cached, any(map(len, missing))
        adds_encoder = not seq.encoder_cached and any(len(needed[t]) for t in survey.encoders)
        least = 0 if adds_encoder else max(1, self.policies.load_threshold * must_copy)
        if gain < least:
            return
        if self._copy_in(survey, needed, missing):
            self._publish(seq, prefix, end, survey, needed)
            if must_copy and request.fetch is not None:
                self._stats.storage_hit_tokens += gain
            elif must_copy:
                self._stats.host_hit_tokens += gain
            counters = self.manager._counters
            counters.count_hit(seq, -request.is_admission)
            self.sharing.rematch(seq)
            counters.count_hit(seq, request.is_admission)
        for ledger, pages, columns in zip(ledgers, survey.device, needed, strict=True):
            ledger.drop(pages[columns])

    def _copy_in(self, survey: Survey, needed: list[np.ndarray], missing: list[np.ndarray]) -> bool:
        """Fill the holes of `survey.device`. All the needed pages are held afterwards."""
        ledgers, groups, loads = self.sharing.table.ledgers, self.manager.plan.groups, []
        for t, columns in enumerate(needed):
            present = survey.device[t][columns]
            ledgers[t].hold(present[present > 0])
            self.index.ledgers[t].hold(survey.host[t][missing[t]])
        for t, columns in enumerate(missing):
            if len(columns):
                self.offloader.make_room(ledgers[t], len(columns))
                survey.device[t][columns] = pages = ledgers[t].take(len(columns))
                loads.append(Copy(groups[t].arena, pages, survey.host[t][columns]))
        succeeded = self.offloader.copy(loads)
        for t, columns in enumerate(missing):
            self.index.ledgers[t].drop(survey.host[t][columns])
        return succeeded

    def _publish(
        self, seq: Sequence, prefix: Prefix, end: int, survey: Survey, needed: list[np.ndarray]
    ) -> None:
        tree = self.sharing.tree
        root, key = tree.root(prefix.namespace), self.sharing.key(seq, 0, end)
        for t in survey.encoders:
            if len(needed[t]) and not len(root.pages[t]):
                tree.add_pages(root, t, survey.device[t].copy())
        for node in tree.insert(root, key, seq._uses, seq._identity.priority):
            for t, columns in enumerate(needed):
                if len(columns) and t not in survey.encoders:
                    first = max(columns[0], node.start)
                    if len(pages := survey.device[t][first : node.end - len(node.pages[t])]):
                        tree.add_pages(node, t, pages.copy())
