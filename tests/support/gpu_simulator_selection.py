"""NumPy versions of `pallas.selection.operands` and `collective`, for `gpu_simulator`."""

import ml_dtypes
import numpy as np

from kvjax.pallas import ampere
from kvjax.pallas.gpu_ops import WARPS


def from_words(words, layout, is_fp8):
    numbers = words.view(ml_dtypes.float8_e4m3fn if is_fp8 else ml_dtypes.bfloat16)
    pairs = layout.to_mgpu().vector_length * (2 if is_fp8 else 1)
    shuffled = numbers.reshape(len(words), -1, 4, pairs, 2).swapaxes(2, 3)
    return shuffled.reshape(len(words), -1).astype(ml_dtypes.bfloat16)


def collective(local):
    """`local.axes` are the calling warpgroup's."""

    def add_up(exchange, by_thread):
        first, sums = local.axes["warpgroup"] * WARPS, exchange.array[: len(by_thread)]
        sums[:, first : first + WARPS] = np.reshape(by_thread, (len(sums), WARPS, -1)).sum(axis=2)
        ampere.sync()
        results = [
            (np.int32(row[:first].sum() + own.cumsum() - own), np.int32(row.sum()))
            for row, own in zip(sums, by_thread, strict=True)
        ]
        ampere.sync()
        return results

    def count(histogram, bins):
        with local.block.atomic:
            np.add.at(
                histogram.array.ravel(), bins.view(np.uint32).clip(0, histogram.array.size - 1), 1
            )

    def put_pairs(pairs, end, places, lows, highs):
        is_kept = (places >= 0) & (places < end)
        pairs.array.reshape(-1, 2)[places[is_kept]] = np.stack([lows, highs], axis=-1)[is_kept]

    def order_pairs(pairs, end, firsts, seconds):
        numbers, places = pairs.array.ravel().view(np.int64), np.stack([firsts, seconds])
        places = places[:, seconds < end]
        numbers[places] = np.sort(numbers[places], axis=0)

    return {each.__name__: each for each in (add_up, count, put_pairs, order_pairs)}
