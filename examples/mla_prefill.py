"""Prefill an MLA layer over a cached prefix without absorbing its weights.

Absorbed attention multiplies over 576 + 512 columns for each query and key. With the latents
expanded to each head's own keys and values it is 192 + 128, which pays for long chunks. The
expanded keys are large, so they are made a piece at a time, and the pieces' results are merged.
"""

import jax
import jax.numpy as jnp

import kvjax
from kvjax.pallas import KVPages, RaggedBatch, paged_attention

HEADS, RANK, NOPE, ROPE, VALUE = 4, 64, 32, 16, 32
SCALE = (NOPE + ROPE) ** -0.5
PIECE_PAGES = 2
"""Pages of each sequence's prefix that are expanded at once."""
w_k = jax.random.normal(jax.random.key(0), (RANK, HEADS, NOPE)) / RANK**0.5
w_v = jax.random.normal(jax.random.key(1), (RANK, HEADS, VALUE)) / RANK**0.5


def expand(rows: jax.Array) -> KVPages:
    """Pages of latent rows `[N, P, 1, RANK + ROPE]` as pages of each head's keys and values."""
    latent, rope = rows[:, :, 0, :RANK], jnp.repeat(rows[..., RANK:], HEADS, axis=2)
    k, v = (jnp.einsum("npr,rhd->nphd", latent, weights) for weights in (w_k, w_v))
    return KVPages.split(jnp.concatenate([k, rope], axis=3), v)


def attend_unabsorbed(
    q: jax.Array, rows: jax.Array, cache: kvjax.KVCache, layer: int, batch: kvjax.Batch
) -> jax.Array:
    """`q [T, HEADS, NOPE + ROPE]` and `rows` are the step's own. Gives `[T, HEADS, VALUE]`."""
    page_size, num_seqs = cache.plan.page_size, len(batch.rows)
    prefix_lens = batch.seq_lens - batch.query_lens

    def attend(pages: KVPages, table: jax.Array, lens: jax.Array, causal: bool) -> tuple:
        sequences = jnp.arange(num_seqs)
        ragged = RaggedBatch(table, sequences, lens, batch.query_start_loc, len(q))
        return paged_attention(q, pages, ragged, scale=SCALE, causal=causal, return_lse=True)

    def add_piece(piece: jax.Array, merged: tuple) -> tuple:
        columns = piece * PIECE_PAGES + jnp.arange(PIECE_PAGES)
        page_ids = cache.tables[0].req_to_token.at[batch.rows[:, None], columns].get(mode="clip")
        slots = page_ids.reshape(-1, 1) * page_size + jnp.arange(page_size)
        latents, _ = cache.pools[0].read(layer, slots)
        table = jnp.arange(page_ids.size).reshape(page_ids.shape)
        lens = jnp.clip(prefix_lens - columns[0] * page_size, 0, PIECE_PAGES * page_size)
        # Every query comes after the whole prefix, so this part has no causal mask.
        part = attend(expand(latents.astype(q.dtype)), table, lens, causal=False)
        return kvjax.merge_attention([merged, part])

    # The step's own tokens are a pool with pages of one token.
    own_table = batch.query_start_loc[:-1, None] + jnp.arange(len(q))
    own = attend(expand(rows[:, None]), jnp.minimum(own_table, len(q) - 1), batch.query_lens, True)
    num_pieces = -(-prefix_lens.max() // (PIECE_PAGES * page_size))
    return jax.lax.fori_loop(0, num_pieces, add_piece, own)[0]


@jax.jit(donate_argnames="cache")
def forward(
    cache: kvjax.KVCache, inputs: kvjax.StepInputs, q: jax.Array, rows: jax.Array
) -> tuple[kvjax.KVCache, jax.Array, jax.Array]:
    cache, batch = cache.begin(inputs)
    cache = cache.write(0, batch, rows)
    absorbed_q = jnp.concatenate([jnp.einsum("thd,rhd->thr", q[..., :NOPE], w_k), q[..., NOPE:]], 2)
    absorbed = kvjax.attend(absorbed_q, cache, 0, batch, scale=SCALE)
    expected = jnp.einsum("thr,rhd->thd", absorbed, w_v)
    return cache, attend_unabsorbed(q, rows, cache, 0, batch), expected


spec = kvjax.ModelSpec((kvjax.LayerSpec(kvjax.MLA(RANK, ROPE)),), context_len=256)
plan = kvjax.plan(spec, max_total_tokens=512, max_running_requests=4, kv_dtype="float32")
cache, manager = kvjax.KVCache.create(plan), kvjax.CacheManager(plan)
seqs = [manager.admit(range(140)), manager.admit(range(500, 560))]
for number, counts in enumerate(([75, 10], [65, 50])):
    step = manager.prepare(seqs, counts)
    tokens, (q_key, row_key) = step.bucket.num_tokens, jax.random.split(jax.random.key(2 + number))
    q = jax.random.normal(q_key, (tokens, HEADS, NOPE + ROPE))
    rows = jax.random.normal(row_key, (tokens, 1, RANK + ROPE))
    cache, unabsorbed, expected = forward(cache, step.inputs, q, rows)
    manager.commit(step)

difference = float(jnp.abs(unabsorbed - expected).max())
print(f"Largest difference from absorbed attention: {difference:.6f}")
