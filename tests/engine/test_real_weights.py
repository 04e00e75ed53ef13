"""SmolLM2-135M-Instruct in float32, against transformers."""

import functools
import json

import jax
import pytest

from kvjax.cli import demo, main
from kvjax.engine import Sampling, Tokenizer, load_model, runner
from tests.support.tiny_models import make_engine, run_audited

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.hub

SYSTEM = (
    "You are a patient teacher at a small village school. Your pupils are eight years old, and "
    "they ask about everything that they see on their way through the fields and woods. Give each "
    "of them a true answer, in plain words and whole sentences, and never make fun of a question."
)
QUESTIONS = ["Why is the sky blue?", "What do bees eat?", "Où dorment les hérissons ?", "2 + 2?"]
CHATS = [
    [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    for question in QUESTIONS
]
TEXTS = [
    "Once upon a time, in a land far away, there lived an old miller who had three sons. When he "
    "died, he left the mill to the eldest and the donkey to the second, but for the youngest there "
    "was nothing left except a cat. The boy sat down by the river and",
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "Water boils at",
]
NUM_TOKENS = 8


@pytest.fixture(scope="module", autouse=True)
def _optimised():
    """The suite compiles without optimisation, which does not pay at this size."""
    step = jax.jit(
        runner.forward.__wrapped__,
        static_argnames="structure",
        donate_argnames="cache",
        compiler_options={"xla_backend_optimization_level": 1},
    )
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu":
            patch.setattr(runner, "forward", step)
        yield


@pytest.fixture(scope="module")
def reference():
    """Each prompt's ids and greedy continuation."""
    torch.set_num_threads(1)  # Its threads spin when other tests hold the cores.
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo.MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(demo.MODEL, dtype=torch.float32)
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        for chat in CHATS
    ] + [tokenizer.encode(text) for text in TEXTS]
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    rows = model.generate(**batch, max_new_tokens=NUM_TOKENS, do_sample=False)[:, -NUM_TOKENS:]
    eos = tokenizer.eos_token_id
    answers = [row[: row.index(eos) + 1] if eos in row else row for row in rows.tolist()]
    return prompts, answers, tokenizer.batch_decode(answers, skip_special_tokens=True)


@pytest.fixture(scope="module")
def model():
    return load_model(demo.MODEL, dtype="float32")


@functools.cache
def tokenizer():
    return Tokenizer(demo.MODEL)


def test_prompts_are_tokenized_alike(reference):
    ours = [*map(tokenizer().encode_chat, CHATS), *map(tokenizer().encode, TEXTS)]
    assert ours == reference[0]


@pytest.mark.parametrize(
    ("page_size", "pool", "reuse"),
    [
        pytest.param(1, 128, True, marks=pytest.mark.slow),
        (16, 160, True),
        pytest.param(16, 160, False, marks=pytest.mark.slow),
        pytest.param(64, 256, True, marks=pytest.mark.slow),
    ],
)
def test_greedy_tokens_in_a_pool_that_is_too_small(model, reference, page_size, pool, reuse):
    prompts, answers, _ = reference
    engine = make_engine(
        model, reuse=reuse, page_size=page_size, max_total_tokens=pool, max_step_tokens=32
    )
    sampling = Sampling(max_new_tokens=NUM_TOKENS, stop_ids=tokenizer().stop_ids)
    requests = run_audited(engine, prompts, sampling)
    assert [request.token_ids for request in requests] == answers
    assert engine.stats.retractions > 0
    assert all((request.cached_tokens >= 64) == reuse for request in requests[1:4])
    (group,) = engine.manager.stats().groups.values()
    assert (group.evicted > 0, group.pinned) == (reuse, 0)


@pytest.mark.slow
def test_the_command_gives_the_same_answers(reference, capsys):
    arguments = ["--system", SYSTEM, "--prompt", QUESTIONS[0]]
    assert main(["generate", *arguments, "--max-new-tokens", str(NUM_TOKENS), "--json"]) == 0
    (output,) = json.loads(capsys.readouterr().out)["outputs"]
    found = [output[key] for key in ("prompt_ids", "token_ids", "text")]
    assert found == [column[0] for column in reference]
