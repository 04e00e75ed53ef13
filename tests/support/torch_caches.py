"""What the tests of the torch bridge share. They run on a GPU where both frameworks have one."""

import jax
import numpy as np
import pytest
import torch

import kvjax
from kvjax.torch_compat.dlpack import numpy_dtype

ON_GPU = jax.default_backend() == "gpu" and torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU for both JAX and torch")
needs_cpu = pytest.mark.skipif(ON_GPU, reason="concerns XLA on CPU")

DENSE = kvjax.ModelSpec.dense(num_layers=2, num_kv_heads=2, head_dim=16, context_len=64)


def small_plan(spec=DENSE, **options):
    defaults = {"kv_dtype": "float32", "page_size": 4, "max_total_tokens": 64}
    defaults["fixed_state_pool"] = True
    return kvjax.plan(spec, **{**defaults, "max_running_requests": 4, **options})


def random(*shape, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def on_host(tensor):
    """A NumPy copy, made without the bridge."""
    data = tensor.flatten().contiguous().view(torch.uint8).cpu().numpy().copy()
    return data.view(numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def same_bytes(tensor, array):
    return on_host(tensor).tobytes() == np.asarray(jax.numpy.copy(array)).tobytes()
