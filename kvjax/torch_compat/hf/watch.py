"""Tells, in a small part of the time that a decoded token takes, that a model has not changed."""

import operator
from collections.abc import Iterable
from typing import Any

from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig

from kvjax.torch_compat.hf.fingerprint import Snapshot

_REGISTRIES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_data_ptr, _version = operator.methodcaller("data_ptr"), operator.attrgetter("_version")


class Watch:
    """Holds shallow copies of every dict, list and set that a snapshot or the hooks were read from.

    Comparing those runs in C, and objects that are still the same are not looked into.
    """

    def __init__(self, snapshot: Snapshot, config: PreTrainedConfig) -> None:
        self._snapshot, self._modules = snapshot, list(snapshot.modules.values())
        found: list[Any] = [torch_module._global_forward_hooks]
        found.append(torch_module._global_forward_pre_hooks)
        _collect([config], found)
        for module in self._modules:
            found += [vars(module), *map(vars(module).get, _REGISTRIES)]
        _collect(snapshot.attributes, found)
        self._empty = [each for each in found if not each]
        self._filled = [each for each in found if each]
        self._copies = [each.copy() for each in self._filled]
        self._tensors = list(snapshot.tensors.values())
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._kinds = list({type(module) for module in self._modules})
        self._seen = self._read()

    def is_unchanged(self) -> bool:
        try:
            if any(self._empty) or self._filled != self._copies:
                return False
        except (RuntimeError, ValueError):  # An array was replaced, and has no truth value.
            return False
        return self._read() == self._seen

    def _read(self) -> list[Any]:
        return [
            list(map(type, self._modules)),
            [kind.forward for kind in self._kinds],
            list(map(_data_ptr, self._tensors)),
            list(map(_version, self._counted)),
            self._snapshot.samples(),
        ]


def _collect(values: Iterable[Any], found: list[Any]) -> None:
    for value in values:
        if isinstance(value, PreTrainedConfig):
            _collect([vars(value)], found)
        elif isinstance(value, dict | list | set | tuple):
            if not isinstance(value, tuple):
                found.append(value)
            _collect(value.values() if isinstance(value, dict) else value, found)
