"""What the Mosaic GPU kernels share: the launcher, register layouts and indexed memory access.

Pallas's Mosaic GPU back end addresses global memory only by slices. `gather` and `scatter` add
predicated access by row, which is all that the index, write and merge kernels are made of.

Beware that in Mosaic, `jnp.where(array, scalar, ...)` of integers comes out unsigned, so that -1 is
not below 0 afterwards. Put the array before the scalar.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from kvjax.errors import UnsupportedError
from kvjax.pallas.compat import GPU_READ_ONLY
from kvjax.pallas.padding import round_up
from kvjax.pallas.pages import KVPages
from kvjax.pallas.registers import first_element

Ref = Any
Layout = Any

THREADS = 128
"""In a warpgroup, which is what Pallas calls one thread."""
WARPS = 4
SCALAR = plgpu.Layout.WG_SPLAT(())
MATRIX = plgpu.Layout.WGMMA
"""How the tensor cores of every architecture hold a result: of each 64 rows, 16 in each warp."""
INPUT = plgpu.RefType(**GPU_READ_ONLY)
_NOWHERE = -(2**61)
_CONSTRAINTS = {16: "h", 32: "r"}
_VOTE = """{
    .reg .pred p;
    setp.ne.b32 p, $1, 0;
    vote.sync.any.pred p, p, 0xffffffff;
    selp.b32 $0, 1, 0, p;
}"""
_PREFETCH = """{{
    .reg .pred p; .reg .b32 byte; .reg .b64 address;
    mov.u32 byte, %laneid; and.b32 byte, byte, 3;
    mad.lo.u32 byte, byte, 128, {offset}; min.u32 byte, byte, {last};
    mad.wide.u32 address, byte, 1, $0;
    setp.ge.s64 p, $0, 0; @p prefetch.global.L2 [address];
}}"""


def unsupported_types(*arguments: Any) -> str | None:
    if any(jax.typeof(array).manual_axis_type.varying for array in jax.tree.leaves(arguments)):
        return "inside shard_map, it needs check_vma=False"
    return None


def unsupported_pages(pages: KVPages) -> str | None:
    if pages.layout == "packed_latent" and pages.page_size % pages.pack:
        return f"packed MLA in {pages.dtype} needs a page size that is a multiple of {pages.pack}"
    if pages.holds_bits:
        return f"the pages hold {pages.dtype} numbers as {pages.buffers[0].dtype}"
    return None


def launch(
    body: Callable[..., None],
    inputs: Sequence[Any],
    *,
    name: str,
    grid: dict[str, int],
    interpret: bool,
    updated: Sequence[Array] = (),
    outputs: Sequence[jax.ShapeDtypeStruct] = (),
    scratch: Sequence[Any] = (),
    warpgroups: int = 1,
    approx_math: bool = False,
) -> tuple[Array, ...]:
    """Run `body(*inputs, *results, *scratch)`, and return the results.

    They are the arrays `updated`, changed in place, and then new ones of the types `outputs`.
    The last axis of `grid` varies fastest. Bodies place their own barriers.
    """
    if interpret:
        raise UnsupportedError(
            f"The GPU kernel {name} contains PTX, which Pallas's interpreter cannot run. "
            "Use backend='xla' on machines without an NVIDIA card."
        )
    threads: Any = {"num_threads": warpgroups, "thread_name": "warpgroup"} if warpgroups > 1 else {}

    def with_scratch(*arrays: Ref) -> None:
        shared_by = ("warpgroup",) if threads else ()
        pl.run_scoped(functools.partial(body, *arrays), *scratch, collective_axes=shared_by)

    def blanks() -> tuple[Array, ...]:
        return tuple(jnp.zeros(x.shape, x.dtype) for x in outputs)

    # `plgpu.kernel` does the same, but on JAX 0.10 cannot update an array in place.
    kernel = pl.kernel(
        with_scratch,
        # Inside `shard_map`, a type must also say that it is the same on every device.
        out_type=jax.eval_shape(blanks),
        mesh=plgpu.Mesh(
            grid=tuple(grid.values()),
            grid_names=tuple(grid),
            kernel_name=f"kvjax_{name}",
            **threads,
        ),
        name=f"kvjax_{name}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=approx_math,
            unsafe_no_auto_barriers=True,
            # A kernel that lays out shared memory itself wants all of it.
            reduction_scratch_bytes=0 if scratch else 4 * THREADS,
        ),
    )

    @jax.custom_batching.sequential_vmap
    def run(inputs: tuple[Any, ...], updated: tuple[Array, ...]) -> tuple[Array, ...]:
        inputs, updated = _whole_buffers((inputs, updated))
        if not updated:
            return _whole_buffers(kernel(*inputs))

        def update(refs: tuple[Ref, ...]) -> None:
            new = kernel(*inputs, *refs[: len(updated)])
            for ref, array in zip(refs[len(updated) :], new, strict=True):
                ref[...] = array

        return _whole_buffers(pl.run_state(update)((*updated, *blanks())))

    return run(tuple(inputs), tuple(updated))


def _whole_buffers(arrays: Any) -> Any:
    """XLA would pass a slice of a larger array in place, and Mosaic refuses its odd address."""
    return jax.tree.map(lax.optimization_barrier, arrays)


@functools.cache
def row_layout(lanes: int, elements: int, vector: int | None = None) -> Layout:
    """A matrix whose rows are each spread over `lanes` threads, `elements` adjacent ones each.

    A thread moves `vector` of them at once; by default, all.
    """
    rows, width = THREADS // lanes, lanes * elements
    tiles = (rows, width), (rows // WARPS, width), (elements,), (vector or elements,)
    layout = mgpu.TiledLayout(plgpu.Tiling(tiles), (-6,), (-4, -3), -1, _check_canonical=False)
    layout = layout.canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def row_numbers(size: int, layout: Layout) -> Array:
    """`arange(size)`, held by the threads that hold the rows of a matrix in `layout`."""
    return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=layout.reduce(1))


def column_numbers(shape: tuple[int, ...], layout: Layout) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout)


def full(shape: tuple[int, ...], value: Any, layout: Layout) -> Array:
    """A float32 matrix in `layout`, or one number for each of its rows."""
    filled = jnp.full(shape, value, jnp.float32)
    return plgpu.layout_cast(filled, layout if len(shape) == 2 else layout.reduce(1))


def spread(by_row: Array, width: int, layout: Layout) -> Array:
    """Repeat each row's number `width` times."""
    return plgpu.layout_cast(lax.broadcast_in_dim(by_row, (len(by_row), width), (0,)), layout)


