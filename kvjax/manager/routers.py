"""What a router needs besides the events: a request's hashes, and the events as vLLM sends them."""

import time
from collections.abc import Iterable
from typing import Any

from kvjax.errors import InvalidArgumentError
from kvjax.manager.admission import whole_pages
from kvjax.manager.events import PageEvent
from kvjax.planning.limits import check_int
from kvjax.prefix.hashes import chain, event_seed
from kvjax.prefix.identity import Content, EncoderInput, Label, namespace
from kvjax.prefix.tokens import Ints

_MEDIA = {"device": "GPU", "host": "CPU"}


def page_hashes(
    token_ids: Ints,
    page_size: int,
    salt: Label = None,
    adapter: Label = None,
    *,
    content: Iterable[Content] = (),
    encoder: EncoderInput | None = None,
    pair_keys: bool = False,
    bidirectional_images: bool = False,
) -> tuple[str, ...]:
    """The hash that `PageEvents` gives each whole page of a request.

    `page_size` and the last two arguments are the plan's, and the others are those of `admit`.
    """
    size = check_int("page_size", page_size, 1)
    key = whole_pages(token_ids, size, content, pair_keys, bidirectional_images)
    seed = event_seed(namespace(salt, adapter, encoder))
    return tuple(
        each.hex() for each in chain(seed, key.view(0, key.end), key.page_bytes, key.marks)
    )


def encode_vllm_events(
    events: Iterable[PageEvent], *, data_parallel_rank: int | None = None
) -> bytes:
    """The events as one MessagePack batch of vLLM 0.35's. A hash is sent as its last 64 bits."""
    import msgpack

    rank = data_parallel_rank
    rank = None if rank is None else check_int("data_parallel_rank", rank)
    return msgpack.packb([time.time(), list(map(_as_vllm, events)), rank])


def _as_vllm(event: PageEvent) -> dict[str, Any]:
    if not isinstance(event, PageEvent):
        raise InvalidArgumentError(f"Expected the events from drain(), not {type(event).__name__}.")
    if event.kind == "cleared":
        return {"type": "AllBlocksCleared"}
    pages = {"block_hashes": list(map(_as_int, event.hashes)), "medium": _MEDIA[event.tier]}
    if event.kind == "removed":
        return {"type": "BlockRemoved", **pages}
    adapter = event.adapter
    return {
        "type": "BlockStored",
        **pages,
        "parent_block_hash": _as_int(event.parent_hash) if event.parent_hash else None,
        "token_ids": event.token_ids,
        "block_size": event.page_size,
        "lora_id": None,
        "lora_name": adapter.hex()
        if isinstance(adapter, bytes)
        else None
        if adapter is None
        else str(adapter),
    }


def _as_int(page_hash: str) -> int:
    return int(page_hash[-16:], 16)
