"""Tiny random-weight models of each family, against transformers."""

import jax
import numpy as np
import pytest

from kvjax.engine import Sampling, load_model
from kvjax.engine.rope import Rope
from tests.support.hf_models import assert_matches, save_reference, transformers
from tests.support.tiny_models import make_engine, make_prompts, run_audited

TRAINED = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
YARN = {"rope_type": "yarn", **TRAINED}
FAMILIES = {
    "llama": {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 10, "rope_theta": 500.0},
    "qwen2": {
        "num_hidden_layers": 3,
        "use_sliding_window": True,
        "sliding_window": 6,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
    },
    "qwen3": {"head_dim": 16, "rope_scaling": YARN},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_transformers(family, tmp_path):
    reference = save_reference(tmp_path, family, **FAMILIES[family])
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model = load_model(tmp_path, dtype="float32", scan=family != "qwen3")
    engine = make_engine(model, max_running_requests=2, max_total_tokens=256)
    prompts, sampling = make_prompts([3, 22, 9], shared=18), Sampling(max_new_tokens=20)
    assert_matches(reference, run_audited(engine, prompts, sampling))

    again = run_audited(engine, prompts, sampling)
    assert [request.cached_tokens for request in again] == [20, 36, 24]
    assert_matches(reference, again)

    engine.cache = jax.tree.map(lambda x: -x if x.dtype == np.float32 else x, engine.cache)
    with pytest.raises(AssertionError):
        assert_matches(reference, engine.generate(prompts, sampling))


@pytest.mark.parametrize("drafts", [0, 3])
def test_mistral_runs_far_past_its_window_in_a_few_pages(drafts, tmp_path):
    reference = save_reference(tmp_path, "mistral", **FAMILIES["mistral"])
    model = load_model(tmp_path, dtype="float32")
    engine = make_engine(
        model, max_running_requests=1, max_total_tokens=20, num_draft_tokens=drafts
    )
    assert [arena.num_pages for arena in engine.plan.arenas] == [1 + 5]
    requests = run_audited(engine, make_prompts([50]), Sampling(max_new_tokens=150))
    assert (len(requests[0].token_ids), engine.stats.retractions) == (150, 0)
    assert (engine.stats.accepted_tokens > 0) == bool(drafts)
    assert_matches(reference, requests)


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 2.0},
        LLAMA3 | {"factor": 32.0, "original_max_position_embeddings": 8192},
        YARN | {"original_max_position_embeddings": 32768},
        YARN | {"truncate": False, "beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
        YARN | {"factor": None, "beta_fast": 0},
    ],
)
def test_rope_scalings(scaling):
    fields = {"head_dim": 128, "rope_theta": 5e5, "max_position_embeddings": 131072}
    config = transformers.LlamaConfig(**fields, rope_scaling=scaling and dict(scaling))
    reference = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    for saved in (fields | {"rope_scaling": scaling}, config.to_dict()):
        rope = Rope.from_hf(saved, 128)
        np.testing.assert_allclose(rope.frequencies, reference.inv_freq, rtol=1e-5)
        assert rope.gain == pytest.approx(reference.attention_scaling)
