"""Bring your own scheduler: an allocator, a radix cache and a pool, without the manager."""

import functools

import jax
import numpy as np

import kvjax
from kvjax.pallas import RaggedBatch

SIZE, PAGE_SIZE, MAX_PAGES = 48, 4, 8
allocator = kvjax.PagedTokenToKVPoolAllocator(SIZE, PAGE_SIZE)
radix = kvjax.RadixCache(allocator)
pool = kvjax.MHATokenToKVPool.create(
    SIZE, page_size=PAGE_SIZE, dtype="float32", layer_num=1, head_num=2, head_dim=8
)
# A model of one attention layer: each token has a query, a key and a value.
QKV = np.random.default_rng(0).normal(size=(3, 16, 2, 8)).astype(np.float32)


@functools.partial(jax.jit, donate_argnames="pool")
def forward(
    pool: kvjax.MHATokenToKVPool, qkv: jax.Array, slots: jax.Array, batch: RaggedBatch
) -> tuple[jax.Array, kvjax.MHATokenToKVPool]:
    pool = pool.set_kv_buffer(0, slots, qkv[1], qkv[2])
    last = pool.attend(qkv[0], 0, batch)[batch.query_start_loc[1:] - 1]
    return last.reshape(len(last), -1).argmax(axis=-1), pool


def step(tokens: list[list[int]], slots: list[list[int]]) -> None:
    """Compute each sequence's tokens that have no slot yet, and choose its next one."""
    global pool
    starts, ends = np.array([len(s) for s in slots]), np.array([len(t) for t in tokens])
    new_pages = (-starts // PAGE_SIZE - -ends // PAGE_SIZE).sum()
    radix.evict(max(0, new_pages * PAGE_SIZE - allocator.available_size()))
    new_slots = allocator.alloc_extend(starts, ends, [s[-1] if s else -1 for s in slots])
    if new_slots is None:
        raise MemoryError("The pool is full. A real scheduler would retract a request here.")

    bounds = np.cumsum([0, *(ends - starts)], dtype=np.int32)
    table = np.zeros((len(tokens), MAX_PAGES), np.int32)
    for i, own in enumerate(slots):
        own += new_slots[bounds[i] : bounds[i + 1]].tolist()
        pages = np.array(own[::PAGE_SIZE]) // PAGE_SIZE
        table[i, : len(pages)] = pages
    batch = RaggedBatch(table, np.arange(len(tokens)), ends, bounds, int((ends - starts).max()))
    ids = np.concatenate([own[start:] for own, start in zip(tokens, starts, strict=True)])
    chosen, pool = forward(pool, QKV[:, ids], new_slots, batch)
    for own, token in zip(tokens, chosen.tolist(), strict=True):
        own.append(token)


def serve(prompts: list[list[int]], num_tokens: int) -> list[list[int]]:
    # The last token is always computed, since its output chooses the next.
    matches = [radix.match_prefix(prompt[:-1]) for prompt in prompts]
    for match in matches:
        radix.inc_lock_ref(match.last_device_node)
    tokens, slots = [list(p) for p in prompts], [m.device_indices.tolist() for m in matches]
    print(f"Reused {[len(own) for own in slots]} tokens")

    for _ in range(num_tokens):
        step(tokens, slots)

    for match, ids, own in zip(matches, tokens, slots, strict=True):
        # The cache takes the whole pages that are new to it. Duplicates and the tail go back.
        present = radix.insert(ids[:-1], own)
        allocator.free(own[len(match.device_indices) : present])
        allocator.free(own[len(own) - len(own) % PAGE_SIZE :])
        radix.dec_lock_ref(match.last_device_node)
    return tokens


SYSTEM = list(range(12))
answers = serve([[*SYSTEM, 12], [*SYSTEM, 13]], 6)
answers += serve([[*SYSTEM, 14], [*SYSTEM[::-1], 15]], 6)
print(f"{allocator.available_size()} slots free and {radix.evictable_size()} cached, of {SIZE}")
