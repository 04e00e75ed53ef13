"""Text to token ids and back, with the model's chat template and stop tokens."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import kvjax
from kvjax.engine.checkpoint import Checkpoint, Source


class Tokenizer:
    """The `tokenizer.json` of a hub id or a folder."""

    def __init__(self, source: Source) -> None:
        import tokenizers

        self._checkpoint = Checkpoint(source)
        path = self._checkpoint.require("tokenizer.json")
        try:
            loaded: Any = tokenizers.Tokenizer.from_file(str(path))
            if hasattr(loaded, "compile"):  # From tokenizers 1.0 on.
                loaded.padding = loaded.truncation = None
                self._tokenizer = loaded.compile()
            else:
                loaded.no_padding()
                loaded.no_truncation()
                self._tokenizer = loaded
        except Exception as error:  # The library raises nothing narrower.
            raise kvjax.ConfigError(f"Cannot read {path}: {error}.") from error
        self._config = self._checkpoint.read_json("tokenizer_config.json")
        named = {key: value for key, value in self._config.items() if key.endswith("_token")}
        self._special = {
            k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()
        }
        self.stop_ids = self._read_stop_ids()
        """The tokens that end an answer."""

    def encode(self, text: str) -> list[int]:
        """Tokenize text as it is, with any start token that the model expects."""
        return self._encode(text, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Tokenize `{"role", "content"}` messages, up to where the assistant's answer starts."""
        template = self._template
        try:
            text = template.render(messages=messages, add_generation_prompt=True, **self._special)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise kvjax.InvalidArgumentError(f"The chat template failed: {error}") from error
        return self._encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(token_ids), skip_special_tokens=True)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except (AttributeError, UnicodeError) as error:
            raise kvjax.InvalidArgumentError("A prompt must be valid Unicode text.") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _read_stop_ids(self) -> frozenset[int]:
        eos = self._special.get("eos_token")
        found = [self._tokenizer.token_to_id(eos) if isinstance(eos, str) else None]
        for config in (
            self._checkpoint.config,
            self._checkpoint.read_json("generation_config.json"),
        ):
            value = config.get("eos_token_id")
            found += value if isinstance(value, list) else [value]
        return frozenset(token for token in found if isinstance(token, int))

    @functools.cached_property
    def _template(self) -> Any:
        import jinja2.sandbox

        text = self._checkpoint.read_text("chat_template.jinja") or self._config.get(
            "chat_template"
        )
        if isinstance(text, list):
            named = (item for item in text if isinstance(item, dict))
            text = next((t.get("template") for t in named if t.get("name") == "default"), None)
        if not isinstance(text, str):
            raise kvjax.ConfigError(
                f"{self._checkpoint.name} has no chat template. Encode the prompt raw (--raw)."
            )
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        # Jinja's own filter escapes HTML.
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        try:
            return sandbox.from_string(text)
        except (jinja2.TemplateError, RecursionError) as error:
            raise kvjax.ConfigError(f"The chat template is malformed: {error}") from error


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _format_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
