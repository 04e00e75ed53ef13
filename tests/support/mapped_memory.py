"""Runs the copies of an NVIDIA card's host tier on the CPU, over ordinary memory."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np

from kvjax.tiers import cuda_memory, mapped_pages, split_pages


def use_mapped_pages(monkeypatch):
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(mapped_pages, "map_memory", _map_memory)
        monkeypatch.setattr(split_pages, "allocate_host_pages", mapped_pages.MappedPages)
        monkeypatch.setattr(cuda_memory, "can_copy", lambda: True)
        monkeypatch.setattr(cuda_memory, "copy", _copy)


def _copy(device, targets, sources, sizes):
    for arguments in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*arguments)


def _map_memory(device, shape, dtype):
    array = jnp.zeros(shape, dtype, device=device).block_until_ready()
    memory = (ctypes.c_byte * array.nbytes).from_address(array.unsafe_buffer_pointer())
    return array, np.frombuffer(memory, dtype).reshape(shape)
