"""Runs SGLang's or vLLM's own cache writes and attention over kvjax's views, beside `attend`.

Usage: `python -m tests.support.real_engines {sglang,vllm} FOLDER`, with the package's folder from
an unzipped wheel. It needs triton, msgspec and pydantic. No server or model is started, and the
imports that only those need are left empty. Without a GPU, Triton interprets the kernels.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
import types
from unittest import mock

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or vLLM takes Triton without a driver to be broken.
    torch.cuda.get_device_capability = lambda *_: (9, 0)  # It chooses a tile size by this.
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_PLUGINS": ""}

import kvjax
from kvjax.torch_compat import SGLangAllocator, SGLangPool, TorchKVCache, attend, vllm_kv_caches
from tests.support.torch_caches import DEVICE, ON_GPU, random

HEADS, KV_HEADS, DIM, WINDOW = 8, 2, 64, 24
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
FULL = kvjax.LayerSpec(kvjax.MHA(KV_HEADS, DIM, DIM))
LAYERS = (FULL, kvjax.LayerSpec(FULL.attention, retention=kvjax.Retention("window", WINDOW))) * 2
UNNEEDED = (
    *("sglang.srt.layers.quantization", "sglang.srt.hf_transformers", "sglang.srt.entrypoints"),
    *("sglang.srt.model_executor.runner", "vllm.v1.structured_output", "aiohttp", "blake3"),
    *("cloudpickle", "cpuinfo", "dill", "jsonschema", "meteorjson", "partial_json_parser"),
    *("pybase64", "referencing", "torchcodec", "torchvision", "transformers", "tvm_ffi", "uvloop"),
)


class EmptyClass(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return mock.MagicMock()


class EmptyModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = name[0].isupper() and not name.isupper()
        return EmptyClass(name, (), {}) if is_class else mock.MagicMock()


class EmptyImporter:
    def find_spec(self, name, *_):
        if any(f"{name}.".startswith(f"{each}.") for each in UNNEEDED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return EmptyModule(spec.name)

    def exec_module(self, module):
        pass


def expose(package, folder):
    """Let the package's modules be imported, without running its own `__init__`."""
    spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
    spec.submodule_search_locations.append(folder)
    sys.modules[package] = importlib.util.module_from_spec(spec)
    sys.modules[package].__file__ = f"{folder}/__init__.py"
    sys.meta_path.insert(0, EmptyImporter())


def import_vllm():
    from vllm import platforms

    platforms.current_platform = platforms.interface.UnspecifiedPlatform()  # No probing.
    with mock.patch("importlib.metadata.version", return_value="0.35"):  # Not installed.
        import vllm.triton_utils  # noqa: F401


def is_windowed(layer):
    return LAYERS[layer] is not FULL


class VLLM:
    """`TritonAttentionImpl`, which splits its cache as the FlashAttention back end does."""

    joined_kv = True

    def __init__(self, manager, views):
        import_vllm()
        from vllm.v1.attention.backends import triton_attn

        self.begin = lambda seqs, counts: views.begin(manager.prepare(seqs, counts))
        self.module = triton_attn
        self.caches = vllm_kv_caches(views, {str(i): i for i in range(len(LAYERS))})

    def run(self, layer, group, batch, q, k, v):
        window, cache = WINDOW if is_windowed(layer) else None, self.caches[str(layer)]
        impl = self.module.TritonAttentionImpl(
            HEADS, DIM, DIM**-0.5, KV_HEADS, None, window, "auto"
        )
        one = torch.ones((), device=DEVICE)
        owner = types.SimpleNamespace(_q_scale=one, _k_scale=one, _v_scale=one)
        impl.do_kv_cache_update(owner, k, v, cache, batch.slot_mapping[group])
        segments = 8, HEADS, 16
        metadata = self.module.TritonAttentionMetadata(
            num_actual_tokens=len(q),
            max_query_len=batch.max_query_len,
            query_start_loc=batch.query_start_loc,
            max_seq_len=batch.max_seq_len,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table[group],
            slot_mapping=batch.slot_mapping[group],
            seq_threshold_3D=segments[0],
            num_par_softmax_segments=segments[2],
            softmax_segm_output=torch.empty(*segments, DIM, device=DEVICE),
            softmax_segm_max=torch.empty(segments, device=DEVICE),
            softmax_segm_expsum=torch.empty(segments, device=DEVICE),
            causal=True,
        )
        return {"triton": impl.forward(owner, q, k, v, cache, metadata, torch.empty_like(q))}


