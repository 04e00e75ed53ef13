"""Renders a conversation with a model's chat template, in transformers' dialect of Jinja."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import jinja2.utils

import kvjax

Messages = Sequence[Mapping[str, Any]]

_NAMES_FOR_REASONING = ("reasoning_content", "thinking", "reasoning")


def read_template(files: kvjax.ModelFiles, tokenizer_config: Mapping[str, Any]) -> str | None:
    """The source of the model's default template, or None if it has none."""
    source = files.read_text("chat_template.jinja")
    if source is None:
        source = tokenizer_config.get("chat_template")
    if isinstance(source, list):
        entries = (entry for entry in source if isinstance(entry, dict))
        source = {str(entry.get("name")): entry.get("template") for entry in entries}
    if isinstance(source, dict):
        source = source.get("default")
    return source if isinstance(source, str) else None


def render(source: str, messages: Messages, special_tokens: Mapping[str, str]) -> str:
    """The text of `messages`, up to where the assistant's answer starts."""
    is_chat = isinstance(messages, Sequence) and all(isinstance(m, Mapping) for m in messages)
    if not (is_chat and messages):
        raise kvjax.InvalidArgumentError(
            'A chat is a list of one or more messages like {"role": "user", "content": "Hello"}.'
        )
    template = _compile(source)
    try:
        return template.render(
            special_tokens,
            messages=[_as_templates_expect(message) for message in messages],
            add_generation_prompt=True,
            # Templates test these with `is not none`, which an undefined name would pass.
            tools=None,
            documents=None,
        )
    except Exception as error:  # A template is a program, and may fail in any way.
        raise kvjax.InvalidArgumentError(f"The chat template failed: {error}") from error


def _as_templates_expect(message: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out fields that are None, and give reasoning under the names that templates read."""
    fields = {name: value for name, value in message.items() if value is not None}
    if given := [name for name in _NAMES_FOR_REASONING if name in fields]:
        fields["reasoning_content"] = fields[given[0]]
        fields.setdefault("thinking", fields[given[0]])
    return fields


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    sandbox.globals.update(dict=_DictMaker(), namespace=_Namespace)
    sandbox.filters["tojson"] = _to_json
    try:
        return sandbox.from_string(source)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise kvjax.ConfigError(f"The chat template is malformed: {error}") from error


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        tag = next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=tag.lineno)


class _DictMaker:
    """Stands in for `dict`, whose unbound methods would let a template get around the sandbox."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class _Namespace(jinja2.utils.Namespace):
    """Refuses names such as `__html__`, which Python would call from outside the sandbox."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise jinja2.sandbox.SecurityError(f"the name {name!r} is unsafe in a namespace")
        super().__setitem__(name, value)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _format_now(format: str) -> str:
    return datetime.datetime.now().strftime(format)
