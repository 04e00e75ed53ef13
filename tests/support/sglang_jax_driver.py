"""Runs a job on sglang-jax with kvjax installed. It ends its own children, so it is a process."""

import json
import os
import sys
from pathlib import Path

from kvjax.integrations import sglang_jax


def spied(owner, name, calls):
    original = getattr(owner, name)

    def spy(*args, **kwargs):
        calls[name] = calls.get(name, 0) + 1
        return original(*args, **kwargs)

    setattr(owner, name, spy)


def main(folder):
    sglang_jax.install()
    from sgl_jax.srt.entrypoints.engine import Engine

    import kvjax
    from kvjax.integrations.sglang_jax import attention

    job, calls, results = json.loads((folder / "job.json").read_text()), {}, []
    spied(kvjax.RadixCache, "evict", calls)
    spied(kvjax.PagedTokenToKVPoolAllocator, "free", calls)
    spied(attention, "paged_attention", calls)
    with Engine(model_path=str(folder), **job["engine"]) as engine:
        for prompts in job["rounds"]:
            if not prompts:
                engine.loop.run_until_complete(engine.async_flush_cache())
                continue
            for each in engine.generate(input_ids=prompts, sampling_params=job["sampling"]):
                results.append([each["output_ids"], each["meta_info"]["cached_tokens"]])
        (folder / "result.json").write_text(json.dumps({"results": results, "calls": calls}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    os._exit(0)  # The scheduler's threads never end.
