"""Cases that the Mosaic GPU kernels must accept, beyond those that all back ends share."""

import jax

from tests.pallas.cases import AttentionCase, TableCase, WriteCase

_UNEVEN = ((1, 2100), (1, 3), (1, 640), (1, 129), (1, 1000))
_MIXED = ((1, 900), (150, 150), (0, 0), (1, 1), (40, 700), (2, 33))
_SHARING = tuple((1, 520 + 11 * i) for i in range(19))
_GROUPS = {"shared_len": 270, "groups": (1, 0, 1, 2, 1, 1, 0, 1, 3, 1, 3, 3)}
_FP8 = {"kv_dtype": "fp8_e4m3", "k_scale": 0.02, "v_scale": 0.05}
_MLA = {"latent": True, "head_dim": 576, "v_head_dim": 512, "scale": 0.05}
_POOLED = {"latent": True, "head_dim": 512, "v_head_dim": 512, "page_size": 1, "q_heads": 64}
_PACKED = {"packed": True, "backends": ("gpu", "sm80")}

ATTENTION = [
    AttentionCase("split-decode", seqs=_UNEVEN, q_heads=14, sinks=True, lse=True),
    AttentionCase("split-mixed", seqs=_MIXED, kv_heads=3, q_heads=9, head_dim=64, dtype="float16"),
    AttentionCase("split-window", seqs=_MIXED, window=300, soft_cap=5.0, page_size=8),
    AttentionCase("steep", seqs=_MIXED[4:], head_dim=64, scale=1.0, dtype="float16", lse=True),
    AttentionCase("split-fp8", seqs=_UNEVEN, head_dim=64, page_size=64, **_FP8),
    AttentionCase("one-sequence", seqs=((1, 7000),), pad_seqs=0, kv_heads=1, page_size=256),
    AttentionCase("small-pages", seqs=_MIXED[2:], page_size=3, head_dim=72, window=200),
    AttentionCase("narrow-tiles", seqs=_MIXED, head_dim=96, window=150),
    AttentionCase("three-groups", seqs=_MIXED[1:], head_dim=32, q_heads=10, sinks=True, lse=True),
    AttentionCase("wide-group", seqs=_UNEVEN[1:4], q_heads=71, **_MLA),
    AttentionCase("long-prefix", seqs=_SHARING, shared_len=515, q_heads=10, sinks=True, lse=True),
    AttentionCase("prefixes", seqs=_SHARING[:12], q_heads=64, sinks=True, lse=True, **_GROUPS),
    AttentionCase("prefixes-mla", seqs=_SHARING[:12], q_heads=16, **_MLA, **_GROUPS),
    AttentionCase("wide-tree", seqs=((40, 300), (5, 140), (50, 50)), tree=40, page_size=24),
    AttentionCase("pooled-rows", seqs=((1, 0), (1, 70), (1, 3)), causal=False, lse=True, **_POOLED),
    AttentionCase("head-512", seqs=_MIXED[2:], head_dim=512, q_heads=16),
    AttentionCase("packed", seqs=_UNEVEN[1:4], kv_heads=3, q_heads=6, **_PACKED),
    AttentionCase("packed-64", seqs=_MIXED[2:], head_dim=64, **_PACKED, **_FP8),
    AttentionCase("joined", seqs=_MIXED[2:], head_dim=72, v_head_dim=64, joined=True),
    AttentionCase("packed-mla", seqs=_UNEVEN[1:4], **_PACKED, **_MLA),
]
BY_CARD = [AttentionCase("head-256", seqs=_MIXED[2:], head_dim=256)]
"""Shapes that depend on the card's shared memory."""
WRITE = [
    WriteCase("many-blocks", num_tokens=90, kv_heads=3, head_dim=192, v_head_dim=64),
    WriteCase("quantized", kv_dtype="fp8_e4m3", k_scale=0.25, v_scale=2.0, head_dim=20),
    WriteCase("packed", head_dim=64, kv_heads=3, **_PACKED),
    WriteCase("joined", head_dim=64, v_head_dim=32, joined=True),
    WriteCase("packed-mla", latent=True, head_dim=576, v_head_dim=512, **_PACKED),
]
_MANY = tuple((i % 50, i % 3) for i in range(1100))
CACHE_INDICES = [
    TableCase("many-sequences", shape=(1100, 64), runs=_MANY),
    TableCase("long-prefixes", shape=(4, 3000), runs=((2500, 300), (0, 2100)), prefixes="array"),
]
LAST_LOC = [TableCase("many-sequences", shape=(1100, 64), runs=_MANY)]

if jax.default_backend() == "gpu":
    _LONG = ((700, 700), (1, 5000), (300, 4100), (1, 17), (129, 129))
    _BATCH = tuple((1, 1 + 37 * i % 1500) for i in range(150))
    _BY_HEAD = {"kv_dtype": "fp8_e5m2", "k_scale": (0.5, 2.0), "v_scale": (3.0, 0.1)}
    _SHAPES = {
        "llama": {"q_heads": 32, "kv_heads": 8},
        "qwen": {"q_heads": 28, "kv_heads": 4, "page_size": 64},
        "head-64": {"q_heads": 16, "head_dim": 64, "window": 1000, "sinks": True},
        "head-256": {"head_dim": 256, "soft_cap": 30.0},
        "mha": {"q_heads": 2, "head_dim": 192, "v_head_dim": 128, "dtype": "float16"},
        "fp8": {"q_heads": 8, **_FP8},
        "fp8-256": {"head_dim": 256, **_FP8},
        "page-1": {"q_heads": 8, "page_size": 1},
        "page-4-fp8": {"page_size": 4, "head_dim": 64, "kv_heads": 3, "q_heads": 9, **_FP8},
        "page-2-fp8": {"page_size": 2, **_FP8},
        "head-96": {"head_dim": 96, "v_head_dim": 80},
        "head-160": {"head_dim": 160, "page_size": 8},
        "options": {"alibi": True, "lse": True, "spans": ((100, 356),), **_BY_HEAD},
        "fp8-512": {"head_dim": 512, **_FP8},
        "mla": {"q_heads": 4, **_MLA},
    }
    ATTENTION += [
        AttentionCase(f"large-{kind}-{name}", seqs=seqs, **shape)
        for kind, seqs in (("mixed", _LONG), ("decode", _BATCH))
        for name, shape in _SHAPES.items()
        if (kind, name) != ("decode", "llama")
    ]
    BY_CARD += [
        case
        for case in ATTENTION
        if case.name.startswith("large") and case.name.endswith(("qwen", "256", "512", "mla"))
    ]
