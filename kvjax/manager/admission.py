"""Checks on a request, before it gets a row."""

from collections.abc import Iterable

import numpy as np

from kvjax.errors import InvalidArgumentError
from kvjax.manager import lookahead
from kvjax.planning.limits import MAX_INDEX, check_int
from kvjax.planning.plans import Plan, states_held
from kvjax.prefix.identity import (
    Content,
    EncoderInput,
    Identity,
    Label,
    check_content,
    namespace,
    page_marks,
)
from kvjax.prefix.keys import PrefixKey
from kvjax.prefix.tokens import Ints, as_int32
from kvjax.prefix.tree import Tree

_PLAIN = Identity(namespace(None, None, None), (), {}, 0, 0)


class Admission:
    """`lag` is that of `Sharing`: it decides how many window pages a sequence keeps."""

    def __init__(self, plan: Plan, tree: Tree, lag: int, reuse: bool) -> None:
        self.plan, self.tree, self.lag = plan, tree, lag
        self._longest_accepted, self._is_causal = 0, plan.causal
        self._states_held = states_held(reuse, plan.num_draft_tokens)

    def identity(
        self,
        num_tokens: int,
        salt: Label,
        adapter: Label,
        content: Iterable[Content],
        encoder: EncoderInput | None,
        priority: int,
    ) -> Identity:
        if self.tree.encoders and encoder is None:
            raise InvalidArgumentError("This model attends to an encoder: pass encoder=.")
        if encoder is not None and not self.tree.encoders:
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
        new = _marked(self.plan, identity, [*identity.content, *checked])
        if new.spans[: len(identity.spans)] != identity.spans:
            raise InvalidArgumentError(
                f"The image at token {start} touches the one before it, so the two attend to each "
                "other. Add both in one call."
            )
        lookahead.check_fits(new.spans, self.plan.max_step_tokens)
        return new

    def check_prompt(self, num_tokens: int) -> None:
        """What `check_length` can say without knowing more of the request."""
        self.check_length(num_tokens, _PLAIN)
        if not self._is_causal:
            self.check_length(num_tokens, self.with_prompt(_PLAIN, num_tokens))

    def check_length(self, num_tokens: int, identity: Identity) -> None:
        """Refuse a prompt that could not finish even with the pool to itself."""
        if 0 < num_tokens <= self._longest_accepted and not (
            identity.encoder_len or identity.spans
        ):
            return
        plan, size = self.plan, self.plan.page_size
        if not num_tokens:
            raise InvalidArgumentError("The prompt is empty: it needs at least one token.")
        if num_tokens > plan.context_len:
            raise InvalidArgumentError(
                f"A prompt of {num_tokens} tokens exceeds context_len={plan.context_len}."
            )
        # Steps of one token need the fewest pages, and of those the ones that start a page most.
        # A span cannot be split, so it is a step too.
        firsts, spans = np.arange(0, num_tokens, size), np.array(identity.spans, int).reshape(-1, 2)
        starts, ends = np.append(firsts, spans[:, 0]), np.append(firsts + 1, spans[:, 1])
        kept = np.maximum(starts - self.lag, 0) // size
        for arena in self.tree.arenas:
            needed = sum(
                rule.width * rule.columns_in_step(kept, ends, identity.encoder_len)
                for rule in self.tree.rules
                if rule.arena is arena
            )
            needed += sum(min(self._states_held, g.capacity) * g.span for g in arena.guests)
            if (most := int(np.max(needed))) > arena.free.capacity:
                raise InvalidArgumentError(
                    f"A prompt of {num_tokens} tokens needs {most} pages of {arena.name!r}, and "
                    f"the whole pool has {arena.free.capacity}. Shorten it or plan more memory."
                )
        self._longest_accepted = max(self._longest_accepted, num_tokens)


def whole_pages(
    token_ids: Ints, page_size: int, content: Iterable[Content], pair_keys: bool, has_images: bool
) -> PrefixKey:
    """The key of all that a request could publish, for those who have no sequence of it."""
    ids = as_int32(token_ids, "Token ids")
    checked = check_content(content, 0, len(ids))
    images = lookahead.image_spans(checked) if has_images else []
    marks = page_marks([*checked, *images], page_size, pair_keys)
    end = max(len(ids) - pair_keys, 0) // page_size
    if pair_keys:
        return PrefixKey.of_pairs(ids.tobytes(), 0, end, page_size, marks)
    return PrefixKey(ids.tobytes(), 0, end, 4 * page_size, marks)


def truncated(plan: Plan, identity: Identity, num_tokens: int) -> Identity:
    """The identity of a sequence's first `num_tokens`."""
    content = [item for item in identity.content if item.start < num_tokens]
    if plan.bidirectional_images:
        content = lookahead.cut_images(content, num_tokens)
    return with_shorter_prompt(plan, _marked(plan, identity, content), num_tokens)


def with_shorter_prompt(plan: Plan, identity: Identity, num_tokens: int) -> Identity:
    """If the prompt attends both ways, let it end at `num_tokens` at the latest."""
    if plan.causal:
        return identity
    return identity._replace(spans=((0, min(identity.spans[0][1], num_tokens)),))


def _marked(plan: Plan, identity: Identity, content: list[Content]) -> Identity:
    """The identity with this content in place of its own."""
    images = []
    if plan.bidirectional_images and plan.causal:
        # A span's first page depends on all of its images, so it is marked with them all.
        images = lookahead.image_spans(content)
        identity = identity._replace(spans=tuple((each.start, each.end) for each in images))
    marks = page_marks([*content, *images], plan.page_size, plan.pair_keys)
    return identity._replace(content=tuple(content), marks=marks)
