"""Tiny Gemma 3 and Gemma 4 models with images, and a driver that gives their attention to kvjax.

Everything else, from the vision tower to the head, stays transformers' own code.
"""

import copy
import dataclasses
import functools

import jax
import numpy as np
import pytest

import kvjax

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

BEGIN_IMAGE, END_IMAGE, IMAGE = 61, 62, 63
PATCH = 2


@functools.cache
def tiny_gemma(family, window, side):
    """A model that pools an image's patches, two by two, into `side ** 2` tokens."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    vision = sizes | {"num_hidden_layers": 1, "patch_size": PATCH}
    text = sizes | {"vocab_size": 64, "num_key_value_heads": 1, "head_dim": 8}
    text |= {"sliding_window": window, "max_position_embeddings": 128}
    if family == "gemma3":
        kinds = ["sliding", "full", "sliding"]
        text |= {"query_pre_attn_scalar": 4}
        vision |= {"image_size": 2 * side * PATCH}
        outer = {"mm_tokens_per_image": side**2, "image_token_index": IMAGE}
    else:
        kinds = ["sliding", "full", "sliding", "sliding", "full"]
        text |= {"use_bidirectional_attention": "vision", "num_kv_shared_layers": 2}
        text |= {"global_head_dim": 16, "attention_k_eq_v": True}
        text |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 64}
        vision |= {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2}
        vision |= {"position_embedding_size": 8}
        outer = {"image_token_id": IMAGE}
    text |= {"num_hidden_layers": len(kinds), "layer_types": [f"{k}_attention" for k in kinds]}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, **outer
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    with torch.no_grad():
        # The default leaves Gemma 3's image projection at zero, which would make all images alike.
        for weight in model.parameters():
            weight += 0.15 * torch.randn_like(weight)
    return model.eval().requires_grad_(False), side


@dataclasses.dataclass
class Text:
    """A prompt and its answer, with what transformers makes of them in one uncached pass."""

    ids: list
    prompt_len: int
    images: list
    inputs: dict
    """The language model's inputs for each token, with the images' features in their places."""
    logits: np.ndarray
    causal_logits: np.ndarray
    """What the logits would be if an image's tokens saw only earlier ones."""


def make_text(gemma, parts, num_answer_tokens=3):
    """`parts` are lists of token ids, and strings that each name an image."""
    (model, side), ids, images, pixels = gemma, [], [], []
    for part in parts:
        if isinstance(part, str):
            rng = np.random.default_rng(list(part.encode()))
            pixels.append(rng.random((4 * side**2, 3 * PATCH**2), np.float32))
            images.append(kvjax.Content(len(ids), len(ids) + side**2, part))
        ids += [IMAGE] * side**2 if isinstance(part, str) else part
    prompt_len, ids = len(ids), ids + list(range(7, 7 + num_answer_tokens))
    tokens, pixels = torch.tensor([ids]), torch.tensor(np.array(pixels))
    if model.config.model_type == "gemma3":
        types = "token_type_ids"
        options = {"pixel_values": pixels.reshape(-1, 3, 2 * side * PATCH, 2 * side * PATCH)}
    else:
        types, grid = "mm_token_type_ids", torch.cartesian_prod(*[torch.arange(2 * side)] * 2)
        options = {"pixel_values": pixels, "image_position_ids": grid.expand(len(images), -1, -1)}
    options, seen = {"input_ids": tokens, "use_cache": False, **(options if images else {})}, {}
    with model.model.language_model.register_forward_pre_hook(
        lambda module, args, kwargs: seen.update(kwargs), with_kwargs=True
    ):
        logits = model(**options, **{types: (tokens == IMAGE).long()}).logits[0].numpy()
    inputs = {name: seen[name][0] for name in ("inputs_embeds", "per_layer_inputs") if name in seen}
    return Text(ids, prompt_len, images, inputs, logits, model(**options).logits[0].numpy())


@functools.partial(jax.jit, donate_argnums=0)
def _begin(cache, inputs):
    return cache.begin(inputs)


@functools.partial(jax.jit, static_argnums=(2, 3), donate_argnums=0)
def _write_and_attend(cache, batch, layer, scale, q, k, v):
    if cache.plan.spec.layers[layer].shares_kv_with is None:
        cache = cache.write(layer, batch, k, v)
    return cache, kvjax.attend(q, cache, layer, batch, scale=scale)


def _attention(module, q, k, v, mask, *, server, scaling, **_):
    q, k, v = (x[0].transpose(0, 1).numpy() for x in (q, k, v))
    server.cache, out = _write_and_attend(
        server.cache, server.batch, module.layer_idx, scaling, q, k, v
    )
    return torch.tensor(np.asarray(out))[None], None


transformers.AttentionInterface.register("kvjax_image_tests", _attention)


class Server:
    """Runs texts through a manager and a cache. Each answer is fed in as if it had been sampled."""

    def __init__(self, gemma, **options):
        model = gemma[0]
        sizes = {"page_size": 4, "max_total_tokens": 256, "max_running_requests": 4}
        sizes |= {"max_step_tokens": 64, "kv_dtype": "float32"}
        plan = kvjax.plan(kvjax.ModelSpec.from_hf(model.config), **sizes | options)
        self.manager = kvjax.CacheManager(plan, weight_version="tiny")
        self.cache, self.batch, self.tiers = kvjax.KVCache.create(plan), None, None
        self.head, self.body = model.lm_head, copy.deepcopy(model.model.language_model)
        self.body.set_attn_implementation("kvjax_image_tests")

    def admit(self, text):
        seq = self.manager.admit(text.ids[: text.prompt_len], content=text.images)
        if self.tiers:
            self.cache = self.tiers.sync(self.cache, wait=True)
        return seq

    def step(self, texts, budget):
        """Run a chunk of each sequence in `texts`, a dict. Return their starts and logits."""
        seqs = list(texts)
        counts = [self.manager.chunk_len(seq, budget) for seq in seqs]
        starts = [seq.num_computed for seq in seqs]
        step = self.manager.prepare(seqs, counts)
        self.cache, self.batch = _begin(self.cache, step.inputs)
        inputs = {}
        for name in texts[seqs[0]].inputs:
            chunks = zip(texts.values(), starts, counts, strict=True)
            rows = torch.cat([text.inputs[name][start : start + n] for text, start, n in chunks])
            padding = rows.new_zeros(len(self.batch.positions) - len(rows), *rows.shape[1:])
            inputs[name] = torch.cat([rows, padding])[None]
        hidden = self.body(
            **inputs,
            position_ids=torch.tensor(np.asarray(self.batch.positions)).long()[None],
            attention_mask={"full_attention": None, "sliding_attention": None},
            use_cache=False,
            server=self,
        ).last_hidden_state[0]
        self.manager.commit(step)
        for seq, text in texts.items():
            if seq.num_computed == seq.num_tokens < len(text.ids):
                self.manager.append([seq], [text.ids[seq.num_tokens]])
        self.manager.audit()
        logits = np.split(self.head(hidden).numpy(), np.cumsum(counts))[:-1]
        return list(zip(starts, logits, strict=True))
