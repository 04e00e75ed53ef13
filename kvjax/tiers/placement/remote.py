"""Decides what is fetched from storage and written to it.

Threads and clocks differ between ranks, so what they report is used only after `poll` has agreed
on it. Everything else here is the same on every rank.
"""

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterator

import numpy as np

from kvjax.prefix.hashes import chain, encoder_digests, node_digests, root_digest
from kvjax.prefix.nodes import Node
from kvjax.tiers.placement.host_index import HostIndex
from kvjax.tiers.placement.ledger import HostLedger
from kvjax.tiers.placement.survey import Prefix, Survey, descend
from kvjax.tiers.placement.transfers import Agree, Call, Outcome, PrefetchPolicy, Run, Store
from kvjax.tiers.placement.writes import Page, Round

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
    is_partial: bool = False
    """Whether the store has more than the host had room for."""
    has_news: bool = False
    is_over: bool = False


@dataclasses.dataclass(eq=False)
class _Task:
    """One call to the store: a write if it belongs to no fetch, a lookup if it has no pages.

    With neither a fetch nor pages, it begins a round of writes.
    """

    group: int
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
        policy: PrefetchPolicy,
        threshold: int,
        save_again: Callable[[Node, int, np.ndarray], None],
    ) -> None:
        """`save_again` is told of a node, a group and its device pages that the store has lost."""
        self.index, self.tree, self.stats = index, index.tree, index.stats
        self.store, self.agree, self.save_again = store, agree, save_again
        self.policy, self.threshold = policy, threshold
        self.is_enabled = True
        self.page_size = index.tree.page_size
        self._fetches: list[Fetch] = []
        self._lookups: collections.deque[_Task] = collections.deque()
        self._reads: collections.deque[_Task] = collections.deque()
        self._round, self._next_round = self._new_round(), self._new_round()
        self._calls: dict[_Task, Call] = {}

    # Reading.

    def begin(self, prefix: Prefix, start: int, last: Fetch | None) -> tuple[Fetch | None, bool]:
        """Search for what `prefix` has past `start`, if that is worth it.

        If it goes on from the request's `last` fetch, which was partial, it has the same deadline.
        Also says whether the fetch is another request's, which began with the same page.
        """
        key, rules = prefix.key, self.tree.rule_of
        num_tokens = (key.end - start + prefix.encoder_columns) * self.page_size
        if not self.is_enabled or num_tokens < self.threshold:
            return None, False
        survey = Survey(self.tree, prefix)
        found = survey.in_memory()
        paged = chain(
            root_digest(prefix.namespace), key.view(0, key.end), key.page_bytes, key.marks
        )
        encoder = encoder_digests(prefix.namespace, prefix.encoder_columns)
        digests = [encoder if group in survey.encoders else paged for group in range(len(rules))]
        wanted = {}
        for group, rule in enumerate(rules):
            first = 0 if group in survey.encoders else rule.first_column(start + 1)
            if len(columns := first + np.flatnonzero(~found[group][first:])):
                wanted[group] = columns
        if not wanted:
            return None, False
        name = next(digests[group][columns[0]] for group, columns in wanted.items())
        for other in self._fetches:
            if (last is None or last.is_partial) and other.name == name and not other.is_over:
                return other, True
        seconds = _TIMEOUT_SECONDS + _TIMEOUT_SECONDS_PER_TOKEN * num_tokens
        deadline = self.store.now() + seconds if self.policy == "timeout" else None
        if last is not None and last.is_partial:
            deadline = last.deadline
        fetch = Fetch(prefix, start, digests, found, name, deadline, num_tasks=len(wanted))
        self._fetches.append(fetch)
        for group, columns in wanted.items():
            self._lookups.append(_Task(group, [digests[group][c] for c in columns], fetch, columns))
        return fetch, False

    def end(self, fetch: Fetch) -> None:
        """Stop a fetch and let go of its pages. Those that have arrived stay cached."""
        self._stop(fetch)
        self._fetches.remove(fetch)
        for group, pages in fetch.held:
            self.index.ledgers[group].drop(pages)

    def _stop(self, fetch: Fetch) -> None:
        fetch.is_over = True
        if fetch.num_tasks:
            self._lookups = collections.deque(
                each for each in self._lookups if each.fetch is not fetch
            )
            self._reads = collections.deque(each for each in self._reads if each.fetch is not fetch)
            for task in [task for task in self._calls if task.fetch is fetch]:
                self._calls.pop(task).cancel()

    def _read(self, fetch: Fetch) -> None:
        """The lookups are in: choose the longest length that the host has room for."""
        fetch.is_reading, ledgers = True, self.index.ledgers
        survey = Survey(self.tree, fetch.prefix)
        have = [now | stored for now, stored in zip(survey.in_memory(), fetch.found, strict=True)]
        costs = [
            (device == 0) & (ledger.holders[host] == 0)
            for device, host, ledger in zip(survey.device, survey.host, ledgers, strict=True)
        ]
        end, needed = survey.choose(have, costs, self._room())
        gain = end - fetch.start + sum(len(needed[group]) for group in survey.encoders[:1])
        if end < fetch.start or gain * self.page_size < self.threshold:
            return
        fetch.is_partial = (
            end < survey.choose(have, list(map(np.zeros_like, costs)), self._room())[0]
        )
        needed = [
            columns[survey.device[group][columns] == 0] for group, columns in enumerate(needed)
        ]
        # Hold all that the host has first, or making room for the rest could evict it.
        for group, columns in enumerate(needed):
            present = survey.host[group][columns]
            ledgers[group].hold(present := present[present > 0])
            fetch.held.append((group, present))
        for group, columns in enumerate(needed):
            columns = columns[survey.host[group][columns] == 0]
            pages, size = self.index.take(group, len(columns)), self.store.pages_per_call(group)
            fetch.held.append((group, pages))
            for span in (slice(at, at + size) for at in range(0, len(columns), size)):
                digests = [fetch.digests[group][column] for column in columns[span]]
                self._reads.append(_Task(group, digests, fetch, columns[span], pages[span]))
                fetch.num_tasks += 1

    def _room(self) -> list[int]:
        return [ledger.num_available for ledger in self.index.arenas]

    # Writing.

    def write(self, group: int, pages: list[Page], prefix: list[Run]) -> None:
        """Write host pages onward, holding them until then. `prefix` is what they depend on."""
        pages = [page for page in pages if (group, page.digest) not in self._next_round.queued]
        self.index.ledgers[group].hold(_host_pages(pages))
        self._next_round.write(group, pages)
        self._next_round.touch(prefix)
        self.stats.pending_pages += len(pages)

    def runs(self, node: Node, group: int, first: int, end: int) -> list[Run]:
        """The group's columns `[first, end)` on the way to `node`, or a root's encoder pages."""
        if self.tree.groups[group].retention.is_encoder:
            return [Run(group, 0, encoder_digests(node.edge, end))]
        runs = []
        for each in node.ancestry():
            if each.end <= first:
                break
            if (start := max(first, each.start)) < end:
                digests = node_digests(each, self.tree.page_bytes)
                runs.append(Run(group, start, digests[start - each.start : end - each.start]))
        return runs[::-1]

    def reused(self, prefix: Prefix) -> None:
        """Keep in the store what a request has found in memory, and put back what it has lost."""
        path = descend(self.tree, prefix)
        if not self.is_enabled or not path:
            return
        survey, runs = Survey(self.tree, prefix), []
        have = survey.in_memory()
        _, needed = survey.choose(have, [np.zeros_like(mask) for mask in have], self._room())
        for group, columns in enumerate(needed):
            if len(columns):
                node, _ = path[0 if group in survey.encoders else -1]
                runs += self.runs(node, group, int(columns[0]), int(columns[-1]) + 1)
        self._next_round.touch(runs, reused_by=prefix)

    def _write_again(self, prefix: Prefix, lost: dict[int, list[int]]) -> None:
        """Write the pages that the store lacks from the host, or have them copied there first."""
        survey = Survey(self.tree, prefix)
        for node, end in descend(self.tree, prefix):
            for group, columns in lost.items():
                if group in survey.encoders:
                    own = columns if node.parent is None else []
                else:
                    own = [column for column in columns if node.start <= column < end]
                host, device = survey.host[group], survey.device[group]
                if on_host := [column for column in own if host[column]]:
                    self.write(group, *self.describe(node, group, np.array(on_host), host[on_host]))
                if only_on_device := [c for c in own if device[c] and not host[c]]:
                    self.save_again(node, group, device[only_on_device])

    def describe(
        self, node: Node, group: int, columns: np.ndarray, host_pages: np.ndarray
    ) -> tuple[list[Page], list[Run]]:
        """The arguments of `write` for ascending columns of `node`."""
        end, full = int(columns[-1]) + 1, self.index.full if node.parent else ()
        (own,) = self.runs(node, group, int(columns[0]), end)
        pages = [
            Page(column, own.digests[column - own.start], page)
            for column, page in zip(columns.tolist(), host_pages.tolist(), strict=True)
        ]
        runs = [run for each in full for run in self.runs(node, each, 0, end)]
        if group not in full:  # A window is of use only whole.
            first = min(int(columns[0]), self.tree.rule_of[group].first_column(end))
            runs += self.runs(node, group, first, end)
        return pages, runs

    @property
    def is_writing(self) -> bool:
        """Whether more calls to `poll` and `issue` would write or touch anything."""
        return self._is_round_running() or self._is_round_due()

    def _is_round_running(self) -> bool:
        return any(self._round.pages) or any(task.fetch is None for task in self._calls)

    def _is_round_due(self) -> bool:
        return bool(self._next_round.runs) or self._round.has_written

    def _new_round(self) -> Round[Prefix]:
        return Round([[] for _ in self.index.ledgers])

    def _begin_round(self) -> None:
        written = list(self._round.runs.values()) if self._round.has_written else []
        self._round, self._next_round = self._next_round, self._new_round()
        runs = list(self._round.runs.values())
        task = _Task(0, [digest for run in runs for digest in run.digests])
        self._calls[task] = self.store.begin_round(runs, written)

    def room_to_write(self, ledger: HostLedger) -> int:
        """A slow store may tie up half of the host pool. The rest is for reading."""
        pending = sum(
            len(pages) for group, pages in self._writes() if self.index.ledgers[group] is ledger
        )
        return max(0, -(-ledger.capacity // 2) - pending)

    def _writes(self) -> Iterator[tuple[int, np.ndarray | list[Page]]]:
        yield from enumerate(self._round.pages)
        yield from enumerate(self._next_round.pages)
        for task in self._calls:
            if task.fetch is None and task.pages is not None:
                yield task.group, task.pages

    def _next_write(self) -> _Task | None:
        waiting = self._round.pages
        group = max(range(len(waiting)), key=lambda group: len(waiting[group]))
        if not (batch := self._round.take(group, self.store.pages_per_call(group))):
            return None
        columns, digests, pages = zip(*batch, strict=True)
        return _Task(group, list(digests), None, np.array(columns), np.array(pages, np.intp))

    def _written(self, group: int, pages: np.ndarray) -> None:
        self.index.ledgers[group].drop(pages)
        self.stats.pending_pages -= len(pages)

    # Calls.

    def issue(self) -> None:
        if self._is_round_due() and not self._is_round_running():
            self._begin_round()
        num_reads = sum(task.fetch is not None for task in self._calls)
        for _ in range(min(MAX_READS - num_reads, len(self._lookups) + len(self._reads))):
            task = (self._lookups or self._reads).popleft()
            self._calls[task] = self._start(task)
        num_writes = sum(task.fetch is None and task.pages is not None for task in self._calls)
        while num_writes < MAX_WRITES and (write := self._next_write()):
            self._calls[write] = self._start(write)
            num_writes += 1

    def _start(self, task: _Task) -> Call:
        assert task.columns is not None
        if task.pages is None:
            return self.store.lookup(task.group, task.digests)
        if task.fetch is None:
            return self.store.write(task.group, task.digests, task.pages, task.columns)
        return self.store.fetch(task.group, task.digests, task.pages)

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
                self._finish(task, report[2:] > 0, has_failed=bool(report[1]))
        for fetch, is_in_time in zip(timed, in_time, strict=True):
            if not is_in_time and not fetch.is_over:
                self.stats.prefetch_timeouts += 1
                logger.info("A request stopped waiting for storage")
                self._stop(fetch)

    def _finish(self, task: _Task, done: np.ndarray, has_failed: bool) -> None:
        group, fetch = task.group, task.fetch
        if fetch is None:
            if task.pages is None:
                for prefix, columns in (
                    self._round.lost(done) if self.is_enabled and not has_failed else ()
                ):
                    self._write_again(prefix, columns)
            else:
                self.stats.stored_pages += int(done.sum())
                self._round.has_written |= bool(done.any())
                self._written(group, task.pages)
            return
        assert task.columns is not None
        fetch.num_tasks -= 1
        if task.pages is None:
            fetch.found[group][task.columns] = done
        elif done.any():
            self.index.insert(fetch.prefix, group, task.columns[done], task.pages[done])
            self.stats.fetched_pages += int(done.sum())
            fetch.has_news = True
        if not fetch.num_tasks and not fetch.is_reading:
            self._read(fetch)
        fetch.is_over = not fetch.num_tasks

    def holdings(self) -> Iterator[tuple[int, np.ndarray]]:
        """The group and the host pages of each fetch and write."""
        for fetch in self._fetches:
            yield from fetch.held
        for group, pages in self._writes():
            yield group, _host_pages(pages)


def _host_pages(pages: np.ndarray | list[Page]) -> np.ndarray:
    if isinstance(pages, np.ndarray):
        return pages
    return np.array([page.host_page for page in pages], np.intp)


def _report(task: _Task, outcome: Outcome | None) -> np.ndarray:
    """Whether the call has ended, minus its errors, and its pages: a minimum is the worst case."""
    report = np.zeros(2 + len(task.digests), np.int32)
    if outcome is not None:
        report[0], report[1], report[2:] = 1, -outcome.num_errors, outcome.done
    return report
