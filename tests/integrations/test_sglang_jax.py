"""Real sglang-jax on the adapter, against transformers. docs/sglang-jax.md says how to run it."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import kvjax
from kvjax.integrations import sglang_jax

ROOT, PYTHON = Path(__file__).parents[2], os.environ.get("KVJAX_SGLANG_JAX_PYTHON")
needs_sglang_jax = pytest.mark.skipif(
    not PYTHON, reason="KVJAX_SGLANG_JAX_PYTHON does not name a Python that has sglang-jax"
)
NEW_TOKENS = 6
SIZES = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
SIZES |= {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "llama": {"architectures": ["LlamaForCausalLM"], "head_dim": 64, "tie_word_embeddings": False},
    "gemma2": {"architectures": ["Gemma2ForCausalLM"], "head_dim": 128, "sliding_window": 10}
    | {"query_pre_attn_scalar": 128, "attn_logit_softcapping": 3.0, "attention_bias": False},
}
ENGINE = {"device": "cpu", "dtype": "float32", "host": "127.0.0.1", "skip_tokenizer_init": True}
ENGINE |= {"enable_single_process": True, "disable_precompile": True, "chunked_prefill_size": 32}
ENGINE |= {"max_total_tokens": 320, "max_running_requests": 4, "page_size": 4}


def save(folder, family):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    fields = SIZES | MODELS[family] | {"model_type": family}
    config = transformers.AutoConfig.for_model(**fields)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 2 and "embed" not in name:
                weight.normal_(std=2 * weight.shape[1] ** -0.5)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(fields))

    @torch.no_grad()
    def greedy(prompt):
        ids = list(prompt)
        for _ in range(NEW_TOKENS):
            ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        return ids[len(prompt) :]

    model.eval()
    return greedy


def run(folder, rounds, options):
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    job = {"engine": ENGINE | options, "rounds": rounds, "sampling": sampling}
    (folder / "job.json").write_text(json.dumps(job))
    devices = str(options.get("tp_size", 1))
    env = {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "JAX_NUM_CPU_DEVICES": devices}
    # On an error the engine sends SIGQUIT to its parent, which must not be pytest.
    command = ["timeout", "-k", "5", "400", PYTHON, "-m", "tests.support.sglang_jax_driver", folder]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    return done.stderr[-6000:]


@needs_sglang_jax
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"page_size": 1, "tp_size": 4, "dp_size": 2, "max_total_tokens": 200}),
        ("llama", {"enable_single_process": False}),
        ("gemma2", {}),
    ],
    ids=["paged", "data and tensor parallel", "own process", "windows"],
)
def test_chunks_overlap_and_eviction_give_transformers_tokens(tmp_path, family, options):
    greedy, rng = save(tmp_path, family), random.Random(0)
    stems = [rng.choices(range(3, 64), k=40) for _ in range(4)]

    def prompt():
        return rng.choice(stems)[: rng.randint(8, 40)] + rng.choices(
            range(3, 64), k=rng.randint(1, 30)
        )

    rounds = [[prompt() for _ in range(12)] if number != 2 else [] for number in range(4)]
    log = run(tmp_path, rounds, options)
    assert (tmp_path / "result.json").exists(), log
    result = json.loads((tmp_path / "result.json").read_text())
    tokens, cached = zip(*result["results"], strict=True)
    assert list(tokens) == [greedy(each) for prompts in rounds for each in prompts]
    assert sum(map(bool, cached)) > 8
    if options.get("enable_single_process", True):
        evicts = {"evict"} if family == "llama" else set()
        assert set(result["calls"]) == {"free", "paged_attention"} | evicts


@needs_sglang_jax
def test_what_it_cannot_run_is_refused_in_the_schedulers_own_process(tmp_path):
    save(tmp_path, "llama")
    log = run(tmp_path, [], {"schedule_policy": "dfs-weight", "enable_single_process": False})
    assert "on kvjax does not run with schedule_policy='dfs-weight'" in log


def test_another_commit_is_refused(tmp_path, monkeypatch):
    (tmp_path / "sgl_jax/srt/entrypoints").mkdir(parents=True)
    (tmp_path / "sgl_jax/__init__.py").write_text("raise SystemExit")
    (tmp_path / "sgl_jax/srt/entrypoints/engine.py").write_text("moved = True")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(kvjax.UnsupportedError, match=r"another entrypoints/engine\.py .* cddbf6f"):
        sglang_jax.install()
    monkeypatch.setitem(sys.modules, "sgl_jax", None)
    with pytest.raises(kvjax.UnsupportedError, match="not installed"):
        sglang_jax.install()
