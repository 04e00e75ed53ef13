"""A digest of all that can be seen of a model and decides its KV: its weights and its settings."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedConfig

_SCALARS = (bool, int, float, str, type(None), torch.dtype)
# Attributes of a module that do not bear on its results, and private ones of PEFT that do.
_IRRELEVANT = {
    *vars(torch.nn.Module()),
    "name_or_path",
    "hf_device_map",
    "warnings_issued",
    "rope_deltas",
}
_PEFT_SWITCHES = {"_active_adapter", "_disable_adapters"}
_SAMPLE_LEN = 32
_CHECKSUM_WIDTH = 1021
"""A prime, so that the checksum's rows do not line up with those of a weight."""


class Snapshot:
    """The modules and tensors of a model, as they are when it is taken."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.modules = dict(model.named_modules())
        self.settings: list[Any] = []
        """Each module's class and plain attributes, such as an adapter's scale."""
        self.tensors: dict[str, Tensor] = {}
        for path, module in self.modules.items():
            if _follows_length(module):
                continue
            attributes = _attributes(module)
            self.settings.append((path, type(module).__qualname__, plain(attributes)))
            for name, tensor in {**module._parameters, **module._buffers, **attributes}.items():
                if isinstance(tensor, Tensor):
                    self.tensors.update(_plain_tensors(f"{path}.{name}", tensor))
        self.mode_dependent = [model, *filter(_drops_out, self.modules.values())]
        """Whose training mode matters. PEFT leaves the modules that it adds in that mode."""
        self._data = {name: _as_bytes(t) for name, t in self.tensors.items() if not t.is_meta}
        self._samples = collections.defaultdict(list)
        for name, data in self._data.items():
            size = self.tensors[name].itemsize
            middle = data.nbytes // size // 2 * size
            self._samples[data.device].append(data[middle : middle + _SAMPLE_LEN * size])

    def samples(self) -> list[bytes]:
        """A few values of each tensor, as they are now."""
        return [torch.cat(group).cpu().numpy().tobytes() for group in self._samples.values()]

    def stamp(self) -> list[Any]:
        """A cheap value that changes with all but a write to a part of a tensor through `.data`."""
        places = [(t.data_ptr(), t.dtype, version(t)) for t in self.tensors.values()]
        return [self.settings, places, self.samples()]

    def digest(self) -> str:
        """Reads all the weights. Equal models have equal digests, in any process."""
        digest = xxhash.xxh3_128(repr(self.settings).encode())
        checksums = _checksums(self._data)
        for name, tensor in self.tensors.items():
            digest.update(repr((name, tensor.dtype, tensor.shape, tensor.stride())).encode())
            digest.update(checksums.get(name, b""))
        return digest.hexdigest()


def version(tensor: Tensor) -> int:
    """How often a tensor was written in place, as far as torch counts."""
    return 0 if tensor.is_inference() else tensor._version


def plain(value: Any) -> Any:
    """A copy of what a value has of numbers and text. Any other object is reduced to a name."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(repr(plain(item)) for item in value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def config_fields(config: PreTrainedConfig) -> dict[str, Any]:
    """Like `to_dict`, but fast enough for every call."""
    return {
        name: config_fields(value) if isinstance(value, PreTrainedConfig) else plain(value)
        for name, value in vars(config).items()
    }


@functools.lru_cache(maxsize=1024)
def relevant(names: tuple[str, ...]) -> tuple[str, ...]:
    """Those of a module's own attributes that may bear on its results."""
    own = sorted(set(names) - _IRRELEVANT)
    return tuple(name for name in own if name[0] != "_" or name in _PEFT_SWITCHES)


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    fields, kind = vars(module).copy(), type(module)
    found = {
        name: fields[name]
        for name in relevant(tuple(fields))
        # A method that was replaced on this module alone is the business of hooks.py.
        if not (callable(fields[name]) and hasattr(kind, name))
    }
    found["forward"] = kind.forward
    if "config" in found and isinstance(config := found["config"], PreTrainedConfig):
        found["config"] = config._attn_implementation
    return found


def _drops_out(module: torch.nn.Module) -> bool:
    fields = vars(module)
    rates = map(fields.get, _rate_names(tuple(fields)))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


@functools.lru_cache(maxsize=1024)
def _rate_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if "drop" in name or name == "p")


def _follows_length(module: torch.nn.Module) -> bool:
    """Whether it is a rope that rewrites its own frequencies. The config stands for it."""
    kinds = str(vars(module).get("rope_type"))
    return "dynamic" in kinds or "longrope" in kinds


def _plain_tensors(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The tensor, or those inside it if it is a wrapper, as quantised weights can be."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield name, tensor
        return
    for inner in tensor.__tensor_flatten__()[0]:
        if isinstance(part := getattr(tensor, inner), Tensor):
            yield from _plain_tensors(f"{name}.{inner}", part)


def _as_bytes(tensor: Tensor) -> Tensor:
    """Flat, in the order in which they lie in memory."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _checksums(tensors: dict[str, Tensor]) -> dict[str, memoryview]:
    """They are computed where the bytes are, and the host waits once for each device."""
    queued: dict[torch.device, list[Tensor]] = collections.defaultdict(list)
    sizes: collections.Counter[torch.device] = collections.Counter()
    spans = {}
    for name, data in tensors.items():
        device, parts = data.device, _checksum(data)
        start = sizes[device]
        sizes[device] += sum([part.nbytes for part in parts])
        queued[device] += parts
        spans[name] = device, slice(start, sizes[device])
    fetched = {device: _to_host(torch.cat(parts)) for device, parts in queued.items()}
    return {name: fetched[device][span] for name, (device, span) in spans.items()}


def _checksum(data: Tensor) -> list[Tensor]:
    """As bytes, the sums of the columns and of the rows of its 64-bit words, and what is left over.

    Both sums are needed to notice values changing places.
    """
    size = data.nbytes
    end = size - size % (8 * _CHECKSUM_WIDTH)
    if not end:
        return [data]
    body, rest = data.split_with_sizes([end, size - end])
    if body.data_ptr() % 8 or body.storage_offset() % 8:
        body = body.clone()
    words = body.view(torch.int64).view(-1, _CHECKSUM_WIDTH)
    return [words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), rest]


def _to_host(data: Tensor) -> memoryview:
    """torch keeps pinned memory for reuse. Fresh pages can cost more than the checksums do."""
    host = torch.empty(data.shape, dtype=data.dtype, device="cpu", pin_memory=data.is_cuda)
    return host.copy_(data).numpy().data
