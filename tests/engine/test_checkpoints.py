"""Folders that are not as `save_pretrained` leaves them load as transformers loads them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kvjax.engine import Sampling, load_model
from tests.support.hf_models import reference_logprobs, torch, transformers
from tests.support.tiny_models import CONFIG, make_engine, make_prompts, save_checkpoint

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED = {"tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def without(tensors, name):
    return {key: value for key, value in tensors.items() if key != name}


def other(tensors):
    return {name: np.roll(tensor, 1) for name, tensor in tensors.items()}


def halves(tensors, folder=""):
    items = list(tensors.items())
    return {f"{folder}a.safetensors": dict(items[::2]), f"{folder}b.safetensors": dict(items[1::2])}


def single(tensors):
    return {"model.safetensors": tensors}


# Changes to the config, and the files to make of the tensors. An index lists the a's and b's.
CASES = {
    "own head under a tie": (TIED, single),
    "own head under a tie, in shards": (TIED, halves),
    "tied and stored twice": (TIED, lambda t: single(t | {HEAD: t[EMBEDDING]})),
    "tied and stored as the head": (TIED, lambda t: single(without(t, EMBEDDING))),
    "saved without a head": (
        TIED,
        lambda t: single({k.removeprefix("model."): v for k, v in without(t, HEAD).items()}),
    ),
    "single file beside stale shards": ({}, lambda t: single(t) | halves(other(t))),
    "single file beside a stale index": ({}, lambda t: single(t) | {"a.safetensors": None}),
    "shards beside an unlisted file": ({}, lambda t: halves(t) | {"z.safetensors": other(t)}),
    "shards in a subfolder": ({}, lambda t: halves(t, "shards/")),
    "a tensor in two shards": ({}, lambda t: {"a.safetensors": other(t), "b.safetensors": t}),
    "file named by the config": (
        {"transformers_weights": "tuned.safetensors"},
        lambda t: single(other(t)) | {"tuned.safetensors": t},
    ),
    "float64": ({}, lambda t: single({k: v.astype(np.float64) for k, v in t.items()})),
    "swish": ({"hidden_act": "swish"}, single),
    "stray rope fields": ({"type": "linear", "factor": 2.0}, single),
    "two trained lengths": ({"rope_scaling": YARN, "original_max_position_embeddings": 16}, single),
    "two rope sections": (
        {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 50.0}, "rope_theta": 300.0},
        single,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_folder_loads_as_in_transformers(case, tmp_path):
    changes, make_files = CASES[case]
    original = save_checkpoint(tmp_path) / "model.safetensors"
    files, weight_map = make_files(load_file(original)), {}
    original.unlink()
    for name, tensors in files.items():
        path = tmp_path / name
        if tensors:
            path.parent.mkdir(exist_ok=True)
            save_file(tensors, path, {"format": "pt"})
        if path.stem in ("a", "b"):
            weight_map |= {key: name for key in tensors or [HEAD] if key not in weight_map}
            weight_map[list(tensors or [HEAD])[-1]] = name
    if weight_map:
        index = {"metadata": {}, "weight_map": weight_map}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))

    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    model = load_model(tmp_path, dtype="float32")
    assert (model.head is None) == (reference.lm_head.weight is reference.model.embed_tokens.weight)
    (request,) = make_engine(model).generate(make_prompts([15]), Sampling(max_new_tokens=3))
    logprobs = reference_logprobs(reference, request)
    assert request.token_ids == logprobs.argmax(-1).tolist()
    np.testing.assert_allclose(request.logprobs, logprobs.max(-1), atol=2e-4)