class SGLang:
    """`TorchNativeAttnBackend` through the router, then its own store and its Triton kernels."""

    joined_kv = False

    def __init__(self, manager, views):
        # If it sees a GPU while it is imported, it asks for its packages of compiled kernels.
        with mock.patch("torch.cuda.is_available", return_value=False):
            from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

        self.allocator, self.backends = SGLangAllocator(manager, views), {}
        self.begin = lambda seqs, counts: self.allocator.alloc_for_extend(seqs, counts).batch
        for group, table in self.allocator.token_tables.items():
            runner = types.SimpleNamespace(
                device=DEVICE,
                runner_ids=None,
                req_to_token_pool=types.SimpleNamespace(req_to_token=table),
                token_to_kv_pool=SGLangPool(views, group=group),
            )
            self.backends[group] = TorchNativeAttnBackend(runner)

    def run(self, layer, group, batch, q, k, v):
        from sglang.srt.layers.radix_attention import AttentionType

        backend, counts = self.backends[group], batch.query_start_loc.diff()
        window = WINDOW - 1 if is_windowed(layer) else -1
        owner = types.SimpleNamespace(
            layer_id=layer,
            tp_q_head_num=HEADS,
            tp_k_head_num=KV_HEADS,
            qk_head_dim=DIM,
            v_head_dim=DIM,
            scaling=DIM**-0.5,
            is_cross_attention=False,
            attn_type=AttentionType.DECODER,
            sliding_window_size=window,
        )
        step = types.SimpleNamespace(
            out_cache_loc=batch.slot_mapping[group],
            req_pool_indices=batch.rows,
            seq_lens=batch.seq_lens,
            extend_prefix_lens=batch.seq_lens - counts,
            extend_seq_lens=counts,
            encoder_lens=None,
        )
        backend.init_forward_metadata(step)
        forward = backend.forward_decode if batch.max_query_len == 1 else backend.forward_extend
        native = forward(q.flatten(1), k, v, owner, step).view_as(q)
        keys, values = backend.kv_layers.read(layer).kv()
        keys[step.out_cache_loc] = values[step.out_cache_loc] = 0
        self.store(k, v, keys, values, step.out_cache_loc)
        table = backend.req_to_token_pool.req_to_token[batch.rows]
        return {
            "native": native,
            "triton": self.extend(q, k, v, keys, values, table, batch, window),
        }

    def store(self, k, v, keys, values, slots):
        from sglang.srt.mem_cache import memory_pool

        width = KV_HEADS * DIM
        memory_pool._set_kv_buffer_impl(k, v, keys, values, slots, width, DTYPE, torch, len(keys))

    def extend(self, q, k, v, keys, values, table, batch, window):
        from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

        starts, out = batch.query_start_loc, torch.empty_like(q)
        before = batch.seq_lens - starts.diff()
        indices = table[torch.arange(table.shape[1], device=DEVICE) < before[:, None]].long()
        bounds = torch.nn.functional.pad(before.cumsum(0), (1, 0)).int()
        extend_attention_fwd(
            *(q, k, v, out, keys, values, starts, bounds, indices),
            *(None, True, None, batch.max_query_len, 1.0, 1.0),
            sm_scale=DIM**-0.5,
            sliding_window_size=window,
        )
        return out


def compare(kind):
    """The largest error of each back end, over a chunked prefill, a prefix hit and decoding."""
    spec = kvjax.ModelSpec(layers=LAYERS, context_len=128)
    plan = kvjax.plan(spec, kv_dtype=DTYPE, max_total_tokens=512, max_running_requests=4)
    manager = kvjax.CacheManager(plan)
    views = TorchKVCache.create(plan, device=DEVICE, joined_kv=kind.joined_kv)
    engine, errors = kind(manager, views), {}
    seqs = [manager.admit(range(50)), manager.admit(range(100, 121))]
    for number, counts in enumerate([(35, 20), (15, 1, 7), (1, 1, 1), (1, 1, 1)]):
        if number == 1:
            seqs.append(manager.admit([*range(32), *range(200, 207)]))
            assert seqs[2].num_cached == 32
        elif number:
            manager.append(seqs, [1, 2, 3])
        batch = engine.begin(seqs, counts)
        for layer in range(len(LAYERS)):
            group = plan.groups[plan.routes[layer]["attention"].group].name
            q, k, v = (
                random(sum(counts), heads, DIM, seed=100 * number + 10 * layer + i, dtype=DTYPE)
                for i, heads in enumerate((HEADS, KV_HEADS, KV_HEADS))
            )
            outputs = engine.run(layer, group, batch, q, k, v)
            for name, rows in (("k", k), ("v", v)):
                assert torch.equal(views.read(layer, batch.slot_mapping[group], name), rows)
            ours = attend(q, views, layer, batch).float()
            for name, out in outputs.items():
                error = ((out.float() - ours).norm() / ours.norm()).nan_to_num(1).item()
                errors[name] = max(error, errors.get(name, 0))
        manager.commit(batch.step)
    return errors


if __name__ == "__main__":
    expose(*sys.argv[1:])
    print(json.dumps(compare({"sglang": SGLang, "vllm": VLLM}[sys.argv[1]])))
