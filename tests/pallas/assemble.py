"""Assemble the portable kernels for cards that are not there: `python -m tests.pallas.assemble`.

It needs `jax[cuda13]` 0.11 or later and a C compiler, but no GPU. Mosaic's compiler asks the driver
which card it is compiling for, so a stand-in for the driver answers.
"""

import functools
import importlib.util
import itertools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import core, utils

from kvjax.pallas import (
    KVPages,
    RaggedBatch,
    get_last_loc,
    paged_attention,
    write_cache_indices,
    write_kv,
)
from kvjax.pallas.ragged import AttentionOptions
from kvjax.pallas.recurrent.states import States
from kvjax.pools import decoded
from tests.pallas.harness import CARDS, as_if_on, compiling_for
from tests.pallas.test_recurrent import STEPS, make_batch
from tests.pools.test_decoded_kernels import ATTENTION, Problem
from tests.support.recurrences import Conv, Delta, Ssd

_DRIVER = """
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetAttribute(int *value, int name, int device) {
    *value = name == 75 ? MAJOR : name == 76 ? MINOR : 0;
    return 0;
}
"""
_COMPILE = """
import ctypes, sys
module = sys.stdin.buffer.read()
ctypes.CDLL(sys.argv[1]).MosaicGpuCompile(module, len(module))
"""
# Query heads, KV heads, head size, the pool's type, and the longest sequence of queries.
_SHAPES = [
    (32, 8, 128, jnp.bfloat16, 1),
    (32, 8, 128, jnp.float8_e4m3fn, 512),
    (16, 8, 256, jnp.bfloat16, 512),
    (16, 2, 512, jnp.float8_e5m2, 1),
    (128, 1, 576, jnp.bfloat16, 1),
]
_RECURRENCES = [
    Conv(8192, dtype="bfloat16", state_dtype="bfloat16"),
    Delta(16, 32, 128, 128, dtype="bfloat16"),
    Delta(32, 32, 128, 128, per_channel=True, dtype="bfloat16"),
    Ssd(8, 64, 128, 64, dtype="bfloat16"),
]


def step(q, pages, batch):
    ends = get_last_loc(batch.table, batch.rows, batch.kv_lens, backend="gpu")
    table = write_cache_indices(ends, batch.rows, *[ends] * 3, None, batch.table, backend="gpu")
    new = [q[: len(ends), : pages.num_kv_heads]] * len(pages.buffers)
    pages = write_kv(pages, table[:, 0], *new, k_scale=0.5, backend="gpu")
    options = {"window": 1000, "soft_cap": 30.0, "sinks": q[0, :, 0], "alibi_slopes": q[1, :, 0]}
    return paged_attention(q, pages, batch, k_scale=0.5, return_lse=True, backend="gpu", **options)


def attention_step(q_heads, kv_heads, dim, dtype, longest):
    pool = jax.ShapeDtypeStruct((1024, 16, kv_heads, dim), dtype)
    pages = KVPages.latent(pool, v_head_dim=512) if dim == 576 else KVPages.split(pool, pool)
    indices = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in ((8, 256), (8,), (8,), (9,)))
    q = jax.ShapeDtypeStruct((8 * longest, q_heads, dim), jnp.bfloat16)
    return step, (q, pages, RaggedBatch(*indices, longest))


def recurrent_step(op):
    arrays = [x.astype(op.dtype) for part in op.draw(np.random.default_rng(0)) for x in part]
    buffers = (jax.ShapeDtypeStruct((4096, 16, 4, 256), jnp.bfloat16),) * 2
    start, pages = np.zeros(1, np.int32), np.zeros((32, 64), np.int32)
    states = States(buffers, start, op.start().shape, op.state_dtype, pages, 512)
    run = functools.partial(op.run, backend="gpu", interpret=False)
    return run, (arrays, states, make_batch(STEPS["mixed"], False, False))


def sparse_step(name):
    """Attention over the rows that were selected, or over all. An A100 leaves fp8 rows to XLA."""
    case = next(case for case in ATTENTION if case.name == name)
    problem, options = Problem(case), AttentionOptions(1.0)
    kernels = {"backend": None, "interpret": False}

    def step(q, pages, batch):
        if not case.lists:
            return decoded.coded_attention(q, pages, batch, options, **kernels)
        index_q, weights, top_k = q[:, :64, :128], q[:, :64, 0], decoded.TopK(64)
        chosen = decoded.select_tokens(index_q, pages, batch, weights, top_k, options, **kernels)
        return decoded.selected_attention(q, pages, batch, chosen, options, **kernels)

    q = problem.draw(problem.num_tokens, case.heads, problem.layout.heads.key_dim)
    return step, (q, problem.pages(problem.empty()), problem.batch)


def lower(card, function, arguments):
    """The modules of a step's kernels. Mosaic refuses one that exceeds the shared memory."""
    core.KNOWN_KERNELS.clear()
    with (
        compiling_for("gpu"),
        as_if_on(card),
        mock.patch.object(utils, "_infer_arch", return_value=card.capability),
        core.artificial_shared_memory_limit(card.shared_bytes),
    ):
        traced = jax.jit(function).trace(*arguments)
        traced.lower(lowering_platforms=("cuda",))
    return list(core.KNOWN_KERNELS.values())


@functools.cache
def assemble(card, module):
    """What ptxas reports of the kernel."""
    plugin = Path(importlib.util.find_spec("jax_plugins.xla_cuda13").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        version = [f"-DMAJOR={card.capability[0]}", f"-DMINOR={card.capability[1]}"]
        build = ["cc", "-shared", "-fPIC", *version, "-o", f"{folder}/libcuda.so.1", "-xc", "-"]
        subprocess.run(build, input=_DRIVER, text=True, check=True)
        settings = {"LD_LIBRARY_PATH": folder, "MOSAIC_GPU_DUMP_TO": folder}
        # It goes on to load the kernel, which fails.
        compiler = [sys.executable, "-c", _COMPILE, plugin / "xla_cuda_plugin.so"]
        ran = subprocess.run(compiler, input=module, env=os.environ | settings, capture_output=True)
        report = "".join(path.read_text() for path in Path(folder).glob("*.ptxas"))
    found = re.search(
        r"'kvjax_(\w+)_mosaic\w+' for '(\w+)'.*?(\d+) bytes spill.*?(\d+) registers",
        report,
        re.DOTALL,
    )
    assert found, ran.stderr.decode()
    assert found[2].rstrip("af") == "sm_{}{}".format(*card.capability), found[2]
    return f"{found[1]} ({found[4]} registers, {found[3]} bytes spilled)"


if __name__ == "__main__":
    for (name, card), shape in itertools.product(CARDS.items(), _SHAPES):
        reports = [assemble(card, module) for module in lower(card, *attention_step(*shape))]
        assert len(reports) == 5, reports
        print(name, shape[:3], *reports, flush=True)
    for (name, card), op in itertools.product(CARDS.items(), _RECURRENCES):
        reports = [assemble(card, module) for module in lower(card, *recurrent_step(op))]
        assert len(reports) == (2 if isinstance(op, Conv) else 4), reports
        print(name, type(op).__name__, *reports, flush=True)
    for (name, card), kind in itertools.product(CARDS.items(), ("fp4-decode", "chosen-nsa")):
        reports = [assemble(card, module) for module in lower(card, *sparse_step(kind))]
        assert len(reports) == (2 if kind == "fp4-decode" or name == "A100" else 4), reports
        print(name, kind, *reports, flush=True)
