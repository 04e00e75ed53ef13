"""KV is served only to the model that computed it, and what kvjax 0.1.0 stored still opens.

`format_v1_config/` was written by kvjax 0.1.0 from a spec of `from_hf`. Never regenerate it.
"""

import dataclasses
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import kvjax
from kvjax import MHA, MLA, LayerSpec, ModelSpec, RecurrentState, StateTensor
from kvjax.tiers import DirectoryStorage, Handover, Tiers

FIXTURE = Path(__file__).parent / "format_v1_config"
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "hidden_size": 8,
    "max_position_embeddings": 64,
    "rope_theta": 1e4,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
FULL = LayerSpec(MHA(1, 8, 8))
KEYS = np.arange(32 * 8, dtype=np.float32).reshape(32, 1, 8)


def llama(**changes):
    return ModelSpec.from_hf(CONFIG | changes)


class Server:
    """One process. A first layer with heads stores `KEYS` at each position."""

    def __init__(self, spec, weight_version="v1", kv_dtype="float32", **options):
        sizes = {"page_size": 4, "max_total_tokens": 64, "max_running_requests": 4}
        self.plan = kvjax.plan(spec, kv_dtype=kv_dtype, **sizes)
        self.cache = kvjax.KVCache.create(self.plan)
        self.manager = kvjax.CacheManager(self.plan, weight_version=weight_version, **options)

    def run(self, seq, count=None):
        step = self.manager.prepare([seq], count or seq.num_tokens - seq.num_computed)
        self.cache, self.batch = self.cache.begin(step.inputs)
        if isinstance(self.plan.spec.layers[0].attention, MHA):
            rows = KEYS[np.asarray(self.batch.positions)]
            self.cache = self.cache.write(0, self.batch, rows, -rows)
        self.manager.commit(step)
        return seq

    def tiers(self, storage):
        options = {"prefetch_threshold": 1, "load_threshold": 1, "prefetch_policy": "wait_complete"}
        return Tiers(self.manager, self.cache, storage=storage, **options)

    def serve(self, storage, length=13, migrate=False):
        """The tokens that storage gave to a prompt, which is then computed and stored."""
        with self.tiers(storage) as tiers:
            if migrate:
                tiers.migrate(self.cache)
            seq = self.manager.admit(range(length))
            self.cache = tiers.sync(self.cache, wait=True)
            self.run(seq)
            self.cache = tiers.flush(self.cache)
        return seq.num_cached

    def export(self, seq):
        return Handover(self.manager, self.cache).export(self.cache, seq)

    def receive(self, data, length=14, **options):
        seq = self.manager.admit(range(length))
        self.cache = Handover(self.manager, self.cache).receive(self.cache, seq, data, **options)
        return seq

    def assert_holds(self, length):
        """The last query weighs all of the sequence's values equally, so none can be wrong."""
        queries = np.zeros((len(self.batch.positions), 1, 8), np.float32)
        last = int(np.argmax(self.batch.positions))
        mean = kvjax.attend(queries, self.cache, 0, self.batch)[last]
        np.testing.assert_allclose(mean, -KEYS[:length].mean(0), rtol=1e-5)


def write(folder):
    """How the fixture was made."""
    Server(llama()).serve(folder)
    server = Server(llama(), weight_version=None)
    data = server.export(server.run(server.manager.admit(range(13))))
    (folder / "sequence.kvjx").write_bytes(data)


@pytest.fixture
def old_store(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "store")


def pages(folder):
    return {file.name: file.read_bytes() for file in folder.rglob("*.kv")}


def by_hand(*layers, **fields):
    return ModelSpec(layers, 64, **fields)


def with_state(dtype):
    return by_hand(FULL, LayerSpec(state=RecurrentState((), StateTensor((4,), dtype))))


