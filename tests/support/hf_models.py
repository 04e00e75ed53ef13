"""Tiny transformers models of the Llama family, as the engine's independent reference."""

import numpy as np
import pytest

from tests.support.tiny_models import CONFIG

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def save_reference(folder, family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIG | options | {"model_type": family})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        # The default leaves biases at zero and norms at one, which would hide mistakes.
        for weight in model.parameters():
            weight += torch.randn_like(weight) * (
                0.2 if weight.ndim == 1 else weight.shape[1] ** -0.5
            )
    model.save_pretrained(folder, max_shard_size="40KB")
    return model


def reference_logprobs(reference, request):
    """The reference's log-probabilities at each generated position, without any cache."""
    ids = torch.tensor([[*request.prompt_ids.tolist(), *request.token_ids[:-1]]])
    with torch.no_grad():
        logits = reference(ids, use_cache=False).logits[0, len(request.prompt_ids) - 1 :]
    return logits.log_softmax(-1).numpy()


def assert_matches(reference, requests):
    for request in requests:
        logprobs = reference_logprobs(reference, request)
        assert request.token_ids == logprobs.argmax(-1).tolist()
        np.testing.assert_allclose(request.logprobs, logprobs.max(-1), atol=2e-4)
