"""NumPy versions of `pallas.ampere` and the recurrent kernels' instructions, for `gpu_simulator`.

A copy lands only when it is waited for. All four warps run as one, so races between them are found
by bookkeeping: a barrier must lie between a write to a stage and any read of it, in either order.
"""

import numpy as np

from kvjax.pallas.ampere import WARP_ROWS
from kvjax.pallas.gpu_ops import THREADS, as_matrix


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
        matrix, (first, width) = source.array.reshape(as_matrix(source.shape)), columns
        assert first * source.dtype.itemsize % 16 == 0
        real = (rows >= 0) & (rows < len(matrix))
        data = np.zeros((len(rows), target.width), source.dtype)
        data[real, :width] = matrix[rows[real], first : first + width]
        self._in_flight.add(_name(target))
        self._open_group.append((target, data))

    def widen(self, source, target):
        self._write(target, self._load(source).astype(np.float16))

    def multiply_keys(self, queries, keys, splits=1):
        scores = self._load(queries) @ self._load(keys).T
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
        products = weights.astype(np.float32) @ right[:, : splits * total.shape[1]]
        rows = np.arange(len(total))
        return total + products.reshape(len(rows), splits, -1)[rows, rows // WARP_ROWS % splits]

    def get(self, matrix, rows, layout, width, *, transposed=False):
        stage, columns = self._stage(matrix), np.arange(width)
        if transposed:
            return stage.T[rows[:, None], columns]
        return stage.ravel()[rows[:, None] * stage.shape[1] + columns]

    def put(self, matrix, values, layout, *, transposed=False, first_row=0):
        assert values.dtype == matrix.buffer.dtype
        assert _name(matrix) not in self._read | self._in_flight, "The stage is in use."
        self._written.add(_name(matrix))
        stage, values = matrix.buffer.array[matrix.stage], np.atleast_2d(values)
        stage = stage.T if transposed else stage
        stage[first_row : first_row + len(values), : values.shape[1]] = values

    def regroup(self, matrices, order, layout):
        return np.split(np.hstack(matrices)[:, order], len(matrices), axis=1)

    def running_sum(self, values):
        return values.cumsum(axis=1)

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


def _name(matrix):
    return id(matrix[0]), int(matrix[1])
