"""The pools in the shapes of vLLM's and the Ascend back ends' tensors. All are views."""

from collections.abc import Mapping

from torch import Tensor

from kvjax.errors import InvalidArgumentError, UnsupportedError
from kvjax.planning.limits import check_int
from kvjax.pools.checks import check_type
from kvjax.torch_compat.layer import LayerView
from kvjax.torch_compat.views import TorchKVCache


def vllm_kv_caches(
    views: TorchKVCache,
    layer_names: Mapping[str, int | tuple[int, str]],
    *,
    block_size: int | None = None,
    stacked: bool = False,
) -> dict[str, Tensor | tuple[Tensor, ...]]:
    """Each layer's paged tensors, by the name that a block-table runner knows it by.

    On a cache made with `joined_kv=True`, attention gets vLLM 0.35's `[blocks, H, block_size,
    D + Dv]`. On any other it gets `(k, v)`, each `[blocks, block_size, H, D]`, as the Ascend back
    ends take them. MLA gets `[blocks, block_size, R + Q]`; a recurrent layer gets its states
    `[slots, ...]`, convolutions first. A layer that shares another's KV gets that layer's memory.

    Args:
        layer_names: Each name's layer id. For a layer that keeps more than one thing, give
            `(id, role)` with "attention", "cross_attention", "state" or one of its
            `extra_roles`, or `(id, "index")` for NSA's index keys.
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
        name: _layer_tensors(views, *_layer_and_role(views, name, where), size, stacked)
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
    view, where = views.memory.view, f"of pool {layout.name!r}"

    def whole(name: str) -> Tensor:
        return view(f"{name!r} {where}", lambda: views.memory.buffer(pool, name))

    if stacked:
        return view(f"stacked K and V {where}", lambda: _stack(whole("k"), whole("v")))
    if not (layout.kernel_dtype and layout.heads.is_latent):
        return tuple(whole(buffer.name) for buffer in layout.buffers)
    rank = layout.heads.value_dim
    return (
        view(f"the latents {where}", lambda: views.memory.buffer(pool, "kv")[..., :rank]),
        view(f"the rotary parts {where}", lambda: views.memory.buffer(pool, "kv")[..., rank:]),
        *(whole(buffer.name) for buffer in layout.buffers[1:]),
    )


def _layer_and_role(
    views: TorchKVCache, name: str, where: int | tuple[int, str]
) -> tuple[int, str]:
    layer, role = where if isinstance(where, tuple) else (where, None)
    routes = views.plan.routes
    roles = list(routes[check_int(f"Layer {name!r}", layer, 0, len(routes) - 1)])
    if role is None and len(roles) == 1:
        return layer, roles[0]
    if role is None or role not in (*roles, "index"):
        raise InvalidArgumentError(
            f"{name!r} is layer {layer}, which keeps {roles or 'nothing'}. Give (layer, role) with "
            "one of those, or leave the name out."
        )
    return layer, role


def _layer_tensors(
    views: TorchKVCache, layer_id: int, role: str, size: int, stacked: bool
) -> Tensor | tuple[Tensor, ...]:
    if role not in views.plan.routes[layer_id]:
        return views.pages(layer_id, "index")
    layer = LayerView(views.memory, layer_id, role)
    layout, where = layer.layout, f"of {layer.label}, in blocks of {size}"
    if layout.format.is_state:
        return tuple(map(layer.pages, layout.fields))

    def blocks(name: str) -> Tensor:
        if layout.buffer(name).sections:
            raise UnsupportedError(
                f"The pages of {name!r} of {layer.label} are not made of whole rows, so they have "
                "no form in blocks. Use TorchKVCache.pages."
            )

        def make() -> Tensor:
            pages = layer.pages(name)
            split = pages.view(-1, size, *pages.shape[2:])
            return split.squeeze(2) if layout.heads.is_latent else split

        return views.memory.view(f"{name!r} {where}", make)

    def joined() -> Tensor:
        both = views.memory.joined[layer.route.pool].view(layer.pages("k").dtype)
        own = both.view(layout.num_layers, -1, size, *both.shape[2:])[layer.route.index]
        return own.transpose(1, 2)

    if layer.route.pool in views.memory.joined and not stacked:
        return views.memory.view(f"joined K and V {where}", joined)
    names = [buffer.name for buffer in layout.buffers if buffer.name != "index"]
    if len(names) == 1:
        return blocks(names[0])
    if stacked:
        return views.memory.view(f"K and V {where}", lambda: _stack(blocks("k"), blocks("v")))
    return tuple(map(blocks, names))


def _stack(k: Tensor, v: Tensor) -> Tensor:
    if k.shape != v.shape or k.untyped_storage() is not v.untyped_storage():
        raise UnsupportedError(
            "K and V stack only if they have one shape and one allocation, which takes "
            "TorchKVCache.create. Without stacked=True they come as a pair."
        )
    return k.as_strided((2, *k.shape), (v.storage_offset() - k.storage_offset(), *k.stride()))
