"""The lower tiers' one entry point."""

import contextlib
import functools
import logging
import math
import numbers
import os
import warnings
from collections.abc import Iterable, Iterator
from collections.abc import Sequence as ListOf
from typing import Any, Self, TypeVar

import numpy as np

from kvjax.errors import InvalidArgumentError, OutOfStepError, StorageError
from kvjax.manager import CacheManager, Sequence
from kvjax.manager.admission import whole_pages
from kvjax.manager.guard import Guarded, exclusive, mending
from kvjax.manager.manager import books_of
from kvjax.planning.limits import check_int
from kvjax.prefix.identity import Content, EncoderInput, Label, namespace
from kvjax.prefix.tokens import Ints
from kvjax.tiers.device_pages import DevicePages, outside_any_mesh, reach_device
from kvjax.tiers.host_pool import HostPool
from kvjax.tiers.in_step import InStep
from kvjax.tiers.keys import binding, needs_migration, page_key
from kvjax.tiers.migration import WithUnmaskedPages
from kvjax.tiers.opening import open_storage
from kvjax.tiers.page_format import check_storable, page_formats
from kvjax.tiers.placement.purge import Purge
from kvjax.tiers.placement.survey import Prefix
from kvjax.tiers.placement.tiering import Policies, Tiering, check_manager
from kvjax.tiers.placement.transfers import Agree, Copy, PrefetchPolicy, WritePolicy
from kvjax.tiers.ram import size_host_pool
from kvjax.tiers.ranks import choose_agreement
from kvjax.tiers.storage import Storage
from kvjax.tiers.storage_calls import StorageCalls

logger = logging.getLogger("kvjax.tiers")

Cache = TypeVar("Cache")

_POLL_SECONDS = 0.02