def load(ref: Ref, layout: Layout) -> Array:
    """All of a matrix in shared memory."""
    return plgpu.layout_cast(ref[...], layout)


def saturate(values: Array, dtype: Any) -> Array:
    """Convert float32 to fp8. Unlike XLA's cast, the card's stops at the largest finite number."""
    return values.astype(dtype)


def gather(
    ref: Ref | Sequence[Ref],
    rows: Array,
    layout: Layout,
    *,
    start: Any = 0,
    width: int | None = None,
    dtype: Any = None,
    alignment: int = 16,
) -> Array:
    """`ref[rows, start : start + width]`, or `ref[rows, start]` without a width.

    `ref` is in global memory: a column, or rows along its last axis. Several that are alike count
    as one, row after row. With a `dtype`, their bytes are taken as that. `start` is a scalar or one
    per row. Rows out of range, negative ones included, give zeros and cost no memory traffic.
    Zeros also pad the width to what `layout` needs. No load takes more than `alignment` bytes.
    """
    refs = list(ref) if isinstance(ref, Sequence) else [ref]
    dtype = jnp.dtype(dtype or refs[0].dtype)
    shape = (
        rows.shape
        if width is None
        else (*rows.shape, round_up(width, layout.to_mgpu().base_tile_shape[1]))
    )
    by_row = layout.reduce(1)
    result = plgpu.ShapeDtypeStruct(shape, dtype, layout=by_row if width is None else layout)

    @plgpu.inline_mgpu(arg_types=(by_row, by_row, *[INPUT] * len(refs)), return_type=result)
    def read(_: Any, rows: Any, start: Any, *memories: Any) -> Any:
        addresses = element_addresses(memories, rows, start, shape, layout, width, dtype.itemsize)
        element = mgpu_utils.dtype_to_ir_type(dtype)
        vector_type = ir.VectorType.get(addresses.registers.flat[0].type.shape, element)
        registers = np.empty_like(addresses.registers)
        for index, address in np.ndenumerate(addresses.registers):
            registers[index] = _load(first_element(address), vector_type, alignment)
        signed = mgpu_utils.is_signed(dtype)
        return mgpu.FragmentedArray(
            _registers=registers, _layout=addresses.layout, _is_signed=signed
        )

    return read(rows, rows * 0 + start, *refs)


def scatter(
    ref: Ref | Sequence[Ref],
    rows: Array,
    values: Array,
    layout: Layout,
    *,
    start: Any = 0,
    width: int | None = None,
    streams: bool = False,
) -> None:
    """The reverse of `gather`, in the type of `values`. Columns from `width` on are dropped.

    What `streams` will not be read soon, and leaves the L2 cache first.
    """
    refs = list(ref) if isinstance(ref, Sequence) else [ref]
    by_row, shape, size = layout.reduce(1), values.shape, values.dtype.itemsize
    types = by_row, by_row, layout if len(shape) == 2 else by_row, *[plgpu.RefType()] * len(refs)

    @plgpu.inline_mgpu(arg_types=types)
    def write(_: Any, rows: Any, start: Any, values: Any, *memories: Any) -> None:
        addresses = element_addresses(memories, rows, start, shape, layout, width, size)
        for address, value in zip(addresses.registers.flat, values.registers.flat, strict=True):
            _store(first_element(address), value, ".cs" * streams)

    write(rows, rows * 0 + start, values, *refs)


