"""Starts the nano-vllm that `KVJAX_NANO_VLLM` names, with random weights and FlashAttention-3."""

import functools
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu import peers


def start(config: dict[str, Any], requests: int, context_len: int, pool_tokens: int) -> Callable:
    """Returns a function from prompts, their answers' lengths and a temperature to the answers."""
    scratch = tempfile.TemporaryDirectory()
    folder = Path(scratch.name)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = str(
        folder / "compiled"
    )
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    sys.path.insert(0, os.environ["KVJAX_NANO_VLLM"])
    sys.modules["flash_attn"] = stand_in = ModuleType("flash_attn")
    vars(stand_in).update(flash_attn_varlen_func=prefill, flash_attn_with_kvcache=decode)
    import nanovllm
    from nanovllm.engine import llm_engine, model_runner

    init_group = torch.distributed.init_process_group
    heads = config["num_hidden_layers"] * config["num_key_value_heads"]
    pool_bytes = pool_tokens * 4 * heads * config["head_dim"]

    def meet_in_a_file(backend: str, _address: str, **options: Any) -> None:
        init_group(backend, (folder / "group").as_uri(), **options)

    def room_for_the_pool() -> tuple[int, int]:
        """It would take all that is free, less what its warm-up took."""
        torch.cuda.reset_peak_memory_stats()
        return pool_bytes, pool_bytes

    tokenizer = SimpleNamespace(eos_token_id=-1, decode=lambda _: "")
    with (
        mock.patch.object(torch.distributed, "init_process_group", meet_in_a_file),
        mock.patch.object(torch.cuda, "mem_get_info", room_for_the_pool),
        mock.patch.object(model_runner, "load_model", _draw_weights),
        mock.patch.object(llm_engine.AutoTokenizer, "from_pretrained", return_value=tokenizer),
    ):
        options = {"max_num_seqs": requests, "max_model_len": context_len}
        engine = nanovllm.LLM(str(folder), gpu_memory_utilization=1, **options)
    engine.scratch = scratch

    def generate(prompts: list[list[int]], lens: list[int], temperature: float) -> list[list[int]]:
        settings = [
            nanovllm.SamplingParams(temperature, length, ignore_eos=True) for length in lens
        ]
        return [each["token_ids"] for each in engine.generate(prompts, settings, use_tqdm=False)]

    return generate


def _draw_weights(model: torch.nn.Module, _folder: str) -> None:
    for weight in model.parameters():
        spread = math.sqrt(3 / weight.shape[-1])
        weight.data.uniform_(*((-spread, spread) if weight.ndim == 2 else (0.8, 1.2)))


def prefill(q: Any, k: Any, v: Any, *, block_table: Any = None, **given: Any) -> torch.Tensor:
    longest, starts = (given["max_seqlen_q"], given["max_seqlen_k"]), given["cu_seqlens_k"]
    keys = (starts, None) if block_table is None else (None, starts.diff())
    scale = given["softmax_scale"]
    return _attend(q, k, v, given["cu_seqlens_q"], *keys, longest, block_table, scale)


def decode(q: Any, k: Any, v: Any, *, block_table: Any, **given: Any) -> torch.Tensor:
    starts, longest = _counting()[: len(q) + 1], (1, block_table.shape[1] * k.shape[1])
    lens, scale = given["cache_seqlens"], given["softmax_scale"]
    return _attend(q[:, 0], k, v, starts, None, lens, longest, block_table, scale)[:, None]


@functools.cache
def _counting() -> torch.Tensor:
    return torch.arange(1024, dtype=torch.int32, device="cuda")


def _attend(*arguments: Any) -> torch.Tensor:
    """Causal attention, with FlashAttention-3's own choice of splits."""
    q, k, v, q_starts, k_starts, k_lens, longest, table, scale = arguments
    return peers.flash_attention().fwd(
        *(q, k, v, None, None, None, None, q_starts, k_starts, None, None, k_lens, *longest, table),
        *(*[None] * 8, scale, True, -1, -1, 0.0, True, None, 0, None, 0, None, 1, 0, None),
    )[0]
