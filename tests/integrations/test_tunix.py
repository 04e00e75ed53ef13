"""The rollout engine in real Tunix. `make test-tunix` installs it."""

import dataclasses
import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh

import kvjax
from kvjax.integrations.tunix import rollout_engine
from kvjax.testing import assert_no_recompile

tunix = pytest.importorskip("tunix", reason="`make test-tunix` runs these")

import optax  # noqa: E402
import qwix  # noqa: E402
from tunix.models.llama3 import model as llama3  # noqa: E402
from tunix.models.qwen2 import model as qwen2  # noqa: E402
from tunix.models.qwen3 import model as qwen3  # noqa: E402
from tunix.rl import common  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Tunix has hundreds.

PAD, BOS, EOS, VOCAB = 0, 1, 2, 64
SIZES = {"num_layers": 2, "vocab_size": VOCAB, "embed_dim": 32, "hidden_dim": 48, "num_heads": 4}
SIZES |= {"num_kv_heads": 2, "head_dim": 16, "rope_theta": 500, "norm_eps": 1e-5}
PLAN = {"page_size": 4, "max_running_requests": 4, "max_step_tokens": 16}
PROMPTS = ["5 6 7 8 9 10 11 12 13", "20 21 22"]
CONFIG = tunix.RolloutConfig(
    max_prompt_length=12,
    max_tokens_to_generate=8,
    kv_cache_size=20,
    temperature=0.8,
    top_k=20,
    seed=0,
    return_logprobs=True,
)


class Numbers:
    """A tokenizer whose text is its ids."""

    def encode(self, text):
        return [int(word) for word in text.split()]

    def decode(self, ids):
        return " ".join(map(str, ids))

    def pad_id(self):
        return PAD

    def bos_id(self):
        return BOS

    def eos_id(self):
        return EOS


def make_mesh(shape=(1, 1), first=0, kind=AxisType.Auto):
    devices = np.reshape(jax.devices()[first : first + np.prod(shape)], shape)
    return Mesh(devices, ("fsdp", "tp"), axis_types=(kind, kind))


def make_actor(family=qwen3.Qwen3, seed=0, **options):
    """Every parameter is random, since Tunix starts its norms at one and some others at zero."""
    module = {qwen3.Qwen3: qwen3, qwen2.Qwen2: qwen2, llama3.Llama3: llama3}[family]
    with jax.set_mesh(make_mesh()):
        config = module.ModelConfig(**SIZES | options)
        graph, state = nnx.split(nnx.eval_shape(lambda: family(config, rngs=nnx.Rngs(0))))
    rng = np.random.default_rng(seed)

    def draw(leaf):
        return jnp.asarray(rng.normal(leaf.ndim == 1, 0.2, leaf.shape), leaf.dtype)

    return nnx.merge(graph, jax.tree.map(draw, state))


def make_rollout(actor, mesh=None, config=CONFIG, **options):
    return rollout_engine(**PLAN | options)(
        rollout_actor=actor,
        tokenizer=tunix.TokenizerAdapter(Numbers()),
        mesh=mesh or make_mesh(),
        rollout_config=config,
    )


def padded(rows, dtype=np.int32):
    return np.array([np.pad(row, (0, 8 - len(row))) for row in rows], dtype)


def trainer_logprobs(actor, output, temperature=CONFIG.temperature):
    prompts, completions = output.left_padded_prompt_tokens, padded(output.tokens)
    logprobs = common.compute_per_token_logps(
        *nnx.split(actor), prompts, completions, PAD, EOS, temperature=temperature
    )
    return np.where(completions != PAD, logprobs, 0)


def mismatch(actor, output):
    """Tunix takes a sampled pad token for padding, so a row counts only up to its first."""
    counts = np.cumprod(padded(output.tokens) != PAD, axis=1)
    assert counts.sum() > 2 * len(counts)
    errors = padded(output.logprobs, np.float32) - trainer_logprobs(actor, output)
    return np.abs(errors * counts).max()


def tokens_of(output):
    return [tuple(row) for row in output.tokens]


