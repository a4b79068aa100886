"""A prior over synthetic tables: random causal graphs, observed the way real data is."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.random import Generator

Matrix = Float[np.ndarray, "row column"]
Vector = Float[np.ndarray, " row"]

MAX_CLASSES = 10

ACTIVATIONS: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    np.tanh,
    np.abs,
    np.square,
    np.sign,
    lambda x: np.maximum(x, 0),
    lambda x: np.sin(1.5 * x),
    lambda x: np.exp(0.7 * np.clip(x, -4, 4)),
)


@dataclass(frozen=True)
class ClassificationTable:
    x: Matrix
    y: Vector
    probabilities: Float[np.ndarray, "row class"]
    """What each label was drawn from. As a training target it has the label's mean, less noise."""


@dataclass(frozen=True)
class RegressionTable:
    x: Matrix
    y: Vector
    signal: Vector
    noise: float
    """`y` is `signal` plus Gaussian noise of this deviation."""


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_classification(rng: Generator, n_rows: int, n_columns: int) -> ClassificationTable:
    """A table with 2 to 10 classes, often imbalanced. The class is an effect or a cause."""
    n_classes = 2 if rng.random() < 0.6 else int(log_uniform(rng, 3, MAX_CLASSES + 1))
    shares = rng.dirichlet(np.full(n_classes, log_uniform(rng, 1, 10)))
    if n_classes == 2 and rng.random() < 0.4:
        shares = rng.permutation([rare := rng.uniform(0.04, 0.25), 1 - rare])
    shares = np.maximum(shares, 0.03) / np.maximum(shares, 0.03).sum()

    if rng.random() < (0.2 if n_classes == 2 else 0.5):
        y = rng.choice(n_classes, n_rows, p=shares)
        x = _observe(rng, _class_effects(rng, y, n_classes, n_columns))
        return ClassificationTable(_damage(rng, x), y, np.eye(n_classes)[y])

    x, causes = _features_and_causes(rng, n_rows, n_columns)
    sharpness = log_uniform(rng, 1.2, 12)
    if n_classes == 2 or rng.random() < 0.5:
        # Ordered classes: cuts of one noisy score.
        score = _mechanism(rng, causes) * sharpness
        cuts = np.quantile(score + rng.logistic(size=n_rows), shares.cumsum()[:-1])
        below = 0.5 + 0.5 * np.tanh((cuts - score[:, None]) / 2)
        probabilities = np.diff(below, axis=1, prepend=0, append=1)
    else:
        scores = np.stack([_mechanism(rng, causes) for _ in range(n_classes)], axis=1)
        logits = sharpness * scores + np.log(shares)
        probabilities = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    probabilities = probabilities[:, rng.permutation(n_classes)]
    y = (probabilities.cumsum(axis=1)[:, :-1] < rng.random((n_rows, 1))).sum(axis=1)
    return ClassificationTable(_damage(rng, x), y, probabilities)


def sample_regression(rng: Generator, n_rows: int, n_columns: int) -> RegressionTable:
    """A table whose target ranges from nearly noise-free to mostly noise."""
    x, causes = _features_and_causes(rng, n_rows, n_columns)
    signal = _mechanism(rng, causes)
    if rng.random() < 0.15:
        signal = _unit(np.exp(rng.uniform(0.2, 0.8) * signal.clip(-4, 4)))
    noise = log_uniform(rng, 0.02, 1.0)
    y = signal + noise * rng.normal(size=n_rows)
    return RegressionTable(_damage(rng, x), y, signal, noise)


def _unit(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-8)


def _activate(rng: Generator, x: np.ndarray) -> np.ndarray:
    activation = ACTIVATIONS[rng.integers(len(ACTIVATIONS))]
    return _unit(activation(x + rng.normal(0, 0.6, x.shape[1:])))


def _roots(rng: Generator, n_rows: int, n_nodes: int) -> Matrix:
    uniform = rng.random(n_nodes) < rng.choice([0, 0.3, 1], p=[0.5, 0.35, 0.15])
    shape = (n_rows, n_nodes)
    return np.where(uniform, rng.uniform(-1.73, 1.73, shape), rng.normal(size=shape))


def _children(rng: Generator, parents: Matrix, n_nodes: int) -> Matrix:
    """Nodes that each mix a few parents, sometimes bend the result, and add noise."""
    n_parents = parents.shape[1]
    edges = rng.random((n_parents, n_nodes)) < log_uniform(rng, 0.3, 4) / n_parents
    edges[rng.integers(n_parents, size=n_nodes), np.arange(n_nodes)] = True
    nodes = _unit(parents @ (edges * rng.normal(size=edges.shape)))
    nodes = np.where(rng.random(n_nodes) < 0.6 * rng.random(), _activate(rng, nodes), nodes)
    noise = log_uniform(rng, 0.15, 1.2) * rng.lognormal(0, 0.5, n_nodes)
    return _unit(nodes + noise * rng.normal(size=nodes.shape))


