"""The engine's loop: admit, prepare, dispatch, commit, read."""

import dataclasses
import random
from collections.abc import Iterable, Sequence

import numpy as np

import kvjax
from kvjax.engine.model import Llama
from kvjax.engine.requests import EngineStats, Request, Sampling
from kvjax.engine.runner import Choice, Runner
from kvjax.engine.scheduler import Scheduler, Work

TokenIds = Sequence[int] | np.ndarray


class Engine:
    """Continuous batching over a cache and a manager that the caller made from one plan.

    The engine donates `cache`; the live one is `engine.cache`. With `overlap`, a step is
    dispatched before the previous one's tokens are read. A plan with `num_draft_tokens` turns on
    n-gram speculation, which needs those tokens and so does not overlap.
    """

    def __init__(
        self,
        model: Llama,
        cache: kvjax.KVCache,
        manager: kvjax.CacheManager,
        *,
        tiers: "kvjax.Tiers | None" = None,
        overlap: bool = True,
    ) -> None:
        self.manager, self.plan, self.tiers = manager, manager.plan, tiers
        spec = self.plan.spec
        if cache.plan != self.plan or spec is None or spec.layers != model.config.spec.layers:
            raise kvjax.InvalidArgumentError(
                "The cache and the manager must come from one plan, made for model.config.spec."
            )
        if self.plan.dp > 1 or self.plan.pp > 1 or self.plan.draft:
            raise kvjax.UnsupportedError("The reference engine takes no dp, pp or draft model.")
        self.stats = EngineStats()
        self._vocab_size = model.config.vocab_size
        self._overlap = overlap and not self.plan.num_draft_tokens
        self._runner = Runner(model, cache)
        self._scheduler = Scheduler(manager, self.stats)
        self._in_flight: tuple[list[Work], Choice] | None = None

    @property
    def cache(self) -> kvjax.KVCache:
        return self._runner.cache

    @cache.setter
    def cache(self, cache: kvjax.KVCache) -> None:
        self._runner.cache = cache

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do."""
        queues = self._scheduler
        return bool(queues.running or queues.waiting or queues.retracted or self._in_flight)

    def generate(
        self, prompts: Iterable[TokenIds], sampling: Sampling | None = None
    ) -> list[Request]:
        """Run prompts to their end. The result has each prompt's `n` samples in turn."""
        checked = [self._check(prompt) for prompt in prompts]
        requests = [request for prompt in checked for request in self.submit(prompt, sampling)]
        while self.busy:
            self.step()
        return requests

    def submit(
        self, prompt_ids: TokenIds, sampling: Sampling | None = None, *, salt: str | None = None
    ) -> list[Request]:
        """Queue a prompt and return its `n` samples. Only prompts of one `salt` share KV."""
        prompt, sampling = self._check(prompt_ids), sampling or Sampling()
        if not isinstance(salt, str | None):
            raise kvjax.InvalidArgumentError(f"salt must be a string, not {type(salt).__name__}.")
        limit = min(sampling.max_new_tokens, self.plan.context_len - len(prompt))
        sampling = dataclasses.replace(sampling, max_new_tokens=limit)
        seed = random.getrandbits(32) if sampling.seed is None else int(sampling.seed)
        requests = [Request(prompt, sampling, (seed + i) % 2**32, salt) for i in range(sampling.n)]
        self._scheduler.waiting.append(list(requests))
        return requests

    def cancel(self, request: Request) -> None:
        if request.finish_reason is None:
            self._scheduler.end(request, "cancelled")

    def step(self) -> None:
        """Dispatch one step if there is room for it, and read the tokens that are due."""
        self._scheduler.admit()
        if self.tiers:
            self.cache = self.tiers.sync(self.cache)
        try:
            step, work = self._scheduler.prepare(self.tiers.is_loading if self.tiers else _never)
        except kvjax.OutOfPagesError:
            self._make_room()
            return
        if work:
            self._dispatch(step, work)
            return
        self.manager.cancel(step)
        if not self._drain() and self.tiers:
            self.cache = self.tiers.sync(self.cache, wait=True)

    def _dispatch(self, step: kvjax.Step, work: list[Work]) -> None:
        requests = [item.job.request for item in work]
        sampled = any(request.sampling.temperature for request in requests)
        choice = self._runner.run(step.inputs, requests if sampled else None)
        for job, num_tokens, _, chooses in work:
            if not job.started:
                job.request.cached_tokens, job.started = job.seq.num_computed, True
            job.num_unread += chooses
            self.stats.computed_tokens += num_tokens
        self.stats.steps += 1
        if self._overlap:
            # Steps run in order, so this KV exists for whatever is prepared from now on.
            self.manager.commit(step)
            self.stats.overlapped_steps += self._drain()
            self._in_flight = work, choice
        else:
            self._read(work, choice, step)

    def _drain(self) -> bool:
        """Read the step in flight, if there is one."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            self._read(*in_flight)
        return bool(in_flight)

    def _read(
        self, work: list[Work], choice: Choice, uncommitted: kvjax.Step | None = None
    ) -> None:
        """Wait for a step's tokens, and give them to the requests and the manager."""
        rows = zip(work, choice.token_ids.tolist(), choice.logprobs.tolist(), strict=False)
        accepted, live = [], []
        for item, token_ids, logprobs in rows:
            item.job.num_unread -= item.chooses
            # With overlap, a request runs for one step past its stop token.
            wanted = item.chooses and item.job.request.finish_reason is None
            accepted.append(self._accept(item, token_ids, logprobs) if wanted else 0)
            live += [item.job] * wanted
        if uncommitted:
            drafted = any(item.drafts for item in work)
            self.manager.commit(uncommitted, accepted if drafted else None)
        if live:
            last_ids = [job.request.token_ids[-1] for job in live]
            self.manager.append([job.seq for job in live], last_ids)
        for job in live:
            if job.request.finish_reason:
                self._scheduler.end(job.request, job.request.finish_reason)

    def _accept(self, item: Work, token_ids: list[int], logprobs: list[float]) -> int:
        """Take the model's tokens for as long as the drafts foresaw them; count those drafts."""
        request, first = item.job.request, len(token_ids) - 1 - len(item.drafts)
        for count, draft in enumerate([*item.drafts, None]):
            token = token_ids[first + count]
            request.token_ids.append(token)
            request.logprobs.append(logprobs[first + count])
            if token in request.sampling.stop_ids:
                request.finish_reason = "stop"
            elif len(request.token_ids) == request.sampling.max_new_tokens:
                request.finish_reason = "length"
            if request.finish_reason or token != draft:
                break
        self.stats.generated_tokens += count + 1
        self.stats.drafted_tokens += len(item.drafts)
        self.stats.accepted_tokens += count
        return count

    def _make_room(self) -> None:
        running = self._scheduler.running
        if self._drain():
            return  # That may have ended a request. And only known tokens can be recomputed.
        if len(running) > 1:
            self._scheduler.retract_youngest()
        else:
            self._scheduler.end(running[0].request, "pool")

    def update_weights(self, model: Llama, version: str, *, recompute: bool = True) -> None:
        """Switch to new weights, named `version`, without compiling or reallocating.

        Nothing cached so far is reused. Running requests compute their KV again; with
        `recompute=False` they go on from the old weights' KV, which stays theirs alone.
        """
        weights = self._runner.flatten_alike(model)
        self._drain()
        self.manager.invalidate(version)
        self._runner.weights = weights
        if recompute:
            self._scheduler.restart_running()

    def warm_up(self, *, sampled: bool = False) -> None:
        """Compile every shape of step now; with `sampled`, for temperatures above zero too."""
        self._drain()
        if self.tiers:
            self.cache = self.tiers.warm_up(self.cache)
        # The first runs twice, since a step's results may be placed unlike its first arguments.
        for bucket in (self.plan.buckets[0], *self.plan.buckets):
            self._runner.run(kvjax.StepInputs.empty(bucket), [] if sampled else None)

    def backends(self) -> dict[str, tuple[str, ...]]:
        """The back end of each kernel, in the largest decode and prefill steps."""
        found: dict[str, set[str]] = {}
        largest = {bucket.kind: bucket for bucket in self.plan.buckets}
        for kind in ("decode", "extend"):
            for op, names in self._runner.backends(largest[kind]).items():
                found.setdefault(op, set()).update(names)
        return {op: tuple(sorted(names)) for op, names in sorted(found.items())}

    def _check(self, prompt_ids: TokenIds) -> np.ndarray:
        self.manager.check_prompt(prompt_ids)
        prompt = np.array(prompt_ids, np.int32)
        if prompt.max() >= self._vocab_size:
            raise kvjax.InvalidArgumentError(
                f"The token id {prompt.max()} is beyond the vocabulary of {self._vocab_size}."
            )
        if len(prompt) >= self.plan.context_len:
            raise kvjax.InvalidArgumentError(
                f"A prompt of {len(prompt)} tokens leaves no room for an answer in a context of "
                f"{self.plan.context_len}. Shorten it or raise context_len."
            )
        return prompt


def _never(seq: kvjax.Sequence) -> bool:
    return False
