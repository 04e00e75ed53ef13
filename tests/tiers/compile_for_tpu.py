"""The tiers' copies through the real TPU compiler. `make test-tpu` runs this file."""

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from kvjax import MHA, MLA, LayerSpec
from kvjax.tiers import device_pages, pinned_pages
from tests.support.specs import RECURRENT
from tests.tpu.compile_steps import make_plan
from tests.tpu.offline import make_mesh


@pytest.mark.parametrize("layer", [LayerSpec(MHA(8, 128, 128)), LayerSpec(MLA(512, 64)), RECURRENT])
def test_tier_copies_are_in_place(layer):
    plan = make_plan([layer] * 8)
    mesh, layout = make_mesh(plan.platform), plan.pools[0]
    device, buffer = mesh.devices.item(), layout.buffers[-1]
    host = pinned_pages.pinned_memory(device)
    block_shape = (layout.num_layers, *buffer.page_shape)

    def array(shape, dtype=buffer.dtype, where=None):
        where = where or NamedSharding(host.mesh, PartitionSpec())
        return jax.ShapeDtypeStruct(shape, dtype, sharding=where)

    pool, host_pool = array(layout.shape(buffer)), array((4096, *block_shape), where=host)
    pages, block = array((16,), np.int32), array((16, *block_shape))
    put, get = pinned_pages.pinned_copies(device)
    with jax.sharding.use_abstract_mesh(host.mesh.abstract_mesh):
        copies = [
            device_pages.gather_pages.lower([pool], pages, layout.num_pages),
            device_pages.scatter_pages.lower([pool], pages, [block], layout.num_pages),
            put.lower(host_pool, pages, block),
            get.lower(host_pool, pages),
        ]
    for copy in copies:
        memory = copy.compile().memory_analysis()
        most = 64 * layout.num_layers * buffer.page_bytes + (1 << 20)
        assert max(memory.temp_size_in_bytes, memory.host_temp_size_in_bytes) < most
