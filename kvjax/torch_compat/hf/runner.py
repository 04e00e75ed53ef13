"""What a bridge and its caches share. It lives, with the pool, as long as any of them does."""

import dataclasses
import functools
import logging
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kvjax.errors import (
    CapacityError,
    ConcurrentUseError,
    InvalidArgumentError,
    SequenceError,
    UnsupportedError,
)
from kvjax.torch_compat.hf import calls, sharing
from kvjax.torch_compat.hf.backing import Backing
from kvjax.torch_compat.hf.caches import PagedCache
from kvjax.torch_compat.hf.fingerprint import Snapshot
from kvjax.torch_compat.hf.hooks import HookActedError, Hooks
from kvjax.torch_compat.hf.passes import Passes
from kvjax.torch_compat.hf.probe import Abilities
from kvjax.torch_compat.hf.rows import Rows
from kvjax.torch_compat.hf.watch import Watch

_log = logging.getLogger("kvjax.torch")

_REFUSALS = (CapacityError, ConcurrentUseError, InvalidArgumentError, UnsupportedError)
_MAX_REPORTS = 32
_HOOK_ACTS = "a hook changes a module's input or output"


class _Look(NamedTuple):
    """What was seen of the model at a call. It serves later ones while `watch` finds no change."""

    digest: str
    device: torch.device
    snapshot: Snapshot
    hooks: Hooks
    watch: Watch


