"""Tiny model specs of every kind, and Hypothesis strategies for models and plan options."""

from hypothesis import strategies as st

from kvjax.planning import MHA, MLA, LayerSpec, ModelSpec, RecurrentState, Retention, StateTensor

HEADS = MHA(2, 16, 16)
STATE = RecurrentState(
    (StateTensor((24, 3), "auto", 0, num_groups=1, group_width=8),),
    StateTensor((4, 4, 4), "float32", 0),
)
FULL = LayerSpec(HEADS)
WINDOW = LayerSpec(HEADS, Retention("window", 32))
CHUNKED = LayerSpec(HEADS, Retention("chunked", 32))
RECURRENT = LayerSpec(state=STATE)
CROSS = LayerSpec(HEADS, cross_attention=HEADS)

_LAYERS = (
    FULL,
    WINDOW,
    CHUNKED,
    RECURRENT,
    CROSS,
    LayerSpec(),
    LayerSpec(HEADS, state=STATE),
    LayerSpec(MHA(4, 48, 32), Retention("window", 5)),
    LayerSpec(MHA(1, 80, 80)),
    LayerSpec(MHA(2, 16, 16, heavy_channel_num=4)),
    LayerSpec(MLA(32, 16)),
    LayerSpec(MLA(128, 16, index_head_dim=128, index_topk=8)),
)


def model(*layers, context_len=1024):
    return ModelSpec(layers, context_len, max_encoder_len=40 * (CROSS in layers))


@st.composite
def models(draw):
    layers = draw(st.lists(st.sampled_from(_LAYERS), min_size=1, max_size=4))
    if not any(layer.attention or layer.state for layer in layers):
        layers.append(FULL)
    if layers[0].attention and draw(st.booleans()):
        layers.append(LayerSpec(shares_kv_with=0))
    return model(*layers, context_len=draw(st.sampled_from([50, 1024, 1_000_000])))


def plan_options(**fixed):
    return st.fixed_dictionaries(
        {
            "page_size": st.sampled_from([1, 3, 16, 64]),
            "kv_dtype": st.sampled_from(["float32", "bf16", "fp8_e4m3", "fp8_e5m2", "fp4"]),
            "platform": st.sampled_from(["cpu", "gpu", "tpu-v5e"]),
            **fixed,
        },
        optional={
            "max_running_requests": st.integers(1, 40),
            "max_total_tokens": st.integers(64, 5000),
            "swa_full_tokens_ratio": st.sampled_from([0.1, 0.8, 1]),
            "mamba_full_memory_ratio": st.sampled_from([0.2, 0.9]),
            "num_draft_tokens": st.integers(0, 4),
            "draft": st.sampled_from([model(FULL), model(WINDOW, RECURRENT)]),
            "fixed_state_pool": st.booleans(),
            "reuse": st.booleans(),
            "disaggregated_decode": st.booleans(),
        },
    )