def _features_and_causes(rng: Generator, n_rows: int, n_columns: int) -> tuple[Matrix, Matrix]:
    """The observed columns, and the nodes that the target may depend on."""
    if rng.random() < (0.45 if n_columns <= 8 else 0.15):
        nodes = columns = _roots(rng, n_rows, n_columns)
    else:
        nodes = _roots(rng, n_rows, int(log_uniform(rng, 1 + n_columns / 12, 2 + n_columns / 2)))
        roots = nodes
        for _ in range(rng.integers(1, 3)):
            nodes = np.hstack([nodes, _children(rng, nodes, n_columns)])
        columns = nodes[:, rng.permutation(nodes.shape[1])[:n_columns]]
        nodes = roots if rng.random() < 0.5 else columns
    x = _observe(rng, columns)
    causes = _unit(x).clip(-4, 4) if nodes is columns and rng.random() < 0.5 else nodes
    # The other nodes are irrelevant, or only correlated with a cause.
    n_causes = causes.shape[1]
    if rng.random() < (0.35 if n_causes <= 6 else 0.8):
        n_causes = int(log_uniform(rng, 1, n_causes + 1))
    return x, causes[:, rng.permutation(causes.shape[1])[:n_causes]]


def _class_effects(rng: Generator, y: Vector, n_classes: int, n_columns: int) -> Matrix:
    """Columns whose mean and spread depend on the class, over correlated noise."""
    noise = _children(rng, _roots(rng, len(y), 1 + n_columns), n_columns)
    relevant = rng.random(n_columns) < rng.uniform(0.15, 1)
    relevant[rng.integers(n_columns)] = True
    separation = log_uniform(rng, 1, 5) / np.sqrt(relevant.sum())
    means = separation * relevant * rng.normal(size=(n_classes, n_columns))
    spreads = np.exp(0.3 * rng.random() * relevant * rng.normal(size=means.shape))
    return _unit(means[y] + spreads[y] * noise)


def _mechanism(rng: Generator, causes: Matrix) -> Vector:
    """A random function of the causes with unit variance: additive, interacting, a net or rules."""
    n_causes = causes.shape[1]

    def mix(terms: Matrix) -> Vector:
        return _unit(terms @ rng.normal(size=terms.shape[1]))

    def pairs(terms: Matrix) -> Matrix:
        order = rng.permutation(n_causes)
        count = rng.integers(1, min(n_causes, 3) + 1)
        return terms[:, order[:count]] * terms[:, np.roll(order, -1)[:count]]

    kind = rng.choice(5, p=[0.33, 0.2, 0.22, 0.15, 0.1])
    if kind == 0:
        return mix(causes)
    if kind == 1:
        return mix(np.where(rng.random(n_causes) < 0.6, _activate(rng, causes), causes))
    if kind == 2:
        bent = mix(pairs(causes))
    elif kind == 3:
        hidden = _unit(causes @ rng.normal(size=(n_causes, rng.integers(1, 6))))
        bent = mix(_activate(rng, hidden))
    else:
        sides = causes * rng.choice([-1, 1], n_causes) > rng.normal(0, 0.5, n_causes)
        bent = mix(pairs(sides))
    return _unit(bent + rng.uniform(0, 1.5) * mix(causes))


def _observe(rng: Generator, nodes: Matrix) -> Matrix:
    """Record nodes as real columns are: skewed, rounded, binary, categorical or mostly zero."""
    if rng.random() < 0.35:
        return nodes
    x = nodes.copy()
    kinds = rng.choice(6, x.shape[1], p=rng.dirichlet([1.5, 0.6, 0.4, 0.5, 0.3, 0.25]))
    for column, kind in zip(x.T, np.ravel(kinds), strict=True):
        if kind == 1:
            column[:] = rng.choice([-1, 1, 1]) * np.exp(rng.uniform(0.3, 1.5) * column.clip(-5, 5))
        elif kind == 2:
            column[:] = np.round(column * rng.uniform(0.6, 2.5) + rng.random())
        elif kind == 3:
            column[:] = (column > rng.uniform(-1.9, 1.9)) ^ (rng.random() < 0.5)
        elif kind == 4:
            cuts = np.sort(rng.normal(0, 0.9, int(log_uniform(rng, 2, 12))))
            column[:] = rng.permutation(len(cuts) + 1)[np.searchsorted(cuts, column)]
        elif kind == 5:
            column[:] = np.maximum(column - rng.uniform(-0.5, 1.5), 0) ** rng.uniform(1, 2)
    return x


def _damage(rng: Generator, x: Matrix) -> Matrix:
    """Sometimes add irrelevant columns, outliers, and cells missing at random or by their value."""
    x = x.copy()
    n_columns = x.shape[1]
    if n_columns > 3 and rng.random() < 0.25:
        unrelated = rng.random(n_columns) < 0.5 * rng.random()
        x[:, unrelated] = rng.permuted(x[:, unrelated], axis=0)
    if rng.random() < 0.12:
        x += (rng.random(x.shape) < 0.01) * x.std(axis=0) * rng.normal(0, 8, x.shape)
    if rng.random() < 0.2:
        rates = (rng.random(n_columns) < rng.random()) * rng.uniform(0, 0.35, n_columns)
        bias = np.exp(rng.choice([0, 0, 1, -1]) * _unit(x).clip(-2, 2))
        x[rng.random(x.shape) < np.minimum(rates * bias, 0.8)] = np.nan
    return x