class Runner:
    """Runs the calls that carry its caches, one at a time.

    Args:
        planned: The model's digest in the state that the plan and the manager stand for, if any.
            KV of every other state is cached under that state's digest.
    """

    def __init__(
        self,
        passes: Passes,
        identity: sharing.ModelIdentity,
        abilities: Abilities,
        backing: Backing,
        planned: str | None,
    ) -> None:
        self.model, self.module, self.passes = passes.model, passes.module, passes
        self.parameters = passes.parameters
        self.backing, self._identity, self.abilities = backing, identity, abilities
        self._planned, self._dtype = planned, self.model.dtype
        self._batches: dict[weakref.ref[PagedCache], Rows] = {}
        self.is_closed = False
        self._idle_hooks: set[Any] = set()
        """The code of hooks that have left a whole prompt alone."""
        self._acting_hooks: set[Any] = set()
        """The code of hooks that have changed something."""
        self._reported: set[str] = set()

    def cache_for(self, rows: Rows) -> PagedCache:
        with self.backing.lock:
            self.check_open()
            cache = self.passes.new_cache(rows, self)
            self._batches[weakref.ref(cache)] = rows
            # Unlike a weak reference's callback, this does not run while Python shuts down.
            weakref.finalize(cache, rows.shrink).atexit = False
            return cache

    @torch.compiler.disable
    def run(self, cache: PagedCache, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        fallback, cache.fallback = cache.fallback, None
        try:
            return self._run_in_turn(cache, forward, kwargs)
        except _REFUSALS as error:
            if fallback is None:
                raise
            self.report(f"it was refused: {str(error).rstrip('.')}")
        # `generate` goes on with whichever cache the output holds.
        return forward(**{**kwargs, self.passes.keyword: fallback})

    def report(self, reason: str) -> None:
        if reason not in self._reported and len(self._reported) < _MAX_REPORTS:
            self._reported.add(reason)
            _log.warning("A call reuses no KV and leaves none for others, because %s.", reason)

    def _run_in_turn(
        self, cache: PagedCache, forward: Callable[..., Any], kwargs: dict[str, Any]
    ) -> Any:
        with self.backing.lock:
            self.check_open()
            if self.backing.is_running:
                raise ConcurrentUseError(
                    "A call with one of this bridge's caches was made from inside another. Make "
                    "the inner one without such a cache."
                )
            self.release_dropped()
            self.backing.is_running = True
            try:
                return self._run(cache, forward, kwargs)
            finally:
                self.backing.is_running = False

    def release_dropped(self) -> None:
        """Not from a finalizer, which could run in the middle of a call to the manager."""
        with self.backing.if_free() as is_free:  # A reader of statistics need not wait for a call.
            for ref in [ref for ref in self._batches if ref() is None] if is_free else ():
                self._batches.pop(ref).release()

    def close(self) -> None:
        self.is_closed = True
        self.passes.close()
        while self._batches:
            self._batches.popitem()[1].release()

    def check_open(self) -> None:
        if self.is_closed:
            raise SequenceError("This bridge is closed. Make a new one.")

    def _run(self, cache: PagedCache, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        rows, plan = cache.rows, self.backing.plan
        # With use_cache=False, `generate` passes all the tokens at every step.
        starts_over = kwargs.get("use_cache") is False
        past, pads = (0, None) if starts_over else (rows.width, rows.pads)
        call = calls.read_call(kwargs, self.model.config, past, pads)
        is_prompt = call.ids.shape[1] > 1
        digest, device, snapshot, hooks, _ = self._look(cache, read_weights=is_prompt or not past)
        sharing.check_wants_no_gradient(snapshot, kwargs)
        if self.abilities.splits:
            calls.check_positions(kwargs.get("position_ids"), call)
        elif past and is_prompt:
            raise UnsupportedError(
                f"{type(self.model).__name__} gives other results when a prompt comes in parts. "
                "Pass the whole conversation to a new_cache()."
            )
        name = None if digest == self._planned else digest
        call = sharing.with_identities(call, name, device, hooks.adapter_names)
        if starts_over:
            rows.release()
        obstacle = sharing.obstacle(self.abilities, self._identity.spec, call, kwargs)
        if hooks.has_unobservable:
            obstacle = "a global hook or a module's replaced method may change the KV"
        elif hooks.codes & self._acting_hooks:
            obstacle = _HOOK_ACTS
        elif past and call.identities != rows.identities:
            obstacle = "the model has changed since this cache was filled"
        run = functools.partial(
            self.passes.run,
            cache,
            forward,
            kwargs,
            add_positions=sharing.adds_positions(self.abilities, call),
            for_row=hooks.for_row,
        )
        if obstacle is None:
            try:
                output = self._run_watched(run, call, hooks) if hooks.codes else run(call)
            except HookActedError as error:
                self._acting_hooks |= error.codes
                obstacle = _HOOK_ACTS
            else:
                if is_prompt and not past:
                    self._idle_hooks |= hooks.codes
                if is_prompt or (self.backing.has_storage and call.ends_a_page(plan)):
                    self._store(rows, past)
                return output
        self.report(obstacle)
        return run(call.private())

    def _run_watched(self, run: Callable[..., Any], call: calls.Call, hooks: Hooks) -> Any:
        call = dataclasses.replace(call, has_hooks=True)
        with hooks.watching():
            # A new hook may act only on tokens that a hit would skip, so it sees them all.
            return run(call if hooks.codes <= self._idle_hooks else call.unsplit())

    def _look(self, cache: PagedCache, read_weights: bool) -> _Look:
        look = None if read_weights else cache.look
        if look is None or look.digest != self._identity.digest or not look.watch.is_unchanged():
            snapshot, plan = self._identity.update(read_weights), self.backing.plan
            sharing.check_is_evaluating(snapshot)
            sharing.check_fits(plan, self._identity.spec)
            sharing.check_dtype(plan, self._dtype, self.model.dtype)
            hooks = Hooks(self.module, snapshot.modules.values())
            watch = Watch(snapshot, self.model.config)
            look = _Look(self._identity.digest, self.model.device, snapshot, hooks, watch)
        cache.look = look
        return look

    def _store(self, rows: Rows, past: int) -> None:
        try:
            self.backing.store(rows.seqs)
        except BaseException:  # Such as Ctrl-C, while the store is slow.
            rows.keep_columns(past)
            raise
