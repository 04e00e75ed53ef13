"""Runs every causal-LM type of transformers through the bridge: `make test-models`.

Each type that builds tiny must give the logits of transformers' own cache, cold, on a hit and in a
padded batch, or be refused at `create`. Name some types to run only those.
"""

import collections
import contextlib
import logging
import sys
import warnings

import torch
import transformers

from kvjax.errors import KVJaxError
from kvjax.torch_compat import TransformersBridge
from tests.support.causal_lms import FIRST_SPECIAL, TYPES, tiny_causal_lm

MIN_TYPES_WITH_HITS = 120
TOLERANCE = 1e-3
"""Of the largest logit."""

_IDS = torch.randint(3, FIRST_SPECIAL, (60,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPT, FOLLOW_UP, REUSED = _IDS[:23], _IDS[:21] + _IDS[30:36], 20
CASES = {
    "cold": [PROMPT],
    "on a hit": [FOLLOW_UP],
    "in a padded batch": [_IDS[40:45], FOLLOW_UP, _IDS[:21] + _IDS[50:52]],
    "after a padded batch": [_IDS[40:45] + _IDS[50:54]],
}


def generate(model, prompts, **cache):
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=(ids != 0).long(), **options, **cache)
    return torch.stack(output.logits)


@torch.no_grad()
def call(model, prompt, **cache):
    """Without `position_ids`, which some models count otherwise than `generate` does."""
    return model(input_ids=torch.tensor([prompt]), logits_to_keep=1, **cache).logits[:, -1]


def judge(model_type, auto=transformers.AutoModelForCausalLM):
    """One of "hits", "right", "refused", "not built" and "WRONG", and what there is to add."""
    try:
        model = tiny_causal_lm(model_type, auto)
        expected = {case: generate(model, prompts) for case, prompts in CASES.items()}
        expected["in a plain call"] = call(model, FOLLOW_UP)
    except Exception as error:
        return "not built", repr(error)
    try:
        sizes = {"page_size": 4, "max_total_tokens": 512, "max_running_requests": 4}
        bridge = TransformersBridge.create(model, context_len=64, **sizes)
    except KVJaxError as error:
        return "refused", str(error)
    reused = {}
    with bridge:
        for case, wanted in expected.items():
            with bridge.new_cache() as cache:
                given = {bridge.keyword: cache}
                if case in CASES:
                    logits = generate(model, CASES[case], **given)
                else:
                    logits = call(model, FOLLOW_UP, **given)
                reused[case] = cache.num_cached
            error = (logits - wanted).abs().max() / wanted[wanted > -1e4].abs().max()
            if not error <= TOLERANCE:
                return "WRONG", f"{case}, by {error:.1e}"
            if not reused[case]:
                return "WRONG", f"{case}, the model did not use the cache"
        bridge.manager.audit()
    return "hits" if reused["on a hit"] == [REUSED] else "right", ""


def main(model_types):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    logging.getLogger("kvjax").setLevel(logging.ERROR)
    counts = collections.Counter()
    for model_type in model_types or TYPES:
        try:
            with contextlib.redirect_stdout(None):  # Some models print their warnings.
                verdict, detail = judge(model_type)
        except Exception as error:
            verdict, detail = "WRONG", repr(error)
        counts[verdict] += 1
        print(f"{model_type:28} {verdict:10} {' '.join(detail.split())[:240]}".rstrip(), flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts.most_common())}")
    if counts["WRONG"]:
        sys.exit(f"{counts['WRONG']} types are neither right nor refused at create.")
    if not model_types and counts["hits"] < MIN_TYPES_WITH_HITS:
        sys.exit(f"Only {counts['hits']} types get hits, and {MIN_TYPES_WITH_HITS} must.")


if __name__ == "__main__":
    main(sys.argv[1:])
