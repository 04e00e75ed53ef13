"""The public API is supported for good, so a change to it has to be made on purpose.

After adding to it, run `python -m tests.test_api` to write `api.txt` again. A line that disappears
from that file is a break, unless it only gained optional parameters.
"""

import enum
import importlib
import inspect
import re
from pathlib import Path

import pytest

PINNED = Path(__file__).with_name("api.txt")
MODULES = [
    "kvjax",
    "kvjax.engine",
    "kvjax.integrations.sglang_jax",
    "kvjax.integrations.tunix",
    "kvjax.manager",
    "kvjax.pallas",
    "kvjax.testing",
    "kvjax.tiers",
    "kvjax.torch_compat",
]
MADE_BY_KVJAX = {
    "Batch", "Bucket", "KVPages", "Llama", "Request", "StepInputs", "TinyStep", "DevicePages",
    "PageEvent", "GroupStats", "KVCache", "Lease", "Loan", "MHATokenToKVPool",
    "MLATokenToKVPool", "NSATokenToKVPool", "DoubleSparseTokenToKVPool", "MambaPool", "Plan",
    "ReqToTokenPool", "Sequence", "Stats", "Step", "TierStats", "TorchBatch", "TorchKVCache",
}  # fmt: skip
"""Users get these from a function or a `create` method, so their constructors are not public."""
INTERNAL = {
    "Batch": "checkpoint_lens checkpoint_slots counts draft_slots in_step placement rows shared "
    "stamp state_slots",
    "Bucket": "has_encoder has_trees num_copies num_entries num_moves num_states num_tables owner "
    "num_checkpoints shares_prefixes state_span",
    "CacheManager": "free_pages step_log",
    "Format": "default_top_k describe fields heads is_kv is_state shard with_options",
    "KVCache": "placement record",
    "KVPages": "encode head_width holds_bits is_latent layout locate pack",
    "Plan": "all_buckets allows_trees lists_all_buckets num_tables routes stored_routes "
    "allocated_pools pool_stripes table_shape_of",
    "Role": "inputs is_attached spans_tokens",
    "RecurrentState": "tensors",
    "Retention": "chunk is_encoder is_full is_local is_paged is_state order pages_in_decode scope "
    "window",
    "Step": "begun_in_torch is_prepared number plan",
    "Storage": "takes_dates",
    "TorchBatch": "inputs record",
    "TorchKVCache": "memory",
    "TorchPages": "record with_record",
    "StepInputs": "field packed unpack",
    "Pool": "kernels layout",
    "ReqToTokenPool": "kernels",
}
"""Members that kvjax's own packages share. `docs/api.md` lists them as unsupported."""


def signature(function):
    """Names, kinds and defaults. Annotations print differently from one JAX to the next."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return re.sub(r"<(?:function|class) '?([\w.<>]+)[^,)]*>", r"\1", str(inspect.Signature(bare)))


def is_ours(value):
    return getattr(value, "__module__", "").startswith("kvjax")


def describe_class(name, cls):
    if issubclass(cls, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in cls.__bases__)}"
        return
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in cls)
    elif cls.__name__ not in MADE_BY_KVJAX:
        yield name + ("(text)" if issubclass(cls, str) else signature(cls))
    ours = [base for base in cls.__mro__ if is_ours(base)]
    members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    members -= {each for base in ours for each in INTERNAL.get(base.__name__, "").split()}
    for member in sorted(member for member in members if not member.startswith("_")):
        value = getattr(cls, member, None)
        if inspect.isroutine(value) and is_ours(value):
            yield f"{name}.{member}{signature(value)}"
        elif not isinstance(value, enum.Enum):
            yield f"{name}.{member}"


def describe(module_name):
    module, top = importlib.import_module(module_name), importlib.import_module("kvjax")
    for short in sorted(module.__all__):
        name, value = f"{module_name}.{short}", getattr(module, short)
        if module is not top and short in top.__all__ and name != "kvjax.torch_compat.attend":
            assert value is getattr(top, short), f"{short} means two things"
            yield f"{name} is kvjax.{short}"
        elif inspect.isclass(value):
            yield from describe_class(name, value)
        else:
            yield name + (signature(value) if is_ours(value) else "")


@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures_are_as_pinned(module):
    if module == "kvjax.torch_compat":
        pytest.importorskip("transformers")
    sections = dict(part.split("\n", 1) for part in PINNED.read_text().split("# ")[1:])
    assert list(describe(module)) == sections[module].strip().splitlines()


def test_the_manual_lists_every_public_name():
    page = (PINNED.parents[1] / "docs" / "api.md").read_text()
    pattern = "|".join(map(re.escape, sorted(MODULES, reverse=True)))
    names = set(re.findall(rf"^(?:{pattern})\.(\w+)", PINNED.read_text(), re.MULTILINE))
    assert [name for name in sorted(names) if f"`{name}`" not in page] == []
    assert [each for each in " ".join(INTERNAL.values()).split() if f"`{each}`" not in page] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join("\n".join([f"# {name}", *describe(name), ""]) for name in MODULES))
