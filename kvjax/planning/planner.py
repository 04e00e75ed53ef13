"""Turns a model, a budget and options into a `Plan`."""

import dataclasses
import logging
import math
from typing import Any

from kvjax.errors import InvalidArgumentError, PlanError, UnsupportedError
from kvjax.planning.buckets import record_size
from kvjax.planning.dtypes import NUMBER_FORMATS, number_format
from kvjax.planning.grouping import Stage, arrange
from kvjax.planning.layers import LayerSpec
from kvjax.planning.layout import PoolLayout, pool_layout, table_shape
from kvjax.planning.limits import MAX_BYTES, MAX_INDEX
from kvjax.planning.options import PlanOptions
from kvjax.planning.plans import Arena, Plan, states_held
from kvjax.planning.sizes import format_bytes
from kvjax.planning.sizing import FEW_REQUESTS, Counts, Sizer, largest
from kvjax.planning.spec import ModelSpec
from kvjax.planning.stripes import Stripes, stripe

_log = logging.getLogger("kvjax.plan")

TABLE_SHARE = 20
"""Unless `max_running_requests` is given, the pages get this many bytes per byte of table."""
SPARE_COLUMNS = 4
"""Positions past the context, for steps that are prepared before the last one's tokens arrive."""


def plan(spec: ModelSpec, memory: int | str | None = None, **options: Any) -> Plan:
    """Plan a cache without looking at any device. The options are those of `kvjax.plan`."""
    return Planner(spec, PlanOptions.parse({"memory": memory, **options}, spec)).solve()


