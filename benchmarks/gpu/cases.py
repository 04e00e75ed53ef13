"""What is timed."""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.attention import AttentionCase
from benchmarks.gpu.recurrent import RecurrentCase
from benchmarks.gpu.sparse import SparseCase
from benchmarks.gpu.writes import CacheIndicesCase, LastLocCase, WriteCase

_HEADS = ((32, 8, 128), (28, 4, 128), (64, 8, 64), (16, 8, 256))
_FP8_MIN_BYTES = 256e6
_VARIED = tuple((1, 1024 + 97 * (i * 27 % 64)) for i in range(64))


def _decode(count: int, length: int) -> tuple[tuple[int, int], ...]:
    return ((1, length),) * count


def _decode_cases() -> list[AttentionCase]:
    batches = {
        f"{count} x {size}k": _decode(count, size * 1024)
        for count, size in ((1, 32), (8, 16), (64, 4), (256, 1))
    }
    if path := os.environ.get("KVJAX_TRACE"):
        lengths = [json.loads(line)["input_length"] for line in Path(path).read_text().splitlines()]
        drawn = np.random.default_rng(0).choice(lengths, 128, replace=False)
        batches["128 traced"] = tuple((1, int(length)) for length in drawn)
    cases = [
        AttentionCase("decode", f"{name}, {_label(heads)}, page {page}", seqs, heads, page)
        for name, seqs in batches.items()
        for heads in _HEADS
        for page in (16, 64)
    ]
    return [dataclasses.replace(case, fp8=case.bytes_read >= _FP8_MIN_BYTES) for case in cases]


def _mla_cases() -> list[AttentionCase]:
    batches = {
        "decode 64 x 4k": (_decode(64, 4096), (16, 64, 128)),
        "decode 64 of 1k to 7k": (_VARIED, (128,)),
        "drafts 32 x 4 over 4k": (((4, 4096),) * 32, (16,)),
        "drafts 48 x 2 over 4k": (((2, 4096),) * 48, (128,)),
        "prefill 512 over 4k": (((512, 4096 + 512),), (16,)),
        "prefill 2 x 1,000": (((1000, 1000),) * 2, (128,)),
    }
    return [
        AttentionCase("mla", f"{name}, {heads} heads", seqs, (heads, 1, 576), 64, latent=True)
        for name, (seqs, all_heads) in batches.items()
        for heads in all_heads
    ]


def _portable_cases() -> list[AttentionCase]:
    """The kernel for other cards than Hopper, asked for by name."""
    typical, prefill = _decode(64, 4096), ((2048, 2048),) * 4
    decode = functools.partial(AttentionCase, "portable decode", backend="sm80")
    extend = functools.partial(AttentionCase, "portable prefill", backend="sm80")
    other = functools.partial(AttentionCase, "portable", backend="sm80")
    return [
        *(decode(f"64 x 4k, {_label(heads)}", typical, heads) for heads in _HEADS),
        decode("1 x 32k", _decode(1, 32768)),
        decode("8 x 16k", _decode(8, 16384)),
        decode("256 x 1k", _decode(256, 1024), fp8=True),
        *(extend(f"4 x 2,048, {_label(heads)}", prefill, heads) for heads in _HEADS),
        extend("512 over 16k", ((512, 16384 + 512),)),
        extend("mixed", ((1024, 4096), (512, 512), *typical[:62])),
        other("MLA decode 64 x 4k, 16 heads", typical, (16, 1, 576), 64, latent=True),
        other("MLA decode 64 x 4k, 128 heads", typical, (128, 1, 576), 64, latent=True),
    ]


def _recurrent_cases() -> list[RecurrentCase]:
    ops = {
        "Gated delta, 32 heads of 128": ("delta", (32, 128, 128), 32),
        "Gated delta, 48 heads over 16 of 128": ("delta", (48, 128, 128), 16),
        "KDA, 32 heads of 128": ("kda", (32, 128, 128), 32),
        "SSD, 64 heads of 64 x 128, 8 groups": ("ssd", (64, 64, 128), 8),
        "Convolution, 8,192 channels": ("conv", (8192, 3), 0),
    }
    steps = {"decode 128": (128, 1), "prefill 4 x 2,048": (4, 2048), "prefill 1 x 8,192": (1, 8192)}
    return [
        RecurrentCase("recurrent", f"{name}, {step}", op, *sizes, state, key_heads)
        for name, (op, state, key_heads) in ops.items()
        for step, sizes in steps.items()
    ]


