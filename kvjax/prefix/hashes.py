"""Chained SHA-256 names for pages, which are the same in every process."""

import hashlib
import itertools
from collections.abc import Mapping

from kvjax.errors import InvalidArgumentError
from kvjax.prefix.identity import namespace
from kvjax.prefix.nodes import Node
from kvjax.prefix.tokens import Ints, as_int32

DIGEST_BYTES = 32


def get_hash_str(token_ids: Ints, prior_hash: str | None = None) -> str:
    """SGLang's hash of a page of plain tokens, given the hash of the page before it."""
    try:
        prior = bytes.fromhex("" if prior_hash is None else prior_hash)
    except (TypeError, ValueError):
        prior = b"?"
    if len(prior) not in (0, DIGEST_BYTES):
        raise InvalidArgumentError("prior_hash must be None or 64 hex digits.")
    return _link(prior, as_int32(token_ids, "token_ids").astype("<u4").tobytes()).hex()


def chain(
    prior: bytes, data: memoryview, page_bytes: int, marks: Mapping[int, bytes]
) -> list[bytes]:
    """A digest for each page of `data`. `marks` holds what else some pages depend on, by index."""
    digests = []
    for index, start in enumerate(range(0, len(data), page_bytes)):
        prior = _link(prior, bytes(data[start : start + page_bytes]) + marks.get(index, b""))
        digests.append(prior)
    return digests


def node_digests(node: Node, page_bytes: int) -> list[bytes]:
    """A digest for each of the node's columns. A root has one, which starts the chain.

    They are computed when first asked for, and then stay with the node.
    """
    unknown = list(itertools.takewhile(lambda each: each.digests is None, node.ancestry()))
    for each in reversed(unknown):
        if each.parent is None:
            each.digests = [root_digest(each.edge)]
        else:
            prior = node_digests(each.parent, page_bytes)[-1]
            each.digests = chain(prior, each.key, page_bytes, {0: each.edge[page_bytes:]})
    assert node.digests is not None
    return node.digests


def root_digest(namespace: bytes) -> bytes:
    """What the chain of a salt, adapter and encoder input starts from."""
    return _link(b"kvjax namespace\0", namespace)


def event_seed(name: bytes) -> bytes:
    """What the chain of events starts from: for a plain request nothing, as in SGLang."""
    return b"" if name == namespace(None, None, None) else root_digest(name)


def encoder_digests(namespace: bytes, num_pages: int) -> list[bytes]:
    prior = _link(b"kvjax encoder\0", namespace)
    return [_link(prior, index.to_bytes(4, "little")) for index in range(num_pages)]


def _link(prior: bytes, page: bytes | bytearray) -> bytes:
    return hashlib.sha256(prior + page).digest()
