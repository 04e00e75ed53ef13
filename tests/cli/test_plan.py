import json
import subprocess
import sys

import pytest

from kvjax.cli import main

LLAMA_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "[bold] model.json"
    path.write_text(json.dumps(LLAMA_8B))
    return str(path)


@pytest.fixture
def summary(config, capsys):
    def run(*options):
        assert main(["plan", config, "--memory", "60GiB", "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_json(summary):
    found = summary("--request-len", "32k")
    assert (found["bytes_per_token"], found["state_bytes_per_request"]) == (131072, 0)
    assert 0.99 * 60 * 2**13 < found["max_total_tokens"] < 60 * 2**13
    assert found["max_running_requests"] == 2048
    assert found["requests_that_fit"] == found["max_total_tokens"] // 32000
    assert sum(item["num_bytes"] for item in found["items"]) == found["total_bytes"]
    assert found["total_bytes"] + found["unused_bytes"] == 60 * 2**30


def test_staging_comes_out_of_the_budget(summary, config, capsys):
    found = summary("--staging-memory", "2g")
    assert (found["staging_bytes"], found["total_bytes"] + found["unused_bytes"]) == (
        2**31,
        58 << 30,
    )
    assert main(["plan", config, "--memory", "60GiB", "--staging-memory", "2g"]) == 0
    assert "for the tiers' copies" in capsys.readouterr().out


def test_tpu_padding_is_itemised(summary):
    found = summary("--tp", "8", "--kv-dtype", "fp8", "--platform", "tpu-v6e")
    items = {item["name"]: item["num_bytes"] for item in found["items"]}
    assert found["bytes_per_token"] == 8192
    assert items["padding"] == items["full"] == 8192 * found["max_total_tokens"]
    assert items["scales"] == 128 * 2 * 4  # The 32 layers are padded to a whole tile.


def test_compare(summary):
    compared = summary("--compare")["compare"]
    assert {name: column["bytes_per_token"] for name, column in compared.items()} == {
        "float32": 262144,
        "bf16": 131072,
        "fp8_e4m3": 65536,
        "fp4": 36864,
    }


def test_the_fullest_stage_is_shown(summary, config):
    assert summary("--pp", "3")["bytes_per_token"] == 11 * 4096
    assert summary("--pp", "3", "--pp-rank", "0")["bytes_per_token"] == 10 * 4096
    assert summary("--pp", "4", "--draft", config)["pp_rank"] == 3


def test_the_table_lists_every_item_and_any_dtype_that_cannot_work(config, capsys):
    assert main(["plan", config, "--memory", "60 GB", "--compare", "--heavy-channel-num", "8"]) == 0
    out = capsys.readouterr().out
    for text in (config, "scales", "padding", "table", "unused", "Requests of 4,096", "135,168"):
        assert text in out
    assert "fp4: Double sparsity does not work" in out


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["--memory", "1MiB"], 1, "short"),
        (["--memory", "lots"], 1, "memory must be a size such as 60GiB"),
        (["--memory", "1g", "--kv-dtype", "int3"], 1, "kv_dtype must be one of"),
        (["--memory", "1g", "--tp", "3"], 1, "8 KV heads cannot be split"),
        (["--memory", "1g", "--draft", "./absent"], 1, "No such file"),
        (["--tp", "two"], 2, "--tp"),
        (["--memroy", "1g"], 2, "--memroy"),
    ],
)
def test_an_error_is_one_line_on_stderr(config, capsys, options, status, cause):
    assert main(["plan", config, "--json", *options]) == status
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


def test_no_command_prints_the_help(capsys):
    assert main([]) == 0
    assert "plan" in capsys.readouterr().out


def test_planning_does_not_import_jax(config):
    command = [sys.executable, "-X", "importtime", "-m", "kvjax", "plan", config, "--memory", "1g"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "kvjax.planning.planner" in imported
    assert not imported & {"jax", "torch", "huggingface_hub"}


def test_all_but_the_engine_works_where_flax_does_not_import(tmp_path):
    (tmp_path / "flax.py").write_text("raise AttributeError('jax has no such name')")
    program = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import kvjax, kvjax.cli, kvjax.testing
for name in kvjax.__all__:
    getattr(kvjax, name)
assert kvjax.cli.main(["replay", "--capacity", "64k", "--requests", "3"]) == 0
sys.exit(kvjax.cli.main(["generate"]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "needs Flax, which does not import (jax has no such name)" in result.stderr
