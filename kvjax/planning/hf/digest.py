"""A digest of a config, for the keys of stored pages.

Only a model's code says which fields change its keys and values, so every field counts unless it
is known not to. docs/storage-format.md specifies the digest: changing it loses stored pages.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from kvjax.errors import ConfigError
from kvjax.planning.limits import MAX_CONFIG_DEPTH

_WITHOUT_EFFECT = frozenset(
    {
        "_attn_implementation_autoset",
        "_commit_hash",
        "_name_or_path",
        "id2label",
        "label2id",
        "output_attentions",
        "output_hidden_states",
        "return_dict",
        "transformers_version",
        "use_cache",
    }
)


def config_digest(fields: Mapping[str, Any]) -> str:
    """The same for configs that differ only in the order of fields or the spelling of numbers."""
    text = json.dumps(_plain(fields, MAX_CONFIG_DEPTH), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(value: Any, depth: int) -> Any:
    """`value` in JSON's types. A config that was made in Python may hold others."""
    if depth < 0:
        raise ConfigError(f"The config is nested more than {MAX_CONFIG_DEPTH} deep.")
    if isinstance(value, Mapping):
        kept = (name for name in value if name not in _WITHOUT_EFFECT)
        return {str(name): _plain(value[name], depth - 1) for name in kept}
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value]
    for method in ("to_dict", "tolist"):  # A nested config, or an array.
        if callable(getattr(value, method, None)) and not isinstance(value, type):
            return _plain(getattr(value, method)(), depth - 1)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | float | None) else str(value)
