"""Connects a transformers model to a cache, its manager and its tiers."""

import dataclasses
import os
import weakref
from typing import Any, NamedTuple, Self

import torch
from transformers import PreTrainedModel

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.manager import CacheManager
from kvjax.planning.dtypes import UNQUANTIZED, canonical_dtype, number_format
from kvjax.planning.plans import Plan
from kvjax.pools.checks import check_type
from kvjax.pools.device import plan as make_plan
from kvjax.prefix.identity import Label, namespace
from kvjax.tiers import Storage, Tiers
from kvjax.torch_compat.device_pages import TorchPages
from kvjax.torch_compat.hf.backing import Backing
from kvjax.torch_compat.hf.caches import PagedCache
from kvjax.torch_compat.hf.fingerprint import Snapshot, config_fields
from kvjax.torch_compat.hf.installing import Installation
from kvjax.torch_compat.hf.passes import Passes
from kvjax.torch_compat.hf.probe import Abilities, probe
from kvjax.torch_compat.hf.rows import Rows
from kvjax.torch_compat.hf.runner import Runner
from kvjax.torch_compat.hf.sharing import ModelIdentity, check_fits
from kvjax.torch_compat.views import TorchKVCache

_DEFAULT_MEMORY = "1GiB"


class _Probed(NamedTuple):
    settings: Any
    abilities: Abilities


# A bridge may be made for each lease of a cache, so these two outlast one.
_probed: weakref.WeakKeyDictionary[torch.nn.Module, _Probed] = weakref.WeakKeyDictionary()
_first_digests: weakref.WeakKeyDictionary[CacheManager, str] = weakref.WeakKeyDictionary()
"""For each manager, the model whose KV it caches under the names that a JAX engine uses too."""


class TransformersBridge:
    """Gives a transformers model prefix reuse across calls, and the lower tiers.

    Call `install()`, or pass `new_cache()` to each `generate`. Until the bridge is closed or
    dropped, it wraps the model's `forward`, to see the token ids of calls that have such a cache
    and to cut off those that are cached. Such calls run one at a time, from any thread. Other calls
    are left alone.

    Args:
        model: A transformers model, or a wrapper around one, such as PEFT's.
        views: A cache for a plan of this model. It may be leased from a JAX engine.
        tiers: Made with `device_pages=TorchPages(views)`.

    Raises:
        UnsupportedError: In a trial run, the model does not give its own results on this cache.
    """

    def __init__(
        self, model: Any, views: TorchKVCache, manager: CacheManager, *, tiers: Tiers | None = None
    ) -> None:
        check_type("views", views, TorchKVCache, "TorchKVCache.create or Lease.views")
        check_type("manager", manager, CacheManager, "kvjax.CacheManager")
        if manager.plan != views.plan:
            raise InvalidArgumentError("The cache and the manager have different plans.")
        passes, identity, abilities = _examine(model, views.plan)
        planned = None
        if manager in _first_digests or _is_as_planned(passes.model, views.plan):
            planned = _first_digests.setdefault(manager, identity.digest)
        backing = Backing(views, manager, tiers)
        backing.sync()
        self._runner = Runner(passes, identity, abilities, backing, planned)
        self._owns_tiers = False
        self._installation: Installation | None = None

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
            storage: A folder, a Valkey or Redis URL, or a `Storage`. It needs a `weight_version`.
            plan_options: Those of `kvjax.plan`.
        """
        passes, identity, abilities = _examine(model)
        passes.close()
        model, options = passes.model, dict(plan_options)
        # Through this digest, the keys of stored pages depend on the weights and their dtype.
        spec = dataclasses.replace(identity.spec, config_digest=identity.digest)
        if options.get("kv_dtype", "auto") == "auto":
            options["kv_dtype"] = model.dtype
        options.setdefault("fixed_state_pool", True)
        options.setdefault("platform", "gpu" if model.device.type == "cuda" else "cpu")
        if any(getattr(layer.attention, "index_head_dim", 0) for layer in spec.layers):
            options.setdefault("nsa_fp8_index", number_format(options["kv_dtype"]).is_quantized)
        if memory is None and options.get("max_total_tokens") is None:
            memory = _DEFAULT_MEMORY
        if not abilities.splits:  # No prefix can be reused, so there is nothing for a tier to keep.
            options["reuse"], host_memory, storage = False, None, None
        plan = make_plan(spec, memory, **options)
        manager = CacheManager(plan, weight_version=weight_version)
        _first_digests[manager] = identity.digest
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
        return self._runner.backing.views

    @property
    def tiers(self) -> Tiers | None:
        return self._runner.backing.tiers

    @property
    def keyword(self) -> str:
        """The argument in which this model takes its cache, under this release of transformers."""
        return self._runner.passes.keyword

    @property
    def manager(self) -> CacheManager:
        """For `stats()`."""
        self._runner.release_dropped()
        return self._runner.backing.manager

    def new_cache(self, *, salt: Label = None, adapter: Label = None) -> PagedCache:
        """An empty transformers `Cache` for one batch. `salt` and `adapter` are `admit`'s."""
        namespace(salt, adapter, None)
        return self._runner.cache_for(Rows(self._runner.backing, salt, adapter))

    def install(self, *, salt: Label = None) -> Self:
        """Give a `new_cache(salt=salt)` to each `generate` that has no cache, as in a pipeline.

        It lasts until `close()`, or until another bridge is installed on the model. A call that
        the bridge would refuse, or might not have room for, keeps transformers' own cache.
        """
        namespace(salt, None, None)
        with self._runner.backing.lock:
            self._runner.check_open()
            self._installation = Installation(self._runner, salt)
        return self

    def close(self) -> None:
        """Restore the model, release every cache's rows, and finish writing to the lower tiers."""
        with self._runner.backing.lock:
            if self._runner.is_closed:
                return
            if self._installation is not None:
                self._installation.close()
            self._runner.close()
            if self.tiers is not None:
                self.tiers.flush(self.views)
                if self._owns_tiers:
                    self.tiers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"TransformersBridge({type(self._runner.model).__name__}, {self.manager!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UnsupportedError("A bridge cannot be copied. Copy the model, and make it a new one.")


