"""Decides, for each call, under which name its KV is cached and whether it may be shared at all."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.planning import ModelSpec
from kvjax.planning.dtypes import canonical_dtype
from kvjax.planning.plans import Plan
from kvjax.torch_compat.hf.calls import TOKEN_TYPES, Call, unknown_options
from kvjax.torch_compat.hf.fingerprint import Snapshot, config_fields
from kvjax.torch_compat.hf.grid import check_no_gradient
from kvjax.torch_compat.hf.probe import Abilities


class ModelIdentity:
    """Follows a model as its config, settings and weights change, and names each state of it."""

    def __init__(self, model: Any, module: torch.nn.Module) -> None:
        self._model, self._module = model, module
        self._config, self.spec = config_fields(model.config), _spec_of(model.config)
        self._stamp: list[Any] = []
        self.digest = ""

    def update(self, read_weights: bool) -> Snapshot:
        """Without `read_weights`, they are read only if a cheap look shows that something moved."""
        if (config := config_fields(self._model.config)) != self._config:
            self.spec, self._config, self._stamp = _spec_of(self._model.config), config, []
        snapshot = Snapshot(self._module)
        stamp = snapshot.stamp()
        if read_weights or stamp != self._stamp:
            self.digest, self._stamp = f"{self.spec.config_digest}+{snapshot.digest()}", stamp
        return snapshot


def check_fits(plan: Plan, spec: ModelSpec) -> None:
    if plan.tp > 1 or plan.pp > 1 or plan.draft is not None:
        raise UnsupportedError("A transformers model needs a plan without tp, pp or a draft model.")
    if plan.spec is None or plan.spec.layers != spec.layers:
        raise InvalidArgumentError(
            f"The plan is for {plan.spec}, and the model is {spec}. Make a bridge from the model's "
            "present config."
        )


def check_dtype(plan: Plan, was: torch.dtype, dtype: torch.dtype) -> None:
    """A pool that was exact for the model must not start to round in silence."""
    if dtype != was and plan.kv_dtype == canonical_dtype(was) != "float32":
        raise UnsupportedError(
            f"The model has become {dtype}, which this bridge's {plan.kv_dtype} pool would round. "
            "Make a new bridge."
        )


def check_is_evaluating(snapshot: Snapshot) -> None:
    if any(module.training for module in snapshot.mode_dependent):
        raise UnsupportedError("Cached KV carries no gradient or dropout. Call model.eval().")


def check_wants_no_gradient(snapshot: Snapshot, kwargs: dict[str, Any]) -> None:
    if torch.is_grad_enabled():
        given = (value for value in kwargs.values() if isinstance(value, torch.Tensor))
        check_no_gradient(*snapshot.tensors.values(), *given)


def adds_positions(abilities: Abilities, call: Call) -> bool:
    """Whether counting each row's tokens from 0 is what the model does without `position_ids`."""
    return abilities.counts_padded_positions if call.is_padded else abilities.counts_positions


def obstacle(
    abilities: Abilities, spec: ModelSpec, call: Call, kwargs: dict[str, Any]
) -> str | None:
    """Why a row might not get the KV that it would get alone, in parts or in a longer prompt."""
    if not (abilities.splits and spec.causal):
        return "the model gives other results when a prompt comes in parts"
    if call.is_padded and not abilities.ignores_padding:
        return "padding changes the model's results"
    if kwargs.get("position_ids") is None and not adds_positions(abilities, call):
        return "without position_ids, the model does not count each row's tokens from 0"
    has_types = any(kwargs.get(name) is not None for name in TOKEN_TYPES)
    if has_types and not abilities.ignores_token_types:
        return "token types change the model's results"
    # The longest row sets the rope of all. At exactly this length, an earlier call's may stay.
    if spec.fixed_rope_len is not None and call.longest >= spec.fixed_rope_len:
        return f"from {spec.fixed_rope_len} tokens on, the model's rope depends on the length"
    if names := unknown_options(kwargs):
        return f"what {', '.join(names)} does to the KV is not known"
    return None


def with_identities(
    call: Call, digest: str | None, device: torch.device, adapter_names: list[str] | None
) -> Call:
    """Name what computes each row. `digest` is None for the model that the plan was made for."""
    if adapter_names is not None and len(adapter_names) != len(call.ids):
        raise InvalidArgumentError(
            f"There are {len(adapter_names)} adapter_names for {len(call.ids)} rows."
        )
    kind = device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    adapters: Sequence[str | None] = adapter_names or [None for _ in call.ids]
    parts = [(digest, autocast, name) for name in adapters]
    names = tuple(None if each == (None, None, None) else repr(each) for each in parts)
    return dataclasses.replace(call, identities=names)


def _spec_of(config: Any) -> ModelSpec:
    """Images are refused, so layers that attend to an image alone, as Mllama's do, hold nothing."""
    spec = ModelSpec.from_hf(config)
    if any(layer.extra_roles for layer in spec.layers):
        raise UnsupportedError(
            f"A {config.model_type} model pools or indexes its keys in a cache of its own, which "
            "the bridge does not stand in for. Use transformers' cache, or TorchKVCache."
        )
    if config.is_encoder_decoder:
        return spec
    layers = tuple(dataclasses.replace(layer, cross_attention=None) for layer in spec.layers)
    return dataclasses.replace(spec, layers=layers, max_encoder_len=0)
