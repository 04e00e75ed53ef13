"""SmolLM2 in transformers, with prefixes kept across calls. Its greedy tokens stay the same."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvjax.torch_compat import TransformersBridge

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ("What is the capital of France?", "Name a primary colour.")


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    options = {"max_new_tokens": 12, "do_sample": False}
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        for question in QUESTIONS
    ]
    expected = [model.generate(**inputs, **options) for inputs in prompts]

    with TransformersBridge.create(model, "64MiB", host_memory="128MiB").install() as bridge:
        for inputs, wanted in zip(prompts, expected, strict=True):
            before = bridge.manager.stats().hit_tokens
            ids = model.generate(**inputs, **options)
            assert torch.equal(ids, wanted)
            reused, length = bridge.manager.stats().hit_tokens - before, inputs.input_ids.shape[1]
            answer = tokenizer.decode(ids[0, length:], skip_special_tokens=True)
            print(f"Reused {reused} of {length} tokens: {answer!r}")


if __name__ == "__main__":
    main()
