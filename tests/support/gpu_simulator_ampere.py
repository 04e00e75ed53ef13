"""NumPy versions of `pallas.ampere` and `pallas.gpu_rows`, for `gpu_simulator`.

A copy lands only when it is waited for. All four warps run as one, so races between them are found
by bookkeeping: a barrier must lie between a write to a stage and any read of it, in either order.
"""

import threading

import ml_dtypes
import numpy as np

from kvjax.pallas.ampere import WARP_ROWS, Matrix
from kvjax.pallas.ampere_fp4 import SHRINKS
from kvjax.pallas.gpu_ops import THREADS, WARPS, as_matrix
from tests.support.pool_formats import FP4_VALUES


class _Copies(threading.local):
    """A warpgroup waits only for its own."""

    def __init__(self):
        self.groups, self.open_group, self.in_flight = [], [], set()


class Instructions:
    """One thread block's."""

    def __init__(self):
        self._read, self._written, self._copies = set(), set(), _Copies()

    def sync(self):
        self._read.clear()
        self._written.clear()

    def end_copy_group(self):
        self._copies.groups.append(self._copies.open_group)
        self._copies.open_group = []

    def wait_for_copies(self, pending):
        while len(self._copies.groups) > pending:
            for target, data, first_row in self._copies.groups.pop(0):
                self._copies.in_flight.remove(_name(target))
                self._write(target, data, first_row)

    def copy_rows(self, source, rows, columns, target, *, first_row=0, word_bytes=16):
        assert _name(target) not in self._read | self._copies.in_flight, "The stage is in use."
        (first, width), numbers = columns, source.array.reshape(-1).view(target.buffer.dtype)
        num_rows = as_matrix(source.shape)[0]
        real = (rows >= 0) & (rows < num_rows)
        firsts = rows[real].astype(int) * (len(numbers) // num_rows) + first
        assert not np.any(firsts * numbers.itemsize % word_bytes)
        data = np.zeros((len(rows), target.width), numbers.dtype)
        data[real, :width] = numbers[firsts[:, None] + np.arange(width)]
        self._copies.in_flight.add(_name(target))
        self._copies.open_group.append((target, data, first_row))

    def widen(self, source, target):
        self._write(target, self.read(source).astype(np.float16))

    def multiply_keys(self, queries, keys, splits=1):
        scores = product(self.read(queries), self.read(keys).T)
        shares = scores.reshape(-1, WARP_ROWS, splits, scores.shape[1] // splits)
        return np.concatenate(np.concatenate(shares.swapaxes(1, 2)))

    def put_scores(self, buffer, scores, splits):
        shares = scores.reshape(-1, splits, WARP_ROWS, scores.shape[1]).swapaxes(1, 2)
        width = splits * scores.shape[1]
        self._write((buffer, 0, width), shares.reshape(-1, width))

    def get_scores(self, buffer, num_keys, splits):
        scores = self.read((buffer, 0, num_keys)).reshape(-1, WARP_ROWS, num_keys)
        return np.concatenate(scores.repeat(splits, axis=0))

    def add_product(self, total, weights, values, splits=1, *, transposed=False):
        assert weights.dtype == values.buffer.dtype
        right = self.read(values).T if transposed else self.read(values)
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
        assert _name(matrix) not in self._read | self._copies.in_flight, "The stage is in use."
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
        codes = words[..., None] >> np.arange(0, 32, 4)
        return _decode_fp4(codes, exponents[:, None] >> np.arange(0, 32, 8) & 255)

    def any_above(self, matrix, limits):
        return np.any(matrix > limits[:, None])

    def invert(self, lower):
        system, rows = self.read(lower), np.eye(THREADS, lower.width, dtype=np.float32)
        for i in reversed(range(lower.width)):
            rows[:, :i] -= rows[:, i, None] * system[i, :i]
        return rows

    def _stage(self, matrix):
        assert _name(matrix) not in self._written | self._copies.in_flight, (
            "The stage is not ready."
        )
        self._read.add(_name(matrix))
        return matrix[0].array[matrix[1]]

    def read(self, matrix):
        return self._stage(matrix)[:, : matrix[2]].astype(np.float32)

    def _write(self, matrix, data, first_row=0):
        assert _name(matrix) not in self._read, "The stage is in use."
        self._written.add(_name(matrix))
        buffer, stage, width = matrix
        buffer.array[stage, first_row : first_row + len(data), :width] = data


class Fp4Products:
    """`pallas.ampere_fp4`, in which columns stay in order."""

    def __init__(self, instructions):
        self._instructions = instructions

    def put_queries(self, buffer, queries):
        self._instructions.put(Matrix(buffer, 0, queries.shape[1]), queries, None)

    def multiply_keys(self, queries, keys, splits):
        rows = self._instructions.read((queries, 0, keys.head_dim))
        groups = np.split(rows, WARPS // splits)
        shares = [
            product(np.resize(groups[warp // splits], (WARP_ROWS, keys.head_dim)), share.T)
            for warp, head in enumerate(self._heads(keys, splits))
            for share in [np.split(head, splits)[warp % splits]]
        ]
        return np.concatenate(shares)

    def add_product(self, total, weights, values, splits):
        width, rows = total.shape[1], np.split(weights, WARPS)
        shares = [
            product(rows[warp], head[:, warp % splits * width :][:, :width])
            for warp, head in enumerate(self._heads(values, splits))
        ]
        return total + np.concatenate(shares)

    def finish(self, total):
        return total / np.float32(SHRINKS)

    def _heads(self, packed, splits):
        """Each warp's."""
        codes, scales = (self._instructions.read(part).astype(np.int32) for part in packed[:2])
        values = _decode_fp4(codes[..., None] >> np.int32([0, 4]), scales)
        heads = np.split(values * np.float32(SHRINKS), packed.heads, axis=1)
        return [heads[warp // splits % packed.heads] for warp in range(WARPS)]


def _decode_fp4(codes, exponents):
    codes, powers = codes.reshape(*exponents.shape, 16), exponents.astype(np.int32) << 23
    values = FP4_VALUES[codes & 7] * np.where(codes & 8, -1, 1) * powers.view("f")[..., None]
    return values.reshape(len(codes), -1).astype(ml_dtypes.bfloat16)


def product(left, right):
    """As on the tensor cores, a row's result does not depend on how many rows there are."""
    return (left.astype(np.float64) @ right.astype(np.float64)).astype(np.float32)


def _name(matrix):
    return id(matrix[0]), int(matrix[1])
