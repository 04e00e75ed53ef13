"""The pool, manager and tiers that all of a bridge's caches share."""

import contextlib
import threading
import time
from collections.abc import Iterator

from kvjax.errors import TooManySequencesError
from kvjax.manager import CacheManager, Sequence
from kvjax.tiers import Tiers
from kvjax.torch_compat.views import TorchKVCache

_POLL_SECONDS = 0.001


class Backing:
    """For one thread at a time: the one that holds `lock`."""

    def __init__(self, views: TorchKVCache, manager: CacheManager, tiers: Tiers | None) -> None:
        self.views, self.manager, self.tiers, self.plan = views, manager, tiers, manager.plan
        self.lock = threading.RLock()
        self.is_running = False
        """Whether that thread is inside a call of the model."""
        self.has_state = any(group.retention.is_state for group in self.plan.groups)
        self.has_storage = tiers is not None and tiers.has_storage
        self.written_roles = {
            (layer, role)
            for layer, routes in enumerate(self.plan.routes)
            for role, route in routes.items()
            if route.owner and role != "cross_attention"
        }
        """What each forward pass must store."""

    @contextlib.contextmanager
    def if_free(self) -> Iterator[bool]:
        """Takes the lock unless another thread has it, and says whether it did."""
        is_free = self.lock.acquire(blocking=False)
        try:
            yield is_free
        finally:
            if is_free:
                self.lock.release()

    def sync(self, wait: bool = False) -> None:
        if self.tiers is not None:
            self.tiers.sync(self.views, wait=wait)

    def store(self, seqs: list[Sequence]) -> None:
        """Write out all finished pages, since there may never be another call to do it."""
        if self.tiers is None:
            return
        # The manager caches decoded pages only when a sequence ends, so a fork ends in its place.
        # Recurrent layers keep to their own checkpoints: a state for each page would be too much.
        for seq in () if self.has_state else seqs:
            with contextlib.suppress(TooManySequencesError):
                self.manager.release(*self.manager.fork(seq))
        self.sync()
        while (stats := self.manager.stats().tiers) and stats.pending_pages:
            time.sleep(_POLL_SECONDS)
            self.sync()
