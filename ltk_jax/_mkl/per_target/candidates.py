"""The mixtures of kernels among which each target chooses."""

import itertools
import math

import numpy as np

CANDIDATES_PER_KERNEL = 7


def default_candidates(n: int) -> np.ndarray:
    """Points of the simplex, (under 7 n, n), among them each kernel alone and the even mixture.

    They are the squares of a regular lattice, since it is a weight's order of magnitude that
    matters. Then come those in which one kernel leads the rest, and draws with a fixed seed.
    """
    if n == 1:
        return np.ones((1, 1))
    count = CANDIDATES_PER_KERNEL * (n - 1) - 1
    steps = max(s for s in range(1, count) if s == 1 or math.comb(n + s - 1, s) <= count)
    picks = itertools.combinations_with_replacement(range(n), steps)
    points = [np.bincount(pick, minlength=n) ** 2.0 for pick in picks]
    points += [np.ones(n)] * (steps % n != 0)
    points += list(1 + 3 * np.eye(n)) * (len(points) + n <= count)
    rng = np.random.default_rng(0)
    drawn = rng.exponential(size=(max(0, count - len(points)), n)) ** 3
    # A target is fitted whenever it meets a better candidate, which a random order makes rare.
    found = rng.permutation(np.vstack([points, drawn]))
    return found / found.sum(axis=1, keepdims=True)
