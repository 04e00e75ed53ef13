"""SmolLM2 in transformers, with prefixes kept across calls. Its greedy tokens stay the same."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvjax.torch_compat import TransformersBridge

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("What is the capital of France?", "Name a primary colour.")


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    with TransformersBridge.create(model, "64MiB", host_memory="128MiB") as bridge:
        for question in QUESTIONS:
            inputs = tokenizer.apply_chat_template(
                [{"role": "user", "content": question}],
                add_generation_prompt=True,
                return_tensors="pt",
            )
            options = {**inputs, "max_new_tokens": 12, "do_sample": False}
            cache = bridge.new_cache()
            ids = model.generate(**options, **{bridge.keyword: cache})
            assert torch.equal(ids, model.generate(**options))
            length = inputs["input_ids"].shape[1]
            answer = tokenizer.decode(ids[0, length:], skip_special_tokens=True)
            print(f"Reused {cache.num_cached[0]} of {length} tokens: {answer!r}")


if __name__ == "__main__":
    main()
