"""Compiles a model's step for TPUs that are not there, and inspects the result."""

import os
import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import kvjax
from kvjax.pools.mamba import LayerState

TOPOLOGIES = {
    "tpu-v4": "v4:2x2x1",
    "tpu-v5e": "v5e:2x2",
    "tpu-v5p": "v5p:2x2x1",
    "tpu-v6e": "v6e:2x2",
    "tpu-v7x": "tpu7x:2x2x1",
}
HIDDEN = 512

_HLO_TYPES = {
    "float32": "f32",
    "uint16": "u16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "f8e4m3fn",
    "float8_e5m2": "f8e5m2",
    "uint8": "u8",
    "int32": "s32",
}
# Not copy-start, with which XLA prefetches an array that is small enough into VMEM.
_COPIES = "copy|transpose|reshape|pad"
_COLLECTIVES = "(all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(-start)?"


def make_mesh(platform, dp=1, tp=1):
    if "TPU_SKIP_MDS_QUERY" not in os.environ or len(socket.if_nameindex()) > 1:
        raise RuntimeError("libtpu must not reach a network. Run these tests by `make test-tpu`.")
    devices = topologies.get_topology_desc(TOPOLOGIES[platform], "tpu").devices
    return Mesh(np.reshape(devices[: dp * tp], (dp, tp)), ("dp", "tp"))


def compile_op(op, *args):
    """The HLO of `op(*args)` for one v6e chip."""
    mesh = make_mesh("tpu-v6e")
    where = NamedSharding(mesh, PartitionSpec())
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(op).lower(*args).compile().as_text()


class Step:
    """One bucket of a small model whose layers project, write, attend and project back."""

    def __init__(
        self, plan, bucket, *, group=4, scan=True, attend=kvjax.attend, recur=None, **options
    ):
        self._recur = recur or self._read_and_write
        self.plan, self.mesh = plan, make_mesh(plan.platform, plan.dp, plan.tp)
        self._group, self._scan, self._attend, self._options = group, scan, attend, options
        cache = jax.eval_shape(lambda: kvjax.KVCache.create(plan, mesh=self.mesh))
        cache = jax.tree.map(self._abstract, cache, cache.partition_specs())
        packed = np.stack([kvjax.StepInputs.empty(bucket).packed] * plan.dp)
        inputs = kvjax.StepInputs(self._abstract(packed, PartitionSpec("dp")), bucket)
        embedding = jax.ShapeDtypeStruct((1024, HIDDEN), jnp.bfloat16)
        args = cache, inputs, self._abstract(embedding, PartitionSpec())
        self.buffers = [buffer for pool in cache.pools for buffer in pool.buffers]
        self.tables = jax.tree.leaves(cache.tables)
        shardings = jax.tree.map(lambda leaf: leaf.sharding, cache), None
        step = jax.jit(self._forward, donate_argnums=0, out_shardings=shardings)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            self.backends = kvjax.backends_used(step, *args)
            compiled = step.lower(*args).compile()
        self.memory, self.text = compiled.memory_analysis(), compiled.as_text()

    def _abstract(self, array, spec):
        sharding = NamedSharding(self.mesh, spec)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    def _forward(self, cache, inputs, embedding):
        cache, batch = cache.begin(inputs)
        carry, layers = (cache, embedding[batch.token_ids]), self.plan.spec.layers

        def apply(layer, spec, carry):
            cache, x = carry
            if spec.state:
                return self._recur(cache, layer, batch, x)
            return self._attention(cache, layer, spec.attention, batch, x, embedding[layer])

        if self._scan:
            return jax.lax.fori_loop(0, len(layers), lambda i, c: apply(i, layers[0], c), carry)
        for layer, spec in enumerate(layers):
            carry = apply(layer, spec, carry)
        return carry

    def _attention(self, cache, layer, shape, batch, x, seed):
        def weights(heads, width):
            values = seed[:, None, None] * jnp.arange(heads * width).reshape(heads, width)
            spec = PartitionSpec(None, None if heads % self.plan.tp else "tp")
            return jax.lax.with_sharding_constraint(values, NamedSharding(self.mesh, spec))

        def project(heads, width):
            return jnp.einsum("te,ehd->thd", x, weights(heads, width))

        if isinstance(shape, kvjax.MHA):
            heads, dim = shape.num_kv_heads, shape.head_dim
            new = {"k": project(heads, dim), "v": -project(heads, shape.v_head_dim)}
            if shape.heavy_channel_num:
                new["label"] = new["k"][..., : shape.heavy_channel_num]
        else:
            heads, dim = self.plan.tp, shape.kv_lora_rank + shape.qk_rope_head_dim
            new = {"k": project(1, dim)}
            if shape.index_head_dim:
                new["index_key"] = project(1, shape.index_head_dim)[:, 0]
        cache = cache.write(layer, batch, **new)
        q, options = project(heads * self._group, dim), dict(self._options)
        if "v" not in new:
            options["scale"] = 192**-0.5
        if options.pop("sinks", False):
            options["sinks"] = q[0, :, 0]
        out = self._attend(q, cache, layer, batch, **options)
        return cache, x + jnp.einsum("thd,ehd->te", out, weights(*out.shape[1:]))

    def _read_and_write(self, cache, layer, batch, x):
        state = jax.tree.map(lambda old: old + x[0, 0], cache.read_state(layer, batch))
        x += sum(part.sum() for part in jax.tree.leaves(state)).astype(x.dtype)
        return cache.write_state(layer, batch, LayerState(*state)), x

    def instructions(self, opcodes, arrays):
        """The instructions of these kinds that take or give one device's part of an array."""
        shapes = [
            f"{_HLO_TYPES[a.dtype.name]}[{','.join(map(str, a.sharding.shard_shape(a.shape)))}]"
            for a in arrays
        ]
        lines = [line.strip() for line in self.text.splitlines()]
        assert all(shape in self.text for shape in shapes), "the HLO's notation has changed"
        lines = [line for line in lines if any(shape in line for shape in shapes)]
        return [line[:200] for line in lines if re.search(rf" ({opcodes})\(", line)]

    def check(self):
        arrays = self.buffers + self.tables
        assert self.instructions(_COLLECTIVES, arrays) == []
        assert self.instructions(_COPIES, arrays) == []
        assert self.memory.temp_size_in_bytes < self.plan.total_bytes / 8
        assert self.memory.alias_size_in_bytes == self.plan.total_bytes
