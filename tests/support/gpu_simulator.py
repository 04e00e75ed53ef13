"""Runs the Mosaic GPU kernels' bodies in NumPy, with a Python thread for each warpgroup.

Pallas's interpreter cannot run the PTX in `gpu_ops`, `ampere`, `sm90.sync` and the like, so this
replaces those primitives, and the Pallas calls beside them. It checks indexing, masking, scheduling
and the use of barriers; it knows nothing of register layouts, and Hopper's copies and products
finish at once.
"""

import collections
import contextlib
import functools
import importlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import jax
import ml_dtypes
import numpy as np

from kvjax.pallas import ampere, ampere_fp4, gpu_ops, gpu_rows, ragged, targets
from kvjax.pallas.attention.mosaic import schedule
from kvjax.pallas.attention.sm90 import sync as gpu_sync
from kvjax.pallas.recurrent import states
from kvjax.pallas.selection import collective, operands
from tests.support import gpu_simulator_selection
from tests.support.gpu_simulator_ampere import Fp4Products, Instructions, product

_BODIES = [
    "last_loc.gpu",
    "cache_indices.gpu",
    "kv_write.gpu",
    *(f"attention.mosaic.{name}" for name in ("softmax", "schedule", "merge", "codes", "fp4")),
    "kv_write.fp4",
    *(f"selection.{name}" for name in ("scores", "products", "best")),
    *(f"attention.{name}" for name in ("sm80.kernel", "sm90.kernel", "sm90.consumer")),
    "attention.sm90.queries",
    *(f"recurrent.{name}" for name in ("gpu_states", "conv.gpu")),
    *(f"recurrent.linear.gpu.{name}" for name in ("single", "prepare", "scan")),
]
SMALL_HOPPER = targets.Card(multiprocessors=12)
_DEADLOCK_SECONDS = 60
_GARBAGE = {"int32": -12345, "uint8": 255}
_local = threading.local()


@contextlib.contextmanager
def simulated_gpu(card=SMALL_HOPPER):
    """Within this, `backend="gpu", interpret=True` works. Fetch the results before leaving."""
    with (
        mock.patch.object(gpu_ops, "launch", _launch),
        mock.patch.object(targets, "card", return_value=card),
        mock.patch.object(ampere, "all_shared", lambda shapes: shapes),
        mock.patch.object(gpu_sync, "tiled_buffer", jax.ShapeDtypeStruct),
        mock.patch.object(gpu_sync, "row_buffer", lambda *shape: jax.ShapeDtypeStruct(shape, "f")),
        mock.patch.object(gpu_sync, "barrier_buffer", return_value=None),
    ):
        yield


def parts_of_worker(config, index, workers, tiles):
    """What that worker does, in order, by a schedule's tables."""
    parts, _local.axes = [], {"worker": index, "heads": 0}
    with _numpy_primitives():
        schedule.for_each_part(config, _Ref(workers), _Ref(tiles), parts.append)
    return parts


def _launch(body, inputs, *, grid, updated=(), outputs=(), scratch=(), warpgroups=1, **_):
    def run(inputs, updated):
        results = [*map(np.array, updated), *map(_uninitialized, outputs)]
        with _numpy_primitives(), ThreadPoolExecutor(warpgroups) as pool:
            for index in itertools.product(*map(range, grid.values())):
                buffers = jax.tree.map(_uninitialized, list(scratch))
                refs = jax.tree.map(_Ref, [*inputs, *results, *buffers])
                axes = dict(zip(grid, index, strict=True))
                one = functools.partial(_run_warpgroup, body, refs, _Block(warpgroups), axes)
                list((pool.map if warpgroups > 1 else map)(one, range(warpgroups)))
        return results

    def callback(*arrays):
        return run(*jax.tree.map(np.asarray, arrays))

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*updated, *outputs)]
    return tuple(jax.pure_callback(callback, types, list(inputs), list(updated)))


def _run_warpgroup(body, refs, block, axes, warpgroup):
    _local.block, _local.axes = block, {**axes, "warpgroup": warpgroup}
    try:
        with np.errstate(all="ignore"):
            body(*refs)
    except BaseException as error:
        block.fail(error)
        raise


def _uninitialized(kind):
    return np.full(kind.shape, _GARBAGE.get(np.dtype(kind.dtype).name, np.nan)).astype(kind.dtype)


class _Ref:
    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    @property
    def at(self):
        return _Views(self.array)

    def transpose(self, axes):
        return _Ref(self.array.transpose(axes))

    def __getitem__(self, index):
        for part in index if isinstance(index, tuple) else (index,):
            assert part is ... or isinstance(part, slice) or np.all(part >= 0)
        return self.array[index].copy()

    def __setitem__(self, index, value):
        self.array[index] = value


