"""Runs one call of a model over a cache's rows, as one forward pass or several."""

import contextlib
import contextvars
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from kvjax.torch_compat.hf import calls
from kvjax.torch_compat.hf.caches import Owner, PagedCache, PagedEncoderDecoderCache
from kvjax.torch_compat.hf.overrides import Override
from kvjax.torch_compat.hf.rows import Pass, Rows

_running: contextvars.ContextVar[PagedCache | None] = contextvars.ContextVar("cache", default=None)


class Passes:
    """Takes over the forward calls of a model that carry an owner's cache, until it is dropped."""

    def __init__(self, model: Any) -> None:
        self.model = model
        # Only the decoder is shown the encoder's output in every kind of call.
        self.module = model.get_decoder() if model.config.is_encoder_decoder else model
        self.parameters = list(inspect.signature(self.module.forward).parameters)
        names = (name for name in ("cache", "cache_params") if name in self.parameters)
        self.keyword = next(names, "past_key_values")
        undo = [Override.install(self.module, "forward", _forward)]
        for module in self.module.modules():
            if hasattr(module, "expand_kv"):
                undo.append(Override.install(module, "expand_kv", _expand_kv))
        self.close = weakref.finalize(self, lambda: [each() for each in undo])

    def new_cache(self, rows: Rows, owner: Owner) -> PagedCache:
        is_pair = self.model.config.is_encoder_decoder
        return (PagedEncoderDecoderCache if is_pair else PagedCache)(rows, owner, self._unsliding)

    @functools.cached_property
    def _unsliding(self) -> set[int]:
        """The layers for which transformers' own cache keeps all tokens."""
        slides = DynamicCache(config=self.model.config).is_sliding
        return {layer for layer, is_sliding in enumerate(slides) if not is_sliding}

    def run(
        self,
        cache: PagedCache,
        forward: Callable[..., Any],
        kwargs: dict[str, Any],
        call: calls.Call,
        *,
        add_positions: bool,
        for_row: Callable[[int], contextlib.AbstractContextManager] = contextlib.nullcontext,
    ) -> Any:
        """Returns the model's output. A call that raises leaves the cache as it was.

        Args:
            add_positions: Whether to give the last pass `position_ids` if the call has none.
            for_row: Surrounds each pass in which one row runs alone.
        """
        rows, device, width = cache.rows, kwargs["input_ids"].device, cache.rows.width

        def run_pass(begun: Pass, inputs: dict[str, Any]) -> Any:
            if begun.grid is not None:
                cache.load(begun.grid)
            output = forward(**{**inputs, "use_cache": True})
            cache.check_written(begun)
            return output

        def run_alone(row: int, begun: Pass) -> None:
            grid = begun.grid
            assert grid is not None
            inputs = {self.keyword: cache, **calls.encoder_inputs(kwargs, row)}
            inputs["input_ids"] = grid.batch.token_ids[None].to(device)
            if "position_ids" in self.parameters:
                inputs["position_ids"] = grid.batch.positions[None].to(device)
            if "logits_to_keep" in self.parameters:
                inputs["logits_to_keep"] = 1
            with torch.no_grad(), for_row(row):
                run_pass(begun, inputs)
            rows.commit(cache.store_states)

        token = _running.set(cache)
        try:
            encoder = functools.partial(calls.encoder_identity, kwargs)
            begun = rows.start(call, encoder, run_alone, cache.store_states)
            add_positions &= "position_ids" in self.parameters
            output = run_pass(begun, calls.last_columns(kwargs, call, begun.num_new, add_positions))
            rows.finish(call, cache.store_states)
        except BaseException:
            rows.roll_back(width)
            raise
        finally:
            _running.reset(token)
        return output


def _forward(module: Any, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    for value in (*args, *kwargs.values()):
        is_ours = isinstance(value, PagedCache) and value.owner.module is module
        # If another library wrapped the forward between two bridges, a call comes by here twice.
        if is_ours and _running.get() is not value:
            names = value.owner.parameters
            return value.owner.run(value, forward, dict(zip(names, args, strict=False), **kwargs))
    return forward(*args, **kwargs)


def _expand_kv(
    attention: Any, expand: Callable[..., Any], args: tuple[Tensor, ...], kwargs: dict[str, Any]
) -> Any:
    """Note the latents that an MLA layer expands, in case it then caches the result."""
    cache = _running.get()
    if cache is not None and (attention.layer_idx, "attention") in cache.rows.running().unwritten:
        vars(cache.layers[attention.layer_idx])["latents"] = (*args, *kwargs.values(), expand)
    return expand(*args, **kwargs)
