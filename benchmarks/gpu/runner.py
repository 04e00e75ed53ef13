"""Compiles cases on all cores, and then times them with the card to one process at a time."""

import gc
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.gpu import peers, timing

_COMPILE_SECONDS = 300


def run_cases(cases: list[Any], case_seconds: float = 300) -> Iterator[dict[str, Any]]:
    """Each case's result. One that fails or hangs gives an "error", and the others go on."""
    count = min(len(cases), max(len(os.sched_getaffinity(0)) - 1, 1), 16)
    context, workers = multiprocessing.get_context("spawn"), []
    for index in range(count):
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(cases[index::count], theirs), daemon=True)
        process.start()
        theirs.close()
        workers.append((process, ours, cases[index::count]))
    compiled = [_receive(pipe, _COMPILE_SECONDS) for _, pipe, _ in workers]
    for (process, pipe, own), result in zip(workers, compiled, strict=True):
        for case in own:
            if "lost" not in result:
                pipe.send("run")
                result = _receive(pipe, case_seconds)
            yield {"group": case.group, "name": case.name, **result}
        process.kill()
        process.join()


def _receive(pipe: Connection, seconds: float) -> dict[str, Any]:
    try:
        if pipe.poll(seconds):
            return pipe.recv()
    except EOFError:
        return {"lost": True, "error": "Its process died."}
    return {"lost": True, "error": f"Its process gave no answer in {seconds} s."}


def _work(cases: list[Any], pipe: Connection) -> None:
    compiled = [_attempt(case.compile) for case in cases]
    timing.warm_up()
    peers.flash_attention()
    pipe.send({})
    for case, steps in zip(cases, compiled, strict=True):
        pipe.recv()
        result = steps if "error" in steps else _attempt(case.run, steps)
        gc.collect()
        _attempt(torch.cuda.empty_cache)
        pipe.send(result)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception:
        return {"error": traceback.format_exc(limit=-4)}
