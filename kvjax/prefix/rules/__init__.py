"""A rule for each retention: all that the host does differently for it."""

import itertools
from collections.abc import Callable, Sequence

from kvjax.planning.plans import Group
from kvjax.planning.retention import Scope
from kvjax.prefix.arenas import Arena
from kvjax.prefix.rules.base import Context, Rule
from kvjax.prefix.rules.paged import FullRule, LocalRule
from kvjax.prefix.rules.whole import EncoderRule, StateRule

_RULES: dict[Scope, Callable[..., Rule]] = {
    "full": FullRule,
    "local": LocalRule,
    "state": StateRule,
    "encoder": EncoderRule,
}


def make_rules(groups: Sequence[Group], arenas: Sequence[Arena], context: Context) -> list[Rule]:
    """One rule for each run of groups that have the same retention and arena."""
    rules: list[Rule] = []
    first = 0
    for (retention, arena), run in itertools.groupby(groups, lambda g: (g.retention, g.arena)):
        served = range(first, first := first + len(list(run)))
        rules.append(_RULES[retention.scope](len(rules), served, retention, arenas[arena], context))
    return rules
