"""Greedy decoding in transformers through the bridge, against the same on its own `DynamicCache`.

The model is a Llama with random weights: the shape of Llama 3 8B on a GPU, and of SmolLM2 135M on
CPU. Each speed is the peer's time over the bridge's. A decode's time is that of all its tokens, and
of storing them when the cache is released. On CPU it is CPU time, on one thread.
"""

import argparse
import importlib.util
import json
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

TARGET = 0.95
CASES = ("1x512", "16x4096")
MODELS = {
    "cuda": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256},
    "cpu": {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    | {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152},
}


def clock() -> float:
    import torch

    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def build(num_layers: int | None) -> Any:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = MODELS[device] | ({"num_hidden_layers": num_layers} if num_layers else {})
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=8192, pad_token_id=0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return model.eval()


def passes(model: Any, ids: Any, num_tokens: int, given: dict[str, Any]) -> Iterator[float]:
    """Makes the calls that `generate` would. Yields the seconds of the prompt and each token."""
    import torch

    mask = (ids != 0).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for _ in range(num_tokens + 1):
        start = clock()
        with torch.no_grad():
            inputs = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": 1}
            ids = model(input_ids=ids, use_cache=True, **inputs, **given).logits.argmax(-1)
        mask, positions = torch.cat([mask, mask[:, -1:]], 1), positions[:, -1:] + 1
        yield clock() - start


def race(model: Any, ids: Any, num_tokens: int, bridge: Any) -> dict[str, tuple[float, float]]:
    """The bridge's seconds and the peer's. They take turns, since a host's speed drifts."""
    from transformers import DynamicCache

    caches = bridge.new_cache(), DynamicCache(config=model.config)
    runs = [passes(model, ids, num_tokens, {bridge.keyword: cache}) for cache in caches]
    prompt, *tokens = zip(*runs, strict=True)
    start = clock()
    caches[0].reset()
    storing = (clock() - start) / num_tokens
    bridge.manager.invalidate()
    ours, theirs = map(statistics.mean, zip(*tokens, strict=True))
    return {"cold_prefill": prompt, "decode": (ours + storing, theirs)}


def measure(model: Any, case: str, num_tokens: int, rounds: int) -> dict[str, Any]:
    """A case is "ROWSxTOKENS". With "~" after it, the rows have from half as many tokens up."""
    import torch

    from kvjax.torch_compat import TransformersBridge

    num_rows, length = map(int, case.rstrip("~").split("x"))
    ids = torch.randint(1, model.config.vocab_size, (num_rows, length))
    if case.endswith("~"):
        ids[torch.arange(length) < torch.linspace(0, length // 2, num_rows)[:, None]] = 0
    ids, room = ids.to(model.device), num_rows * (length + num_tokens + 32)
    with TransformersBridge.create(model, max_total_tokens=room) as bridge:
        # On a GPU, the first round compiles cuDNN's attention for each length.
        count = rounds + model.device.type.startswith("cuda")
        timed = [race(model, ids, num_tokens, bridge) for _ in range(count)][-rounds:]
    results = {}
    for name in timed[0]:
        pairs = [each[name] for each in timed]
        results[name] = {
            "bridge_ms": round(1e3 * statistics.median(a for a, _ in pairs), 2),
            "dynamic_cache_ms": round(1e3 * statistics.median(b for _, b in pairs), 2),
            "speed": round(statistics.median(b / a for a, b in pairs), 3),
            "speeds": [round(b / a, 2) for a, b in pairs],
        }
    return results


def run(args: argparse.Namespace) -> dict[str, Any]:
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return {"skipped": "The bridge needs torch and transformers."}
    import torch
    import transformers

    if not torch.cuda.is_available():
        torch.set_num_threads(1)
    torch.manual_seed(0)
    model = build(args.layers)
    cases = {case: measure(model, case, args.tokens, args.rounds) for case in args.cases}
    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "layers": model.config.num_hidden_layers,
        "cases": cases,
        "meets_target": all(case["decode"]["speed"] >= TARGET for case in cases.values()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bridge", description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=measure.__doc__)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--layers", type=int, help="fewer layers, for a small machine")
    parser.add_argument("--tokens", type=int, default=64, help="how many to decode")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    text = json.dumps(run(args), indent=1)
    print(text)
    if args.json:
        args.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
