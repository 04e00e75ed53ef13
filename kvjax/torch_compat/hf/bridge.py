"""Connects a transformers model to a cache, its manager and its tiers."""

import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from kvjax.errors import InvalidArgumentError, SequenceError, UnsupportedError
from kvjax.manager import CacheManager
from kvjax.planning import ModelSpec
from kvjax.planning.dtypes import UNQUANTIZED, canonical_dtype
from kvjax.pools.checks import check_type
from kvjax.pools.device import plan as make_plan
from kvjax.prefix.identity import Label, namespace
from kvjax.tiers import Storage, Tiers
from kvjax.torch_compat.device_pages import TorchPages
from kvjax.torch_compat.hf import calls
from kvjax.torch_compat.hf.caches import PagedCache, PagedEncoderDecoderCache
from kvjax.torch_compat.hf.grid import Grid
from kvjax.torch_compat.hf.rows import Backing, Rows
from kvjax.torch_compat.views import TorchKVCache

_DEFAULT_MEMORY = "1GiB"


class _Running(NamedTuple):
    cache: PagedCache
    call: calls.Call


class TransformersBridge:
    """Gives a transformers model prefix reuse across calls, and the lower tiers.

    Pass `new_cache()` to each `generate`. Until `close`, two hooks on the model show the manager
    the token ids of calls that have such a cache, and cut off the tokens that it has already.
    Other calls are left alone. It is for inference, from one thread at a time.

    Args:
        views: A cache for a plan of this model. It may be leased from a JAX engine.
        tiers: Made with `device_pages=TorchPages(views)`.
    """

    def __init__(
        self, model: Any, views: TorchKVCache, manager: CacheManager, *, tiers: Tiers | None = None
    ) -> None:
        check_type("views", views, TorchKVCache, "TorchKVCache.create or Lease.views")
        check_type("manager", manager, CacheManager, "kvjax.CacheManager")
        _check_plan(_spec_of(model), views, manager)
        self._model, self._backing = model, Backing(views, manager, tiers)
        # Only the decoder is shown the encoder's output in every kind of call.
        self._module = model.get_decoder() if model.config.is_encoder_decoder else model
        self._parameters = list(inspect.signature(self._module.forward).parameters)
        self._batches: dict[weakref.ref[PagedCache], Rows] = {}
        self._running: _Running | None = None
        self._owns_tiers = False
        self._backing.sync()
        self._undo: list[Callable[[], None]] = [
            self._module.register_forward_pre_hook(self._before, with_kwargs=True).remove,
            self._module.register_forward_hook(self._after, always_call=True).remove,
            *(self._watch(each) for each in model.modules() if hasattr(each, "expand_kv")),
        ]

    @classmethod
    def create(
        cls,
        model: Any,
        memory: int | str | None = None,
        *,
        host_memory: int | str | None = None,
        storage: str | os.PathLike[str] | Storage | None = None,
        weight_version: Label = None,
        **plan_options: Any,
    ) -> Self:
        """Plan and allocate a cache on the model's device, in the model's dtype.

        Args:
            memory: Its size; 1 GiB with neither this nor `max_total_tokens`.
            host_memory: The size of a host tier.
            storage: A folder, a Valkey or Redis URL, or a `Storage`. It needs a `weight_version`
                that names the weights.
            plan_options: Those of `kvjax.plan`.
        """
        spec, options = _spec_of(model), dict(plan_options)
        if options.get("kv_dtype", "auto") == "auto":
            options["kv_dtype"] = model.dtype
        options.setdefault("platform", "gpu" if model.device.type == "cuda" else "cpu")
        if any(getattr(layer.attention, "index_head_dim", 0) for layer in spec.layers):
            options.setdefault(
                "nsa_fp8_index", canonical_dtype(options["kv_dtype"]) not in UNQUANTIZED
            )
        if memory is None and options.get("max_total_tokens") is None:
            memory = _DEFAULT_MEMORY
        plan = make_plan(spec, memory, **options)
        manager = CacheManager(plan, weight_version=weight_version)
        views, tiers = TorchKVCache.create(plan, device=model.device), None
        if host_memory is not None or storage is not None:
            tiers = Tiers(
                manager,
                views,
                host_memory=host_memory,
                storage=storage,
                prefetch_policy="wait_complete",
                prefetch_threshold=1,
                device_pages=TorchPages(views),
            )
        bridge = cls(model, views, manager, tiers=tiers)
        bridge._owns_tiers = True
        return bridge

    @property
    def views(self) -> TorchKVCache:
        return self._backing.views

    @property
    def keyword(self) -> str:
        """The argument in which this model takes its cache, under this release of transformers."""
        names = ("cache", "cache_params")
        return next((name for name in names if name in self._parameters), "past_key_values")

    @property
    def manager(self) -> CacheManager:
        """For `stats()`, and for `invalidate()` when the weights change."""
        self._release_dropped()
        return self._backing.manager

    def new_cache(self, *, salt: Label = None, adapter: Label = None) -> PagedCache:
        """An empty transformers `Cache` for one batch. `salt` and `adapter` are `admit`'s."""
        if not self._undo:
            raise SequenceError("This bridge is closed. Make a new one.")
        namespace(salt, adapter, None)
        rows = Rows(self._backing, {"salt": salt, "adapter": adapter})
        kind = PagedEncoderDecoderCache if self._model.config.is_encoder_decoder else PagedCache
        cache = kind(rows, self._model)
        self._batches[weakref.ref(cache)] = rows
        return cache

    def close(self) -> None:
        """Unhook the model, release every cache's rows, and finish writing to the lower tiers."""
        if not self._undo:
            return
        while self._undo:
            self._undo.pop()()
        while self._batches:
            self._batches.popitem()[1].release()
        views, _, tiers = self._backing
        if tiers is not None:
            tiers.flush(views)
            if self._owns_tiers:
                tiers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"TransformersBridge({type(self._model).__name__}, {self.manager!r})"

    def _release_dropped(self) -> None:
        # Not from a finalizer, which could run in the middle of a call to the manager.
        for ref in [ref for ref in self._batches if ref() is None]:
            self._batches.pop(ref).release()

    def _is_mine(self, value: object) -> bool:
        return isinstance(value, PagedCache) and value._rows.backing is self._backing

    def _before(self, _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._after(None, None, None)  # An interrupt skips the hook after a call.
        kwargs = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        keyword = next((name for name, value in kwargs.items() if self._is_mine(value)), None)
        if keyword is None:
            return None
        if self._module.training:
            raise UnsupportedError("Cached KV carries no gradient or dropout. Call model.eval().")
        self._release_dropped()
        cache = kwargs[keyword]
        rows, takes_positions = cache._rows, "position_ids" in self._parameters
        call = calls.read_call(kwargs, self._model.config, rows.width, rows.pads)

        def run_alone(row: int, grid: Grid) -> None:
            inputs = {keyword: cache, "use_cache": True, **calls.encoder_inputs(kwargs, row)}
            inputs["input_ids"] = grid.batch.token_ids[None].to(kwargs["input_ids"].device)
            if takes_positions:
                inputs["position_ids"] = grid.batch.positions[None].to(inputs["input_ids"].device)
            if "logits_to_keep" in self._parameters:
                inputs["logits_to_keep"] = 1
            cache._load(grid)
            with torch.no_grad():
                self._module.forward(**inputs)
            cache._store(grid)
            rows.commit()

        self._running = _Running(cache, call)
        grid = rows.start(call, lambda row: calls.encoder_identity(kwargs, row), run_alone)
        cache._load(grid)
        return (), calls.last_columns(kwargs, call, grid.num_new, takes_positions)

    def _after(self, _: Any, args: Any, output: Any) -> None:
        """Commit the call, or roll it back: torch passes no output if it or `_before` raised."""
        if self._running is None:
            return
        (cache, call), self._running = self._running, None
        rows = cache._rows
        try:
            if output is not None:
                cache._store(rows.running())
                rows.commit()
                rows.width, rows.pads = call.width, call.pads
                return
        except BaseException:
            rows.roll_back()
            raise
        rows.roll_back()

    def _watch(self, attention: Any) -> Callable[[], None]:
        """Note the latents that an MLA layer expands, in case it then caches the result."""
        expand, before = attention.expand_kv, vars(attention).get("expand_kv")

        def watched(latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
            if self._running is not None:
                cache, layer = self._running.cache, attention.layer_idx
                if (layer, "attention") in cache._rows.running().unwritten:
                    vars(cache.layers[layer])["latents"] = latent, rope, expand
            return expand(latent, rope)

        attention.expand_kv = watched
        return lambda: (
            setattr(attention, "expand_kv", before) if before else delattr(attention, "expand_kv")
        )


def _spec_of(model: Any) -> ModelSpec:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise InvalidArgumentError(f"model must be a transformers model, not {type(model)}.")
    return ModelSpec.from_hf(model.config)


def _check_plan(spec: ModelSpec, views: TorchKVCache, manager: CacheManager) -> None:
    plan = views.plan
    if manager.plan != plan:
        raise InvalidArgumentError("The cache and the manager have different plans.")
    if plan.tp > 1 or plan.pp > 1 or plan.draft is not None:
        raise UnsupportedError("A transformers model needs a plan without tp, pp or a draft model.")
    if plan.spec is None or plan.spec.layers != spec.layers:
        raise InvalidArgumentError(f"The plan is for {plan.spec}, and the model is {spec}.")
