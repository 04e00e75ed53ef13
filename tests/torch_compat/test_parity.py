"""Logits through kvjax's pools against those through transformers' own cache."""

import functools

import pytest
import torch

pytest.importorskip("transformers")

from kvjax.torch_compat import TorchPages, page_major_buffers
from kvjax.torch_compat.hf import rows, working
from tests.support.torch_caches import DEVICE, random
from tests.support.torch_models import (
    CONFIGS,
    cache_keyword,
    generate,
    make_bridge,
    tiny_model,
    tokens,
)

TOLERANCE = 1e-4
DAMAGE = 100 * TOLERANCE
"""The least by which a corrupted buffer must move the logits."""

PROMPT = tokens(23, seed=1)
FOLLOW_UP = PROMPT[:21] + tokens(6, seed=2)
REUSED = 20

every_model = pytest.mark.parametrize("name", CONFIGS)


@functools.cache
def reference(name, prompt):
    return generate(tiny_model(name), [list(prompt)])[1]


def error(name, bridge, prompt, num_cached):
    with bridge.new_cache() as cache:
        logits = generate(tiny_model(name), [prompt], cache)[1]
        assert cache.num_cached == [num_cached]
    bridge.manager.audit()
    return (logits - reference(name, tuple(prompt))).abs().max().item()


def buffers(bridge):
    """Every buffer of every pool, without the reserved page. MLA's two parts count apart."""
    views = bridge.views
    pools = range(len(views.plan.pools))
    return [part[:, 1:] for pool in pools for part in page_major_buffers(views, pool)]


def corrupt(buffer):
    buffer.add_(random(*buffer.shape))


def evict_everything(name, bridge):
    """Push all prefixes off the device, then wipe it, so that only the host can supply them."""
    model = tiny_model(name)
    for seed in range(100, 104):
        generate(model, [tokens(37, seed)], bridge.new_cache(), max_new_tokens=1)
    for buffer in buffers(bridge):
        buffer.fill_(torch.nan)


@every_model
def test_cold(name):
    with make_bridge(tiny_model(name)) as bridge:
        for buffer in buffers(bridge):
            buffer.fill_(torch.nan)
        assert bridge.keyword == cache_keyword(tiny_model(name))
        assert error(name, bridge, PROMPT, num_cached=0) < TOLERANCE


@every_model
def test_after_a_prefix_hit(name):
    with make_bridge(tiny_model(name)) as bridge:
        for buffer in [None, *buffers(bridge)]:
            bridge.manager.invalidate()
            generate(tiny_model(name), [PROMPT], bridge.new_cache(), max_new_tokens=1)
            if buffer is None:
                assert error(name, bridge, FOLLOW_UP, REUSED) < TOLERANCE
            else:
                corrupt(buffer)
                assert error(name, bridge, FOLLOW_UP, REUSED) > DAMAGE


@every_model
def test_decoded_tokens_reach_the_pool(name, monkeypatch):
    monkeypatch.setattr(working, "_SPARE_COLUMNS", 3)
    monkeypatch.setattr(rows, "_MAX_WAITING", 9)
    model, prompts, many = tiny_model(name), [PROMPT, PROMPT[5:14]], {"max_new_tokens": 15}
    with make_bridge(model) as bridge:
        ids, logits = generate(model, prompts, bridge.new_cache(), suppress_tokens=[0], **many)
        expected = generate(model, prompts, suppress_tokens=[0], **many)[1]
        assert (logits - expected).abs().max() < TOLERANCE
        assert error(name, bridge, ids[0].tolist(), num_cached=36) < TOLERANCE
        assert error(name, bridge, ids[1, 14:].tolist(), num_cached=20) < TOLERANCE


@every_model
def test_after_eviction_to_the_host_and_back(name, monkeypatch):
    model, scatter = tiny_model(name), TorchPages.scatter
    small = {"max_total_tokens": 48, "max_running_requests": 1, "host_memory": "4MiB"}
    with make_bridge(model, **small) as bridge:
        generate(model, [PROMPT], bridge.new_cache(), max_new_tokens=1)
        evict_everything(name, bridge)
        assert error(name, bridge, FOLLOW_UP, REUSED) < TOLERANCE

        def corrupting_scatter(*args):
            cache = scatter(*args)
            for buffer in buffers(bridge):
                corrupt(buffer)
            return cache

        evict_everything(name, bridge)
        monkeypatch.setattr(TorchPages, "scatter", corrupting_scatter)
        assert error(name, bridge, PROMPT, REUSED) > DAMAGE