def other_pairs():
    yield llama(), llama(rope_scaling=YARN)
    yield llama(), llama(rope_theta=1e6)
    yield llama(), llama(rms_norm_eps=1e-3)
    yield llama(), llama(quantization_config={"bits": 4})
    outer = {"model_type": "llava", "text_config": CONFIG}
    yield ModelSpec.from_hf(outer), ModelSpec.from_hf(outer | {"vision_feature_layer": -1})
    yield by_hand(FULL), by_hand(FULL, config_digest="other rope")
    yield by_hand(FULL), by_hand(dataclasses.replace(FULL, softmax_scale=0.5))
    yield by_hand(FULL), by_hand(dataclasses.replace(FULL, bidirectional_images=True))
    yield tuple(by_hand(FULL, FULL, LayerSpec(shares_kv_with=n), FULL) for n in (0, 1))
    yield tuple(by_hand(LayerSpec(MLA(128, 16, 128, topk))) for topk in (4, 8))
    yield with_state("bf16"), with_state("float16")


@pytest.mark.parametrize(("first", "second"), list(other_pairs()))
def test_the_same_weights_computed_otherwise_share_nothing(first, second, tmp_path):
    hits = [Server(spec).serve(tmp_path, 12) for spec in (first, second)]
    assert hits == [0, 0]
    assert Server(first).serve(tmp_path) == 12
    sender = Server(first)
    data = sender.export(sender.run(sender.manager.admit(range(13))))
    assert Server(first).receive(data).num_computed == 13
    with pytest.raises(kvjax.StorageError, match="another model, config"):
        Server(second).receive(data)


def test_a_masked_key_is_as_the_stored_format_says(tmp_path):
    def digest(fields):
        return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())

    config = digest(CONFIG | {"rope_theta": 10000}).hexdigest()
    mask = int(digest({"target.config": config}).hexdigest(), 16)
    Server(llama()).serve(tmp_path)
    assert set(pages(tmp_path)) == {f"{int(n[:64], 16) ^ mask:064x}.kv" for n in pages(FIXTURE)}


def test_how_a_config_is_saved_does_not_matter(tmp_path):
    saved = dict(reversed(CONFIG.items())) | {"rope_theta": 10000, "transformers_version": "9"}
    (tmp_path / "config.json").write_text(json.dumps(saved | {"use_cache": False}, indent=4))
    assert ModelSpec.from_hf(tmp_path).config_digest == llama().config_digest


def test_a_config_that_contains_itself_is_refused():
    loop = {}
    loop["again"] = loop
    with pytest.raises(kvjax.ConfigError, match="nested"):
        llama(notes=loop)


def test_old_pages_hit_from_the_migration_on_and_stay_as_they_were(old_store):
    before = pages(old_store)
    assert Server(llama()).serve(old_store, 5) == 0
    server = Server(llama())
    assert server.serve(old_store, 21, migrate=True) == 12
    server.assert_holds(21)
    server = Server(llama())
    assert server.serve(old_store, 22) == 20
    server.assert_holds(22)
    assert pages(old_store).items() > before.items()
    assert Server(llama(rope_scaling=YARN)).serve(old_store) == 0


def test_pages_stored_before_the_migration_stay_too(old_store):
    Server(llama()).serve(old_store, 21)
    assert Server(llama()).serve(old_store, 21, migrate=True) == 20


def test_a_store_is_migrated_for_one_config_only(old_store):
    for _ in range(2):
        assert Server(llama()).serve(old_store, migrate=True) == 12
    with pytest.raises(kvjax.StorageError, match="another config"):
        Server(llama(rope_scaling=YARN)).serve(old_store, migrate=True)
    assert Server(llama()).serve(old_store) == 12


def test_a_migration_covers_only_the_weights_that_it_was_made_for(tmp_path):
    unmasked = dataclasses.replace(llama(), config_digest="")
    for version in ("v1", "v2"):
        Server(unmasked, version).serve(tmp_path)
    server = Server(llama())
    with server.tiers(tmp_path) as tiers:
        tiers.migrate(server.cache)
        for version, hit in (("v2", 0), ("v1", 12)):
            server.manager.invalidate(version)
            seq = server.manager.admit(range(13))
            server.cache = tiers.sync(server.cache, wait=True)
            assert seq.num_cached == hit
            server.manager.release(seq)


@pytest.mark.parametrize("written", [None, 70, 96])
def test_an_interrupted_migration_can_be_run_again(old_store, written):
    class Interrupted(DirectoryStorage):
        def set(self, key, value):
            if written:
                DirectoryStorage(old_store).set(key, bytes(value)[:written])
            raise KeyboardInterrupt

    before = pages(old_store)
    with pytest.raises(KeyboardInterrupt):
        Server(llama()).serve(Interrupted(old_store), migrate=True)
    assert pages(old_store).items() >= before.items()
    server = Server(llama())
    assert server.serve(old_store, migrate=True) == 12
    server.assert_holds(13)


