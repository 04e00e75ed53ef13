"""The recurrent ops beside fla-core's and vLLM's Triton kernels.

kvjax's states lie in shuffled pages of an arena that is shared with KV, as in a default plan.
"""

import dataclasses
import functools
import importlib
import importlib.util
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.gpu import peers
from benchmarks.gpu.attention import random
from benchmarks.gpu.timing import Contender, graphed, measure, to_jax
from kvjax.pallas.padding import round_up
from kvjax.pallas.recurrent import conv, linear
from kvjax.pallas.recurrent.states import StateBatch, States

_KV_PAGE, _KV_LAYERS = (16, 4, 256), 8
_TAPS = 4
_TOLERANCE = 0.02

Call = Callable[[list[torch.Tensor], torch.Tensor], torch.Tensor]
"""A peer's op on one layer's arguments and states."""


@dataclasses.dataclass(frozen=True)
class RecurrentCase:
    """A step runs the op once for each layer, each with its own inputs and states."""

    group: str
    name: str
    op: str
    """"conv", "delta", "kda" or "ssd"."""
    num_seqs: int
    length: int
    state: tuple[int, ...]
    """[channels, taps - 1], or [heads, V, K]."""
    key_heads: int = 0

    @property
    def layers(self) -> int:
        return 16 if self.op == "conv" else 8

    def compile(self) -> dict[str, Any]:
        types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in self._argument_types()]
        batch, (buffers, pages) = self._batch(), jax.eval_shape(self._arena)

        def step(buffers: Any, pages: Any, batch: StateBatch, layers: list[Any]) -> Any:
            outs = []
            for layer, arrays in enumerate(layers):
                out, new = self._apply(arrays, self._states(buffers, pages, layer), batch)
                outs, buffers = [*outs, out], new.buffers
            return buffers, outs

        lowered = jax.jit(step, donate_argnums=0).lower(
            buffers, pages, batch, [types] * self.layers
        )
        return {"kvjax": lowered.compile()}

    def run(self, steps: dict[str, Any]) -> dict[str, Any]:
        layers = [self._draw() for _ in range(self.layers)]
        initial = random(self.num_seqs, *self.state).to(getattr(torch, self._state_dtype))
        expected = self._reference(layers[-1], initial)

        def check(name: str, out: torch.Tensor) -> None:
            errors = (out.float().reshape(expected.shape) - expected).flatten(1).norm(dim=1)
            worst = (errors / expected.flatten(1).norm(dim=1)).max().item()
            if not worst < _TOLERANCE:
                raise ValueError(f"{name} differs from the reference by {worst:.3g}.")

        def is_finite(name: str, out: torch.Tensor) -> None:
            if not out.isfinite().all():
                raise ValueError(f"{name} is not finite.")

        # States move on with every step, so the first is the one that has a reference.
        contenders = [self._kvjax(steps["kvjax"], layers, initial)]
        check("kvjax", contenders[0].result(contenders[0].step()))
        for name, call in self._peers():
            states = [self._peer_states(name, initial) for _ in layers]

            def step(call: Call = call, states: Any = states) -> torch.Tensor:
                return list(map(call, layers, states))[-1]

            check(name, step())
            contenders.append(graphed(name, step))
        return measure(contenders, self.layers, is_finite)

    # The inputs, and what they should give.

    @property
    def _state_dtype(self) -> str:
        return "bfloat16" if self.op == "conv" else "float32"

    def _argument_types(self) -> list[tuple[tuple[int, ...], str]]:
        count, heads = self.num_seqs * self.length, self.state[0]
        if self.op == "conv":
            return [((count, heads), "bfloat16"), ((heads, _TAPS), "bfloat16")]
        keys = (count, self.key_heads, self.state[2]), "bfloat16"
        gates = (count, heads, self.state[2]) if self.op == "kda" else (count, heads)
        decay = ((heads,) if self.op == "ssd" else gates), "float32"
        return [
            keys,
            keys,
            ((count, *self.state[:2]), "bfloat16"),
            decay,
            ((count, heads), "float32"),
        ]

    def _draw(self) -> list[torch.Tensor]:
        """x and weight; or q, k, v, g, beta, which in Mamba-2 are c, b, x, a and dt."""
        arrays = [
            random(*shape).to(getattr(torch, dtype)) for shape, dtype in self._argument_types()
        ]
        return (
            arrays
            if self.op == "conv"
            else [*arrays[:3], -arrays[3].abs() / 8, arrays[4].sigmoid()]
        )

    def _reference(self, arrays: list[torch.Tensor], state: torch.Tensor) -> torch.Tensor:
        """In float32, token by token."""
        arrays, state = [x.float() for x in arrays], state.float()
        by_seq = functools.partial(torch.unflatten, dim=0, sizes=(self.num_seqs, self.length))
        if self.op == "conv":
            x = torch.cat([state, by_seq(arrays[0]).mT], dim=2)
            sums = (x.unfold(2, _TAPS, 1) * arrays[1][:, None]).sum(-1)
            return torch.nn.functional.silu(sums).mT.flatten(0, 1)
        q, k, v, g, beta = arrays
        if self.op == "ssd":
            g = g * beta
        else:
            q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
            q = q * self.state[2] ** -0.5
        q, k = (x.repeat_interleave(self.state[0] // self.key_heads, 1) for x in (q, k))
        rows, tokens = [], (by_seq(torch.atleast_3d(x)).unbind(1) for x in (q, k, v, g.exp(), beta))
        for q, k, v, decay, beta in zip(*tokens, strict=True):
            state = state * decay[:, :, None]
            u = v if self.op == "ssd" else v - (state * k[:, :, None]).sum(-1)
            state = state + (beta * u)[..., None] * k[:, :, None]
            rows.append((state * q[:, :, None]).sum(-1))
        return torch.stack(rows, dim=1).flatten(0, 1)

    # kvjax.

    def _apply(self, arrays: list[Any], states: States, batch: StateBatch) -> Any:
        options = {"backend": "gpu", "interpret": False}
        if self.op == "conv":
            taps = conv.Taps(arrays[1], None, silu=True, channels_first=True)
            return conv.causal_conv(arrays[0], taps, states, batch, **options)
        q, k, v, g, beta = arrays
        if self.op == "ssd":
            tokens = linear.Tokens(q, k, v, (g * beta)[..., None], beta[..., None])
            return linear.ssd(tokens, None, states, batch, **options)
        scale = self.state[2] ** -0.5
        tokens = linear.Tokens(*map(jnp.atleast_3d, arrays), True, True, scale)
        return linear.gated_delta(tokens, None, states, batch, **options)

    def _batch(self) -> StateBatch:
        slots, none = (
            np.arange(self.num_seqs, dtype=np.int32),
            np.zeros((self.num_seqs, 0), np.int32),
        )
        bounds = np.arange(self.num_seqs + 1, dtype=np.int32) * self.length
        taint = np.zeros(1, np.float32)
        return StateBatch(bounds, slots, slots, slots * 0, *[none] * 4, taint, self.length == 1)

    @property
    def _part_bytes(self) -> int:
        return round_up(math.prod(self.state) * jnp.dtype(self._state_dtype).itemsize // 2, 4096)

    def _arena(self) -> tuple[tuple[jax.Array, ...], jax.Array]:
        width = -(-self.layers * self._part_bytes // (2 * math.prod(_KV_PAGE) * _KV_LAYERS))
        pages = np.random.default_rng(0).permutation(self.num_seqs * width).astype(np.int32)
        shape = (_KV_LAYERS * len(pages), *_KV_PAGE)
        buffers = jnp.zeros(shape, jnp.bfloat16), jnp.zeros(shape, jnp.bfloat16)
        return buffers, jnp.asarray(pages.reshape(self.num_seqs, width))

    def _states(self, buffers: Any, pages: Any, layer: Any) -> States:
        start = jnp.asarray([layer * self._part_bytes], jnp.int32)
        return States(buffers, start, self.state, self._state_dtype, pages, pages.size)

    def _kvjax(self, step: Any, layers: list[Any], initial: torch.Tensor) -> Contender:
        (buffers, pages), batch, arrays = (
            self._arena(),
            jax.device_put(self._batch()),
            to_jax(layers),
        )

        @functools.partial(jax.jit, donate_argnums=0)
        def fill(buffers: Any, layer: Any, values: Any) -> Any:
            return self._states(buffers, pages, layer).write(batch.targets, values).buffers

        for layer in range(self.layers):
            buffers = fill(buffers, layer, to_jax(initial))
        held = [buffers]

        def run() -> Any:
            held[0], outs = step(held[0], pages, batch, arrays)
            return outs

        return Contender("kvjax", run, lambda outs: torch.from_dlpack(outs[-1].block_until_ready()))

    # The peers.

    def _peers(self) -> list[tuple[str, Call]]:
        bounds = torch.arange(self.num_seqs + 1, dtype=torch.int32, device="cuda") * self.length
        if self.op in ("delta", "kda"):
            found = importlib.util.find_spec("fla")
            return [("fla-core", functools.partial(self._fla, bounds.long()))] if found else []
        if peers.vllm_mamba("causal_conv1d") is None:
            return []
        if self.op == "conv":
            return [("vLLM Triton", self._vllm_conv(bounds))]
        return [("vLLM Triton", self._vllm_ssd(bounds))]

    def _peer_states(self, name: str, initial: torch.Tensor) -> torch.Tensor:
        """fla-core has no pool, and keeps `[K, V]`. In vLLM's pools slot 0 is padding."""
        if name == "fla-core":
            return initial.mT.contiguous()
        pool = torch.cat([initial[:1], initial])
        return pool.mT.contiguous().mT if self.op == "conv" else pool

    def _fla(self, bounds: torch.Tensor, arrays: list[torch.Tensor], states: torch.Tensor) -> Any:
        name = "kda" if self.op == "kda" else "gated_delta_rule"
        module = importlib.import_module(f"fla.ops.{name}")
        options = {"initial_state": states, "output_final_state": True}
        if self.length == 1:
            op, (q, k, v, g, beta) = (
                getattr(module, f"fused_recurrent_{name}"),
                (x[:, None] for x in arrays),
            )
        else:
            op, (q, k, v, g, beta) = getattr(module, f"chunk_{name}"), (x[None] for x in arrays)
            options["cu_seqlens"] = bounds
        with torch.no_grad():
            return op(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **options)[0]

    def _vllm_conv(self, bounds: torch.Tensor) -> Call:
        module, slots = peers.vllm_mamba("causal_conv1d"), bounds[1:] // self.length
        if self.length == 1:
            return lambda arrays, pool: module.causal_conv1d_update(
                arrays[0], pool, arrays[1], None, "silu", slots, out=torch.empty_like(arrays[0])
            )
        blocks = torch.arange(self.num_seqs * self.length // 8, dtype=torch.int32, device="cuda")
        table = {
            "batch_ptr": blocks // (self.length // 8),
            "token_chunk_offset_ptr": blocks % (self.length // 8),
        }
        sizes = {"tot": len(blocks), "mlist": None, "mlist_len": len(blocks), "offsetlist": None}
        metadata, has_state = SimpleNamespace(nums_dict={8: sizes | table}, **table), slots > 0
        return lambda arrays, pool: (
            module.causal_conv1d_fn(
                arrays[0].T, arrays[1], None, pool, bounds, slots, has_state, metadata=metadata
            ).T
        )

    def _vllm_ssd(self, bounds: torch.Tensor, chunk: int = 128) -> Call:
        slots, per_seq = bounds[1:] // self.length, self.length // chunk
        edges = torch.arange(self.num_seqs * per_seq + 1, dtype=torch.int32, device="cuda")
        table = bounds, edges * chunk, slots * per_seq - 1, edges[:-1] // max(per_seq, 1)
        zeros = torch.zeros(self.state[0], 1, device="cuda").expand(self.state[:2])

        def call(arrays: list[torch.Tensor], pool: torch.Tensor) -> torch.Tensor:
            (c, b, x, a, dt), out = arrays, torch.empty_like(arrays[2])
            if self.length == 1:
                dt, a = dt[..., None].expand(x.shape), a[:, None, None].expand(self.state)
                update = peers.vllm_mamba("mamba_ssm").selective_state_update
                update(pool, x, dt, a, b, c, zeros, zeros, state_batch_indices=slots, out=out)
            else:
                peers.vllm_mamba("ssd_combined").mamba_chunk_scan_combined_varlen(
                    *(x, dt, a, b, c, chunk, *table, out),
                    initial_states=pool[1:],
                    state_dtype=pool.dtype,
                )
            return out

        return call
