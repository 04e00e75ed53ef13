"""The linear recurrences on TPU: a kernel for single tokens, and XLA for chunks of them.

The kernel takes a block of one sequence's heads at a time from its source slot to its target, so a
state crosses HBM once each way. The next block's read and the last ones' writes overlap the work.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kvjax.pallas.padding import LANES, SUBLANES
from kvjax.pallas.recurrent.linear import Tokens
from kvjax.pallas.recurrent.linear.chunks import run_chunks
from kvjax.pallas.recurrent.linear.phases import run_phases
from kvjax.pallas.recurrent.linear.terms import Terms, advancing
from kvjax.pallas.recurrent.states import StateBatch, States
from kvjax.pallas.tpu_common import IN_HBM, beyond_smem, output_like, tpu_call

_MAX_BLOCK_BYTES = 1 << 20
"""In float32. Four blocks are in VMEM."""
_MAX_BLOCK_HEADS = 16
"""The kernel's code is repeated for each."""


def unsupported(
    tokens: Tokens, skip: Array | None, states: States, batch: StateBatch
) -> str | None:
    _, value_dim, key_dim = states.shape
    rows = SUBLANES * 4 // states.buffers[0].dtype.itemsize
    if states.dtype == "float16":
        return "the state is float16, which a TPU does not compute in"
    if states.is_flat or key_dim % LANES or value_dim % rows:
        return f"a head's state is {value_dim} x {key_dim}, not whole tiles of {rows} x {LANES}"
    if 4 * value_dim * key_dim > _MAX_BLOCK_BYTES:
        return f"a head's state of {value_dim} x {key_dim} is too large for VMEM"
    return beyond_smem(3 * len(batch.targets) + 1)


def gated_delta(
    tokens: Tokens, skip: Array | None, states: States, batch: StateBatch, *, interpret: bool
) -> tuple[Array, States]:
    advance = advancing(functools.partial(_advance, interpret=interpret))
    return run_phases(advance, run_chunks, tokens, skip, states, batch)


ssd = gated_delta


def _advance(
    tokens: Terms, states: States, sources: Array, targets: Array, *, interpret: bool
) -> tuple[Array, States]:
    count, (num_heads, value_dim, key_dim) = len(targets), states.shape
    most = min(_MAX_BLOCK_HEADS, _MAX_BLOCK_BYTES // (4 * value_dim * key_dim))
    heads = max(size for size in range(1, most + 1) if num_heads % size == 0)
    blocks = num_heads // heads

    # What multiplies a state's columns comes as rows, and what is added to its rows as columns.
    q, k = (jnp.repeat(x, num_heads // x.shape[1], axis=1) for x in (tokens.q, tokens.k))
    rows, v = [q, k, jnp.broadcast_to(jnp.exp(tokens.g), k.shape)], tokens.v
    if tokens.beta is not None:
        rows, v = [*rows, tokens.beta * k], tokens.beta * v
    by_key = jnp.stack([x.reshape(count * blocks, heads, key_dim) for x in rows], axis=1)
    by_value = v.reshape(count * blocks, heads, value_dim).mT

    # The sequences that have work come first, in their order.
    order = jnp.argsort(targets < 0, stable=True).astype(jnp.int32)
    num_steps = blocks * jnp.sum(targets >= 0, dtype=jnp.int32)

    def spec(array: Array) -> pl.BlockSpec:
        def index(step: Array, order_ref: Any, *_: Any) -> tuple[Any, ...]:
            own = order_ref[lax.div(step, blocks)] * blocks + lax.rem(step, blocks)
            return own, *[0] * (array.ndim - 1)

        return pl.BlockSpec((None, *array.shape[1:]), index)

    (buffer,) = states.buffers
    sources, targets = (jnp.where(x < 0, -1, x + states.start)[order] for x in (sources, targets))
    staging = pltpu.VMEM((2, heads, value_dim, key_dim), buffer.dtype)
    buffer, out = tpu_call(
        functools.partial(_kernel, blocks=blocks, dtype=states.dtype),
        name="advance_states",
        out_type=(output_like(buffer, buffer.shape), output_like(by_value, by_value.shape)),
        interpret=interpret,
        aliased_input=6,
        num_scalar_prefetch=4,
        grid=(count * blocks,),
        in_specs=[spec(by_key), spec(by_value), IN_HBM],
        out_specs=(IN_HBM, spec(by_value)),
        scratch_shapes=[staging, staging, pltpu.SemaphoreType.DMA((2, 2))],
    )(order, sources, targets, num_steps[None], by_key, by_value, buffer)
    return out.mT.reshape(tokens.v.shape), states.with_buffers([buffer])


def _kernel(*refs: Any, blocks: int, dtype: str) -> None:
    _, sources_ref, targets_ref, num_steps_ref, by_key_ref, by_value_ref, before_ref = refs[:7]
    after_ref, out_ref, old_ref, new_ref, semaphores = refs[7:]
    step, num_steps, heads = pl.program_id(0), num_steps_ref[0], old_ref.shape[1]

    def in_pool(pool_ref: Any, slots_ref: Any, step: Array) -> Any:
        slot = jnp.maximum(slots_ref[lax.div(step, blocks)], 0)
        return pool_ref.at[slot, pl.ds(lax.rem(step, blocks) * heads, heads)]

    def read(step: Array) -> Any:
        source, half = in_pool(before_ref, sources_ref, step), lax.rem(step, 2)
        return pltpu.make_async_copy(source, old_ref.at[half], semaphores.at[0, half])

    def write(step: Array) -> Any:
        target, half = in_pool(after_ref, targets_ref, step), lax.rem(step, 2)
        return pltpu.make_async_copy(new_ref.at[half], target, semaphores.at[1, half])

    @pl.when(step < num_steps)
    def advance_block() -> None:
        pl.when(step == 0)(lambda: read(step).start())
        pl.when(step + 1 < num_steps)(lambda: read(step + 1).start())
        read(step).wait()
        pl.when(step >= 2)(lambda: write(step - 2).wait())

        half, is_fresh = lax.rem(step, 2), sources_ref[lax.div(step, blocks)] < 0
        out = jnp.zeros(out_ref.shape, jnp.float32)
        for head in range(heads):
            own = pl.ds(head, 1)
            q, k, decay, *erasers = (by_key_ref[i, own, :] for i in range(by_key_ref.shape[0]))
            state = lax.bitcast_convert_type(old_ref[half, head], dtype).astype(jnp.float32)
            state, u = jnp.where(is_fresh, 0.0, state) * decay, by_value_ref[:, own]
            if erasers:
                u -= (state * erasers[0]).sum(axis=1, keepdims=True)
            state += u * k
            new_ref[half, head] = lax.bitcast_convert_type(state.astype(dtype), new_ref.dtype)
            is_own = lax.broadcasted_iota(jnp.int32, out.shape, 1) == head
            out = jnp.where(is_own, (state * q).sum(axis=1, keepdims=True), out)
        out_ref[...] = out
        write(step).start()

        is_last = step == num_steps - 1
        pl.when(is_last & (step >= 1))(lambda: write(step - 1).wait())
        pl.when(is_last)(lambda: write(step).wait())
