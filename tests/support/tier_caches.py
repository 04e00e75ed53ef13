"""Real caches of every kind, filled with random bits, for moving pages between tiers."""

import jax
import numpy as np

import kvjax
from kvjax import MHA, MLA, LayerSpec, ModelSpec, Retention
from kvjax.manager.manager import books_of
from tests.support.specs import CROSS, FULL, HEADS, RECURRENT

WINDOW = LayerSpec(HEADS, Retention("window", 6))
LATENT = LayerSpec(MLA(32, 16))
INDEXED = LayerSpec(MLA(128, 16, index_head_dim=128, index_topk=8))
DTYPES = ("float32", "float16", "bf16", "fp8_e4m3", "fp8_e5m2", "fp4")

CASES = {
    **{f"mha-{dtype}": ((FULL, FULL), {"kv_dtype": dtype}) for dtype in DTYPES},
    **{f"mla-{dtype}": ((LATENT,) * 2, {"kv_dtype": dtype}) for dtype in ("bf16", "fp8", "fp4")},
    **{f"nsa-{dtype}": ((INDEXED,), {"kv_dtype": dtype}) for dtype in ("bf16", "fp8")},
    "narrow values": ((LayerSpec(MHA(2, 16, 8)),), {}),
    "double sparsity": ((LayerSpec(MHA(2, 16, 16, heavy_channel_num=4)),), {}),
    "window": ((FULL, FULL, WINDOW, WINDOW), {}),
    "chunked": ((FULL, FULL, LayerSpec(HEADS, Retention("chunked", 16))), {}),
    "recurrent": ((FULL, FULL, RECURRENT, RECURRENT), {}),
    "recurrent apart": ((RECURRENT, FULL, RECURRENT), {"fixed_state_pool": True}),
    "recurrent in fp8": ((FULL, RECURRENT, RECURRENT), {"kv_dtype": "fp8_e4m3"}),
    "recurrent in latents": ((LATENT, RECURRENT), {"kv_dtype": "float16"}),
    "recurrent draft": ((FULL, RECURRENT), {"draft": ModelSpec((FULL, RECURRENT), 64)}),
    "cross attention": ((CROSS, CROSS), {}),
    "draft": ((FULL, FULL), {"draft": ModelSpec((FULL,), 64), "num_draft_tokens": 2}),
}
ENCODER_LEN = 7
PROMPT = list(range(100, 127))


def small_plan(layers, **options):
    spec = ModelSpec(layers, 64, name="test", max_encoder_len=8 * (CROSS in layers))
    defaults = {"page_size": 4, "max_total_tokens": 60, "max_running_requests": 2}
    return kvjax.plan(spec, **defaults | options)


def case_plan(name):
    layers, options = CASES[name]
    return small_plan(layers, **options)


def random_cache(plan, seed=0, **options):
    """Every bit pattern turns up, NaNs with payloads included. Replicated shards are equal."""
    cache, rng = kvjax.KVCache.create(plan, **options), np.random.default_rng(seed)
    for index, pool in enumerate(cache.pools):
        buffers = [
            jax.device_put(
                np.frombuffer(rng.bytes(b.nbytes), b.dtype).reshape(b.shape), b.sharding
            ).copy()
            for b in pool.buffers
        ]
        cache = cache.with_buffers(index, buffers)
    return cache


def admit(manager, tokens=PROMPT):
    encoder = kvjax.EncoderInput(ENCODER_LEN, "audio") if manager.plan.max_encoder_len else None
    return manager.admit(tokens, encoder=encoder)


def pretend_to_run(manager, seq, length):
    """Commit `length` tokens without a model: their KV is whatever their pages hold."""
    while seq.num_computed < length:
        count = manager.chunk_len(seq, length - seq.num_computed)
        manager.commit(manager.prepare([seq], count))
    manager.step_log.restart()  # Or the tiers would notice that no step has run.


def crowd_out(manager):
    """Evict all that the device of a `small_plan` holds."""
    manager.release(manager.prepare([admit(manager, [1] * 60)], 60).seqs[0])


def needed_bytes(manager, cache, seq, replica=0, zero_tails=False):
    """All that the sequence needs in order to go on, read with NumPy alone."""
    plan, books, length = manager.plan, books_of(manager), seq.num_computed
    found = []
    for t, group in enumerate(plan.groups):
        rule = books.tree.rule_of[t]
        held = books.rows.state_of(seq).holdings.by_rule[rule.index]
        pages = rule.of_group(held.pages, t)
        if group.retention.is_paged:
            pages = pages[group.retention.first_needed(length) // plan.page_size - held.first :]
        assert len(pages)
        if stripes := plan.arenas[group.arena].stripes:
            found += striped_bytes(cache, stripes, rule.arena.locate(pages)[0], replica)
            continue
        for pool in (cache.pools[p] for p in plan.arenas[group.arena].pools):
            for buffer, about in zip(pool.buffers, pool.layout.buffers, strict=True):
                shape = (plan.dp, pool.layout.num_layers, pool.layout.num_pages, -1)
                contents = np.array(buffer.copy()).reshape(shape)[replica][:, pages]
                if zero_tails and not group.retention.is_state:
                    used = ENCODER_LEN if group.retention.is_encoder else length
                    zero_tail(contents[:, -1], about.name, used % plan.page_size, plan.page_size)
                found.append(contents.tobytes())
    return b"".join(found)


def striped_bytes(cache, stripes, pages, replica):
    """One state in these pages of KV: each tensor's bytes, as a pool of state has them."""
    plan, kv = cache.plan, cache.plan.pools[stripes.pool]
    spaces = []  # By buffer and tensor-parallel device, the state's bytes in order.
    for buffer in cache.pools[stripes.pool].buffers[: stripes.num_buffers]:
        rows = np.array(buffer.copy()).reshape(plan.dp, kv.num_layers, -1, *buffer.shape[1:])
        shards = np.split(rows[replica][:, pages].swapaxes(0, 1), plan.tp, axis=3)
        spaces.append([shard.tobytes() for shard in shards])
    for pool, name, first, stride in stripes.places:
        tensor = plan.pools[pool].buffer(name)
        size = tensor.page_bytes // len(spaces)
        for start in range(first, first + plan.pools[pool].num_layers * stride, stride):
            for shard in range(plan.tp):
                yield b"".join(space[shard][start : start + size] for space in spaces)


def zero_tail(page, name, used, size):
    """`page` is `[layers, elements]`. An NSA index page has all keys, then all scales."""
    for part in np.split(page, [128 * size], axis=1) if name == "index" else [page]:
        part[:, (used or size) * part.shape[1] // size :] = 0
