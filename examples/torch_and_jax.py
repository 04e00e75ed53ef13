"""One pool, two frameworks: each decodes SmolLM2 from the KV that the other prefilled."""

import jax
import torch
from transformers import AutoModelForCausalLM

import kvjax
from kvjax.engine import Engine, Sampling, Tokenizer, load_model
from kvjax.torch_compat import Lease, TransformersBridge

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_TOKENS = 10


def main() -> None:
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    torch_model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    jax_model, tokenizer = load_model(MODEL, dtype="float32"), Tokenizer(MODEL)
    plan = kvjax.plan(
        jax_model.config.spec,
        kv_dtype="float32",
        page_size=1,
        max_total_tokens=256,
        max_running_requests=1,
    )
    engine = Engine(jax_model, kvjax.KVCache.create(plan), kvjax.CacheManager(plan))

    def transformers(prompt: list[int], count: int, **cache: object) -> list[int]:
        ids = torch.tensor([prompt], device=device)
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
        output = torch_model.generate(ids, max_new_tokens=count, **options, **cache)
        return output[0, len(prompt) :].tolist()

    def in_torch(prompt: list[int], count: int) -> tuple[list[int], int]:
        with (
            Lease(engine.cache) as lease,
            TransformersBridge(torch_model, lease.views, engine.manager) as bridge,
        ):
            cache = bridge.new_cache()
            ids = transformers(prompt, count, **{bridge.keyword: cache})
        engine.cache = lease.cache
        return ids, cache.num_cached[0]

    def in_jax(prompt: list[int], count: int) -> tuple[list[int], int]:
        [request] = engine.generate([prompt], Sampling(max_new_tokens=count))
        return list(request.token_ids), request.cached_tokens

    address = engine.cache.pools[0].buffers[0].unsafe_buffer_pointer()
    for prefill, decode, text in (
        (in_torch, in_jax, "The three primary colours are red, yellow and"),
        (in_jax, in_torch, "Once upon a time, in a village by the sea,"),
    ):
        prompt = tokenizer.encode(text)
        prefill(prompt, 1)
        ids, num_cached = decode(prompt, NUM_TOKENS)
        assert num_cached == len(prompt) - 1
        assert ids == transformers(prompt, NUM_TOKENS)
        assert engine.cache.pools[0].buffers[0].unsafe_buffer_pointer() == address
        print(f"Prefilled {prefill.__name__}, decoded {decode.__name__}: {tokenizer.decode(ids)!r}")


if __name__ == "__main__":
    main()