class _Views:
    def __init__(self, array):
        self._array = array

    def __getitem__(self, index):
        return _Ref(self._array[index])


class _Block:
    """One thread block's barriers."""

    def __init__(self, warpgroups):
        self._changed, self._error, self.warpgroups = threading.Condition(), None, warpgroups
        self._expected, self._arrived = {}, collections.Counter()
        self.instructions, self.atomic = Instructions(), threading.Lock()

    def fail(self, error):
        with self._changed:
            self._error = error
            self._changed.notify_all()

    def init(self, index, arrivals):
        self._expected[index] = arrivals

    def arrive(self, index):
        """Returns the phase arrived in."""
        with self._changed:
            phase = self._phase(index)
            self._arrived[index] += gpu_ops.WARPS
            self._changed.notify_all()
            return phase

    def wait(self, index, parity):
        with self._changed:
            passed = self._changed.wait_for(
                lambda: self._error or self._phase(index) % 2 != parity, _DEADLOCK_SECONDS
            )
        if self._error:
            raise self._error
        assert passed, f"Deadlock at barrier {index}."

    def meet(self, name):
        self.init(name, gpu_ops.WARPS * self.warpgroups)
        self.wait(name, self.arrive(name) % 2)

    def _phase(self, index):
        return self._arrived[index] // self._expected[index]


def _indices(refs, rows, start, width, dtype):
    """For each of the arrays: its numbers, which rows are its, and their index among those."""
    for ref in refs if isinstance(refs, list | tuple) else [refs]:
        numbers = ref.array.reshape(-1).view(dtype or ref.dtype)
        num_rows = gpu_ops.as_matrix(ref.shape)[0]
        real = (rows >= 0) & (rows < num_rows)
        firsts, rest = np.divmod(rows[real].astype(int) * len(numbers), num_rows)
        starts = (rows * 0 + start)[real]
        assert not rest.any()
        assert np.all(starts >= 0)
        yield numbers, real, (firsts + starts)[:, None] + np.arange(width or 1)
        rows = rows - num_rows


def _gather(ref, rows, layout, *, start=0, width=None, dtype=None, alignment=16):
    parts = list(_indices(ref, rows, start, width, dtype))
    values = np.zeros((len(rows), width or 1), parts[0][0].dtype)
    for numbers, real, index in parts:
        values[real] = numbers[index]
        if layout and width:
            size = min(layout.to_mgpu().vector_length, alignment // values.itemsize)
            assert not np.any(index[:, 0] % size), "A load is not aligned."
    if width is None:
        return values[:, 0]
    multiple = layout.to_mgpu().base_tile_shape[1] if layout else 1
    return np.pad(values, [(0, 0), (0, -width % multiple)])


def _scatter(ref, rows, values, layout, *, start=0, width=None, streams=False):
    values = values.reshape(len(rows), -1)[:, :width]
    values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))  # NumPy widens to 64 bits.
    for numbers, real, index in _indices(ref, rows, start, values.shape[1], values.dtype):
        numbers[index] = values[real]


