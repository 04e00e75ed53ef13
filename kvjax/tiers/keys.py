"""Storage keys: a page's chained digest, bound to all else that decides its bytes.

A binding has two halves. Its *base* covers the weights and the layout of pages, and is hashed into
each key. Its *mask* covers how the model computes, and is XORed onto the key, so that the key which
a page has without a mask can be found again. docs/storage-format.md specifies both: changing either
loses stored pages.
"""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvjax.planning.formats import MLA
from kvjax.planning.layers import LayerSpec
from kvjax.planning.plans import Plan, Route
from kvjax.planning.spec import ModelDigest, ModelSpec
from kvjax.prefix.identity import Label, encode_label
from kvjax.tiers.page_format import PageFormat
from kvjax.tiers.values import VERSION

NO_MASK = bytes(32)


def binding(
    plan: Plan, weight_version: Label, formats: Sequence[PageFormat], scales: Sequence[np.ndarray]
) -> bytes:
    """The base and then the mask. The sizes of the pools have no part in them."""
    facts = _computation(plan, weight_version) | _structure(plan, weight_version)
    return _base(plan, weight_version, formats, scales) + (_digest(facts) if facts else NO_MASK)


def needs_migration(plan: Plan, weight_version: Label) -> bool:
    """Whether only the user can tell that pages without a mask were computed as `plan` says."""
    return bool(_computation(plan, weight_version))


def split(bound: bytes) -> tuple[bytes, bytes]:
    """The base and the mask of a binding."""
    return bound[:32], bound[32:]


def masked(key: bytes, mask: bytes) -> bytes:
    """Puts a mask on a key, or takes it off again."""
    return (int.from_bytes(key) ^ int.from_bytes(mask)).to_bytes(32)


def page_key(bound: bytes, group: int, digest: bytes) -> bytes:
    base, mask = split(bound)
    return masked(hashlib.sha256(base + group.to_bytes(4, "little") + digest).digest(), mask)


def _base(
    plan: Plan, weight_version: Label, formats: Sequence[PageFormat], scales: Sequence[np.ndarray]
) -> bytes:
    """It covers all groups, since what a layer stores depends on the precision of those before."""
    facts = {
        "format": VERSION,
        "model": plan.model_id,
        "model_dtypes": [spec.dtype for spec in plan.specs],
        "weights": encode_label(weight_version, "weight_version").hex(),
        "page_size": plan.page_size,
        "pair_keys": plan.pair_keys,
        "stage": [plan.pp_rank, plan.pp],
        "scales": [np.asarray(array, "<f4").tobytes().hex() for array in scales],
        "groups": [
            {
                "retention": [group.retention.kind, group.retention.num_tokens],
                "layers": list(group.layers),
                "parts": formats[group.arena].description,
            }
            for group in plan.groups
        ],
    }
    if any(layer.extra_roles for layer in plan.layers):
        facts["roles"] = [
            {name: _describe_role(plan, route) for name, route in routes.items()}
            for routes in plan.routes
        ]
    return _digest(facts)


def _describe_role(plan: Plan, route: Route) -> list[Any]:
    """The groups' parts do not say which rows are whose, among roles that are stored alike."""
    numbers = [field.number.name for field in plan.pools[route.pool].fields.values()]
    return [route.group, route.index, numbers, dataclasses.asdict(route.format)]  # type: ignore[call-overload]


def _computation(plan: Plan, weight_version: Label) -> dict[str, Any]:
    """What can differ between this plan and one without a mask, where it is not the default."""
    facts: dict[str, Any] = {}
    for model, spec in _models(plan, weight_version).items():
        facts[f"{model}.config"] = spec.config_digest
        facts[f"{model}.not_causal"] = not spec.causal
        facts[f"{model}.fixed_rope_len"] = spec.fixed_rope_len
        for index, layer in enumerate(spec.layers):
            facts[f"{model}.{index}.bidirectional_images"] = layer.bidirectional_images
            facts[f"{model}.{index}.softmax_scale"] = layer.softmax_scale
            facts[f"{model}.{index}.state_dtypes"] = _ambiguous_state_dtypes(layer, plan.kv_dtype)
    return {name: value for name, value in facts.items() if value}


def _structure(plan: Plan, weight_version: Label) -> dict[str, Any]:
    """What the shapes of a layer's pages leave open, although they show that it has a value."""
    facts: dict[str, Any] = {}
    for model, spec in _models(plan, weight_version).items():
        for index, layer in enumerate(spec.layers):
            if layer.shares_kv_with is not None:
                facts[f"{model}.{index}.shares_kv_with"] = int(layer.shares_kv_with)
            if isinstance(layer.attention, MLA) and layer.attention.index_topk:
                facts[f"{model}.{index}.index_topk"] = layer.attention.index_topk
    return facts


def _ambiguous_state_dtypes(layer: LayerSpec, kv_dtype: str) -> list[str]:
    """The base has only a state's width, and two bytes are taken to mean the usual 16-bit type."""
    dtypes = [tensor.dtype for tensor in layer.state.tensors.values()] if layer.state else []
    unusual = "bf16" if kv_dtype == "float16" else "float16"
    return dtypes if unusual in dtypes else []


def _models(plan: Plan, weight_version: Label) -> dict[str, ModelSpec]:
    """The models that `weight_version` does not already describe in full."""
    target = None if isinstance(weight_version, ModelDigest) else plan.spec
    return {name: spec for name, spec in (("target", target), ("draft", plan.draft)) if spec}


def _digest(facts: dict[str, Any]) -> bytes:
    text = json.dumps(facts, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).digest()
