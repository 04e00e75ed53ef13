"""What one device holds of a model that is split by heads (tp) and by layers (pp)."""

import dataclasses
import itertools

from kvjax.errors import PlanError
from kvjax.planning.layers import MHA, MLA, Format, RecurrentState, StateTensor


def shard_format(format: Format, tp: int) -> Format:
    """One device's share of a layer. Heads are replicated where they are too few, as is MLA."""
    if isinstance(format, MLA):
        return format
    if isinstance(format, MHA):
        return dataclasses.replace(format, num_kv_heads=_share(format.num_kv_heads, tp, "KV heads"))
    conv = tuple(_shard_tensor(tensor, tp) for tensor in format.conv)
    return RecurrentState(conv, format.temporal and _shard_tensor(format.temporal, tp))


def stage_ranges(num_layers: int, pp: int) -> list[range]:
    """Each pipeline stage's layers. Later stages take the remainder."""
    if pp > num_layers:
        raise PlanError(f"{num_layers} layers cannot fill pp={pp} pipeline stages. Lower pp.")
    each, extra = divmod(num_layers, pp)
    sizes = (each + (stage >= pp - extra) for stage in range(pp))
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))


def _share(count: int, tp: int, what: str) -> int:
    if count % tp and tp % count:
        raise PlanError(
            f"{count} {what} cannot be split over tp={tp} devices. Choose a tp that divides "
            f"{count} or is a multiple of it."
        )
    return max(1, count // tp)


def _shard_tensor(tensor: StateTensor, tp: int) -> StateTensor:
    axis = tensor.shard_axis
    if axis is None:
        return tensor
    by_head = tensor.shape[axis] - tensor.num_groups * tensor.group_width
    if by_head % tp:
        raise PlanError(
            f"Axis {axis} of a recurrent state of shape {tensor.shape} cannot be split over "
            f"tp={tp} devices. Choose a tp that divides the number of state heads."
        )
    num_groups = tensor.num_groups and _share(tensor.num_groups, tp, "state groups")
    size = by_head // tp + num_groups * tensor.group_width
    shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
    return dataclasses.replace(tensor, shape=shape, num_groups=num_groups)