def _copy_pieces(pool, buffer, barriers, target, rows):
    stage, barrier, column, _ = target
    _, block_rows, width = buffer.shape
    firsts = np.stack(rows, axis=1).ravel()
    assert np.all(firsts % gpu_sync.TILE_ROWS == 0)
    rows = (firsts[:, None] + np.arange(block_rows // len(firsts))).ravel()
    buffer[stage] = _gather(pool, rows, None, start=column, width=width)
    _local.block.arrive(barrier)


def _copy_rows(pool, block, barriers, target, rows, width):
    barrier, column = target
    layout = gpu_sync.copy_layout(pool.dtype, block.shape[1] // len(rows))
    sections = [_gather(pool, own, layout, start=column, width=width) for own in rows]
    block[...] = np.concatenate(sections, axis=1).view(block.dtype)
    _local.block.arrive(barrier)


def _fori_loop(begin, end, body, carry):
    for index in range(begin, end):
        carry = body(np.int32(index), carry)
    return carry


def _while_loop(condition, body, carry):
    while condition(carry):
        carry = body(carry)
    return carry


def _wgmma(total, left, right):
    left = left.array if isinstance(left, _Ref) else left
    assert left.dtype == right.dtype
    total.array += product(left, right.array)


def _where(condition, yes, no):
    """Mosaic's. A Python number never widens bfloat16, and see the warning in `gpu_ops`."""
    if np.ndim(condition) and not np.ndim(yes) and np.result_type(yes, no).kind == "i":
        return np.where(condition, yes, no).astype(np.uint32)
    keeps_type = isinstance(yes, np.ndarray) and yes.dtype == ml_dtypes.bfloat16
    return np.where(condition, yes, yes.dtype.type(no) if keeps_type else no)


def _nothing(*args, **kwargs):
    pass


_JNP = SimpleNamespace(
    **{
        **vars(np),
        "where": _where,
        "finfo": ml_dtypes.finfo,
        **{name: getattr(ml_dtypes, name) for name in ("bfloat16", "float8_e4m3fn")},
    }
)
_LAX = SimpleNamespace(
    axis_index=lambda name: np.int32(_local.axes[name]),
    fori_loop=_fori_loop,
    while_loop=_while_loop,
    rsqrt=lambda x: 1 / np.sqrt(x),
    cond=lambda condition, yes, no: yes() if condition else no(),
    div=lambda a, b: (a - np.fmod(a, b)) // b,
    rem=np.fmod,
    optimization_barrier=lambda values: values,
    bitcast_convert_type=lambda values, dtype: values.view(dtype),
    shift_right_logical=lambda bits, count: bits.astype(np.uint32) >> count.astype(np.uint32),
)
_NAMESPACES = {
    "jnp": _JNP,
    "lax": _LAX,
    "pl": SimpleNamespace(
        ds=lambda start, size: slice(start, start + size),
        when=lambda condition: lambda body: body() if condition else None,
        run_scoped=lambda body, *refs: body(*refs),
    ),
    "plgpu": SimpleNamespace(
        ACC=lambda shape, dtype: _Ref(np.zeros(shape, dtype)),
        wgmma=_wgmma,
        wgmma_accumulator_load=lambda ref, wait_n: ref[...],
        set_max_registers=_nothing,
        async_prefetch=_nothing,
    ),
}
_OPS = {
    "row_numbers": lambda size, layout: np.arange(size, dtype=np.int32),
    "column_numbers": lambda shape, layout: np.indices(shape, np.int32)[1],
    "full": lambda shape, value, layout: np.full(shape, value, np.float32),
    "spread": lambda by_row, width, layout: np.repeat(by_row[:, None], width, axis=1),
    "load": lambda ref, layout: ref[...],
    "gather": _gather,
    "scatter": _scatter,
    "prefetch": _nothing,
    "saturate": lambda values, dtype: np.clip(
        values, -float(ml_dtypes.finfo(dtype).max), float(ml_dtypes.finfo(dtype).max)
    ).astype(dtype),
}
_SYNC = {
    "init_barrier": lambda _, index, arrivals: _local.block.init(index, arrivals),
    "wait": lambda _, index, parity: _local.block.wait(index, parity),
    "arrive": lambda _, index: _local.block.arrive(index),
    "copy_pieces": _copy_pieces,
    "copy_rows": _copy_rows,
    "warp_index": lambda: np.arange(gpu_ops.WARPS),
    "fence_stores": _nothing,
    "sync_warpgroup": _nothing,
    "any_in_warp": np.any,
    "sync_block": lambda: _local.block.meet("block"),
}


def _instruction(name, *args, **options):
    if name == "sync" and _local.block.warpgroups > 1:
        _local.block.meet("block")
    return getattr(_local.block.instructions, name)(*args, **options)


_INSTRUCTIONS = {
    name: functools.partial(_instruction, name) for name in vars(Instructions) if name[0] != "_"
}


def _fp4_product(name, *args):
    return getattr(Fp4Products(_local.block.instructions), name)(*args)


_FP4_PRODUCTS = {
    name: functools.partial(_fp4_product, name) for name in vars(Fp4Products) if name[0] != "_"
}


@contextlib.contextmanager
def _numpy_primitives():
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(gpu_ops, **_OPS))
        stack.enter_context(
            mock.patch.multiple(gpu_sync, **_SYNC, jnp=_JNP, lax=_LAX, pl=_NAMESPACES["pl"])
        )
        stack.enter_context(mock.patch.multiple(ampere_fp4, **_FP4_PRODUCTS))
        for module in (ampere, gpu_rows):
            used = {key: value for key, value in _INSTRUCTIONS.items() if hasattr(module, key)}
            stack.enter_context(mock.patch.multiple(module, **used))
        threads = gpu_simulator_selection.collective(_local)
        stack.enter_context(mock.patch.multiple(collective, **threads))
        stack.enter_context(
            mock.patch.object(operands, "from_words", gpu_simulator_selection.from_words)
        )
        stack.enter_context(mock.patch.multiple(states, jnp=_JNP, lax=_LAX))
        stack.enter_context(mock.patch.multiple(ragged, jnp=_JNP, jax=SimpleNamespace(lax=_LAX)))
        for name in _BODIES:
            module = importlib.import_module(f"kvjax.pallas.{name}")
            used = {key: value for key, value in _NAMESPACES.items() if hasattr(module, key)}
            stack.enter_context(mock.patch.multiple(module, **used))
        yield
