"""The linear recurrences in Mosaic GPU, on instructions that every card since Ampere has.

`single` advances states by one token. Longer runs take two kernels: `prepare` finds what needs no
state, for all chunks at once, and `scan` takes each state through its chunks. Those multiply in
bfloat16, so other types, and heads that they have no room for, take XLA's chunks.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from kvjax.pallas import ampere, targets
from kvjax.pallas import gpu_ops as ops
from kvjax.pallas.recurrent import gpu_states
from kvjax.pallas.recurrent.linear import Tokens, chunks
from kvjax.pallas.recurrent.linear.gpu import prepare, scan, single
from kvjax.pallas.recurrent.linear.phases import Chunks, Work, run_phases
from kvjax.pallas.recurrent.states import StateBatch, States

_MAX_KEY_DIM = 512


def unsupported(
    tokens: Tokens, skip: Array | None, states: States, batch: StateBatch
) -> str | None:
    key_dim = states.shape[2]
    if key_dim % 4 or key_dim > _MAX_KEY_DIM:
        return f"it needs keys whose size is a multiple of 4 up to {_MAX_KEY_DIM}, not {key_dim}"
    if any(array.dtype.itemsize not in (2, 4) for array in jax.tree.leaves(tokens)):
        return "it needs numbers of 16 or 32 bits"
    reason = gpu_states.unsupported_runs(states, key_dim)
    return reason or ops.unsupported_types(tokens, skip, states, batch)


def gated_delta(
    tokens: Tokens, skip: Array | None, states: States, batch: StateBatch, *, interpret: bool
) -> tuple[Array, States]:
    advance = functools.partial(single.advance, interpret=interpret)
    in_kernels = functools.partial(_run_chunks, interpret=interpret)
    run_chunks = in_kernels if _suits_tensor_cores(tokens) else chunks.run_chunks
    return run_phases(advance, run_chunks, tokens, skip, states, batch)


ssd = gated_delta


def _suits_tensor_cores(tokens: Tokens) -> bool:
    shared_bytes = max(ampere.shared_bytes(each.scratch_shapes(tokens)) for each in (prepare, scan))
    return (
        all(x.dtype == jnp.bfloat16 for x in (tokens.q, tokens.k, tokens.v))
        and tokens.k.shape[2] % ampere.DEPTH == 0
        and tokens.v.shape[2] % 8 == 0
        and shared_bytes <= targets.card().shared_bytes
    )


def _run_chunks(
    work: Work, chunks: Chunks, out: Array, states: States, *, interpret: bool
) -> tuple[Array, States]:
    prepared = prepare.prepare(work, chunks, interpret=interpret)
    return scan.scan(work.tokens, prepared, chunks, out, states, interpret=interpret)
