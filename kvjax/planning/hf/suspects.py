"""Refuses a config with a field that sounds as if it bears on the cache but was not understood."""

import re

from kvjax.planning.hf.config import Config

_SUSPECT = r"""(?ix)
    # Recurrent state.
    mamba | ssm | (^|_)conv(\d|_|$) | ^linear_ | recurren | lru_ | rwkv | lstm | state_size
    | d_state | lightning | ^kda | ^gdn | mem_len
    # Windows and sparsity.
    | window | sliding | (^|_)swa(_|$) | local_(att|layer) | chunk | ^index(er)?_ | (^|_)[nd]sa(_|$)
    | sparse_(att|config) | blocksparse | compress
    # Heads and sharing.
    | (^|_)kv(_|$) | key_value | head_(dim|size) | (dim|d)_head$ | heads(_|$) | multi_query
    | query_groups | ^use_cla$ | cache | cross_ | latent_dim | attention_other
    # Layers that differ, or run more than once.
    | layer_types | block_(type|config) | mixer_type | hybrid | pattern | att(n|ention)_every
    | att(n|ention)_(layer|type|interval|idx|indices|config|period)
    | (^|_)loops?(_|$) | cycles | ut_steps | recursion
"""
_HARMLESS = re.compile(
    r"""(?ix)
    vision | visual | audio | image | video | speech | ^mm_ | encoder | resampler | expert | moe
    | activation | mlp | ffn | feed_forward | lm_head
    | ^(no_|layer_)?rope_ | _rope_(theta|interleave)
    | dropout | bias | norm | scale | multiplier | _eps | _kernels$ | _init | token_(id|index)
    | ^(use_cache|cache_implementation|pruned_heads|quantization_config|compression_config)$
    | ^(ignore_index|index_n_heads|kv_cache_dtype|clip_qkv|use_cache_(quantization|kernel))$
    | ^(index_share_for_mtp_iteration|for_llm_compressor)$
    # Query heads, once the size of a head is known.
    | ^num_(attention_heads_per_layer|sliding_attention_heads|attention_heads)$
    """
)


def refuse_unread(config: Config) -> None:
    for name in config.names(_SUSPECT):
        value = config.fields[name]
        is_off = value is None or (isinstance(value, int | float | str | list | dict) and not value)
        if not (is_off or name in config.understood or _HARMLESS.search(name)):
            raise config.unsupported(name, value)
