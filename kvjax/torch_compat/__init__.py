"""Lets a PyTorch engine use kvjax's planner, manager and tiers on the same memory."""

import importlib.util
from typing import TYPE_CHECKING, Any


def _require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"This part of kvjax needs {package}: pip install {package}", name=package
        )


_require("torch")

from kvjax.torch_compat.attention import attend  # noqa: E402
from kvjax.torch_compat.batch import TorchBatch  # noqa: E402
from kvjax.torch_compat.device_pages import TorchPages  # noqa: E402
from kvjax.torch_compat.dlpack import from_torch, to_torch  # noqa: E402
from kvjax.torch_compat.layouts import page_major_buffers, vllm_kv_caches  # noqa: E402
from kvjax.torch_compat.memory import carve_states  # noqa: E402
from kvjax.torch_compat.ownership import Lease, Loan  # noqa: E402
from kvjax.torch_compat.sglang import SGLangAllocator, SGLangPool  # noqa: E402
from kvjax.torch_compat.views import TorchKVCache  # noqa: E402

__all__ = [
    "Lease",
    "Loan",
    "SGLangAllocator",
    "SGLangPool",
    "TorchBatch",
    "TorchKVCache",
    "TorchPages",
    "TransformersBridge",
    "attend",
    "carve_states",
    "from_torch",
    "page_major_buffers",
    "to_torch",
    "vllm_kv_caches",
]

if TYPE_CHECKING:
    from kvjax.torch_compat.hf.bridge import TransformersBridge
else:

    def __getattr__(name: str) -> Any:
        # transformers takes seconds to import, and engines do not need it.
        if name != "TransformersBridge":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _require("transformers")
        return importlib.import_module("kvjax.torch_compat.hf.bridge").TransformersBridge