def _sparse_cases() -> list[SparseCase]:
    case, decode, prefill = (
        functools.partial(SparseCase, "sparse"),
        (32, 1, 32768),
        (1, 1024, 32768),
    )
    return [
        case("Sparse MLA decode 32 x 32k, 128 heads, packed fp8", "nsa", *decode, 128, "fp8_e4m3"),
        case("Sparse MLA prefill 1k over 32k, 128 heads", "nsa", *prefill, 128, "bf16"),
        case("Selection, decode 32 x 32k", "select", *decode, 0, "fp8_e4m3"),
        case("Selection, prefill 1k over 32k", "select", *prefill, 0, "fp8_e4m3"),
        case("DeepSeek-V4 decode 32 x 32k, ratio 4", "v4", 32, 1, 8192, 64, "fp8_e4m3", 512, 32),
        case("Decode 64 x 4k, fp4 pool", "fp4", 64, 1, 4096, 32, "fp4", page_size=16),
    ]


def _label(heads: tuple[int, int, int]) -> str:
    return "/".join(map(str, heads))


def all_cases() -> list[Any]:
    typical, prefill = _decode(64, 4096), ((2048, 2048),) * 4
    uneven = tuple((40 + 9 * i, 9000 + 1500 * i) for i in range(6))
    samples = functools.partial(AttentionCase, "shared", seqs=_decode(64, 8448), shared_len=8192)
    invariant = functools.partial(AttentionCase, "invariant", invariant=True)
    gemma = {"heads": (4, 1, 256), "window": 512}
    gpt_oss = {"heads": (64, 8, 64), "sinks": True}
    return [
        *_decode_cases(),
        *(samples(f"64 x (8k + 256), {n} different", num_prefixes=n) for n in (1, 2, 8, 16)),
        AttentionCase("prefill", "4 x 2,048", prefill, fp8=True),
        AttentionCase("prefill", "512 over 16k", ((512, 16384 + 512),)),
        AttentionCase(
            "prefill",
            "mixed: 1,024 over 3k, 512, 62 x 4k decode",
            ((1024, 4096), (512, 512), *typical[:62]),
        ),
        AttentionCase("prefill", "4 x 2,048, 64/8/64", prefill, (64, 8, 64)),
        AttentionCase("prefill", "4 x 2,048, 16/8/256", prefill, (16, 8, 256)),
        AttentionCase("prefill", "4,096 over 28k", ((4096, 32768),)),
        AttentionCase("prefill", "8 x 64 over 8k", ((64, 8192 + 64),) * 8),
        AttentionCase("prefill", "6 uneven chunks of 40 to 85 over 9k to 16k", uneven),
        AttentionCase("prefill", "2 x 4,096, window 1k", ((4096, 4096),) * 2, window=1024),
        AttentionCase("prefill", "2 x 4,096, 8/1/128", ((4096, 4096),) * 2, (8, 1, 128)),
        AttentionCase("prefill", "4 x 2,048, 32/8/96", prefill, (32, 8, 96)),
        AttentionCase("prefill", "3 x 3,000, 28/4/128", ((3000, 3000),) * 3, (28, 4, 128)),
        AttentionCase("prefill", "16 x 500, 32/2/64", ((500, 500),) * 16, (32, 2, 64)),
        AttentionCase("prefill", "1,500 over 6k, 12/4/192", ((1500, 7644),), (12, 4, 192)),
        AttentionCase("prefill", "2 x 3,000, window 512, 4/1/256", ((3000, 3000),) * 2, **gemma),
        invariant("64 x 4k", typical),
        invariant("64 of 1k to 7k", _VARIED),
        invariant("8 x 16k", _decode(8, 16384)),
        AttentionCase("options", "window 1k of 64 x 4k", typical, window=1024),
        AttentionCase("options", "window 1k of 64 x 32k", _decode(64, 32768), window=1024),
        AttentionCase("options", "soft cap, 64 x 4k", typical, soft_cap=50.0),
        AttentionCase("options", "sinks, 64 x 4k, 64/8/64", typical, **gpt_oss),
        *_mla_cases(),
        AttentionCase("wide", "64 x 4k, 16/2/512", typical, (16, 2, 512)),
        AttentionCase("options", "page 1, 64 x 4k", typical, page_size=1),
        AttentionCase("options", "page 1, prefill 4 x 2,048", prefill, page_size=1),
        AttentionCase("options", "32/8/96, 64 x 4k", typical, (32, 8, 96)),
        *_portable_cases(),
        *_recurrent_cases(),
        *_sparse_cases(),
        AttentionCase("fallback", "64 x 4k", typical, backend="xla"),
        WriteCase("write", "8,192 tokens", 8192),
        WriteCase("write", "8,192 tokens to fp8", 8192, fp8=True),
        CacheIndicesCase("index", "write_cache_indices, up to 2,048 + 512", 2048, 512),
        CacheIndicesCase("index", "write_cache_indices, up to 64 + 16", 64, 16),
        LastLocCase("index", "get_last_loc"),
    ]