def test_a_damaged_old_page_is_computed_and_stored_again(old_store):
    for file in old_store.rglob("*.kv"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert Server(llama()).serve(old_store, migrate=True) == 0
    Server(llama()).serve(old_store)
    server = Server(llama())
    assert server.serve(old_store) == 12
    server.assert_holds(13)


def test_there_is_nothing_to_migrate_without_storage():
    server = Server(llama())
    with server.tiers(None) as tiers, pytest.raises(kvjax.InvalidArgumentError, match="storage"):
        tiers.migrate(server.cache)


def test_old_pages_of_a_hand_made_spec_need_no_step(old_store):
    reads_the_first = LayerSpec(shares_kv_with=0)
    for layers in ((FULL,), (FULL, reads_the_first)):
        server = Server(by_hand(*layers))
        assert server.serve(old_store) == 12
        server.assert_holds(13)


def test_an_old_export_is_taken_only_on_the_users_word():
    data = (FIXTURE / "sequence.kvjx").read_bytes()
    with pytest.raises(kvjax.StorageError, match="migrate=True"):
        Server(llama()).receive(data)
    server = Server(llama())
    server.run(server.receive(data, migrate=True))
    server.assert_holds(14)


@pytest.mark.parametrize("version", [None, "", b""])
def test_a_handover_needs_named_weights(version):
    server = Server(llama(), version)
    with pytest.raises(kvjax.InvalidArgumentError, match="weight_version"):
        Handover(server.manager, server.cache)


@pytest.mark.parametrize("version", [None, "v1"])
def test_new_weights_without_a_new_name_move_no_kv(version, tmp_path):
    server = Server(llama())
    manager, handover = server.manager, Handover(server.manager, server.cache)
    data = server.export(server.run(manager.admit(range(13))))
    manager.invalidate(version)
    with pytest.raises(kvjax.InvalidArgumentError, match="weight_version"):
        handover.receive(server.cache, manager.admit(range(14)), data)
    seq = server.run(manager.admit(range(13)))
    with pytest.raises(kvjax.InvalidArgumentError, match="weight_version"):
        handover.export(server.cache, seq)
    with pytest.raises(kvjax.InvalidArgumentError, match="weight_version"):
        server.tiers(tmp_path)
    manager.invalidate("v2")
    seq = server.run(manager.admit(range(13)))
    assert Server(llama(), "v2").receive(handover.export(server.cache, seq)).num_computed == 13


@pytest.mark.parametrize("reuse", [True, False])
def test_kv_of_older_weights_is_not_exported(reuse):
    server = Server(llama(), reuse=reuse)
    manager = server.manager
    started, waiting = server.run(manager.admit(range(13)), 6), manager.admit(range(20, 30))
    manager.invalidate("v2")
    (fork,) = manager.fork(server.run(started))
    for seq in (started, fork):
        with pytest.raises(kvjax.SequenceError, match="before invalidate"):
            server.export(seq)
    assert server.export(server.run(waiting))
    manager.retract(started)
    manager.resume(started)
    assert Server(llama(), "v2").receive(server.export(server.run(started))).num_computed == 13


@pytest.mark.parametrize("fields", [{"causal": False}, {"fixed_rope_len": 16}])
def test_kv_that_depends_on_what_follows_goes_only_to_the_same_prompt(fields):
    spec = by_hand(FULL, **fields)
    sender = Server(spec)
    data = sender.export(sender.run(sender.manager.admit(range(13))))
    assert Server(spec).receive(data).num_computed == 13
    with pytest.raises(kvjax.SequenceError, match="depends on those that follow"):
        Server(spec).receive(data, length=20)


def test_the_start_of_a_long_prompt_is_not_exported_as_a_short_one():
    server = Server(by_hand(FULL, fixed_rope_len=16))
    seq = server.run(server.manager.admit(range(17)), 16)
    with pytest.raises(kvjax.SequenceError, match="rope is fixed"):
        server.export(seq)
    data = server.export(server.run(seq))
    assert Server(server.plan.spec).receive(data, length=18).num_computed == 17
