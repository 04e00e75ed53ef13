"""The host side of the engine: which requests run in the next step, and how far."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import kvjax
from kvjax.engine import ngram
from kvjax.engine.requests import EngineStats, FinishReason, Request, max_cached, reason_to_finish

MIN_TOKENS_WORTH_WAITING = 16


@dataclasses.dataclass(eq=False)
class Job:
    """A request that has a sequence."""

    request: Request
    seq: kvjax.Sequence
    forks: list[Request]
    """The prompt's other samples. They branch off just before its last token."""
    num_unread: int = 0
    """Tokens that dispatched steps have chosen and the host has not read."""
    started: bool = False

    @property
    def todo(self) -> int:
        """Tokens to compute before the next one can be chosen, or the forks made."""
        return self.seq.num_tokens + self.num_unread - self.seq.num_computed - bool(self.forks)

    @property
    def room(self) -> int:
        """How many more tokens may be chosen."""
        request = self.request
        return request.sampling.max_new_tokens - len(request.token_ids) - self.num_unread


class Work(NamedTuple):
    """One job's share of a step."""

    job: Job
    num_tokens: int
    drafts: list[int]
    chooses: bool
    """False for a prefill chunk whose logits nobody needs."""


class Scheduler:
    """First come, first served. When the pool is full, the youngest request gives way."""

    def __init__(self, manager: kvjax.CacheManager, stats: EngineStats) -> None:
        self.manager, self.plan, self.stats = manager, manager.plan, stats
        self._step_tokens = max(b.num_tokens for b in self.plan.buckets if b.kind == "extend")
        self._has_states = any(group.retention.is_state for group in self.plan.groups)
        self.waiting: collections.deque[list[Request]] = collections.deque()
        """The samples of each prompt that has not been admitted."""
        self.retracted: list[Job] = []
        """The oldest is last."""
        self.running: list[Job] = []
        self.unfinished: dict[Request, None] = {}
        """Every request in the queues above, oldest first. It survives an interrupt anywhere."""
        self._pool_is_full = False

    def add(self, samples: list[Request]) -> None:
        """Queue the samples of one prompt."""
        self.unfinished.update(dict.fromkeys(samples))
        self.waiting.append(list(samples))

    def start_over(self) -> None:
        """Queue each unfinished request again, after the manager has been reset."""
        for request in self.unfinished:
            for logprobs in (request.logprobs, request.tempered_logprobs, request.sampled_logprobs):
                del logprobs[len(request.token_ids) :]
            request.finish_reason = request.finish_reason or reason_to_finish(request)
        self.unfinished = {r: None for r in self.unfinished if r.finish_reason is None}
        self.waiting = collections.deque([request] for request in self.unfinished)
        self.retracted, self.running, self._pool_is_full = [], [], False

    def admit(self) -> None:
        """Make the forks that are due, then start requests until the next step is full."""
        for job in [job for job in self.running if job.forks and not job.todo]:
            self._fork(job)
        if not (self.waiting or self.retracted) or (self._pool_is_full and self.running):
            return
        budget = self._step_tokens - sum(job.todo for job in self.running)
        while budget > 0 and (new := self._start_next()):
            self.running.append(new)
            budget -= new.todo
        if self.waiting and self._has_states:
            self._announce_branch(self.waiting[0][0])

    def _start_next(self) -> Job | None:
        try:
            if self.retracted:
                return self._resume(self.retracted[-1])
            if not self.waiting or self._prefill_ahead_of(self.waiting[0][0]):
                return None
            return self._admit(*self.waiting[0])
        except kvjax.TooManySequencesError:
            if not self.running:
                raise
            return None

    def _admit(self, request: Request, *forks: Request) -> Job | None:
        # A request has tokens already if it was queued again after an interrupt.
        ids = np.concatenate([request.prompt_ids, np.array(request.token_ids, np.int32)])
        try:
            seq = self.manager.admit(ids, salt=request.salt, max_cached=max_cached(request))
        except kvjax.InvalidArgumentError:  # It has outgrown the pool.
            self.end(request, "pool")
            return None
        self.waiting.popleft()
        return Job(request, seq, list(forks), started=bool(request.token_ids))

    def _resume(self, job: Job) -> Job | None:
        try:
            self.manager.resume(job.seq)
        except kvjax.InvalidArgumentError:  # It has outgrown the pool.
            self.end(job.request, "pool")
            return None
        return self.retracted.pop()

    def _prefill_ahead_of(self, request: Request) -> Job | None:
        """A running prefill that is about to cache more of this prompt."""
        prompt, stride = request.prompt_ids, max(self.plan.page_size, MIN_TOKENS_WORTH_WAITING)
        for job in self.running if self.manager.reuse and max_cached(request) is None else ():
            other, done = job.request, job.seq.num_computed
            end = done - done % self.plan.page_size + stride
            fits = end < len(prompt) and end <= len(other.prompt_ids) and other.salt == request.salt
            if fits and np.array_equal(prompt[:end], other.prompt_ids[:end]):
                return job
        return None

    def _announce_branch(self, request: Request) -> None:
        """Have such a prefill keep its state where this prompt will leave it."""
        if job := self._prefill_ahead_of(request):
            size = min(len(request.prompt_ids) - 1, len(job.request.prompt_ids))
            differs = request.prompt_ids[:size] != job.request.prompt_ids[:size]
            self.manager.expect_branch(job.seq, int(differs.argmax()) if differs.any() else size)

    def _fork(self, job: Job) -> None:
        while job.forks:
            try:
                (seq,) = self.manager.fork(job.seq, 1)
            except kvjax.CapacityError:
                # The rest wait for a row, and then find the prompt in the prefix cache.
                self.waiting.appendleft(job.forks)
                job.forks = []
                return
            request = job.forks.pop(0)
            request.cached_tokens = seq.num_computed
            self.running.append(Job(request, seq, [], started=True))
            self.stats.forks += 1

    def prepare(
        self, is_loading: Callable[[kvjax.Sequence], bool]
    ) -> tuple[kvjax.Step, list[Work]]:
        """Reserve the next step's pages, or raise `OutOfPagesError`. The step may be empty."""
        ready = [job for job in self.running if job.room and not is_loading(job.seq)]
        # Decoding goes first, so that a long prompt does not stall the answers under way.
        jobs = sorted(((job, todo) for job in ready if (todo := job.todo)), key=lambda x: x[1] > 1)
        budget = self._step_tokens
        while True:
            work = self._share_out(jobs, budget)
            drafts = [item.drafts for item in work]
            try:
                step = self.manager.prepare(
                    [item.job.seq for item in work],
                    [item.num_tokens for item in work],
                    drafts=drafts if any(drafts) else None,
                )
                return step, work
            except kvjax.OutOfPagesError:
                # A lone request has nobody to push out, but it can take smaller steps.
                if len(self.running) > 1 or budget == 1:
                    raise
                budget //= 2

    def _share_out(self, jobs: list[tuple[Job, int]], budget: int) -> list[Work]:
        work = []
        for job, todo in jobs:
            if not budget:
                break
            num_tokens = min(todo, budget)
            if num_tokens > 1:  # It may have to stop where a recurrent state is worth caching.
                num_tokens = self.manager.chunk_len(job.seq, num_tokens)
            chooses = num_tokens == todo and not job.forks
            num_drafts = min(self.plan.num_draft_tokens, job.room - 1, budget - num_tokens)
            drafts = ngram.propose(job.seq.token_ids, num_drafts) if chooses and num_drafts else []
            work.append(Work(job, num_tokens, drafts, chooses))
            budget -= num_tokens + len(drafts)
        return work

    def expected_buckets(self, now: kvjax.Bucket) -> Iterator[kvjax.Bucket]:
        """The decode buckets that the unfinished requests will likely pass through, in order."""
        requests = self.unfinished
        left = {request.sampling.max_new_tokens - len(request.token_ids) for request in requests}
        if self.plan.num_draft_tokens or max(left, default=0) < 2:
            return
        kind = now.kind if now.is_decode else "decode"
        buckets = [bucket for bucket in self.plan.buckets if bucket.kind == kind]
        count = 1 + sum(bucket.num_seqs < len(requests) for bucket in buckets)
        end_apart = len(left) > 1 or any(request.sampling.stop_ids for request in requests)
        yield from buckets[:count][::-1][: None if end_apart else 1]

    def retract_youngest(self) -> None:
        """Free its pages. Nobody is admitted until a request ends."""
        job = self.running.pop()
        self.manager.retract(job.seq)
        self.retracted.append(job)
        self.stats.retractions += job.started
        self._pool_is_full = True

    def restart_running(self) -> None:
        """Make every running request compute its KV again."""
        while self.running:
            self.retract_youngest()
        self._pool_is_full = False

    def end(self, request: Request, reason: FinishReason) -> None:
        """Forget a request, wherever it is, and release what it holds."""
        request.finish_reason = reason
        self.unfinished.pop(request, None)
        for jobs in (self.running, self.retracted):
            for job in jobs:
                if job.request is request:
                    jobs.remove(job)
                    self.manager.release(job.seq)
                    self.waiting.extendleft([job.forks] if job.forks else [])
                    self._pool_is_full = False
                    return
                if request in job.forks:
                    job.forks.remove(request)
                    return
        groups = ([other for other in group if other is not request] for group in self.waiting)
        self.waiting = collections.deque(filter(None, groups))
