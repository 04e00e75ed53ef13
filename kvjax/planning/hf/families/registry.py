"""The readers by `model_type`."""

from collections.abc import Callable

from kvjax.planning.hf.config import Config
from kvjax.planning.hf.stack import Stack

Reader = Callable[[Config], Stack]
READERS: dict[str, Reader] = {}


def family(model_types: str) -> Callable[[Reader], Reader]:
    """Register a reader for these types, written without any `_text` ending."""

    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(model_types.split(), reader))
        return reader

    return register
