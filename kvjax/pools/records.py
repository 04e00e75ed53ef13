"""A cache's record of its steps, as an array on the device. `manager/order.py` has the rules."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kvjax.manager import order
from kvjax.manager.inputs import StepFields
from kvjax.manager.order import Record, Stamp

_NUM_FIELDS = len(Record._fields)


def begin(record: Array, fields: StepFields) -> tuple[Array, Array]:
    """One replica's record with this step in it, and whether the step had begun before."""
    old, stamp = Record(*record[:_NUM_FIELDS]), Stamp(*fields.stamp)
    reads_state = (fields.state_slots[:, 0] > 0).any()
    new = jnp.stack(order.advance(old, stamp, reads_state, jnp.where))
    return jnp.pad(new, (0, len(record) - _NUM_FIELDS)), order.is_repeat(old, stamp)


def has_begun(record: Array, stamp: Array) -> Array:
    """`[1]`: whether one replica is in step, and has begun the step with this stamp."""
    return order.has_begun(Record(*record[:_NUM_FIELDS]), Stamp(*stamp))[None]


def with_fault(record: Array, size: int, fault: order.Fault, condition: Array) -> Array:
    """Give this fault to each replica that has none, if `condition` holds."""
    is_fault = np.arange(len(record)) % size == Record._fields.index("fault")
    return jnp.where(is_fault & condition & (record == 0), int(fault), record)


def replicas(record: Array) -> dict[jax.Device, int]:
    """The data-parallel replica of each of this process's devices."""
    size = record.sharding.shard_shape(record.shape)[0]
    places = record.sharding.addressable_devices_indices_map(record.shape)
    return {device: (index[0].start or 0) // size for device, index in places.items() if index}


def read(record: Array, device: jax.Device) -> Record:
    """One device's record. It waits for the steps that were dispatched."""
    return Record(*np.asarray(_parts(record)[device])[:_NUM_FIELDS].tolist())


def replace(record: Array, changes: Mapping[jax.Device, Record]) -> Array:
    """The array with other records on some devices."""
    parts = _parts(record)
    for device, new in changes.items():
        parts[device] = to_device(new, len(parts[device]), device)
    arrays = list(parts.values())
    return jax.make_array_from_single_device_arrays(record.shape, record.sharding, arrays)


def to_device(record: Record, size: int, device: jax.Device) -> Array:
    return jax.device_put(np.pad(np.array(record, np.int32), (0, size - _NUM_FIELDS)), device)


def _parts(record: Array) -> dict[jax.Device, Array]:
    if record.sharding.num_devices == 1:
        return dict.fromkeys(record.sharding.device_set, record)
    return {shard.device: shard.data for shard in record.addressable_shards}
