"""Where a config comes from, and files as people save them."""

import json
import os
import types

import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvjax.errors import ConfigError, InvalidArgumentError
from kvjax.planning import MHA, ModelSpec, plan
from kvjax.planning.limits import MAX_CONFIG_BYTES

FIELDS = {
    "model_type": "mistral",
    "_name_or_path": "modèle",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "sliding_window": 32,
}
TEXT = json.dumps(FIELDS, indent=2, ensure_ascii=False)


def read(folder, data):
    (folder / "config.json").write_bytes(data)
    return ModelSpec.from_hf(folder)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        json.dumps(dict(reversed(FIELDS.items()))).encode(),
        TEXT.replace("{", '{"time_step_limit": [0.0, Infinity], "hidden_size": 64,').encode(),
    ],
    ids=["BOM", "UTF-16", "Windows-1252", "CRLF", "reordered", "Infinity and a repeated key"],
)
def test_the_same_config_gives_the_same_plan(tmp_path, data):
    assert plan(read(tmp_path, data), "1MiB") == plan(ModelSpec.from_hf(FIELDS), "1MiB")


def test_every_kind_of_source(tmp_path):
    expected = read(tmp_path, TEXT.encode())
    config_object = types.SimpleNamespace(to_dict=lambda: FIELDS, _commit_hash="abc")
    for source in (str(tmp_path), tmp_path / "config.json", FIELDS, config_object):
        assert ModelSpec.from_hf(source) == expected
    assert plan(ModelSpec.from_hf(config_object), "1MiB").model_id == "modèle@abc"
    with pytest.raises(InvalidArgumentError, match="not int"):
        ModelSpec.from_hf(7)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (TEXT[:-20].encode(), "not valid JSON.*line 8"),
        (TEXT.replace("32\n", "32,\n").encode(), "not valid JSON.*line"),
        (b"[1, 2]", "JSON object, not a list"),
        (b"{}", "`num_hidden_layers` is missing"),
        (TEXT.replace("{", '{"hidden_size": 32,').encode(), "'hidden_size' appears twice"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b'{"a":' * 33 + b"1" + b"}" * 33, "more than 32 deep"),
        (b"[" * 100_000, "more than 32 deep"),
        (b" " * (MAX_CONFIG_BYTES + 1), "larger than the 16.00 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files(tmp_path, data, cause):
    with pytest.raises(ConfigError, match=cause):
        read(tmp_path, data)


def test_a_config_that_contains_itself_is_refused():
    fields = {}
    fields["text_config"] = fields
    with pytest.raises(ConfigError, match="more than 32 deep"):
        ModelSpec.from_hf(fields)


@given(st.integers(0, len(TEXT)), st.binary(max_size=4), st.integers(0, 4))
def test_any_damage_is_read_or_refused(tmp_path_factory, start, inserted, num_lost):
    data = TEXT.encode()
    try:
        spec = read(
            tmp_path_factory.getbasetemp(), data[:start] + inserted + data[start + num_lost :]
        )
    except ConfigError:
        return
    assert isinstance(spec.layers[0].attention, MHA)


def test_missing_paths_are_not_taken_for_hub_ids(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: pytest.fail("fetched"))
    for name in (str(tmp_path / "absent"), "./absent", "absent.json", "a/b/c", "a\0b", "x" * 9999):
        with pytest.raises(ConfigError, match="No such file"):
            ModelSpec.from_hf(name)
    with pytest.raises(ConfigError, match=r"Cannot read .*config\.json"):
        ModelSpec.from_hf(tmp_path)


def test_a_hub_failure_names_the_model_and_the_cause(monkeypatch):
    def refuse(*_, **__):
        raise OSError("403 Client Error\nRequest ID: 1")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(ConfigError, match=r"'org/gated'.*403 Client Error\)"):
        ModelSpec.from_hf("org/gated")


def test_replacing_a_folders_weights_changes_its_revision(tmp_path):
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(b"old")
    before = read(tmp_path, TEXT.encode())
    assert before.revision == ModelSpec.from_hf(tmp_path).revision
    os.utime(weights, ns=(0, weights.stat().st_mtime_ns + 10**9))
    assert before.revision != ModelSpec.from_hf(tmp_path).revision


@pytest.mark.hub
def test_a_hub_model():
    spec = ModelSpec.from_hf("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert [layer.attention for layer in spec.layers] == [MHA(3, 64, 64)] * 30
    assert (spec.context_len, len(spec.revision)) == (8192, 40)
