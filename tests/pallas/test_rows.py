"""Reading and writing rows, directly and through the TPU's DMA kernels, against NumPy."""

import math

import jax
import numpy as np
import pytest

from kvjax.pallas.rows import Rows
from tests.pallas.harness import PLATFORM, no_tpu_races

# A page's stored shape, the shape of its contents if that differs, and the axes that are indexed.
BUFFERS = {
    "pages": ((4, 1, 2, 128), None, 1),
    "tokens": ((4, 3, 2, 128), None, 2),
    "tokens-in-words": ((2, 2, 128), None, 3),
    "flat-pages": ((1, 2, 128), (5, 3), 1),
    "flat-tokens": ((2, 2, 128), (4, 3, 30), 2),
}
NUM_PAGES = 9


@pytest.mark.parametrize("interpret", [False, True] if PLATFORM == "cpu" else [False])
@pytest.mark.parametrize("name", BUFFERS)
@no_tpu_races()
def test_rows_are_written_and_read_back(name, interpret, monkeypatch):
    # Small limits, so that the work spans chunks, calls and batches of DMAs.
    monkeypatch.setattr("kvjax.pallas.rows._MAX_STAGED_UNITS", 5)
    monkeypatch.setattr("kvjax.pallas.rows_tpu._UNITS_PER_CALL", 7)
    monkeypatch.setattr("kvjax.pallas.rows_tpu._UNITS_IN_FLIGHT", 3)
    page_shape, content_shape, depth = BUFFERS[name]
    rng, shape = np.random.default_rng(0), (NUM_PAGES, *(content_shape or page_shape))
    expected = rng.integers(1 << 16, size=shape, dtype=np.uint16)

    def store(contents):
        flat = np.zeros((NUM_PAGES, math.prod(page_shape)), np.uint16)
        flat[:, : contents[0].size] = contents.reshape(NUM_PAGES, -1)
        return flat.reshape(NUM_PAGES, *page_shape)

    places = math.prod(shape[:depth])
    # A run that covers a whole page, then scattered places, then two rows of padding.
    ids = np.concatenate([np.arange(5), 5 + rng.permutation(places - 5)[:3], [0, 1]])
    index = tuple(part.astype(np.int32) for part in np.unravel_index(ids, shape[:depth]))
    new = rng.integers(1 << 16, size=(len(ids), *shape[depth:]), dtype=np.uint16)
    targets = (np.where(np.arange(len(ids)) < 8, index[0], -1), *index[1:])
    rows = Rows(content_shape, interpret=interpret)

    written = jax.jit(rows.put)(store(expected), targets, new)
    expected[tuple(part[:8] for part in index)] = new[:8]
    np.testing.assert_array_equal(written, store(expected))

    batched = tuple(part.reshape(2, 5) for part in index)
    read = jax.jit(jax.vmap(rows.take, (None, 0)))(written, batched)
    np.testing.assert_array_equal(read, expected[batched])
