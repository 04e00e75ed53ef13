"""Finds a model's config and parses it. Nothing from the model's repository is executed."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from kvjax.errors import ConfigError, InvalidArgumentError
from kvjax.planning.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH
from kvjax.planning.sizes import format_bytes

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".msgpack")


class Source(NamedTuple):
    fields: Mapping[str, Any]
    name: str
    revision: str


def load(source: object, revision: str | None) -> Source:
    """Load a hub id, a folder, a JSON file, a mapping or an object with `to_dict`."""
    if isinstance(source, str | os.PathLike):
        return _load_named(source, revision)
    commit = getattr(source, "_commit_hash", None)
    fields = source.to_dict() if callable(getattr(source, "to_dict", None)) else source  # type: ignore[attr-defined]
    if not isinstance(fields, Mapping):
        raise InvalidArgumentError(
            "A model is a hub id, a folder, a config.json, a dict or a config object, not "
            f"{type(source).__name__}."
        )
    return Source(fields, str(fields.get("_name_or_path") or ""), revision or str(commit or ""))


def _load_named(source: str | os.PathLike[str], revision: str | None) -> Source:
    text = os.fspath(source)
    if not text.strip():
        raise ConfigError("The model's name is empty. Give a hub id, a folder or a config.json.")
    path = Path(os.path.expanduser(text))
    if os.path.exists(path):
        file = path / "config.json" if path.is_dir() else path
        fields = _parse(file)
        return Source(fields, str(path.resolve()), revision or _weights_digest(file.parent))
    if not isinstance(source, str) or not _HUB_ID.fullmatch(text) or text.endswith(".json"):
        raise ConfigError(f"No such file or folder: {text[:200]!r}.")
    file = _download(text, revision)
    return Source(_parse(file), text, file.parent.name)


def _download(repo_id: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo_id, "config.json", revision=revision))
    except Exception as error:  # The hub's client passes on errors of several libraries.
        cause = next(iter(str(error).strip().splitlines()), "")
        raise ConfigError(
            f"{repo_id!r} is no local file or folder, and its config.json could not be fetched "
            f"from the Hugging Face hub ({type(error).__name__}: {cause}). Check the name and "
            "the network; for a gated model, run `hf auth login`."
        ) from error


def _weights_digest(folder: Path) -> str:
    """A stand-in for a revision, which changes when a weight file is replaced."""
    try:
        files = sorted(file for file in folder.iterdir() if file.suffix in _WEIGHT_SUFFIXES)
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    except OSError:
        return ""
    return xxhash.xxh3_64_hexdigest(json.dumps(stamps).encode()) if stamps else ""


def _parse(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from error
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError(
            f"{file} is larger than the {format_bytes(MAX_CONFIG_BYTES)} allowed for a config. "
            "Give the model's config.json."
        )
    if not data.strip():
        raise ConfigError(f"{file} is empty.")
    if data.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{file} is a Git LFS pointer. Run `git lfs pull` first.")
    try:
        # No size is written outside ASCII, so a byte in a legacy code page does no harm.
        text = data.decode(json.detect_encoding(data), errors="replace")
        fields = json.loads(text, object_pairs_hook=_without_conflicts)
    except RecursionError:
        raise ConfigError(f"{file} is nested more than {MAX_CONFIG_DEPTH} deep.") from None
    except json.JSONDecodeError as error:
        near = error.doc[error.pos : error.pos + 20]
        raise ConfigError(
            f"{file} is not valid JSON at line {error.lineno}, before {near!r}: {error.msg}. "
            "JSON allows no comments and no trailing commas."
        ) from error
    except ValueError as error:
        raise ConfigError(f"{file} is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise ConfigError(f"{file} must hold a JSON object, not a {type(fields).__name__}.")
    _check_depth(fields, file)
    return fields


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] is not value and fields[key] != value:
                raise ValueError(f"{key!r} appears twice, with different values")
    return fields


def _check_depth(fields: dict[str, Any], file: Path) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_CONFIG_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [item for items in children for item in items if isinstance(item, dict | list)]
    if level:
        raise ConfigError(f"{file} is nested more than {MAX_CONFIG_DEPTH} deep.")
