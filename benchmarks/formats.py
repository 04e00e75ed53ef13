"""What each number format of the KV cache costs a real model in perplexity, beside its size.

SmolLM2-135M-Instruct runs in float32 on the reference engine, so the cache is all that differs.
fp8 scales are left at 1. The text is evenly spaced passages of the language reference that ships
with Python (`pydoc_data`, PSF licence), so the figures vary a little with Python's version.
"""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import kvjax
from kvjax.engine import Engine, Llama, Sampling, Tokenizer, load_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("float32", "bf16", "fp8_e4m3", "fp8_e5m2", "fp4")
PASSAGES, LENGTH, CHUNK = 8, 512, 256


def passages() -> list[list[int]]:
    ids = Tokenizer(MODEL).encode(" ".join(" ".join(topics.values()).split()))
    starts = np.linspace(0, len(ids) - LENGTH, PASSAGES).astype(int)
    return [ids[start : start + LENGTH] for start in starts]


def measure(model: Llama, prompts: list[list[int]], kv_dtype: str) -> dict[str, Any]:
    sizes = {"context_len": LENGTH + 16, "max_total_tokens": 2 * LENGTH, "max_step_tokens": CHUNK}
    plan = kvjax.plan(model.config.spec, kv_dtype=kv_dtype, max_running_requests=1, **sizes)
    engine = Engine(model, kvjax.KVCache.create(plan), kvjax.CacheManager(plan))
    requests = engine.generate(prompts, Sampling(max_new_tokens=1, prompt_logprobs=True))
    mean = np.mean([request.prompt_logprobs for request in requests])
    return {"bytes_per_token": plan.bytes_per_token, "perplexity": round(float(np.exp(-mean)), 3)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    model, prompts = load_model(MODEL, dtype="float32"), passages()
    text = json.dumps({name: measure(model, prompts, name) for name in FORMATS}, indent=1)
    print(text)
    if args.json:
        args.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
