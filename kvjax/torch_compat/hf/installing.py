"""Makes `generate` take a bridge's caches where it would have made one of transformers' own."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from kvjax.errors import UnsupportedError
from kvjax.prefix.identity import Label
from kvjax.torch_compat.hf.caches import PagedCache
from kvjax.torch_compat.hf.overrides import Override
from kvjax.torch_compat.hf.rows import Rows
from kvjax.torch_compat.hf.runner import Runner

_METHOD = "_prepare_cache_for_generation"
_ARGUMENTS = (
    "generation_config",
    "model_kwargs",
    "generation_mode",
    "batch_size",
    "max_cache_length",
)
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample", "assisted_generation")


class Installation:
    """Stands in for the method in which `generate` makes its cache. The model keeps it alive."""

    def __init__(self, runner: Runner, salt: Label) -> None:
        model = runner.model
        self._runner, self._salt = runner, salt
        self._promised: weakref.WeakKeyDictionary[PagedCache, tuple[int, int]] = (
            weakref.WeakKeyDictionary()
        )
        """The rows of each living cache, and the slots that they may come to fill."""
        self._is_active = True
        own = getattr(type(model), _METHOD, None)
        if own is None or not set(_ARGUMENTS) <= inspect.signature(own).parameters.keys():
            raise UnsupportedError(
                f"{type(model).__name__} does not make its cache as transformers' generate does. "
                "Pass a new_cache() to each call."
            )
        if isinstance(earlier := vars(model).get(_METHOD), Override):
            earlier.handler.close()  # type: ignore[attr-defined]
        self._undo = Override.install(model, _METHOD, self)

    def close(self) -> None:
        self._is_active = False
        self._undo()

    def __call__(self, model: Any, prepare: Callable[..., Any], args: tuple, kwargs: Any) -> Any:
        given = inspect.signature(prepare).bind(*args, **kwargs).arguments
        config, inputs, mode, batch_size, length = (given[name] for name in _ARGUMENTS)
        runner = self._runner
        keyword = runner.passes.keyword
        was_given = inputs.get(keyword) is not None
        result = prepare(*args, **kwargs)
        is_plain = type(inputs.get(keyword)) in (DynamicCache, EncoderDecoderCache)
        is_asked_for = was_given or config.cache_implementation not in (None, "dynamic")
        if is_plain and self._is_active and not (is_asked_for or config.is_assistant):
            num_rows = batch_size * max(config.num_beams or 1, config.num_return_sequences or 1)
            if (cache := self._new_cache(mode, num_rows, length)) is not None:
                cache.fallback, inputs[keyword] = inputs[keyword], cache
        return result

    def _new_cache(self, mode: Any, num_rows: int, length: int) -> PagedCache | None:
        """Only for a call that is sure of room, since it could not change caches halfway."""
        runner, plan = self._runner, self._runner.backing.plan
        num_slots = num_rows * -(-length // plan.page_size) * plan.page_size
        with runner.backing.lock:
            wanted = zip((num_rows, num_slots), *self._promised.values(), strict=True)
            all_rows, all_slots = map(sum, wanted)
            if not runner.abilities.splits:
                reason = "the model gives other results when a prompt comes in parts"
            elif mode not in _MODES:
                reason = "its way of decoding is not known"
            elif length > plan.context_len:
                reason = f"it may grow past context_len={plan.context_len}"
            elif all_rows > plan.max_running_requests:
                reason = f"its rows would exceed max_running_requests={plan.max_running_requests}"
            elif plan.max_total_tokens and all_slots > plan.max_total_tokens:
                reason = f"it may outgrow the pool's {plan.max_total_tokens} tokens"
            else:
                cache = runner.cache_for(Rows(runner.backing, self._salt))
                self._promised[cache] = num_rows, num_slots
                return cache
            runner.report(reason)
            return None
