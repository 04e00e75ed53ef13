import json
import os
import subprocess
import sys

import jax
import pytest

from kvjax.cli import main
from tests.support.tiny_models import CONFIG, save_checkpoint

SYSTEM = " ".join(f"w{i}" for i in range(10, 50))
SMALL = ["--max-new-tokens", "12", "--max-step-tokens", "16", "--dtype", "float32"]
TWO = ["--system", SYSTEM, "--prompt", "w5 w6", "--prompt", "w7", *SMALL]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def generate(folder, capsys):
    def run(*arguments, model=folder):
        assert main(["generate", "--model", str(model), *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def column(result, key):
    return [output[key] for output in result["outputs"]]


def test_json_output(generate):
    result = generate(*TWO)
    start = [1, 3, *range(10, 50), 3]
    assert column(result, "prompt_ids") == [[*start, 5, 6, 4], [*start, 7, 4]]
    assert column(result, "cached_tokens") == [0, 32]
    for output in result["outputs"]:
        assert len(output["token_ids"]) == 12 or output["token_ids"][-1] == 2
        assert output["text"].split() == [f"w{i}" for i in output["token_ids"] if i > 2]
    assert {"paged_attention", "write_kv"} <= result["backends"].keys()
    assert result["kv_dtype"] == "float32"


def test_the_summary(folder, capsys):
    assert main(["generate", "--model", str(folder), *TWO]) == 0
    captured = capsys.readouterr()
    assert "> w5 w6\n" in captured.out
    assert "Reused   32 of 91 prompt tokens (35%)" in captured.out
    assert [line.split()[0] for line in captured.out.splitlines()[-3:]] == [
        "Memory",
        "Speed",
        "Kernels",
    ]
    assert "2/2" in captured.err


@pytest.mark.parametrize(
    ("options", "key", "check"),
    [
        (["--no-prefix-cache"], "cached_tokens", lambda count: count == 0),
        (["--draft-tokens", 2, "--memory", "24KiB"], "total_bytes", lambda size: size <= 24576),
        pytest.param(
            ["--tp", 2], "cached_tokens", lambda count: count == 32, marks=pytest.mark.slow
        ),
    ],
    ids=["uncached", "drafts", "tp"],
)
def test_options_keep_the_tokens(generate, options, key, check):
    if "--tp" in options and jax.device_count() < 2:
        pytest.skip("needs 2 devices")
    result = generate(*TWO, *options)
    assert column(result, "token_ids") == column(generate(*TWO), "token_ids")
    assert check(result[key])


def test_raw_samples_with_a_seed(generate):
    arguments = ["--prompt", "w5 w6", "--raw", "--samples", 2, "--temperature", 1, "--seed", 3]
    result = generate(*arguments, *SMALL)
    assert column(result, "prompt_ids") == [[1, 5, 6]] * 2
    first, second = column(result, "token_ids")
    assert first != second
    assert generate(*arguments, *SMALL)["outputs"] == result["outputs"]


def test_random_weights_need_only_a_config(generate, tmp_path):
    path = tmp_path / "shape.json"
    path.write_text(json.dumps(CONFIG))
    result = generate(
        "--random-weights", "--prompt", "AB", "--kv-dtype", "fp8_e4m3", *SMALL, model=path
    )
    assert column(result, "prompt_ids") == [[65, 66]]
    assert (len(result["outputs"][0]["token_ids"]), result["kv_dtype"]) == (12, "fp8_e4m3")


@pytest.mark.slow
def test_storage_serves_a_new_process_with_the_same_weights_only(generate, folder, tmp_path):
    arguments = [*TWO, "--storage", str(tmp_path / "store")]
    program = "import sys, kvjax.cli; sys.exit(kvjax.cli.main() or 'torch' in sys.modules)"
    command = [sys.executable, "-c", program, "generate", "--model", folder, *arguments, "--json"]
    first = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    second = generate(*arguments, "--host-cache", "1MiB")
    assert column(first, "cached_tokens") == [0, 32]
    assert column(second, "cached_tokens") == [32, 32]
    assert column(second, "token_ids") == column(first, "token_ids")
    retrained = save_checkpoint(tmp_path, seed=1)
    assert column(generate(*arguments, model=retrained), "cached_tokens") == [0, 32]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--prompt", ""], "empty"),
        (["--prompt", "w5 " * 300], "context"),
        (["--prompt", "w5 " * 100, "--memory", "10KiB"], "pool"),
        (["--memory", "10"], "short"),
        (["--memory", "lots"], "memory must be a size"),
        (["--max-new-tokens", "0"], "max_new_tokens"),
        (["--max-running-requests", "0"], "max_running_requests"),
        (["--max-step-tokens", "0"], "max_step_tokens"),
        (["--draft-tokens", "-100"], "draft"),
        (["--page-size", "0"], "page-size"),
        (["--temperature", "-1"], "temperature"),
        (["--dtype", "int4"], "dtype"),
        (["--kv-dtype", "int3"], "int3"),
        (["--tp", "4096"], "4096 devices"),
        (["--host-cache", "plenty"], "plenty"),
        (["--model", "/no/such/folder"], "/no/such/folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gives_one_line_and_a_failure(folder, capsys, arguments, cause):
    assert main(["generate", "--model", str(folder), "--prompt", "w5", *arguments]) != 0
    captured = capsys.readouterr()
    (line,) = captured.err.splitlines()
    assert cause in line
    assert not captured.out


def test_a_device_that_is_out_of_memory_gives_one_line(folder, capsys, monkeypatch):
    def exhausted(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 16GiB\nbuffer table")

    monkeypatch.setattr("kvjax.KVCache.create", exhausted)
    assert main(["generate", "--model", str(folder), "--prompt", "w5"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Lower --memory" in line


@pytest.mark.slow
def test_a_second_run_finds_its_steps_compiled(folder, tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    environment |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_LOG_COMPILES": "1"}
    del environment["JAX_ENABLE_COMPILATION_CACHE"]
    command = [sys.executable, "-m", "kvjax", "generate", "--model", folder, "--json"]
    command += ["--prompt", "w5", "--max-new-tokens", "2"]
    first, second = (
        subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
        for _ in range(2)
    )
    hit = "Persistent compilation cache hit for 'jit_forward'"
    assert (hit in first.stderr, hit in second.stderr) == (False, True)
    assert json.loads(first.stdout)["outputs"] == json.loads(second.stdout)["outputs"]


def test_a_flax_that_does_not_fit_jax_gives_one_line(folder, tmp_path):
    (tmp_path / "flax.py").write_text("from jax import a_removed_name")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = subprocess.run(
        [sys.executable, "-m", "kvjax", "generate", "--model", folder],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "Upgrade Flax" in line
    assert "a_removed_name" in line