def prefetch(ref: Ref, rows: Array, layout: Layout, *, start: Any, width: int) -> None:
    """Have what `gather` would read of an array of bytes brought into the L2 cache.

    `layout` has four threads to a row, and they take its lines in turn.
    """
    by_row = layout.reduce(1)

    @plgpu.inline_mgpu(arg_types=(by_row, by_row, INPUT))
    def touch(_: Any, rows: Any, start: Any, memory: Any) -> None:
        firsts = element_addresses([memory], rows, start, rows.shape, layout, None)
        for first, offset in itertools.product(firsts.registers.flat, range(0, width + 127, 512)):
            ptx(_PREFETCH.format(offset=offset, last=width - 1), "l", first_element(first))

    touch(rows, rows * 0 + start, ref)


def ptx(code: str, constraints: str = "", *operands: Any, result: Any = None) -> Any:
    """Emit PTX that the compiler keeps in its place."""
    result = result or ir.Type.parse("!llvm.void")
    return llvm.inline_asm(result, list(operands), code, constraints, has_side_effects=True)


def emit(code: str) -> None:
    """Within a kernel, emit PTX that has no operands."""

    @plgpu.inline_mgpu()
    def emit(_: Any) -> None:
        ptx(code)

    emit()


def vote(own: Any) -> Any:
    """Within `inline_mgpu`: an int32 `SCALAR` that is 1 if any of the warp's numbers is not 0."""
    found = ptx(_VOTE, "=r,r", own, result=int_type(32))
    return mgpu.FragmentedArray.splat(found, (), is_signed=True)


def int_type(bits: int) -> Any:
    return ir.IntegerType.get_signless(bits)


def _element(memory: Any) -> Any:
    return ir.MemRefType(memory.type).element_type


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    return (shape[0], 1) if len(shape) == 1 else (math.prod(shape[:-1]), shape[-1])


def element_addresses(
    memories: Sequence[Any],
    rows: Any,
    start: Any,
    shape: tuple[int, ...],
    layout: Layout,
    width: int | None,
    size: int | None = None,
) -> Any:
    """Each element's address, in 64 bits as pools outgrow 32. Negative if it has none."""
    num_rows, stride = as_matrix(ir.MemRefType(memories[0].type).shape)
    stored_size, i64 = mgpu.bytewidth(_element(memories[0])), int_type(64)
    row_bytes, size = stride * stored_size, size or stored_size
    rows, start = (part.astype(i64, is_signed=True) for part in (rows, start))
    addresses = rows * 0 + _NOWHERE
    for memory in memories:
        own = rows * row_bytes + start * size + llvm.ptrtoint(i64, mgpu_utils.memref_ptr(memory))
        addresses = ((rows >= 0) & (rows < num_rows)).select(own, addresses)
        rows -= num_rows
    if len(shape) == 1:
        return addresses
    tiled = layout.to_mgpu()
    columns = mgpu.FragmentedArray.broadcasted_iota(i64, shape, 1, tiled, is_signed=True)
    offsets = columns * size
    if width is not None and width < shape[1]:
        offsets = (columns < width).select(offsets, columns * 0 + _NOWHERE)
    return addresses.broadcast_in_dim(shape, (0,), tiled) + offsets


def _words(vector_type: Any) -> Any:
    """The integers in which a vector passes to and from PTX."""
    bits = min(mgpu.bitwidth(vector_type), 32)
    return ir.VectorType.get((mgpu.bitwidth(vector_type) // bits,), int_type(bits))


def _operands(first: int, count: int, bits: int) -> tuple[str, str]:
    """The PTX suffix and register list for moving these operands."""
    registers = ", ".join(f"${first + word}" for word in range(count))
    return f".v{count}" * (count > 1) + f".b{bits}", f"{{{registers}}}"


def _load(address: Any, vector_type: Any, alignment: int) -> Any:
    words = _words(vector_type)
    (count,), kind = words.shape, words.element_type
    code = [f"mov.b{kind.width} ${word}, 0;" for word in range(count)]
    for first in range(0, count, alignment // 4):
        suffix, registers = _operands(first, min(count, alignment // 4), kind.width)
        code.append(f"@p ld.global{suffix} {registers}, [${count}+{4 * first}];")
    loaded = ptx(
        f"{{ .reg .pred p; setp.ge.s64 p, ${count}, 0; {' '.join(code)} }}",
        f"={_CONSTRAINTS[kind.width]}," * count + "l",
        address,
        result=llvm.StructType.get_literal([kind] * count) if count > 1 else kind,
    )
    parts = [llvm.extractvalue(kind, loaded, [i]) for i in range(count)] if count > 1 else [loaded]
    return vector.bitcast(vector_type, vector.from_elements(words, parts))


def _store(address: Any, value: Any, policy: str) -> None:
    words = _words(value.type)
    (count,), bits = words.shape, words.element_type.width
    (suffix, registers), packed = _operands(1, count, bits), mgpu_utils.bitcast(value, words)
    store = f"st.global{policy}{suffix} [$0], {registers};"
    ptx(
        f"{{ .reg .pred p; setp.ge.s64 p, $0, 0; @p {store} }}",
        "l" + f",{_CONSTRAINTS[bits]}" * count,
        address,
        *(llvm.extractelement(packed, mgpu.c(word, int_type(32))) for word in range(count)),
    )
