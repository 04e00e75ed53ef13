"""A small torch engine: the scheduler has the manager, and the worker has the model and the pools.

All that passes between them is `step.inputs` one way and token ids the other, so the worker could
be a process of its own. The model has random weights, and dense attention checks its tokens.
"""

import pickle
from collections.abc import Callable

import torch
from torch import Tensor, nn

import kvjax
from kvjax import torch_compat

VOCABULARY, WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_DIM = 64, 32, 2, 4, 2, 8
CONTEXT, CHUNK, NEW_TOKENS = 64, 16, 4

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        size = (HEADS + 2 * KV_HEADS) * HEAD_DIM
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, size) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        x = self.tokens(ids) + self.places(positions)
        for layer, qkv in enumerate(self.qkv):
            q, k, v = qkv(x).unflatten(1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], 1)
            x = x + 8 * attention(layer, q, k, v).flatten(1)
        return self.head(x).argmax(-1)


class Worker:
    def __init__(self, model: Model, plan: kvjax.Plan) -> None:
        self.model, self.views = model, torch_compat.TorchKVCache.create(plan, device="cpu")

    def run(self, message: bytes) -> list[int]:
        batch = self.views.begin(pickle.loads(message))

        def attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            self.views.write(layer, batch.slot_mapping["full"], k=k, v=v)
            return torch_compat.attend(q, self.views, layer, batch)

        sampled = self.model(batch.token_ids, batch.positions, attention)
        return sampled[batch.query_start_loc[1:] - 1].tolist()


def generate(
    manager: kvjax.CacheManager, worker: Worker, prompts: list[list[int]]
) -> list[list[int]]:
    outputs: dict[kvjax.Sequence, list[int]] = {manager.admit(prompt): [] for prompt in prompts}
    print("Reused", [seq.num_cached for seq in outputs])
    while running := [seq for seq, output in outputs.items() if len(output) < NEW_TOKENS]:
        step = manager.prepare(running, [manager.chunk_len(seq, CHUNK) for seq in running])
        sampled = worker.run(pickle.dumps(step.inputs))
        manager.commit(step)
        for seq, token in zip(running, sampled, strict=True):
            if seq.num_computed == seq.num_tokens:
                manager.append([seq], [token])
                outputs[seq].append(token)
    for seq in outputs:
        manager.release(seq)
    return list(outputs.values())


def dense(layer: int, *qkv: Tensor) -> Tensor:
    heads = [each.transpose(0, 1) for each in qkv]
    out = nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    return out.transpose(0, 1)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    sizes = {"num_kv_heads": KV_HEADS, "head_dim": HEAD_DIM, "context_len": CONTEXT}
    spec = kvjax.ModelSpec.dense(num_layers=LAYERS, **sizes)
    plan = kvjax.plan(spec, max_total_tokens=256, page_size=4, kv_dtype="float32", platform="cpu")
    model, manager = Model(), kvjax.CacheManager(plan)
    worker, system = Worker(model, plan), list(range(20))
    for prompts in [[*system, 30, 31], [40, 41, 42]], [[*system, 50]]:
        for prompt, output in zip(prompts, generate(manager, worker, prompts), strict=True):
            ids = torch.tensor(prompt + output[:-1])
            assert model(ids, torch.arange(len(ids)), dense)[-NEW_TOKENS:].tolist() == output
    print("The tokens are those of dense attention.")


if __name__ == "__main__":
    main()
