import jax
import ml_dtypes
import numpy as np
import pytest

from kvjax.planning.number_formats.fp4 import FP4
from kvjax.planning.number_formats.fp8_blocks import FP8IndexKey, FP8LatentRow
from kvjax.pools.array_ops import JAX_OPS
from tests.support.pool_formats import fp4_bytes, fp8_blocks, nsa_bytes, through, through_nsa

encode_fp4 = jax.jit(lambda rows: FP4().encode(JAX_OPS, rows))
decode_fp4 = jax.jit(lambda *parts: FP4().decode(JAX_OPS, parts, 2 * parts[0].shape[-1]))
encode_nsa = jax.jit(lambda rows: FP8LatentRow(512).encode(JAX_OPS, rows)[0])
decode_nsa = jax.jit(lambda data: FP8LatentRow(512).decode(JAX_OPS, [data], 576))
encode_index_key = jax.jit(lambda rows: FP8IndexKey().encode(JAX_OPS, rows)[0])


def test_fp4_gives_the_documented_bytes_with_ties_away_from_zero():
    values = np.zeros(32, np.float32)
    values[:10] = 6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.1, -6
    packed, scales = encode_fp4(values)
    assert bytes(np.asarray(packed)) == bytes.fromhex("17325476f8000000") + bytes(8)
    assert scales.tolist() == [127, 94]
    assert decode_fp4(packed, scales)[:10].tolist() == [6, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -6]


def test_fp4_equals_its_definition_at_every_magnitude_and_on_both_sides_of_each_scale():
    rng = np.random.default_rng(0)
    powers = 2.0 ** np.arange(-40, 60, dtype=np.float32)[:, None]
    values = (rng.integers(-24, 25, (3, 100, 16)) / 4 * powers).astype(np.float32)
    for row, toward in zip(values, (0, None, np.inf), strict=True):
        row[:, :1] = 6 * powers if toward is None else np.nextafter(6 * powers, np.float32(toward))
    values = np.concatenate([values, rng.normal(size=(5, 100, 16)).astype(np.float32) * powers])
    packed, scales = encode_fp4(values)
    for got, expected in zip((packed, scales), fp4_bytes(values), strict=True):
        np.testing.assert_array_equal(got, expected)
    decoded = np.asarray(decode_fp4(packed, scales), np.float64)
    np.testing.assert_array_equal(decoded, through(values, "fp4"))
    largest = np.abs(values).max(axis=-1, keepdims=True)
    assert (np.abs(decoded - values) <= np.maximum(largest / 4, 2.0**-35)).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_fp4_does_not_turn_a_fault_into_a_number(bad):
    values = np.ones(32, np.float32)
    values[3] = bad
    decoded = np.asarray(decode_fp4(*encode_fp4(values)), np.float32)
    assert not np.isfinite(decoded[:16]).any()
    assert (decoded[16:] == 1).all()


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_nsa_rows_are_the_documented_656_bytes(dtype):
    rng = np.random.default_rng(1)
    rows = (rng.normal(size=(256, 576)) * 10 ** rng.uniform(-6, 4, (256, 1))).astype(dtype)
    rows[0, 128:256] = 0
    data = np.asarray(encode_nsa(rows))
    assert data.shape == (256, 656)
    np.testing.assert_array_equal(data, nsa_bytes(rows, 512))
    decoded, exact = np.asarray(decode_nsa(data)), rows.astype(np.float64)
    np.testing.assert_allclose(decoded, through_nsa(rows, 512), rtol=1e-6)
    assert not decoded[0, 128:256].any()
    assert (np.abs(decoded - exact) <= np.abs(exact).max(axis=1, keepdims=True) / 16).all()


def test_block_scales_are_correctly_rounded_quotients():
    amax = np.exp2(np.random.default_rng(2).uniform(-100, 127, (1 << 16, 1))).astype(np.float32)
    amax[:3, 0] = 448, np.nextafter(np.float32(448), np.float32(0)), 0
    data = np.asarray(encode_index_key(amax * np.float32([1, 0.3])))
    values, scales = data[:, :2], data[:, 2:].copy().view(np.float32)
    np.testing.assert_array_equal(scales, amax / np.float32(448))
    assert np.asarray(values).tobytes() == fp8_blocks(amax * np.float32([1, 0.3]))[0].tobytes()
