"""The engine's loop: admit, prepare, dispatch, commit, read."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import NoReturn

import jax
import numpy as np
from rich.console import Console
from rich.progress import track

import kvjax
from kvjax.engine.interrupts import clean_interrupts
from kvjax.engine.model import Llama
from kvjax.engine.prompt_scores import Span, find_spans, next_tokens
from kvjax.engine.requests import EngineStats, Request, Sampling, reason_to_finish, sample_seeds
from kvjax.engine.runner import Runner
from kvjax.engine.sampler import Choice, ChosenRow
from kvjax.engine.scheduler import Scheduler, Work

TokenIds = Sequence[int] | np.ndarray


class Engine:
    """Continuous batching over a cache and a manager that the caller made from one plan.

    The engine donates `cache`; the live one is `engine.cache`. With `overlap`, a step is
    dispatched before the previous one's tokens are read. A plan with `num_draft_tokens` turns on
    n-gram speculation, which needs those tokens and so does not overlap.

    If Ctrl-C or an error breaks off a call, the next call empties the cache, and requests go on
    from the tokens that they have.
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
        # On CPU the steps need the cores, and several processes must compile the same programs.
        self._compiles_ahead = jax.default_backend() != "cpu" and jax.process_count() == 1
        self._runner = Runner(model, _with_calibration(cache, model))
        self._scheduler = Scheduler(manager, self.stats)
        self._in_flight: tuple[list[Work], list[Span], Choice] | None = None
        self._update: tuple[list[jax.Array], str] | None = None
        """The weights and their version, while `update_weights` is switching to them."""
        self._needs_recovery = False

    @property
    def cache(self) -> kvjax.KVCache:
        self._recover()
        return self._runner.cache

    @cache.setter
    def cache(self, cache: kvjax.KVCache) -> None:
        self._runner.adopt(cache)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything left to do."""
        self._recover()
        return bool(self._scheduler.unfinished or self._in_flight)

    def generate(
        self, prompts: Iterable[TokenIds], sampling: Sampling | None = None
    ) -> list[Request]:
        """Run prompts to their end. The result has each prompt's `n` samples in turn."""
        groups = [self._make_requests(prompt, sampling, None) for prompt in prompts]
        requests = [request for group in groups for request in group]
        try:
            with self._changing():
                for group in groups:
                    self._scheduler.add(group)
            while self.busy:
                self.step()
        except BaseException:
            self._abandon(requests)  # The caller will never see them.
            raise
        return requests

    def submit(
        self, prompt_ids: TokenIds, sampling: Sampling | None = None, *, salt: str | None = None
    ) -> list[Request]:
        """Queue a prompt and return its `n` samples. Only prompts of one `salt` share KV."""
        requests = self._make_requests(prompt_ids, sampling, salt)
        with self._changing():
            self._scheduler.add(requests)
        return requests

    def cancel(self, request: Request) -> None:
        with self._changing():
            if request.finish_reason is None:
                self._scheduler.end(request, "cancelled")

    def reset(self) -> None:
        """Cancel every unfinished request, reset the manager, and allocate an empty cache."""
        self._needs_recovery = True
        self._abandon(self._scheduler.unfinished)
        self._recover()

    def step(self) -> None:
        """Dispatch one step if there is room for it, and read the tokens that are due."""
        with self._changing():
            self._step()

    def _step(self) -> None:
        self._scheduler.admit()
        if self.tiers:
            self._runner.cache = self.tiers.sync(self._runner.cache)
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
            self._runner.cache = self.tiers.sync(self._runner.cache, wait=True)

    def _dispatch(self, step: kvjax.Step, work: list[Work]) -> None:
        requests = [item.job.request for item in work]
        sampled = any(request.sampling.temperature for request in requests)
        spans = find_spans(work)
        targets = next_tokens(spans, step.inputs.bucket.num_tokens) if spans else None
        drawing = requests if sampled else None
        if self._compiles_ahead:
            expected = self._scheduler.expected_buckets(step.inputs.bucket)
            self._runner.compile_ahead(step.inputs.bucket, drawing, bool(spans), expected)
        choice = self._runner.run(step.inputs, drawing, targets)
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
            self._in_flight = work, spans, choice
        else:
            self._read(work, spans, choice, step)

    def _drain(self) -> bool:
        """Read the step in flight, if there is one."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            self._read(*in_flight)
        return bool(in_flight)

    def _read(
        self,
        work: list[Work],
        spans: list[Span],
        choice: Choice,
        uncommitted: kvjax.Step | None = None,
    ) -> None:
        """Wait for a step's tokens, and give them to the requests and the manager."""
        if spans:
            self._read_prompt_scores(spans, np.asarray(choice.prompt_logprobs))
        accepted, live = [], []
        for item, row in zip(work, choice.read(), strict=False):
            item.job.num_unread -= item.chooses
            # With overlap, a request runs for one step past its stop token.
            wanted = item.chooses and item.job.request.finish_reason is None
            accepted.append(self._accept(item, row) if wanted else 0)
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

    def _read_prompt_scores(self, spans: list[Span], logprobs: np.ndarray) -> None:
        for span in spans:
            is_finite = np.isfinite(logprobs[span.rows])
            if not is_finite.all():
                self._refuse_logits(span.request, span.position + int(is_finite.argmin()) + 1)
            span.record(logprobs)

    def _accept(self, item: Work, row: ChosenRow) -> int:
        """Take the model's tokens for as long as the drafts foresaw them; count those drafts."""
        token_ids, logprobs, tempered, sampled = row
        request, first = item.job.request, len(token_ids) - 1 - len(item.drafts)
        for count, draft in enumerate([*item.drafts, None]):
            token = token_ids[first + count]
            if not math.isfinite(logprobs[first + count]):
                self._refuse_logits(request, len(request.prompt_ids) + len(request.token_ids))
            # In this order, an interrupt cannot leave a token without its log-probabilities.
            request.logprobs.append(logprobs[first + count])
            request.tempered_logprobs.append(tempered[first + count])
            request.sampled_logprobs.append(sampled[first + count])
            request.token_ids.append(token)
            request.finish_reason = reason_to_finish(request)
            if request.finish_reason or token != draft:
                break
        self.stats.generated_tokens += count + 1
        self.stats.drafted_tokens += len(item.drafts)
        self.stats.accepted_tokens += count
        return count

    def _refuse_logits(self, request: Request, num_tokens: int) -> NoReturn:
        """Say why the logits are not finite. If the model is the cause, the request ends."""
        self._runner.cache.check(self.manager)
        request.finish_reason = "cancelled"
        raise kvjax.KVJaxError(
            f"The logits after {num_tokens} tokens of a request are not finite, so it was "
            "cancelled. Check the weights for NaN; if the model or its KV is in float16 or fp8, "
            "use a type with a wider range."
        )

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
        if isinstance(version, bool) or not isinstance(version, str | bytes | Integral | None):
            raise kvjax.InvalidArgumentError(
                f"version must be a string, not {type(version).__name__}."
            )
        with self._changing():
            self._drain()
            self._update = weights, version
            self._finish_update()
            if recompute:
                self._scheduler.restart_running()

    def _finish_update(self) -> None:
        """Change the weights and their version together, or KV is stored under the wrong one."""
        if self._update is not None:
            self._runner.weights, version = self._update
            self.manager.invalidate(version)
            self._update = None

    def warm_up(
        self, *, sampled: bool = False, prompt_logprobs: bool = False, progress: bool | None = None
    ) -> None:
        """Compile every shape of step now, several at a time.

        Args:
            sampled: Also for temperatures above zero.
            progress: Whether to show a progress bar on stderr. By default, if that is a terminal.
        """
        console = Console(stderr=True)
        is_shown = console.is_terminal if progress is None else progress
        with self._changing():
            self._drain()
            if self.tiers:
                self._runner.cache = self.tiers.warm_up(self._runner.cache)
            steps, total = self._runner.warm_up(sampled, prompt_logprobs), len(self.plan.buckets)
            for _ in track(steps, "Compiling", total, console=console, disable=not is_shown):
                pass

    def backends(self) -> dict[str, tuple[str, ...]]:
        """The back end of each kernel, in the largest decode and prefill steps."""
        self._recover()
        found: dict[str, set[str]] = {}
        largest = {bucket.kind: bucket for bucket in self.plan.buckets}
        for kind in ("decode", "extend"):
            for op, names in self._runner.backends(largest[kind]).items():
                found.setdefault(op, set()).update(names)
        return {op: tuple(sorted(names)) for op, names in sorted(found.items())}

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Surrounds every change of state, so that the next call knows if one was broken off."""
        self._recover()
        self._needs_recovery = True
        try:
            with clean_interrupts():
                yield
        except kvjax.TooManySequencesError:
            self._needs_recovery = False  # The caller's own sequences hold every row.
            raise
        self._needs_recovery = False

    def _recover(self) -> None:
        """Trust nothing but the requests' tokens. If this is broken off too, it runs again."""
        if not self._needs_recovery:
            return
        self._in_flight = None
        self.manager.reset()
        with clean_interrupts():
            self._runner.replace_cache()
        self._finish_update()
        self._scheduler.start_over()
        self._needs_recovery = False

    def _abandon(self, requests: Iterable[Request]) -> None:
        """Cancel requests without a recovery. If one is due, it will drop them from the queues."""
        for request in requests:
            if self._needs_recovery:
                request.finish_reason = request.finish_reason or "cancelled"
            else:
                self.cancel(request)

    def _make_requests(
        self, prompt_ids: TokenIds, sampling: Sampling | None, salt: str | None
    ) -> list[Request]:
        prompt, sampling = self._check(prompt_ids), sampling or Sampling()
        if not isinstance(salt, str | None):
            raise kvjax.InvalidArgumentError(f"salt must be a string, not {type(salt).__name__}.")
        limit = min(sampling.max_new_tokens, self.plan.context_len - len(prompt))
        sampling = dataclasses.replace(sampling, max_new_tokens=limit)
        scores: list[float] | None = [] if sampling.prompt_logprobs else None
        seeds = sample_seeds(sampling)
        return [Request(prompt, sampling, seed, salt, prompt_logprobs=scores) for seed in seeds]

    def _check(self, prompt_ids: TokenIds) -> np.ndarray:
        self._recover()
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


def _with_calibration(cache: kvjax.KVCache, model: Llama) -> kvjax.KVCache:
    """The cache with the checkpoint's fp8 scales, unless the caller has given it others."""
    if model.kv_scales is None:
        return cache
    scales = [pool.scales for pool in cache.pools if pool.scales is not None]
    if not scales or any((each != 1).any() for each in scales):
        return cache
    return cache.with_scales(*np.array(model.kv_scales))


def _never(seq: kvjax.Sequence) -> bool:
    return False
