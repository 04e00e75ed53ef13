"""Text to token ids and back, with the model's chat template and stop tokens."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

import kvjax
from kvjax.engine import chat_template
from kvjax.engine.checkpoint import Source, open_files
from kvjax.engine.special_tokens import Token, read_special_tokens


class Tokenizer:
    """The `tokenizer.json` of a hub id or a folder, set up as transformers sets it up."""

    def __init__(self, source: Source) -> None:
        files = open_files(source)
        config = files.read_json("tokenizer_config.json")
        path = files.require("tokenizer.json")
        try:
            saved = json.loads(path.read_bytes())
            class_name = _class_name(files.config, config, saved)
            if class_name == "LlamaTokenizer":
                saved |= _llama_word_starts(config)
            special = read_special_tokens(files, config, saved.get("added_tokens", []), class_name)
            self._build(saved, special.added, bool(config.get("split_special_tokens")))
        except kvjax.KVJaxError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise kvjax.ConfigError(f"Cannot read {path} with its settings: {error!r}.") from error
        self._name, self._named_tokens = files.name, special.named
        self._template = chat_template.read_template(files, config)
        self._needs_sanitizing = bool(config.get("sanitize_control_tokens"))
        self.stop_ids = self._read_stop_ids(files)
        """The tokens that end an answer."""

    def encode(self, text: str) -> list[int]:
        """Tokenize text as it is, with any start token that the model expects."""
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Tokenize `{"role", "content"}` messages, up to where the assistant's answer starts."""
        if self._template is None:
            raise kvjax.ConfigError(
                f"{self._name} has no chat template. Encode the prompt raw (--raw)."
            )
        if self._needs_sanitizing:
            raise kvjax.UnsupportedError(
                f"{self._name} sets sanitize_control_tokens, which the engine cannot do. "
                "Tokenize its chats with transformers, and give the engine the ids."
            )
        text = chat_template.render(self._template, messages, self._named_tokens)
        return self._encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(token_ids), skip_special_tokens=True)

    def _build(self, saved: dict[str, Any], added: list[Token], split_special: bool) -> None:
        text = json.dumps(saved | {"padding": None, "truncation": None})
        loaded: Any = tokenizers.Tokenizer.from_str(text)
        loaded.add_tokens([tokenizers.AddedToken(**token) for token in added])
        options = {"encode_special_tokens": split_special}
        if hasattr(loaded, "compile"):  # From tokenizers 1.0 on.
            loaded = loaded.compile()
        else:
            loaded.encode_special_tokens, options = split_special, {}
        self._tokenizer, self._split = loaded, functools.partial(loaded.encode, **options)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except (AttributeError, UnicodeError) as error:
            raise kvjax.InvalidArgumentError("A prompt must be valid Unicode text.") from error
        return list(self._split(text, add_special_tokens=add_special_tokens).ids)

    def _read_stop_ids(self, files: kvjax.ModelFiles) -> frozenset[int]:
        eos = self._named_tokens.get("eos_token")
        found = [self._tokenizer.token_to_id(eos) if eos else None]
        text = files.config.get("text_config")
        for config in (files.config, text, files.read_json("generation_config.json")):
            value = config.get("eos_token_id") if isinstance(config, Mapping) else None
            found += value if isinstance(value, list) else [value]
        return frozenset(token for token in found if isinstance(token, int))


def _class_name(
    model_config: Mapping[str, Any], config: Mapping[str, Any], saved: Mapping[str, Any]
) -> str:
    """The class that transformers would use. Empty if it takes `tokenizer.json` as it is."""
    family = model_config.get("model_type")
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class") or ""
    name = declared.removesuffix("Fast")
    if family == "qwen2" or (family == "qwen3" and not name):
        return "Qwen2Tokenizer"
    is_byte_level = "ByteLevel" in json.dumps([saved.get("pre_tokenizer"), saved.get("decoder")])
    return "" if family == "mistral" or (name == "LlamaTokenizer" and is_byte_level) else name


def _llama_word_starts(config: Mapping[str, Any]) -> dict[str, Any]:
    """Where a Llama tokenizer puts a leading space. Its settings decide, whatever was saved."""
    if config.get("add_prefix_space") is False:
        scheme = "never"
    else:
        scheme = "always" if config.get("legacy") else "first"  # "always": after special tokens too
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    steps: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if scheme != "never":
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    decoder = {"type": "Sequence", "decoders": steps}
    return {"normalizer": None, "pre_tokenizer": spaces, "decoder": decoder}
