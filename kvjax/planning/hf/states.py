"""The states of recurrent layers. A convolution keeps one input fewer than its kernel is wide."""

from kvjax.errors import InvalidArgumentError
from kvjax.planning.dtypes import UNQUANTIZED, canonical_dtype
from kvjax.planning.formats import RecurrentState, StateTensor
from kvjax.planning.hf.config import Config


def conv_window(channels: int, kernel: int) -> tuple[StateTensor, ...]:
    return (StateTensor((channels, kernel - 1), "auto", 0),) if kernel > 1 else ()


def temporal(config: Config, *shape: int) -> StateTensor:
    """A state that is split by its first axis, in float32 unless the config says otherwise."""
    names = ("mamba_ssm_cache_dtype", "mamba_ssm_dtype")
    given = config.text(*names, default="float32")
    try:
        dtype = "auto" if given == "auto" else canonical_dtype(given)
    except InvalidArgumentError:
        dtype = ""
    if dtype not in (*UNQUANTIZED, "auto"):
        raise config.unsupported(*config.find(*names))
    return StateTensor(shape, dtype, 0)


def mamba1(config: Config, channels: int, state_size: int, kernel: int) -> RecurrentState:
    return RecurrentState(conv_window(channels, kernel), temporal(config, channels, state_size))


def mamba2(config: Config, *names: str) -> RecurrentState:
    """Mamba2 and gated delta rule, from the fields for heads, width, groups, state and kernel."""
    num_heads, width, num_groups, state_size, kernel = map(config.size, names)
    channels = num_heads * width + 2 * num_groups * state_size
    conv = StateTensor((channels, max(1, kernel - 1)), "auto", 0, num_groups, 2 * state_size)
    return RecurrentState((conv,) * (kernel > 1), temporal(config, num_heads, width, state_size))


def gated_delta(config: Config) -> RecurrentState:
    names = (
        "num_value_heads",
        "value_head_dim",
        "num_key_heads",
        "key_head_dim",
        "conv_kernel_dim",
    )
    return mamba2(config, *(f"linear_{name}" for name in names))


def delta_attention_sizes(config: Config) -> tuple[int, int, int]:
    """KDA's heads, their width, and the kernel."""
    config.ignore("^linear_(num_heads|head_dim|conv_kernel_dim)$")
    old = config.section("linear_attn_config")
    if old.fields:
        return old.size("num_heads"), old.size("head_dim"), old.size("short_conv_kernel_size")
    kernel = config.size("linear_conv_kernel_dim", "short_conv_kernel_size")
    return config.size("linear_num_heads"), config.size("linear_head_dim"), kernel


def delta_attention(config: Config, num_heads: int, width: int, kernel: int) -> RecurrentState:
    """Kimi's delta attention, with a convolution each for queries, keys and values."""
    conv = StateTensor((max(1, kernel - 1), num_heads * width), "auto", 1)
    return RecurrentState((conv,) * 3 * (kernel > 1), temporal(config, num_heads, width, width))