@pytest.mark.parametrize("setting", ["colocated", "apart", "offloaded"])
def test_two_grpo_steps(setting):
    actor, mesh = make_actor(), make_mesh()
    cluster = tunix.RLCluster(
        actor=actor,
        reference=make_actor(),
        tokenizer=Numbers(),
        cluster_config=tunix.ClusterConfig(
            role_to_mesh={
                tunix.Role.ACTOR: mesh,
                tunix.Role.REFERENCE: mesh,
                tunix.Role.ROLLOUT: make_mesh(first=1) if setting == "apart" else mesh,
            },
            rollout_engine=rollout_engine(**PLAN),
            offload_to_cpu=setting == "offloaded",
            training_config=tunix.RLTrainingConfig(
                actor_optimizer=optax.adam(0.02), eval_every_n_steps=100, max_steps=2
            ),
            rollout_config=CONFIG,
        ),
    )
    steps, generate = [], cluster.generate

    def recording(**arguments):
        graph, state = nnx.split(cluster.actor_trainer.model)
        policy = nnx.merge(graph, jax.tree.map(np.array, state))
        steps.append((policy, generate(**arguments)))
        return steps[-1][1]

    def share_of_even_tokens(completions, **_):
        return [sum(int(word) % 2 == 0 for word in text.split()) / 8 for text in completions]

    cluster.generate = recording
    learner = tunix.GRPOLearner(cluster, tunix.GRPOConfig(num_generations=4), share_of_even_tokens)
    with mesh:
        learner.train([{"prompts": np.array(PROMPTS)}] * 2)

    (old, first), (new, second) = steps
    assert cluster.global_steps == 2
    assert len(set(tokens_of(first))) == 8
    assert mismatch(old, first) < 1e-4
    # The prompts are the same, so KV from the old weights would show here.
    assert mismatch(new, second) < 1e-4
    assert mismatch(old, second) > 0.1


@pytest.mark.parametrize(
    ("family", "options"), [(llama3.Llama3, {"weight_tying": True}), (qwen2.Qwen2, {})]
)
def test_the_other_families_score_as_the_trainer_does(family, options):
    actor = make_actor(family, **options)
    rollout = make_rollout(actor, max_running_requests=1)
    assert mismatch(actor, rollout.generate(PROMPTS, CONFIG)) < 1e-4


def test_given_completions_score_as_the_trainer_does():
    actor = make_actor()
    output = make_rollout(actor).generate(PROMPTS * 4, CONFIG)
    output.tokens = [row[row != PAD][:length] for length, row in enumerate(output.tokens)]
    prompts, completions = output.left_padded_prompt_tokens, padded(output.tokens)
    scores = make_rollout(actor).get_per_token_logps(prompts, completions)
    np.testing.assert_allclose(scores, trainer_logprobs(actor, output, 1.0), atol=1e-4)


def test_sharded_weights_reach_every_replica_without_the_host():
    mesh, new = make_mesh((2, 2), kind=AxisType.Explicit), make_actor(seed=1)

    def shard(actor):
        def split(array):
            spec = jax.P(*("tp", "fsdp")[: array.ndim])
            return jax.device_put(np.array(array), jax.NamedSharding(mesh, spec))

        return jax.tree.map(split, nnx.state(actor))

    graph, params = nnx.graphdef(new), shard(new)
    actor = nnx.merge(graph, shard(make_actor()))
    with jax.set_mesh(mesh):
        rollout = make_rollout(actor, mesh)
        rollout.generate(PROMPTS * 2, CONFIG)
        with jax.transfer_guard_host_to_device("disallow_explicit"), assert_no_recompile():
            rollout.update_params(params)
        output = rollout.generate(PROMPTS * 2, CONFIG)
    assert mismatch(new, output) < 1e-4
    engines = rollout._replicas._engines
    assert [(engine.plan.tp, engine.stats.forks) for engine in engines] == [(2, 2)] * 2


def test_the_trainer_gets_all_the_memory_back_and_may_donate_its_own():
    def live_bytes():
        return sum(array.nbytes for array in jax.live_arrays())

    actor, new = make_actor(), make_actor(seed=1)
    make_rollout(actor).generate(PROMPTS * 2, CONFIG)
    gc.collect()
    params, before = jax.tree.map(jnp.copy, nnx.state(new)), live_bytes()
    rollout = make_rollout(actor)
    rollout.generate(PROMPTS * 2, CONFIG)
    assert live_bytes() > before + 100_000
    rollout.release_for_training()
    assert live_bytes() < before + 1000
    with pytest.raises(kvjax.KVJaxError, match="update_params"):
        rollout.generate(PROMPTS, CONFIG)
    with assert_no_recompile():
        rollout.update_params(params)
        for array in jax.tree.leaves(params):
            array.delete()
        rollout.restore_after_training()
        output = rollout.generate(PROMPTS * 2, CONFIG)
    assert mismatch(new, output) < 1e-4


