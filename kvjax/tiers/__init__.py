"""Carries out copy plans: the pinned host pool and the storage back ends."""

from kvjax.manager.transfers import TierStats
from kvjax.prefix.hashes import get_hash_str
from kvjax.tiers.device_pages import DevicePages, Part
from kvjax.tiers.directory import DirectoryStorage
from kvjax.tiers.handover import Handover
from kvjax.tiers.hierarchy import Tiers
from kvjax.tiers.storage import Storage
from kvjax.tiers.valkey import ValkeyStorage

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
