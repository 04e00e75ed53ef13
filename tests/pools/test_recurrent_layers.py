"""Whole KDA and Mamba-2 layers on the recurrent ops, against transformers' own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kvjax

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

HIDDEN = 16


def rms_norm(x, eps):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps)


def kda_reference():
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearDeltaAttention

    config = transformers.KimiLinearConfig(
        hidden_size=HIDDEN,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        layer_types=["linear_attention", "full_attention"],
        linear_num_heads=3,
        linear_head_dim=8,
    )
    return config, KimiLinearDeltaAttention(config, 0)


def kda(config, w, x, cache, batch):
    def project(x, *names):
        for name in names:
            x = x @ w[f"{name}.weight"].T
        return x

    def heads(x):
        return x.reshape(len(x), config.linear_num_heads, -1)

    qkv = []
    for index, weight in enumerate(np.split(w["conv1d.weight"][:, 0], 3)):
        y = project(x, f"{'qkv'[index]}_proj")
        y, cache = kvjax.causal_conv(y, weight, cache, 0, batch, activation="silu", index=index)
        qkv.append(heads(y))
    a = project(x, "forget_gate.f_a_proj", "forget_gate.f_b_proj") + w["forget_gate.dt_bias"]
    g = -np.exp(w["forget_gate.A_log"][0]) * jax.nn.softplus(heads(a))
    y, cache = kvjax.gated_delta(*qkv, g, jax.nn.sigmoid(project(x, "b_proj")), cache, 0, batch)
    y = rms_norm(y, config.rms_norm_eps) * w["o_norm.weight"]
    y *= jax.nn.sigmoid(heads(project(x, "g_a_proj", "g_b_proj")))
    return project(y.reshape(len(x), -1), "o_proj"), cache


def mamba2_reference():
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

    sizes = {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 6, "chunk_size": 16}
    config = transformers.Mamba2Config(hidden_size=HIDDEN, num_hidden_layers=1, **sizes)
    return config, Mamba2Mixer(config, 0)


def mamba2(config, w, x, cache, batch):
    size, inner, groups = len(x), config.num_heads * config.head_dim, config.n_groups
    x = x @ w["in_proj.weight"].T
    z, y, dt = x[:, :inner], x[:, inner : -config.num_heads], x[:, -config.num_heads :]
    y, cache = kvjax.causal_conv(
        y, w["conv1d.weight"][:, 0], cache, 0, batch, bias=w["conv1d.bias"], activation="silu"
    )
    x, bc = y[:, :inner].reshape(size, config.num_heads, -1), y[:, inner:]
    b, c = jnp.split(bc.reshape(size, 2 * groups, -1), 2, axis=1)
    dt = jax.nn.softplus(dt + w["dt_bias"])
    y, cache = kvjax.ssd(x, dt, -np.exp(w["A_log"]), b, c, cache, 0, batch, d=w["D"])
    y = (y.reshape(size, -1) * jax.nn.silu(z)).reshape(size, groups, -1)
    y = rms_norm(y, config.layer_norm_epsilon).reshape(size, -1) * w["norm.weight"]
    return y @ w["out_proj.weight"].T, cache


@pytest.mark.parametrize(("build", "layer"), [(kda_reference, kda), (mamba2_reference, mamba2)])
def test_a_layer_matches_transformers_through_prefill_and_decode(build, layer):
    config, module = build()
    torch.manual_seed(0)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            weight.normal_(-2.0 if name.endswith("A_log") else 0.0, 0.4)  # A long memory.
        x = torch.randn(2, 90, HIDDEN)
        expected, x = module.eval()(x).numpy(), x.numpy()
    weights = {name: weight.numpy() for name, weight in module.state_dict().items()}

    spec = kvjax.ModelSpec.from_hf(config.to_dict())
    options = {"kv_dtype": "float32", "context_len": 90, "fixed_state_pool": True}
    plan = kvjax.plan(spec, "4MiB", max_running_requests=2, **options)
    cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan)
    seqs = [manager.admit([i] * 90) for i in range(2)]

    @jax.jit
    def forward(cache, inputs, x):
        with jax.default_matmul_precision("highest"):
            return layer(config, weights, x, *cache.begin(inputs))

    def run(cache, counts):
        spans = [
            slice(seq.num_computed, seq.num_computed + n)
            for seq, n in zip(seqs, counts, strict=True)
        ]
        rows, wanted = (np.concatenate([a[0, spans[0]], a[1, spans[1]]]) for a in (x, expected))
        step = manager.prepare(seqs, counts)
        rows = np.pad(rows, [(0, step.bucket.num_tokens - len(rows)), (0, 0)])
        out, cache = forward(cache, step.inputs, rows)
        manager.commit(step)
        return cache, np.abs(out[: len(wanted)] - wanted).max()

    for counts in ([70, 2], [1, 80], [1, 1], [1, 1]):
        cache, error = run(cache, counts)
        assert error < 5e-5

    pool = plan.routes[0]["state"].pool
    *windows, temporal = cache.pools[pool].buffers
    assert run(cache.with_buffers(pool, [*windows, 0 * temporal]), [1, 1])[1] > 1e-2
