"""Chat templates and special tokens, against transformers."""

import json
import string

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from kvjax.engine import Tokenizer

transformers = pytest.importorskip("transformers")

CHAT = [
    {"role": "system", "content": " Be <brief> & né", "name": None},
    {"role": "user", "content": "hi</s> hi <x> <y> <|endoftext|>"},
    {"role": "assistant", "content": "ok", "reasoning": "hm", "data": {"z": [1], "a": "é"}},
]
SHOW_TOKENS = (
    "{{ bos_token }} a{{ eos_token }}b {{ unk_token }}{{ pad_token }}{{ tool_token }}"
    "{{ add_bos_token }}{{ bos_token is defined }}{{ messages[1].content }}"
)


def word_starts():
    """A tokenizer as Llama 2's was saved."""
    words = ["<unk>", "<s>", "</s>", "▁", *string.printable, "é", "▁h"]
    vocab = {word: index for index, word in enumerate(words)}
    built = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "h")], byte_fallback=True))
    built.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    built.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    built.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    built.add_special_tokens(words[:3])
    return built


def byte_level():
    vocab = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    built = tokenizers.Tokenizer(models.BPE(vocab, []))
    built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = decoders.ByteLevel()
    built.add_special_tokens(["<|endoftext|>", "<s>", "</s>"])
    built.enable_truncation(8)
    return built


def assert_same(folder, files, make=byte_level, family="llama"):
    (folder / "tokenizer.json").write_text(make().to_str(), encoding="utf-8")
    for name, content in {"config.json": {"model_type": family}, **files}.items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_bytes(text.encode())
    ours, theirs = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ids = theirs.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert ids
    assert ours.encode_chat(CHAT) == ids
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    for message in CHAT:
        assert ours.encode(message["content"]) == theirs.encode(message["content"])
    assert ours.stop_ids == {theirs.eos_token_id} - {None}


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {%- generation %}\n{{ loop.index }}{{ m.content }}"
        "{% endgeneration -%}\n{% endfor %}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{{ tools is none }}{{ documents is none }}{{ tools is defined }}{{ other is defined }}",
        "{{ add_generation_prompt }}{{ 'name' in messages[0] }}",
        "{{ messages[2].reasoning_content }}-{{ messages[2].thinking }}",
        "{{ messages[:2] | tojson }}{{ messages[2].data | tojson(indent=1, sort_keys=true) }}",
        "{{ messages[2].data | tojson(true) }}{{ [1, 2] | tojson(separators=(',', ':')) }}",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}"
        "{% break %}{% endfor %}",
        "{% set n = namespace(a=1) %}{% set n.a = dict(b=2) %}{{ n.a }}{{ dict.fromkeys('xy') }}",
        "  {% if true %}\r\n a\r\n  {% endif %}\r\n{{ strftime_now(format='%Y') | length }}\n",
    ],
    ids=range(10),
)
def test_the_dialect(template, tmp_path):
    assert_same(tmp_path, {"chat_template.jinja": template})


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": "old"}, "chat_template.jinja": "new"},
        {"tokenizer_config.json": {"chat_template": {"rag": "a", "default": "b"}}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": "b"}]}},
    ],
    ids=["file first", "mapping", "list"],
)
def test_the_choice_of_template(files, tmp_path):
    assert_same(tmp_path, files)


def added(content, **fields):
    return {"__type": "AddedToken", "content": content, "normalized": False, **fields}


LISTED = {"257": {"content": "<s>", "special": True}}
# `tokenizer_config.json`, and the other files.
SETTINGS = {
    "none": ({}, {}),
    "null": ({"bos_token": None, "eos_token": added("</s>"), "add_bos_token": True}, {}),
    "map": ({}, {"special_tokens_map.json": {"bos_token": "<s>", "eos_token": {"content": "<x>"}}}),
    "map over config": ({"eos_token": "<s>"}, {"special_tokens_map.json": {"eos_token": "</s>"}}),
    "config over map": (
        {"eos_token": "<s>", "added_tokens_decoder": LISTED},
        {"special_tokens_map.json": {"eos_token": "</s>", "bos_token": "<s>"}},
    ),
    "listed only in the config": (
        {"added_tokens_decoder": {"260": {"content": "<x>"}, "259": {"content": "<y>"}}},
        {},
    ),
    "stripping": ({"added_tokens_decoder": {"258": {"content": "</s>", "rstrip": True}}}, {}),
    "added_tokens.json": ({"pad_token": "<y>"}, {"added_tokens.json": {"<x>": 260, "<y>": 259}}),
    "new and named": ({"pad_token": "<y>", "tool_token": "<x>", "eos_token": "<z>"}, {}),
    "named extras": ({"extra_special_tokens": {"tool_token": "<x>"}}, {}),
    "unnamed extras": ({"extra_special_tokens": ["<y>", "<x>"], "pad_token": "<z>"}, {}),
    "additional": ({"additional_special_tokens": ["<y>", "<x>"]}, {}),
    "additional in the map": (
        {},
        {"special_tokens_map.json": {"additional_special_tokens": ["<y>", "<x>"]}},
    ),
    "split": ({"split_special_tokens": True, "eos_token": "</s>"}, {}),
}


@pytest.mark.parametrize("case", SETTINGS)
def test_special_tokens(case, tmp_path):
    config, files = SETTINGS[case]
    files = {"tokenizer_config.json": config, "chat_template.jinja": SHOW_TOKENS, **files}
    assert_same(tmp_path, files)


@pytest.mark.parametrize(
    ("family", "make", "config"),
    [
        ("llama", word_starts, {"tokenizer_class": "LlamaTokenizer"}),
        ("llama", word_starts, {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("llama", word_starts, {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        ("llama", word_starts, {"tokenizer_class": "PreTrainedTokenizerFast"}),
        ("llama", byte_level, {"tokenizer_class": "LlamaTokenizerFast"}),
        ("llama", byte_level, {"tokenizer_class": "GPT2Tokenizer"}),
        ("mistral", word_starts, {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"}),
        ("qwen2", byte_level, {"tokenizer_class": "LlamaTokenizerFast", "unk_token": None}),
        ("qwen3", byte_level, {"tokenizer_class": "Qwen2Tokenizer"}),
        ("qwen3", byte_level, {}),
    ],
)
def test_what_the_tokenizer_class_implies(family, make, config, tmp_path):
    files = {"tokenizer_config.json": config, "chat_template.jinja": SHOW_TOKENS}
    assert_same(tmp_path, files, make, family)
