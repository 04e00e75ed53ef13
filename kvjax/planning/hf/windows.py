"""Decides whether a config's `sliding_window` counts.

Configs carry the field over from the models that they were converted from, and only a family's
code says whether it is read. A wrong guess either way changes what the model attends to.
"""

from kvjax.planning.hf.config import Config

_IN_EVERY_LAYER = """
    doge kyutai_speech_to_text ministral ministral3 mistral mixtral moshi moshi_depth phi3
    phi4_multimodal phimoe qwen3_moe qwen3_omni_moe_talker starcoder2 voxtral_realtime
"""
_IN_NO_LAYER = """
    apertus apertus1p5 arcee aria axk1 biogpt bitnet bloom chameleon codegen cohere cosmos3_edge csm
    ctrl dbrx deepseek_ocr2 deepseek_v2 deepseek_v3 diffllama emu3 ernie4_5 ernie4_5_moe
    ernie4_5_vl_moe falcon flex_olmo gemma glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image
    glm_ocr gpt2 gpt_bigcode gpt_neox gpt_neox_japanese gptj granite granite4_vision granite_docling
    granitemoe granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl hy_v3 hyperclovax
    jais2 jetmoe llama longcat_flash minicpm3 minicpm5_moe minimax_m2 mistral4 molmo2 molmo3 mpt
    nanochat nemotron olmo olmo2 olmoe opt paddleocr_vl persimmon phi qwen3_omni_moe qwen3_vl
    qwen3_vl_moe seed_oss solar_open stablelm xglm youtu
"""


def has_window(config: Config) -> bool:
    """Whether a sliding window is both given and switched on."""
    window = config.find("sliding_window")[1]
    if config.fields.get("sliding_window_size") == window:
        config.ignore("^sliding_window_size$")
    return config.flag("use_sliding_window", True) and window not in (None, 0, -1)


def never_slides(config: Config) -> bool:
    """Whether this family attends to every earlier token, whatever its config says."""
    return config.text("model_type") in _IN_NO_LAYER.split()


def applies_to_every_layer(config: Config) -> bool:
    """Whether the window counts, in a config that has one but does not say for which layers."""
    if never_slides(config):
        return False
    if config.text("model_type") in _IN_EVERY_LAYER.split() or config.flag("use_sliding_window"):
        return True
    window = config.size("sliding_window")
    if window >= config.size("max_position_embeddings", default=window + 1):
        return True  # It spans the whole context, so it drops nothing.
    raise config.error(
        "sliding_window",
        f"is {window}, and kvjax does not know whether a {config.text('model_type')[:60]!r} model "
        "uses it. Set `use_sliding_window` to true if every layer does and to false if none does, "
        "or give `layer_types`",
    )
