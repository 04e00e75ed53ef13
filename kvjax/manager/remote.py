"""Decides what is fetched from storage and written to it.

Threads and clocks differ between ranks, so what they report is used only after `poll` has agreed
on it. Everything else here is the same on every rank.
"""

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterator

import numpy as np

from kvjax.allocators.ledger import PageLedger
from kvjax.manager.transfers import Agree, Call, Outcome, PrefetchPolicy, Store, TierStats
from kvjax.prefix.hashes import chain, encoder_digests, root_digest
from kvjax.prefix.host import HostIndex
from kvjax.prefix.survey import Prefix, Survey

logger = logging.getLogger("kvjax.tiers")

MAX_READS, MAX_WRITES = 16, 4
"""Calls in flight. The rest wait their turn here, where they take no memory."""

_TIMEOUT_SECONDS, _TIMEOUT_SECONDS_PER_TOKEN = 1.0, 0.25 / 1024


@dataclasses.dataclass(eq=False)
class Fetch:
    """The search of storage for one prefix: a lookup in each group, then the reads."""

    prefix: Prefix
    start: int
    """The column up to which the request had its pages without storage."""
    digests: list[list[bytes]]
    found: list[np.ndarray]
    name: bytes
    """The first page that it looks for."""
    deadline: float | None
    held: list[tuple[int, np.ndarray]] = dataclasses.field(default_factory=list)
    num_tasks: int = 0
    is_reading: bool = False
    has_news: bool = False
    is_over: bool = False


@dataclasses.dataclass(eq=False)
class _Task:
    """One call to the store: a write if it belongs to no fetch, a lookup if it has no pages."""

    track: int
    digests: list[bytes]
    fetch: Fetch | None = None
    columns: np.ndarray | None = None
    pages: np.ndarray | None = None


