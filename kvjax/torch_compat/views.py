"""One device's part of a cache, as torch sees it."""

from typing import Self

import torch
from torch import Tensor

from kvjax.errors import InvalidArgumentError, SequenceError, UnsupportedError
from kvjax.manager import CacheManager, Step, StepInputs
from kvjax.manager.order import NEW_RECORD, Record, Stamp, advance, check_record, is_repeat
from kvjax.planning.plans import Plan, check_last_states_only, check_state_arrays
from kvjax.pools.checks import check_type
from kvjax.pools.routing import choose_role, group_index
from kvjax.torch_compat.batch import TorchBatch, begin_step
from kvjax.torch_compat.layer import LayerView
from kvjax.torch_compat.memory import Memory
from kvjax.torch_compat.scales import ScaleWatch

_OTHER_PLAN = (
    "This step was prepared for another plan. Create the cache and the manager from the same one."
)


class TorchKVCache:
    """The pools and request tables of a plan, changed in place. No address ever moves.

    Get one from `create`, if torch is to own the memory, or from a `lease` of a `KVCache`. Views
    have their real types, such as bfloat16 or float8_e4m3fn; fp4 and NSA's packed rows are bytes.
    """

    def __init__(self, memory: Memory, record: Record = NEW_RECORD) -> None:
        self.memory = memory
        self.record = record
        """Which steps have begun on this cache. A `Lease` or `Loan` carries it to and from JAX."""
        self._scales, self._is_new = ScaleWatch(memory), record == NEW_RECORD

    @classmethod
    def create(
        cls, plan: Plan, *, device: torch.device | str | int = "cpu", joined_kv: bool = False
    ) -> Self:
        """Allocate one device's part of `plan` with torch's allocator, zeroed.

        Args:
            joined_kv: Keep each head's key and value side by side, as vLLM's back ends want them.
                Views of "k" and "v" are then strided. The tiers store the same pages either way.
        """
        check_plan(plan)
        where = torch.empty(0, device=device).device
        with torch.inference_mode(False):
            return cls(Memory.allocate(plan, where, joined_kv))

    @property
    def plan(self) -> Plan:
        return self.memory.plan

    @property
    def device(self) -> torch.device:
        return self.memory.device

    def __repr__(self) -> str:
        pools = ", ".join(layout.name for layout in self.plan.pools)
        return f"TorchKVCache(pools [{pools}], {self.plan.kv_dtype}, on {self.device})"

    def begin(self, step: Step | StepInputs) -> TorchBatch:
        """Start a step on torch's current stream. Call it once, and outside any CUDA graph.

        It applies the table changes, page copies and slot moves, and puts each sequence's
        recurrent state in the slot where the step is to update it. `step.inputs` is enough, and
        pickles small; but then the step cannot be cancelled once it has begun.

        Raises:
            OutOfStepError: The cache has not run exactly the steps that the manager counts on.
        """
        inputs = step if isinstance(step, StepInputs) else _inputs_of(step, self.plan)
        self.memory.check()
        if inputs.bucket not in self.plan.all_buckets:
            raise InvalidArgumentError(_OTHER_PLAN)
        if inputs.packed.ndim != 1:
            raise InvalidArgumentError("These are several replicas' inputs. Give each its own.")
        if step.bucket.num_steps > 1:
            raise UnsupportedError("A loop advances inside a jitted function. Use prepare.")
        fields = inputs.unpack()
        stamp, reads_state = Stamp(*fields.stamp.tolist()), bool(fields.state_slots[:, 0].any())
        record = advance(self.record, stamp, reads_state)
        check_record(record)
        self._scales.check(is_new := self.record == NEW_RECORD)
        own = step if isinstance(step, Step) else None
        batch = begin_step(self.memory, own, inputs, record, is_repeat(self.record, stamp))
        self.record, self._is_new = record, is_new
        if own is not None:
            own.begun_in_torch = True
        return batch

    def check(self, manager: CacheManager | None = None) -> None:
        """Raise if fp8 scales were changed under stored rows, and put them back.

        Args:
            manager: Also raise `OutOfStepError` unless all its committed steps have begun here.
        """
        self.memory.check()
        self._scales.check(self.record == NEW_RECORD)
        if manager is not None:
            check_type("manager", manager, CacheManager, "kvjax.CacheManager")
            check_record(self.record, manager.step_log)

    def pages(
        self, layer: int, name: str, *, cross: bool = False, role: str | None = None
    ) -> Tensor:
        """A view `[num_pages, *page_shape]` of one layer's part of a buffer.

        Args:
            name: One of its pool's `buffers` in the plan: "k", "v", "kv", "index", "label",
                "k_scale", "conv0", "temporal" and so on. A page of state is one sequence's.
            cross: Take the layer's cross-attention keys or values.
            role: Take those of one of the layer's `extra_roles`.
        """
        usual = "state" if str(name).startswith(("conv", "temporal")) else "attention"
        return LayerView(self.memory, layer, choose_role(role, cross, usual)).pages(name)

    def page_table(self, group: int | str = 0) -> Tensor:
        """A view of a group's request table: int32 `[rows, pages]`."""
        index = group_index(self.plan, group)
        name = self.plan.groups[index].name
        if self.plan.groups[index].retention.is_state:
            raise InvalidArgumentError(f"Group {name!r} holds state, so it has no table.")
        return self.memory.view(f"the table {name!r}", lambda: self.memory.leaf((index, "table")))

    def scales(self, layer: int, *, cross: bool = False, role: str | None = None) -> Tensor | None:
        """A view of a layer's float32 K and V scales `[2]`, if its pool is plain fp8.

        Once the layer holds rows, the next call undoes a change to them and raises.
        """
        view = LayerView(self.memory, layer, choose_role(role, cross))
        if view.scale_row is None:
            return None
        self._scales.watch(view.route.pool)
        return self.memory.view(f"the scales of {view.label}", view.scales)

    def write(
        self,
        layer: int,
        slots: Tensor,
        *,
        cross: bool = False,
        role: str | None = None,
        **values: Tensor,
    ) -> None:
        """Store rows in `slots [T]`, quantising as the pool needs. Negative slots are padding.

        Args:
            values: By name, any of `k [T, H, D]`, `v [T, H, Dv]` and `label [T, H, C]`; for MLA,
                `kv [T, 1, R + Q]` and `index [T, I]`. Rows of the pool's own fp8 type are
                stored as they are.
        """
        view = LayerView(self.memory, layer, choose_role(role, cross), writing=True)
        self._scales.check(self._is_new)
        view.write(slots, values)
        if view.scale_row is not None:
            self._scales.written.add((view.route.pool, view.scale_row))

    def read(
        self, layer: int, slots: Tensor, name: str, *, cross: bool = False, role: str | None = None
    ) -> Tensor:
        """A copy of what `write` stored under `name`, as numbers: `[*slots.shape, ...]`."""
        self._scales.check(self._is_new)
        return LayerView(self.memory, layer, choose_role(role, cross)).read(slots, name)


def _inputs_of(step: Step, plan: Plan) -> StepInputs:
    check_type("step", step, Step, "CacheManager.prepare")
    if step.plan is not plan and step.plan != plan:
        raise InvalidArgumentError(_OTHER_PLAN)
    if not step.is_prepared:
        raise SequenceError(f"{step} cannot begin. Call begin between prepare and commit.")
    return step.inputs


def check_plan(plan: Plan) -> None:
    check_type("plan", plan, Plan, "kvjax.plan")
    check_state_arrays(plan, "torch")
    check_last_states_only(plan, "torch")
    if plan.platform.startswith("tpu"):
        raise UnsupportedError(
            f"torch cannot use the packed layout of a plan for {plan.platform}. Plan with "
            "platform='cpu' or 'gpu'."
        )
