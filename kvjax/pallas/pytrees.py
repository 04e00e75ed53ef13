"""Dataclasses that JAX can take apart under `jit`, and that `jax.export` can store and load.

An exported function holds the static fields of its arguments, such as a cache's plan. They are
written as JSON, and loading builds only records of classes that are already imported.
"""

import dataclasses
import json
import sys
from typing import Any, TypeVar

import jax
import numpy as np
from jax import export
from jax.sharding import AxisType, Mesh

from kvjax.errors import UnsupportedError

T = TypeVar("T")


def pytree(cls: type[T], **fields: Any) -> type[T]:
    """Register a dataclass. `fields` are those of `jax.tree_util.register_dataclass`."""
    return export.register_pytree_node_serialization(
        jax.tree_util.register_dataclass(cls, **fields),
        serialized_name=f"kvjax.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(_encode(static)).encode(),
        deserialize_auxdata=lambda text: _decode(json.loads(text)),
    )


def _encode(value: Any) -> Any:
    """A number, string or None as it is, and anything else as `[kind, *contents]`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.dtype):
        return ["dtype", value.name]
    if isinstance(value, Mesh):
        types = [axis_type.name for axis_type in value.axis_types]
        return ["mesh", value.device_ids.tolist(), value.axis_names, types]
    if isinstance(value, dict):
        return ["dict", *map(_encode, value.items())]
    if type(value) is tuple:
        return ["tuple", *map(_encode, value)]
    kind = type(value)
    if (names := _field_names(kind)) is None:
        raise UnsupportedError(f"An export can store dataclasses, but not a {kind.__name__}.")
    fields = {name: getattr(value, name) for name in names}
    return ["record", kind.__module__, kind.__name__, _encode(fields)]


def _decode(value: Any) -> Any:
    match value:
        case ["dtype", name]:
            return np.dtype(name)
        case ["mesh", ids, names, types]:
            devices = {device.id: device for device in jax.devices()}
            if not set(np.ravel(ids)) <= set(devices):
                raise UnsupportedError(f"The export's cache lies on devices {ids}, not all here.")
            grid = np.vectorize(devices.get, otypes=[object])(ids)
            return Mesh(grid, tuple(names), axis_types=tuple(AxisType[name] for name in types))
        case ["dict", *items]:
            return dict(map(_decode, items))
        case ["tuple", *items]:
            return tuple(map(_decode, items))
        case ["record", module, name, fields]:
            kind: Any = getattr(sys.modules.get(module), name, None)
            if _field_names(kind) is None:
                raise UnsupportedError(f"The export needs the class {module}.{name}: import it.")
            return kind(**_decode(fields))
    return value


def _field_names(kind: Any) -> tuple[str, ...] | None:
    """Of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind) if field.init)
    return getattr(kind, "_fields", None)
