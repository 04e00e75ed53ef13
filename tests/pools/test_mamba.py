import jax
import numpy as np
import pytest

from kvjax.allocators.slots import TokenToKVPoolAllocator
from kvjax.errors import InvalidArgumentError
from kvjax.pools.mamba import LayerState, MambaPool
from kvjax.testing import assert_in_place
from tests.support.pool_model import jit_as_deployed

write, read = jax.jit(MambaPool.write), jax.jit(MambaPool.read)


def create(size=3):
    return MambaPool.create(
        size,
        layer_num=2,
        conv_shapes=[(4, 3), (2, 3)],
        temporal_shape=(2, 2, 4),
        spec_state_size=2,
        speculative_num_draft_tokens=3,
    )


def states(values):
    """A state filled with each value."""
    values = np.asarray(values, np.float32)
    *conv, temporal = (np.multiply.outer(values, np.ones(s)) for s in ((4, 3), (2, 3), (2, 2, 4)))
    return LayerState(tuple(conv), temporal)


def assert_holds(pool, layer, slots, values):
    state = jax.tree.map(lambda x: np.asarray(x, np.float32), read(pool, layer, np.array(slots)))
    jax.tree.map(np.testing.assert_array_equal, state, states(values))


def test_states_keep_their_types_and_slot_0_and_padding_stay_zero():
    pool = write(create(), 1, np.array([3, 0, -1]), states([5, 6, 7]))
    assert_holds(pool, 1, [3, 0, -1], [5, 0, 0])
    assert_holds(pool, 0, [3, 0, -1], [0, 0, 0])
    everything = jax.jit(lambda pool: pool.mamba2_layer_cache(1))(pool)
    assert [str(x.dtype) for x in jax.tree.leaves(everything)] == ["bfloat16"] * 2 + ["float32"]
    assert np.asarray(everything.temporal)[:, 0, 0, 0].tolist() == [0, 0, 0, 5] + [0] * 6


def test_a_new_owner_gets_zeros_and_a_fork_gets_a_copy():
    allocator = TokenToKVPoolAllocator(3)
    pool = write(create(), 1, np.array([1, 2, 3]), states([5, 6, 7]))
    pool, [fresh] = pool.alloc(1, allocator)
    assert_holds(pool, 1, [1, 2, 3], np.where(np.arange(1, 4) == fresh, 0, [5, 6, 7]))
    pool = write(pool, 0, np.array([fresh, -1, -1]), states([9, 0, 0]))
    pool, [fork] = pool.fork_from([fresh], allocator)
    assert fork != fresh
    assert_holds(pool, 0, [fresh, fork, 0], [9, 9, 0])
    assert_holds(pool, 1, [fresh, fork, 0], [0, 0, 0])
    assert pool.alloc(2, allocator) == (pool, None)
    assert allocator.available_size() == 1


def test_the_accepted_drafts_state_becomes_the_requests():
    @jax.jit
    def verify(pool, accepted):
        slots = pool.intermediate_slots([1, 0])
        pool = pool.write(1, slots, states([[1, 2, 3], [4, 5, 6]]))
        return pool.copy_from(slots[np.arange(2), accepted], [3, 1])

    assert_holds(verify(create(), np.array([2, 0])), 1, [1, 2, 3], [4, 0, 3])


def test_host_copies_round_trip():
    copy = write(create(), 1, np.array([1, 2, 3]), states([5, 6, 7])).get_cpu_copy([3, 1])
    assert_holds(jax.jit(MambaPool.load_cpu_copy)(create(), copy, [1, 2]), 1, [1, 2, 3], [7, 5, 0])


def test_a_recurrence_whose_output_uses_the_old_state_is_in_place():
    def step(pool, slots):
        out = 0
        for layer in range(2):
            state = pool.read(layer, slots)
            pool = pool.write(layer, slots, jax.tree.map(lambda x: 2 * x + 1, state))
            out += state.temporal.sum(axis=1) + state.conv[0].sum()
        return pool.copy_from(slots, slots[::-1]), out

    assert_in_place(jit_as_deployed(step), create(), np.array([1, 2]))


def test_bad_input_is_refused():
    pool, good = create(), states([1])
    with pytest.raises(InvalidArgumentError, match="tuple of 2 arrays"):
        pool.write(0, [1], good._replace(conv=good.conv[0]))
    with pytest.raises(InvalidArgumentError, match="temporal must be an array"):
        pool.write(0, [1], good._replace(temporal=None))
    with pytest.raises(InvalidArgumentError, match=r"conv0 must have shape \[2, 4, 3\]"):
        pool.write(0, [1, 2], good)
    allocator = TokenToKVPoolAllocator(8)
    with pytest.raises(InvalidArgumentError, match="larger than this pool"):
        pool.alloc(8, allocator)
    assert allocator.available_size() == 8
