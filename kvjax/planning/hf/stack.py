"""Builds a model's layers from a kind for each, which the config lists or a pattern gives."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kvjax.planning.formats import MLA, RecurrentState
from kvjax.planning.hf.attention import (
    read_attention,
    read_mha,
    read_retention,
    softmax_scale,
)
from kvjax.planning.hf.config import Config
from kvjax.planning.hf.suspects import refuse_unread
from kvjax.planning.hf.windows import applies_to_every_layer, has_window, never_slides
from kvjax.planning.layers import LayerSpec
from kvjax.planning.limits import MAX_LAYERS

Pattern = Callable[[int], str]
"""Gives the kind of a layer: a value of `KINDS`, or "cross" for one with cross attention only."""

KINDS = {
    **dict.fromkeys(("full_attention", "attention", "global"), "full"),
    **dict.fromkeys(("sliding_attention", "local"), "window"),
    "chunked_attention": "chunked",
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), "indexed"),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "recurrent"), "state"),
    "hybrid": "hybrid",
    **dict.fromkeys(("moe", "mlp"), "none"),
}
NUM_LAYERS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "layers")
LAYER_TYPES = ("layer_types", "layers_block_type")
NUM_MTP_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_PATTERN_FIELDS = (
    r"^_?sliding_windows?_pattern$|^(max_window_layers|full_attention_interval|full_attn_idxs"
    r"|hybrid_(layer|override)_pattern|attn_layer_(indices|period|offset)|attn_type_list"
    r"|global_att(n|ention)_every_n_layers|order_of_interleaved_layers|linear_attn_config)$"
)


class Stack(NamedTuple):
    """What a family's reader returns."""

    layers: list[LayerSpec]
    mtp_layers: list[LayerSpec]
    max_encoder_len: int = 0


def num_layers(config: Config) -> int:
    name, _ = config.find(*NUM_LAYERS)
    count = config.size(*NUM_LAYERS)
    if count > MAX_LAYERS:
        raise config.error(name, f"is {count:,}; the limit is {MAX_LAYERS:,}")
    return count


def every(period: int, other: str, *, first: bool = False) -> Pattern:
    """Full attention in the last layer of each `period`, or in the first, and `other` elsewhere."""
    return lambda index: "full" if (index + (not first)) % period == 0 else other


def listed(config: Config, meanings: Mapping[Any, str], name: str) -> Pattern:
    """The kinds that a field spells out, one for each layer."""

    def kind(index: int) -> str:
        kinds = config.choices(meanings, name) or []
        if len(kinds) != num_layers(config):
            raise config.error(name, f"must have an entry for each of {num_layers(config)} layers")
        return kinds[index]

    return kind


def stack(
    config: Config,
    pattern: Pattern | None = None,
    *,
    state: Callable[[], RecurrentState] | None = None,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    mtp_kinds: list[str] | None = None,
    full_means: str = "full",
    indexed: Callable[[Config], LayerSpec] | None = None,
) -> Stack:
    """Read all layers. `layer_types` wins over `pattern`; without either, all layers are alike.

    `state` reads a recurrent layer, `indexed` a sparse one that is not DeepSeek-V3.2's, and
    `overrides` gives the fields that differ by kind. `full_means` is the kind of the layers that
    the config calls full attention.
    """
    kinds, listed_mtp = _kinds(config, pattern)
    kinds = [full_means if kind == "full" else kind for kind in kinds]
    kinds = _place_indexers(config, kinds)
    usual = "indexed" if "indexed" in kinds else "full"
    listed_mtp = config.choices(KINDS, "mtp_layer_types") or listed_mtp
    mtp_kinds = listed_mtp or (mtp_kinds or [usual]) * _num_mtp_layers(config)
    mtp_kinds = [usual if kind == "full" and full_means == usual else kind for kind in mtp_kinds]
    knows_windows = "window" in kinds or config.has(*LAYER_TYPES)
    swa = {name[4:]: config.find(name)[1] for name in config.names("^swa_") if knows_windows}
    by_kind = {"window": {k: v for k, v in swa.items() if v is not None}, **(overrides or {})}
    by_layer = _per_layer_fields(config, len(kinds))
    alike: dict[str, LayerSpec] = {}

    def read(kind: str, fields: Mapping[str, Any] | None = None) -> LayerSpec:
        if not fields and kind in alike:
            return alike[kind]
        changes = {**by_kind.get(kind, {}), **(fields or {})}
        own = config.override(changes)
        layer = indexed(own) if indexed and kind == "indexed" else read_layer(own, kind, state)
        refuse_unread(dataclasses.replace(config, fields=changes))
        return layer if fields else alike.setdefault(kind, layer)

    layers = [read(kind, by_layer.get(index)) for index, kind in enumerate(kinds)]
    return Stack(_share(config, layers, kinds), [read(kind) for kind in mtp_kinds])


def _num_mtp_layers(config: Config) -> int:
    """MiniMax counts modules, each of which may have several layers."""
    modules = config.size("num_mtp_modules", default=0, low=0) * config.flag("use_mtp", True)
    by_module = modules * config.size("mtp_transformer_layers", default=1)
    return min(config.size(*NUM_MTP_LAYERS, default=by_module, low=0), MAX_LAYERS)


