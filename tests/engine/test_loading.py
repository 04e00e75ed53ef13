import json

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kvjax
from kvjax.engine import Engine, Sampling, Tokenizer, load_model, random_model, weight_version
from kvjax.planning.limits import MAX_CONFIG_BYTES
from tests.support.tiny_models import CONFIG, PLAN, make_engine, save_checkpoint, tiny_model

DOWN = "model.layers.1.mlp.down_proj.weight"
HELLO = [{"role": "user", "content": "w5 w6"}]


@pytest.fixture
def folder(tmp_path):
    return save_checkpoint(tmp_path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_the_version_follows_every_weight_the_config_and_the_dtype(folder):
    def version(**options):
        return weight_version(load_model(folder, **{"dtype": "float32"} | options))

    versions = [version(), version(dtype="bf16")]
    assert weight_version(load_model(folder / "config.json", dtype=np.float32)) == versions[0]
    edit_weights(folder, lambda tensors: np.put(tensors[DOWN], -1, 0.5))
    versions.append(version())
    edit_json(folder / "config.json", rope_theta=20_000)
    versions += [version(), weight_version(tiny_model()), weight_version(tiny_model(seed=1))]
    assert len(set(versions)) == 6


def test_random_weights_depend_on_the_seed_alone():
    assert weight_version(random_model(CONFIG, dtype="float32")) == weight_version(tiny_model())
    stacked = tiny_model().blocks[0].down.weight[...]
    apart = [
        block.down.weight[0] for block in random_model(CONFIG, dtype="float32", scan=False).blocks
    ]
    np.testing.assert_array_equal(stacked, apart)
    assert not np.array_equal(*apart)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_half_precision_stays_close_to_float32(folder, dtype):
    outputs = []
    for model in (load_model(folder, dtype=dtype), load_model(folder, dtype="float32")):
        assert {leaf.dtype for leaf in jax.tree.leaves(model)} == {model.dtype}
        outputs += make_engine(model).generate([range(12)], Sampling(max_new_tokens=1))
    assert 0 < abs(outputs[0].logprobs[0] - outputs[1].logprobs[0]) < 0.05


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model types llama"),
        ({"hidden_act": "gelu"}, "SiLU"),
        ({"quantization_config": {"bits": 4}}, "unquantised"),
        ({"is_causal": False}, "causal"),
        ({"vocab_size": None}, "vocab_size"),
        ({"intermediate_size": 2**40}, "intermediate_size"),
        ({"num_key_value_heads": 3}, "multiple|divi"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "not 'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 0}}, "factor"),
        ({"rope_theta": "high"}, "rope"),
        ({"rope_theta": -1}, "rope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": 64}, r"embed_tokens.* \(96, 32\).* \(96, 64\)"),
        ({"num_hidden_layers": 3}, r"lack model\.layers\.2"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(kvjax.KVJaxError, match=message):
        load_model(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "Cannot read .*config.json"),
        ("config.json", b"{", "not valid JSON"),
        ("config.json", b"[" * 100_000, "nested"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", b"\xff", "not valid JSON"),
        ("config.json", b" " * (MAX_CONFIG_BYTES + 1), "larger than"),
        ("model.safetensors", None, "no model.safetensors"),
        ("model.safetensors", b"version https", "Cannot read the weights"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../b"}}', "outside its folder"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "b"}}', "no b"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "/b"}}', "outside its folder"),
        ("model.safetensors.index.json", b"{}", "no weight_map"),
        ("adapter_config.json", b"{}", "PEFT adapter"),
        ("tokenizer_config.json", b'{"eos_token": "\xe9"}', "Save it as UTF-8"),
        ("tokenizer_config.json", b'{"eos_token": {}}', "settings.*content"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": 3}', "settings"),
        ("special_tokens_map.json", b"version https://git-lfs", "Git LFS"),
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", b"{", "Cannot read"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_damaged_folder_is_refused(folder, name, content, message):
    (folder / name).unlink(missing_ok=True)
    if content:
        (folder / name).write_bytes(content)
    if "index" in name:
        (folder / "model.safetensors").unlink()
    with pytest.raises(kvjax.KVJaxError, match=message):
        (Tokenizer if "token" in name else load_model)(folder)


def test_a_broken_link_is_not_taken_for_an_absent_file(folder):
    (folder / "generation_config.json").symlink_to("../blobs/deleted")
    with pytest.raises(kvjax.ConfigError, match=r"generation_config\.json is a link"):
        Tokenizer(folder)


def test_quantised_tensors_and_unknown_dtypes_are_refused(folder):
    with pytest.raises(kvjax.InvalidArgumentError, match="dtype"):
        load_model(folder, dtype="int8")
    edit_weights(folder, lambda tensors: tensors.update({DOWN: tensors[DOWN].astype(np.int8)}))
    with pytest.raises(kvjax.ConfigError, match="I8"):
        load_model(folder)


def test_tokenizer_adds_the_start_token_once_and_knows_every_stop_token(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode("w5 w6") == [1, 5, 6]
    assert tokenizer.encode_chat(HELLO) == [1, 3, 5, 6, 4]
    assert tokenizer.decode([1, 5, 6, 2]) == "w5 w6"
    assert tokenizer.stop_ids == {2, 7, 8}
    with pytest.raises(kvjax.InvalidArgumentError, match="Unicode"):
        tokenizer.encode("\udcff")


def test_tokens_that_only_the_settings_list_are_added(folder):
    added = {"1": {"content": "<s>", "special": True}, "96": {"content": "<tool>"}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, eos_token="<end>")
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode("w5<tool>w6<end>") == [1, 5, 96, 6, 97]
    assert (tokenizer.decode([5, 96, 97]), tokenizer.stop_ids) == ("w5 <tool>", {97})


@pytest.mark.parametrize("messages", [[], "w5", ["w5"], HELLO[0], None])
def test_what_is_no_chat_is_refused(folder, messages):
    with pytest.raises(kvjax.InvalidArgumentError, match="list of one or more messages"):
        Tokenizer(folder).encode_chat(messages)


def test_a_chat_is_refused_if_its_control_tokens_must_be_sanitized(folder):
    edit_json(folder / "tokenizer_config.json", sanitize_control_tokens=True)
    with pytest.raises(kvjax.UnsupportedError, match="sanitize_control_tokens"):
        Tokenizer(folder).encode_chat(HELLO)


def test_where_the_chat_template_comes_from(folder):
    named = [{"name": "tools", "template": "w8"}, {"name": "default", "template": "w9"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert Tokenizer(folder).encode_chat(HELLO) == [9]
    (folder / "chat_template.jinja").write_text("w{{ strftime_now('%Y') | length }}")
    assert Tokenizer(folder).encode_chat(HELLO) == [4]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{% if %}", "malformed"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ namespace(_a=1) }}", "unsafe"),
        ("{% set n = namespace() %}{% set n._a = 1 %}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "unsafe|no attribute"),
    ],
)
def test_a_chat_template_that_fails_says_why(folder, template, message):
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(kvjax.KVJaxError, match=message):
        Tokenizer(folder).encode_chat(HELLO)


FP8_KV = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}}


def calibrate(folder, name, scale):
    """Make the values 1,000 times as large, which fp8 holds only with a scale."""

    def change(tensors):
        for layer in (0, 1):
            prefix = f"model.layers.{layer}.self_attn."
            tensors[prefix + "v_proj.weight"] *= 1000
            tensors[prefix + "o_proj.weight"] /= 1000
            tensors[prefix + name] = np.asarray(np.float32(scale) * (layer + 1))

    edit_weights(folder, change)
    edit_json(folder / "config.json", quantization_config=FP8_KV)


@pytest.mark.parametrize(
    ("name", "scale"),
    [
        ("v_scale", 16),
        ("v_proj.v_scale", [16]),
        ("v_cache.scale", [[[2]], [[16]]]),
        ("kv_scale", 16),
    ],
)
def test_a_checkpoints_kv_scales_reach_an_fp8_cache(folder, name, scale):
    calibrate(folder, name, scale)
    model = load_model(folder)

    def logprobs(kv_dtype, own_scale=None):
        plan = kvjax.plan(model.config.spec, kv_dtype=kv_dtype, **PLAN)
        cache = kvjax.KVCache.create(plan)
        cache = cache if own_scale is None else cache.with_scales(own_scale)
        engine = Engine(model, cache, kvjax.CacheManager(plan))
        (request,) = engine.generate([range(14)], Sampling(max_new_tokens=1, prompt_logprobs=True))
        return np.array(request.prompt_logprobs)

    assert model.kv_scales == ((16, 32) if name == "kv_scale" else (1, 1), (16, 32))
    exact = logprobs("float32")
    assert (
        np.abs(logprobs("auto") - exact).mean() < 0.1 < np.abs(logprobs("auto", 0.5) - exact).mean()
    )


def test_bad_scales_and_quantised_weights_are_refused(folder):
    calibrate(folder, "k_scale", 0)
    with pytest.raises(kvjax.ConfigError, match=r"k_scale of .* must be positive"):
        load_model(folder)
    edit_json(folder / "config.json", quantization_config=FP8_KV | {"config_groups": {"0": {}}})
    with pytest.raises(kvjax.UnsupportedError, match="unquantised"):
        load_model(folder)


def test_weights_that_do_not_fit_are_one_clear_error():
    with pytest.raises(kvjax.CapacityError, match=r"do not fit: .* model.embed_tokens") as caught:
        random_model(CONFIG | {"vocab_size": 2**24, "hidden_size": 2**24, "head_dim": 8})
    assert "\n" not in str(caught.value)
