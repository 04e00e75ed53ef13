import ml_dtypes
import numpy as np
import pytest

from kvjax.errors import InvalidArgumentError, PlanError
from kvjax.planning import (
    MHA,
    MLA,
    LayerSpec,
    ModelSpec,
    RecurrentState,
    Retention,
    StateTensor,
    pool_layout,
)
from kvjax.planning.dtypes import TPU_PLATFORMS, canonical_dtype, canonical_platform
from tests.support.specs import CROSS, FULL, HEADS, RECURRENT, STATE, WINDOW, model

NSA = MLA(512, 64, 128, 2048)


def layout(format, kv_dtype, platform="gpu", **sizes):
    sizes = {"num_layers": 3, "num_pages": 5, "page_size": 16, **sizes}
    return pool_layout(format, kv_dtype=kv_dtype, platform=platform, **sizes)


def shapes(pool):
    return {buffer.name: (*buffer.page_shape, buffer.dtype) for buffer in pool.buffers}


@pytest.mark.parametrize(
    ("format", "kv_dtype", "expected"),
    [
        (MHA(4, 192, 128), "bf16", 4 * 320 * 2),
        (MHA(4, 192, 128), "fp4", 4 * 320 * 9 // 16),
        (MHA(8, 128, 128, 32), "bf16", 8 * (256 + 32) * 2),
        (MLA(512, 64), "fp8_e5m2", 576),
        (MLA(512, 64), "fp4", 324),
        (NSA, "bf16", 1152 + 132),
        (NSA, "fp8_e4m3", 656 + 132),
        (MLA(512, 64, 128, 2048, packed_rows=False), "fp8_e4m3", 576 + 132),
        (MLA(512, 64, 128, 2048, fp8_index=False), "bf16", 1152 + 256),
    ],
)
def test_bytes_per_token_and_layer(format, kv_dtype, expected):
    assert layout(format, kv_dtype).row_bytes == expected
    assert layout(format, kv_dtype).page_bytes == 3 * 16 * expected


def test_fp8_scales_are_counted_for_every_layer_that_shares_the_pool():
    assert layout(HEADS, "fp8", num_groups=2).total_bytes == 5 * 3 * 16 * 64 + 2 * 3 * 2 * 4
    assert layout(NSA, "fp8").scale_bytes == layout(HEADS, "bf16").scale_bytes == 0


def test_the_cpu_stores_narrow_floats_as_integers():
    assert shapes(layout(HEADS, "bf16", "cpu"))["k"] == (16, 2, 16, "uint16")
    assert shapes(layout(HEADS, "bf16", "gpu"))["k"] == (16, 2, 16, "bfloat16")


@pytest.mark.parametrize(("kv_dtype", "conv"), [("float32", "float32"), ("fp4", "bfloat16")])
def test_state_follows_the_kv_dtype_but_is_never_quantised(kv_dtype, conv):
    pool = layout(STATE, kv_dtype)
    assert shapes(pool) == {"conv0": (24, 3, conv), "temporal": (4, 4, 4, "float32")}
    assert pool.page_size == 1


@pytest.mark.parametrize("platform", TPU_PLATFORMS)
@pytest.mark.parametrize(
    ("format", "kv_dtype", "growth"),
    [
        (MHA(8, 128, 128), "bf16", 1),
        (MHA(1, 128, 128), "fp8_e4m3", 2),
        (MHA(3, 128, 128), "fp8_e4m3", 4 / 3),
        (MHA(2, 64, 64), "bf16", 1),
        (MHA(3, 64, 64), "bf16", 4 / 3),
        (MHA(2, 192, 128), "bf16", 512 / 320),
        (MLA(512, 64), "bf16", 640 / 576),
    ],
)
def test_tpu_padding(format, kv_dtype, growth, platform):
    padded = layout(format, kv_dtype, platform).page_bytes
    assert padded == round(growth * layout(format, kv_dtype).page_bytes)


def test_slots_beyond_int32_are_refused_with_the_limit():
    with pytest.raises(PlanError, match="2,147,483,647"):
        layout(HEADS, "bf16", num_pages=2**26)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("BF16", "bf16"),
        ("torch.bfloat16", "bf16"),
        (ml_dtypes.bfloat16, "bf16"),
        (np.dtype("float32"), "float32"),
        (np.float16, "float16"),
        ("fp8", "fp8_e4m3"),
        ("fp8-e5m2", "fp8_e5m2"),
        ("fp4_e2m1", "fp4"),
    ],
)
def test_dtype_spellings(given, name):
    assert canonical_dtype(given) == name


@pytest.mark.parametrize(
    ("given", "name"), [("CUDA", "gpu"), ("v5e", "tpu-v5e"), ("TPU v6e", "tpu-v6e")]
)
def test_platform_spellings(given, name):
    assert canonical_platform(given) == name


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MHA(0, 64, 64), "num_kv_heads"),
        (lambda: MHA(1, 64, 64, heavy_channel_num=65), "heavy_channel_num"),
        (lambda: MLA(512.0, 64), "kv_lora_rank"),
        (lambda: Retention("window"), "num_tokens"),
        (lambda: Retention("sliding", 8), "full, window, chunked"),
        (lambda: StateTensor((4, 4), "fp8"), "float32, float16 or bf16"),
        (lambda: StateTensor((4, 4), "auto", 2), "shard_axis"),
        (lambda: RecurrentState((), None), "one StateTensor or more"),
        (lambda: LayerSpec(STATE), "attention is MHA or MLA"),
        (lambda: LayerSpec(HEADS, Retention("state")), "give `state`"),
        (lambda: model(), "number of layers"),
        (lambda: model(HEADS), "tuple of LayerSpec"),
        (lambda: model(FULL, context_len=0), "context_len"),
        (lambda: ModelSpec((CROSS,), 64), "max_encoder_len"),
        (lambda: model(FULL, LayerSpec(shares_kv_with=1)), "shares_kv_with of layer 1"),
        (lambda: model(RECURRENT, LayerSpec(shares_kv_with=0)), "stores none"),
        (lambda: model(WINDOW, LayerSpec(HEADS, shares_kv_with=0)), "cannot differ"),
        (lambda: layout(FULL, "bf16"), "A format is"),
        (lambda: layout(HEADS, "bf16", num_pages=1), "reserved page"),
    ],
)
def test_impossible_descriptions(build, message):
    with pytest.raises(InvalidArgumentError, match=message):
        build()
