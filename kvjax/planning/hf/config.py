"""Typed access to a config's fields, which remembers the fields that were understood."""

import dataclasses
import math
import re
import reprlib
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, TypeVar

from kvjax.errors import ConfigError
from kvjax.planning.limits import MAX_CONTEXT_LEN, MAX_LAYERS

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Config:
    """One object of a config. A getter takes a field's spellings; null counts as absent."""

    fields: Mapping[str, Any]
    path: str = ""
    """What precedes a field's name in messages, such as `text_config.`."""
    fallback: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    understood: set[str] = dataclasses.field(default_factory=set)

    def find(self, *names: str) -> tuple[str, Any]:
        """The first of these fields that has a value, and that value."""
        self.understood.update(names)
        for name in names:
            if self.fields.get(name) is not None:
                return name, self.fields[name]
        for name in names:
            # An explicit null switches a default off.
            if name not in self.fields and self.fallback.get(name) is not None:
                return name, self.fallback[name]
        return names[0], None

    def has(self, *names: str) -> bool:
        return self.find(*names)[1] is not None

    def size(self, *names: str, default: int | None = None, low: int = 1) -> int:
        """A whole number of at least `low`, which is required unless it has a default."""
        name, value = self.find(*names)
        if value is None and default is None:
            raise self.error(name, "is missing or null, and the cache's size depends on it")
        return self._whole(name, default if value is None else value, low)

    def sizes(self, *names: str) -> list[int] | None:
        name, values = self._list(*names)
        return None if values is None else [self._whole(name, value, 0) for value in values]

    def number(self, name: str, default: float) -> float:
        value = self._typed(name, (int, float), "a number", default)
        if not 0 < value <= MAX_CONTEXT_LEN:
            raise self.error(name, f"must be above 0 and at most {MAX_CONTEXT_LEN:,}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return self._typed(name, (bool,), "true or false", default)

    def text(self, *names: str, default: str = "") -> str:
        return self._typed(self.find(*names)[0], (str,), "a string", default)

    def keyword(self, *names: str, default: str = "") -> str:
        """A word that selects behaviour, in lower case. A mistyped one would select the default."""
        name, value = self.find(*names)
        word = self.text(*names, default=default)
        if (
            value is not None
            and word != default
            and not re.fullmatch(r"[\w-]+(\.[\w-]+)*", word, re.ASCII)
        ):
            raise self.error(
                name, f"must be a name of ASCII letters and digits, not {_show(value)}"
            )
        return word.lower()

    def choices(self, meanings: Mapping[Any, T], *names: str) -> list[T] | None:
        """A list, or a string of letters, with each item translated by `meanings`."""
        name, values = self._list(*names)
        for value in values or ():
            if not isinstance(value, str | int) or value not in meanings:
                raise self.unsupported(name, value)
        return None if values is None else [meanings[value] for value in values]

    def section(self, *names: str) -> "Config":
        """A nested object, which is empty if it is absent."""
        name = self.find(*names)[0]
        fields: Mapping[str, Any] = self._typed(name, (Mapping,), "an object", {})
        return Config(fields, f"{self.path}{name}.")

    def sections(self, name: str) -> list["Config"]:
        """A list of nested objects, which is empty if it is absent."""
        items = {str(index): item for index, item in enumerate(self._list(name)[1] or ())}
        return list(map(Config(items, f"{self.path}{name}.").section, items))

    def override(self, fields: Mapping[str, Any]) -> "Config":
        """This config as one layer sees it."""
        return dataclasses.replace(self, fields=ChainMap(dict(fields), self.fields))  # type: ignore[arg-type]

    def default(self, /, **fields: Any) -> "Config":
        """This config with a family's values for the fields that it omits."""
        return dataclasses.replace(self, fallback={**self.fallback, **fields})

    def names(self, pattern: str) -> list[str]:
        """The fields whose names contain a match, in an order that the file's does not affect."""
        return sorted(n for n in self.fields if isinstance(n, str) and re.search(pattern, n))

    def ignore(self, pattern: str) -> None:
        """Declare that the fields which match do not change what this family caches."""
        self.understood.update(self.names(pattern))

    def error(self, name: str, problem: str) -> ConfigError:
        return ConfigError(f"The config's `{self.path}{name[:100]}` {problem}.")

    def unsupported(self, name: str, value: object) -> ConfigError:
        return self.error(
            name,
            f"has {_show(value)}, which bears on the cache in a way that kvjax does not understand "
            "for this model. Describe the layers with ModelSpec and LayerSpec instead",
        )

    def _typed(self, name: str, types: tuple[type, ...], expected: str, default: T) -> T:
        value = self.find(name)[1]
        if value is None:
            return default
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            raise self.error(name, f"must be {expected}, not {_show(value)}")
        return value  # type: ignore[return-value]

    def _list(self, *names: str) -> tuple[str, list[Any] | None]:
        name = self.find(*names)[0]
        values: Any = self._typed(name, (list, tuple, str), "a list", None)
        if values is not None and len(values) > MAX_LAYERS:
            raise self.error(name, f"has {len(values):,} entries; the limit is {MAX_LAYERS:,}")
        return name, None if values is None else list(values)

    def _whole(self, name: str, value: Any, low: int) -> int:
        if isinstance(value, float) and math.isfinite(value) and value.is_integer():
            value = int(value)
        if type(value) is not int or not low <= value <= MAX_CONTEXT_LEN:
            raise self.error(
                name, f"must be an integer from {low} to {MAX_CONTEXT_LEN:,}, not {_show(value)}"
            )
        return value


def _show(value: object) -> str:
    if isinstance(value, int) and abs(value) > 10**40:
        return "a far larger number"
    return repr(value[:60]) if isinstance(value, str) else reprlib.repr(value)
