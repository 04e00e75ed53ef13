"""A model's files, from a folder or the Hugging Face hub."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import kvjax

Source = str | os.PathLike[str] | Mapping[str, Any]

MAX_TEXT_BYTES = 16 * 2**20
"""The largest config, weight index or chat template that is read."""


class Checkpoint:
    """The files behind a hub id, a folder, or a `config.json` path. A dict is a config alone."""

    def __init__(self, source: Source) -> None:
        self._folder: Path | None = None
        self._repo: str | None = None
        if isinstance(source, Mapping):
            self.name, self.config = "this config", dict(source)
            return
        self.name, path, config_name = str(source), Path(source).expanduser(), "config.json"
        if os.path.isfile(path):
            self._folder, config_name = path.parent, path.name
        elif os.path.isdir(path):
            self._folder = path
        else:
            self._repo = self.name
        self.require(config_name)
        self.config = self.read_json(config_name)

    def find(self, name: str) -> Path | None:
        """The file's local path, after downloading it if need be, or None if there is none."""
        if self._folder is not None:
            return self._folder / name if os.path.isfile(self._folder / name) else None
        return None if self._repo is None else _download(self._repo, name, required=False)

    def require(self, name: str) -> Path:
        path = self.find(name) if self._repo is None else _download(self._repo, name, required=True)
        if path is None:
            raise kvjax.ConfigError(f"Found no {name} for {self.name}.")
        return path

    def read_text(self, name: str) -> str | None:
        path = self.find(name)
        if path is None:
            return None
        try:
            if path.stat().st_size > MAX_TEXT_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
            return path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise kvjax.ConfigError(f"Cannot read {path}: {error}.") from error

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file; empty if there is no such file."""
        text = self.read_text(name)
        try:
            value = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise kvjax.ConfigError(f"{name} of {self.name} is not JSON: {error}.") from error
        if not isinstance(value, dict):
            raise kvjax.ConfigError(f"{name} of {self.name} must hold a JSON object.")
        return value


def _download(repo: str, name: str, required: bool) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repo, name))
    except (errors.EntryNotFoundError, OSError, ValueError) as error:
        # Offline, a file that was never downloaded looks like one that does not exist.
        if isinstance(error, errors.EntryNotFoundError) and not required:
            return None
        reason = str(error).strip().partition("\n")[0]
        raise kvjax.ConfigError(
            f"{repo!r} is not a folder, and its {name} cannot be fetched from the hub: {reason}"
        ) from error
