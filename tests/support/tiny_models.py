"""Tiny models of the Llama family, and engines over them."""

import functools
import json

import numpy as np
from safetensors.numpy import save_file

import kvjax
from kvjax.engine import Engine, random_model

CONFIG = {
    "model_type": "llama",
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
# Few shapes of step, and the same ones in most tests, so that they compile once.
PLAN = {"page_size": 4, "max_total_tokens": 96, "max_running_requests": 4, "max_step_tokens": 16}


@functools.cache
def tiny_model(seed=0):
    return random_model(CONFIG, seed=seed, dtype="float32")


def make_engine(model, *, overlap=True, reuse=True, mesh=None, **options):
    plan = kvjax.plan(model.config.spec, kv_dtype=model.dtype, **PLAN | options)
    cache, manager = kvjax.KVCache.create(plan, mesh=mesh), kvjax.CacheManager(plan, reuse=reuse)
    return Engine(model, cache, manager, overlap=overlap)


def make_prompts(lengths, *, shared=0, seed=0):
    """Random prompts that start with the same `shared` tokens."""
    rng = np.random.default_rng(seed)
    start = rng.integers(0, CONFIG["vocab_size"], shared).tolist()
    return [start + rng.integers(0, CONFIG["vocab_size"], length).tolist() for length in lengths]


def run_audited(engine, prompts, sampling):
    """`engine.generate`, with an audit after every step."""
    requests = [request for prompt in prompts for request in engine.submit(prompt, sampling)]
    finish(engine)
    return requests


def finish(engine):
    while engine.busy:
        engine.step()
        engine.manager.audit()


def assert_same_output(requests, expected, atol=2e-4):
    assert [r.token_ids for r in requests] == [r.token_ids for r in expected]
    for request, other in zip(requests, expected, strict=True):
        for kind in ("logprobs", "tempered_logprobs", "sampled_logprobs", "prompt_logprobs"):
            found, wanted = getattr(request, kind) or [], getattr(other, kind) or []
            np.testing.assert_allclose(found, wanted, atol=atol, err_msg=kind)


def save_checkpoint(folder, seed=0):
    """Write `CONFIG` as a model folder, whose token `i` is the word `w<i>`."""
    shapes = {"model.embed_tokens": (96, 32), "model.norm": (32,), "lm_head": (96, 32)}
    layer = {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    layer |= {f"self_attn.{x}_proj": (32 if x in "qo" else 16, 32) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    rng = np.random.default_rng(seed)
    tensors = {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    template = "{{ bos_token }} {% for m in messages %} w3 {{ m.content }} {% endfor %} w4"
    special = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    files = {
        "config.json": CONFIG,
        "tokenizer.json": _word_tokenizer(),
        "tokenizer_config.json": {"chat_template": template, **special},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _word_tokenizer():
    words = ["<unk>", "<s>", "</s>", *(f"w{i}" for i in range(3, 96))]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    single = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": words[i], "special": True, **flags} for i in (1, 2)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {
            "type": "WordLevel",
            "vocab": {word: i for i, word in enumerate(words)},
            "unk_token": "<unk>",
        },
    }