def _kinds(config: Config, pattern: Pattern | None) -> tuple[list[str], list[str]]:
    """The kind of each layer, and of any multi-token-prediction layers listed after them."""
    windowed = has_window(config)
    kinds, rest = config.choices(KINDS, *LAYER_TYPES), []
    if kinds is not None:
        config.ignore(_PATTERN_FIELDS)
        config.has("attention_chunk_size")
        count = num_layers(config) if config.has(*NUM_LAYERS) else max(1, len(kinds))
        if len(kinds) - count not in (0, config.size(*NUM_MTP_LAYERS, default=0, low=0)):
            name, _ = config.find(*LAYER_TYPES)
            raise config.error(name, f"has {len(kinds)} entries for {count} layers")
        kinds, rest = kinds[:count], kinds[count:]
    elif pattern is not None:
        kinds = [pattern(index) for index in range(num_layers(config))]
    else:
        if not windowed:
            config.ignore("^(max_window_layers|_?sliding_window_pattern)$")
        windowed = windowed and applies_to_every_layer(config)
        kinds = ["window" if windowed else "full"] * num_layers(config)
    is_null = config.fields.get("sliding_window", 1) is None and pattern is not None
    is_off = not config.flag("use_sliding_window", True) or never_slides(config)
    if is_off or (is_null and not config.has(*LAYER_TYPES)):
        kinds = ["full" if kind == "window" else kind for kind in kinds]
    return kinds, rest


def _place_indexers(config: Config, kinds: list[str]) -> list[str]:
    """A sparse layer that takes an earlier one's selection keeps no index keys."""
    if config.has("index_topk") and "indexed" not in kinds:
        if not config.has("kv_lora_rank"):
            raise config.unsupported(*config.find("index_topk"))
        kinds = ["indexed" if kind == "full" else kind for kind in kinds]
    if "indexed" not in kinds:
        return kinds
    names = ("indexer_types", "index_topk_pattern")
    owns = config.choices({"full": True, "F": True, "shared": False, "S": False}, *names)
    period = config.size("index_topk_freq", default=1)
    lead = config.size("index_skip_topk_offset", default=2, low=0) - 1
    if owns is None:
        owns = [index <= lead or (index - lead) % period == 0 for index in range(len(kinds))]
    if len(owns) != len(kinds):
        raise config.error(config.find(*names)[0], f"must have {len(kinds)} entries")
    pairs = zip(kinds, owns, strict=True)
    return ["full" if kind == "indexed" and not own else kind for kind, own in pairs]


def _per_layer_fields(config: Config, count: int) -> dict[int, Mapping[str, Any]]:
    section = config.section("per_layer_config")
    by_layer = {}
    for key, fields in section.fields.items():
        text = str(key)
        if not (text.isdecimal() and len(text) < 9 and int(text) < count):
            raise config.unsupported("per_layer_config", key)
        if not isinstance(fields, Mapping):
            raise section.error(text, "must be an object")
        by_layer[int(text)] = fields
    return by_layer


def read_layer(
    config: Config, kind: str, state: Callable[[], RecurrentState] | None = None
) -> LayerSpec:
    if kind == "none":
        return LayerSpec()
    if kind == "cross":
        return LayerSpec(cross_attention=read_mha(config))
    if kind not in ("state", "hybrid"):
        attention = read_attention(config, indexed=kind == "indexed")
        scale = softmax_scale(config) if isinstance(attention, MLA) else None
        return LayerSpec(attention, read_retention(config, kind), softmax_scale=scale)
    if state is None:
        name, values = config.find(*LAYER_TYPES)
        given = (value for value in values or () if KINDS[value] == kind)
        raise config.unsupported(name, next(given, "recurrent layers"))
    return LayerSpec(read_attention(config) if kind == "hybrid" else None, state=state())


def _share(config: Config, layers: list[LayerSpec], kinds: list[str]) -> list[LayerSpec]:
    """Point the layers that store no KV of their own at the layers whose KV they read."""
    name, sources = "kv_source_layers", config.sizes("kv_source_layers")
    num_shared = config.size("num_kv_shared_layers", default=0, low=0)
    if sources is None:
        name, first = "num_kv_shared_layers", max(0, len(layers) - num_shared)
        last_of_kind = {kind: index for index, kind in enumerate(kinds[:first])}
        sources = [*range(first), *(last_of_kind.get(kind, -1) for kind in kinds[first:])]
    if len(sources) != len(layers):
        raise config.error(name, f"must have an entry for each of {len(layers)} layers")
    shared = []
    for index, (layer, source) in enumerate(zip(layers, sources, strict=True)):
        if source != index:
            is_stored = 0 <= source < index and sources[source] == source
            if not (is_stored and layer.attention and layers[source].attention) or (
                kinds[index] == "indexed" or layer.retention != layers[source].retention
            ):
                raise config.error(name, f"leaves layer {index} no earlier layer's KV to read")
            layer = dataclasses.replace(
                layer, attention=layers[source].attention, shares_kv_with=source
            )
        shared.append(layer)
    return shared
