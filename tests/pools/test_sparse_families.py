"""A sparse or compressed layer of each family on kvjax, against transformers' own."""

import functools

import jax
import numpy as np
import pytest

import kvjax
from kvjax.testing import poison
from kvjax.tiers import Handover
from tests.support.sparse_layers import COMMON, FAMILIES, rotate_first, rotate_last

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

FIRST = np.random.default_rng(0).integers(1, 64, 61).tolist()
SECOND = FIRST[:36] + FIRST[:25]
QUICK = ("v3.2", "v4-sparse", "minimax_m3")
EAGER = {"load_threshold": 1, "prefetch_threshold": 1, "prefetch_policy": "wait_complete"}


class Family:
    def __init__(self, name):
        model_type, layer, fields = FAMILIES[name]
        config = transformers.AutoConfig.for_model(model_type, **COMMON, **fields)
        torch.manual_seed(0)
        self.model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
        self.module, self.spec = self.model.layers[-1].self_attn, kvjax.ModelSpec.from_hf(config)
        for parameter in self.module.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        w = {name: value.numpy() for name, value in self.module.state_dict().items()}
        rope = getattr(self.model, "rotary_emb", None)
        if model_type == "deepseek_v4":
            rotate = functools.partial(rotate_last, rope.compress_inv_freq.numpy())
        else:
            rotate = rope and functools.partial(rotate_first, rope.inv_freq.numpy())

        @functools.partial(jax.jit, donate_argnums=0)
        def forward(cache, inputs, x):
            cache, batch = cache.begin(inputs)
            with jax.default_matmul_precision("highest"):  # A GPU would project in tf32.
                return layer(config, w, rotate, x, cache, config.num_hidden_layers - 1, batch)

        self.forward, self.reference = forward, functools.cache(self._reference)

    def _reference(self, ids):
        """The layer's input and output for each token."""
        seen = []

        def keep(module, args, kwargs, out):
            seen.extend([args[0] if args else kwargs["hidden_states"], out[0]])

        with torch.no_grad(), self.module.register_forward_hook(keep, with_kwargs=True):
            self.model(torch.tensor([ids]), use_cache=False)
        return [each[0].numpy() for each in seen]


class Server:
    def __init__(self, family, mesh=None, **options):
        sizes = {"max_total_tokens": 512, "max_running_requests": 4, "max_step_tokens": 64}
        exact = {"kv_dtype": "float32", "nsa_fp8_index": False}
        self.plan = kvjax.plan(
            family.spec, page_size=8, context_len=64, num_draft_tokens=3, **sizes | exact | options
        )
        self.family, self.cache = family, kvjax.KVCache.create(self.plan, mesh=mesh)
        self.manager = kvjax.CacheManager(self.plan, weight_version="v")

    def error(self, seqs, counts, drafts=None, accepted=None):
        """Run a step, and give its largest error."""
        rows = []
        for seq, count, more in zip(seqs, counts, drafts or [[]] * len(seqs), strict=True):
            ids = (*seq.token_ids[: seq.num_computed + count].tolist(), *more)
            rows.append([each[seq.num_computed :] for each in self.family.reference(ids)])
        x, expected = map(np.concatenate, zip(*rows, strict=True))
        self.cache = poison(self.cache, self.manager)
        step = self.manager.prepare(seqs, counts, drafts=drafts)
        x = np.pad(x, [(0, step.bucket.num_tokens - len(x)), (0, 0)], constant_values=np.nan)
        out, self.cache = self.family.forward(self.cache, step.inputs, x)
        self.manager.commit(step, accepted)
        return np.abs(np.asarray(out)[: len(expected)] - expected).max() / expected.std()

    def run(self, *arguments):
        assert self.error(*arguments) < 2e-4

    def prefill(self, ids, *counts):
        seq = self.manager.admit(ids)
        for count in counts:
            self.run([seq], [count])
        return seq


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES
    ],
)
def family(request):
    return Family(request.param)


def test_cold_in_odd_chunks_and_in_decode(family):
    Server(family).prefill(FIRST, 61)
    server = Server(family)
    seqs = [server.manager.admit(FIRST), server.manager.admit(SECOND, salt="other")]
    for counts in ([3, 9], [13, 2], [1, 14], [11, 5], [9, 7], *[[1, 1]] * 9):
        server.run(seqs, counts)


def test_after_a_hit_and_in_a_fork(family):
    server = Server(family)
    server.manager.release(server.prefill(FIRST[:33], 16, 16))
    seq = server.prefill(SECOND[:43], 11)
    assert seq.num_cached == 32
    seqs = [seq, *server.manager.fork(seq)]
    for tokens in zip(FIRST[:6], FIRST[6:], strict=False):
        server.manager.append(seqs, tokens)
        server.run(seqs, [1, 1])


def test_rejected_drafts_leave_no_trace(family):
    server = Server(family)
    seq = server.prefill(FIRST[:29], 16, 13)
    for number, accepted in enumerate([0, 1, 0, 3, 2, 0]):
        server.manager.append([seq], [FIRST[number]])
        server.run([seq], [1], [SECOND[number : number + 3]], [accepted])


def test_from_storage_and_from_another_process(family, tmp_path):
    for is_reader in (False, True):
        server = Server(family)
        with kvjax.Tiers(server.manager, server.cache, storage=tmp_path, **EAGER) as tiers:
            seq = server.manager.admit(SECOND[:37] if is_reader else FIRST[:33])
            server.cache = tiers.sync(server.cache, wait=True)
            assert seq.num_cached == (32 if is_reader else 0)
            for count in [5] if is_reader else [16, 16]:
                server.run([seq], [count])
            data = Handover(server.manager, server.cache).export(server.cache, seq)
            server.manager.release(seq)
            server.cache = tiers.flush(server.cache)
    receiver = Server(family)
    seq = receiver.manager.admit(SECOND)
    receiver.cache = Handover(receiver.manager, receiver.cache).receive(receiver.cache, seq, data)
    assert seq.num_computed == 37
    receiver.run([seq], [16])


def test_each_corrupted_buffer_shows(family):
    plan = Server(family).plan
    for index, layout in enumerate(plan.pools):
        for which in range(len(layout.buffers)) if not layout.format.is_state else ():
            server = Server(family)
            seq = server.prefill(FIRST, 16, 16, 11)
            buffers = list(server.cache.pools[index].buffers)
            buffers[which] = -buffers[which]
            server.cache = server.cache.with_buffers(index, buffers)
            assert server.error([seq], [16]) > 0.01, (layout.name, which)


@pytest.mark.parametrize("name", ["v4-sparse", "minimax_m3"])
def test_over_four_devices(name):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    mesh = jax.make_mesh((4,), ("tp",), axis_types=(jax.sharding.AxisType.Auto,))
    Server(Family(name), mesh, tp=4).prefill(FIRST, 15, 14, 15)


def test_a_tpu_layout_gives_the_same():
    Server(Family("v4-sparse"), platform="tpu-v6e").prefill(FIRST, 15, 14, 15)
