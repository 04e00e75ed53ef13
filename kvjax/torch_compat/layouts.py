"""The pools in the shapes of vLLM's and the Ascend back ends' tensors. All are views."""

from collections.abc import Mapping

from torch import Tensor

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.planning.layers import MLA, RecurrentState
from kvjax.planning.limits import check_int
from kvjax.pools.checks import check_type
from kvjax.pools.storage import is_coded
from kvjax.torch_compat.views import TorchKVCache


def vllm_kv_caches(
    views: TorchKVCache,
    layer_names: Mapping[str, int | tuple[int, str]],
    *,
    block_size: int | None = None,
    stacked: bool = False,
) -> dict[str, Tensor | tuple[Tensor, ...]]:
    """Each layer's paged tensors, by the name that a block-table runner knows it by.

    Attention gets `(k, v)`, each `[blocks, block_size, H, D]`; MLA gets `[blocks, block_size,
    R + Q]`; a recurrent layer gets its states `[slots, ...]`, convolutions first. A layer that
    shares another's KV gets that layer's memory.

    Args:
        layer_names: Each name's layer id. For a layer that keeps more than one thing, give
            `(id, kind)` with "attention", "cross_attention", "state" or NSA's "index".
        block_size: A kernel block size that divides the page. Split the block table to match with
            `kvjax.manager.split_page_table`.
        stacked: Give K and V as one `[2, blocks, ...]` tensor. torch must own the cache.
    """
    check_type("views", views, TorchKVCache, "TorchKVCache.create or Lease.views")
    page_size = views.plan.page_size
    size = check_int("block_size", page_size if block_size is None else block_size, 1, page_size)
    if page_size % size:
        raise InvalidArgumentError(f"block_size={size} must divide page_size={page_size}.")
    return {
        name: _layer_tensors(views, *_layer_and_kind(views, name, where), size, stacked)
        for name, where in layer_names.items()
    }


def page_major_buffers(
    views: TorchKVCache, pool: int = 0, *, stacked: bool = False
) -> Tensor | tuple[Tensor, ...]:
    """All layers of one of `plan.pools`, as the Ascend pools hold them: `[L, pages, P, H, D]`.

    Attention gives `(k, v)`. MLA gives the latent `[..., 1, R]` and the rotary part `[..., 1, Q]`,
    which are strided, and then NSA's index keys. State gives its tensors, `[L, slots, ...]`.

    Args:
        stacked: Give K and V as one `[2, L, ...]` tensor. torch must own the cache.
    """
    check_type("views", views, TorchKVCache, "TorchKVCache.create or Lease.views")
    layout = views.plan.pools[check_int("pool", pool, 0, len(views.plan.pools) - 1)]
    view, where = views._memory.view, f"of pool {layout.name!r}"

    def whole(name: str) -> Tensor:
        return view(f"{name!r} {where}", lambda: views._buffer(pool, name))

    if stacked:
        return view(f"stacked K and V {where}", lambda: _stack(whole("k"), whole("v")))
    if not isinstance(layout.format, MLA) or is_coded(layout):
        return tuple(whole(buffer.name) for buffer in layout.buffers)
    rank = layout.format.kv_lora_rank
    return (
        view(f"the latents {where}", lambda: views._buffer(pool, "kv")[..., :rank]),
        view(f"the rotary parts {where}", lambda: views._buffer(pool, "kv")[..., rank:]),
        *(whole(buffer.name) for buffer in layout.buffers[1:]),
    )


def _layer_and_kind(
    views: TorchKVCache, name: str, where: int | tuple[int, str]
) -> tuple[int, str]:
    layer, kind = where if isinstance(where, tuple) else (where, None)
    routes = views.plan.routes[check_int(f"Layer {name!r}", layer, 0, len(views.plan.routes) - 1)]
    kinds = [role for role in ("attention", "state", "cross_attention") if getattr(routes, role)]
    if kind is None and len(kinds) == 1:
        return layer, kinds[0]
    if kind is None or kind not in (*kinds, "index"):
        raise InvalidArgumentError(
            f"{name!r} is layer {layer}, which keeps {kinds or 'nothing'}. Give (layer, kind) with "
            "one of those, or leave the name out."
        )
    return layer, kind


def _layer_tensors(
    views: TorchKVCache, layer: int, kind: str, size: int, stacked: bool
) -> Tensor | tuple[Tensor, ...]:
    if kind == "state":
        state = views.plan.pools[views._route(layer, "state").pool].format
        assert isinstance(state, RecurrentState)
        return tuple(views.pages(layer, name) for name in state.tensors)
    if kind == "index":
        return views.pages(layer, "index")
    cross = kind == "cross_attention"
    layout, where = views._layout(layer, cross), f"of layer {layer} ({kind}, blocks of {size})"

    def blocks(name: str) -> Tensor:
        def make() -> Tensor:
            pages = views.pages(layer, name, cross=cross)
            split = pages.view(-1, size, *pages.shape[2:])
            return split.squeeze(2) if isinstance(layout.format, MLA) else split

        return views._memory.view(f"{name!r} {where}", make)

    names = [buffer.name for buffer in layout.buffers if buffer.name != "index"]
    if names == ["kv"]:
        return blocks("kv")
    if stacked:
        return views._memory.view(f"K and V {where}", lambda: _stack(blocks("k"), blocks("v")))
    return tuple(map(blocks, names))


def _stack(k: Tensor, v: Tensor) -> Tensor:
    if k.shape != v.shape or k.untyped_storage() is not v.untyped_storage():
        raise UnsupportedError(
            "K and V stack only if they have one shape and one allocation, which takes "
            "TorchKVCache.create. Without stacked=True they come as a pair."
        )
    return k.as_strided((2, *k.shape), (v.storage_offset() - k.storage_offset(), *k.stride()))