class Planner:
    """Finds the most memory that the sizing rules may divide, such that the whole plan fits."""

    def __init__(self, spec: ModelSpec, options: PlanOptions) -> None:
        self.spec, self.options = spec, options
        self.draft = _draft_spec(spec, options)
        is_auto = isinstance(options.kv_dtype, str) and options.kv_dtype == "auto"
        self.number = number_format(_auto_dtype(spec) if is_auto else options.kv_dtype)
        self.context_len = options.context_len or spec.context_len
        self.max_encoder_len = _encoder_len(spec, options)
        fixed = (
            options.swa_full_tokens_ratio,
            options.max_window_tokens,
            options.max_encoder_tokens,
        )
        self.stages = arrange(
            [_adapt(layer, options) for layer in spec.layers],
            [_adapt(layer, options) for layer in self.draft.layers] if self.draft else [],
            self.number,
            tp=options.tp,
            pp=options.pp,
            share=not any(fixed),
        )
        self.groups = self.stages[0].groups
        self.scopes = [group.retention.scope for group in self.groups]
        if options.batch_invariant and "state" in self.scopes:
            raise UnsupportedError(
                "batch_invariant does not cover recurrent layers, which round differently in "
                "prefill and in decode. Plan this model without it."
            )
        self.layouts = [self._smallest_layouts(stage) for stage in self.stages]
        self.stripes = {} if options.keeps_states_apart else self._stripes()
        """By arena, for those whose states lie in pages of KV."""
        self.sizers = list(map(self._sizer, self.stages, self.layouts))

    def solve(self) -> Plan:
        budget = self.options.budget_bytes
        if budget is None and self.options.max_total_tokens is None:
            raise InvalidArgumentError("Give memory, max_total_tokens or both.")
        limit = (MAX_BYTES if budget is None else budget) - (self.options.staging_memory or 0)
        usable = largest(max(0, limit), lambda usable: self._fits(self.counts(usable), limit))
        counts = self.counts(usable)
        if not _is_viable(counts):
            counts = self._smallest_counts()
        if not self._fits(counts, limit):
            raise self._shortfall(counts, limit)
        wanted = self.options.max_total_tokens
        if budget is None and wanted and counts.num_tokens <= wanted - self.options.page_size:
            self._check_addressable(wanted)
        result = self._build(counts)
        _warn_of_surprises(result, self.options)
        return result

    def counts(self, usable: int) -> Counts:
        """What every stage can hold in `usable` bytes of pages."""
        stages = [sizer.counts(usable) for sizer in self.sizers]
        allowed = {counts.num_requests for counts in stages}
        if len(allowed) > 1:
            stages = [sizer.counts(usable, min(allowed)) for sizer in self.sizers]
        return Counts(
            min(counts.num_tokens for counts in stages),
            min(counts.num_requests for counts in stages),
            tuple(map(min, zip(*(counts.units for counts in stages), strict=True))),
        )

    def _smallest_layouts(self, stage: Stage) -> list[PoolLayout]:
        return self._layouts(stage, [2] * len(self.groups))

    def _layouts(self, stage: Stage, arena_pages: list[int]) -> list[PoolLayout]:
        return [
            pool_layout(
                pool.contents.format,
                num_layers=pool.num_layers,
                num_pages=arena_pages[pool.arena],
                page_size=self.options.page_size,
                kv_dtype=pool.contents.number,
                platform=self.options.platform,
                name=pool.name,
                num_groups=pool.num_groups,
                tokens_per_row=pool.contents.tokens_per_row,
            )
            for pool in stage.pools
        ]

    def _stripes(self) -> dict[int, Stripes]:
        """Lay all states over the first pool of full attention, or none if one does not suit it."""
        # XLA would copy the pool if a state's write did not have to wait for attention's read.
        kinds = ({route.format.is_state for route in own.values()} for own in self.stages[0].routes)
        if "full" not in self.scopes or any(len(each) > 1 for each in kinds):
            return {}
        home, layouts = self.groups[self.scopes.index("full")].arena, self.layouts[0]
        pools, stripes = _pools_by_arena(self.stages[0]), {}
        for arena in (group.arena for group in self.groups if group.retention.is_state):
            states, kv = {index: layouts[index] for index in pools[arena]}, pools[home][0]
            if not (own := stripe(states, layouts[kv], home=home, pool=kv, tp=self.options.tp)):
                return {}
            stripes[arena] = own
        return stripes

    def _sizer(self, stage: Stage, layouts: list[PoolLayout]) -> Sizer:
        arena_bytes = [0] * len(self.groups)
        for pool, layout in zip(stage.pools, layouts, strict=True):
            arena_bytes[pool.arena] += -(
                -layout.page_bytes // (layout.page_size * layout.tokens_per_row)
            )
        for arena, stripes in self.stripes.items():
            arena_bytes[arena] = stripes.span * self.options.page_size * arena_bytes[stripes.home]
        return Sizer(
            self.options,
            [group.retention for group in self.groups],
            [arena_bytes[group.arena] for group in self.groups],
            self.context_len,
            self.max_encoder_len,
            is_compressed=any(layout.tokens_per_row > 1 for layout in layouts),
        )

    def _nominal_pages(self, counts: Counts) -> list[int]:
        """The pages of each arena, the reserved one included, if each kept its share for good."""
        pages = [1] * len(self.stages[0].arena_names)
        for group, scope, units in zip(self.groups, self.scopes, counts.units, strict=True):
            pages[group.arena] += units if scope == "state" else units // self.options.page_size
        return pages

    def _arena_pages(self, counts: Counts) -> list[int]:
        """Likewise, once the states' shares have gone to their home."""
        pages = self._nominal_pages(counts)
        for arena, stripes in self.stripes.items():
            pages[stripes.home] += (pages[arena] - 1) * stripes.span
        for arena, stripes in self.stripes.items():
            pages[arena] = 1 + (pages[stripes.home] - 1) // stripes.span
        return pages

    def _total_tokens(self, counts: Counts) -> int:
        """Where states share KV's arena, the tokens that fit beside those of one request."""
        options, pages = self.options, self._nominal_pages(counts)
        held = states_held(options.reuse, options.num_draft_tokens)
        spare = sum(max(0, pages[a] - 1 - held) * own.span for a, own in self.stripes.items())
        num_groups = sum(group.arena == self.groups[0].arena for group in self.groups)
        most = counts.num_tokens + spare // num_groups * options.page_size
        cap = options.max_total_tokens or most
        return min(most, cap - cap % options.page_size)

    def _table(self, counts: Counts) -> tuple[int, int, int]:
        """The number of running requests, and the rows and columns of a request table."""
        options = self.options
        spare = SPARE_COLUMNS + options.num_draft_tokens
        longest, num_requests = self.context_len, counts.num_requests
        if "full" in self.scopes:
            # A sequence cannot outgrow the pool, so a long context costs a small plan nothing.
            arena = self.groups[self.scopes.index("full")].arena
            longest = min(longest, (self._arena_pages(counts)[arena] - 1) * options.page_size)
        num_columns = -(-max(longest + spare, self.max_encoder_len) // options.page_size)
        tokens = [n for n, scope in zip(counts.units, self.scopes, strict=True) if scope != "state"]
        if options.max_running_requests is None and tokens:
            if self.stripes and options.max_total_tokens is None:
                num_requests = max(num_requests, self.sizers[0].short_requests(counts.units))
            row_bytes = 4 * len(tokens) * num_columns
            page_bytes = max(sizer.total_bytes(counts.units) for sizer in self.sizers)
            affordable = page_bytes // TABLE_SHARE // row_bytes
            most = min(
                max(FEW_REQUESTS, affordable),
                min(tokens) // options.page_size,
                MAX_INDEX // num_columns,
            )
            num_requests = min(num_requests, max(1, most))
        num_rows = num_requests + self._prealloc_rows(counts, num_requests)
        return num_requests, *table_shape(num_rows, num_columns, options.platform)

    def _prealloc_rows(self, counts: Counts, num_requests: int) -> int:
        """No more rows than states were set aside for, before the table limited the requests."""
        return min(map(self.sizers[0].prealloc_rows, (counts.num_requests, num_requests)))

    def _needed_bytes(self, counts: Counts) -> float:
        """The bytes on the fullest stage, or infinity if int32 cannot address them."""
        pages = self._arena_pages(counts)
        _, num_rows, num_columns = self._table(counts)
        num_tables = len(self.scopes) - self.scopes.count("state")
        most, slot_tables = 0, sum(pages[a] * own.span for a, own in self.stripes.items())
        entries = num_tables * num_rows * num_columns + slot_tables
        for stage, layouts in zip(self.stages, self.layouts, strict=True):
            total = 4 * (entries + record_size(self.options.platform))
            for pool, layout in zip(stage.pools, layouts, strict=True):
                if pages[pool.arena] * layout.num_layers * layout.page_size > MAX_INDEX:
                    return math.inf
                if pool.arena not in self.stripes:
                    total += dataclasses.replace(layout, num_pages=pages[pool.arena]).total_bytes
            most = max(most, total)
        return most

    def _fits(self, counts: Counts, budget: int) -> bool:
        return not _is_viable(counts) or self._needed_bytes(counts) <= budget

    def _check_addressable(self, num_tokens: int) -> None:
        slides = "local" in self.scopes
        if "full" in self.scopes or (slides and self.options.max_window_tokens is None):
            raise PlanError(
                f"max_total_tokens={num_tokens:,} needs more slots than the {MAX_INDEX:,} that "
                "int32 can address in one pool, over all its layers. Lower it."
            )

    def _smallest_counts(self) -> Counts:
        for power in range(MAX_BYTES.bit_length()):
            if _is_viable(self.counts(2**power)):
                too_few = largest(2**power, lambda usable: not _is_viable(self.counts(usable)))
                counts = self.counts(too_few + 1)
                if self._needed_bytes(counts) < math.inf:
                    return counts
                break
        raise PlanError(
            "With these options, whatever the memory, some group has no page, or more than the "
            f"{MAX_INDEX:,} slots that int32 can address. Check max_total_tokens, "
            "max_window_tokens, max_mamba_cache_size and the ratios."
        )

    def _shortfall(self, counts: Counts, limit: int) -> PlanError:
        """`limit` is what the budget leaves to the cache."""
        needed = int(self._needed_bytes(counts))
        remedies = ["give more memory", "use a smaller kv_dtype or page_size", "raise tp"]
        given = (
            "max_running_requests",
            "num_draft_tokens",
            "max_window_tokens",
            "max_mamba_cache_size",
            "staging_memory",
        )
        remedies += [f"lower {name}" for name in given if getattr(self.options, name)]
        if self.options.mem_fraction_static:
            remedies.append("raise mem_fraction_static")
        staging, short = self.options.staging_memory or 0, needed - limit
        beside = f" beside {format_bytes(staging)} of staging" if staging else ""
        return PlanError(
            f"The smallest cache for this model needs {format_bytes(needed)}{beside}, but the "
            f"budget is {format_bytes(limit + staging)}: {format_bytes(short)} ({short:,} bytes) "
            f"short. To make it fit, {', '.join(remedies[:-1])}, or {remedies[-1]}."
        )

    def _step_tokens(self, counts: Counts, num_requests: int) -> int:
        """A step's tokens need room in every group that holds the decoder's tokens."""
        pages = self._arena_pages(counts)
        arenas = [g.arena for g in self.groups if g.retention.is_paged]
        room = [(pages[a] - 1) // arenas.count(a) * self.options.page_size for a in arenas]
        # Recurrent state takes no room for tokens, so there the limit is merely generous.
        unpaged = max(self.context_len, min(self.context_len * num_requests, 1 << 20))
        default = min(room, default=unpaged)
        return self.options.max_step_tokens or default

    def _build(self, counts: Counts) -> Plan:
        options, has_states = self.options, "state" in self.scopes
        stage, pages = self.stages[options.pp_rank], self._arena_pages(counts)
        num_requests, num_rows, num_columns = self._table(counts)
        if num_rows * num_columns > MAX_INDEX:
            raise PlanError(
                f"A request table of {num_rows:,} rows and {num_columns:,} columns has more than "
                f"{MAX_INDEX:,} entries. Lower max_running_requests or context_len, or raise "
                "page_size."
            )
        pools, nominal = _pools_by_arena(stage), self._nominal_pages(counts)
        arenas = tuple(
            Arena(
                name, pages[i], pools[i], self.stripes.get(i), nominal[i] if self.stripes else None
            )
            for i, name in enumerate(stage.arena_names)
        )
        return Plan(
            page_size=options.page_size,
            context_len=self.context_len,
            max_running_requests=num_requests,
            max_total_tokens=self._total_tokens(counts),
            pools=tuple(self._layouts(stage, pages)),
            arenas=arenas,
            groups=stage.groups,
            routes=stage.routes,
            table_shape=(num_rows, num_columns),
            max_step_tokens=self._step_tokens(counts, num_requests),
            platform=options.platform,
            num_draft_tokens=options.num_draft_tokens,
            pair_keys=self.draft is not None if options.pair_keys is None else options.pair_keys,
            max_encoder_len=self.max_encoder_len,
            num_prealloc_rows=self._prealloc_rows(counts, num_requests),
            spec=self.spec,
            reuse=options.reuse,
            draft=self.draft,
            kv_dtype=self.number.name,
            tp=options.tp,
            dp=options.dp,
            pp=options.pp,
            pp_rank=options.pp_rank,
            budget_bytes=options.budget_bytes,
            staging_bytes=options.staging_memory,
            max_decode_steps=options.max_decode_steps,
            lists_all_buckets=options.max_step_tokens is not None,
            checkpoints_in_step=options.checkpoints_in_step and options.reuse and has_states,
            batch_invariant=options.batch_invariant,
        )


def _pools_by_arena(stage: Stage) -> list[tuple[int, ...]]:
    return [
        tuple(index for index, pool in enumerate(stage.pools) if pool.arena == arena)
        for arena in range(len(stage.arena_names))
    ]


def _warn_of_surprises(plan: Plan, options: PlanOptions) -> None:
    if plan.max_running_requests < (options.max_running_requests or 0) // options.dp:
        _log.warning(
            "There is recurrent state for only %d of the %d running requests asked for.",
            plan.max_running_requests,
            options.max_running_requests,
        )
    if plan.table_bytes > max(plan.total_bytes // 10, 2**24):
        _log.warning(
            "Request tables take %s of the cache's %s. Lower context_len or max_running_requests, "
            "or raise page_size.",
            format_bytes(plan.table_bytes),
            format_bytes(plan.total_bytes),
        )


def _is_viable(counts: Counts) -> bool:
    return min(counts.num_tokens, counts.num_requests, *counts.units) > 0


def _auto_dtype(spec: ModelSpec) -> str:
    if spec.declared_kv_dtype and spec.declared_kv_dtype not in NUMBER_FORMATS:
        raise UnsupportedError(
            f"The checkpoint declares a KV cache in {spec.declared_kv_dtype}, which kvjax does not "
            'have. Give a kv_dtype other than "auto".'
        )
    return spec.declared_kv_dtype or spec.dtype


def _encoder_len(spec: ModelSpec, options: PlanOptions) -> int:
    length = spec.max_encoder_len and (options.max_encoder_len or spec.max_encoder_len)
    room = options.max_encoder_tokens
    if room is not None and room - room % options.page_size < length:
        raise PlanError(
            f"The whole pages in max_encoder_tokens={room} do not hold one encoder output of "
            f"{length} tokens. Raise it or lower max_encoder_len."
        )
    return length


def _draft_spec(spec: ModelSpec, options: PlanOptions) -> ModelSpec | None:
    if not isinstance(options.draft, str):
        return options.draft
    if not spec.mtp_layers:
        raise PlanError(
            'draft="mtp" needs multi-token-prediction layers, and this model declares none. '
            "Give the draft model's ModelSpec."
        )
    return dataclasses.replace(spec, layers=spec.mtp_layers, mtp_layers=())


def _adapt(layer: LayerSpec, options: PlanOptions) -> LayerSpec:
    """Apply the options that choose between ways to store a layer's attention and index keys."""
    choices = {"packed_rows": options.nsa_packed_rows, "fp8_index": options.nsa_fp8_index}
    attention = layer.attention and layer.attention.with_options(
        heavy_channel_num=options.heavy_channel_num, **choices
    )
    roles = tuple(
        dataclasses.replace(role, format=role.format.with_options(heavy_channel_num=0, **choices))
        for role in layer.extra_roles
    )
    return dataclasses.replace(layer, attention=attention, extra_roles=roles)
