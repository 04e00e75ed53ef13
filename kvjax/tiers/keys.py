"""Storage keys: a page's chained digest, bound to all else that decides its bytes."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from kvjax.planning.plans import Plan
from kvjax.prefix.identity import Label, encode_label
from kvjax.tiers.page_format import PageFormat
from kvjax.tiers.values import VERSION


def binding(
    plan: Plan, weight_version: Label, formats: Sequence[PageFormat], scales: Sequence[np.ndarray]
) -> bytes:
    """A digest of the model and the cache. The sizes of the pools have no part in it.

    It covers all groups, since what one layer stores depends on the precision of those before it.
    docs/storage-format.md specifies it: changing it loses every stored page.
    """
    facts = {
        "format": VERSION,
        "model": plan.model_id,
        "model_dtypes": [spec.dtype for spec in (plan.spec, plan.draft) if spec],
        "weights": encode_label(weight_version, "weight_version").hex(),
        "page_size": plan.page_size,
        "pair_keys": plan.pair_keys,
        "stage": [plan.pp_rank, plan.pp],
        "scales": [np.asarray(array, "<f4").tobytes().hex() for array in scales],
        "groups": [
            {
                "retention": [group.retention.kind, group.retention.num_tokens],
                "layers": list(group.layers),
                "parts": formats[group.arena].description,
            }
            for group in plan.groups
        ],
    }
    text = json.dumps(facts, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).digest()


def page_key(bound: bytes, group: int, digest: bytes) -> bytes:
    return hashlib.sha256(bound + group.to_bytes(4, "little") + digest).digest()
