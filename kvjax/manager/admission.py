"""Checks on a request, before it gets a row."""

from collections.abc import Iterable

from kvjax.errors import InvalidArgumentError
from kvjax.manager.sequences import Identity, Sequence
from kvjax.planning.plans import Plan
from kvjax.prefix.identity import Content, EncoderInput, Label, check_content, namespace, page_marks
from kvjax.prefix.tokens import as_int


def check_identity(
    plan: Plan,
    num_tokens: int,
    salt: Label,
    adapter: Label,
    content: Iterable[Content],
    encoder: EncoderInput | None,
    priority: int,
) -> Identity:
    name = namespace(salt, adapter, encoder)
    has_encoder = plan.buckets[0].has_encoder
    if has_encoder and encoder is None:
        raise InvalidArgumentError(
            "This model attends to an encoder: pass encoder=EncoderInput(…)."
        )
    if encoder is not None and not has_encoder:
        raise InvalidArgumentError("This model has no cross attention, so it takes no encoder=.")
    encoder_len = int(encoder.num_tokens) if encoder else 0
    if encoder_len > plan.max_encoder_len:
        raise InvalidArgumentError(
            f"An encoder output of {encoder_len} tokens exceeds the plan's {plan.max_encoder_len}."
        )
    identity = Identity(name, (), {}, encoder_len, as_int(priority, "priority", None))
    checked = check_content(content, 0, num_tokens)
    return marked(plan, identity, checked) if checked else identity


def marked(plan: Plan, identity: Identity, content: list[Content]) -> Identity:
    marks = page_marks(content, plan.page_size, plan.pair_keys)
    return identity._replace(content=tuple(content), marks=marks)


def with_content(plan: Plan, seq: Sequence, content: Iterable[Content], end: int) -> Identity:
    """The sequence's identity with more content, which lies in the ids that it is about to get."""
    checked = check_content(content, seq.num_tokens, end)
    identity = seq._identity
    return marked(plan, identity, [*identity.content, *checked]) if checked else identity


def check_prompt(plan: Plan, num_tokens: int, encoder_len: int) -> None:
    """Refuse a prompt that could not run even with the pool to itself."""
    if not num_tokens:
        raise InvalidArgumentError("The prompt is empty: it needs at least one token.")
    if num_tokens > plan.context_len:
        raise InvalidArgumentError(
            f"A prompt of {num_tokens} tokens exceeds context_len={plan.context_len}."
        )
    needed = [0] * len(plan.arenas)
    for group in plan.groups:
        kind, span = group.retention.kind, group.retention.num_tokens
        length = encoder_len if kind == "encoder" else min(num_tokens, span or num_tokens)
        needed[group.arena] += 1 if kind == "state" else -(-length // plan.page_size)
    for arena, count in zip(plan.arenas, needed, strict=True):
        if count >= arena.num_pages:
            raise InvalidArgumentError(
                f"A prompt of {num_tokens} tokens needs {count} pages of {arena.name!r}, and the "
                f"whole pool has {arena.num_pages - 1}. Shorten it or plan more memory."
            )
