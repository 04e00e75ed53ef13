"""Gemma 3 and Gemma 4 with images give transformers' logits, however the work is cut and reused."""

import numpy as np
import pytest

import kvjax
from tests.support.image_models import BEGIN_IMAGE, END_IMAGE, Server, make_text, tiny_gemma

TOLERANCE = 5e-4


@pytest.fixture(
    params=[
        ("gemma3", 6, 3),
        pytest.param(("gemma4", 6, 3), marks=pytest.mark.slow),
        pytest.param(("gemma3", 7, 2), marks=pytest.mark.slow),
    ],
    ids=lambda param: f"{param[0]}, window {param[1]}, image {param[2] ** 2}",
)
def gemma(request):
    """Pages hold 4 tokens. An image is longer than the window, or fits inside it."""
    return tiny_gemma(*request.param)


def words(count, seed=0):
    return np.random.default_rng(seed).integers(3, 60, count).tolist()


def image(name):
    return [BEGIN_IMAGE], name, [END_IMAGE]


def check(texts, results):
    """Assert that the chunks are right. Return how far they are from those of causal images."""
    distance = 0
    for text, (start, logits) in zip(texts, results, strict=True):
        end = start + len(logits)
        assert not any(i.start < edge < i.end for i in text.images for edge in (start, end))
        np.testing.assert_allclose(logits, text.logits[start:end], atol=TOLERANCE)
        distance = max(distance, abs(logits - text.causal_logits[start:end]).max())
    return distance


def finish(server, running, budget):
    """Run sequences to their ends in shared steps, and check every logit."""
    distance = 0
    while running:
        distance = max(distance, check(running.values(), server.step(running, budget)))
        for seq in [seq for seq, text in running.items() if seq.num_computed == len(text.ids)]:
            server.manager.release(seq)
            del running[seq]
    assert distance > 20 * TOLERANCE, "Causal attention within images would pass this test."


def run(server, text, budget=64):
    """Run one text, and return how many of its tokens were cached."""
    seq = server.admit(text)
    num_cached = seq.num_computed
    finish(server, {seq: text}, budget)
    return num_cached


@pytest.mark.parametrize("budget", [1, 5, 11, 64])
def test_chunks_with_an_image_at_every_offset_in_a_page(gemma, budget):
    server = Server(gemma)
    for count in range(4, 8):
        text = make_text(gemma, [words(count, count), *image("cat"), words(9), *image("dog")])
        assert run(server, text, budget) == 0


@pytest.mark.parametrize("budget", [1, 11])
def test_images_side_by_side_and_at_the_ends_of_a_prompt(gemma, budget):
    server = Server(gemma)
    for parts in (
        [*image("cat"), *image("dog"), *image("cat"), words(2)],
        ["cat", [END_IMAGE], "dog"],
    ):
        run(server, make_text(gemma, parts), budget)


@pytest.mark.parametrize("budget", [1, 64])
def test_images_that_touch_attend_to_each_other(gemma, budget):
    server = Server(gemma)
    for second in ("dog", "fox"):
        # The first image ends with a page, but its KV depends on the second.
        count = 8 - gemma[1] ** 2 % 4
        text = make_text(gemma, [words(count), "cat", second, words(2)])
        assert run(server, text, budget) <= count


@pytest.mark.parametrize("count", [4, 5, 7])
def test_hits_end_outside_images(gemma, count):
    server, start = Server(gemma), [words(count), *image("cat")]
    first = make_text(gemma, [*start, words(5, 1), *image("dog"), words(3, 2)])
    cat, dog = first.images
    assert run(server, first, 11) == 0

    def hit(*parts):
        return run(server, make_text(gemma, parts), 11)

    def longest_before(limit):
        ends = range(0, limit + 1, 4)
        return max(n for n in ends if not any(i.start < n < i.end for i in first.images))

    assert run(server, first, 11) == longest_before(first.prompt_len - 1) > cat.end
    assert hit(*start, words(5, 1), *image("fox")) == longest_before(dog.start) > cat.end
    assert hit(*start, words(2, 3)) == longest_before(cat.end + 1)
    # All but the last token is cached, and that one is in the image.
    assert hit(words(count), [BEGIN_IMAGE], "cat") == longest_before(cat.start) > 0
    assert hit(words(count), *image("fox"), words(5, 1)) == longest_before(cat.start)


def test_the_next_turn_reuses_an_answer_and_adds_an_image(gemma):
    server, first = Server(gemma), [words(3), *image("cat"), words(2, 1)]
    text = make_text(gemma, first, num_answer_tokens=12)
    run(server, text)
    turn = make_text(gemma, [*first, text.ids[text.prompt_len :], *image("dog"), words(1)])
    assert run(server, turn, 5) == len(text.ids) // 4 * 4


@pytest.mark.parametrize("budget", [3, 14])
def test_a_batch_of_prefills_decodes_and_plain_text(gemma, budget):
    server = Server(gemma)
    early = make_text(gemma, [words(1), *image("cat")], num_answer_tokens=10)
    running = {server.admit(early): early}
    check([early], server.step(running, 64))
    for parts in (
        [words(1), *image("cat"), words(2, 1), *image("dog")],
        [words(17, 2)],
        [words(2, 3), *image("fox"), *image("cat"), words(6)],
    ):
        text = make_text(gemma, parts)
        running[server.admit(text)] = text
    finish(server, running, budget)


def test_retraction_and_forks_after_any_chunk(gemma):
    text = make_text(gemma, [words(5), *image("cat"), words(3, 1), *image("dog"), words(1)])
    for num_steps in range(1, 6):
        server = Server(gemma)
        seq = server.admit(text)
        for _ in range(num_steps):
            check([text], server.step({seq: text}, 4))
        (twin,) = server.manager.fork(seq)
        server.manager.retract(seq)
        server.manager.resume(seq)
        finish(server, {seq: text, twin: text}, 4)


def test_hits_from_storage_end_outside_images(gemma, tmp_path):
    eager = {"prefetch_policy": "wait_complete", "prefetch_threshold": 1, "load_threshold": 1}
    start, hits = [words(5), *image("cat"), words(6, 1)], []
    for parts in ([*start, *image("dog")], [*start, *image("fox")], start[:3]):
        server = Server(gemma)
        with kvjax.Tiers(server.manager, server.cache, storage=tmp_path, **eager) as server.tiers:
            hits.append(run(server, make_text(gemma, parts), 11))
            server.tiers.flush(server.cache)
    assert hits == [0, (14 + gemma[1] ** 2) // 4 * 4, 4]
