"""Tells, in a small part of the time that a decoded token takes, that a model has not changed."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig

from kvjax.torch_compat.hf.fingerprint import Snapshot, relevant

_REGISTRIES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_CHILDLESS = {bool, int, float, str, type(None), Parameter, Tensor}
_get_version = operator.attrgetter("_version")


class Watch:
    """Remembers each entry of the dicts, lists and sets that a snapshot and the hooks came from.

    They are laid out in flat lists, so that looking at them again runs in C.
    """

    def __init__(self, snapshot: Snapshot, config: PreTrainedConfig) -> None:
        self._snapshot = snapshot
        self._added: set[int] = set()
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._sets: list[set[Any]] = []
        self._add(
            [config, torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        )
        for module in snapshot.modules.values():
            fields = vars(module)
            self._add_entries(fields, relevant(tuple(fields)))
            self._add(map(fields.get, _REGISTRIES))
        for module in snapshot.mode_dependent:
            self._holders.append(vars(module))
            self._keys.append("training")
        self._values = list(map(operator.getitem, self._holders, self._keys))
        self._set_copies = [each.copy() for each in self._sets]
        self._tensors = list(snapshot.tensors.values())
        self._counted = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._kinds = list({type(module) for module in snapshot.modules.values()})
        self._seen = self._read()

    def is_unchanged(self) -> bool:
        values = map(operator.getitem, self._holders, self._keys)
        try:
            is_same = all(map(operator.is_, values, self._values))
        except LookupError:
            return False
        is_same = is_same and not any(self._empty)
        return is_same and self._sets == self._set_copies and self._read() == self._seen

    def _read(self) -> list[Any]:
        return [
            list(map(len, self._sized)),
            [kind.forward for kind in self._kinds],
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(_get_version, self._counted)),
            self._snapshot.samples(),
        ]

    def _add(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) in _CHILDLESS:
                continue
            if isinstance(value, (dict, list)) and not value:
                self._empty.append(value)
            elif isinstance(value, dict):
                self._add_entries(value, list(value))
            elif isinstance(value, list):
                self._add_entries(value, range(len(value)))
            elif isinstance(value, PreTrainedConfig):
                self._add([vars(value)])
            elif isinstance(value, set):
                self._sets.append(value)
            elif isinstance(value, tuple):
                self._add(value)

    def _add_entries(self, holder: Any, keys: Sequence[Any]) -> None:
        if id(holder) in self._added:  # Most modules refer to the config.
            return
        self._added.add(id(holder))
        self._sized.append(holder)
        self._holders += [holder] * len(keys)
        self._keys += keys
        self._add([holder[key] for key in keys])
