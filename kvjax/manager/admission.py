"""Checks on a request, before it gets a row."""

from collections.abc import Iterable

from kvjax.errors import InvalidArgumentError
from kvjax.manager import lookahead
from kvjax.manager.sequences import Identity
from kvjax.planning.limits import MAX_INDEX, check_int
from kvjax.planning.plans import Plan
from kvjax.prefix.identity import Content, EncoderInput, Label, check_content, namespace, page_marks

_PLAIN = Identity(namespace(None, None, None), (), {}, 0, 0)


class Admission:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._has_encoder = any(group.retention.kind == "encoder" for group in plan.groups)
        self._longest_accepted, self._is_causal = 0, plan.causal

    def identity(
        self,
        num_tokens: int,
        salt: Label,
        adapter: Label,
        content: Iterable[Content],
        encoder: EncoderInput | None,
        priority: int,
    ) -> Identity:
        if self._has_encoder and encoder is None:
            raise InvalidArgumentError("This model attends to an encoder: pass encoder=.")
        if encoder is not None and not self._has_encoder:
            raise InvalidArgumentError("This model has no cross attention, so it takes no encoder.")
        is_plain = salt is adapter is encoder is None and type(priority) is int and priority == 0
        if is_plain and type(content) is tuple and not content and self._is_causal:
            return _PLAIN
        name = namespace(salt, adapter, encoder)
        priority = check_int("priority", priority, -MAX_INDEX, MAX_INDEX)
        identity = Identity(name, (), {}, int(encoder.num_tokens) if encoder else 0, priority)
        if identity.encoder_len > self.plan.max_encoder_len:
            raise InvalidArgumentError(
                f"An encoder output of {identity.encoder_len} tokens exceeds the plan's "
                f"{self.plan.max_encoder_len}."
            )
        identity = self.with_content(identity, content, 0, num_tokens)
        return identity if self._is_causal else self.with_prompt(identity, num_tokens)

    def with_prompt(self, identity: Identity, num_tokens: int) -> Identity:
        """The identity of a request whose first `num_tokens` all attend to each other."""
        lookahead.check_fits([(0, num_tokens)], self.plan.max_step_tokens)
        return identity._replace(spans=((0, num_tokens),))

    def with_content(
        self, identity: Identity, content: Iterable[Content], start: int, end: int
    ) -> Identity:
        """The identity with more content, which must lie within the tokens `[start, end)`."""
        checked = check_content(content, start, end)
        if not checked:
            return identity
        new = marked(self.plan, identity, [*identity.content, *checked])
        if new.spans[: len(identity.spans)] != identity.spans:
            raise InvalidArgumentError(
                f"The image at token {start} touches the one before it, so the two attend to each "
                "other. Add both in one call."
            )
        lookahead.check_fits(new.spans, self.plan.max_step_tokens)
        return new

    def check_length(self, num_tokens: int, encoder_len: int) -> None:
        """Refuse a prompt that could not run even with the pool to itself."""
        if 0 < num_tokens <= self._longest_accepted and not encoder_len:
            return
        plan = self.plan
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
                    f"A prompt of {num_tokens} tokens needs {count} pages of {arena.name!r}, and "
                    f"the whole pool has {arena.num_pages - 1}. Shorten it or plan more memory."
                )
        self._longest_accepted = max(self._longest_accepted, num_tokens)


def marked(plan: Plan, identity: Identity, content: list[Content]) -> Identity:
    images = []
    if plan.bidirectional_images and plan.causal:
        # A span's first page depends on all of its images, so it is marked with them all.
        images = lookahead.image_spans(content)
        identity = identity._replace(spans=tuple((each.start, each.end) for each in images))
    marks = page_marks([*content, *images], plan.page_size, plan.pair_keys)
    return identity._replace(content=tuple(content), marks=marks)
