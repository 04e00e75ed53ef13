"""A model's files, from a folder or from one revision on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from kvjax.errors import ConfigError, InvalidArgumentError
from kvjax.planning.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH
from kvjax.planning.sizes import format_bytes

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


class ModelFiles:
    """The files behind a hub id, a folder or a `config.json` path. None of them is executed.

    On the hub, every file comes from the commit that `revision` names when this object is made.
    """

    name: str
    """The hub id, or the absolute path."""
    folder: Path
    """Where the files are. For a hub id, those that have been downloaded so far."""
    commit: str | None
    """The hub's commit hash; None for a folder."""
    config: dict[str, Any]

    def __init__(self, source: str | os.PathLike[str], *, revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise InvalidArgumentError(
                f"A model is a hub id, a folder or a config.json, not {type(source).__name__}."
            )
        text = os.fspath(source)
        if not text.strip():
            raise ConfigError(
                "The model's name is empty. Give a hub id, a folder or a config.json."
            )
        path = Path(os.path.expanduser(text))
        if os.path.exists(path):
            file = path / "config.json" if path.is_dir() else path
            self.name, self.commit = str(path.resolve()), None
        elif isinstance(source, str) and _HUB_ID.fullmatch(text) and not text.endswith(".json"):
            file = _download_config(text, revision)
            self.name, self.commit = text, file.parent.name
        else:
            raise ConfigError(f"No such file or folder: {text[:200]!r}.")
        self.folder = file.parent
        # No size is written outside ASCII, so a byte in a legacy code page does a config no harm.
        text = _read_text(file, errors="replace")
        self.config = _parse(text, file, object_pairs_hook=_without_conflicts)

    def __repr__(self) -> str:
        return f"ModelFiles({self.name!r}, revision={self.commit!r})"

    def find(self, name: str) -> Path | None:
        """A file's local path, after downloading it if need be, or None if the model has none.

        A hub that cannot tell whether the file exists raises `ConfigError`.
        """
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ConfigError(f"{self.name} names the file {name[:200]!r}, outside its folder.")
        path = self.folder / name
        if os.path.isfile(path):
            return path
        if self.commit is not None:
            return _download_if_present(self.name, name, self.commit)
        if os.path.islink(path):
            raise ConfigError(f"{path} is a link to a file that does not exist.")
        return None

    def require(self, name: str) -> Path:
        """Like `find`, but a missing file raises `ConfigError`."""
        path = self.find(name)
        if path is None:
            raise ConfigError(f"Found no {name} for {self.name}.")
        return path

    def read_text(self, name: str) -> str | None:
        """The text of a small file, or None if the model has none."""
        path = self.find(name)
        return None if path is None else _read_text(path)

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a small JSON file; empty if the model has no such file."""
        path = self.find(name)
        return {} if path is None else _parse(_read_text(path), path)


def _download_config(repo_id: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo_id, "config.json", revision=revision))
    except Exception as error:  # The hub's client passes on errors of several libraries.
        raise ConfigError(
            f"{repo_id!r} is no local file or folder, and its config.json could not be fetched "
            f"from the Hugging Face hub ({_describe(error)}). Check the name and the network; "
            "for a gated model, run `hf auth login`."
        ) from error


def _download_if_present(repo_id: str, name: str, commit: str) -> Path | None:
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    try:
        # In offline mode the cache is the model. It also records which files a commit lacks.
        cached = try_to_load_from_cache(repo_id, name, revision=commit)
        if constants.HF_HUB_OFFLINE or cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repo_id, name, revision=commit))
    except Exception as error:
        if _means_absent(error):
            return None
        raise ConfigError(
            f"{name} of {repo_id!r} could not be fetched from the Hugging Face hub "
            f"({_describe(error)}). Try again, or set HF_HUB_OFFLINE=1 if all of the model is in "
            "the local cache."
        ) from error


def _means_absent(error: Exception) -> bool:
    """Whether the hub said that it has no such file, as opposed to giving no answer."""
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if isinstance(error, LocalEntryNotFoundError):
        # The client raises this after any failed request, a mirror's bare 404 included.
        response = getattr(error.__cause__, "response", None)
        return response is not None and response.status_code == 404
    return isinstance(error, EntryNotFoundError)


def _describe(error: Exception) -> str:
    """The first line of what went wrong, from behind the client's general advice."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    cause = (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error
    first_line = str(cause).strip().partition("\n")[0]
    return f"{type(cause).__name__}: {first_line}"


def _read_text(file: Path, errors: str = "strict") -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from error
    if len(data) > MAX_CONFIG_BYTES:
        raise ConfigError(
            f"{file} is larger than the {format_bytes(MAX_CONFIG_BYTES)} allowed for a config, "
            "a weight index or a chat template."
        )
    if data.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{file} is a Git LFS pointer. Run `git lfs pull` first.")
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise ConfigError(f"Cannot read {file}: {error}. Save it as UTF-8.") from error


def _parse(text: str, file: Path, **options: Any) -> dict[str, Any]:
    if not text.strip():
        raise ConfigError(f"{file} is empty.")
    try:
        fields = json.loads(text, **options)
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