@pytest.mark.parametrize("seed", [int, jax.random.key, jax.random.PRNGKey])
def test_a_seed_repeats_the_run_but_no_call_repeats_another(seed):
    def run(number):
        config = dataclasses.replace(CONFIG, seed=seed(number))
        rollout = make_rollout(make_actor(), config=config)
        return [row for _ in range(2) for row in tokens_of(rollout.generate(PROMPTS * 2, config))]

    assert run(3) == run(3)
    assert len({*run(3), *run(4)}) == 16


def test_token_prompts_stop_tokens_and_threads():
    rollout, greedy = make_rollout(make_actor()), dataclasses.replace(CONFIG, temperature=0)
    (tokens,) = rollout.generate(PROMPTS[1:], greedy).tokens
    end = tokens.tolist().index(tokens[3])
    config = dataclasses.replace(greedy, eos_tokens=[tokens[3]], return_logprobs=False)
    generate = functools.partial(rollout.generate, None, prompt_token_ids=[[BOS, 20, 21, 22]])
    with ThreadPoolExecutor(4) as pool:
        for output in pool.map(generate, [config] * 8):
            assert tokens_of(output) == [tuple(tokens[: end + 1])]
            assert (output.text, output.logprobs) == ([Numbers().decode(tokens[:end])], None)
            assert output.left_padded_prompt_tokens.tolist() == [[PAD] * 8 + [BOS, 20, 21, 22]]
            assert output.prompt_lengths.tolist() == [4]


def test_float32_weights_can_roll_out_in_bfloat16():
    actor, config = make_actor(), dataclasses.replace(CONFIG, data_type=jnp.bfloat16)
    output = make_rollout(actor, config=config, max_running_requests=1).generate(PROMPTS, config)
    assert 1e-4 < mismatch(actor, output) < 0.2


def test_what_cannot_run_is_refused_at_the_start():
    actor = make_actor()
    for change in [{"beam_size": 2}, {"num_logprobs": 5}, {"tensor_parallel_size": 2}]:
        with pytest.raises(kvjax.KVJaxError, match=next(iter(change))):
            make_rollout(actor, config=dataclasses.replace(CONFIG, **change))
    for options in [{"tp": 2}, {"memroy": "1GiB"}, {"context_len": 0}, {"page_size": 0}]:
        with pytest.raises(kvjax.InvalidArgumentError, match=next(iter(options))):
            make_rollout(actor, **options)
    for other in [nnx.Linear(1, 1, rngs=nnx.Rngs(0)), make_actor(num_experts=2)]:
        with pytest.raises(kvjax.UnsupportedError, match="none of them"):
            make_rollout(other)
    provider = qwix.LoraProvider(module_path=".*q_proj", rank=2, alpha=2)
    with jax.set_mesh(make_mesh()):
        lora = qwix.apply_lora_to_model(
            actor, provider, rngs=nnx.Rngs(0), **actor.get_model_input()
        )
    with pytest.raises(kvjax.UnsupportedError, match="LoRA"):
        make_rollout(lora)


def test_a_refused_call_changes_nothing():
    actor = make_actor()
    rollout = make_rollout(actor)
    for prompts, cause in [(["5 " * 12], "kv_cache_size"), (["5", "64"], "vocabulary")]:
        with pytest.raises(kvjax.InvalidArgumentError, match=cause):
            rollout.generate(prompts, CONFIG)
    for other, cause in [({"num_layers": 1}, "lack"), ({"hidden_dim": 32}, "do not fit")]:
        with pytest.raises(kvjax.InvalidArgumentError, match=cause):
            rollout.update_params(nnx.state(make_actor(seed=1, **other)))
    assert mismatch(actor, rollout.generate(PROMPTS, CONFIG)) < 1e-4


def test_an_answer_is_never_cut_short_by_the_cache():
    config = dataclasses.replace(CONFIG, eos_tokens=[VOCAB])
    with pytest.raises(kvjax.CapacityError, match="max_total_tokens"):
        make_rollout(make_actor(), max_total_tokens=12).generate(PROMPTS[:1], config)