class Tiers(Guarded):
    """Keeps prefixes in host memory and storage, and brings them back for new sequences.

    Call `sync` once per step, after admitting and before `prepare`. A tier that fails or is late
    costs a miss, which is logged and counted in `manager.stats().tiers`.

    Args:
        host_memory: The size of this process's host tier, such as `"64GiB"`.
        host_ratio: The same, as a multiple of its device pools. With neither, the ratio is 2, or
            less if that would take over a quarter of the available RAM.
        storage: A folder, a Valkey or Redis URL, or a `Storage`. The manager's `weight_version`
            must then name the weights.
        write_policy: When a page is copied to the host, and from there to storage: once it is
            computed, once it is reused (`write_through_selective`), or just before it is evicted.
        prefetch_policy: How long `is_loading` holds a sequence back for storage: not at all
            (`best_effort`), until all has arrived (`wait_complete`), or 1 s and 0.25 s for each
            1,024 tokens (`timeout`).
        load_threshold: The fewest tokens that are worth a copy from the host.
        prefetch_threshold: The fewest that are worth fetching from storage.
        storage_timeout: Seconds after which a call to the store counts as failed.
        replica: Which data-parallel replica of the cache `manager` serves.
        agree: Returns the elementwise minimum of an int32 vector over the ranks that run this
            same manager. By default these are all of JAX's processes, if the cache spans several.
            Any other tensor shard or pipeline stage is refused without it.
        device_pages: Replaces the reads and writes of device memory, if another framework owns it.
    """

    _manager: CacheManager
    _pool: HostPool
    _in_step: InStep
    _refusal: OutOfStepError | None
    _storage: WithUnmaskedPages
    _calls: StorageCalls | None
    _tiering: Tiering
    _agree: Agree
    _owns_storage: bool
    _is_closed: bool

    def __init__(
        self,
        manager: CacheManager,
        cache: Any,
        *,
        host_memory: int | str | None = None,
        host_ratio: float | None = None,
        storage: str | os.PathLike[str] | Storage | None = None,
        write_policy: WritePolicy = "write_through",
        prefetch_policy: PrefetchPolicy = "timeout",
        load_threshold: int = 10,
        prefetch_threshold: int = 256,
        storage_timeout: float = 30.0,
        replica: int = 0,
        agree: Agree | None = None,
        device_pages: DevicePages | None = None,
    ) -> None:
        device = reach_device(manager, cache, replica, device_pages)
        check_manager(manager, storage is not None)
        policies = Policies(write_policy, prefetch_policy, load_threshold, prefetch_threshold)
        if not (isinstance(storage_timeout, numbers.Real) and 0 < storage_timeout < math.inf):
            raise InvalidArgumentError("storage_timeout must be a positive number of seconds.")
        plan, agree = manager.plan, choose_agreement(manager.plan, cache, device, agree)
        formats = page_formats(plan, device)
        super().__init__(books_of(manager).guard)
        self._manager, self._is_closed = manager, False
        self._owns_storage = not isinstance(storage, Storage)
        with outside_any_mesh():
            num_pages = size_host_pool(plan, formats, host_memory, host_ratio, agree)
            if storage is not None:
                check_storable(formats)
                self._storage = WithUnmaskedPages(open_storage(storage))
            self._pool = pool = HostPool(plan, device, formats, num_pages, agree)

        self._calls = None
        check_later = pool.staging.check_later if pool.staging else None
        self._in_step, self._refusal = InStep(device, manager.step_log, check_later), None
        if storage is not None:
            self._calls = StorageCalls(plan, self._storage, pool, self._bind, storage_timeout)
        self._agree = agree
        self._tiering = Tiering(
            manager,
            num_pages,
            policies,
            copier=self._copy,
            store=self._calls,
            stage=pool,
            agree=agree,
        )

    @exclusive
    def sync(self, cache: Cache, *, wait: bool = False) -> Cache:
        """Start the copies that are due, and take in what has arrived. `cache` is donated.

        Sequences that have not run yet get what the lower tiers have of their prefix, which raises
        their `num_cached` and `num_computed`. All steps prepared so far must have been dispatched,
        unless they never will be.

        Args:
            wait: Return only when no sequence `is_loading`. Otherwise, if there are pages to save,
                this waits for the steps in flight; on an NVIDIA card it seldom waits.

        Raises:
            OutOfStepError: The cache has not run the steps that the manager has committed. If
                this call does not wait for them, a later one raises, and their pages are not used.
        """
        with self._lending(cache):
            self._tiering.sync(is_waiting=wait)
            while wait and self._tiering.any_loading():
                self._sync_later()
            return self._pool.cache

    def is_loading(self, seq: Sequence) -> bool:
        """Whether to leave `seq` out of the next step. Running it anyway forgoes the fetch."""
        return self._tiering.is_loading(self._tiering.books.rows.state_of(seq))

    @exclusive
    def flush(self, cache: Cache) -> Cache:
        """Like `sync`, then wait until each write has ended. Write-back writes out everything."""
        with self._lending(cache):
            if self._tiering.policies.write_policy == "write_back":
                self._tiering.offloader.mark_all()
            self._tiering.sync(is_waiting=True)
            while self._tiering.any_unwritten():
                self._sync_later()
            self._pool.finish()
            self._in_step.check(self._pool.cache, wait=False)
            return self._pool.cache

    @exclusive
    def purge(
        self,
        cache: Any,
        token_ids: Ints,
        salt: Label = None,
        adapter: Label = None,
        *,
        content: Iterable[Content] = (),
        encoder: EncoderInput | None = None,
        keep: int = 0,
    ) -> None:
        """Delete a request's pages, and those that continue them, from every tier.

        The arguments are those of `admit`, and `cache` is not donated. The whole pages within the
        first `keep` tokens stay, such as a system prompt's.

        Raises:
            SequenceError: A running sequence uses those pages.
            StorageError: The store failed. The pages are still in memory, so call it again.
        """
        plan, tiering = self._manager.plan, self._tiering
        size, first = plan.page_size, check_int("keep", keep) // plan.page_size
        key = whole_pages(token_ids, size, content, plan.pair_keys, plan.bidirectional_images)
        if key.end <= first:
            raise InvalidArgumentError(f"There is no whole page of {size} after {keep} tokens.")
        name = namespace(salt, adapter, encoder)
        prefix = Prefix(name, key, -(-encoder.num_tokens // size) if encoder else 0, ())
        with self._lending(cache):
            purge = Purge(tiering.index, prefix, first)
            if self._calls is not None:
                # Or a write in flight would put a page back.
                tiering.finish_started_writes(functools.partial(self._calls.wait, _POLL_SECONDS))
                purge = Purge(tiering.index, prefix, first)
                self._purge_storage(purge.stored_names())
            tiering.books.guard.is_changing = True
            purge.remove_from_memory()

    @exclusive
    def warm_up(self, cache: Cache) -> Cache:
        """Compile every copy now, rather than at its first use. `cache` is donated."""
        with self._lending(cache):
            self._in_step.warm_up(cache)
            self._pool.warm_up(with_storage=self._calls is not None)
            return self._pool.cache

    @exclusive
    def migrate(self, cache: Any) -> None:
        """Declare that this config computed what kvjax 0.1.0 stored for these weights.

        The store remembers it, so once is enough. No page is changed, and `cache` is not donated.

        Raises:
            StorageError: The store was migrated with another config, or did not take the record.
        """
        if self._calls is None:
            raise InvalidArgumentError("These tiers have no storage to migrate.")
        with self._lending(cache):
            self._bind()
            self._storage.migrate()

    @mending
    def close(self) -> None:
        """Finish the writes that have started, free the host tier and stop the threads.

        Pages that are still on the device need `flush`, which has the cache. Losing any is logged
        and warned of. The manager goes on without lower tiers. Closing again does nothing.
        """
        if self._is_closed:
            return
        self._is_closed = True
        with outside_any_mesh(), contextlib.ExitStack() as cleanup:
            cleanup.callback(self._pool.free)
            if (calls := self._calls) is not None:
                if self._owns_storage:
                    cleanup.callback(calls.storage.close)
                cleanup.callback(calls.close)
            cleanup.callback(self._tiering.detach)
            before = self._tiering.stats()
            if calls is not None and calls.is_bound:
                self._tiering.finish_writes(lambda: calls.wait(_POLL_SECONDS))
            num_written = self._tiering.stats().stored_pages - before.stored_pages
            if (num_failed := before.pending_pages - num_written) > 0:
                _warn(f"{num_failed:,} pages could not be written to storage before closing.")
            if num_unsaved := self._tiering.count_unsaved():
                _warn(
                    f"{num_unsaved:,} pages never left the device, so storage does not have them. "
                    "Call tiers.flush(cache) before closing."
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        stats = self._tiering.stats()
        used, capacity = sum(stats.host_used.values()), sum(stats.host_capacity.values())
        host = "closed" if self._is_closed else f"{used:,} of {capacity:,} host pages used"
        return f"Tiers({host}, storage={self._calls.storage if self._calls else None!r})"

    @property
    def has_storage(self) -> bool:
        return self._calls is not None

    def _bind(self) -> bytes:
        """The binding of storage keys, for the cache that is lent at the moment."""
        plan, version, pool = self._manager.plan, self._manager.weight_version, self._pool
        bound = binding(plan, version, pool.formats, pool.device.scales(pool.cache))
        self._storage.follow(bound, needs_migration(plan, version))
        return bound

    def _purge_storage(self, names: list[tuple[int, bytes]]) -> None:
        """Raises on every rank if it fails on one, so that all keep the same pages."""
        bound, failure = self._bind(), None
        try:
            self._storage.purge([page_key(bound, *name).hex() for name in names])
        except Exception as error:
            failure = error
        if not self._agree(np.array([failure is None], np.int32))[0]:
            cause = failure or "it failed on another rank"
            raise StorageError(f"Storage may still have pages of this prefix: {cause}") from failure

    def _sync_later(self) -> None:
        assert self._calls is not None
        self._calls.wait(_POLL_SECONDS)
        self._tiering.sync(is_waiting=True)

    @contextlib.contextmanager
    def _lending(self, cache: Any) -> Iterator[None]:
        if self._is_closed:
            raise InvalidArgumentError("These tiers are closed. Make new ones.")
        self._pool.device.check(cache)
        self._pool.cache, self._refusal = cache, None
        if self._pool.staging is not None:
            self._pool.staging.note_steps()
        try:
            with outside_any_mesh():
                self._in_step.check(cache, wait=False)
                self._check_scales(cache)
                yield
                if self._refusal is not None:
                    raise self._refusal
        finally:
            self._pool.cache = None

    def _check_scales(self, cache: Any) -> None:
        is_new = any(pool.scale_shape for pool in self._manager.plan.pools) and (
            self._in_step.has_new_scales(
                cache,
                has_pages_to_save=bool(self._tiering.offloader.unsaved),
                has_host_pages=any(ledger.num_used for ledger in self._tiering.index.arenas),
            )
        )
        if is_new and self._calls is not None:
            self._calls.rebind()

    def _copy(self, offloads: ListOf[Copy], loads: ListOf[Copy]) -> bool:
        """The tiers are in the middle of a decision, so a fault fails the copy and raises later."""
        try:
            check = self._in_step.check_for_save(self._pool.cache) if offloads else None
        except OutOfStepError as error:
            self._refusal = error
            return False
        if loads:
            self._pool.cache = self._in_step.note_load(self._pool.cache)
        return self._pool.copy(offloads, loads, check)


def _warn(message: str) -> None:
    """Tell a server through its log, and a script that has set up none through a warning."""
    logger.warning(message)
    warnings.warn(message, RuntimeWarning, stacklevel=2)
