"""`kvjax generate`: run the reference engine on some prompts."""

import contextlib
import dataclasses
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import platformdirs
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

import kvjax
from kvjax.cli import demo
from kvjax.planning.sizes import format_bytes

if TYPE_CHECKING:
    from kvjax.engine import Engine, Llama, Request, Sampling, Tokenizer


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


@contextlib.contextmanager
def _explain_exhaustion() -> Iterator[None]:
    import jax

    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise kvjax.CapacityError(
            "The device is out of memory. Lower --memory or --max-step-tokens, or raise --tp. "
            + str(error).partition("\n")[0]
        ) from error


@_explain_exhaustion()
def generate(
    model: Annotated[str, _option("Model", "A hub id, a folder or a config.json.")] = demo.MODEL,
    revision: Annotated[str | None, _option("Model", "A branch, tag or commit on the hub.")] = None,
    dtype: Annotated[
        str | None, _option("Model", "float32 (the default on CPU), bfloat16 or float16.")
    ] = None,
    random_weights: Annotated[
        bool, _option("Model", "Read only the config. A prompt's bytes are its tokens.")
    ] = False,
    tp: Annotated[int, _option("Model", "Devices that split the heads.", min=1)] = 1,
    prompt: Annotated[
        list[str] | None, _option("Prompts", "A prompt; repeat it for several. Default: a demo.")
    ] = None,
    system: Annotated[str | None, _option("Prompts", "A system prompt for all of them.")] = None,
    raw: Annotated[bool, _option("Prompts", "Skip the chat template.", "--raw")] = False,
    max_new_tokens: Annotated[int, _option("Sampling", "The longest answer.")] = 64,
    temperature: Annotated[float, _option("Sampling", "0 is greedy.")] = 0.0,
    top_k: Annotated[
        int | None, _option("Sampling", "How many of the likeliest tokens to draw from.")
    ] = None,
    top_p: Annotated[float, _option("Sampling", "The share of probability to draw from.")] = 1.0,
    samples: Annotated[int, _option("Sampling", "Answers for each prompt.")] = 1,
    seed: Annotated[int | None, _option("Sampling", "Makes sampling repeatable.")] = None,
    draft_tokens: Annotated[int, _option("Sampling", "Tokens to guess from n-grams.", min=0)] = 0,
    kv_dtype: Annotated[
        str | None, _option("Cache", "Such as bf16, fp8_e4m3 or fp4. Default: the model's.")
    ] = None,
    memory: Annotated[
        str | None, _option("Cache", "A cap on the pool, such as 2GiB. Default: what is free.")
    ] = None,
    page_size: Annotated[int, _option("Cache", "Tokens in a page.", min=1)] = 16,
    max_running_requests: Annotated[int, _option("Cache", "The largest batch.")] = 64,
    max_step_tokens: Annotated[
        int | None, _option("Cache", "The prefill chunk. Default: 256 on CPU, else 2048.")
    ] = None,
    prefix_cache: Annotated[bool, _option("Cache", "Reuse KV across requests.")] = True,
    host_cache: Annotated[
        str | None, _option("Cache", "Host memory for evicted prefixes.", metavar="SIZE")
    ] = None,
    storage: Annotated[
        str | None, _option("Cache", "Where to keep prefixes between runs.", metavar="DIR_OR_URL")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Generate text with a Llama, Mistral or Qwen model."""
    console = Console(stderr=True, markup=False, highlight=False)
    try:
        from kvjax import engine as lib  # Not at the top, so that the other commands need no JAX.
    except ImportError as error:
        raise kvjax.UnsupportedError(
            f"The engine needs a Flax and a JAX that work together: {error}. "
            "Upgrade Flax, or install kvjax again to get a JAX that it accepts."
        ) from error

    sampling = lib.Sampling(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        n=samples,
        seed=seed,
    )
    if prompt is None:
        prompt, system = list(demo.QUESTIONS), demo.SYSTEM if system is None else system
    _keep_compiled_steps()
    mesh = _mesh(tp)
    files = kvjax.ModelFiles(model, revision=revision)
    tokenizer = None if random_weights else lib.Tokenizer(files)
    prompts = [_encode(tokenizer, text, system, raw) for text in prompt]
    with console.status(f"Loading {model}"):
        llama = (lib.random_model if random_weights else lib.load_model)(
            files, dtype=dtype, mesh=mesh
        )
    if tokenizer is None:
        prompts = [[token % llama.config.vocab_size for token in ids] for ids in prompts]
    else:
        sampling = dataclasses.replace(sampling, stop_ids=tokenizer.stop_ids)
    plan = _plan(
        llama,
        [len(ids) + max_new_tokens + draft_tokens for ids in prompts] * samples,
        memory=memory,
        page_size=page_size,
        max_running_requests=max_running_requests,
        max_step_tokens=max_step_tokens,
        kv_dtype=kv_dtype or ("auto" if llama.config.spec.declared_kv_dtype else llama.dtype),
        num_draft_tokens=draft_tokens,
        tp=tp,
        reuse=prefix_cache,
        staging_memory=0 if host_cache is None and storage is None else None,
    )
    engine = _engine(llama, plan, mesh, host_cache, storage)
    requests, timing = _run(engine, prompts, sampling, console)
    result = _result(engine, requests, tokenizer) | timing
    if as_json:
        print(json.dumps(result))
    else:
        _print([text for text in prompt for _ in range(samples)], result)


def _keep_compiled_steps() -> None:
    """Turn on JAX's compilation cache, unless the user has chosen its place or turned it off."""
    import jax

    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is None and settings["jax_enable_compilation_cache"]:
        folder = platformdirs.user_cache_path("kvjax") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", 1 << 30)


def _mesh(tp: int) -> Any:
    import jax

    if tp > jax.device_count():
        raise kvjax.InvalidArgumentError(
            f"--tp {tp} needs {tp} devices, and JAX sees {jax.device_count()}. To try it on CPU, "
            f"set JAX_NUM_CPU_DEVICES={tp}."
        )
    return jax.make_mesh((tp,), ("tp",), (jax.sharding.AxisType.Auto,)) if tp > 1 else None


def _encode(tokenizer: "Tokenizer | None", text: str, system: str | None, raw: bool) -> list[int]:
    if not text:
        raise kvjax.InvalidArgumentError("A prompt is empty. Give --prompt some text.")
    joined = f"{system}\n\n{text}" if system else text
    if tokenizer is None:
        return list(joined.encode(errors="replace"))
    if raw:
        return tokenizer.encode(joined)
    messages = [{"role": "system", "content": system}] if system else []
    return tokenizer.encode_chat([*messages, {"role": "user", "content": text}])


def _plan(model: "Llama", lengths: list[int], **options: Any) -> "kvjax.Plan":
    """Plan no more pages, rows or step tokens than sequences of these lengths can use."""
    import jax

    spec, page_size = model.config.spec, options["page_size"]
    needed = sum(-(-min(length, spec.context_len) // page_size) * page_size for length in lengths)
    options["max_running_requests"] = min(options["max_running_requests"], len(lengths))
    if options["max_step_tokens"] is None:
        options["max_step_tokens"] = min(needed, 256 if jax.default_backend() == "cpu" else 2048)
    if options["memory"] is None:
        options["mem_fraction_static"] = 0.88  # Of the device's memory, which `plan` then reads.
    return kvjax.plan(spec, max_total_tokens=needed, checkpoints_in_step=True, **options)


def _engine(
    model: "Llama",
    plan: "kvjax.Plan",
    mesh: Any,
    host_cache: str | None,
    storage: str | None,
) -> "Engine":
    from kvjax.engine import Engine, weight_version

    version = "" if storage is None else weight_version(model)
    manager = kvjax.CacheManager(plan, weight_version=version)
    cache = kvjax.KVCache.create(plan, mesh=mesh)
    if host_cache is None and storage is None:
        return Engine(model, cache, manager)
    # No request here has a deadline, so take all that the store has, however little or slow.
    tiers = kvjax.Tiers(
        manager,
        cache,
        host_memory=host_cache,
        storage=storage,
        prefetch_policy="wait_complete",
        prefetch_threshold=1,
        load_threshold=1,
    )
    return Engine(model, cache, manager, tiers=tiers)


def _run(
    engine: "Engine", prompts: Sequence[list[int]], sampling: "Sampling", console: Console
) -> tuple[list["Request"], dict[str, float]]:
    """Run the prompts behind a progress bar, and time the steps."""
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    stats, rates, start = engine.stats, [], time.perf_counter()
    try:
        requests = [request for ids in prompts for request in engine.submit(ids, sampling)]
        with Progress(*columns, console=console, transient=console.is_terminal) as progress:
            task = progress.add_task("Compiling", total=len(requests))
            while engine.busy:
                before, began = stats.generated_tokens, time.perf_counter()
                engine.step()
                if stats.generated_tokens > before:
                    rates.append((stats.generated_tokens - before, time.perf_counter() - began))
                text = (
                    f"{stats.computed_tokens} tokens computed, {stats.generated_tokens} generated"
                )
                done = sum(request.finish_reason is not None for request in requests)
                progress.update(task, completed=done, description=text)
        seconds = time.perf_counter() - start
        if engine.tiers:
            engine.cache = engine.tiers.flush(engine.cache)
    finally:
        if engine.tiers:
            engine.tiers.close()
    # The median leaves out the steps that compiled.
    rate = statistics.median([count / duration for count, duration in rates] or [0.0])
    return requests, {"seconds": seconds, "decode_tokens_per_second": rate}


def _result(
    engine: "Engine", requests: list["Request"], tokenizer: "Tokenizer | None"
) -> dict[str, Any]:
    import jax

    outputs = [
        {
            "prompt_ids": request.prompt_ids.tolist(),
            "token_ids": request.token_ids,
            "text": tokenizer.decode(request.token_ids) if tokenizer else "",
            "cached_tokens": request.cached_tokens,
            "finish_reason": request.finish_reason,
        }
        for request in requests
    ]
    return {
        "outputs": outputs,
        "prompt_tokens": sum(len(request.prompt_ids) for request in requests),
        "cached_tokens": sum(request.cached_tokens for request in requests),
        **dataclasses.asdict(engine.stats),
        "total_bytes": engine.plan.total_bytes,
        "max_total_tokens": engine.plan.max_total_tokens,
        "kv_dtype": engine.plan.kv_dtype,
        "device": jax.local_devices()[0].device_kind,
        "backends": engine.backends(),
    }


def _print(prompts: list[str], result: dict[str, Any]) -> None:
    for prompt, output in zip(prompts, result["outputs"], strict=True):
        typer.secho(f"> {prompt}", bold=True)
        typer.echo(output["text"].strip() or output["token_ids"])
        if output["finish_reason"] == "pool":
            typer.echo("[Cut short: the pool is full. Raise --memory.]")
        typer.echo()
    cached, total = result["cached_tokens"], result["prompt_tokens"]
    kernels = (f"{op}: {'+'.join(names)}" for op, names in result["backends"].items())
    typer.echo(
        f"Reused   {cached:,} of {total:,} prompt tokens ({cached / total:.0%})\n"
        f"Memory   {format_bytes(result['total_bytes'])} for {result['max_total_tokens']:,} tokens "
        f"of {result['kv_dtype']} KV on {result['device']}\n"
        f"Speed    {result['decode_tokens_per_second']:,.0f} tokens/s in the median step; "
        f"{result['generated_tokens']:,} tokens in {result['seconds']:.1f} s with compilation\n"
        f"Kernels  {', '.join(kernels)}"
    )