class Remote:
    def __init__(
        self,
        index: HostIndex,
        store: Store,
        agree: Agree,
        stats: TierStats,
        policy: PrefetchPolicy,
        threshold: int,
    ) -> None:
        self.index, self.store, self.agree, self.stats = index, store, agree, stats
        self.policy, self.threshold = policy, threshold
        self.is_enabled = True
        self.page_size = index.tree.tracks[0].page_size
        self._fetches: list[Fetch] = []
        self._lookups: collections.deque[_Task] = collections.deque()
        self._reads: collections.deque[_Task] = collections.deque()
        self._backlog: list[list[tuple[bytes, int]]] = [[] for _ in index.ledgers]
        self._calls: dict[_Task, Call] = {}

    # Reading.

    def begin(self, prefix: Prefix, start: int, may_follow: bool) -> tuple[Fetch | None, bool]:
        """Search for what `prefix` has past `start`, if that is worth it.

        Also says whether the fetch is another request's, which began with the same page.
        """
        key, tracks = prefix.key, self.index.tree.tracks
        num_tokens = (key.end - start + prefix.encoder_columns) * self.page_size
        if not self.is_enabled or num_tokens < self.threshold:
            return None, False
        survey = Survey(self.index, prefix)
        found = survey.in_memory()
        paged = chain(root_digest(prefix.namespace), key.data, key.page_bytes, key.marks)
        encoder = encoder_digests(prefix.namespace, prefix.encoder_columns)
        digests = [encoder if t in survey.encoders else paged for t in range(len(tracks))]
        wanted = {}
        for t, track in enumerate(tracks):
            first = 0 if t in survey.encoders else track.first_column(start + 1)
            if len(columns := first + np.flatnonzero(~found[t][first:])):
                wanted[t] = columns
        if not wanted:
            return None, False
        name = next(digests[t][columns[0]] for t, columns in wanted.items())
        for other in self._fetches:
            if may_follow and other.name == name and not other.is_over:
                return other, True
        seconds = _TIMEOUT_SECONDS + _TIMEOUT_SECONDS_PER_TOKEN * num_tokens
        deadline = self.store.now() + seconds if self.policy == "timeout" else None
        fetch = Fetch(prefix, start, digests, found, name, deadline, num_tasks=len(wanted))
        self._fetches.append(fetch)
        for t, columns in wanted.items():
            self._lookups.append(_Task(t, [digests[t][c] for c in columns], fetch, columns))
        return fetch, False

    def end(self, fetch: Fetch) -> None:
        """Stop a fetch and let go of its pages. Those that have arrived stay cached."""
        self._stop(fetch)
        self._fetches.remove(fetch)
        for t, pages in fetch.held:
            self.index.ledgers[t].drop(pages)

    def _stop(self, fetch: Fetch) -> None:
        fetch.is_over = True
        if fetch.num_tasks:
            self._lookups = collections.deque(t for t in self._lookups if t.fetch is not fetch)
            self._reads = collections.deque(t for t in self._reads if t.fetch is not fetch)
            for task in [task for task in self._calls if task.fetch is fetch]:
                self._calls.pop(task).cancel()

    def _read(self, fetch: Fetch) -> None:
        """The lookups are in: choose the longest length that the host has room for."""
        fetch.is_reading, ledgers = True, self.index.ledgers
        survey = Survey(self.index, fetch.prefix)
        have = [now | stored for now, stored in zip(survey.in_memory(), fetch.found, strict=True)]
        costs = [
            (device == 0) & (ledger.holders[host] == 0)
            for device, host, ledger in zip(survey.device, survey.host, ledgers, strict=True)
        ]
        end, needed = survey.choose(have, costs, ledgers)
        gain = end - fetch.start + sum(len(needed[t]) for t in survey.encoders[:1])
        if end < fetch.start or gain * self.page_size < self.threshold:
            return
        needed = [columns[survey.device[t][columns] == 0] for t, columns in enumerate(needed)]
        # Hold all that the host has first, or making room for the rest could evict it.
        for t, columns in enumerate(needed):
            present = survey.host[t][columns]
            ledgers[t].hold(present := present[present > 0])
            fetch.held.append((t, present))
        for t, columns in enumerate(needed):
            columns = columns[survey.host[t][columns] == 0]
            pages, size = self.index.take(t, len(columns)), self.store.pages_per_call(t)
            fetch.held.append((t, pages))
            for span in (slice(at, at + size) for at in range(0, len(columns), size)):
                digests = [fetch.digests[t][column] for column in columns[span]]
                self._reads.append(_Task(t, digests, fetch, columns[span], pages[span]))
                fetch.num_tasks += 1

    # Writing.

    def write(self, t: int, digests: list[bytes], pages: np.ndarray) -> None:
        """Write host pages onward, holding them until then."""
        self.index.ledgers[t].hold(pages)
        self._backlog[t] += zip(digests, pages.tolist(), strict=True)
        self.stats.pending_pages += len(pages)

    def room_to_write(self, ledger: PageLedger) -> int:
        """A slow store may tie up half of the host pool. The rest is for reading."""
        pending = sum(len(pages) for t, pages in self._writes() if self.index.ledgers[t] is ledger)
        return max(0, -(-ledger.capacity // 2) - pending)

    def _writes(self) -> Iterator[tuple[int, np.ndarray | list]]:
        yield from enumerate(self._backlog)
        for task in self._calls:
            if task.fetch is None and task.pages is not None:
                yield task.track, task.pages

    def _next_write(self) -> _Task | None:
        t = max(range(len(self._backlog)), key=lambda t: len(self._backlog[t]))
        if not (batch := self._backlog[t][: self.store.pages_per_call(t)]):
            return None
        del self._backlog[t][: len(batch)]
        digests, pages = zip(*batch, strict=True)
        return _Task(t, list(digests), pages=np.array(pages, np.intp))

    def _written(self, t: int, pages: np.ndarray) -> None:
        self.index.ledgers[t].drop(pages)
        self.stats.pending_pages -= len(pages)

    # Calls.

    def issue(self) -> None:
        num_writes = sum(task.fetch is None for task in self._calls)
        while len(self._calls) - num_writes < MAX_READS and (self._lookups or self._reads):
            task = (self._lookups or self._reads).popleft()
            self._calls[task] = self._start(task, self.store.fetch)
        while num_writes < MAX_WRITES and (write := self._next_write()):
            self._calls[write] = self._start(write, self.store.write)
            num_writes += 1

    def _start(self, task: _Task, move: Callable[[int, list[bytes], np.ndarray], Call]) -> Call:
        if task.pages is None:
            return self.store.lookup(task.track, task.digests)
        return move(task.track, task.digests, task.pages)

    def poll(self) -> None:
        """Take in the calls that have ended on every rank, and the deadlines passed on any."""
        timed = [f for f in self._fetches if f.deadline is not None and not f.is_over]
        if not self._calls and not timed:
            return
        now, tasks = self.store.now(), list(self._calls)
        reports = [_report(task, self._calls[task].poll()) for task in tasks]
        reports.append(np.array([f.deadline is None or now < f.deadline for f in timed], np.int32))
        ends = np.cumsum([len(report) for report in reports])
        *agreed, in_time = np.split(self.agree(np.concatenate(reports)), ends[:-1])
        for task, report in zip(tasks, agreed, strict=True):
            if report[0]:
                del self._calls[task]
                self.stats.storage_errors -= int(report[1])
                self._finish(task, report[2:] > 0)
        for fetch, is_in_time in zip(timed, in_time, strict=True):
            if not is_in_time and not fetch.is_over:
                self.stats.prefetch_timeouts += 1
                logger.info("A request stopped waiting for storage")
                self._stop(fetch)

    def _finish(self, task: _Task, done: np.ndarray) -> None:
        t, fetch = task.track, task.fetch
        if fetch is None:
            assert task.pages is not None
            self.stats.stored_pages += int(done.sum())
            self._written(t, task.pages)
            return
        assert task.columns is not None
        fetch.num_tasks -= 1
        if task.pages is None:
            fetch.found[t][task.columns] = done
        elif done.any():
            self.index.insert(fetch.prefix, t, task.columns[done], task.pages[done])
            self.stats.fetched_pages += int(done.sum())
            fetch.has_news = True
        if not fetch.num_tasks and not fetch.is_reading:
            self._read(fetch)
        fetch.is_over = not fetch.num_tasks

    def abandon_writes(self) -> None:
        while (task := self._next_write()) is not None:
            self._finish(task, np.zeros(0, np.bool_))
        for task in [task for task in self._calls if task.fetch is None]:
            self._calls.pop(task).cancel()
            self._finish(task, np.zeros(0, np.bool_))

    def holdings(self) -> Iterator[tuple[str, int, np.ndarray]]:
        for fetch in self._fetches:
            yield from (("a fetch", t, pages) for t, pages in fetch.held)
        for t, pages in self._writes():
            ids = [page for _, page in pages] if isinstance(pages, list) else pages
            yield "a write to storage", t, np.array(ids, np.intp)


def _report(task: _Task, outcome: Outcome | None) -> np.ndarray:
    """Whether the call has ended, minus its errors, and its pages: a minimum is the worst case."""
    report = np.zeros(2 + len(task.digests), np.int32)
    if outcome is not None:
        report[0], report[1], report[2:] = 1, -outcome.num_errors, outcome.done
    return report
