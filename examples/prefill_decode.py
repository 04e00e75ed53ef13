"""One process prefills a prompt, and another decodes from its KV. A pipe carries the bytes."""

import multiprocessing
import os
from multiprocessing.connection import Connection

import jax
from flax import nnx

import kvjax
from kvjax.engine import Llama, random_model
from kvjax.tiers import Handover

CONFIG = {"model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 128}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
PROMPT = list(b"The last page of this prompt is only partly full.")


@nnx.jit(donate_argnames="cache")
def forward(
    model: Llama, cache: kvjax.KVCache, inputs: kvjax.StepInputs
) -> tuple[jax.Array, kvjax.KVCache]:
    cache, batch = cache.begin(inputs)
    return model(batch.token_ids, cache, batch, batch.last_token_indices)


class Worker:
    def __init__(self) -> None:
        self.model = random_model(CONFIG, seed=1, dtype="float32")
        plan = kvjax.plan(self.model.config.spec, kv_dtype="float32", max_total_tokens=256)
        self.cache = kvjax.KVCache.create(plan)
        self.manager = kvjax.CacheManager(plan, weight_version="seed 1")
        self.handover = Handover(self.manager, self.cache)

    def next_token(self, seq: kvjax.Sequence) -> int:
        step = self.manager.prepare([seq], seq.num_tokens - seq.num_computed)
        logits, self.cache = forward(self.model, self.cache, step.inputs)
        self.manager.commit(step)
        token, self.logit = int(logits[0].argmax()), float(logits[0].max())
        self.manager.append([seq], [token])
        return token


def prefill(pipe: Connection) -> None:
    worker = Worker()
    seq = worker.manager.admit(pipe.recv())
    pipe.send(worker.next_token(seq))
    pipe.send_bytes(worker.handover.export(worker.cache, seq))
    worker.manager.release(seq)


def decode(pipe: Connection) -> None:
    worker = Worker()
    seq = worker.manager.admit(PROMPT)
    worker.handover.reserve(seq, len(PROMPT))  # so that the KV has a place when it comes
    pipe.send(PROMPT)
    tokens = [pipe.recv()]
    worker.manager.append([seq], tokens)
    worker.cache = worker.handover.receive(worker.cache, seq, pipe.recv_bytes())
    print(f"Received the KV of {seq.num_computed} tokens")
    print("Decoded here:  ", tokens + [worker.next_token(seq) for _ in range(7)], worker.logit)

    alone = worker.manager.admit(PROMPT, salt="share nothing")
    print("In one process:", [worker.next_token(alone) for _ in range(8)], worker.logit)


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # both may share a GPU
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
    ours, theirs = context.Pipe()
    process = context.Process(target=prefill, args=(theirs,), daemon=True)
    process.start()
    theirs.close()  # or a crash over there would leave this side waiting
    decode(ours)
    process.join()