@every_model
def test_a_padded_batch_in_which_each_row_has_another_hit(name):
    model, short = tiny_model(name), tokens(5, seed=3)
    prompts = [short, FOLLOW_UP, PROMPT[:9] + short]
    with make_bridge(model) as bridge:
        for prompt in (PROMPT[:9], PROMPT):
            generate(model, [prompt], bridge.new_cache(), max_new_tokens=1)
        logits = generate(model, prompts, cache := bridge.new_cache())[1]
        assert cache.num_cached[:2] == [0, REUSED]
        bridge.manager.audit()
    expected = torch.cat([reference(name, tuple(prompt)) for prompt in prompts], dim=1)
    assert (logits - expected).abs().max() < TOLERANCE


@every_model
def test_beam_search_on_a_padded_batch(name):
    model, prompts = tiny_model(name), [PROMPT, tokens(10, seed=4)]
    expected_ids, expected = generate(model, prompts, num_beams=3)
    with make_bridge(model) as bridge:
        ids, logits = generate(model, prompts, bridge.new_cache(), num_beams=3)
        bridge.manager.audit()
        assert bridge.manager.stats().num_running == 0
    assert torch.equal(ids, expected_ids)
    assert (logits - expected).abs().max() < TOLERANCE


def transcribe(audio, cache=None, num_steps=6):
    """Whisper's logits for fixed tokens: five at once, and then one at a time."""
    model, logits = tiny_model("Whisper"), []
    ids = torch.tensor([tokens(5 + num_steps, seed=5)] * len(audio), device=DEVICE)
    with torch.no_grad():
        for chunk in ids.split([5] + [1] * num_steps, dim=1):
            given = {cache_keyword(model): cache}
            output = model(input_features=audio, decoder_input_ids=chunk, use_cache=True, **given)
            cache = output[cache_keyword(model)]
            logits.append(output.logits)
    return torch.cat(logits, dim=1)


def test_whisper_cold():
    audio = random(2, 8, 20)
    expected = transcribe(audio)
    with make_bridge(tiny_model("Whisper")) as bridge:
        assert (transcribe(audio, bridge.new_cache()) - expected).abs().max() < TOLERANCE


def test_whisper_reuses_the_encoder_part_whole_or_not_at_all():
    model, audio, projected = tiny_model("Whisper"), random(1, 8, 20), []
    other = audio.clone()
    other[..., -1] += 1
    projection = model.get_decoder().layers[0].encoder_attn.k_proj

    def error_and_projections(audio):
        expected = transcribe(audio)
        projected.clear()
        with projection.register_forward_hook(lambda *_: projected.append(1)):
            logits = transcribe(audio, bridge.new_cache())
        bridge.manager.audit()
        return (logits - expected).abs().max() < TOLERANCE, len(projected)

    with make_bridge(model) as bridge:
        assert error_and_projections(audio) == (True, 1)
        assert error_and_projections(audio) == (True, 0)
        assert error_and_projections(other) == (True, 1)
        assert error_and_projections(torch.cat([audio, -audio])) == (True, 1)
        corrupt(bridge.views.pages(0, "v", cross=True))
        assert error_and_projections(audio) == (False, 0)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_whisper_generates_the_same_tokens(num_beams):
    model, audio = tiny_model("Whisper"), random(2, 8, 20)
    options = {"max_new_tokens": 8, "num_beams": num_beams, "return_dict_in_generate": True}
    with make_bridge(model) as bridge:
        output = model.generate(audio, **options, **{bridge.keyword: bridge.new_cache()})
        assert bridge.manager.stats().num_steps > 1
    expected = model.generate(audio, **options)
    assert torch.equal(output.sequences, expected.sequences)
    for ours, theirs in zip(output[bridge.keyword], expected[bridge.keyword], strict=True):
        torch.testing.assert_close(ours, theirs, atol=TOLERANCE, rtol=0)
