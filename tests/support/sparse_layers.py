"""The attention layers of the sparse and compressed families, on kvjax and with tiny sizes.

Each takes transformers' config, the weights `w` of its attention module, the model's `rotate`,
and the layer's input `x [T, hidden]`.
"""

import jax
import jax.numpy as jnp

import kvjax

COMMON = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 4, "pad_token_id": 0}
EXPERTS = {"moe_intermediate_size": 8, "n_routed_experts": 2, "num_experts_per_tok": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
INDEXER = {"index_n_heads": 12, "index_head_dim": 16}
LINEAR = {"layer_types": ["linear_attention", "indexed_attention"], "num_hidden_layers": 2}
V4 = {
    **EXPERTS,
    **INDEXER,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 8,
    "index_topk": 3,
    "sliding_window": 5,
    "num_hidden_layers": 1,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
}


def project(w, name, x, *shape):
    return (x @ w[f"{name}.weight"].T).reshape(len(x), *shape or [-1])


def rms_norm(x, weight=1, eps=1e-6):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def layer_norm(w, name, x):
    return rms_norm(x - x.mean(-1, keepdims=True), w[f"{name}.weight"]) + w[f"{name}.bias"]


def softmax_pool(values, logits):
    return (values * jax.nn.softmax(logits, axis=1)).sum(1)


def deepseek_v4(config, w, rotate, x, cache, layer, batch):
    low = rms_norm(project(w, "q_a_proj", x), w["q_a_norm.weight"])
    q = rms_norm(project(w, "q_b_proj", low, -1, config.head_dim))
    row = rms_norm(project(w, "kv_proj", x, 1, -1), w["kv_norm.weight"])
    cache = cache.write(layer, batch, rotate(row, batch.positions))

    def compress(cache, name, role):
        bias = w[f"{name}.position_bias"]
        size = len(bias)

        def pool(inputs, positions):
            values, logits = jnp.split(inputs, 2, axis=-1)
            logits += jnp.tile(bias, (inputs.shape[1] // size, 1))
            if inputs.shape[1] > size:
                logits = logits.at[:, :size].add(jnp.where(positions == 0, -1e30, 0)[:, None, None])
                half = values.shape[2] // 2
                values, logits = (
                    jnp.concatenate([a[:, :size, :half], a[:, size:, half:]], axis=1)
                    for a in (values, logits)
                )
            rows = rms_norm(softmax_pool(values, logits), w[f"{name}.kv_norm.weight"])
            rows = rotate(rows[:, None], positions)
            return rows[:, 0] if role == "index" else rows

        inputs = jnp.hstack([project(w, f"{name}.{kind}_proj", x) for kind in ("kv", "gate")])
        return kvjax.compress(inputs, pool, cache, layer, batch, role=role)

    cache, selected = compress(cache, "compressor", "entries"), {}
    if "compressor.indexer.position_bias" in w:
        cache = compress(cache, "compressor.indexer", "index")
        asking = project(w, "compressor.indexer.q_b_proj", low, -1, config.index_head_dim)
        weights = project(w, "compressor.indexer.scorer.weights_proj", x)
        selected["entries"] = kvjax.select_tokens(
            rotate(asking, batch.positions), cache, layer, batch, weights=weights, role="index"
        )
    options = {"role": ("attention", "entries"), "selected": selected, "sinks": w["sinks"]}
    out = kvjax.attend(rotate(q, batch.positions), cache, layer, batch, **options)
    out = rotate(out, -batch.positions).reshape(len(x), config.o_groups, -1)
    grouped = w["o_a_proj.weight"].reshape(config.o_groups, -1, out.shape[2])
    return project(
        w, "o_b_proj", jnp.einsum("tgi,goi->tgo", out, grouped).reshape(len(x), -1)
    ), cache


def _latent_inputs(config, w, x, eps):
    """The low-rank query, each head's query, and the row."""
    low = rms_norm(project(w, "q_a_proj", x), w["q_a_layernorm.weight"], eps)
    latent, rotary = jnp.split(
        project(w, "kv_a_proj_with_mqa", x, 1, -1), [config.kv_lora_rank], -1
    )
    q = project(w, "q_b_proj", low, config.num_attention_heads, -1)
    return low, q, rms_norm(latent, w["kv_a_layernorm.weight"], eps), rotary


def _absorbed(config, w, q, q_rotary, *arguments, **options):
    up = w["kv_b_proj.weight"].reshape(config.num_attention_heads, -1, config.kv_lora_rank)
    to_key, to_value = jnp.split(up, [config.qk_nope_head_dim], axis=1)
    q = jnp.concatenate([jnp.einsum("thd,hdr->thr", q, to_key), q_rotary], axis=-1)
    out = jnp.einsum("thr,hdr->thd", kvjax.attend(q, *arguments, **options), to_value)
    return project(w, "o_proj", out.reshape(len(q), -1))


def deepseek_v32(config, w, rotate, x, cache, layer, batch):
    def rotate_pairs(x):
        return rotate(jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=-1), batch.positions)

    low, q, latent, rotary = _latent_inputs(config, w, x, 1e-6)
    key = layer_norm(w, "indexer.k_norm", project(w, "indexer.wk", x, 1, -1))
    row = jnp.concatenate([latent, rotate_pairs(rotary)], axis=-1)
    cache = cache.write(layer, batch, row, index_key=rotate(key, batch.positions)[:, 0])
    asking = rotate(project(w, "indexer.wq_b", low, -1, config.index_head_dim), batch.positions)
    weights = project(w, "indexer.weights_proj", x)
    selected = kvjax.select_tokens(asking, cache, layer, batch, weights=weights)
    q, q_rotary = jnp.split(q, [config.qk_nope_head_dim], axis=-1)
    out = _absorbed(config, w, q, rotate_pairs(q_rotary), cache, layer, batch, selected=selected)
    return out, cache


def glm5_next(config, w, rotate, x, cache, layer, batch):
    def pool(inputs, positions):
        keys, logits = jnp.split(inputs, 2, axis=-1)
        return softmax_pool(keys, logits + w["indexer.index_kpool_compress_ape"])

    low, q, latent, _ = _latent_inputs(config, w, x, config.rms_norm_eps)
    key = layer_norm(w, "indexer.k_norm", project(w, "indexer.wk", x))
    inputs = jnp.hstack([key, x @ w["indexer.index_kpool_compress_gate"].T])
    cache = kvjax.compress(
        inputs, pool, cache.write(layer, batch, latent), layer, batch, role="index"
    )
    asking = project(w, "indexer.wq_b", low, -1, config.index_head_dim)
    weights = project(w, "indexer.weights_proj", x)
    selected = kvjax.select_tokens(asking, cache, layer, batch, weights=weights, role="index")
    return _absorbed(config, w, q, q[..., :0], cache, layer, batch, selected=selected), cache


def _write_heads(config, w, rotate, x, cache, layer, batch):
    k, v = (project(w, name, x, -1, config.head_dim) for name in ("k_proj", "v_proj"))
    k = rotate(rms_norm(k, 1 + w["k_norm.weight"]), batch.positions)
    return cache.write(layer, batch, k, v)


def qwen4(config, w, rotate, x, cache, layer, batch):
    def pool(keys, positions):
        mean = rms_norm(keys.mean(1, keepdims=True), 1 + w["indexer.k_layernorm.weight"])
        return rotate(mean, positions)[:, 0]

    cache = _write_heads(config, w, rotate, x, cache, layer, batch)
    heads = project(w, "indexer.index_qk_proj", x, -1, config.indexer_head_dim)
    cache = kvjax.compress(heads[:, -1], pool, cache, layer, batch, role="index")
    asking = rotate(rms_norm(heads[:, :-1], 1 + w["indexer.q_layernorm.weight"]), batch.positions)
    weights = jnp.ones(asking.shape[:2])
    selected = kvjax.select_tokens(asking, cache, layer, batch, weights=weights, role="index")
    q, gate = jnp.split(project(w, "q_proj", x, -1, 2 * config.head_dim), 2, axis=-1)
    q = rotate(rms_norm(q, 1 + w["q_norm.weight"]), batch.positions)
    out = kvjax.attend(q, cache, layer, batch, selected=selected) * jax.nn.sigmoid(gate)
    return project(w, "o_proj", out.reshape(len(x), -1)), cache


def minimax_m3(config, w, rotate, x, cache, layer, batch):
    def heads(name, size):
        normed = rms_norm(project(w, f"{name}_proj", x, -1, size), 1 + w[f"{name}_norm.weight"])
        return rotate(normed, batch.positions)

    cache = _write_heads(config, w, rotate, x, cache, layer, batch)
    key, asking = (heads(f"indexer.{name}", config.index_head_dim) for name in "kq")
    cache = cache.write(layer, batch, key[:, 0], role="index")
    selected = kvjax.select_tokens(asking, cache, layer, batch, role="index")
    out = kvjax.attend(heads("q", config.head_dim), cache, layer, batch, selected=selected)
    return project(w, "o_proj", out.reshape(len(x), -1)), cache


def rotate_first(inv_freq, x, positions):
    """Rope on the first values, whose two halves are paired."""
    angles, size = positions[:, None, None] * inv_freq, len(inv_freq)
    a, b, rest = jnp.split(x, [size, 2 * size], axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def rotate_last(inv_freq, x, positions):
    """Rope on the last values, of which neighbours are paired."""
    rest, own = jnp.split(x, [x.shape[-1] - 2 * len(inv_freq)], axis=-1)
    own = rotate_first(inv_freq, jnp.concatenate([own[..., ::2], own[..., 1::2]], -1), positions)
    pairs = jnp.stack(jnp.split(own, 2, axis=-1), axis=-1).reshape(own.shape)
    return jnp.concatenate([rest, pairs], axis=-1)


FAMILIES = {
    "v3.2": (
        "deepseek_v32",
        deepseek_v32,
        {**LATENT, **INDEXER, "qk_rope_head_dim": 4, "num_key_value_heads": 4, "index_topk": 7}
        | {"num_hidden_layers": 1, "intermediate_size": 8},
    ),
    "v4-sparse": (
        "deepseek_v4",
        deepseek_v4,
        V4 | {"layer_types": ["compressed_sparse_attention"]},
    ),
    "v4-heavy": (
        "deepseek_v4",
        deepseek_v4,
        V4 | {"layer_types": ["heavily_compressed_attention"]},
    ),
    "qwen4": (
        "qwen4_text",
        qwen4,
        {**LINEAR, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 8}
        | {"indexer_n_heads": 12, "indexer_head_dim": 16, "indexer_budget": 8, "hc_lowrank": 4}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        | {"linear_key_head_dim": 4, "linear_value_head_dim": 4},
    ),
    "glm5_next": (
        "glm5_next_text",
        glm5_next,
        {**LINEAR, **LATENT, **INDEXER, "num_key_value_heads": 4, "intermediate_size": 8}
        | {"index_topk": 8, "index_kpool": 4, "linear_num_heads": 2, "linear_head_dim": 4}
        | {"mlp_layer_types": ["dense"] * 2},
    ),
    "minimax_m3": (
        "minimax_m3_vl_text",
        minimax_m3,
        {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "num_key_value_heads": 2}
        | {"head_dim": 16, "rotary_dim": 8, "index_n_heads": 2, "index_head_dim": 16}
        | {"index_block_size": 4, "index_topk_blocks": 3, "mlp_layer_types": ["dense"]}
        | {"dense_intermediate_size": 8},
    ),
}
"""The `model_type`, the layer, and the config's fields. The sparse layer is the model's last."""
