"""Shapley values as a weighted regression on coalitions, which is exact given all of them.

Sizes of coalition are taken whole while the budget allows, and the rest are drawn, each with its
complement. The coalitions are fixed before any is scored, so that they can run in one batch.
"""

from itertools import combinations
from math import comb
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float


class Coalitions(NamedTuple):
    members: Bool[np.ndarray, "coalition player"]
    """The empty one first, and the full one second."""
    weights: Float[np.ndarray, " coalition"]
    exact: bool

    def shapley_values(self, worth: Float[np.ndarray, " coalition"]) -> np.ndarray:
        """They add up to the full coalition's worth less the empty one's."""
        n_players, total = self.members.shape[1], worth[1] - worth[0]
        if n_players < 2:
            return np.full(n_players, total)
        # Each value is an even share and a departure from it. The least-norm departures sum to 0.
        share, root = self.members.mean(axis=1), np.sqrt(self.weights)
        design, rest = self.members - share[:, None], worth - worth[0] - share * total
        departures = np.linalg.lstsq(design * root[:, None], rest * root, rcond=1e-10)[0]
        return total / n_players + departures


def least_budget(n_players: int) -> int:
    """Enough for each player alone, all but each player, none and all."""
    return min(2**n_players, 2 * n_players + 2)


def choose(n_players: int, budget: int, seed: int) -> Coalitions:
    """No more than `budget` coalitions."""
    n, rng = n_players, np.random.default_rng(seed)
    sizes = np.arange(1, n // 2 + 1)
    masses = np.where(2 * sizes == n, 0.5, 1) / (sizes * (n - sizes))  # Shapley's kernel
    parts, weights, pairs_left, exact = [np.zeros((1, n), bool)], [0.0], budget // 2 - 1, True
    for i, size in enumerate(sizes.tolist()):
        n_pairs = comb(n, size) // (2 if 2 * size == n else 1)
        allowed = round(pairs_left * masses[i] / masses[i:].sum())
        if size == 1 or allowed >= n_pairs:
            # Of the middle size, the first half are the complements of the second.
            chosen = np.array(list(combinations(range(n), size))[:n_pairs])
        else:
            chosen, exact = rng.random((allowed, n)).argsort(axis=1)[:, :size], False
        parts.append(np.zeros((len(chosen), n), bool))
        np.put_along_axis(parts[-1], chosen, True, axis=1)
        weights += [masses[i] / max(len(chosen), 1)] * len(chosen)
        pairs_left -= len(chosen)
    half = np.concatenate(parts)
    members = np.stack([half, ~half], axis=1).reshape(2 * len(half), n)
    return Coalitions(members, np.repeat(weights, 2), exact)
