"""Ranks that are threads of one process."""

import concurrent.futures
import threading

import numpy as np


def run_ranks(rank, num_ranks=2):
    """The results of `rank(index, agree)`, where `agree` is as `Tiers` takes it."""
    barrier, offers = threading.Barrier(num_ranks, timeout=60), [None] * num_ranks

    def run(index):
        def agree(values):
            offers[index] = values
            barrier.wait()
            least = np.min(offers, axis=0)
            barrier.wait()
            return least

        return rank(index, agree)

    with concurrent.futures.ThreadPoolExecutor(num_ranks) as threads:
        return list(threads.map(run, range(num_ranks)))
