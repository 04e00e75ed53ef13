"""NumPy versions of `pallas.ampere` and `pallas.gpu_rows`, for `gpu_simulator`.

A copy lands only when it is waited for. All four warps run as one, so races between them are found
by bookkeeping: a barrier must lie between a write to a stage and any read of it, in either order.
"""

import ml_dtypes
import numpy as np

from kvjax.pallas.ampere import WARP_ROWS
from kvjax.pallas.gpu_ops import THREADS, as_matrix
from tests.support.pool_formats import FP4_VALUES


class Instructions:
    """One thread block's."""

    def __init__(self):
        self._groups, self._open_group = [], []
        self._read, self._written, self._in_flight = set(), set(), set()

    def sync(self):
        self._read.clear()
        self._written.clear()

    def end_copy_group(self):
        self._groups.append(self._open_group)
        self._open_group = []

    def wait_for_copies(self, pending):
        while len(self._groups) > pending:
            for target, data in self._groups.pop(0):
                self._in_flight.remove(_name(target))
                self._write(target, data)

    def copy_rows(self, source, rows, columns, target):
        assert _name(target) not in self._read | self._in_flight, "The stage is in use."
        (first, width), numbers = columns, source.array.reshape(-1).view(target.buffer.dtype)
        num_rows = as_matrix(source.shape)[0]
        real = (rows >= 0) & (rows < num_rows)
        firsts = rows[real].astype(int) * (len(numbers) // num_rows) + first
        assert not np.any(firsts * numbers.itemsize % 16)
        data = np.zeros((len(rows), target.width), numbers.dtype)
        data[real, :width] = numbers[firsts[:, None] + np.arange(width)]
        self._in_flight.add(_name(target))
        self._open_group.append((target, data))

    def widen(self, source, target):
        self._write(target, self._load(source).astype(np.float16))

    def multiply_keys(self, queries, keys, splits=1):
        scores = product(self._load(queries), self._load(keys).T)
        shares = scores.reshape(-1, WARP_ROWS, splits, scores.shape[1] // splits)
        return np.concatenate(np.concatenate(shares.swapaxes(1, 2)))

    def put_scores(self, buffer, scores, splits):
        shares = scores.reshape(-1, splits, WARP_ROWS, scores.shape[1]).swapaxes(1, 2)
        width = splits * scores.shape[1]
        self._write((buffer, 0, width), shares.reshape(-1, width))

    def get_scores(self, buffer, num_keys, splits):
        scores = self._load((buffer, 0, num_keys)).reshape(-1, WARP_ROWS, num_keys)
        return np.concatenate(scores.repeat(splits, axis=0))

    def add_product(self, total, weights, values, splits=1, *, transposed=False):
        assert weights.dtype == values.buffer.dtype
        right = self._load(values).T if transposed else self._load(values)
        products = product(weights, right[:, : splits * total.shape[1]])
        rows = np.arange(len(total))
        return total + products.reshape(len(rows), splits, -1)[rows, rows // WARP_ROWS % splits]

    def get(self, matrix, rows, layout, width, *, transposed=False):
        stage, columns = self._stage(matrix), np.arange(width)
        if transposed:
            return stage.T[rows[:, None], columns]
        return stage.ravel()[rows[:, None] * stage.shape[1] + columns]

    def put(self, matrix, values, layout, *, transposed=False, corner=(0, 0)):
        assert values.dtype == matrix.buffer.dtype or values.dtype == int
        assert _name(matrix) not in self._read | self._in_flight, "The stage is in use."
        self._written.add(_name(matrix))
        stage = matrix.buffer.array[matrix.stage]
        values = values if values.ndim == 2 else values.reshape(-1, stage.shape[1])
        # Rows past a stage's end go to the next.
        stage = stage.T if transposed else matrix[0].array[matrix[1] :].reshape(-1, stage.shape[1])
        stage[corner[0] :, corner[1] :][: len(values), : values.shape[1]] = values

    def regroup(self, matrices, order, layout):
        return np.split(np.hstack(matrices)[:, order], len(matrices), axis=1)

    def running_sum(self, values, layout=None):
        return values.cumsum(axis=1)

    def store_each(self, ref, indices, values, layout):
        ref.array.reshape(-1).view(np.int32)[indices[indices >= 0]] = values[indices >= 0]

    def decode_fp4(self, words, exponents, layout, decoded):
        codes = (words[..., None] >> np.arange(0, 32, 4)).reshape(len(words), 4, 16)
        powers = (exponents[:, None] >> np.arange(0, 32, 8) & 255).astype(np.int32) << 23
        values = FP4_VALUES[codes & 7] * np.where(codes & 8, -1, 1) * powers.view("f")[..., None]
        return values.reshape(len(words), -1).astype(ml_dtypes.bfloat16)

    def invert(self, lower):
        system, rows = self._load(lower), np.eye(THREADS, lower.width, dtype=np.float32)
        for i in reversed(range(lower.width)):
            rows[:, :i] -= rows[:, i, None] * system[i, :i]
        return rows

    def _stage(self, matrix):
        assert _name(matrix) not in self._written | self._in_flight, "The stage is not ready."
        self._read.add(_name(matrix))
        return matrix[0].array[matrix[1]]

    def _load(self, matrix):
        return self._stage(matrix)[:, : matrix[2]].astype(np.float32)

    def _write(self, matrix, data):
        assert _name(matrix) not in self._read, "The stage is in use."
        self._written.add(_name(matrix))
        buffer, stage, width = matrix
        buffer.array[stage, :, :width] = data


def product(left, right):
    """As on the tensor cores, a row's result does not depend on how many rows there are."""
    return (left.astype(np.float64) @ right.astype(np.float64)).astype(np.float32)


def _name(matrix):
    return id(matrix[0]), int(matrix[1])
