"""SGLang 1.0.1's pool methods and batch operations, over a `TorchKVCache` and a manager."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvjax.errors import InvalidArgumentError, SequenceError, UnsupportedError
from kvjax.manager import CacheManager, Sequence, Step
from kvjax.manager.sequence import as_list
from kvjax.planning.limits import MAX_INDEX, check_int
from kvjax.pools.base import BufferInfos
from kvjax.pools.checks import check_type
from kvjax.pools.mamba import LayerState, join_state
from kvjax.pools.routing import group_index
from kvjax.prefix.tokens import Ints
from kvjax.torch_compat.array_ops import to_bytes
from kvjax.torch_compat.batch import TorchBatch, table_entries, upload
from kvjax.torch_compat.checks import check_ids, check_rows
from kvjax.torch_compat.dlpack import torch_dtype
from kvjax.torch_compat.layer import LayerView
from kvjax.torch_compat.sglang_router import LayerRouter, attention_routes
from kvjax.torch_compat.views import TorchKVCache


class SGLangPool:
    """One object with the methods of all of SGLang's KV pools. Each layer id finds its own pool.

    A `layer` is an id, or an object with a `layer_id`. A `loc` is a tensor of slots of that layer's
    group. Writes also take SGLang's `KVWriteLoc`, whose own `loc` is for the layers of `group`.
    Other layers need an entry under their group's name in its `window_locs`.
    """

    def __init__(self, views: TorchKVCache, *, group: int | str = 0) -> None:
        check_type("views", views, TorchKVCache, "TorchKVCache.create or Lease.views")
        self._views = views
        self._group = views.plan.groups[group_index(views.plan, group)].name
        self._routes = attention_routes(views.plan)
        self._last_scales: dict[int, Any] = {}

    @property
    def layer_router(self) -> LayerRouter:
        return LayerRouter(self, self._routes)

    def get_key_buffer(self, layer_id: int) -> Tensor:
        """A view `[slots, H, D]`; for MLA the whole rows. fp4 gives a decoded bf16 copy."""
        return self._by_slot(layer_id, self._layer(layer_id).layout.heads.key_field)

    def get_value_buffer(self, layer_id: int) -> Tensor:
        """Likewise `[slots, H, Dv]`; for MLA the first `R` columns of the rows."""
        heads = self._layer(layer_id).layout.heads
        width = heads.value_dim if heads.is_latent else None
        return self._by_slot(layer_id, heads.value_field, width)

    def get_kv_buffer(self, layer_id: int) -> tuple[Tensor, Tensor]:
        return self.get_key_buffer(layer_id), self.get_value_buffer(layer_id)

    def get_label_buffer(self, layer_id: int) -> Tensor:
        return self._by_slot(layer_id, "label")

    def set_kv_buffer(
        self,
        layer: Any,
        loc: Any,
        cache_k: Tensor,
        cache_v: Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        *,
        cache_label: Tensor | None = None,
    ) -> None:
        """Store rows; for MLA `cache_k` is the whole row. The arguments are left as they are.

        In an fp8 pool, a scale that is given becomes the layer's, so that JAX reads the same
        numbers. Once the layer holds rows, another one raises.
        """
        layer_id, views = _layer_id(layer), self._views
        loc = self._write_slots(layer_id, loc)
        values: dict[str, Any] = {"k": cache_k, "v": cache_v}
        if self._layer(layer_id).layout.heads.is_latent:
            values, v_scale = {"kv": cache_k}, k_scale
        if cache_label is not None:
            values["label"] = cache_label
        scales = views.scales(layer_id)
        # Checking new scales waits for the device, so those of the last call are not set again.
        given = [_scale_identity(scale) for scale in (k_scale, v_scale)]
        if scales is None or given in ([None, None], self._last_scales.get(layer_id, [None])[0]):
            return views.write(layer_id, loc, **values)
        before = scales.clone()
        try:
            for index, scale in enumerate((k_scale, v_scale)):
                if scale is not None:
                    scales[index].fill_(_check_scale(scale))
            views.write(layer_id, loc, **values)
        except InvalidArgumentError:
            scales.copy_(before)
            raise
        self._last_scales[layer_id] = given, k_scale, v_scale  # Held, so that the ids stay theirs.
        return None

    def set_mla_kv_buffer(
        self, layer: Any, loc: Any, cache_k_nope: Tensor, cache_k_rope: Tensor
    ) -> None:
        """Store rows given in their two parts, `[T, 1, R]` and `[T, 1, Q]`."""
        (rank, rope), device = self._latent_widths(_layer_id(layer)), self._views.device
        loc = self._write_slots(_layer_id(layer), loc)
        parts = [
            check_rows("cache_k_nope", cache_k_nope, (len(loc), 1, rank), device),
            check_rows("cache_k_rope", cache_k_rope, (len(loc), 1, rope), device),
        ]
        self._views.write(_layer_id(layer), loc, kv=torch.cat(parts, -1))

    def get_mla_kv_buffer(
        self, layer: Any, loc: Tensor, dst_dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Copies of the two parts of these slots' rows."""
        rank = self._latent_widths(_layer_id(layer))[0]
        row = self._views.read(_layer_id(layer), loc, "kv")
        row = row.to(dst_dtype or row.dtype)
        return row[..., :rank].contiguous(), row[..., rank:].contiguous()

    def get_index_k_with_scale_buffer(self, layer_id: int) -> Tensor:
        """A view of NSA's index pages: each has all its keys, then all its scales."""
        return self._views.pages(layer_id, "index")

    def set_index_k_scale_buffer(
        self, layer_id: int, loc: Tensor, index_k: Tensor, index_k_scale: Tensor
    ) -> None:
        """Store index keys that you quantised: e4m3 `[T, I]`, with scales `[T]` or `[T, 1]`."""
        views, (keys, scales) = self._views, self._index_parts(layer_id)
        page, offset = LayerView(views.memory, layer_id, writing=True).locate("loc", loc)
        key = check_rows("index_k", index_k, (len(page), keys.shape[-1]), views.device)
        if key.dtype != torch.float8_e4m3fn:
            raise InvalidArgumentError(f"index_k must be float8_e4m3fn, not {key.dtype}.")
        if getattr(index_k_scale, "ndim", None) == 1:
            index_k_scale = index_k_scale[:, None]
        shape = (len(page), scales.shape[-1] // 4)
        scale = check_rows("index_k_scale", index_k_scale, shape, views.device)
        keys[page, offset] = to_bytes(key)
        scales[page, offset] = to_bytes(scale.float())

    def get_index_k_scale_buffer(
        self,
        layer_id: int,
        seq_len_tensor: Tensor,
        page_indices: Tensor,
        seq_len_sum: int,
        max_seq_len: int,
    ) -> tuple[Tensor, Tensor]:
        """The bytes of index keys `[seq_len_sum, I]` and of their scales `[seq_len_sum, 4]`.

        The sequences lie end to end. They have `seq_len_tensor [B]` and `page_indices [B, pages]`.
        """
        (keys, scales), device = self._index_parts(layer_id), self._views.device
        pages = check_ids("page_indices", page_indices, len(keys), device)
        size = keys.shape[1]
        if pages.ndim != 2 or pages.shape[:1] != getattr(seq_len_tensor, "shape", None):
            raise InvalidArgumentError(
                f"seq_len_tensor must be [B], and page_indices [B, pages], not {list(pages.shape)}."
            )
        longest = check_int("max_seq_len", max_seq_len, 0, pages.shape[1] * size)
        total = check_int("seq_len_sum", seq_len_sum, 0, len(pages) * longest)
        lens = check_ids("seq_len_tensor", seq_len_tensor, longest + 1, device)
        if lens.is_cpu and lens.sum() != total:
            raise InvalidArgumentError(
                f"seq_len_sum is {total}, and the lengths add to {lens.sum()}."
            )
        seq = torch.repeat_interleave(lens, output_size=total)
        index = torch.arange(total, device=device) - (lens.cumsum(0) - lens)[seq]
        place = pages[seq, index // size], index % size
        return keys[place], scales[place]

    def mamba2_layer_cache(self, layer_id: int) -> LayerState:
        """Views `[slots, ...]` of a recurrent layer's convolution windows and temporal state."""
        layer = LayerView(self._views.memory, layer_id, "state")
        return join_state({name: layer.pages(name) for name in layer.layout.fields})

    def move_kv_cache(self, tgt_loc: Tensor, src_loc: Tensor, *, group: int | str = 0) -> None:
        """Copy slots in all of a group's layers, with scales and index keys. They may overlap."""
        views = self._views
        chosen = views.plan.groups[group_index(views.plan, group)]
        is_state = chosen.retention.is_state
        end = views.plan.arenas[chosen.arena].num_pages * (1 if is_state else views.plan.page_size)
        targets = check_ids("tgt_loc", tgt_loc, end, views.device)
        sources = check_ids("src_loc", src_loc, end, views.device)
        if targets.ndim != 1 or targets.shape != sources.shape:
            raise InvalidArgumentError(
                f"tgt_loc {list(targets.shape)} and src_loc {list(sources.shape)} must both be [n]."
            )
        # Padding copies slot 0 onto itself, since a state pool reads it as a fresh state.
        views.memory.move(chosen.arena, targets, sources * (targets > 0), whole_pages=is_state)

    def get_contiguous_buf_infos(self, *, group: int | str = 0) -> BufferInfos:
        """For a transfer engine, a group's addresses, lengths and page sizes: K layers, then V."""
        views, infos = self._views, BufferInfos([], [], [])
        views.memory.check_apart("get_contiguous_buf_infos")
        for pool in views.plan.arenas[
            views.plan.groups[group_index(views.plan, group)].arena
        ].pools:
            for buffer in views.plan.pools[pool].buffers:
                for layer in views.memory.buffer(pool, buffer.name):
                    infos.addresses.append(layer.data_ptr())
                    infos.lengths.append(layer.nbytes)
                    infos.page_bytes.append(buffer.page_bytes)
        return infos

    def get_kv_size_bytes(self) -> int | tuple[int, int]:
        """The bytes of all pools. With heads of values, those of the rest and of the values."""
        pools = self._views.plan.pools
        total = sum(layout.total_bytes for layout in pools)
        values = sum(
            layout.num_layers * layout.num_pages * layout.buffer(name).page_bytes
            for layout in pools
            if "v" in layout.fields
            for name in layout.fields["v"].parts
        )
        return (total - values, values) if values else total

    def _write_slots(self, layer_id: int, loc: Any) -> Any:
        if not hasattr(loc, "window_locs"):
            return loc
        group = self.layer_router.route(layer_id).sub_pool
        if group in (loc.window_locs or ()):
            return loc.window_locs[group]
        if group != self._group:
            raise InvalidArgumentError(
                f"Layer {layer_id} is in group {group!r}, and this KVWriteLoc has slots only for "
                f"{self._group!r}. Give it window_locs[{group!r}], or give that group's back end "
                f"an SGLangPool(views, group={group!r})."
            )
        return loc.loc if loc.full_loc is None else loc.full_loc

    def _layer(self, layer_id: int) -> LayerView:
        return LayerView(self._views.memory, layer_id)

    def _by_slot(self, layer_id: int, name: str, width: int | None = None) -> Tensor:
        """A field's stored rows `[slots, H, D]`, or the first `width` numbers of each."""
        layer, memory = self._layer(layer_id), self._views.memory
        layout, route = layer.layout, layer.route
        dtype = layout.field(name).number.view_dtype
        if dtype is None:
            slots = torch.arange(layout.num_pages * layout.page_size, device=memory.device)
            return self._views.read(layer_id, slots, name)[..., :width]

        def make() -> Tensor:
            rows = memory.buffer(route.pool, name, route.index).flatten(0, 1)
            return rows if width is None else rows.view(torch_dtype(dtype))[..., :width]

        part = "" if width is None else "the values in "
        return memory.view(f"{part}{name!r} of layer {layer_id}, by slot", make)

    def _latent_widths(self, layer_id: int) -> tuple[int, int]:
        """The widths of an MLA row's latent and of its rotary part."""
        heads = self._layer(layer_id).layout.heads
        if not heads.is_latent:
            raise InvalidArgumentError(f"Layer {layer_id} has keys and values, not MLA's rows.")
        return heads.value_dim, heads.key_dim - heads.value_dim

    def _index_parts(self, layer_id: int) -> list[Tensor]:
        parts = self._layer(layer_id).sections("index")
        if len(parts) == 1:
            raise UnsupportedError("These index keys have no scales. Use TorchKVCache.write.")
        return parts


class Allocation(NamedTuple):
    """A step that has begun. Run it, then call `manager.commit(allocation.batch.step)`."""

    out_cache_loc: Tensor
    """The new tokens' slots in the first group with a table; `batch` has the others'."""
    req_pool_indices: Tensor
    batch: TorchBatch


class SGLangAllocator:
    """SGLang's batch operations on a manager's sequences, with token-level request tables.

    Start every step through it, or the tables fall behind. They are `token_tables[group]`, int32
    `[rows, tokens]`, at stable addresses. They take `page_size` times the plan's `table_bytes` on
    top of the plan, or nothing at page size 1.
    """

    def __init__(self, manager: CacheManager, views: TorchKVCache) -> None:
        check_type("manager", manager, CacheManager, "kvjax.CacheManager")
        check_type("views", views, TorchKVCache, "TorchKVCache.create or Lease.views")
        plan = views.plan
        if manager.plan != plan:
            raise InvalidArgumentError("The cache and the manager have different plans.")
        if (size := plan.table_shape[0] * plan.table_shape[1] * plan.page_size) > MAX_INDEX:
            raise InvalidArgumentError(
                f"A token-level table would have {size:,} entries; the limit is {MAX_INDEX:,}. "
                "Plan a lower context_len or max_running_requests."
            )
        self._manager, self._views = manager, views
        names = [group.name for group in plan.groups if not group.retention.is_state]
        if not names:
            raise UnsupportedError("This model keeps only state. Use TorchKVCache.begin.")
        self.token_tables = {name: views.page_table(name) for name in names}
        if plan.page_size > 1:
            self.token_tables = {
                name: self._slots(table).flatten(1) for name, table in self.token_tables.items()
            }
        self._first = names[0]

    @property
    def req_to_token(self) -> Tensor:
        """The first group's table: `req_to_token[row, position]` is that token's slot."""
        return self.token_tables[self._first]

    def alloc_for_extend(
        self, seqs: Iterable[Sequence], extend_lens: Ints | None = None
    ) -> Allocation:
        """Begin a prefill, by default of all that each sequence has left. All or nothing."""
        seqs = as_list(seqs)
        if extend_lens is None:
            for seq in seqs:
                if not isinstance(seq, Sequence):
                    raise SequenceError(f"Expected a Sequence, not {type(seq).__name__}.")
            extend_lens = [seq.num_tokens - seq.num_computed for seq in seqs]
        self._views.memory.check()
        return self._begin(self._manager.prepare(seqs, extend_lens))

    def alloc_for_decode(self, seqs: Iterable[Sequence], token_per_req: int = 1) -> Allocation:
        """Begin a decode step. Tokens after the first are drafts: commit with `accepted=`."""
        seqs, limit = as_list(seqs), self._views.plan.num_draft_tokens + 1
        num_drafts = check_int("token_per_req (1 + num_draft_tokens)", token_per_req, 1, limit) - 1
        self._views.memory.check()
        drafts = [num_drafts] * len(seqs) if num_drafts else None
        return self._begin(self._manager.prepare(seqs, 1, drafts=drafts))

    def release_kv_cache(self, seq: Sequence) -> None:
        """End a request. What was committed stays cached; the rest and its row are freed."""
        self._manager.release(seq)

    def _begin(self, step: Step) -> Allocation:
        plan, batch = self._views.plan, self._views.begin(step)
        changes = table_entries(plan, batch.inputs.unpack()) if plan.page_size > 1 else ()
        if changed := {name: entries for name, entries in changes if entries.size}:
            for name, (row, column, page) in upload(
                changed, torch.int32, batch.rows.device
            ).items():
                by_page = self.token_tables[name].unflatten(1, (-1, plan.page_size))
                by_page[row, column] = self._slots(page)
        return Allocation(batch.slot_mapping[self._first], batch.rows, batch)

    def _slots(self, pages: Tensor) -> Tensor:
        size = self._views.plan.page_size
        return pages[..., None] * size + torch.arange(size, dtype=torch.int32, device=pages.device)


def _layer_id(layer: Any) -> int:
    return getattr(layer, "layer_id", layer)


def _scale_identity(scale: Any) -> Any:
    """Equal for two scales that are sure to be, without reading a GPU."""
    if not isinstance(scale, Tensor):
        return scale
    if scale.is_cpu:
        return scale.tolist()
    return id(scale), 0 if scale.is_inference() else scale._version


def _check_scale(scale: Any) -> Any:
    if isinstance(scale, Tensor) and scale.numel() == 1 and not scale.is_cpu:
        return scale.reshape(())
    if isinstance(scale, Tensor) and scale.numel() == 1:
        scale = scale.item()
    if not isinstance(scale, int | float) or not 0 < scale < torch.inf:
        raise InvalidArgumentError(f"A scale must be one positive, finite number, not {scale!r}.")
    return scale
