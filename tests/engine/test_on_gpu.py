"""The engine and its command on the Mosaic GPU kernels."""

import json

import jax
import numpy as np
import pytest

from kvjax.cli import main
from kvjax.engine import Sampling, load_model
from kvjax.pallas.targets import unsupported_card
from tests.support.tiny_models import CONFIG, make_engine, make_prompts

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "gpu" or unsupported_card() is not None,
    reason="needs a card that runs the Mosaic GPU kernels",
)


def assert_mosaic(backends):
    assert list(backends["paged_attention"]) == ["gpu"]
    assert "gpu" in backends["write_cache_indices"]
    assert "gpu" in backends["get_last_loc"]


def test_generate_with_random_weights(tmp_path, capsys):
    shape = {"hidden_size": 512, "vocab_size": 256, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | shape))
    assert main(["generate", "--model", str(tmp_path), "--random-weights", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    outputs = result.pop("outputs")
    print(result)
    assert_mosaic(result["backends"])
    assert [len(output["token_ids"]) for output in outputs] == [64] * 4
    assert all(output["cached_tokens"] > 1000 for output in outputs[1:])


@pytest.mark.parametrize(
    ("family", "options", "drafts"),
    [("llama", {"head_dim": 128}, 0), ("mistral", {"head_dim": 64, "sliding_window": 40}, 3)],
)
def test_bf16_follows_transformers(family, options, drafts, tmp_path):
    from tests.support.hf_models import reference_logprobs, save_reference

    reference = save_reference(tmp_path, family, **options)
    engine = make_engine(
        load_model(tmp_path, dtype="bfloat16"),
        page_size=16,
        max_total_tokens=256,
        num_draft_tokens=drafts,
    )
    prompts = make_prompts([3, 60, 25], shared=50)
    requests = engine.generate(prompts, Sampling(max_new_tokens=80, n=2))
    assert_mosaic(engine.backends())
    assert min(engine.stats.forks, engine.stats.retractions, requests[-1].cached_tokens) > 0
    for request in requests:
        logprobs = reference_logprobs(reference, request)
        chosen = logprobs[np.arange(80), request.token_ids]
        np.testing.assert_allclose(request.logprobs, chosen, atol=0.15)
        np.testing.assert_allclose(chosen, logprobs.max(-1), atol=0.2)
