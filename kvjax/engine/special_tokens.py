"""The tokens that a model's other files add to its `tokenizer.json`, by transformers' rules."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import kvjax

Token = dict[str, Any]
"""The arguments of a `tokenizers.AddedToken`."""

_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
_USUAL_NAMES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
"""In the order in which they get ids, if the vocabulary lacks them."""
_CLASS_DEFAULTS = {
    "LlamaTokenizer": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "Qwen2Tokenizer": dict.fromkeys(["unk_token", "eos_token", "pad_token"], "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(["unk_token", "bos_token", "eos_token"], "<|endoftext|>"),
}


class SpecialTokens(NamedTuple):
    named: dict[str, str]
    """Such as `bos_token`. A chat template sees these."""
    added: list[Token]
    """All that is matched whole before the rest of a text is split, in the order of its ids."""


def read_special_tokens(
    files: kvjax.ModelFiles, config: Mapping[str, Any], built_in: list[Token], class_name: str
) -> SpecialTokens:
    """Join `config`, which is `tokenizer_config.json`, with the tokenizer's `built_in` tokens."""
    settings = {**dict.fromkeys(_USUAL_NAMES), **_CLASS_DEFAULTS.get(class_name, {}), **config}
    listed = config.get("added_tokens_decoder")
    if listed is None:  # The older layout, in which two more files hold these settings.
        settings |= files.read_json("special_tokens_map.json")
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    unnamed = settings.get("extra_special_tokens")
    if isinstance(unnamed, dict):
        named, unnamed = named | unnamed, None
    unnamed = unnamed or settings.get("additional_special_tokens") or []
    # Flags such as `add_bos_token` have names of the same form.
    named = {name: _token(token) for name, token in named.items() if isinstance(token, str | dict)}
    special = {token["content"]: token for token in [*map(_token, unnamed), *named.values()]}

    by_id = {token["id"]: _token(token) for token in built_in}
    if listed is None:
        for text, index in files.read_json("added_tokens.json").items():
            by_id.setdefault(index, {"content": text, "special": text in special})
    else:
        by_id |= {int(index): _token(token) for index, token in listed.items()}
    added = {by_id[index]["content"]: by_id[index] for index in sorted(by_id)}
    for token in named.values():
        added[token["content"]] = added.get(token["content"], token) | {"special": True}
    for text, token in special.items():
        added.setdefault(text, token | {"special": True})
    texts = {name: token["content"] for name, token in named.items()}
    return SpecialTokens(
        texts, [{"normalized": not token.get("special"), **token} for token in added.values()]
    )


def _token(saved: str | Mapping[str, Any]) -> Token:
    if isinstance(saved, str):
        return {"content": saved}
    return {field: saved[field] for field in _TOKEN_FIELDS if field in saved}
