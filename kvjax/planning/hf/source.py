"""A model's config, name and revision, from whatever the user gave for the model."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from kvjax.errors import InvalidArgumentError
from kvjax.planning.hf.files import ModelFiles

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".msgpack")


class Source(NamedTuple):
    fields: Mapping[str, Any]
    name: str
    revision: str


def load(source: object, revision: str | None) -> Source:
    """Load a hub id, a folder, a JSON file, `ModelFiles`, a mapping or an object with `to_dict`."""
    if isinstance(source, str | os.PathLike):
        source = ModelFiles(source, revision=revision)
    if isinstance(source, ModelFiles):
        revision = source.commit or revision or _weights_digest(source.folder)
        return Source(source.config, source.name, revision)
    commit = getattr(source, "_commit_hash", None)
    fields = source.to_dict() if callable(getattr(source, "to_dict", None)) else source  # type: ignore[attr-defined]
    if not isinstance(fields, Mapping):
        raise InvalidArgumentError(
            "A model is a hub id, a folder, a config.json, a dict or a config object, not "
            f"{type(source).__name__}."
        )
    return Source(fields, str(fields.get("_name_or_path") or ""), revision or str(commit or ""))


def _weights_digest(folder: Path) -> str:
    """A stand-in for a revision, which changes when a weight file is replaced."""
    try:
        files = sorted(file for file in folder.iterdir() if file.suffix in _WEIGHT_SUFFIXES)
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    except OSError:
        return ""
    return xxhash.xxh3_64_hexdigest(json.dumps(stamps).encode()) if stamps else ""
