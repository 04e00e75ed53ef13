"""What the TPU kernels' DMAs touch, which their results do not show."""

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from kvjax.pallas.attention import check_options, tpu
from kvjax.pallas.tpu_common import IN_HBM, output_like, tpu_call
from tests.pallas.cases import AttentionCase, AttentionProblem
from tests.pallas.harness import PLATFORM, no_tpu_races

pytestmark = pytest.mark.skipif(PLATFORM != "cpu", reason="watches the interpreter")


def test_attention_fetches_each_visible_page_once_and_no_other(monkeypatch):
    case = AttentionCase("", seqs=((1, 3), (1, 150), (1, 400)), window=140, kv_heads=1)
    problem, fetched, make_copy = AttentionProblem(case, "tpu"), [], pltpu.make_async_copy

    def watched_copy(source, target, sem):
        page = source.transforms[0].indices[0]
        if len(source.shape) > 2:  # Not a piece of the table.
            jax.debug.callback(lambda page: fetched.append(int(page)), page)
        return make_copy(source, target, sem)

    monkeypatch.setattr(pltpu, "make_async_copy", watched_copy)
    batch, offset = problem.batch, problem.arrays["page_offset"]
    args = problem.q, problem.pages, batch, offset, check_options(problem.q, window=case.window)
    problem.verify(np.asarray(jax.jit(lambda *a: tpu.paged_attention(*a, interpret=True))(*args)))
    jax.effects_barrier()
    visible = [
        batch.table[row, max(length - case.window, 0) // 16 : -(-length // 16)] + offset
        for row, length in zip(batch.rows, batch.kv_lens, strict=True)
    ]
    # Waits name page 0, which lies in another layer.
    assert sorted(filter(None, fetched)) == sorted(np.concatenate(visible))


def test_the_suite_would_notice_a_race():
    def kernel(source, target, semaphores):
        copies = [pltpu.make_async_copy(source, target, semaphores.at[i]) for i in range(3)]
        for action in ("start", "wait"):
            for copy in copies:
                getattr(copy, action)()

    tile = np.zeros((8, 128), np.float32)
    racy = tpu_call(
        kernel,
        name="racy",
        out_type=output_like(tile, tile.shape),
        interpret=True,
        num_scalar_prefetch=0,
        grid=(1,),
        in_specs=[IN_HBM],
        out_specs=IN_HBM,
        scratch_shapes=[pltpu.SemaphoreType.DMA((3,))],
    )
    try:
        with pytest.raises(Exception, match="RACE DETECTED"), no_tpu_races():
            jax.block_until_ready(jax.jit(racy)(tile))
    finally:
        pltpu.reset_tpu_interpret_mode_state()