def _examine(model: Any, plan: Plan | None = None) -> tuple[Passes, ModelIdentity, Abilities]:
    passes = Passes(_unwrap(model))
    try:
        identity = ModelIdentity(passes.model, passes.module)
        if plan is not None:
            check_fits(plan, identity.spec)
        abilities = _abilities(passes, identity)
        identity.update(read_weights=True)
    except BaseException:
        passes.close()
        raise
    return passes, identity, abilities


def _abilities(passes: Passes, identity: ModelIdentity) -> Abilities:
    model = passes.model

    def settings() -> Any:
        return config_fields(model.config), model.dtype, Snapshot(passes.module).settings

    if model not in _probed or _probed[model].settings != settings():
        abilities = probe(passes, identity.spec)
        _probed[model] = _Probed(settings(), abilities)
    return _probed[model].abilities


def _unwrap(model: Any) -> Any:
    """The transformers model inside any wrappers. Their `generate` calls it directly."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        configs = getattr(module, "peft_config", {}).values()
        if any(config.is_prompt_learning for config in configs):
            raise UnsupportedError(
                "PEFT's prompt and prefix tuning add tokens that have no ids, by which prefixes "
                "are known. Use transformers' own cache."
            )
        if isinstance(module, PreTrainedModel):
            return module
    raise InvalidArgumentError(f"model must be a transformers model, not {type(model)}.")


def _is_as_planned(model: Any, plan: Plan) -> bool:
    """Whether the model can be the one that others who use this plan's manager run."""
    assert plan.spec is not None
    has_adapters = any(hasattr(module, "active_adapter") for module in model.modules())
    dtype = plan.kv_dtype if plan.kv_dtype in UNQUANTIZED else plan.spec.dtype
    return not has_adapters and canonical_dtype(model.dtype) == dtype
