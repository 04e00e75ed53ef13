"""Host memory and storage below the device, and moving sequences between processes.

The names that need JAX load it when first used, so that `placement` can be imported without it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kvjax.manager.stats import TierStats
from kvjax.prefix.hashes import get_hash_str

if TYPE_CHECKING:
    from kvjax.tiers.device_pages import DevicePages, Part
    from kvjax.tiers.directory import DirectoryStorage
    from kvjax.tiers.handover import Handover
    from kvjax.tiers.hierarchy import Tiers
    from kvjax.tiers.storage import Storage
    from kvjax.tiers.valkey import ValkeyStorage

_MODULES = {
    "DevicePages": "device_pages",
    "DirectoryStorage": "directory",
    "Handover": "handover",
    "Part": "device_pages",
    "Storage": "storage",
    "Tiers": "hierarchy",
    "ValkeyStorage": "valkey",
}

__all__ = [
    "DevicePages",
    "DirectoryStorage",
    "Handover",
    "Part",
    "Storage",
    "TierStats",
    "Tiers",
    "ValkeyStorage",
    "get_hash_str",
]


if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'kvjax.tiers' has no attribute {name!r}")
        return getattr(importlib.import_module(f"kvjax.tiers.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
