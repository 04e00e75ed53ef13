"""From a whole config to a `ModelSpec`: finds the language model, its family and its context."""

import dataclasses
import logging
import re
from collections.abc import Callable
from typing import TypeVar

from kvjax.errors import ConfigError, InvalidArgumentError
from kvjax.planning.dtypes import UNQUANTIZED, canonical_dtype
from kvjax.planning.hf import rope
from kvjax.planning.hf.config import Config
from kvjax.planning.hf.defaults import family_defaults
from kvjax.planning.hf.digest import config_digest
from kvjax.planning.hf.families import READERS, Reader, encoder, encoder_decoder
from kvjax.planning.hf.masks import is_causal, mark_images
from kvjax.planning.hf.quantization import declared_kv_dtype
from kvjax.planning.hf.source import load
from kvjax.planning.hf.stack import Stack, stack
from kvjax.planning.hf.suspects import refuse_unread
from kvjax.planning.limits import MAX_CONFIG_DEPTH, MAX_CONTEXT_LEN

_log = logging.getLogger("kvjax.plan")

Spec = TypeVar("Spec")

ASSUMED_CONTEXT_LEN = 2048
RECURRENT_CONTEXT_LEN = 2**20
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config")
_CONTEXT_LEN = (
    "max_sequence_length",
    "seq_length",
    "max_seq_len",
    "model_max_length",
    "max_target_positions",
    "max_decoder_position_embeddings",
    "max_position_embeddings",
    "n_positions",
    "n_ctx",
)


def read_model(source: object, revision: str | None, make: Callable[..., Spec]) -> Spec:
    """Call `make` with the fields of a `ModelSpec`, as the config of `source` gives them."""
    fields, name, revision = load(source, revision)
    whole = Config(fields)
    config = _language_model(whole)
    try:
        read = _reader(config)(config)
        refuse_unread(config)
        return make(
            layers=mark_images(read.layers, whole, config),
            context_len=_context_len(config, read),
            name=name,
            dtype=_dtype(config),
            max_encoder_len=read.max_encoder_len,
            revision=revision,
            mtp_layers=tuple(read.mtp_layers),
            causal=is_causal(whole, config),
            fixed_rope_len=rope.fixed_len(config),
            config_digest=config_digest(fields),
            declared_kv_dtype=declared_kv_dtype(config),
        )
    except InvalidArgumentError as error:
        raise ConfigError(f"The config describes an impossible model: {error}") from error


def _reader(config: Config) -> Reader:
    if config.flag("is_encoder_decoder"):
        return encoder_decoder
    if config.has("patch_size") and not config.has("vocab_size"):
        raise config.error("patch_size", "without `vocab_size` marks a model that reads no text")
    classes = config.find("architectures")[1]
    is_masked = isinstance(classes, list) and any(str(c).endswith("ForMaskedLM") for c in classes)
    return READERS.get(config.text("model_type"), encoder if is_masked else stack)


def _language_model(config: Config) -> Config:
    """The innermost text config, with its family's defaults and then the outer fields behind it."""
    if config.has("peft_type"):
        base = config.text("base_model_name_or_path")[:200]
        raise config.error("peft_type", f"marks an adapter. Give its base model, {base!r}")
    for _ in range(MAX_CONFIG_DEPTH):
        if not config.has(*_TEXT_SECTIONS):
            break
        outer = {**config.fallback, **config.fields}
        inherited = {name: value for name, value in outer.items() if name not in _TEXT_SECTIONS}
        is_pair = config.flag("is_encoder_decoder")
        config = dataclasses.replace(config.section(*_TEXT_SECTIONS), fallback=inherited)
        if is_pair:
            config = config.override({"is_encoder_decoder": True})
    else:
        raise ConfigError(f"The config is nested more than {MAX_CONFIG_DEPTH} deep.")
    family = re.sub(r"_text(_model)?$", "", config.keyword("model_type"))
    defaults = family_defaults(family, nested=bool(config.path))
    return config.override({"model_type": family}).default(**defaults)


def _context_len(config: Config, read: Stack) -> int:
    # Tokenizers write a huge model_max_length for "no limit".
    limit = config.find("model_max_length")[1]
    no_limit = isinstance(limit, int | float) and limit > MAX_CONTEXT_LEN
    names = [name for name in _CONTEXT_LEN if not (no_limit and name == "model_max_length")]
    if config.has(*names):
        return int(config.size(*names) * rope.context_factor(config))
    if all(layer.attention is None or layer.retention.is_local for layer in read.layers):
        return RECURRENT_CONTEXT_LEN
    _log.warning(
        "The config has no max_position_embeddings, so a context of %d tokens is assumed. "
        "Give `plan` a context_len to change it.",
        ASSUMED_CONTEXT_LEN,
    )
    return ASSUMED_CONTEXT_LEN


def _dtype(config: Config) -> str:
    """The type that the model computes in. Quantised weights compute in bf16."""
    try:
        dtype = canonical_dtype(config.find("dtype", "torch_dtype")[1])
    except InvalidArgumentError:
        return "bf16"
    return dtype if dtype in UNQUANTIZED else "bf16"
